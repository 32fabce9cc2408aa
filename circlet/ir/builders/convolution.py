"""Builders for convolutions, pools and matrix multiplications, including padding and zero points.

`Contraction` and `ReduceWindow` take no zero points: sum((x - z) * w) = sum(x * w) - z * sum(w), and the
second term is constant if the weights are. The identity is exact because integer sums wrap.
"""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from circlet.errors import ModelError
from circlet.ir.builders.math import pad
from circlet.ir.ops.reduction import (
    Contraction,
    Pair,
    ReduceWindow,
    SumFilters,
    WindowGeometry,
    get_identity_element,
    require_nhwc_shape,
)
from circlet.ir.primitive import DType, infer_broadcast_shape
from circlet.ir.value import Operand, Value, apply, as_value, constant, placeholder

type Padding = tuple[Pair, Pair]  # (top, bottom), (left, right)
NO_PADDING: Padding = ((0, 0), (0, 0))


def _pad_spatial_axes(x: Value, padding: Padding, fill: Operand) -> Value:
    require_nhwc_shape(x.shape)
    return pad(x, [(0, 0), *padding, (0, 0)], fill)


def _select_accumulator_dtype(x: Value, requested_dtype: DTypeLike | None = None) -> DType:
    if requested_dtype is not None:
        return np.dtype(requested_dtype)
    return np.dtype(np.int32) if x.dtype.kind in "iu" else x.dtype


def _subtract_zero_point(weights: Value, zero_point: ArrayLike) -> Value:
    if not np.any(zero_point):
        return weights
    wide_dtype = np.int16 if weights.dtype.itemsize == 1 else np.int32
    return weights.cast(wide_dtype) - constant(zero_point, wide_dtype)


def _convolve_with_zero_point(
    primitive: Contraction | ReduceWindow,
    x: Value,
    weights: Value,
    padding: Padding,
    x_zero_point: Operand,
    sum_weights: Callable[[], Value],
) -> Value:
    """Pad `x` with its zero point, apply `primitive`, and subtract x_zero_point * sum_weights()."""
    zero_point = as_value(x_zero_point, x.dtype)
    sums = apply(primitive, _pad_spatial_axes(x, padding, zero_point), weights)
    if zero_point.data is not None and not zero_point.data.any():
        return sums
    return sums - zero_point.cast(sums.dtype) * sum_weights()


