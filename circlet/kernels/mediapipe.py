"""MediaPipe's custom operators. Their options are serialized LiteRT C structs."""

import struct

import numpy as np

from circlet.errors import UnsupportedError
from circlet.ir import Padding, Value, constant, convolve, convolve_transposed, floor, pad, pool, where
from circlet.ir.ops.reduction import Pair
from circlet.kernels.common.checks import check_tensor_size, require_rank, require_shape
from circlet.kernels.common.padding import compute_axis_padding, compute_image_padding
from circlet.kernels.node import Node
from circlet.kernels.registry import kernel
from circlet.kernels.type_groups import FLOAT32


def _unpack_options(op: Node, field_count: int) -> tuple[str, list[int]]:
    """Return the padding mode and the `field_count` int32 fields that follow it."""
    data, expected_size = op.operator.custom_options, 4 + 4 * field_count
    op.require(
        len(data) >= expected_size,
        f"custom options have {len(data)} bytes: expected at least {expected_size}",
    )
    padding, *fields = struct.unpack_from(f"<{1 + field_count}i", data)
    op.require(padding in (1, 2), f"padding={padding}: expected 1 (SAME) or 2 (VALID)")
    op.require(min(fields[:4]) > 0, f"strides and window sizes {fields[:4]}: expected positive values")
    return "SAME" if padding == 1 else "VALID", fields


def _read_pool_options(op: Node) -> tuple[str, Pair]:
    """Return the padding mode and the window size, which equals the stride."""
    mode, (stride_w, stride_h, width, height, activation) = _unpack_options(op, 5)
    if (stride_w, stride_h) != (width, height) or activation:
        raise UnsupportedError(
            f"window={height}x{width}, strides={stride_h}x{stride_w}, activation={activation}: "
            "expected strides equal to the window size, and no activation"
        )
    check_tensor_size((height, width), np.int64)
    return mode, (height, width)


@kernel("CUSTOM:Convolution2DTransposeBias", dtypes=FLOAT32)
def convolution_2d_transpose_bias(op: Node, x: Value, weights: Value, bias: Value) -> Value:
    require_rank(op, x, 4)
    require_rank(op, weights, 4, "weights")
    require_shape(op, bias, weights.shape[:1], "bias")
    op.require(
        weights.shape[3] == x.shape[3],
        f"weights.shape={list(weights.shape)}: expected {x.shape[3]} input channels",
    )
    mode, (stride_w, stride_h) = _unpack_options(op, 2)

    def compute_size_and_crop(axis: int, stride: int) -> Pair:
        """Return the stored output size if it is one of the `stride` valid sizes, or else the default."""
        input_size, kernel_size = x.shape[axis], weights.shape[axis]
        default_size = input_size * stride if mode == "SAME" else (input_size - 1) * stride + kernel_size
        min_size = default_size - stride + 1 if mode == "SAME" else default_size
        stored_size = op.output.shape[axis] if len(op.output.shape) == 4 else default_size
        size = stored_size if min_size <= stored_size < min_size + stride else default_size
        return size, compute_axis_padding(mode, size, kernel_size, stride)[0]

    def convolve_phases(values: Value, filters: Value, padding: Padding, dilation: Pair) -> Value:
        tiled_bias = bias.broadcast((filters.shape[0] // max(bias.size, 1), bias.size)).reshape(-1)
        return convolve(values, filters, padding=padding, dilation=dilation) + tiled_bias

    height, top = compute_size_and_crop(1, stride_h)
    width, left = compute_size_and_crop(2, stride_w)
    return convolve_transposed(
        x, weights, (height, width), (stride_h, stride_w), (top, left), convolve_phases=convolve_phases
    )


@kernel("CUSTOM:MaxPoolingWithArgmax2D", dtypes=FLOAT32)
def max_pooling_with_argmax_2d(op: Node, x: Value) -> list[Value]:
    """Return each window's maximum and its row-major index. MediaPipe stores an index as index + 0.1."""
    mode, window = _read_pool_options(op)
    height, width = window
    padding = compute_image_padding(mode, x, window, window)
    op.require(
        height <= x.shape[1] and width <= x.shape[2],
        f"window {list(window)} exceeds input.shape={list(x.shape)}",
    )
    x = pad(x, [(0, 0), *padding, (0, 0)], -np.inf)
    maxima = pool("max", x, window, stride=window)
    batch, rows, columns, channels = maxima.shape
    windows = x[:, : rows * height, : columns * width].reshape(batch, rows, height, columns, width, channels)
    # XNNPACK breaks ties in column-major order. A max pool over negated indices finds the lowest index.
    column_major_indices = np.arange(height * width, dtype=np.int32).reshape(width, height).T
    negated_indices = constant(-column_major_indices[:, None, :, None])
    candidates = where(windows.equal(maxima[:, :, None, :, None]), negated_indices, 1 - height * width)
    candidates = candidates.cast(np.float32).reshape(batch, rows * height, columns * width, channels)
    first_index = -pool("max", candidates, window, stride=window)
    column = floor((first_index + 0.5) / height)
    return [maxima, (first_index - column * height) * width + column + 0.1]


@kernel("CUSTOM:MaxUnpooling2D", dtypes=FLOAT32)
def max_unpooling_2d(op: Node, x: Value, indices: Value) -> Value:
    require_rank(op, x, 4)
    require_shape(op, indices, x.shape, "indices")
    _, (height, width) = _read_pool_options(op)
    batch, rows, columns, channels = x.shape
    window_indices = constant(np.arange(height * width, dtype=np.int32).reshape(height, 1, width, 1))
    is_selected = indices.cast(np.int32)[:, :, None, :, None].equal(window_indices)
    windows = where(is_selected, x[:, :, None, :, None], 0)
    return windows.reshape(batch, rows * height, columns * width, channels)
