"""Unary math functions, at the limits of their types."""

import numpy as np
import pytest

from tests.kernels.operands import SPECIAL_FLOATS, list_all_values
from tests.support import Q, check_operator, input_tensor, output_tensor


@pytest.mark.parametrize(
    "name", ["ABS", "CEIL", "COS", "EXP", "FLOOR", "LOG", "NEG", "ROUND", "SIGN", "SIN", "SQRT", "SQUARE"]
)
def test_unary_function_of_special_floats_matches_reference(name):
    check_operator(name, [SPECIAL_FLOATS])


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize("name", ["ABS", "EXP", "LOG", "SQRT"])
def test_quantized_function_is_bit_exact_on_every_value(name, dtype, seed):
    rng = np.random.default_rng(seed)
    scales = rng.uniform(2, 8, 2) / np.iinfo(dtype).max
    zero_points = rng.integers(-128, 100, 2) if dtype == "int8" else (0, 0)
    x = (
        list_all_values(dtype)[list_all_values(dtype) >= zero_points[0]]
        if name == "SQRT"
        else list_all_values(dtype)
    )
    check_operator(
        name,
        [input_tensor(x, Q(scales[0], zero_points[0]))],
        output_tensor(dtype, Q(scales[1], zero_points[1])),
    )


def test_abs_of_unquantized_int16_wraps():
    check_operator("ABS", [list_all_values("int16")], "int16")


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_quantized_abs_matches_tflite_micro(dtype):
    x = input_tensor(list_all_values(dtype), Q(0.37))
    check_operator("ABS", [x], output_tensor(dtype, Q(0.51), x.values.shape), arithmetic="tflm")
