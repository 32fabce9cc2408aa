"""LOCAL_RESPONSE_NORMALIZATION. L2_NORMALIZATION shares its test cases with SOFTMAX, in test_softmax.py."""

import pytest

from tests.kernels.operands import ARRAY_4D
from tests.support import (
    check_operator,
)


@pytest.mark.parametrize("radius", [0, 1, 3, 20])
def test_local_response_normalization_matches_reference(radius):
    check_operator("LOCAL_RESPONSE_NORMALIZATION", [ARRAY_4D], radius=radius, bias=2.0, alpha=0.3, beta=0.6)
