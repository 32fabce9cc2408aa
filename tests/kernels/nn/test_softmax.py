"""SOFTMAX, LOG_SOFTMAX and L2_NORMALIZATION."""

from functools import partial

import numpy as np
import pytest

from circlet.ir import Value
from circlet.kernels import Kernel, Node
from circlet.kernels.builtin import REGISTRY
from circlet.kernels.nn.softmax import lower_softmax
from tests.kernels.checks import assert_quantized_close, check_on_references, run_operator
from tests.kernels.operands import dequantize, make_quantized_input
from tests.support import (
    Q,
    assert_arrays_match,
    check_operator,
    input_tensor,
    make_random_array,
    output_tensor,
)

SHAPES = [(1,), (300, 10), (2, 3, 37), (9, 500), (2, 3, 4, 2)]
SOFTMAX_QUANTIZATIONS = {"int8": Q(2**-8, -128), "uint8": Q(2**-8), "int16": Q(2**-15)}


@pytest.mark.parametrize("shape", SHAPES)
def test_float_normalizations_match_reference(shape):
    x = make_random_array(shape) * 9
    check_on_references("SOFTMAX", [x], "float32", beta=1.0)
    check_on_references("SOFTMAX", [x + 1000], "float32", beta=0.3)
    check_on_references("LOG_SOFTMAX", [x], "float32")
    check_on_references("L2_NORMALIZATION", [x], "float32")
    check_on_references("L2_NORMALIZATION", [x * 1e-9], "float32")


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("dtype", "output_dtype"),
    [("int8", "int8"), ("uint8", "uint8"), ("int16", "int16"), ("int8", "int16"), ("uint8", "int16")],
)
def test_quantized_softmax_is_bit_exact(shape, dtype, output_dtype):
    rng = np.random.default_rng(0)
    output_quantization = SOFTMAX_QUANTIZATIONS[output_dtype] if dtype == output_dtype else Q(2**-16, -32768)
    for scale, beta in (0.004, 1.0), (0.06, 0.7), (0.4, 1.0), (40, 2.0):
        x = make_quantized_input(rng, shape, dtype, scale / (256 if dtype == "int16" else 1))
        check_on_references(
            "SOFTMAX", [x], output_tensor(output_dtype, output_quantization), tflm=dtype != "uint8", beta=beta
        )


def test_softmax_of_long_peaked_rows_is_bit_exact():
    values = make_random_array((4, 6000), "int8", high=0)
    values[:, :40] = make_random_array((4, 40), "int8", low=100)
    check_on_references(
        "SOFTMAX",
        [input_tensor(values, Q(0.1))],
        output_tensor("int8", SOFTMAX_QUANTIZATIONS["int8"]),
        beta=1.0,
    )
    check_on_references("LOG_SOFTMAX", [input_tensor(values, Q(0.1))], output_tensor("int8", Q(1 / 16, 127)))


@pytest.mark.parametrize("row_length", [511, 512, 1001, 4096, 5000])
@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_softmax_of_long_uniform_rows_matches_formula(row_length, dtype):
    """The reference aborts on these rows."""
    values = np.zeros((3, row_length), dtype)
    values[1, 5], values[2, 7] = 50, 120
    exponentials = np.exp(values * np.float64(np.float32(0.1)))
    if dtype == "int16":  # its table clamps at exp(-10), and that error accumulates over long peaked rows
        values, exponentials = values[:1], exponentials[:1]
    y = run_operator(
        "SOFTMAX",
        [input_tensor(values, Q(0.1))],
        output_tensor(dtype, SOFTMAX_QUANTIZATIONS[dtype]),
        beta=1.0,
    )
    assert_quantized_close(y, exponentials / exponentials.sum(1, keepdims=True), SOFTMAX_QUANTIZATIONS[dtype])


@pytest.mark.parametrize("dtype", ["float32", "int8", "int16"])
@pytest.mark.parametrize("axis", [0, 1, -2])
def test_lower_softmax_supports_any_axis(monkeypatch, tmp_path, dtype, axis):
    def softmax_along_axis(op: Node, x: Value) -> Value:
        return lower_softmax(op, x, axis)

    values = make_random_array((5, 7, 3, 18), dtype)
    quantization = {"int8": Q(0.03), "int16": Q(1e-4)}.get(dtype)
    output = output_tensor(dtype, SOFTMAX_QUANTIZATIONS.get(dtype))
    (expected,) = check_operator(
        "SOFTMAX", [input_tensor(np.moveaxis(values, axis, -1), quantization)], output, beta=1.0
    )
    monkeypatch.setenv("CIRCLET_CACHE_DIR", str(tmp_path))  # no cache key covers the replaced kernel
    monkeypatch.setitem(REGISTRY["SOFTMAX"].kernels, dtype, Kernel(softmax_along_axis, frozenset([dtype])))
    y = run_operator("SOFTMAX", [input_tensor(values, quantization)], output, beta=1.0)
    assert_arrays_match(np.moveaxis(y, axis, -1), expected)


@pytest.mark.parametrize("dtype", ["uint8", "int16"])
def test_circle_softmax_supports_any_output_quantization(dtype):
    x = make_quantized_input(np.random.default_rng(0), (20, 6), dtype)
    output = output_tensor(dtype, Q(1 / 301, 4))
    exponentials = np.exp(dequantize(x.values, x.tensor.quantization))
    y = run_operator("SOFTMAX", [x], output, beta=1.0, format="circle")
    assert_quantized_close(y, exponentials / exponentials.sum(1, keepdims=True), output.quantization, 0.51)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_quantized_log_softmax_and_l2_normalization_are_bit_exact(shape, dtype):
    rng = np.random.default_rng(0)
    limits = np.iinfo(dtype)
    check = partial(check_on_references, tflm=dtype == "int8")
    for scale, radius in (0.004, 1), (0.06, None), (0.13, 9), (0.4, None):
        x = make_quantized_input(rng, shape, dtype, scale, radius)
        check("LOG_SOFTMAX", [x], output_tensor(dtype, Q(1 / 16, limits.max)))
        check("L2_NORMALIZATION", [x], output_tensor(dtype, Q(1 / 128, limits.min + 128)))
