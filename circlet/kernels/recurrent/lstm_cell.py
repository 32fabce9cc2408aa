"""The weights of an LSTM, and the structure of one time step, independent of the arithmetic."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from circlet.ir import Value
from circlet.kernels.node import Node
from circlet.kernels.recurrent.gate_matmul import Weights, stack_weights
from circlet.schema.model import Tensor

GATES = ("input", "forget", "cell", "output")
type WeightsByGate = dict[str, Weights]


@dataclass(frozen=True)
class LSTMLayer:
    """The validated operands of one LSTM direction. With CIFG, the dictionaries have no "input" gate."""

    op: Node
    input_weights: Sequence[WeightsByGate]  # for the input, then for the auxiliary input if there is one
    recurrent_weights: WeightsByGate
    peepholes: WeightsByGate
    biases: WeightsByGate
    layer_norms: WeightsByGate
    projection: Weights | None
    projection_bias: Weights | None
    output_state_tensor: Tensor
    cell_state_tensor: Tensor

    @property
    def cell_count(self) -> int:
        return self.biases["cell"].value.size

    @property
    def output_size(self) -> int:
        return self.recurrent_weights["cell"].value.shape[-1]


class LSTMCell(ABC):
    """One LSTM time step. Subclasses implement the arithmetic.

    `gate_sums` are the pre-activations of all gates, concatenated along the last axis.
    """

    def __init__(self, layer: LSTMLayer) -> None:
        self.layer, self.op = layer, layer.op
        self.gates = list(layer.recurrent_weights)

    def list_gate_weights(self, weights: WeightsByGate) -> list[Weights]:
        return [weights[gate] for gate in self.gates]

    def stack_biases(self) -> Value:
        return stack_weights(self.list_gate_weights(self.layer.biases))

    def compute_step(self, output_state: Value, cell_state: Value, input_sums: Value) -> list[Value]:
        """Return the next output state, the next cell state and the output."""
        gate_sums, cell_count = self.add_recurrent_sums(input_sums, output_state), cell_state.shape[1]
        sums = {
            gate: gate_sums.slice(1, index * cell_count, cell_count) for index, gate in enumerate(self.gates)
        }
        forget_gate = self.compute_gate("forget", sums["forget"], cell_state)
        if "input" in sums:
            input_gate = self.compute_gate("input", sums["input"], cell_state)
        else:
            input_gate = self.complement_gate(forget_gate)
        cell_gate = self.compute_gate("cell", sums["cell"], cell_state)
        cell_state = self.update_cell_state(cell_state, forget_gate, input_gate, cell_gate)
        output = self.compute_output(cell_state, self.compute_gate("output", sums["output"], cell_state))
        return [output, cell_state, output]

    @abstractmethod
    def compute_input_sums(self, inputs: Iterable[Value]) -> Value:
        """Return the state-independent part of the gate sums, for all time steps at once."""

    @abstractmethod
    def add_recurrent_sums(self, gate_sums: Value, output_state: Value) -> Value: ...

    @abstractmethod
    def compute_gate(self, gate: str, gate_sum: Value, cell_state: Value) -> Value:
        """Apply the gate's peephole, layer normalization and activation."""

    @abstractmethod
    def complement_gate(self, forget_gate: Value) -> Value:
        """Return 1 - forget_gate, which is the input gate with CIFG (coupled input and forget gates)."""

    @abstractmethod
    def update_cell_state(
        self, cell_state: Value, forget_gate: Value, input_gate: Value, cell_gate: Value
    ) -> Value: ...

    @abstractmethod
    def compute_output(self, cell_state: Value, output_gate: Value) -> Value: ...


def clip_magnitude(x: Value, limit: float) -> Value:
    """Clamp `x` to [-limit, limit]. A limit of 0 disables clipping."""
    return x.clamp(-limit, limit) if limit > 0 else x
