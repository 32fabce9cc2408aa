"""Assertions that the kernel tests share. Each runs its model on every engine."""

from dataclasses import replace

import numpy as np

from tests.support import (
    ENGINES,
    assert_arrays_match,
    assert_calls_match_reference,
    build_operator_model,
    check_operator,
    make_random_inputs,
    output_tensor,
    run_calls,
)


def check_on_references(name, operands, output, /, *, tflm=True, **options):
    """Compare with LiteRT and, if `tflm`, with tflite-micro under its arithmetic. Return LiteRT's output."""
    output = output_tensor(output) if isinstance(output, str) else output
    (expected,) = check_operator(name, operands, output, **options)
    if tflm:
        check_operator(name, operands, replace(output, shape=expected.shape), arithmetic="tflm", **options)
    return expected


def assert_random_calls_match(model, call_count=4, arithmetic="litert"):
    """Compare consecutive calls on random inputs with the reference, and return its outputs for each call."""
    calls = [make_random_inputs(model, seed) for seed in range(call_count)]
    return assert_calls_match_reference(model, calls, arithmetic)


def run_on_all_engines(model, inputs):
    """Assert that the engines agree, and return the outputs of the first."""
    first, *others = (run_calls(model, [inputs], engine)[0] for engine in ENGINES)
    for outputs in others:
        assert_arrays_match(outputs, first)
    return first


def run_operator(name, operands, output="float32", /, **options):
    """Return the first output of a single-operator model, for cases in which the reference is no oracle."""
    return run_on_all_engines(*build_operator_model(name, operands, output, **options))[0]


def assert_operator_returns(expected, name, operands, output="float32", /, **options):
    """Compare the output of a single-operator model with `expected` on each engine."""
    model, inputs = build_operator_model(name, operands, output, **options)
    for engine in ENGINES:
        assert_arrays_match(run_calls(model, [inputs], engine)[0], [expected], f"{engine} engine,")


def assert_quantized_close(actual, real_values, quantization, max_steps=1):
    """Assert that `actual` is within `max_steps` quantization steps of `real_values`, after saturation."""
    limits = np.iinfo(actual.dtype)
    unrounded = real_values / quantization.scales[0] + quantization.zero_points[0]
    assert actual.shape == unrounded.shape, f"expected shape {unrounded.shape}, got {actual.shape}"
    error = np.abs(actual - np.clip(unrounded, limits.min, limits.max)).max()
    assert error <= max_steps, f"the error is {error} quantization steps, expected at most {max_steps}"


def assert_outputs_vary(outputs_by_call):
    """Assert that the first output takes many values: a saturated one would match under any arithmetic."""
    distinct_count = len(np.unique([outputs[0] for outputs in outputs_by_call]))
    assert distinct_count >= 10, f"the output takes only {distinct_count} distinct values"
