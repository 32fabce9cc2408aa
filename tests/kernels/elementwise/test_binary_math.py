"""MAXIMUM, MINIMUM, POW, ATAN2 and floor division, at the limits of their types."""

import numpy as np
import pytest

from tests.kernels.operands import SPECIAL_FLOATS, list_all_values
from tests.support import check_operator, constant_tensor


@pytest.mark.parametrize(
    "name", ["MAXIMUM", "MINIMUM", "POW", "FLOOR_MOD", "ATAN2", "STABLEHLO_MAXIMUM", "STABLEHLO_MINIMUM"]
)
def test_binary_function_of_special_floats_matches_reference(name):
    check_operator(name, np.meshgrid(SPECIAL_FLOATS, SPECIAL_FLOATS))


@pytest.mark.parametrize("exponent", [2.0, 3.0, 0.5, -1.0, [[2.0]]])
def test_pow_with_constant_exponent_matches_reference(exponent):
    check_operator("POW", [SPECIAL_FLOATS[~np.isinf(SPECIAL_FLOATS)], constant_tensor(exponent)])


def test_integer_pow_matches_reference():
    base, exponents = np.arange(-6, 7, dtype=np.int32)[:, None], np.arange(12, dtype=np.int32)
    check_operator("POW", [base, exponents], "int32")
    check_operator("POW", [base, constant_tensor(exponents)], "int32")


@pytest.mark.parametrize("name", ["FLOOR_DIV", "FLOOR_MOD"])
def test_floor_division_matches_reference_for_all_signs(name):
    divisors = np.int8([-128, -7, -2, 1, 3, 127])
    check_operator(name, [list_all_values("int8")[:, None], divisors], "int8")
    check_operator(name, [np.float32([1, -1, 0.3, 6, 7.5])[:, None], np.float32([0.1, -0.1, 3, -2.5])])
