"""Operators that concatenate, split or pad tensors."""

from itertools import accumulate

import numpy as np

from circlet.ir import Value, concat, pad, round_away, tabulate, where
from circlet.ir.symbolic import is_same_shape
from circlet.kernels.common.array_ops import insert_axis, make_index_vector
from circlet.kernels.common.checks import require_output_count
from circlet.kernels.common.fused_activation import get_fused_activation
from circlet.kernels.common.operands import get_output_zero, read_integer, read_integers, read_size_pairs
from circlet.kernels.node import Node
from circlet.kernels.registry import ConstantOperand, SizeOperand, kernel
from circlet.kernels.type_groups import ALL_TYPES, BYTE_TYPES
from circlet.schema.model import Tensor


def _requantize_concat_input(op: Node, x: Value, input_tensor: Tensor) -> Value:
    """Convert an 8-bit input to the output's quantization, in float32 as the reference does."""
    output_tensor = op.output
    if input_tensor.type not in BYTE_TYPES or not (input_tensor.quantization and output_tensor.quantization):
        return x
    if (input_tensor.scale, input_tensor.zero_point) == (output_tensor.scale, output_tensor.zero_point):
        return x
    multiplier = np.float32(input_tensor.scale) * (np.float32(1) / np.float32(output_tensor.scale))
    bias = np.float32(-input_tensor.zero_point) * multiplier
    bounds = np.iinfo(x.dtype)

    def compute_entries(values: Value) -> Value:
        quantized = round_away(values.cast(np.float32) * multiplier + bias) + float(output_tensor.zero_point)
        return quantized.clamp(bounds.min, bounds.max).cast(x.dtype)

    return tabulate(compute_entries, x)


@kernel("CONCATENATION", dtypes=ALL_TYPES)
def concatenation(op: Node, *inputs: Value) -> Value:
    activation = get_fused_activation(op)
    op.require(activation == "NONE", f"fused activation {activation}: expected NONE")
    parts = [_requantize_concat_input(op, x, op.get_input(index)) for index, x in enumerate(inputs)]
    return concat([part if part.rank else part[None] for part in parts], op.options.axis)


@kernel("PACK", dtypes=ALL_TYPES)
def pack(op: Node, *inputs: Value) -> Value:
    count = op.options.values_count
    op.require(count == len(inputs), f"values_count={count}: expected the number of inputs, {len(inputs)}")
    return concat([insert_axis(x, op.options.axis) for x in inputs], op.options.axis)


def _require_part_count(op: Node, part_count: int) -> None:
    op.require(part_count > 0, f"cannot split into {part_count} parts")
    require_output_count(op, part_count)


@kernel("SPLIT", dtypes=ALL_TYPES, keyed_on=1)
def split(op: Node, axis_operand: ConstantOperand, x: Value) -> list[Value]:
    axis, part_count = x.normalize_axis(read_integer(op, axis_operand, "axis")), op.options.num_splits
    _require_part_count(op, part_count)
    part_size, remainder = divmod(x.shape[axis], part_count)
    op.require(
        remainder == 0, f"num_splits={part_count}: expected a divisor of the dimension {x.shape[axis]}"
    )
    return [x.slice(axis, index * part_size, part_size) for index in range(part_count)]


@kernel("SPLIT_V", dtypes=ALL_TYPES)
def split_v(op: Node, x: Value, size_splits: SizeOperand, axis_operand: ConstantOperand) -> list[Value]:
    """Split `x` into parts of `size_splits`. One size may be -1, and is inferred from the others."""
    axis = x.normalize_axis(read_integer(op, axis_operand, "axis"))
    sizes = read_integers(op, size_splits, "size_splits")
    _require_part_count(op, len(sizes))
    message = f"size_splits={sizes}: expected non-negative sizes that sum to {x.shape[axis]}"
    if -1 in sizes:
        sizes[sizes.index(-1)] = x.shape[axis] - sum(sizes) - 1
    op.require(all(size >= 0 for size in sizes) and sum(sizes) == x.shape[axis], message)
    return [x.slice(axis, end - size, size) for size, end in zip(sizes, accumulate(sizes), strict=True)]


@kernel("UNPACK", dtypes=ALL_TYPES)
def unpack(op: Node, x: Value) -> list[Value]:
    axis = x.normalize_axis(op.options.axis)
    _require_part_count(op, x.shape[axis])
    output_shape = x.shape[:axis] + x.shape[axis + 1 :]
    return [x.slice(axis, index, 1).reshape(*output_shape) for index in range(x.shape[axis])]


@kernel("PAD", "PADV2", dtypes=ALL_TYPES)
def pad_with_constant(op: Node, x: Value, paddings: SizeOperand, fill: Value | None = None) -> Value:
    widths = read_size_pairs(op, paddings, "paddings", x.rank)
    return pad(x, widths, get_output_zero(op) if fill is None else fill.reshape())


@kernel("MIRROR_PAD", dtypes=ALL_TYPES)
def mirror_pad(op: Node, x: Value, paddings: SizeOperand) -> Value:
    excludes_edge = op.options.mode == "REFLECT"
    for axis, widths in enumerate(read_size_pairs(op, paddings, "paddings", x.rank)):
        if not is_same_shape(widths, (0, 0)):
            size = x.shape[axis]
            max_width = size - int(excludes_edge)
            op.require(
                all(width <= max_width for width in widths),
                f"paddings[{axis}]={list(widths)}: cannot mirror more than {max_width} of {size} elements",
            )
            indices = make_index_vector(size + sum(widths)) - widths[0]
            indices = where(indices < 0, int(excludes_edge) - 1 - indices, indices)
            x = x.take(where(indices < size, indices, size + max_width - 1 - indices), axis)
    return x
