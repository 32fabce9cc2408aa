"""Recognizes the write to a TensorFlow tensor list, such as the output sequence of a Keras RNN.

The converter expresses `list[i] = item` as `CONCATENATION(list[:i], item, list[i + 1:])`. The shapes of the
two slices depend on `i`, but that of the result does not, so the three operators become one `UpdateSlice`.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from circlet.ir import Broadcast, Map, Reshape, UpdateSlice, Value, apply, check_all, constant, split_vector
from circlet.kernels.quantization.affine import has_same_quantization
from circlet.schema import Subgraph, Tensor


class ListWrite(NamedTuple):
    """The indices of the SLICE operators whose results are the first and last input of a CONCATENATION."""

    head_index: int
    tail_index: int


def _needs_requantization(tensor: Tensor, output: Tensor) -> bool:
    return bool(tensor.quantization and output.quantization) and not has_same_quantization(tensor, output)


def find_list_writes(graph: Subgraph) -> dict[int, ListWrite]:
    """Return the candidates, by the index of their CONCATENATION. No other operator reads their slices."""
    slice_indices = {
        operator.outputs[0]: index
        for index, operator in enumerate(graph.operators)
        if operator.name == "SLICE" and len(operator.outputs) == 1 and len(operator.inputs) == 3
    }
    use_counts = Counter(index for operator in graph.operators for index in operator.inputs)
    use_counts.update(graph.outputs)
    writes = {}
    for index, operator in enumerate(graph.operators):
        if operator.name != "CONCATENATION" or (len(operator.inputs), len(operator.outputs)) != (3, 1):
            continue
        if not all(part in slice_indices and use_counts[part] == 1 for part in operator.inputs[::2]):
            continue
        write = ListWrite(*(slice_indices[part] for part in operator.inputs[::2]))
        head, tail = (graph.operators[slice_index] for slice_index in write)
        operands, output = (*head.inputs, *tail.inputs, *operator.inputs), graph.tensors[operator.outputs[0]]
        if (
            head.inputs[0] == tail.inputs[0]
            and operator.options.fused_activation_function == "NONE"
            and not any(operand < 0 or graph.tensors[operand].is_variable for operand in operands)
            and not any(_needs_requantization(graph.tensors[part], output) for part in operator.inputs)
        ):
            writes[index] = write
    return writes


def _split_offset(index: Value) -> tuple[Value | None, int]:
    """Return (base, offset) with index = base + offset, looking through reshapes. A constant has no base."""
    if index.data is not None:
        return None, index.data.item()
    if isinstance(index.primitive, Reshape):
        return _split_offset(index.operands[0])
    if index.primitive == Map("add"):
        for variable, addend in (index.operands, index.operands[::-1]):
            if addend.data is not None:
                base, offset = _split_offset(variable)
                return base, offset + addend.data.item()
    return index, 0


def _is_zero_fill(x: Value) -> bool:
    source = x.operands[0] if isinstance(x.primitive, Broadcast) else x
    return source.data is not None and source.dtype.kind != "O" and not source.data.any()


def try_lower_list_write(
    head_operands: list[Value], item: Value, tail_operands: list[Value], axis: int
) -> Value | None:
    """Return the updated list, or None unless the slices omit just the range that `item` replaces."""
    (x, *head_vectors), (_, *tail_vectors) = head_operands, tail_operands
    vectors = (*head_vectors, *tail_vectors)
    if not (-x.rank <= axis < x.rank == item.rank and x.dtype == item.dtype and item.size):
        return None
    if any(vector.dtype.kind != "i" or vector.size != x.rank for vector in vectors):
        return None
    head_begin, head_size, tail_begin, tail_size = map(split_vector, vectors)
    axis, index, tail_start = axis % x.rank, head_size[axis], tail_begin[axis]

    if _is_zero_fill(x):
        # The converter creates a list of zeros, with size 1 for each item dimension that it does not know.
        sizes = (
            item.shape[other] if other != axis and size == 1 else size for other, size in enumerate(x.shape)
        )
        x = x.broadcast(list(sizes))

    def is_constant(scalar: Value, *accepted: int) -> bool:
        return scalar.data is not None and scalar.data.item() in accepted

    has_whole_items = all(
        item.shape[other] == extent
        and is_constant(tail_begin[other], 0)
        and is_constant(head_size[other], -1, extent)
        and is_constant(tail_size[other], -1, extent)
        for other, extent in enumerate(x.shape)
        if other != axis
    )
    (index_base, index_offset), (tail_base, tail_offset) = _split_offset(index), _split_offset(tail_start)
    if not (
        has_whole_items
        and all(is_constant(start, 0) for start in head_begin)
        and is_constant(tail_size[axis], -1)
        and index_base is tail_base
        and (index_base is not None or 0 <= index_offset <= x.shape[axis] - item.shape[axis])
        and tail_offset - index_offset == item.shape[axis] <= x.shape[axis]
    ):
        return None
    index = index.cast(np.int64)
    in_bounds = (index >= 0) & (index <= x.shape[axis] - item.shape[axis])
    starts = [constant(0, np.int64)] * x.rank
    starts[axis] = check_all(index, in_bounds, "the index is out of range for the tensor list")
    return apply(UpdateSlice(), x, item, *starts)
