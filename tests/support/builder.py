"""Builders of test models."""

from dataclasses import dataclass, replace

import numpy as np

from circlet.schema import (
    Model,
    Operator,
    Quantization,
    Signature,
    Subgraph,
    Tensor,
    complete_options,
    get_tensor_type,
    write_model,
)

Q = Quantization.from_scales


def constant_tensor(values, quantization=None, type=None, name=""):
    """Return a constant. Python ints and floats are stored in 32 bits. `type` may be packed, like "int4"."""
    if type is None and not isinstance(values, np.ndarray | np.generic):
        type = {"int64": "int32", "float64": "float32"}.get(np.asarray(values).dtype.name)
    return Tensor.constant(name, values, type, quantization)


def output_tensor(type, quantization=None, shape=(), name="", **fields):
    """Return a tensor without data. `type` is a type name or a NumPy dtype."""
    type = type if isinstance(type, str) else get_tensor_type(type)
    return Tensor(name, tuple(map(int, shape)), type, quantization, **fields)


@dataclass
class OperatorInput:
    """A model input, and the array to feed it."""

    values: np.ndarray
    tensor: Tensor


def input_tensor(values, quantization=None, type=None, **fields):
    """Return an operand for `build_operator_model` that is a model input."""
    values = np.asarray(values)
    return OperatorInput(values, output_tensor(type or values.dtype, quantization, values.shape, **fields))


class GraphBuilder:
    """Builds one subgraph. The builder of subgraph 0 also builds the whole model."""

    def __init__(self, name="main", parent=None):
        self.name = name
        self.graphs = parent.graphs if parent else []
        self.signatures = parent.signatures if parent else []
        self.index = len(self.graphs)
        self.graphs.append(self)
        self.tensors, self.operators, self.inputs, self.outputs = [], [], [], []

    def subgraph(self, name=None):
        return GraphBuilder(name or f"subgraph{len(self.graphs)}", self)

    def add(self, tensor):
        """Add a tensor, and return its index."""
        prefix = f"{self.name}_" if self.index else ""
        self.tensors.append(replace(tensor, name=tensor.name or f"{prefix}t{len(self.tensors)}"))
        return len(self.tensors) - 1

    def input(self, shape, type="float32", quantization=None, name="", **fields):
        self.inputs.append(self.add(output_tensor(type, quantization, shape, name, **fields)))
        return self.inputs[-1]

    def constant(self, values, quantization=None, type=None, name=""):
        return self.add(constant_tensor(values, quantization, type, name))

    def variable(self, shape, type="float32", quantization=None, name=""):
        return self.add(output_tensor(type, quantization, shape, name, is_variable=True))

    def op(self, name, inputs, outputs="float32", /, *, custom_options=b"", intermediates=(), **options):
        """Add an operator, and return its output index, or a list of indices if `outputs` is a list.

        Inputs are indices, Tensors, arrays or None. Outputs are Tensors, type names or indices.
        `operator_version` sets the opcode's version, because `version` is an option of STABLEHLO_COMPOSITE.
        """
        is_sequence = isinstance(outputs, list | tuple)
        operator = Operator(
            name,
            tuple(map(self._resolve_operand, inputs)),
            tuple(map(self._resolve_operand, outputs if is_sequence else [outputs])),
            version=options.pop("operator_version", 1),
            options=complete_options(name, options),
            custom_options=bytes(custom_options),
            intermediates=tuple(map(self._resolve_operand, intermediates)),
        )
        self.operators.append(operator)
        return list(operator.outputs) if is_sequence else operator.outputs[0]

    def _resolve_operand(self, operand):
        if operand is None:
            return -1
        if isinstance(operand, int):
            return operand
        if isinstance(operand, np.ndarray | np.generic):
            return self.constant(operand)
        return self.add(operand if isinstance(operand, Tensor) else output_tensor(operand))

    def returns(self, *outputs):
        """Set the outputs, and return this subgraph's index."""
        self.outputs = list(outputs)
        return self.index

    def signature(self, key, inputs, outputs):
        self.signatures.append(Signature(key, self.index, inputs, outputs))
        self.outputs = self.outputs or list(outputs.values())

    def model(self, outputs=None, **fields):
        if outputs is not None:
            self.returns(*([outputs] if isinstance(outputs, int) else outputs))
        subgraphs = tuple(
            Subgraph(
                tuple(graph.tensors),
                tuple(graph.operators),
                tuple(graph.inputs),
                tuple(graph.outputs),
                graph.name,
            )
            for graph in self.graphs
        )
        return Model(subgraphs, signatures=tuple(self.signatures), **fields)

    def build(self, outputs=None, format="tflite", **fields):
        return write_model(self.model(outputs, **fields), format)


def build_operator_model(name, operands, outputs="float32", /, *, format="tflite", **options):
    """Return the bytes of a single-operator model, and its input arrays."""
    graph, arrays, indices = GraphBuilder(), [], []
    for operand in operands:
        if isinstance(operand, np.ndarray | np.generic):
            operand = input_tensor(operand)
        if isinstance(operand, OperatorInput):
            arrays.append(operand.values)
            graph.inputs.append(graph.add(operand.tensor))
            indices.append(graph.inputs[-1])
        else:
            indices.append(None if operand is None else graph.add(operand))
    return graph.build(graph.op(name, indices, outputs, **options), format), arrays
