"""LSTM and its unidirectional and bidirectional sequence forms."""

import numpy as np
import pytest

import circlet
from circlet.errors import ModelError
from tests.kernels.checks import assert_outputs_vary, assert_random_calls_match, run_on_all_engines
from tests.kernels.operands import variable_tensor
from tests.kernels.recurrent.lstm_models import (
    SEQUENCE_LSTM,
    build_bidirectional_lstm,
    build_float_lstm,
    build_integer_lstm,
)
from tests.support import (
    Q,
    assert_arrays_match,
    assert_matches_reference,
    build_operator_model,
    constant_tensor,
    input_tensor,
    make_random_array,
    output_tensor,
)

ALL_FEATURES = "cifg peephole projection norm"
VARIANTS = ["", "cifg", "peephole", "projection", "norm", ALL_FEATURES, "peephole projection"]


@pytest.mark.parametrize(
    ("name", "variant"), [*(("LSTM", variant) for variant in VARIANTS), (SEQUENCE_LSTM, ALL_FEATURES)]
)
def test_float_lstm_matches_reference(name, variant):
    assert_random_calls_match(build_float_lstm(name, "float", variant, False, cell_clip=0.6, proj_clip=0.4))


@pytest.mark.parametrize("activation", ["RELU", "RELU6", "RELU_N1_TO_1"])
def test_float_lstm_supports_relu_activations(activation):
    assert_random_calls_match(
        build_float_lstm(SEQUENCE_LSTM, "float", "", fused_activation_function=activation)
    )


@pytest.mark.parametrize("precision", ["float", "dynamic_range"])
def test_recurrent_weights_may_be_diagonal(precision):
    assert_random_calls_match(
        build_float_lstm(SEQUENCE_LSTM, precision, "diagonal", diagonal_recurrent_tensors=True)
    )


def test_layer_norm_operands_may_be_omitted():
    assert_random_calls_match(
        build_float_lstm("LSTM", "float", "", edit_operands=lambda operands: operands[:20])
    )


@pytest.mark.parametrize("asymmetric", [False, True])
@pytest.mark.parametrize(
    ("name", "variant"), [("LSTM", ALL_FEATURES), (SEQUENCE_LSTM, ""), (SEQUENCE_LSTM, "peephole projection")]
)
def test_dynamic_range_lstm_matches_reference(name, variant, asymmetric):
    assert_random_calls_match(
        build_float_lstm(name, "dynamic_range", variant, asymmetric_quantize_inputs=asymmetric), 2
    )


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("name", "time_major"), [("LSTM", True), (SEQUENCE_LSTM, False)])
def test_integer_lstm_is_bit_exact(name, time_major, variant):
    model = build_integer_lstm(name, variant, time_major, cell_clip=0.9, proj_clip=0.45)
    assert_outputs_vary(assert_random_calls_match(model, 30))


@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("variant", ["coarse peephole", "coarse peephole projection"])
def test_integer_peephole_rounds_ties_like_reference(variant, time_major):
    assert_outputs_vary(
        assert_random_calls_match(build_integer_lstm(SEQUENCE_LSTM, variant, time_major), 100)
    )


@pytest.mark.parametrize("exponent", [-15, -13, -12, -9])
@pytest.mark.parametrize("arithmetic", ["litert", "tflm"])
def test_integer_lstm_supports_each_cell_scale(arithmetic, exponent):
    assert_outputs_vary(
        assert_random_calls_match(
            build_integer_lstm(SEQUENCE_LSTM, "", cell_scale=2.0**exponent), 30, arithmetic
        )
    )


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize("time_major", [False, True])
def test_integer_lstm_matches_tflite_micro(dtype, time_major):
    assert_outputs_vary(
        assert_random_calls_match(
            build_integer_lstm(SEQUENCE_LSTM, "", time_major, dtype, cell_clip=0.9), 30, "tflm"
        )
    )


@pytest.mark.parametrize("format", ["tflite", "circle"])
def test_int8_lstm_without_intermediates_matches_tflite_micro_by_default(format):
    model = build_integer_lstm(SEQUENCE_LSTM, "", intermediates=[], format=format)
    assert_matches_reference(model, [make_random_array((5, 2, 7), "int8")], calls=3, runtime="tflm")


