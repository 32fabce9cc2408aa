"""The tolerance rules themselves. These tests need no zoo."""

import numpy as np
import pytest

from tests.zoo.rules import widen_tolerance


@pytest.mark.parametrize(
    ("xnnpack_error", "expected"), [(0, 0.02), (0.015, 0.03), (0.36, 0.1), (1e9, 0.1), (np.inf, 0.02)]
)
def test_widened_tolerance_is_twice_xnnpack_error_within_bounds(xnnpack_error, expected):
    assert widen_tolerance(0.02, xnnpack_error) == pytest.approx(expected)
