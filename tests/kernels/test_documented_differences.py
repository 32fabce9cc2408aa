"""The cases in docs/operators.md where the reference rejects the model or returns a wrong result."""

import numpy as np
import pytest

from tests.kernels.checks import assert_operator_returns
from tests.support import Q, constant_tensor, input_tensor, output_tensor

# operator: (operands, output quantization, expected output)
CASES = {
    "ARG_MAX": (
        [np.float32([[np.nan, 1, 3], [np.nan] * 3]), constant_tensor(np.int32(1))],
        None,
        np.int32([2, 0]),
    ),
    "ARG_MIN": (
        [np.float32([[np.nan, 1, 3], [np.nan] * 3]), constant_tensor(np.int32(1))],
        None,
        np.int32([1, 0]),
    ),
    "CONCATENATION": (
        [input_tensor(np.int8([10, -128]), Q(1)), input_tensor(np.int8([10, 100]), Q(2, 1))],
        Q(1),
        np.int8([10, -128, 18, 127]),
    ),
    "FLOOR_DIV": ([np.float32([1, -1, 0]), np.float32(0)], None, np.float32([np.inf, -np.inf, np.nan])),
    "GATHER": ([constant_tensor([1, -2, 3], type="int4"), np.int32([2, 1])], None, np.int8([3, -2])),
    "MATRIX_DIAG": ([np.float64([1, 2])], None, np.float64([[1, 0], [0, 2]])),
    "POW": ([np.int32([2, 3]), np.int32([32, 21])], None, np.int32([0, 3**21 % 2**32])),
    "SEGMENT_SUM": ([np.float32([1, 2, 4]), np.int32([1, 1, 3])], None, np.float32([0, 3, 0, 4])),
    "SQRT": ([input_tensor(np.int8([0, 9]), Q(1))], Q(1e-12), np.int8([0, 127])),
    "STABLEHLO_SHIFT_LEFT": ([np.int32(1), np.int32([3, 32, -1])], None, np.int32([8, 0, 0])),
}


@pytest.mark.parametrize("name", CASES)
def test_operator_returns_documented_result(name):
    operands, quantization, expected = CASES[name]
    assert_operator_returns(expected, name, operands, output_tensor(expected.dtype, quantization))