def convolve(
    x: Value,
    weights: Value,
    *,
    stride: Pair = (1, 1),
    dilation: Pair = (1, 1),
    padding: Padding = NO_PADDING,
    x_zero_point: Operand = 0,
    weight_zero_point: ArrayLike = 0,
    dtype: DTypeLike | None = None,
) -> Value:
    """Convolve x[N,H,W,C] - x_zero_point with weights[O,kh,kw,C/groups] - weight_zero_point.

    The weights may have a leading batch axis of size N. `x_zero_point` is a number, or a value of x's dtype
    that broadcasts from [N,1,1,1]. `weight_zero_point` has 1 or O elements. Integers accumulate in int32
    unless `dtype` is int64.
    """
    if weights.rank not in (4, 5):
        raise ModelError(f"weights.shape={list(weights.shape)}: expected rank 4")
    accumulator_dtype = _select_accumulator_dtype(x, dtype)
    filters = _subtract_zero_point(
        weights if weights.rank == 5 else weights[None], np.reshape(weight_zero_point, (-1, 1, 1, 1))
    )
    weight_batch, filter_count, height, width, depth = filters.shape
    group_count = max(x.shape[-1] // depth, 1) if depth and x.rank else 1
    primitive = Contraction(WindowGeometry((height, width), stride, dilation), group_count, accumulator_dtype)

    def sum_weights() -> Value:
        shape = weight_batch, 1, 1, filter_count
        if filters.data is not None:  # NumPy sums them without making a widened copy
            return apply(SumFilters((2, 3, 4), False), filters).cast(accumulator_dtype).reshape(*shape)
        return filters.cast(accumulator_dtype).sum((2, 3, 4)).reshape(*shape)

    return _convolve_with_zero_point(primitive, x, filters, padding, x_zero_point, sum_weights)


def convolve_depthwise(
    x: Value,
    weights: Value,
    *,
    stride: Pair = (1, 1),
    dilation: Pair = (1, 1),
    padding: Padding = NO_PADDING,
    x_zero_point: Operand = 0,
    weight_zero_point: ArrayLike = 0,
    dtype: DTypeLike | None = None,
) -> Value:
    """Convolve each channel separately with weights[kh,kw,C*multiplier].

    Output channel c*multiplier + m reads input channel c. The keyword arguments are those of `convolve`.
    """
    require_nhwc_shape(x.shape)
    if weights.rank != 3:
        raise ModelError(f"depthwise weights.shape={list(weights.shape)}: expected rank 3 (HWC)")
    height, width, filter_count = weights.shape
    channel_count = x.shape[3]
    if not channel_count or filter_count % channel_count:
        raise ModelError(
            f"the filter count is {filter_count}: expected a multiple of the {channel_count} input channels"
        )
    filters = _subtract_zero_point(weights, weight_zero_point)
    accumulator_dtype = _select_accumulator_dtype(x, dtype)
    if channel_count == 1:  # an ordinary convolution
        return convolve(
            x,
            filters.transpose(2, 0, 1)[..., None],
            stride=stride,
            dilation=dilation,
            padding=padding,
            x_zero_point=x_zero_point,
            dtype=accumulator_dtype,
        )
    if filter_count > channel_count:
        x = (
            x[..., None]
            .broadcast((*x.shape, filter_count // channel_count))
            .reshape(*x.shape[:3], filter_count)
        )
    primitive = ReduceWindow("dot", WindowGeometry((height, width), stride, dilation), accumulator_dtype)
    return _convolve_with_zero_point(
        primitive, x, filters, padding, x_zero_point, lambda: filters.cast(accumulator_dtype).sum((0, 1))
    )


def pool(
    kind: Literal["sum", "max"], x: Value, size: Pair, *, stride: Pair = (1, 1), padding: Padding = NO_PADDING
) -> Value:
    """Reduce each window of x[N,H,W,C]. Padding is the identity element; integer sums are int32."""
    dtype = _select_accumulator_dtype(x) if kind == "sum" else x.dtype
    primitive = ReduceWindow(kind, WindowGeometry(size, stride), dtype)
    return apply(primitive, _pad_spatial_axes(x, padding, get_identity_element(kind, x.dtype)))


def dense(
    x: Value,
    weights: Value,
    *,
    x_zero_point: Operand = 0,
    weight_zero_point: ArrayLike = 0,
    dtype: DTypeLike | None = None,
) -> Value:
    """Multiply x[..., K] by weights[O, K], giving [..., O].

    If `x_zero_point` is a Value, it is a scalar or has shape [..., 1].
    """
    if x.rank < 1 or weights.rank != 2 or x.shape[-1] != weights.shape[1]:
        raise ModelError(
            f"weights.shape={list(weights.shape)}: expected rank 2 and the last dimension of "
            f"input.shape={list(x.shape)}"
        )
    row_count, (filter_count, depth) = math.prod(x.shape[:-1]), weights.shape
    if isinstance(x_zero_point, Value):
        x_zero_point = x_zero_point.reshape(x_zero_point.size, 1, 1, 1)
    rows, filters = x.reshape(row_count, 1, 1, depth), weights.reshape(filter_count, 1, 1, depth)
    sums = convolve(
        rows, filters, x_zero_point=x_zero_point, weight_zero_point=weight_zero_point, dtype=dtype
    )
    return sums.reshape(*x.shape[:-1], filter_count)


def matmul(
    a: Value, b: Value, *, a_zero_point: int = 0, b_zero_point: int = 0, dtype: DTypeLike | None = None
) -> Value:
    """Return (a - a_zero_point) @ (b - b_zero_point). Both ranks are at least 2; batch axes broadcast."""
    if min(a.rank, b.rank) < 2 or a.shape[-1] != b.shape[-2]:
        raise ModelError(
            f"cannot multiply matrices of shapes {list(a.shape)} and {list(b.shape)}: "
            "expected [..., M, K] and [..., K, N]"
        )
    batch_shape = infer_broadcast_shape(placeholder(a.shape[:-2], bool), placeholder(b.shape[:-2], bool))
    batch_size, row_count, (depth, column_count) = math.prod(batch_shape), a.shape[-2], b.shape[-2:]
    x = a.broadcast((*batch_shape, row_count, depth)).reshape(batch_size, 1, row_count, depth)
    weight_batch = 1 if math.prod(b.shape[:-2]) == 1 else batch_size
    matrices = b if weight_batch == 1 else b.broadcast((*batch_shape, depth, column_count))
    transposed = matrices.reshape(weight_batch, depth, column_count).transpose(0, 2, 1)
    weights = transposed.reshape(weight_batch, column_count, 1, 1, depth)
    if b.data is not None or not b_zero_point:
        sums = convolve(x, weights, x_zero_point=a_zero_point, weight_zero_point=b_zero_point, dtype=dtype)
    else:  # non-constant weights are not widened; their zero point costs one sum per row instead
        sums = convolve(x, weights, x_zero_point=a_zero_point, dtype=dtype)
        sums = sums - (x.cast(sums.dtype) - a_zero_point).sum(3, keepdims=True) * b_zero_point
    return sums.reshape(*batch_shape, row_count, column_count)
