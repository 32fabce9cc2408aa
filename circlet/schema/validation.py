"""Structural validation of a model. Each kernel checks the constraints that are specific to its operator."""

import math
from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter

import numpy as np

from circlet.diagnostics import ErrorLocation, error_context
from circlet.errors import ModelError
from circlet.limits import get_current_limits
from circlet.schema.model import Model, Operator, Quantization, Signature, Subgraph, Tensor
from circlet.schema.options import list_called_subgraphs
from circlet.schema.tensor_encoding import GGML_BLOCK_BYTES, check_buffer, get_numpy_dtype

_POSITIVE_OPTIONS = frozenset(
    (
        *("stride_w", "stride_h", "stride_d", "filter_width", "filter_height"),
        *("dilation_w_factor", "dilation_h_factor", "dilation_d_factor"),
    )
)


def validate_model(model: Model) -> None:
    """Raise a ModelError or a LimitError for the first violation, prefixed with its location."""
    if not model.subgraphs:
        raise ModelError("the model has no subgraph")
    call_graph = {}
    for index, graph in enumerate(model.subgraphs):
        with error_context(ErrorLocation("subgraph", index)):
            call_graph[index] = _check_subgraph(graph, len(model.subgraphs))
    _check_nesting(call_graph)
    sparse_tensors = [tensor for graph in model.subgraphs for tensor in graph.tensors if tensor.sparsity]
    dense_bytes = sum(tensor.size * tensor.dtype.itemsize for tensor in sparse_tensors)
    get_current_limits().check("unpacked_bytes", dense_bytes, "the dense size of the sparse tensors")
    signature_keys = set()
    for index, signature in enumerate(model.signatures):
        with error_context(ErrorLocation("signature", index, signature.key)):
            if signature.key in signature_keys:
                raise ModelError("duplicate signature key")
            signature_keys.add(signature.key)
            check_index(signature.subgraph, len(model.subgraphs), "subgraph")
            _check_signature(signature, model.subgraphs[signature.subgraph])


def check_index(index: int, count: int, kind: str) -> None:
    if not 0 <= index < count:
        raise ModelError(f"{kind} index {index} is out of range: the {kind} count is {count}")


def check_shape(shape: tuple[int, ...], type: str) -> None:
    limits = get_current_limits()
    limits.check("rank", len(shape), "the rank")
    if shape and min(shape) < 0:
        raise ModelError(f"shape {list(shape)} has a negative dimension")
    # Skip empty axes: the other dimensions still determine strides and loop trip counts.
    element_count = math.prod(shape) or math.prod(filter(None, shape))
    limits.check("tensor_bytes", element_count * get_numpy_dtype(type).itemsize, "the size in bytes")


def check_tensor(tensor: Tensor) -> None:
    check_shape(tensor.shape, tensor.type)
    if tensor.sparsity and (tensor.type in GGML_BLOCK_BYTES or tensor.dtype.kind == "O"):
        raise ModelError(f"a {tensor.type} tensor cannot be sparse")
    if tensor.buffer is not None:
        check_buffer(tensor.buffer, tensor.type, tensor.stored_count)
    if tensor.quantization:
        _check_quantization(tensor.quantization, tensor)


