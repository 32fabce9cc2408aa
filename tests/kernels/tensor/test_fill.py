"""FILL, RANGE, ONE_HOT and MATRIX_SET_DIAG."""

import numpy as np
import pytest

from tests.kernels.operands import ARRAY_3D, SCALAR, make_indices
from tests.support import check_operator, constant_tensor, input_tensor


def test_fill_with_empty_shape_matches_reference():
    check_operator("FILL", [np.int64([2, 0]), SCALAR])


@pytest.mark.parametrize("make_start_operand", [constant_tensor, input_tensor])
@pytest.mark.parametrize("bounds", [np.float32([0.1, 90, 0.1]), np.int32([10, -3, -4]), np.int64([2, 2, 1])])
def test_range_matches_reference(bounds, make_start_operand):
    check_operator(
        "RANGE", [make_start_operand(bounds[0]), bounds[1], constant_tensor(bounds[2])], bounds.dtype.name
    )


@pytest.mark.parametrize("axis", [-1, 0, 1, 2])
def test_one_hot_matches_reference(axis):
    operands = [
        make_indices(2, 3, dtype="int64", low=-1, high=4),
        np.int32(4),
        np.float32(2),
        constant_tensor(-1.0),
    ]
    check_operator("ONE_HOT", operands, axis=axis)


def test_matrix_set_diag_of_tall_matrices_matches_reference():
    check_operator("MATRIX_SET_DIAG", [ARRAY_3D.transpose(0, 2, 1).copy(), -ARRAY_3D[:, :, 0].copy()])
