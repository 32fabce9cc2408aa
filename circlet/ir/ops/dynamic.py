"""Primitives whose offsets or sizes are known only at run time."""

import numpy as np

from circlet.errors import ModelError
from circlet.ir.primitive import (
    Array,
    DType,
    HasType,
    Primitive,
    TensorType,
    infer_common_dtype,
    require_axis,
)
from circlet.ir.symbolic import Symbol, get_sample, get_size_environment, get_upper_bound
from circlet.records import record


def _require_integer_scalars(*indices: HasType) -> None:
    for index in indices:
        if index.shape or index.dtype.kind != "i":
            raise ModelError(
                f"an index has type {index.dtype}{list(index.shape)}: expected an integer scalar"
            )


@record()
class SizeValue(Primitive):
    """A symbolic size as a scalar."""

    size: int
    dtype: DType

    def infer_type(self) -> TensorType:
        return (), self.dtype

    def evaluate(self) -> Array:
        return np.array(get_sample(self.size)).astype(self.dtype)


@record()
class DynamicSlice(Primitive):
    """(x, start) -> `size` elements of `axis`. `start` is clamped so that they are in range, as in XLA.

    If `size` depends on a run-time `symbol`, a third operand gives the symbol's value, clamped to its bounds.
    """

    axis: int
    size: int
    symbol: Symbol | None = None

    def infer_type(self, x: HasType, *indices: HasType) -> TensorType:
        require_axis(self.axis, len(x.shape))
        _require_integer_scalars(*indices)
        if get_upper_bound(self.size) > x.shape[self.axis]:
            raise ModelError(f"cannot take {self.size} elements from an axis of size {x.shape[self.axis]}")
        return (*x.shape[: self.axis], self.size, *x.shape[self.axis + 1 :]), x.dtype

    def evaluate(self, x: Array, start: Array, symbol_value: Array | None = None) -> Array:
        if self.symbol and symbol_value is not None:
            clamped = np.clip(symbol_value, self.symbol.low, get_sample(self.symbol.maximum))
            get_size_environment().samples[self.symbol] = int(clamped)
        size = get_sample(self.size)
        first = min(max(int(start), 0), x.shape[self.axis] - size)
        return x[(slice(None),) * self.axis + (slice(first, first + size),)]


def write_slice(destination: Array, update: Array, starts: list[Array]) -> None:
    """Store `update` in `destination` at `starts`, each of which is clamped to keep it in range."""
    slices = []
    for start, size, extent in zip(starts, update.shape, destination.shape, strict=True):
        first = min(max(int(start), 0), extent - size)
        slices.append(slice(first, first + size))
    destination[tuple(slices)] = update


@record()
class UpdateSlice(Primitive):
    """(x, update, *starts) -> x with `update` at `starts`, which are clamped as in `DynamicSlice`."""

    def infer_type(self, x: HasType, update: HasType, *starts: HasType) -> TensorType:
        _require_integer_scalars(*starts)
        has_same_rank = len(x.shape) == len(update.shape) == len(starts)
        if not has_same_rank or any(
            size > extent for size, extent in zip(update.shape, x.shape, strict=True)
        ):
            raise ModelError(
                f"update.shape={list(update.shape)} with {len(starts)} start indices: "
                f"expected a part of shape {list(x.shape)}, and one index per axis"
            )
        return x.shape, infer_common_dtype(x, update)

    def evaluate(self, x: Array, update: Array, *starts: Array) -> Array:
        result = np.array(x)
        write_slice(result, update, list(starts))
        return result
