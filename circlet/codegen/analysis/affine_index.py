"""Affine indices, and their propagation through views and broadcasts."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from circlet.ir import Broadcast, Reshape, Shape, Slice, Transpose, Value
from circlet.ir.ops.data_movement import VIEWS
from circlet.ir.symbolic import assume_non_negative, divide_polynomials, get_sample, is_same_size, is_symbolic
from circlet.records import record


def compute_dense_strides(shape: Shape, itemsize: int = 1) -> tuple[int, ...]:
    """Return the strides of a row-major array."""
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class AffineTerm(NamedTuple):
    variable: Hashable  # the number of a loop axis, or an index that is loaded from memory
    extent: int  # the variable takes the values 0..extent-1
    stride: int


@record()
class AffineIndex:
    """offset + the sum of variable * stride: a flat row-major index into a value, or a byte address."""

    offset: int
    terms: tuple[AffineTerm, ...] = ()

    @staticmethod
    def from_shape(shape: Shape) -> AffineIndex:
        """Return the index that enumerates `shape` in row-major order."""
        terms = AffineIndex.from_strides(shape, compute_dense_strides(shape)).terms
        return AffineIndex(0, tuple(term for term in terms if term.extent != 1))

    @staticmethod
    def from_strides(shape: Shape, strides: Sequence[int], offset: int = 0) -> AffineIndex:
        return AffineIndex(offset, tuple(map(AffineTerm, range(len(shape)), shape, strides, strict=True)))

    def get_loop_strides(self, rank: int) -> tuple[int, ...]:
        """Return the stride of each of `rank` loop axes, which is 0 for an axis that does not occur."""
        strides = {variable: stride for variable, _, stride in self.terms}
        return tuple(strides.get(axis, 0) for axis in range(rank))

    def apply_strides(self, shape: Shape, strides: Sequence[int], offset: int = 0) -> AffineIndex | None:
        """Unflatten this index into coordinates of `shape`, and return offset + dot(coordinates, strides).

        Return None if that is not affine, because some variable carries from one axis into the next.
        """
        extents, axis_strides = _coalesce_axes(shape, strides)

        def unflatten(flat_index: int) -> list[int]:
            coordinates = []
            for extent in extents[:-1]:
                flat_index, coordinate = _split_index(flat_index, extent)
                coordinates.append(coordinate)
            return [*coordinates, flat_index][: len(extents)]

        origin = unflatten(self.offset)
        lowest, highest, terms = list(origin), list(origin), []
        for variable, extent, stride in self.terms:
            deltas = [end - start for start, end in zip(origin, unflatten(self.offset + stride), strict=True)]
            for axis, delta in enumerate(deltas):
                (highest if assume_non_negative(delta) else lowest)[axis] += delta * (extent - 1)
            if new_stride := _dot(deltas, axis_strides):
                terms.append(AffineTerm(variable, extent, new_stride))
        margins = (extent - 1 - high for extent, high in zip(extents, highest, strict=True))
        if not all(map(assume_non_negative, (*lowest, *margins))):
            return None
        return AffineIndex(offset + _dot(origin, axis_strides), tuple(terms))

    def map_through_broadcast(self, shape: Shape, source_shape: Shape) -> AffineIndex | None:
        """Map an index into `shape` to the index into a value of `source_shape` that broadcasts to it."""
        if math.prod(shape) == math.prod(source_shape):
            return self
        dense_strides = compute_dense_strides(source_shape)
        strides = [
            stride if size != 1 else 0 for size, stride in zip(source_shape, dense_strides, strict=True)
        ]
        return self.apply_strides(shape, [0] * (len(shape) - len(source_shape)) + strides)

    def map_through_view(self, view: Value) -> AffineIndex | None:
        """Map an index into `view` to the index of the same element in the view's operand."""
        source_shape = view.operands[0].shape
        strides = compute_dense_strides(source_shape)
        match view.primitive:
            case Transpose(axes):
                return self.apply_strides(view.shape, [strides[axis] for axis in axes])
            case Slice(ranges):
                stepped_strides = [kept.step * stride for kept, stride in zip(ranges, strides, strict=True)]
                return self.apply_strides(
                    view.shape, stepped_strides, _dot([r.start for r in ranges], strides)
                )
            case Broadcast():
                return self.map_through_broadcast(view.shape, source_shape)
        assert isinstance(view.primitive, Reshape)
        return self


def is_last_axis_contiguous(value: Value) -> bool:
    """Return whether the last axis of `value` has stride 1 in the value that it is a view of."""
    index: AffineIndex | None = AffineIndex.from_strides(value.shape[-1:], (1,))
    while index and isinstance(value.primitive, VIEWS):
        index, value = index.map_through_view(value), value.operands[0]
    return index is not None and index.get_loop_strides(1) == (1,)


def _split_index(flat_index: int, extent: int) -> tuple[int, int]:
    """Return (q, r) with flat_index = q * extent + r. For symbolic sizes, the caller must check r's range."""
    if not is_symbolic(flat_index, extent):
        return divmod(flat_index, extent)
    quotient, remainder = divide_polynomials(flat_index, extent)
    is_negative = get_sample(remainder) < 0 < get_sample(extent)
    borrow = get_sample(remainder) // get_sample(extent) if is_negative else 0
    return quotient + borrow, remainder - borrow * extent


def _dot(coordinates: Sequence[int], strides: Sequence[int]) -> int:
    return sum(coordinate * stride for coordinate, stride in zip(coordinates, strides, strict=True))


def _coalesce_axes(shape: Shape, strides: Sequence[int]) -> tuple[list[int], list[int]]:
    """Return extents and strides, innermost first, with contiguous axes merged and unit axes dropped."""
    extents: list[int] = []
    merged_strides: list[int] = []
    for extent, stride in zip(reversed(shape), reversed(strides), strict=True):
        if extents and is_same_size(extents[-1] * merged_strides[-1], stride):
            extents[-1] *= extent
        elif extent != 1:
            extents.append(extent)
            merged_strides.append(stride)
    return extents, merged_strides
