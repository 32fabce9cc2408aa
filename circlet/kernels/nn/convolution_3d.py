"""CONV_3D and CONV_3D_TRANSPOSE, lowered to 2-D convolutions with the depth taps as input channels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from circlet.ir import Value, convolve, convolve_transposed, pad, where
from circlet.ir.ops.reduction import Pair
from circlet.kernels.common.array_ops import make_index_vector, make_indices
from circlet.kernels.common.checks import require_rank
from circlet.kernels.common.fused_activation import apply_activation, get_fused_activation
from circlet.kernels.common.operands import read_sizes
from circlet.kernels.common.padding import check_valid_window, compute_axis_padding
from circlet.kernels.nn.transposed_convolution import describe_output_shape_mismatch
from circlet.kernels.node import Node
from circlet.kernels.registry import ConstantOperand, kernel
from circlet.kernels.type_groups import FLOAT32


class _AxisGeometry(NamedTuple):
    """One spatial axis of a forward convolution."""

    stride: int
    dilation: int
    padding: Pair
    output_size: int


def _compute_geometry(op: Node, input_shape: Sequence[int], weights: Value) -> list[_AxisGeometry]:
    """Return the depth, height and width geometry of a forward convolution over an NDHWC `input_shape`."""
    axes = []
    for name, size, kernel_size in zip("dhw", input_shape[1:4], weights.shape[:3], strict=True):
        stride, dilation = op.options[f"stride_{name}"], op.options[f"dilation_{name}_factor"]
        padding = compute_axis_padding(op.options.padding, size, kernel_size, stride, dilation)
        check_valid_window(op.options.padding, size, kernel_size, stride, dilation)
        output_size = max((size + sum(padding) - (kernel_size - 1) * dilation - 1) // stride + 1, 0)
        axes.append(_AxisGeometry(stride, dilation, padding, output_size))
    return axes


def _make_range(count: int) -> Value:
    return make_index_vector(count, np.int64)


def _take_or_zero(x: Value, axis: int, coordinates: Value, stride: int = 1) -> Value:
    """Gather x[coordinates / stride] along `axis`. Fractional and out-of-range indices read zero."""
    size = x.shape[axis]
    is_valid = (coordinates >= 0) & (coordinates < size * stride) & (coordinates % stride).equal(0)
    indices = np.asarray(where(is_valid, coordinates / stride, size).data)
    if np.array_equal(indices.ravel(), make_indices(size)):
        return x.reshape(*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    widths = [(0, other_axis == axis and size in indices) for other_axis in range(x.rank)]
    return pad(x, widths).take(indices, axis)


def _fold_depth_taps(taps: Value) -> Value:
    """Rearrange [N, D, taps, H, W, C] into [N * D, H, W, taps * C]."""
    batch, depth, tap_count, height, width, channels = taps.shape
    return taps.move_axis(2, 4).reshape(batch * depth, height, width, tap_count * channels)


def _apply_epilogue(op: Node, planes: Value, bias: Value | None, batch: int, depth: int) -> Value:
    """Add the bias, apply the fused activation, and reshape [N * D, H, W, C] to NDHWC."""
    biased = planes if bias is None else planes + bias.reshape(planes.shape[3])
    return apply_activation(biased, get_fused_activation(op)).reshape(batch, depth, *planes.shape[1:])


@kernel("CONV_3D", dtypes=FLOAT32)
def conv_3d(op: Node, x: Value, weights: Value, bias: Value | None = None) -> Value:
    require_rank(op, x, 5)
    require_rank(op, weights, 5, "weights")
    tap_count, kernel_height, kernel_width, input_channels, output_channels = weights.shape
    op.require(
        input_channels == x.shape[4],
        f"weights.shape={list(weights.shape)}: expected {x.shape[4]} input channels",
    )
    depth, height, width = _compute_geometry(op, x.shape, weights)
    window_starts = _make_range(depth.output_size)[:, None] * depth.stride
    coordinates = window_starts + _make_range(tap_count) * depth.dilation - depth.padding[0]
    filter_shape = output_channels, kernel_height, kernel_width, tap_count * input_channels
    planes = convolve(
        _fold_depth_taps(_take_or_zero(x, 1, coordinates)),
        weights.transpose(4, 1, 2, 0, 3).reshape(*filter_shape),
        stride=(height.stride, width.stride),
        dilation=(height.dilation, width.dilation),
        padding=(height.padding, width.padding),
    )
    return _apply_epilogue(op, planes, bias, x.shape[0], depth.output_size)


@kernel("CONV_3D_TRANSPOSE", dtypes=FLOAT32, keyed_on=2)
def conv_3d_transpose(
    op: Node, shape: ConstantOperand, weights: Value, x: Value, bias: Value | None = None
) -> Value:
    require_rank(op, weights, 5, "weights")
    output_shape = read_sizes(op, shape, "output_shape", 5)
    batch, output_depth, output_height, output_width, _ = output_shape
    tap_count, kernel_height, kernel_width, output_channels, input_channels = weights.shape
    depth, height, width = _compute_geometry(op, output_shape, weights)
    op.require(
        output_shape[4] == output_channels
        and x.shape == (batch, depth.output_size, height.output_size, width.output_size, input_channels)
        and (op.options.padding == "SAME" or 0 not in x.shape[1:4]),
        describe_output_shape_mismatch(output_shape, x, weights),
    )
    padded_depths = _make_range(output_depth)[:, None] + depth.padding[0]
    coordinates = padded_depths - _make_range(tap_count) * depth.dilation
    filter_shape = output_channels, kernel_height, kernel_width, tap_count * input_channels
    planes = convolve_transposed(
        _fold_depth_taps(_take_or_zero(x, 1, coordinates, depth.stride)),
        weights.transpose(3, 1, 2, 0, 4).reshape(*filter_shape),
        (output_height, output_width),
        (height.stride, width.stride),
        (height.padding[0], width.padding[0]),
        dilation=(height.dilation, width.dilation),
    )
    return _apply_epilogue(op, planes, bias, batch, output_depth)
