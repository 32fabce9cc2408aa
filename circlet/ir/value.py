"""`Value`, the node of the IR graph, with NumPy-like operators and constant folding."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from circlet.errors import ModelError
from circlet.ir.derivation import (
    ConstantSource,
    Derivation,
    is_recording_derivations,
    make_derivation,
    mark_untraced,
)
from circlet.ir.ops.data_movement import VIEWS, Broadcast, Gather, IndexRange, Reshape, Slice, Transpose
from circlet.ir.ops.dynamic import SizeValue
from circlet.ir.ops.elementwise import Bitcast, Cast, Map
from circlet.ir.ops.reduction import Reduce, ReductionKind
from circlet.ir.primitive import Array, DType, Primitive, Shape, require_axis
from circlet.ir.symbolic import SymbolicSize, get_upper_bound, is_same_shape, is_symbolic, to_size
from circlet.ir.varying_constants import VaryingArray, iterate_instances
from circlet.limits import get_current_limits, get_folded_constants

Axes = int | Sequence[int] | None

_MIN_TRACKED_BYTES = 1024  # a smaller constant costs about as much as the Python objects around it
_creation_indices = itertools.count()
_source_location = ContextVar("source_location", default="")


@contextmanager
def use_source_location(location: str) -> Iterator[None]:
    """Set the source location of the values created in the block, for run-time errors and profiles."""
    with _source_location.set(location):
        yield


def get_source_location() -> str:
    """Return the location that the innermost `use_source_location` has set, or ""."""
    return _source_location.get()


def _make_binary_method(function: str, *, swapped: bool = False) -> Any:
    def method(self: Value, other: Operand) -> Value:
        return apply_map(function, other, self) if swapped else apply_map(function, self, other)

    return method


class Value:
    """A constant (it has `data`), a placeholder, or a primitive applied to other values.

    A Python or NumPy scalar in an expression takes the dtype of the other operand; there are no other
    implicit casts. `/` and `%` on integers truncate as in C. `==` tests identity; `equal` is elementwise.
    """

    __slots__ = (
        "creation_index",
        "data",
        "derivation",
        "dtype",
        "operands",
        "primitive",
        "shape",
        "source_location",
    )
    __array_ufunc__ = None  # makes NumPy defer `array + value` to `__radd__`

    def __init__(
        self,
        shape: Shape,
        dtype: DType,
        primitive: Primitive | None = None,
        operands: tuple[Value, ...] = (),
        data: Array | None = None,
    ) -> None:
        self.shape = shape
        self.dtype = dtype
        self.primitive = primitive
        self.operands = operands
        self.data = data
        self.derivation: Derivation | None = None
        self.creation_index = next(_creation_indices)  # greater than that of any operand
        self.source_location = _source_location.get()

    def __repr__(self) -> str:
        kind = self.primitive or ("placeholder" if self.data is None else "constant")
        return f"%{self.creation_index}:{self.dtype}{list(self.shape)}={kind}"

    def __bool__(self) -> bool:
        raise TypeError("a symbolic Value cannot be converted to bool")

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def constant_source(self) -> ConstantSource:
        """The derivation of this constant, or else its data."""
        assert self.data is not None
        return self.derivation or self.data

    @property
    def is_varying(self) -> bool:
        """Whether this is a constant that differs among the instances of a repeated layer."""
        return isinstance(self.data, VaryingArray)

    def iterate_contents(self) -> Iterable[Array]:
        """Yield the data of this constant, or if it is varying, that of each instance."""
        assert self.data is not None
        return iterate_instances(self.constant_source) if self.is_varying else [self.data]

    __add__, __radd__ = _make_binary_method("add"), _make_binary_method("add", swapped=True)
    __sub__, __rsub__ = _make_binary_method("sub"), _make_binary_method("sub", swapped=True)
    __mul__, __rmul__ = _make_binary_method("mul"), _make_binary_method("mul", swapped=True)
    __truediv__, __rtruediv__ = _make_binary_method("div"), _make_binary_method("div", swapped=True)
    __mod__ = _make_binary_method("rem")
    __and__, __or__, __xor__ = (
        _make_binary_method("and"),
        _make_binary_method("or"),
        _make_binary_method("xor"),
    )
    __lshift__, __rlshift__ = _make_binary_method("shl"), _make_binary_method("shl", swapped=True)
    __rshift__, __rrshift__ = _make_binary_method("shr"), _make_binary_method("shr", swapped=True)
    __lt__, __gt__ = _make_binary_method("lt"), _make_binary_method("lt", swapped=True)
    __le__, __ge__ = _make_binary_method("le"), _make_binary_method("le", swapped=True)
    equal = _make_binary_method("eq")

    def __neg__(self) -> Value:
        return apply_map("neg", self)

    def __abs__(self) -> Value:
        return apply_map("abs", self)

    def __invert__(self) -> Value:
        return apply_map("xor", self, ~np.zeros((), self.dtype))

    def clamp(self, low: Operand, high: Operand) -> Value:
        """Clamp to low..high. NaNs propagate."""
        return apply_map("min", apply_map("max", self, low), high)

    def cast(self, dtype: DTypeLike) -> Value:
        return self if self.dtype == dtype else apply(Cast(np.dtype(dtype)), self)

    def bitcast(self, dtype: DTypeLike) -> Value:
        return self if self.dtype == dtype else apply(Bitcast(np.dtype(dtype)), self)

    def normalize_axis(self, axis: int) -> int:
        """Return `axis` as a non-negative index. Raise a ModelError if it is out of range."""
        if -self.rank <= axis < 0:
            return int(axis) + self.rank
        require_axis(axis, self.rank)
        return int(axis)

    def reshape(self, *sizes: int) -> Value:
        """Reshape to `sizes`, of which one may be -1 to be inferred."""
        shape = tuple(map(to_size, sizes))
        if shape.count(-1) == 1 and (known_size := -math.prod(shape)) > 0:
            shape = tuple(self.size // known_size if size == -1 else size for size in shape)
        source = self.operands[0] if isinstance(self.primitive, Reshape) else self
        return source if is_same_shape(shape, source.shape) else apply(Reshape(shape), source)

    def transpose(self, *axes: int) -> Value:
        order = tuple(map(int, axes))
        return self if order == tuple(range(self.rank)) else apply(Transpose(order), self)

    def move_axis(self, source: int, target: int) -> Value:
        order = list(range(self.rank))
        order.insert(self.normalize_axis(target), order.pop(self.normalize_axis(source)))
        return self.transpose(*order)

    def broadcast(self, shape: Sequence[int]) -> Value:
        shape = tuple(map(to_size, shape))
        return self if is_same_shape(shape, self.shape) else apply(Broadcast(shape), self)

    def select_ranges(self, ranges: Sequence[range | IndexRange]) -> Value:
        """Slice each axis by a range. Unlike `[]`, this raises a ModelError for a range out of bounds."""
        normalized = tuple(
            IndexRange.from_range(item) if isinstance(item, range) else item for item in ranges
        )
        is_whole = len(normalized) == self.rank and all(
            map(IndexRange.covers, normalized, self.shape, strict=True)
        )
        return self if is_whole else apply(Slice(normalized), self)

    def slice(self, axis: int, start: int, size: int) -> Value:
        if size < 0:
            raise ModelError(f"slice size={size}: expected a non-negative size")
        ranges = [IndexRange(0, extent) for extent in self.shape]
        ranges[self.normalize_axis(axis)] = IndexRange(to_size(start), to_size(size))
        return self.select_ranges(ranges)

    def __getitem__(self, key: Any) -> Value:
        """Apply NumPy's basic indexing: integers, slices, None and one ellipsis."""
        keys = list(key) if isinstance(key, tuple) else [key]
        if ... not in keys:
            keys.append(...)
        ellipsis_rank = self.rank - sum(item is not None and item is not ... for item in keys)
        if ellipsis_rank < 0:
            raise ModelError(f"too many indices for shape {list(self.shape)}")
        keys[keys.index(...) : keys.index(...) + 1] = [slice(None)] * ellipsis_rank
        ranges: list[IndexRange] = []
        shape = []
        for item in keys:
            if item is None:
                shape.append(1)
            elif isinstance(item, slice):
                ranges.append(IndexRange.from_slice(item, self.shape[len(ranges)]))
                shape.append(ranges[-1].size)
            else:
                index = to_size(item) + (self.shape[len(ranges)] if item < 0 else 0)
                ranges.append(IndexRange(index, 1))
        return self.select_ranges(ranges).reshape(*shape)

    def take(self, indices: Value | Array, axis: int = 0) -> Value:
        return apply(
            Gather(self.normalize_axis(axis)),
            self,
            indices if isinstance(indices, Value) else constant(indices),
        )

    def reduce(self, kind: ReductionKind, axes: Axes = None, keepdims: bool = False) -> Value:
        if not isinstance(axes, Sequence):
            axes = range(self.rank) if axes is None else [axes]
        reduced_axes = tuple(sorted({self.normalize_axis(axis) for axis in axes}))
        reduced = apply(Reduce(kind, reduced_axes), self) if reduced_axes else self
        if keepdims:
            return reduced
        return reduced.reshape(*(size for axis, size in enumerate(self.shape) if axis not in reduced_axes))

    def sum(self, axes: Axes = None, keepdims: bool = False) -> Value:
        return self.reduce("sum", axes, keepdims)

    def max(self, axes: Axes = None, keepdims: bool = False) -> Value:
        return self.reduce("max", axes, keepdims)

    def min(self, axes: Axes = None, keepdims: bool = False) -> Value:
        return self.reduce("min", axes, keepdims)


