"""Matrix products with blockwise-quantized weights."""

import numpy as np

from circlet.ir import Array, BlockwiseMatmul, Value, apply, constant, dense, matmul, pad, round_away
from circlet.ir.ops.blockwise import BLOCK_SIZE_MULTIPLE
from circlet.ir.value import as_value
from circlet.kernels.common.fused_activation import get_activation_bounds
from circlet.kernels.common.loops import build_scan
from circlet.kernels.quantization.affine import (
    dequantize,
    expand_blocks,
    get_quantization,
    get_zero_point,
    quantize_bounds,
)
from circlet.kernels.quantization.dynamic_range import DynamicQuantizedTensor
from circlet.schema.model import Tensor


def _center_weights(weights: Value, weight_tensor: Tensor, zero_points: Value) -> tuple[Value, Value | None]:
    """Subtract an integer near each block's zero point from `weights`, and return any float32 remainders.

    4-bit weights get one offset for all blocks, so that they still fit 4 bits.
    """
    if weights.dtype == np.int8 and not get_quantization(weight_tensor).zero_points.any():
        return weights, None
    remainders = zero_points.cast(np.float32)
    if weight_tensor.type == "uint4":
        weights, remainders = weights.cast(np.int8) - 8, remainders - 8
    elif weight_tensor.type not in ("int4", "int2"):
        offsets = remainders.clamp(-255, 255).cast(np.int16)
        blocks = weights.reshape(*offsets.shape, -1).cast(np.int16) - offsets[..., None]
        weights, remainders = blocks.reshape(*weights.shape), remainders - offsets.cast(np.float32)
    return weights, remainders if np.any(remainders.data) else None


def multiply_blockwise(
    x: DynamicQuantizedTensor, weights: Value, weight_tensor: Tensor, scales: Value | None = None
) -> Value:
    """Return x[rows, depth] @ weights[units, depth].T in float32.

    `x` has one scale per row, or one per block of each row. `scales` are those of `weight_tensor`, if they
    have been folded from others.
    """
    quantization = get_quantization(weight_tensor)
    (row_count, depth), unit_count = x.values.shape, weights.shape[0]
    block_size = min(quantization.block_size, max(depth, 1))
    block_count = -(-depth // block_size)
    input_zero_point = as_value(x.zero_point, x.values.dtype).reshape(-1, 1)

    def center_input(*row_shape: int) -> Value:
        return x.values.reshape(row_count, *row_shape).cast(np.float32) - input_zero_point[..., None].cast(
            np.float32
        )

    has_partial_block = depth % block_size != 0
    has_integer_product = weights.data is not None and weights.dtype.itemsize == x.values.dtype.itemsize == 1
    if has_partial_block or block_size % BLOCK_SIZE_MULTIPLE or not has_integer_product:
        row_shape = (1, depth) if has_partial_block else (block_count, block_size)
        dequantized_input = center_input(*row_shape) * x.scale[..., None]
        return dense(dequantized_input.reshape(row_count, depth), dequantize(weights, weight_tensor))

    def expand_to_units(parameters: Value) -> Value:
        if not quantization.block_shape:
            return parameters
        expanded = expand_blocks(parameters, quantization, weights.shape, [0])
        return expanded.broadcast((unit_count, block_count))

    scales = expand_to_units(constant(quantization.scales) if scales is None else scales).cast(np.float32)
    zero_points = expand_to_units(constant(quantization.zero_points))
    weights, remainders = _center_weights(weights, weight_tensor, zero_points)
    has_block_scales = x.scale.shape[1] != 1
    operands = x.values, input_zero_point, weights, scales, *[x.scale] * has_block_scales
    products = apply(BlockwiseMatmul(block_size), *operands)
    if remainders is not None:  # each contributes remainder * sum(input block)
        block_sums = center_input(block_count, block_size).sum(2)
        corrections = remainders * scales
        products = products - dense(block_sums * x.scale if has_block_scales else block_sums, corrections)
    return products if has_block_scales else products * x.scale


def accumulate_blocks(
    x: Value, input_tensor: Tensor, weights: Value, weight_tensor: Tensor, transposed: bool
) -> Value:
    """Return (x - zero point) @ dequantized weights in float64, in steps of the input scale.

    `x` is [..., rows, depth]. `weights` is [..., depth, units], or [..., units, depth] if `transposed`.
    The blocks along the depth are added in order, as in the reference, so the result is bit-exact.
    """
    quantization = get_quantization(weight_tensor)
    depth_axis = weights.rank - (1 if transposed else 2)
    depth = weights.shape[depth_axis]
    block_size = min(quantization.block_shape[depth_axis], max(depth, 1))
    block_count = -(-depth // block_size)
    other_axes = [axis for axis in range(weights.rank) if axis != depth_axis]

    def split_depth(values: Value, fill: int) -> Value:
        """Pad and reshape [..., depth] to [block_count, ..., block_size]."""
        widths = [*[(0, 0)] * (values.rank - 1), (0, block_count * block_size - values.shape[-1])]
        return pad(values, widths, fill).reshape(*values.shape[:-1], block_count, block_size).move_axis(-2, 0)

    def split_parameters(parameters: Array) -> Value:
        """Expand per-block scales or zero points to [block_count, ..., 1, units]."""
        expanded = expand_blocks(constant(parameters, np.float32), quantization, weights.shape, other_axes)
        by_block = expanded.move_axis(depth_axis, 0)[..., None, :]
        return by_block.broadcast((block_count, *by_block.shape[1:]))

    input_zero_point = get_zero_point(input_tensor)
    product_bits = 9 + 8 * weights.dtype.itemsize  # an 8-bit input minus its zero point has 9 bits
    accumulator_dtype = np.int64 if block_size << product_bits > 1 << 31 else np.int32

    def add_block(
        total: Value, x_block: Value, weight_block: Value, scale: Value, zero_point: Value
    ) -> list[Value]:
        weight_block = weight_block.move_axis(-1, -2)
        products = matmul(x_block, weight_block, a_zero_point=input_zero_point, dtype=accumulator_dtype)
        products = products.cast(np.float64)
        if quantization.zero_points.any():
            centered_block = x_block.cast(accumulator_dtype) - input_zero_point
            row_sums = centered_block.sum(-1, keepdims=True).cast(np.float64)
            products = products - zero_point.cast(np.float64) * row_sums
        return [total + scale.cast(np.float64) * products]

    output_shape = matmul(x, weights.move_axis(-1, -2) if transposed else weights).shape
    sequences = [
        split_depth(x, input_zero_point),
        split_depth(weights.move_axis(depth_axis, -1), 0),
        split_parameters(quantization.scales),
        split_parameters(quantization.zero_points),
    ]
    return build_scan(add_block, [constant(0, np.float64).broadcast(output_shape)], sequences)[0]


def round_to_output(steps: Value, tensor: Tensor, activation: str = "NONE") -> Value:
    """Round float64 steps of the tensor's scale, add its zero point, and clamp to the activation range."""
    low, high = quantize_bounds(tensor, get_activation_bounds(activation))
    return (round_away(steps) + get_zero_point(tensor)).clamp(low, high).cast(tensor.dtype)
