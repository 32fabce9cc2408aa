"""Runs a plan into arrays that the caller provides. An array that is also an input is updated in place."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from circlet.diagnostics import quote_name
from circlet.errors import InputError
from circlet.interpreter.ports import Port
from circlet.ir import Array, Executable
from circlet.ir.primitive import TensorType


def resolve_output_buffers(
    names: Mapping[str, int], output_count: int, buffers: Mapping[Any, Any]
) -> dict[int, Array]:
    """Return the arrays of `buffers`, whose keys are output names or indices, by index."""
    if not isinstance(buffers, Mapping):
        raise InputError(f"output_buffers has type {type(buffers).__name__}: expected a dict by output name")
    arrays: dict[int, Array] = {}
    for key, array in buffers.items():
        index = names.get(key) if isinstance(key, str) else key
        if not isinstance(index, int) or not 0 <= index < output_count:
            raise InputError(
                f"output_buffers: the model has no output {key!r}; it has {', '.join(map(quote_name, names))}"
            )
        if not (isinstance(array, np.ndarray) and array.flags.writeable):
            raise InputError(f"output_buffers[{key!r}] must be a writable NumPy array")
        if arrays.setdefault(index, array) is not array:
            raise InputError(f"output_buffers has two arrays for output {index}")
    check_buffers_are_disjoint(arrays)
    return arrays


def check_buffers_are_disjoint(buffers: Mapping[int, Array]) -> None:
    if overlapping := _find_overlaps(list(buffers.values())):
        index = list(buffers)[min(overlapping)]
        raise InputError(f"the buffer of output {index} shares memory with that of another output")


def check_buffer_types(
    buffers: Mapping[int, Array], types: Sequence[TensorType], ports: Sequence[Port]
) -> None:
    for index, array in buffers.items():
        shape, dtype = types[index]
        if array.shape != shape or array.dtype != dtype:
            raise InputError(
                f"output_buffers[{quote_name(ports[index].name)}] is {array.dtype}{list(array.shape)}: "
                f"expected {dtype}{list(shape)}"
            )


def _find_overlaps(arrays: Sequence[Array]) -> set[int]:
    """Return the indices of the arrays that share memory with another."""
    owners = [array if array.base is None else array.base for array in arrays]
    are_allocations = all(type(owner) is np.ndarray and owner.base is None for owner in owners)
    if are_allocations and len(set(map(id, owners))) == len(owners):
        return set()
    extents = sorted((*byte_bounds(array), index) for index, array in enumerate(arrays) if array.size)
    if all(end <= start for (_, end, _), (start, _, _) in pairwise(extents)):
        return set()
    overlapping = set()
    for position, (_, end, index) in enumerate(extents):
        for other_start, _, other_index in extents[position + 1 :]:
            if other_start >= end:
                break
            if np.shares_memory(arrays[index], arrays[other_index]):
                overlapping |= {index, other_index}
    return overlapping


def _is_same_array(first: Array, second: Array) -> bool:
    return first is second or first.__array_interface__ == second.__array_interface__


def select_destinations(
    executable: Executable, inputs: list[Array], buffers: Mapping[int, Array]
) -> list[Array]:
    """Return an array for each output: its buffer if the program can write that directly, or else a new one.

    An input that is updated in place is replaced in `inputs` by its buffer.
    """
    direct = {
        index: array
        for index, array in buffers.items()
        if type(array) is np.ndarray and array.flags.c_contiguous and array.flags.aligned
    }
    other_inputs = dict(enumerate(inputs))
    for input_index, output_index in executable.in_place_pairs:
        if output_index in direct and _is_same_array(inputs[input_index], direct[output_index]):
            inputs[input_index] = direct[output_index]
            del other_inputs[input_index]
    overlapping = _find_overlaps([*direct.values(), *other_inputs.values()])
    direct = {
        index: array for position, (index, array) in enumerate(direct.items()) if position not in overlapping
    }
    return [
        direct[index] if index in direct else np.empty(*item)
        for index, item in enumerate(executable.output_types)
    ]