Operand = Value | Array | np.generic | float


def _check_size(shape: Shape, dtype: DType) -> None:
    limits = get_current_limits()
    # Skip empty axes, so that the limit still bounds the other dimensions.
    nbytes = get_upper_bound(math.prod(filter(None, shape)) * dtype.itemsize)
    if nbytes > limits.tensor_bytes:  # format the description only on failure
        limits.check("tensor_bytes", nbytes, f"the size of a {dtype}{list(shape)} tensor")


def placeholder(shape: Sequence[int], dtype: DTypeLike) -> Value:
    """Create a parameter of a program."""
    value = Value(tuple(map(to_size, shape)), np.dtype(dtype))
    _check_size(value.shape, value.dtype)
    return value


def constant(data: Any, dtype: DTypeLike | None = None) -> Value:
    try:
        with np.errstate(over="ignore"):
            array = np.asarray(data, dtype)
    except OverflowError:
        raise ModelError(f"the constant {data} is out of range for {np.dtype(dtype)}") from None
    # Constants from the model file, and broadcasts of other constants, are read-only.
    if array.nbytes >= _MIN_TRACKED_BYTES and array.flags.writeable and (folded := get_folded_constants()):
        owner = array.base if isinstance(array.base, np.ndarray) else array
        folded.track(owner, owner.nbytes)
    return Value(array.shape, array.dtype, data=array)


