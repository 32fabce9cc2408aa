"""Sequence layout, direction and state handling shared by the recurrent operators."""

import math
from collections.abc import Sequence

from circlet.ir import Value, concat
from circlet.kernels.common.checks import require_rank
from circlet.kernels.node import Node


def convert_to_time_major(op: Node, x: Value, *, backward: bool = False) -> Value:
    """Return `x` as [time, batch, features], reversed in time if `backward`.

    An operator without the option `time_major` takes a single time step, as [batch, features].
    """
    is_sequence = "time_major" in op.options
    require_rank(op, x, 3 if is_sequence else 2)
    if not is_sequence:
        x = x[None]
    elif not op.options.time_major:
        x = x.transpose(1, 0, 2)
    return x[::-1] if backward else x


def restore_time_axis(op: Node, outputs: Value, *, backward: bool = False) -> Value:
    """Invert `convert_to_time_major`."""
    if backward:
        outputs = outputs[::-1]
    if "time_major" not in op.options:
        return outputs[0]
    return outputs if op.options.time_major else outputs.transpose(1, 0, 2)


def select_direction_inputs(
    op: Node, x: Value, aux_input: Value | None, has_aux_weights: Sequence[bool]
) -> tuple[list[Value], list[Value]]:
    """Return the inputs of the forward and the backward direction. `has_aux_weights` has a flag for each.

    An auxiliary input without auxiliary weights replaces `x` in the backward direction.
    """
    op.require(has_aux_weights[0] == has_aux_weights[1], "only one direction has auxiliary weights")
    if aux_input is None:
        op.require(not has_aux_weights[0], "auxiliary weights require an auxiliary input")
        return [x], [x]
    op.require(
        aux_input.shape[:2] == x.shape[:2],
        f"aux_input.shape={list(aux_input.shape)}: expected the leading dimensions {list(x.shape[:2])}",
    )
    return ([x, aux_input], [x, aux_input]) if has_aux_weights[0] else ([x], [aux_input])


def merge_direction_outputs(op: Node, forward: Value, backward: Value) -> list[Value]:
    return [concat([forward, backward], -1)] if op.options.merge_outputs else [forward, backward]


def reshape_state(op: Node, input_index: int, state: Value, *shape: int) -> Value:
    """Reshape a variable input to `shape`. The model may store it in any shape of the same size."""
    op.require(op.get_input(input_index).is_variable, f"input {input_index} must be a variable tensor")
    op.require(state.size == math.prod(shape), f"state.shape={list(state.shape)}: expected {list(shape)}")
    return state.reshape(*shape)
