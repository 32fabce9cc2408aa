"""Assertions that compare circlet's results with those of a reference runtime."""

import numpy as np

from tests.support.builder import build_operator_model
from tests.support.engines import ENGINES, run_calls
from tests.support.oracle import run_reference_calls


def assert_arrays_match(actual, expected, label="", tolerance=1e-5):
    """Assert that two arrays, or two lists of arrays, have the same dtype, shape and values.

    Integers must be equal. Floats may differ by `tolerance` times the largest finite expected magnitude.
    """
    if isinstance(expected, list | tuple):
        assert len(actual) == len(expected), f"{label}: the output counts differ"
        for index, array in enumerate(expected):
            assert_arrays_match(actual[index], array, f"{label} output {index}".strip(), tolerance)
        return
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), label
    if expected.dtype.kind in "biuO":
        np.testing.assert_array_equal(actual, expected, err_msg=label)
        return
    wide_dtype = np.complex128 if expected.dtype.kind == "c" else np.float64
    actual, expected = actual.astype(wide_dtype), expected.astype(wide_dtype)
    max_magnitude = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(
        actual, expected, rtol=0, atol=tolerance * max_magnitude, equal_nan=True, err_msg=label
    )


def assert_calls_match_reference(model, calls, arithmetic="litert", *, runtime=None, engines=ENGINES):
    """Run consecutive calls on each engine and on the reference, and return the reference's outputs for each.

    `calls` holds a list of inputs for each call. `runtime` defaults to the one that `arithmetic` reproduces.
    """
    expected = run_reference_calls(model, calls, runtime or arithmetic)
    for engine in engines:
        for index, outputs in enumerate(run_calls(model, calls, engine, arithmetic)):
            assert_arrays_match(outputs, expected[index], f"{engine} engine, call {index},")
    return expected


def assert_matches_reference(model, inputs, arithmetic="litert", *, calls=1, runtime=None, engines=ENGINES):
    """Compare `calls` consecutive calls on the same inputs, and return the reference's last outputs."""
    repeated_inputs = [list(inputs)] * calls
    return assert_calls_match_reference(model, repeated_inputs, arithmetic, runtime=runtime, engines=engines)[
        -1
    ]


def check_operator(
    name, operands, outputs="float32", /, *, arithmetic="litert", calls=1, runtime=None, **options
):
    """Compare a single-operator model with the reference, and return the reference's outputs."""
    model, inputs = build_operator_model(name, operands, outputs, **options)
    return assert_matches_reference(model, inputs, arithmetic, calls=calls, runtime=runtime)
