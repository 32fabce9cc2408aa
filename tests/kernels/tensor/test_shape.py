"""Operators that reshape, transpose, broadcast or report a shape."""

import numpy as np
import pytest

from tests.kernels.operands import ARRAY_3D, EMPTY, SCALAR, int32_constant
from tests.support import check_operator, constant_tensor


@pytest.mark.parametrize(
    ("name", "operands", "options"),
    [
        ("RESHAPE", [ARRAY_3D], {"new_shape": (-1, 3)}),
        ("RESHAPE", [ARRAY_3D, constant_tensor(np.int32([[1, 2]]))], {"new_shape": (120,)}),
        ("RESHAPE", [ARRAY_3D, np.int32([6, -1])], {}),
        ("RESHAPE", [ARRAY_3D[:1, :1, :1]], {"new_shape": (0,)}),
        ("RESHAPE", [SCALAR, int32_constant(1, -1)], {}),
        ("RESHAPE", [EMPTY, int32_constant(-1, 3)], {}),
        ("RESHAPE", [EMPTY, int32_constant(0, -1)], {}),
        ("SQUEEZE", [ARRAY_3D[:1, :, :1]], {"squeeze_dims": (-1, 2)}),
        ("SQUEEZE", [ARRAY_3D[:1, :1, :1]], {}),
        ("EXPAND_DIMS", [SCALAR, int32_constant(-1)], {}),
        ("EXPAND_DIMS", [EMPTY, np.int32(3)], {}),
        ("TRANSPOSE", [ARRAY_3D, int32_constant(-1, 0, -2)], {}),
        ("TRANSPOSE", [ARRAY_3D.reshape(2, 2, 5, 1, 3, 2), np.int32([5, 3, 1, 0, 4, 2])], {}),
        ("TRANSPOSE", [EMPTY, int32_constant(2, 1, 0)], {}),
        ("BROADCAST_TO", [SCALAR, np.int64([2, 3])], {}),
        ("TILE", [ARRAY_3D, np.int64([1, 2, 2])], {}),
        ("TILE", [ARRAY_3D, int32_constant(1, 0, 2)], {}),
        ("REVERSE_V2", [ARRAY_3D, int32_constant(-1, 1)], {}),
    ],
)
def test_edge_case_matches_reference(name, operands, options):
    check_operator(name, operands, **options)


def test_shape_of_scalar_and_empty_tensor_matches_reference():
    for x in (SCALAR, EMPTY):
        check_operator("SHAPE", [x], "int64", out_type="int64")
    check_operator("BROADCAST_ARGS", [np.int32([0, 1, 5]), np.int32([3, 1])], "int32")