def untraced_constant(data: Array, operands: Sequence[Value]) -> Value:
    """Return a constant that arbitrary code has computed from the constants `operands`."""
    value = constant(data)
    value.derivation = mark_untraced(np.asarray(value.data), [item.constant_source for item in operands])
    return value


def as_value(operand: Operand, dtype: DType) -> Value:
    """Convert `operand` to a Value. A scalar gets `dtype`; an array keeps its own."""
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, np.ndarray):
        return constant(operand)
    if isinstance(operand, SymbolicSize):
        return Value((), dtype, SizeValue(operand, dtype))
    number = operand.item() if isinstance(operand, np.generic) else operand
    if isinstance(number, float) and dtype.kind in "iub":
        raise TypeError(f"cannot implicitly convert the float {number} to {dtype}")
    return constant(number, dtype)


def _has_static_indices(primitive: Primitive, shape: Shape) -> bool:
    starts = [indices.start for indices in primitive.ranges] if isinstance(primitive, Slice) else []
    return not (is_symbolic(*shape, *starts) or isinstance(primitive, SizeValue))


def apply(primitive: Primitive, *operands: Value) -> Value:
    """Apply `primitive` to `operands`. The result is folded if it is empty or all operands are constants."""
    shape, dtype = primitive.infer_type(*operands)
    _check_size(shape, dtype)
    if 0 in shape:
        return constant(np.empty(shape, dtype))
    if all(operand.data is not None for operand in operands) and _has_static_indices(primitive, shape):
        is_view = isinstance(primitive, (*VIEWS, Bitcast))
        if not is_view and (folded := get_folded_constants()):
            folded.check_allocation(math.prod(shape) * dtype.itemsize)
        if any(operand.is_varying for operand in operands):
            result = Value(shape, dtype, data=cast(Array, VaryingArray(shape, dtype)))
        else:
            with np.errstate(all="ignore"):
                result = constant(primitive.evaluate(*(operand.data for operand in operands)), dtype)
        if is_recording_derivations():
            sources = tuple(item.constant_source for item in operands)
            assert result.data is not None
            result.derivation = make_derivation(primitive, sources, result.data)
        return result
    return Value(shape, dtype, primitive, operands)


def apply_map(function: str, *operands: Operand) -> Value:
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Value))
    return apply(Map(function), *(as_value(operand, dtype) for operand in operands))
