"""Gradients of `Contraction` and `ReduceWindow`. Those of a convolution are themselves convolutions."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from circlet.ir.autodiff.rules import remove_padding, scatter_add
from circlet.ir.builders.convolution import Padding, convolve, convolve_depthwise, matmul
from circlet.ir.builders.math import arg_extremum, concat, where
from circlet.ir.builders.transposed_convolution import convolve_transposed
from circlet.ir.ops.reduction import Contraction, Pair, ReduceWindow, WindowGeometry
from circlet.ir.value import Value, apply, constant


def compute_input_gradient(result: Value, gradient: Value, pad_widths: Sequence[Pair]) -> Value:
    """Return the gradient of the first operand of `result`, with `pad_widths` cropped from each axis."""
    primitive, x = result.primitive, result.operands[0]
    assert isinstance(primitive, Contraction | ReduceWindow)
    geometry, channel_count = primitive.geometry, x.shape[3]
    if isinstance(primitive, ReduceWindow) and primitive.kind != "dot":
        return remove_padding(_compute_pool_gradient(primitive, x, gradient), pad_widths)
    weights = result.operands[1]
    if isinstance(primitive, ReduceWindow):
        group_count, weights = channel_count, weights.transpose(2, 0, 1)[None, ..., None]
    else:  # swap the input and output channels within each group
        group_count, (weight_batch, filter_count, *_, depth) = primitive.groups, weights.shape
        grouped = weights.reshape(
            weight_batch, group_count, filter_count // group_count, *geometry.size, depth
        )
        weights = grouped.transpose(0, 1, 5, 3, 4, 2).reshape(weight_batch, channel_count, *geometry.size, -1)

    def apply_filters(values: Value, filters: Value, padding: Padding, dilation: Pair) -> Value:
        if isinstance(primitive, Contraction):
            return convolve(values, filters, padding=padding, dilation=dilation)
        filters = filters.reshape(*filters.shape[-4:-1]).transpose(1, 2, 0)
        return convolve_depthwise(values, filters, padding=padding, dilation=dilation)

    def convolve_phases(values: Value, filters: Value, padding: Padding, dilation: Pair) -> Value:
        # A grouped convolution maps filters to groups by their index, so it takes one phase at a time.
        chunk_size = channel_count if group_count > 1 else filters.shape[0]
        phases = [
            apply_filters(values, filters[start : start + chunk_size], padding, dilation)
            for start in range(0, filters.shape[0], chunk_size)
        ]
        return concat(phases, 3)

    batch_widths, row_widths, column_widths, channel_widths = pad_widths
    if geometry.stride == (1, 1):  # a full convolution with the flipped kernel; a negative margin crops
        margins = [
            (extent - 1 - before, extent - 1 - after)
            for extent, (before, after) in zip(geometry.dilated_size, pad_widths[1:3], strict=True)
        ]
        row_padding, column_padding = ((max(before, 0), max(after, 0)) for before, after in margins)
        crop_widths = [(max(-before, 0), max(-after, 0)) for before, after in margins]
        flipped = weights[:, :, ::-1, ::-1]
        uncropped = apply_filters(gradient, flipped, (row_padding, column_padding), geometry.dilation)
        return remove_padding(uncropped, [batch_widths, *crop_widths, channel_widths])
    size = x.shape[1] - sum(row_widths), x.shape[2] - sum(column_widths)
    crop = row_widths[0], column_widths[0]
    has_shared_weights = weights.shape[0] == 1
    batches = (
        [gradient]
        if has_shared_weights
        else [gradient[index : index + 1] for index in range(gradient.shape[0])]
    )
    batch_gradients = [
        convolve_transposed(
            batch,
            weights[index],
            size,
            geometry.stride,
            crop,
            dilation=geometry.dilation,
            convolve_phases=convolve_phases,
        )
        for index, batch in enumerate(batches)
    ]
    return remove_padding(concat(batch_gradients, 0), [batch_widths, (0, 0), (0, 0), channel_widths])


def _compute_window_indices(geometry: WindowGeometry, x: Value, axis: int) -> Value:
    """Return the input indices [output index, tap] along the rows (axis 1) or the columns (axis 2)."""
    spatial_axis = axis - 1
    starts = np.arange(geometry.compute_output_size(x.shape)[spatial_axis]) * geometry.stride[spatial_axis]
    tap_offsets = np.arange(geometry.size[spatial_axis]) * geometry.dilation[spatial_axis]
    return constant(starts[:, None] + tap_offsets, np.int32)


def _compute_pool_gradient(pool: ReduceWindow, x: Value, gradient: Value) -> Value:
    """Differentiate a pool as a horizontal 1-D pool followed by a vertical one.

    Among equal maxima, the first receives the whole gradient.
    """
    geometry = pool.geometry
    horizontal = WindowGeometry((1, geometry.size[1]), (1, geometry.stride[1]), (1, geometry.dilation[1]))
    for axis, source in ((1, apply(replace(pool, geometry=horizontal), x)), (2, x)):
        indices = _compute_window_indices(geometry, x, axis)
        windows = source.take(indices, axis)
        gradient = gradient.reshape(*gradient.shape[: axis + 1], 1, *gradient.shape[axis + 1 :])
        if pool.kind == "max":
            taps = constant(np.arange(indices.shape[1], dtype=np.int32)).reshape(-1, *[1] * (3 - axis))
            maximum_taps = arg_extremum(windows, axis + 1, largest=True).reshape(*gradient.shape)
            gradient = where(maximum_taps.equal(taps), gradient, 0)
        gradient = scatter_add(gradient.broadcast(windows.shape), indices, axis, source.shape)
    return gradient


def compute_weight_gradient(result: Value, gradient: Value) -> Value:
    """Return the gradient of the second operand of `result`."""
    primitive, (x, weights) = result.primitive, result.operands
    assert isinstance(primitive, Contraction | ReduceWindow)
    geometry = primitive.geometry
    if isinstance(primitive, ReduceWindow):
        # Fold the batch into the channels, and convolve the input with the output gradient as the kernel.
        height, width, channel_count = weights.shape
        x, kernel = (value.transpose(1, 2, 0, 3).reshape(*value.shape[1:3], -1) for value in (x, gradient))
        sums = convolve_depthwise(x[None], kernel, stride=geometry.dilation, dilation=geometry.stride)
        return sums[0, :height, :width].reshape(height, width, -1, channel_count).sum(2)
    (row_stride, column_stride), (_, row_count, column_count, filter_count) = geometry.stride, result.shape
    height, width = row_count * row_stride, column_count * column_stride
    tap_offsets = np.array(list(np.ndindex(geometry.size))) * geometry.dilation
    taps = [
        x[:, top : top + height : row_stride, left : left + width : column_stride]
        for top, left in tap_offsets.tolist()
    ]
    weight_batch, group_count, depth = weights.shape[0], primitive.groups, weights.shape[4]
    patches = concat([tap.reshape(weight_batch, -1, group_count, depth) for tap in taps], 3)
    patches = patches.transpose(0, 2, 1, 3)
    gradient = gradient.reshape(weight_batch, -1, group_count, filter_count // group_count)
    gradient = gradient.transpose(0, 2, 1, 3)
    # gradient^T @ patches equals (patches^T @ gradient)^T. Use the form that transposes fewer elements.
    if gradient.size <= patches.size + weights.size:
        return matmul(gradient.move_axis(2, 3), patches).reshape(*weights.shape)
    return matmul(patches.move_axis(2, 3), gradient).move_axis(2, 3).reshape(*weights.shape)
