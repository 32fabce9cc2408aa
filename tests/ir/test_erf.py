"""Compares the NumPy engine's erf and erfc with those of Python's math module."""

import math

import numpy as np
import pytest

from circlet.ir import constant, erf, erfc


@pytest.mark.parametrize(("function", "reference"), [(erf, math.erf), (erfc, math.erfc)], ids=["erf", "erfc"])
def test_float32_results_are_within_one_ulp_and_almost_all_correctly_rounded(function, reference):
    rng = np.random.default_rng(0)
    edge_cases = [0, 1e-30, np.inf, -np.inf, np.nan, 1e30]
    x = np.float32([*rng.uniform(-12, 12, 50_000), *rng.normal(0, 1e-3, 5000), *edge_cases])
    actual = function(constant(x)).data
    expected = np.float32([reference(value) for value in x.tolist()])
    np.testing.assert_allclose(actual, expected, rtol=2**-23, atol=2e-45)
    assert np.mean(actual != expected) < 1e-3
    assert function(constant(x[0])).data == expected[0]
