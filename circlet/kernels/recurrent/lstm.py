"""The LSTM operators: operand layout, validation, and selection of the cell arithmetic."""

from collections.abc import Sequence

from circlet.errors import UnsupportedError
from circlet.ir import Value
from circlet.kernels.common.checks import require_shape
from circlet.kernels.common.loops import build_scan
from circlet.kernels.node import Node
from circlet.kernels.recurrent.gate_matmul import Weights
from circlet.kernels.recurrent.lstm_basic import lower_basic_lstm
from circlet.kernels.recurrent.lstm_cell import GATES, LSTMCell, LSTMLayer, WeightsByGate
from circlet.kernels.recurrent.lstm_float import FloatCell
from circlet.kernels.recurrent.lstm_integer import Int8GateCell, Int16GateCell, MicroCell
from circlet.kernels.recurrent.sequence import (
    convert_to_time_major,
    merge_direction_outputs,
    reshape_state,
    restore_time_axis,
    select_direction_inputs,
)
from circlet.kernels.registry import kernel
from circlet.kernels.type_groups import BYTE_TYPES, FLOAT32

type Operands = Sequence[Value | None]


def _pad_operands(op: Node, operands: Operands, *valid_counts: int) -> Operands:
    op.require(
        len(operands) in valid_counts,
        f"expected {' or '.join(map(str, valid_counts))} inputs, got {len(operands)}",
    )
    return [*operands, *[None] * (max(valid_counts) - len(operands))]


def _read_layer(
    op: Node,
    operands: Operands,
    weights_index: int,
    state_index: int,
    *,
    layer_norm_index: int | None = None,
    aux_weights_index: int | None = None,
) -> LSTMLayer:
    """Collect and validate the operands of one direction.

    Each index is that of the first input of a group: 17 weights and biases, 2 states, 4 layer norm weights
    or 4 auxiliary input weights.
    """

    def read_weights(index: int) -> Weights | None:
        value = operands[index]
        return None if value is None else Weights(value, op.get_input(index))

    def read_gate_weights(first_index: int | None, gates: Sequence[str] = GATES) -> WeightsByGate:
        if first_index is None:
            return {}
        return {
            gate: weights for index, gate in enumerate(gates, first_index) if (weights := read_weights(index))
        }

    input_weights = [read_gate_weights(weights_index)]
    if aux_weights := read_gate_weights(aux_weights_index):
        input_weights.append(aux_weights)
    layer = LSTMLayer(
        op,
        input_weights,
        recurrent_weights=read_gate_weights(weights_index + 4),
        peepholes=read_gate_weights(weights_index + 8, ("input", "forget", "output")),
        biases=read_gate_weights(weights_index + 11),
        layer_norms=read_gate_weights(layer_norm_index),
        projection=read_weights(weights_index + 15),
        projection_bias=read_weights(weights_index + 16),
        output_state_tensor=op.get_input(state_index),
        cell_state_tensor=op.get_input(state_index + 1),
    )
    _check_gates(layer)
    _check_shapes(layer)
    cell_clip, proj_clip = op.options.cell_clip, op.options.proj_clip
    op.require(cell_clip >= 0 and proj_clip >= 0, f"{cell_clip=}, {proj_clip=}: expected non-negative values")
    return layer


def _check_gates(layer: LSTMLayer) -> None:
    """Check that the optional operands are consistently present or absent."""
    op = layer.op
    gates = GATES if "input" in layer.input_weights[0] else GATES[1:]
    groups = [*layer.input_weights, layer.recurrent_weights, layer.biases]
    if layer.layer_norms:
        groups.append(layer.layer_norms)
    for group in groups:
        op.require(
            tuple(group) == gates, f"weights are present for the gates {list(group)}: expected {list(gates)}"
        )
    peephole_gates = [gate for gate in gates if gate != "cell"]
    op.require(
        not layer.peepholes or layer.peepholes.keys() >= set(peephole_gates),
        f"peepholes are present for the gates {list(layer.peepholes)}: expected {peephole_gates} or none",
    )
    op.require(layer.projection or not layer.projection_bias, "a projection bias requires projection weights")


