"""Converts an array to one sample, or to one sample per row."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from circlet.errors import InputError
from circlet.io.inputs.coercion import find_compatible_shape, select_conversion
from circlet.io.inputs.model_ports import AnnotatedPort, ModelPorts
from circlet.io.inputs.options import InputOptions
from circlet.io.inputs.pixel_normalization import find_channel_axis, swap_red_and_blue
from circlet.io.inputs.sample import Sample, Samples
from circlet.io.inputs.scale_detection import select_scale_check
from circlet.io.readers.errors import check_decoded_size
from circlet.io.readers.lazy_array import LazyArray
from circlet.ir import Array, Shape


def open_array_samples(
    name: str,
    array: LazyArray,
    port: AnnotatedPort,
    ports: ModelPorts,
    options: InputOptions,
    prefer_rows: bool = False,
) -> Samples:
    """Return `array` as one sample for `port`, or else one sample per row.

    If both shapes are compatible with the input, as with a dynamic batch dimension, `prefer_rows` decides.
    """
    options = restrict_options_to_port(options, ports, port, has_pixels=array.dtype == np.uint8)
    array_shape = find_compatible_shape(port, array.shape)
    row_shape = find_compatible_shape(port, array.shape[1:]) if array.shape else None
    is_single_sample = array_shape is not None and not (prefer_rows and row_shape is not None)
    sample_shape = array_shape if is_single_sample else row_shape
    if sample_shape is None:
        raise create_shape_error(array.shape, port)
    convert_dtype, conversion_note = select_conversion(array, port, options)
    check_scale = select_scale_check(array, port, options)
    bgr_axis = _find_bgr_axis(port, options)
    notes = [f"{port.name}: {conversion_note}"] if conversion_note else []
    if bgr_axis:
        notes.append(f"{port.name}: red and blue swapped")
    item_size = max(port.dtype.itemsize, array.dtype.itemsize)
    check_decoded_size(math.prod(sample_shape) * item_size, "the sample size")

    def convert_values(values: Array, sample_count: int = 1) -> Array:
        if check_scale and values.size:
            check_scale(values.reshape(sample_count, -1))
        return convert_dtype(swap_red_and_blue(values, bgr_axis) if bgr_axis else values)

    if is_single_sample:
        sample = Sample(name, [convert_values(array.read_all().reshape(sample_shape))])
        return Samples(1, lambda: iter([sample]), notes=notes)

    def convert_row(row_name: str, row: Array) -> Sample:
        try:
            return Sample(row_name, [convert_values(row.reshape(sample_shape))])
        except InputError as error:
            return Sample(row_name, [], error=f"{row_name}: {error}")

    def read_samples() -> Iterator[Sample]:
        start = 0
        for block in array.read_blocks():
            row_names = enumerate(f"{name}[{row}]" for row in range(start, start + len(block)))
            try:
                rows = convert_values(block.reshape(len(block), *sample_shape), len(block))
            except InputError:  # retry row by row, so that only the invalid rows fail
                yield from (convert_row(row_name, block[index, ...]) for index, row_name in row_names)
            else:
                yield from (Sample(row_name, [rows[index, ...]]) for index, row_name in row_names)
            start += len(block)

    return Samples(array.shape[0], read_samples, notes=notes)


def create_shape_error(shape: Shape, port: AnnotatedPort) -> InputError:
    return InputError(f"shape {list(shape)} is incompatible with {port}")


def restrict_options_to_port(
    options: InputOptions, ports: ModelPorts, port: AnnotatedPort, has_pixels: bool
) -> InputOptions:
    """Drop the image options that do not apply to `port`, if another input of the model may use them."""
    if len(ports.inputs) == 1:
        return options
    if not has_pixels:
        options = replace(options, range=None, mean=None, std=None)
    swaps_channels = options.bgr and len(port.shape) > 2 and find_channel_axis(port, options) is not None
    return replace(options, bgr=swaps_channels)


def _find_bgr_axis(port: AnnotatedPort, options: InputOptions) -> int | None:
    """Return the axis along which --bgr swaps channels, or None if there is nothing to swap."""
    if not options.bgr:
        return None
    axis = find_channel_axis(port, options)
    if axis is None and len(port.shape) < 3:
        raise InputError(f"--bgr requires a channel axis, but {port} has none")
    return axis if axis and port.shape_signature[axis] > 1 else None
