"""Error metrics and tolerances."""

import math

import numpy as np
import pytest

from circlet import InputError
from circlet.analysis.diff.measurement import measure_errors
from circlet.analysis.diff.metrics import ErrorMetrics, Tolerance
from circlet.analysis.diff.range_coverage import measure_range_coverage
from circlet.analysis.diff.tensor_values import TensorValues
from tests.support import Q, make_random_array, output_tensor


def create_values(array, tensor_type="float32", quantization=None):
    return TensorValues(np.array(array, tensor_type), output_tensor(tensor_type, quantization))


def compare_arrays(ours, theirs, tensor_type="float32", quantization=None, **tolerance):
    our_values, their_values = (create_values(array, tensor_type, quantization) for array in (ours, theirs))
    return measure_errors(our_values, their_values, Tolerance(**tolerance), 1e-5, is_output=True)


def test_merged_metrics_equal_their_definitions():
    ours = make_random_array((6, 40), seed=1).astype(np.float64)
    theirs = ours + make_random_array((6, 40), seed=2) / 2
    row_pairs = list(zip(ours, theirs, strict=True))
    total = sum((compare_arrays(*rows, "float64") for rows in row_pairs), ErrorMetrics())
    error = np.abs(ours - theirs)
    assert (total.samples, total.elements, total.max_abs) == (6, 240, error.max())
    assert total.mae == pytest.approx(error.mean())
    assert total.mse == pytest.approx((error**2).mean())
    assert total.cosine == pytest.approx(
        (ours * theirs).sum() / np.linalg.norm(ours) / np.linalg.norm(theirs)
    )
    assert total.sqnr == pytest.approx(10 * np.log10((ours**2).sum() / (error**2).sum()))
    assert total.mape == pytest.approx(100 * (error / np.abs(ours)).mean())
    assert total.mpeir == pytest.approx((error.max(1) / np.ptp(ours, 1)).mean())
    for k in (1, 5):
        overlaps = [
            len(set(our_row.argsort()[-k:]) & set(their_row.argsort()[-k:])) / k
            for our_row, their_row in row_pairs
        ]
        assert total.get_top_k_overlap(k) == pytest.approx(np.mean(overlaps))
    assert total.histogram.total() == total.unequal == 240


def test_top_k_tie_goes_to_lower_index():
    assert compare_arrays([1, 1, 0], [1, 0, 0]).get_top_k_overlap(1) == 1
    assert compare_arrays([1, 1, 0], [0, 1, 0]).get_top_k_overlap(1) == 0


@pytest.mark.parametrize(
    ("tolerance", "expected_count"),
    [({}, 3), ({"steps": 1}, 2), ({"steps": 255}, 0), ({"atol": 1.0}, 1), ({"rtol": 0.1}, 2)],
)
def test_integers_must_be_equal_unless_tolerance_is_set(tolerance, expected_count):
    errors = compare_arrays([0, 0, 100, -128], [0, 1, 102, 127], "int8", Q(0.5), **tolerance)
    assert (errors.differing, errors.unequal, errors.max_steps, errors.max_abs) == (
        expected_count,
        3,
        255,
        127.5,
    )
    assert errors.histogram == {0: 1, 1: 1, 8: 1}


def test_int64_values_beyond_float64_precision_are_distinguished():
    errors = compare_arrays([2**62, -(2**63)], [2**62 + 1, 2**63 - 1], "int64")
    assert (errors.differing, errors.max_steps) == (2, 2.0**64)


def test_float_rounding_is_tolerated_unless_atol_is_zero():
    assert compare_arrays([100, 0], [100, 1e-4]).differing == 0
    assert compare_arrays([100, 0], [100, 1e-4], atol=0).differing == 1
    assert compare_arrays([100, 0], [100, 0.01]).differing == 1


@pytest.mark.parametrize(
    ("ours", "theirs"), [(1, np.nan), (np.nan, 1), (np.inf, 1), (np.inf, -np.inf), (np.nan, np.inf)]
)
def test_nonfinite_mismatch_exceeds_any_tolerance(ours, theirs):
    errors = compare_arrays([ours, 2], [theirs, 2], atol=1e30, rtol=1e30)
    assert (errors.differing, errors.nonfinite_unequal, errors.max_abs) == (1, 1, 0)
    assert errors.sqnr != math.inf


def test_equal_nonfinite_values_are_counted_and_excluded_from_metrics():
    errors = compare_arrays([np.inf, np.nan, 1], [np.inf, np.nan, 2])
    assert (errors.nonfinite, errors.differing, errors.mae) == (2, 1, 1)


def test_broadcastable_shapes_are_a_mismatch():
    errors = compare_arrays([[1, 1]], [[1], [1]], atol=9)
    assert errors.differing and errors.shapes == ((1, 2), (2, 1))


@pytest.mark.parametrize(
    ("tensor_type", "ours", "theirs"),
    [
        ("bool", [1, 0], [1, 1]),
        ("complex64", [1j, 1], [2j, 1]),
        ("float16", [1, 2], [1, 3]),
        ("uint64", 1, 0),
    ],
)
def test_each_dtype_kind_is_compared(tensor_type, ours, theirs):
    assert compare_arrays(ours, theirs, tensor_type).differing == 1
    assert compare_arrays(ours, ours, tensor_type).unequal == 0
    assert compare_arrays([], [], tensor_type).unequal == 0


def test_saturation_excludes_values_at_range_limits():
    quantized = create_values([0] * 4, "int8", Q(1 / 256, -128))
    assert measure_range_coverage(create_values([0, 0, 0.5, 1]), quantized).saturated_fraction == 0
    assert measure_range_coverage(create_values([-0.1, 0, 0.5, 1.1]), quantized).saturated_fraction == 0.5


@pytest.mark.parametrize("atol", [-1, math.nan, math.inf])
def test_negative_or_nonfinite_tolerance_is_rejected(atol):
    with pytest.raises(InputError, match="atol"):
        Tolerance(atol=atol)
