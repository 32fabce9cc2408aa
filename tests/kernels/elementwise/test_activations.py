"""Activation functions, checked on every value of each quantized type."""

import numpy as np
import pytest

from circlet.errors import ModelError, RunError
from tests.kernels.checks import assert_quantized_close, check_on_references, run_operator
from tests.kernels.operands import (
    QUANTIZED_TYPES,
    TIE_MULTIPLIERS,
    dequantize,
    make_exhaustive_input,
    make_quantized_input,
    make_quantized_output,
    make_random_scale,
    make_random_zero_point,
)
from tests.support import Q, check_operator, constant_tensor, input_tensor, make_random_array, output_tensor

RELUS = ["RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1"]
RELUS_WITH_INT16 = RELUS_IN_TFLM = ["RELU", "RELU6"]


def generate_exhaustive_inputs(dtype, count=6):
    """Yield (rng, input with every value of `dtype`, tie multiplier) for `count` random quantizations."""
    for seed in range(count):
        rng = np.random.default_rng(seed)
        x = make_exhaustive_input(dtype, make_random_scale(rng, dtype), make_random_zero_point(rng, dtype))
        yield rng, x, TIE_MULTIPLIERS[seed % len(TIE_MULTIPLIERS)]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in [*RELUS, "LOGISTIC", "TANH", "HARD_SWISH", "ELU", "GELU"]),
        ("GELU", {"approximate": True}),
        ("LEAKY_RELU", {"alpha": 0.2}),
        ("LEAKY_RELU", {"alpha": -1.5}),
    ],
)
def test_float_activation_matches_reference(name, options):
    for x in (
        make_random_array((3, 5, 41)) * 4,
        make_random_array(67) * 1e-4,
        np.float32([-200, -90, 0, 90, 200]),
    ):
        check_operator(name, [x], **options)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, dtype) for name in ("LOGISTIC", "TANH") for dtype in ("float16", "bfloat16")),
        ("GELU", "float16"),
    ],
)
def test_16_bit_floats_are_computed_in_float32(name, dtype):
    x = make_random_array(100, dtype)
    (expected,) = check_operator(name, [x.astype(np.float32)])
    np.testing.assert_allclose(run_operator(name, [x], dtype).astype(np.float32), expected, rtol=2**-8)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        (name, dtype)
        for name in RELUS
        for dtype in QUANTIZED_TYPES
        if dtype != "int16" or name in RELUS_WITH_INT16
    ],
)
def test_quantized_relu_is_bit_exact(name, dtype):
    tflm = name in RELUS_IN_TFLM and dtype != "uint8"
    for rng, x, multiplier in generate_exhaustive_inputs(dtype, 9):
        output = make_quantized_output(rng, dtype, x.tensor.scale / multiplier)
        check_on_references(name, [x], output, tflm=tflm)
    check_on_references(name, [x], output_tensor(dtype, x.tensor.quantization), tflm=tflm)


@pytest.mark.parametrize("dtype", QUANTIZED_TYPES)
@pytest.mark.parametrize("alpha", [0.1, 0.5, -0.75])
def test_quantized_leaky_relu_is_bit_exact(dtype, alpha):
    for rng, x, multiplier in generate_exhaustive_inputs(dtype, 3):
        output = make_quantized_output(rng, dtype, x.tensor.scale / multiplier)
        check_on_references("LEAKY_RELU", [x], output, tflm=dtype != "uint8", alpha=alpha)


@pytest.mark.parametrize("shape", [(19,), (1, 1, 19), (5, 1, 1), (2, 5, 7, 19), ()])
@pytest.mark.parametrize("dtype", ["float32", *QUANTIZED_TYPES])
def test_prelu_matches_reference(shape, dtype):
    rng = np.random.default_rng(len(shape))
    if dtype == "float32":
        check_on_references(
            "PRELU", [make_random_array((2, 5, 7, 19)), constant_tensor(make_random_array(shape))], dtype
        )
        return
    x = make_quantized_input(rng, (2, 5, 7, 19), dtype)
    alpha = make_quantized_input(rng, shape, dtype.replace("16", "8"), [1 / 64, 0.013][len(shape) % 2])
    output = make_quantized_output(rng, dtype, x.tensor.scale / TIE_MULTIPLIERS[len(shape)])
    check_on_references(
        "PRELU", [x, constant_tensor(alpha.values, alpha.tensor.quantization)], output, tflm=dtype != "uint8"
    )


@pytest.mark.parametrize("dtype", ["uint8", "int16"])
def test_circle_prelu_supports_per_channel_alpha(dtype):
    rng = np.random.default_rng(0)
    x, alpha = make_quantized_input(rng, (9, 5), dtype), make_random_array((1, 5), dtype)
    quantization = Q(rng.uniform(0.5, 1, 5) / alpha.max(), make_random_array(5, dtype), axis=1)
    output = make_quantized_output(rng, dtype, x.tensor.scale * 1.3)
    y = run_operator("PRELU", [x, constant_tensor(alpha, quantization)], output, format="circle")
    real_values = dequantize(x.values, x.tensor.quantization)
    assert_quantized_close(
        y,
        np.where(real_values < 0, real_values * dequantize(alpha, quantization), real_values),
        output.quantization,
    )