def check_block_parameters(
    parameter_shape: tuple[int, ...], block_shape: tuple[int, ...], shape: tuple[int, ...]
) -> None:
    """Check that scales or zero points have, along each axis of `shape`, one value or one per block."""
    if len(block_shape) != len(shape) or min(block_shape) < 1:
        raise ModelError(f"block_shape={list(block_shape[:32])}: expected {len(shape)} positive extents")
    counts = [-(-size // extent) for size, extent in zip(shape, block_shape, strict=True)]
    if len(parameter_shape) != len(shape) or any(
        actual not in (1, count) for actual, count in zip(parameter_shape, counts, strict=True)
    ):
        raise ModelError(
            f"the scales or zero points have shape {list(parameter_shape)}: "
            f"expected the block counts {counts}, or 1 along any axis"
        )


def _check_quantization(quantization: Quantization, tensor: Tensor) -> None:
    scale_count, axis, shape = quantization.scales.size, quantization.axis, tensor.shape
    if quantization.block_shape:
        check_block_parameters(quantization.scales.shape, quantization.block_shape, shape)
        return
    if scale_count > 1 and not quantization.block_size:
        if not 0 <= axis < len(shape):
            raise ModelError(f"quantized_dimension={axis} is out of range for shape {list(shape)}")
        if scale_count != shape[axis]:
            raise ModelError(
                f"the tensor has {scale_count:,} scales: "
                f"expected {shape[axis]:,} for axis {axis} of shape {list(shape)}"
            )
    zero_points = quantization.zero_points
    if zero_points.size == 1:
        low = high = zero_points.item()
    else:
        low, high = int(zero_points.min(initial=0)), int(zero_points.max(initial=0))
    bounds = np.iinfo(tensor.dtype if tensor.dtype.kind in "iu" and tensor.dtype.itemsize < 4 else np.int32)
    if low < bounds.min or high > bounds.max:
        raise ModelError(f"zero point {low if low < bounds.min else high} is out of range for {bounds.dtype}")


def _check_subgraph(graph: Subgraph, subgraph_count: int) -> set[int]:
    """Validate `graph`, and return the indices of the subgraphs that it calls."""
    tensors = graph.tensors
    for index, tensor in enumerate(tensors):
        with error_context(ErrorLocation("tensor", index, tensor.name)):
            check_tensor(tensor)
    for index in (*graph.inputs, *graph.outputs):
        check_index(index, len(tensors), "tensor")
    if len(set(graph.inputs)) < len(graph.inputs):
        raise ModelError("the input list contains a duplicate tensor index")
    defined = {
        index for index, tensor in enumerate(tensors) if tensor.buffer is not None or tensor.is_variable
    }
    defined.update(graph.inputs)
    callees = set()
    for operator_index, operator in enumerate(graph.operators):
        with error_context(ErrorLocation("operator", operator_index, operator.name)):
            _check_operands(operator, tensors, defined, graph.initialized_tensors)
            _check_options(operator)
            for callee in list_called_subgraphs(operator):
                check_index(callee, subgraph_count, "subgraph")
                callees.add(callee)
    for index in graph.outputs:
        if index not in defined:
            raise ModelError(f"output {_locate_tensor(index, tensors)} is never written")
    return callees


def _locate_tensor(index: int, tensors: tuple[Tensor, ...]) -> ErrorLocation:
    return ErrorLocation("tensor", index, tensors[index].name)


def _check_optional_indices(indices: Iterable[int], count: int) -> list[int]:
    """Bounds-check tensor indices, and return them without the -1 that marks an absent operand."""
    present = [index for index in indices if index != -1]
    for index in present:
        check_index(index, count, "tensor")
    return present


def _check_operands(
    operator: Operator, tensors: tuple[Tensor, ...], defined: set[int], initialized: frozenset[int]
) -> None:
    """Check def-before-use and single assignment, and add the outputs of `operator` to `defined`."""
    _check_optional_indices(operator.intermediates, len(tensors))
    for index in _check_optional_indices(operator.inputs, len(tensors)):
        # An NPU compiler passes its custom operator scratch tensors, which no operator writes.
        is_scratch = index not in initialized and operator.name.startswith("CUSTOM:")
        if index not in defined and not is_scratch:
            raise ModelError(f"input {_locate_tensor(index, tensors)} is read before it is written")
    for index in operator.outputs:
        if index == -1 and operator.name == "RUN_MODEL":  # the one operator that may discard an output
            continue
        check_index(index, len(tensors), "tensor")
        if index in defined and not tensors[index].is_variable:
            reason = "is a constant" if tensors[index].is_constant else "already has a value"
            raise ModelError(f"output {_locate_tensor(index, tensors)} {reason}")
        defined.add(index)


def _check_options(operator: Operator) -> None:
    for name in sorted(_POSITIVE_OPTIONS.intersection(operator.options)):
        if operator.options[name] <= 0:
            raise ModelError(f"{name}={operator.options[name]}: expected a positive value")


def _check_nesting(call_graph: dict[int, set[int]]) -> None:
    depths: dict[int, int] = {}
    try:
        for index in TopologicalSorter(call_graph).static_order():
            depths[index] = max((depths[callee] + 1 for callee in call_graph[index]), default=0)
            get_current_limits().check("nesting", depths[index], f"subgraph {index}: the call depth")
    except CycleError as error:
        cycle = error.args[1][::-1]
        path = " -> ".join(map(str, cycle[:20]))
        raise ModelError(f"subgraph {cycle[0]} calls itself recursively ({path})") from None


def _check_signature(signature: Signature, graph: Subgraph) -> None:
    """Check the tensor indices. As in LiteRT, they need not be inputs or outputs of the subgraph."""
    for index in (*signature.inputs.values(), *signature.outputs.values()):
        check_index(index, len(graph.tensors), "tensor")
    for index in signature.outputs.values():
        if index not in graph.initialized_tensors:
            raise ModelError(f"output {_locate_tensor(index, graph.tensors)} is never written")
