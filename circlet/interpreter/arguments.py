"""Validates and normalizes the shapes, tensor keys and sample batches that a caller passes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from circlet.diagnostics import quote_name
from circlet.errors import InputError
from circlet.interpreter.ports import Port
from circlet.interpreter.signatures import EntryPoint
from circlet.ir import Array, Shape

type InputShapes = Sequence[Sequence[int]] | Mapping[str, Sequence[int]]
type TensorKey = int | str  # a tensor's index or name
type TensorKeys = Iterable[TensorKey] | TensorKey


def resolve_input_shapes(entry_point: EntryPoint, shapes: InputShapes | None) -> tuple[Shape, ...]:
    """Return one shape for each input. An input that a mapping omits has its stored shape."""
    input_shapes: list[Sequence[int]] = [port.shape for port in entry_point.inputs]
    if isinstance(shapes, Mapping):
        for name, shape in shapes.items():
            input_shapes[entry_point.find_input_index(name)] = shape
    elif shapes is not None:
        input_shapes = entry_point.bind_arguments(shapes, {})
    for port, shape in zip(entry_point.inputs, input_shapes, strict=True):
        if np.ndim(shape) != 1 or not all(isinstance(size, int | np.integer) and size >= 0 for size in shape):
            raise InputError(
                f"invalid shape {shape!r} for input {quote_name(port.name)}: "
                "expected a sequence of non-negative integers"
            )
    return tuple(tuple(map(int, shape)) for shape in input_shapes)


def list_tensor_keys(keys: TensorKeys) -> list[TensorKey]:
    """Return `keys` as a list. A single index or name becomes a list of one."""
    return [keys] if isinstance(keys, int | np.integer | str) else list(keys)


def coerce_samples(port: Port, samples: Any) -> Array:
    """Return an array whose items along the first axis are valid inputs for `port`."""
    if _is_quantized_per_axis(port):
        batch = np.stack([port.coerce_input(np.reshape(sample, port.shape)) for sample in samples])
    else:
        batch = port.coerce_input(samples, allow_any_shape=True)
    if batch.ndim and port.accepts_shape(batch.shape[1:]):
        return batch
    if batch.ndim and port.accepts_shape((1, *batch.shape[1:])):
        return batch[:, None]
    raise InputError(
        f"input {quote_name(port.name)} must hold samples of {port.format_type()} along its first axis, "
        f"but is {batch.dtype}{list(batch.shape)}"
    )


def dequantize_samples(port: Port, batch: Array) -> Array:
    if _is_quantized_per_axis(port):
        return np.stack([port.dequantize(sample) for sample in batch])
    return port.dequantize(batch)


def _is_quantized_per_axis(port: Port) -> bool:
    """Such a port converts one sample at a time, because its quantization axis refers to one sample."""
    return port.quantization is not None and port.quantization.scales.size > 1