def test_prelu_rejects_alpha_that_broadcasts_the_input():
    with pytest.raises(ModelError, match="broadcast"):
        run_operator("PRELU", [make_random_array((3, 1)), constant_tensor(make_random_array(4))], "float32")


@pytest.mark.parametrize("name", ["LOGISTIC", "TANH"])
@pytest.mark.parametrize("dtype", QUANTIZED_TYPES)
def test_quantized_logistic_and_tanh_are_bit_exact(name, dtype):
    minimum = np.iinfo(dtype).min
    output_quantization = Q(2**-8, minimum) if name == "LOGISTIC" else Q(2**-7, minimum + 128)
    if dtype == "int16":
        output_quantization = Q(2**-15)
    inputs = [x for _, x, _ in generate_exhaustive_inputs(dtype, 4)]
    for x in inputs + [make_exhaustive_input(dtype, scale) for scale in (2**-12, 2**-11, 2**-9, 1e-6, 0.7)]:
        check_on_references(name, [x], output_tensor(dtype, output_quantization), tflm=dtype != "uint8")


@pytest.mark.parametrize("dtype", QUANTIZED_TYPES)
def test_circle_logistic_supports_any_output_quantization(dtype):
    x, output = make_exhaustive_input(dtype, 8 / np.iinfo(dtype).max, 3), output_tensor(dtype, Q(1 / 293, 2))
    expected = 1 / (1 + np.exp(-dequantize(x.values, x.tensor.quantization)))
    assert_quantized_close(
        run_operator("LOGISTIC", [x], output, format="circle"), expected, output.quantization, 0.51
    )


def test_hard_swish_rounds_ties_in_its_16_bit_multiplier():
    for rng, x, _ in generate_exhaustive_inputs("int8", 60):
        multiplier = (rng.integers(16384, 32768) + 0.5) / 32768
        check_on_references(
            "HARD_SWISH", [x], make_quantized_output(rng, "int8", x.tensor.scale / multiplier)
        )


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_quantized_hard_swish_is_bit_exact(dtype):
    rng = np.random.default_rng(0)
    for scale in 0.001, 0.005, 0.011, 0.02, 0.05, 0.13, 0.9, 7:
        x = make_exhaustive_input(dtype, scale, make_random_zero_point(rng, dtype))
        check_on_references(
            "HARD_SWISH",
            [x],
            make_quantized_output(rng, dtype, scale * rng.uniform(0.3, 1)),
            tflm=dtype == "int8",
        )


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("ELU", "int8", {}),
        *(
            ("GELU", dtype, {"approximate": approximate})
            for dtype in QUANTIZED_TYPES
            for approximate in (False, True)
        ),
    ],
)
def test_lookup_table_activation_is_bit_exact(name, dtype, options):
    for rng, x, _ in generate_exhaustive_inputs(dtype):
        output = make_quantized_output(rng, dtype, make_random_scale(rng, dtype))
        check_on_references(name, [x], output, tflm=name == "ELU", **options)


def test_float_rsqrt_matches_reference():
    check_on_references("RSQRT", [np.append(make_random_array(70) ** 2, np.float32([0, -1]))], "float32")


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_quantized_rsqrt_is_bit_exact(dtype):
    for rng, x, _ in generate_exhaustive_inputs(dtype):
        x = input_tensor(np.maximum(x.values, x.tensor.zero_point), x.tensor.quantization)
        scale = x.tensor.scale**-0.5 / np.iinfo(dtype).max * rng.uniform(0.2, 1)
        check_on_references("RSQRT", [x], make_quantized_output(rng, dtype, scale))


def test_quantized_rsqrt_of_negative_value_raises_run_error():
    with pytest.raises(RunError, match="negative"):
        run_operator("RSQRT", [make_exhaustive_input("int8", 0.1)], output_tensor("int8", Q(0.1)))


@pytest.mark.parametrize("name", ["LOGISTIC", "TANH", "GELU", "EXP"])
def test_int16_with_output_zero_point_is_correctly_rounded(name):
    """The reference has no kernel for this quantization, so the float32 result is the oracle."""
    x, output_quantization = make_exhaustive_input("int16", 1.3e-4, 0), Q(1.4e-4, -128)
    y = run_operator(name, [x], output_tensor("int16", output_quantization))
    real_values = run_operator(name, [dequantize(x.values, Q(1.3e-4)).astype(np.float32)], "float32")
    assert np.abs(y - np.clip(real_values / 1.4e-4 - 128, -32768, 32767)).max() < 0.51
