"""Operators that concatenate, split or pad."""

import numpy as np
import pytest

from tests.kernels.operands import ARRAY_3D, EMPTY, SCALAR, int32_constant
from tests.support import Q, check_operator, constant_tensor, input_tensor, output_tensor


@pytest.mark.parametrize(
    ("name", "operands", "options"),
    [
        ("CONCATENATION", [ARRAY_3D, ARRAY_3D[:, :0], ARRAY_3D[:, :2]], {"axis": 1}),
        ("CONCATENATION", [constant_tensor(SCALAR), constant_tensor(-SCALAR)], {}),
        ("PACK", [SCALAR, -SCALAR, constant_tensor(SCALAR)], {"values_count": 3}),
        ("PACK", [ARRAY_3D, -ARRAY_3D], {"values_count": 2, "axis": -1}),
        ("PAD", [ARRAY_3D, np.int64([[0, 1], [2, 0], [3, 3]])], {}),
        ("PAD", [EMPTY, int32_constant([0, 0], [1, 1], [0, 0])], {}),
        ("PADV2", [ARRAY_3D, int32_constant([0, 0], [1, 1], [0, 2]), constant_tensor(-np.inf)], {}),
        ("MIRROR_PAD", [ARRAY_3D, int32_constant([3, 3], [0, 4], [1, 0])], {"mode": "REFLECT"}),
        ("MIRROR_PAD", [ARRAY_3D, int32_constant([4, 4], [0, 5], [1, 0])], {"mode": "SYMMETRIC"}),
    ],
)
def test_edge_case_matches_reference(name, operands, options):
    check_operator(name, operands, **options)


def test_scalar_and_empty_outputs_match_reference():
    check_operator("UNPACK", [ARRAY_3D[0, 0]], ["float32"] * 6, num=6, axis=-1)
    check_operator("SPLIT_V", [ARRAY_3D, np.int64([0, 5, -1]), np.int32(1)], ["float32"] * 3, num_splits=3)


def test_uint8_concatenation_requantizes_its_inputs():
    values = np.arange(256, dtype=np.uint8)
    operands = [
        input_tensor(values, Q(scale, zero_point))
        for scale, zero_point in [(0.05, 3), (0.1, 120), (0.37, 255), (0.025, 0)]
    ]
    check_operator("CONCATENATION", operands, output_tensor("uint8", Q(0.1, 120)))
