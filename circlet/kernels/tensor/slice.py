"""SLICE, STRIDED_SLICE and DYNAMIC_UPDATE_SLICE.

A computed index that does not affect a shape stays a run-time value, so changing it causes no recompilation.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from circlet.ir import (
    IndexRange,
    UpdateSlice,
    Value,
    apply,
    arange,
    check_all,
    constant,
    evaluate_sizes,
    where,
)
from circlet.ir.symbolic import to_size
from circlet.kernels.common.array_ops import select_axis_range
from circlet.kernels.common.checks import require_same_type
from circlet.kernels.common.operands import read_integers, unpack_scalars
from circlet.kernels.node import Node
from circlet.kernels.registry import ConstantOperand, SizeOperand, kernel
from circlet.kernels.type_groups import ALL_TYPES


def _resolve_element(op: Node, vector: Value, scalars: list[Value], index: int) -> int:
    """Return vector[index] as a size. `scalars` is `vector` after `unpack_scalars`."""
    data = scalars[index].data
    return to_size(op.context.get_sizes(vector).flat[index] if data is None else data)


def _slice_axis(x: Value, axis: int, start: Value | int, count: int, stride: int = 1) -> Value:
    """Take `count` elements along `axis`. A computed `start` is bounds-checked at run time."""
    if isinstance(start, Value) and (sizes := evaluate_sizes(start)) is not None:
        start = sizes.item()
    if not isinstance(start, Value) or count == 0:
        return select_axis_range(x, axis, IndexRange(0 if isinstance(start, Value) else start, count, stride))
    start, last_offset = start.cast(np.int64), (count - 1) * stride
    in_bounds = (start >= max(0, -last_offset)) & (start < x.shape[axis] - max(0, last_offset))
    start = check_all(start, in_bounds, "the slice is out of range for its input")
    return x.take(start.cast(np.int32) + arange(count) * stride, axis)


@kernel("SLICE", dtypes=ALL_TYPES)
def slice_(op: Node, x: Value, begin: Value, size: SizeOperand) -> Value:
    starts = unpack_scalars(op, begin, "begin", x.rank)
    for axis, count in enumerate(read_integers(op, size, "size", x.rank)):
        start: Value | int = starts[axis]
        if count == -1:  # the slice extends to the end of the axis
            start = _resolve_element(op, begin, starts, axis)
            count = x.shape[axis] - start
        op.require(
            0 <= count <= x.shape[axis],
            f"slice size {count} on axis {axis}: expected a value in [0, {x.shape[axis]}]",
        )
        x = _slice_axis(x, axis, start, count)
    return x


@dataclass(frozen=True)
class _SliceSpec:
    """One component of a STRIDED_SLICE index. In NumPy the kinds are `:`, `None`, `i` and `i:j:k`."""

    kind: Literal["full", "new_axis", "shrink", "range"]
    operand_index: int = 0  # into `begin`, `end` and `strides`, and the bit of the masks


def _parse_slice_specs(op: Node, spec_count: int, rank: int) -> list[_SliceSpec]:
    """Decode the masks, and expand the ellipsis. Without an ellipsis, the trailing axes are kept in full."""
    options, full_axis = op.options, _SliceSpec("full")
    specs = []
    for index in range(spec_count):
        if options.ellipsis_mask >> index & 1:
            specs.append(full_axis)
        elif options.new_axis_mask >> index & 1:
            specs.append(_SliceSpec("new_axis"))
        else:
            specs.append(_SliceSpec("shrink" if options.shrink_axis_mask >> index & 1 else "range", index))
    op.require(
        specs.count(full_axis) <= 1, f"ellipsis_mask={options.ellipsis_mask}: expected at most one ellipsis"
    )
    sliced_count = sum(spec.kind in ("shrink", "range") for spec in specs)
    op.require(sliced_count <= rank, f"cannot slice {sliced_count} axes of an input of rank {rank}")
    ellipsis_index = [*specs, full_axis].index(full_axis)
    specs[ellipsis_index : ellipsis_index + 1] = [full_axis] * (rank - sliced_count)
    return specs


@kernel("STRIDED_SLICE", dtypes=ALL_TYPES)
def strided_slice(op: Node, x: Value, begin: Value, end: Value, strides_operand: ConstantOperand) -> Value:
    options = op.options
    op.require(
        strides_operand.size <= 32,
        f"strides.size={strides_operand.size}: expected at most 32, the mask width",
    )
    strides = read_integers(op, strides_operand, "strides")
    op.require(0 not in strides, f"strides={strides}: expected nonzero values")
    starts = unpack_scalars(op, begin, "begin", len(strides))
    stops = unpack_scalars(op, end, "end", len(strides))

    def apply_spec(x: Value, axis: int, spec: _SliceSpec) -> Value:
        index, size = spec.operand_index, x.shape[axis]
        stride = strides[index]
        is_begin_masked, is_end_masked = options.begin_mask >> index & 1, options.end_mask >> index & 1
        start = constant(0 if stride > 0 else -1) if is_begin_masked else starts[index].cast(np.int64)
        start = where(start < 0, start + size, start)
        if spec.kind == "shrink":
            return _slice_axis(x, axis, start, 1)
        stop = None if is_end_masked else _resolve_element(op, end, stops, index)
        if options.offset and stop is not None:  # `end` is relative to `begin`
            return _slice_axis(x, axis, start, max(-(-stop // stride), 0), stride)
        first = None if is_begin_masked else _resolve_element(op, begin, starts, index)
        selected = IndexRange.from_slice(slice(first, stop, stride), size)
        return select_axis_range(x, axis, selected)

    output_shape, axis = [], 0
    for spec in _parse_slice_specs(op, len(strides), x.rank):
        if spec.kind == "new_axis":
            output_shape.append(1)
            continue
        if spec.kind != "full":
            x = apply_spec(x, axis, spec)
        if spec.kind != "shrink":
            output_shape.append(x.shape[axis])
        axis += 1
    return x.reshape(*output_shape)


@kernel("DYNAMIC_UPDATE_SLICE", dtypes=ALL_TYPES)
def dynamic_update_slice(op: Node, x: Value, update: Value, start_indices: Value) -> Value:
    """Replace a slice of `x` with `update`. The start is clamped so that the slice stays in bounds."""
    require_same_type(op, x, update)
    op.require(
        update.rank == x.rank
        and all(update_size <= size for update_size, size in zip(update.shape, x.shape, strict=True)),
        f"update.shape={list(update.shape)}: expected the shape of a slice of input.shape={list(x.shape)}",
    )
    starts = unpack_scalars(op, start_indices, "start_indices", x.rank)
    return (
        x
        if update.size == 0
        else apply(UpdateSlice(), x, update, *(start.cast(np.int64) for start in starts))
    )
