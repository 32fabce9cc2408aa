"""Lowers a model without running it, to infer its tensor shapes and state and to collect its errors."""

from collections.abc import Sequence
from dataclasses import dataclass

from circlet.errors import CircletError
from circlet.interpreter import load
from circlet.interpreter.signatures import get_signature
from circlet.interpreter.support import find_unsupported_in_signature
from circlet.io.inputs.model_ports import ModelPorts
from circlet.ir import Shape
from circlet.schema import Model, get_tensor_type


@dataclass(frozen=True)
class StateInfo:
    name: str
    type: str
    shape: Shape


@dataclass(frozen=True)
class ShapeInferenceResult:
    shapes: list[list[Shape]]  # indexed by subgraph and tensor
    state: list[StateInfo]
    errors: dict[str | None, list[str]]  # for each signature key, why it cannot run


def infer_shapes(model: Model, entry_points: Sequence[ModelPorts]) -> ShapeInferenceResult:
    """Lower each entry point up to its first graph break. Later tensors keep their stored shapes."""
    shapes = [[tensor.shape for tensor in graph.tensors] for graph in model.subgraphs]
    errors: dict[str | None, list[str]] = {}
    interpreter = None
    for ports in entry_points:
        key = ports.signature
        unsupported = find_unsupported_in_signature(model, None if key is None else get_signature(model, key))
        errors[key] = [f"unsupported: {feature}" for feature in unsupported]
        if unsupported:
            continue
        try:
            interpreter = interpreter or load(model, "numpy", prepare=False)
            for tensor_index, value in interpreter.lower(signature=key, partial=True).values.items():
                shapes[ports.subgraph][tensor_index] = value.shape
        except CircletError as error:
            errors[key] = [str(error)]
    if interpreter and not all(errors.values()):
        state = [
            StateInfo(name, get_tensor_type(array.dtype), array.shape)
            for name, array in interpreter.get_state().items()
        ]
    else:
        tensors = (tensor for graph in model.subgraphs for tensor in graph.tensors)
        state = [
            StateInfo(tensor.name, tensor.type, tensor.shape) for tensor in tensors if tensor.is_variable
        ]
    return ShapeInferenceResult(shapes, state, errors)
