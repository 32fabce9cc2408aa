"""ADD, SUB, MUL, DIV, SQUARED_DIFFERENCE and ADD_N."""

import numpy as np
import pytest

from circlet.errors import RunError
from tests.kernels.checks import assert_quantized_close, check_on_references, run_operator
from tests.kernels.operands import (
    ACTIVATIONS,
    QUANTIZED_TYPES,
    TIE_MULTIPLIERS,
    dequantize,
    make_quantized_input,
    make_quantized_output,
)
from tests.support import (
    Q,
    assert_arrays_match,
    check_operator,
    constant_tensor,
    input_tensor,
    make_random_array,
    output_tensor,
)

SHAPE_PAIRS = [
    ((3, 17, 19), (3, 17, 19)),
    ((2, 5, 7, 33), (33,)),
    ((40, 1), (3, 1, 21)),
    ((700,), ()),
    ((), ()),
]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, dtype) for name in ("ADD", "SUB", "MUL") for dtype in ("float32", "int32", "int64")),
        *((name, dtype) for name in ("ADD", "MUL") for dtype in ("float16", "int16")),
        ("MUL", "uint32"),
        ("DIV", "float32"),
        ("DIV", "int32"),
    ],
)
def test_unquantized_arithmetic_matches_reference(name, dtype):
    for case_index, shapes in enumerate(SHAPE_PAIRS):
        a, b = make_random_array(shapes[0], dtype, 1), make_random_array(shapes[1], dtype, 2)
        activation = ACTIVATIONS[case_index % 3]
        check_operator(
            name, [a, np.where(b == 0, 1, b).astype(dtype)], dtype, fused_activation_function=activation
        )


def test_fused_tanh_is_applied():
    x = make_random_array(40)
    assert_arrays_match(
        run_operator("ADD", [x, x], "float32", fused_activation_function="TANH"), np.tanh(x + x)
    )


def test_complex_mul_matches_reference():
    check_operator(
        "MUL", [make_random_array((3, 4), "complex64"), make_random_array(4, "complex64")], "complex64"
    )


@pytest.mark.parametrize("name", ["ADD", "SUB", "MUL", "DIV", "SQUARED_DIFFERENCE"])
def test_infinity_and_nan_match_reference(name):
    a = np.array([np.inf, -np.inf, np.nan, 3e38, 0, 1], np.float32)
    check_operator(name, [a[:, None], a])


@pytest.mark.parametrize("name", ["ADD", "SUB", "MUL"])
@pytest.mark.parametrize("dtype", QUANTIZED_TYPES)
@pytest.mark.parametrize("case_index", range(6))
def test_quantized_arithmetic_is_bit_exact(name, dtype, case_index):
    rng = np.random.default_rng(case_index)
    shapes = SHAPE_PAIRS[case_index % 4]
    multiplier = TIE_MULTIPLIERS[case_index]
    radius = None if name != "MUL" else 150 if dtype == "int16" else 12
    a = make_quantized_input(rng, shapes[0], dtype, radius=radius)
    b = make_quantized_input(
        rng, shapes[1], dtype, a.tensor.scale * [1, 0.5, 0.37, 2, 3.1, 1][case_index], radius
    )
    scale = a.tensor.scale * (b.tensor.scale if name == "MUL" else 2) / multiplier
    operands = [a, constant_tensor(b.values, b.tensor.quantization) if case_index % 2 else b]
    activation = ACTIVATIONS[case_index] if case_index < 4 else "NONE"
    for ordered_operands in operands, operands[::-1]:
        output = make_quantized_output(rng, dtype, scale)
        check_on_references(
            name, ordered_operands, output, tflm=dtype != "uint8", fused_activation_function=activation
        )


@pytest.mark.parametrize("name", ["ADD", "SUB"])
@pytest.mark.parametrize("shifts", [(0, 0), (0, 2), (3, 0)])
@pytest.mark.parametrize("pot_scale_int16", [True, False])
def test_int16_add_and_sub_with_power_of_two_scales_are_bit_exact(name, shifts, pot_scale_int16):
    operands = [
        input_tensor(make_random_array((50, 20), "int16", seed), Q(2.0 ** (-10 - shift)))
        for seed, shift in enumerate(shifts)
    ]
    check_on_references(name, operands, output_tensor("int16", Q(2**-10)), pot_scale_int16=pot_scale_int16)