@pytest.mark.parametrize("variant", ["cifg projection norm", "projection norm"])
def test_lstm_with_8_bit_gate_products_is_bit_exact(variant):
    rng = np.random.default_rng(1)
    scales = [rng.uniform(*((0.0002, 0.0004) if index % 3 == 0 else (0.01, 0.03))) for index in range(12)]
    intermediates = [output_tensor("int8", Q(scale, index - 5)) for index, scale in enumerate(scales)]
    model = build_integer_lstm(
        "LSTM", variant, cell_scale=2.0**-15, intermediates=intermediates, cell_clip=0.4
    )
    assert_outputs_vary(assert_random_calls_match(model, 50))


@pytest.mark.parametrize(
    ("precision", "variant", "auxiliary_input", "merge_outputs", "time_major"),
    [
        ("float", "", None, False, True),
        ("float", "cifg peephole projection", "weighted", True, True),
        ("float", "", "backward input", False, False),
        ("dynamic_range", "peephole projection", "weighted", False, True),
        ("dynamic_range", "cifg", None, False, False),
    ],
)
def test_bidirectional_lstm_matches_reference(precision, variant, auxiliary_input, merge_outputs, time_major):
    assert_random_calls_match(
        build_bidirectional_lstm(precision, variant, auxiliary_input, merge_outputs, time_major), 2
    )


def test_merged_output_concatenates_both_directions():
    """With batch-major input and a merged output, the reference reads the state at a wrong offset."""
    separate_model, merged_model = (
        build_bidirectional_lstm("float", "", None, merge_outputs, time_major=False)
        for merge_outputs in (False, True)
    )
    inputs = [make_random_array((2, 5, 7))]
    directions = assert_matches_reference(separate_model, inputs)
    assert_arrays_match(run_on_all_engines(merged_model, inputs), [np.concatenate(directions, -1)])


def test_basic_float_lstm_matches_reference():
    weights, bias = constant_tensor(make_random_array((24, 11))), constant_tensor(make_random_array((24,)))
    operands = [make_random_array((2, 5)), variable_tensor((2, 6)), weights, bias, variable_tensor((2, 6))]
    options = {"kernel_type": "BASIC", "fused_activation_function": "TANH"}
    assert_random_calls_match(build_operator_model("LSTM", operands, ["float32"] * 4, **options)[0])


def test_basic_integer_lstm_is_bit_exact():
    activation_quantization, cell_quantization = Q(1 / 128, 128), Q(2.0**-11)
    operands = [
        input_tensor(make_random_array((2, 5), "uint8"), activation_quantization),
        variable_tensor((2, 20), "uint8", activation_quantization),
        constant_tensor(make_random_array((80, 25), "uint8"), Q(0.011, 120)),
        constant_tensor(make_random_array((80,), "int32"), Q(0.011 / 128)),
        variable_tensor((2, 20), "int16", cell_quantization),
    ]
    outputs = [
        output_tensor("uint8", activation_quantization),
        output_tensor("int16", cell_quantization),
        output_tensor("uint8", activation_quantization),
        output_tensor("int16", Q(2.0**-12)),
    ]
    model, _ = build_operator_model(
        "LSTM", operands, outputs, kernel_type="BASIC", fused_activation_function="TANH"
    )
    assert_outputs_vary(assert_random_calls_match(model, 50))


@pytest.mark.parametrize(
    ("operand_index", "replacement", "message"),
    [
        (2, None, "gates"),
        (5, None, "gates"),
        (3, constant_tensor(np.zeros((20, 6), np.float32)), "input_weights.shape"),
        (7, constant_tensor(np.zeros((20, 1), np.float32)), "recurrent_to_cell_weights"),
        (10, constant_tensor(np.zeros(20, np.float32)), "peepholes"),
        (13, constant_tensor(np.zeros(1, np.float32)), "forget_gate_bias"),
        (18, variable_tensor((1, 20)), "state"),
        (19, constant_tensor(np.zeros((2, 20), np.float32)), "variable"),
        (19, None, "missing"),
    ],
)
def test_invalid_lstm_operand_is_rejected(operand_index, replacement, message):
    model = build_float_lstm(
        "LSTM",
        "float",
        "",
        edit_operands=lambda operands: [
            *operands[:operand_index],
            replacement,
            *operands[operand_index + 1 :],
        ],
    )
    with pytest.raises(ModelError, match=message):
        circlet.load(model, engine="numpy").run(make_random_array((2, 7)))