def _check_shapes(layer: LSTMLayer) -> None:
    op, cell_count = layer.op, layer.cell_count
    op.require(cell_count, "the cell gate bias is empty: expected at least one cell")
    output_size = layer.projection.value.size // cell_count if layer.projection else cell_count
    for group in layer.input_weights:
        input_size = group["cell"].value.size // cell_count
        for gate, weights in group.items():
            require_shape(op, weights.value, (cell_count, input_size), f"input_to_{gate}_weights")
    for gate, weights in layer.recurrent_weights.items():
        is_diagonal = weights.value.rank == 1 and output_size == cell_count
        shape = (cell_count,) if is_diagonal else (cell_count, output_size)
        require_shape(op, weights.value, shape, f"recurrent_to_{gate}_weights")
    for name, group in (
        ("bias", layer.biases),
        ("peephole", layer.peepholes),
        ("layer_norm", layer.layer_norms),
    ):
        for gate, weights in group.items():
            require_shape(op, weights.value, (cell_count,), f"{gate}_gate_{name}")
    if layer.projection:
        require_shape(op, layer.projection.value, (output_size, cell_count), "projection_weights")
    if layer.projection_bias:
        require_shape(op, layer.projection_bias.value, (output_size,), "projection_bias")


def _create_cell(layer: LSTMLayer) -> LSTMCell:
    op, input_type = layer.op, layer.op.get_input(0).type
    if input_type == "float32":
        return FloatCell(layer)
    # LiteRT's integer cells need the scales of the intermediates, which ONE's tools drop. onert-micro and
    # tflite-micro share a cell that needs none, but that supports no optional features.
    has_optional_features = (
        "input" not in layer.recurrent_weights or layer.peepholes or layer.layer_norms or layer.projection
    )
    micro_can_run = op.name != "LSTM" and not has_optional_features
    litert_can_run = input_type != "int16" and any(tensor.quantization for tensor in op.intermediates)
    if micro_can_run and (not litert_can_run or op.arithmetic.lstm_uses_micro_cell):
        return MicroCell(layer)
    if input_type != "int8":
        raise UnsupportedError(f"this LSTM variant has no reference kernel for input type {input_type}")
    intermediate_count = len(op.intermediates)
    if intermediate_count == 12 and op.name == "LSTM":
        return Int8GateCell(layer)
    op.require(intermediate_count == 5, f"expected 5 intermediates, got {intermediate_count}")
    return Int16GateCell(layer)


def _lower_direction(
    layer: LSTMLayer, inputs: Sequence[Value], operands: Operands, state_index: int, backward: bool = False
) -> Value:
    op, cell = layer.op, _create_cell(layer)
    input_sums = cell.compute_input_sums(convert_to_time_major(op, x, backward=backward) for x in inputs)
    batch_size = input_sums.shape[1]
    output_state, cell_state = operands[state_index : state_index + 2]
    assert output_state is not None and cell_state is not None
    initial_state = [
        reshape_state(op, state_index, output_state, batch_size, layer.output_size),
        reshape_state(op, state_index + 1, cell_state, batch_size, layer.cell_count),
    ]
    final_output_state, final_cell_state, outputs = build_scan(cell.compute_step, initial_state, [input_sums])
    op.context.update_variable(state_index, final_output_state.reshape(*output_state.shape))
    op.context.update_variable(state_index + 1, final_cell_state.reshape(*cell_state.shape))
    return restore_time_axis(op, outputs, backward=backward)


@kernel("LSTM", dtypes=FLOAT32 | BYTE_TYPES)
@kernel("UNIDIRECTIONAL_SEQUENCE_LSTM", dtypes=FLOAT32 | {"int8", "int16"})
def lstm(op: Node, x: Value, *rest: Value | None) -> Value | list[Value]:
    if op.options.get("kernel_type") == "BASIC":
        present = [value for value in rest if value is not None]
        op.require(len(present) == len(rest) == 4, "kernel_type=BASIC requires exactly 5 inputs")
        return lower_basic_lstm(op, x, *present)
    operands = _pad_operands(op, [x, *rest], 20, 24)
    layer = _read_layer(op, operands, weights_index=1, state_index=18, layer_norm_index=20)
    return _lower_direction(layer, [x], operands, state_index=18)


@kernel("BIDIRECTIONAL_SEQUENCE_LSTM", dtypes=FLOAT32)
def bidirectional_sequence_lstm(op: Node, x: Value, *rest: Value | None) -> list[Value]:
    operands = _pad_operands(op, [x, *rest], 48)
    forward = _read_layer(op, operands, weights_index=1, state_index=35, aux_weights_index=40)
    backward = _read_layer(op, operands, weights_index=18, state_index=37, aux_weights_index=44)
    has_aux_weights = [len(layer.input_weights) > 1 for layer in (forward, backward)]
    forward_inputs, backward_inputs = select_direction_inputs(op, x, operands[39], has_aux_weights)
    return merge_direction_outputs(
        op,
        _lower_direction(forward, forward_inputs, operands, state_index=35),
        _lower_direction(backward, backward_inputs, operands, state_index=37, backward=True),
    )
