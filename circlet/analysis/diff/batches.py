"""Splits an input with a dynamic batch dimension into one sample for each row."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from circlet.analysis.diff.tensor_values import are_identical
from circlet.errors import CircletError, InputError
from circlet.interpreter import load
from circlet.io.inputs.loader import InputArgument, open_samples
from circlet.io.inputs.model_ports import DYNAMIC_SIZE, AnnotatedPort, ModelPorts
from circlet.io.inputs.options import InputOptions
from circlet.io.inputs.random_data import make_random_array
from circlet.io.inputs.sample import Sample, Samples
from circlet.ir import Array
from circlet.schema import Model


def find_batch_inputs(model: Model) -> list[int]:
    """Return the indices of the inputs whose first dimension is a dynamic batch.

    A dynamic first dimension may also be time, or a list of boxes. It is a batch if every output has one
    row for each input row, and that row depends on no other. Three runs on random rows test this.
    """
    ports = ModelPorts.from_model(model)
    dynamic_indices = [index for index, port in enumerate(ports.inputs) if _has_dynamic_first_dimension(port)]
    if all(len(ports.inputs[index].shape) < 2 for index in dynamic_indices):
        return []
    generator = np.random.default_rng(0)
    first_row, second_row = (
        [make_random_array(_fix_batch_size(port), generator) for port in ports.inputs] for _ in range(2)
    )

    def run_batch(*rows: list[Array]) -> Sequence[Array]:
        inputs = list(first_row)
        for index in dynamic_indices:
            inputs[index] = np.concatenate([row[index] for row in rows])
        interpreter.reset()
        return interpreter.run(*inputs)

    try:
        interpreter = load(model, "numpy", prepare=False)
        mixed_outputs = run_batch(first_row, second_row)
        first_outputs, second_outputs = run_batch(first_row, first_row), run_batch(second_row, second_row)
    except CircletError:  # the default sizes of the other dynamic dimensions may be too small to run
        return dynamic_indices if all(map(_has_dynamic_first_dimension, ports.outputs)) else []
    are_rows_independent = all(
        mixed.shape == first.shape == second.shape
        and mixed.shape[:1] == (2,)
        and are_identical(mixed, np.concatenate([first[:1], second[1:]]))
        for mixed, first, second in zip(mixed_outputs, first_outputs, second_outputs, strict=True)
    )
    return dynamic_indices if are_rows_independent else []


def open_batch_rows(ports: ModelPorts, arguments: Sequence[InputArgument], options: InputOptions) -> Samples:
    """Open the input files of a model with a dynamic batch, so that an array is streamed row by row."""
    try:
        return open_samples(
            replace(ports, inputs=tuple(map(_fix_batch_size, ports.inputs))), arguments, options
        )
    except InputError:  # a stack of batches matches only the dynamic shape
        return open_samples(ports, arguments, options)


def split_batches(samples: Samples, input_indices: Sequence[int]) -> Samples:
    """Return one sample for each row of the inputs at `input_indices`. The other inputs are repeated."""

    def split_sample(sample: Sample) -> Iterator[Sample]:
        batches = {
            index: part
            for index, part in enumerate(sample.inputs)
            if index in input_indices and isinstance(part, np.ndarray)
        }
        row_counts = {len(batch) for batch in batches.values()}
        if len(batches) < len(input_indices) or len(row_counts) != 1 or max(row_counts) < 2:
            yield sample
            return
        for row in range(row_counts.pop()):
            parts = [
                batches[index][row : row + 1] if index in batches else part
                for index, part in enumerate(sample.inputs)
            ]
            yield sample._replace(name=f"{sample.name}[{row}]", inputs=parts)

    def read_samples() -> Iterator[Sample]:
        for sample in samples:
            yield from split_sample(sample)

    return replace(samples, read=read_samples)


def _has_dynamic_first_dimension(port: AnnotatedPort) -> bool:
    return port.shape_signature[:1] == (DYNAMIC_SIZE,)


def _fix_batch_size(port: AnnotatedPort) -> AnnotatedPort:
    """Return `port` with a dynamic first dimension fixed at 1."""
    if not _has_dynamic_first_dimension(port):
        return port
    tensor = replace(port.tensor, shape=(1, *port.shape[1:]), shape_signature=(1, *port.shape_signature[1:]))
    return replace(port, tensor=tensor)
