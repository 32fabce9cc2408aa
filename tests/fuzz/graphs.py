"""A test graph in which every tensor has a known value, so that any subset of its operators can run."""

import math
from dataclasses import dataclass

import numpy as np

from circlet.schema import Tensor
from tests.support import GraphBuilder


@dataclass(eq=False)
class EvaluatedTensor:
    tensor: Tensor
    array: np.ndarray
    # Another value that an engine could compute, if float rounding makes `array` implementation-dependent.
    perturbed_array: np.ndarray | None = None

    @property
    def shape(self):
        return self.array.shape

    @property
    def dtype(self):
        return self.tensor.type

    @property
    def quantization(self):
        return self.tensor.quantization

    @property
    def rms(self):
        """The root mean square of the dequantized values, or one quantization step if they are all zero."""
        centered = self.array.astype(np.float64) - self.tensor.zero_point
        return (math.sqrt(np.mean(centered**2)) or 1) * (self.tensor.scale if self.quantization else 1)


@dataclass(eq=False)
class GraphOperator:
    name: str
    operands: list[EvaluatedTensor | Tensor | None]  # a Tensor is a constant
    outputs: list[EvaluatedTensor]
    options: dict


@dataclass(frozen=True)
class RandomGraph:
    operators: list[GraphOperator]
    outputs: list[EvaluatedTensor]

    def create_builder(self):
        """Return a GraphBuilder that holds this graph, and its inputs: the tensors that have no producer."""
        builder, tensor_indices, inputs = GraphBuilder(), {}, []

        def resolve_operand(operand):
            if isinstance(operand, EvaluatedTensor) and operand not in tensor_indices:
                tensor_indices[operand] = builder.add(operand.tensor)
                builder.inputs.append(tensor_indices[operand])
                inputs.append(operand)
            return tensor_indices.get(operand, operand)

        for operator in self.operators:
            operands = [resolve_operand(operand) for operand in operator.operands]
            output_tensors = [output.tensor for output in operator.outputs]
            output_indices = builder.op(operator.name, operands, output_tensors, **operator.options)
            tensor_indices.update(zip(operator.outputs, output_indices, strict=True))
        builder.returns(*map(resolve_operand, self.outputs))
        return builder, inputs

    def build_model(self):
        """Return the bytes of the model, and its input arrays."""
        builder, inputs = self.create_builder()
        return builder.build(), [x.array for x in inputs]

    def generate_reductions(self):
        """Yield each graph that has one output or one operator fewer."""
        for removed in self.outputs if len(self.outputs) > 1 else ():
            yield RandomGraph(self.operators, [output for output in self.outputs if output is not removed])
        for removed in self.operators[::-1] if len(self.operators) > 1 else ():
            operators = [operator for operator in self.operators if operator is not removed]
            produced = {output for operator in operators for output in operator.outputs}
            outputs = [x for x in dict.fromkeys([*self.outputs, *removed.operands]) if x in produced]
            if outputs:
                yield RandomGraph(operators, outputs)

    def __str__(self):
        names = {}

        def format_operand(operand):
            if operand is None:
                return "None"
            if isinstance(operand, EvaluatedTensor):
                return f"{names.setdefault(operand, f't{len(names)}')}:{_format_type(operand.tensor)}"
            if operand.size <= 8 and not operand.quantization:
                return str(operand.data.tolist())
            return f"const:{_format_type(operand)}"

        lines = [
            f"{operator.name}({', '.join(map(format_operand, operator.operands))}) {operator.options or ''} "
            f"-> {', '.join(map(format_operand, operator.outputs))}"
            for operator in self.operators
        ]
        return "\n".join([*lines, f"outputs: {', '.join(map(format_operand, self.outputs))}"])


def _format_type(tensor):
    text = f"{tensor.type}{list(tensor.shape)}"
    if quantization := tensor.quantization:
        ellipsis = "..." if quantization.scales.size > 1 else ""
        text += f"({quantization.scales[0]:.3g}{ellipsis}, {quantization.zero_points[0]})"
    return text