@pytest.mark.parametrize(("dtype", "zero_point"), [("int8", 0), ("uint8", 128)])
def test_mul_of_q15_inputs_to_8_bits_is_bit_exact(dtype, zero_point):
    operands = [input_tensor(make_random_array(4000, "int16", seed), Q(2**-15)) for seed in (1, 2)]
    check_operator("MUL", operands, output_tensor(dtype, Q(2**-7, zero_point)))


def test_circle_int16_mul_supports_zero_points():
    a, b = (
        input_tensor(make_random_array(500, "int16", seed), Q(1e-4, zero_point))
        for seed, zero_point in enumerate([30000, -30000])
    )
    output = output_tensor("int16", Q(2e-3, 900))
    expected = dequantize(a.values, a.tensor.quantization) * dequantize(b.values, b.tensor.quantization)
    assert_quantized_close(
        run_operator("MUL", [a, b], output, format="circle"), expected, output.quantization
    )


@pytest.mark.parametrize("dtype", QUANTIZED_TYPES)
@pytest.mark.parametrize("case_index", range(6))
def test_quantized_div_is_bit_exact(dtype, case_index):
    rng, shapes = np.random.default_rng(case_index), SHAPE_PAIRS[case_index % 3]
    a, b = (
        make_quantized_input(rng, shape, dtype, radius=80 if case_index % 2 else None) for shape in shapes
    )
    b.values[(b.values == b.tensor.zero_point) | (b.values == 0)] = 100
    scale = a.tensor.scale / b.tensor.scale / (TIE_MULTIPLIERS[case_index] * 16)
    check_operator("DIV", [a, b], make_quantized_output(rng, dtype, scale))


def test_quantized_div_matches_tflite_micro():
    """Every quotient exceeds one quantization step. Below that, tflite-micro shifts by more than 31 bits."""
    a = input_tensor(make_random_array(3000, "int8", low=40), Q(0.03))
    b = input_tensor(make_random_array(3000, "int8") | 1, Q(0.07))
    check_on_references("DIV", [a, b], output_tensor("int8", Q(0.03 / 0.07 / 12)))


@pytest.mark.parametrize("quantization", [None, Q(0.5, 3)])
def test_integer_division_by_zero_raises_run_error(quantization):
    dtype, zero_point = ("int8", 3) if quantization else ("int32", 0)
    operands = [input_tensor(np.array(values, dtype), quantization) for values in ([5, 6], [1, zero_point])]
    with pytest.raises(RunError, match="division by zero"):
        run_operator("DIV", operands, output_tensor(dtype, quantization))


@pytest.mark.parametrize("dtype", ["float32", "int32", "int8"])
@pytest.mark.parametrize("case_index", range(4))
def test_squared_difference_matches_reference(dtype, case_index):
    rng = np.random.default_rng(case_index)
    if dtype == "int8":
        operands = [make_quantized_input(rng, shape, dtype) for shape in SHAPE_PAIRS[case_index]]
        output = make_quantized_output(rng, dtype, 0.2)
    else:
        operands, output = [make_random_array(shape, dtype, rng) for shape in SHAPE_PAIRS[case_index]], dtype
    check_on_references("SQUARED_DIFFERENCE", operands, output)


def test_int16_squared_difference_matches_tflite_micro():
    operands = [
        input_tensor(make_random_array(900, "int16", seed), Q(scale))
        for seed, scale in enumerate([1e-3, 7e-4])
    ]
    check_operator("SQUARED_DIFFERENCE", operands, output_tensor("int16", Q(0.05), [900]), arithmetic="tflm")


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_add_n_matches_reference(dtype):
    check_on_references(
        "ADD_N", [make_random_array((3, 7), dtype, seed) for seed in range(5)], dtype, tflm=dtype == "float32"
    )


def test_quantized_add_n_matches_tflite_micro():
    operands = [input_tensor(make_random_array(900, "int8", seed), Q(0.03, 5)) for seed in range(3)]
    check_operator("ADD_N", operands, output_tensor("int8", Q(0.08, -3), [900]), arithmetic="tflm")
