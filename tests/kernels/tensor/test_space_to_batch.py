"""Operators that move spatial blocks to and from the batch or channel axis."""

import pytest

from tests.kernels.operands import ARRAY_3D, int32_constant
from tests.support import check_operator, make_random_array


@pytest.mark.parametrize(
    ("name", "operands", "options"),
    [
        ("SPACE_TO_BATCH_ND", [ARRAY_3D, int32_constant(3), int32_constant([1, 0])], {}),
        ("BATCH_TO_SPACE_ND", [ARRAY_3D, int32_constant(2), int32_constant([1, 2])], {}),
        ("SPACE_TO_DEPTH", [make_random_array((1, 6, 9, 2))], {"block_size": 3}),
        ("DEPTH_TO_SPACE", [make_random_array((1, 2, 3, 18))], {"block_size": 3}),
    ],
)
def test_block_rearrangement_matches_reference(name, operands, options):
    check_operator(name, operands, **options)
