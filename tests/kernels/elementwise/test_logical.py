"""Comparisons, shifts and SELECT."""

import numpy as np
import pytest

from tests.kernels.checks import assert_operator_returns
from tests.kernels.operands import SPECIAL_FLOATS, list_all_values
from tests.support import Q, check_operator, input_tensor, make_random_array

COMPARISONS = ["EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"]


@pytest.mark.parametrize("name", COMPARISONS)
def test_comparison_of_special_floats_matches_reference(name):
    check_operator(name, [SPECIAL_FLOATS[:, None], SPECIAL_FLOATS], "bool")


@pytest.mark.parametrize("name", COMPARISONS)
@pytest.mark.parametrize(
    ("dtype", "left_quantization", "right_quantization"),
    [
        ("int8", Q(0.1, 3), Q(0.25, -9)),
        ("uint8", Q(0.001, 128), Q(0.001, 128)),
        ("int16", Q(0.01), Q(0.02)),
    ],
)
def test_comparison_of_different_quantizations_matches_reference(
    name, dtype, left_quantization, right_quantization
):
    x = list_all_values("int8").astype(dtype)
    check_operator(
        name, [input_tensor(x[:, None], left_quantization), input_tensor(x, right_quantization)], "bool"
    )


def test_int16_comparison_near_ties_matches_reference():
    a = list_all_values("int16")
    b = np.round(a / 1.37).astype(np.int16)
    check_operator("LESS", [input_tensor(a, Q(0.01)), input_tensor(b, Q(0.0137))], "bool")


@pytest.mark.parametrize("scales", [(None, None), (1, 1), (3, 0.5), (2**20, 2**21)])
def test_uint8_with_missing_or_large_scale_compares_by_real_value(scales):
    """The reference aborts on the first two cases, and shifts by a negative amount on the others."""
    a, b = list_all_values("uint8")[:, None], list_all_values("uint8")
    operands = [input_tensor(x, scale and Q(scale)) for x, scale in zip((a, b), scales, strict=True)]
    expected = a * float(scales[0] or 1) < b * float(scales[1] or 1)
    assert_operator_returns(expected, "LESS", operands, "bool")


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32"])
def test_right_shift_beyond_bit_width_matches_reference(dtype):
    check_operator("RIGHT_SHIFT", [make_random_array((9, 1), dtype), np.arange(-2, 40).astype(dtype)], dtype)


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("SELECT", [(3,), (3, 3, 2), (3, 3, 2)]),
        ("SELECT", [(), (3, 2), (3, 2)]),
        ("SELECT_V2", [(3,), (2, 1, 1), (3, 1)]),
        ("SELECT_V2", [(), (), ()]),
        ("SELECT_V2", [(1,), (), (1, 1)]),
        ("SELECT_V2", [(0, 1), (2,), ()]),
    ],
)
def test_select_broadcasts_its_condition(name, shapes):
    check_operator(
        name,
        [
            make_random_array(shapes[0], "bool"),
            make_random_array(shapes[1], seed=1),
            make_random_array(shapes[2]),
        ],
    )
