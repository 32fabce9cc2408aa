"""GRU, which exists only in the circle format."""

from circlet.ir import Value, dense, logistic, tanh
from circlet.kernels.common.checks import require_rank, require_shape
from circlet.kernels.common.loops import build_scan
from circlet.kernels.node import Node
from circlet.kernels.registry import kernel
from circlet.kernels.type_groups import FLOAT32


@kernel("GRU", dtypes=FLOAT32)
def gru(
    op: Node,
    x: Value,
    weights: Value,
    bias: Value | None,
    recurrent_weights: Value,
    recurrent_bias: Value | None,
    initial_state: Value,
) -> Value:
    """Return the final state for x[time, batch, features]. The gate order is update, reset, candidate."""
    require_rank(op, x, 3)
    require_rank(op, recurrent_weights, 2, "recurrent_weights")
    batch_size, unit_count = x.shape[1], recurrent_weights.shape[1]

    def compute_gate_sums(values: Value, matrix: Value, offset: Value | None, name: str) -> Value:
        require_shape(op, matrix, (3 * unit_count, values.shape[-1]), name)
        products = dense(values, matrix)
        return products if offset is None else products + offset.reshape(3 * unit_count)

    def compute_step(state: Value, input_sums: Value) -> list[Value]:
        state_sums = compute_gate_sums(state, recurrent_weights, recurrent_bias, "recurrent_weights")
        input_sums, state_sums = (
            sums.reshape(batch_size, 3, unit_count) for sums in (input_sums, state_sums)
        )
        update = logistic(input_sums[:, 0] + state_sums[:, 0])
        reset = logistic(input_sums[:, 1] + state_sums[:, 1])
        return [update * state + (1 - update) * tanh(input_sums[:, 2] + reset * state_sums[:, 2])]

    initial_state = initial_state.reshape(batch_size, unit_count)
    [final_state] = build_scan(
        compute_step, [initial_state], [compute_gate_sums(x, weights, bias, "weights")]
    )
    return final_state[None]
