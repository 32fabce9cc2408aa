"""The float32 and dynamic-range LSTM cell."""

from collections.abc import Iterable

from circlet.ir import Value, logistic, sqrt
from circlet.kernels.common.fused_activation import apply_activation, get_fused_activation
from circlet.kernels.recurrent.gate_matmul import multiply_float_input
from circlet.kernels.recurrent.lstm_cell import LSTMCell, clip_magnitude


class FloatCell(LSTMCell):
    """Terms are added in the reference's order, because a dynamic-range cell requantizes its output."""

    def compute_input_sums(self, inputs: Iterable[Value]) -> Value:
        terms = [] if self.layer.layer_norms else [self.stack_biases()]
        for x, weights in zip(inputs, self.layer.input_weights, strict=True):
            terms.append(multiply_float_input(self.op, x, self.list_gate_weights(weights)))
        return sum(terms[1:], terms[0])

    def add_recurrent_sums(self, gate_sums: Value, output_state: Value) -> Value:
        weights = self.list_gate_weights(self.layer.recurrent_weights)
        return gate_sums + multiply_float_input(self.op, output_state, weights)

    def compute_gate(self, gate: str, gate_sum: Value, cell_state: Value) -> Value:
        if peephole := self.layer.peepholes.get(gate):
            gate_sum = gate_sum + peephole.dequantized * cell_state
        if layer_norm := self.layer.layer_norms.get(gate):
            centered = gate_sum - gate_sum.sum(1, keepdims=True) / self.layer.cell_count
            variance = (centered * centered).sum(1, keepdims=True) / self.layer.cell_count
            normalized = centered * (1 / sqrt(variance + 1e-8))
            gate_sum = normalized * layer_norm.value + self.layer.biases[gate].value
        if gate == "cell":
            return apply_activation(gate_sum, get_fused_activation(self.op))
        return logistic(gate_sum)

    def complement_gate(self, forget_gate: Value) -> Value:
        return 1 - forget_gate

    def update_cell_state(
        self, cell_state: Value, forget_gate: Value, input_gate: Value, cell_gate: Value
    ) -> Value:
        return clip_magnitude(forget_gate * cell_state + input_gate * cell_gate, self.op.options.cell_clip)

    def compute_output(self, cell_state: Value, output_gate: Value) -> Value:
        hidden = output_gate * apply_activation(cell_state, get_fused_activation(self.op))
        if self.layer.projection is None:
            return hidden
        projected = multiply_float_input(self.op, hidden, [self.layer.projection])
        if bias := self.layer.projection_bias:
            projected = projected + bias.value
        return clip_magnitude(projected, self.op.options.proj_clip)
