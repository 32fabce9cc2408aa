"""RNN, UNIDIRECTIONAL_SEQUENCE_RNN and BIDIRECTIONAL_SEQUENCE_RNN."""

from collections.abc import Sequence

from circlet.ir import Value
from circlet.kernels.common.checks import require_shape
from circlet.kernels.common.fused_activation import apply_activation, get_fused_activation
from circlet.kernels.common.loops import build_scan
from circlet.kernels.node import Node
from circlet.kernels.recurrent.gate_matmul import Weights, multiply_float_input
from circlet.kernels.recurrent.sequence import (
    convert_to_time_major,
    merge_direction_outputs,
    reshape_state,
    restore_time_axis,
    select_direction_inputs,
)
from circlet.kernels.registry import kernel
from circlet.kernels.type_groups import FLOAT32


def _lower_direction(
    op: Node,
    inputs: Sequence[Value],
    operands: Sequence[Value],
    first_index: int,
    aux_weights: Weights | None = None,
    *,
    backward: bool = False,
) -> Value:
    """Lower one direction, whose four `operands` are the inputs from `first_index` on."""
    weights, recurrent_weights, bias, state = operands
    unit_count, state_index = bias.size, first_index + 3
    require_shape(op, recurrent_weights, (unit_count, unit_count), "recurrent_weights")
    input_weights = [Weights(weights, op.get_input(first_index))]
    if aux_weights:
        input_weights.append(aux_weights)
    input_sums = bias.reshape(unit_count)
    for x, matrix in zip(inputs, input_weights, strict=True):
        x = convert_to_time_major(op, x, backward=backward)
        require_shape(op, matrix.value, (unit_count, x.shape[2]), "weights")
        input_sums = input_sums + multiply_float_input(op, x, [matrix])
    recurrent_matrix = Weights(recurrent_weights, op.get_input(first_index + 1))

    def compute_step(hidden_state: Value, input_sum: Value) -> list[Value]:
        preactivation = input_sum + multiply_float_input(op, hidden_state, [recurrent_matrix])
        output = apply_activation(preactivation, get_fused_activation(op))
        return [output, output]

    initial_state = reshape_state(op, state_index, state, *input_sums.shape[1:])
    final_state, outputs = build_scan(compute_step, [initial_state], [input_sums])
    op.context.update_variable(state_index, final_state.reshape(*state.shape))
    return restore_time_axis(op, outputs, backward=backward)


@kernel("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", dtypes=FLOAT32)
def rnn(op: Node, x: Value, weights: Value, recurrent_weights: Value, bias: Value, state: Value) -> Value:
    return _lower_direction(op, [x], [weights, recurrent_weights, bias, state], 1)


@kernel("BIDIRECTIONAL_SEQUENCE_RNN", dtypes=FLOAT32)
def bidirectional_sequence_rnn(op: Node, x: Value, *rest: Value | None) -> list[Value]:
    """Inputs 1 to 4 are forward, 5 to 8 backward, 9 the auxiliary input, and 10 and 11 its weights."""
    required = [value for value in rest[:8] if value is not None]
    op.require(
        len(rest) == 11 and len(required) == 8, "expected 12 inputs, of which only the last 3 are optional"
    )
    aux_weights = [
        None if value is None else Weights(value, op.get_input(index))
        for index, value in enumerate(rest[9:], 10)
    ]
    has_aux_weights = [weights is not None for weights in aux_weights]
    forward_inputs, backward_inputs = select_direction_inputs(op, x, rest[8], has_aux_weights)
    return merge_direction_outputs(
        op,
        _lower_direction(op, forward_inputs, required[:4], 1, aux_weights[0]),
        _lower_direction(op, backward_inputs, required[4:], 5, aux_weights[1], backward=True),
    )
