"""The verdict identifies the differences that docs/operators.md lists, and only those."""

import numpy as np
import pytest

import circlet
from circlet.analysis.diff.runtime_backend import RuntimeBackend
from tests.support import (
    Q,
    build_operator_model,
    constant_tensor,
    input_tensor,
    make_random_array,
    output_tensor,
)

NAN_ROWS = np.float32([[np.nan, 1, 3, 2], [2, 1, 3, 0]])
INDEX_OUTPUT = output_tensor("int32", shape=(2,))
IMAGE, ZERO_BIAS = make_random_array((1, 2, 2, 2)), constant_tensor(np.zeros(2, np.float32))
WINDOW_OPTIONS = {"padding": "VALID", "stride_h": 1, "stride_w": 1}
# operator -> (operands, output, options, substring of the expected description)
CASES = {
    "ARG_MAX": ([NAN_ROWS, constant_tensor(1)], INDEX_OUTPUT, {"output_type": "int32"}, "skips every NaN"),
    "ARG_MIN": ([NAN_ROWS, constant_tensor(1)], INDEX_OUTPUT, {"output_type": "int32"}, "skips every NaN"),
    "BATCH_MATMUL": (
        [
            input_tensor(np.int16([[900, 700]]), Q(0.01)),
            constant_tensor(np.int8([[5, 6], [7, 8]]), Q([0.1, 0.2], axis=1)),
        ],
        output_tensor("int16", Q(0.01), (1, 2)),
        {},
        "returns zeros",
    ),
    "CONV_2D": (
        [IMAGE, constant_tensor(make_random_array((2, 1, 1, 2))), ZERO_BIAS],
        output_tensor("float32", shape=IMAGE.shape),
        {"fused_activation_function": "TANH", **WINDOW_OPTIONS},
        "fused TANH",
    ),
    "LESS": (
        [input_tensor(np.int8([1, 5, 9]), Q(1)), input_tensor(np.int8([2, 5, 3]), Q(1))],
        output_tensor("bool", shape=(3,)),
        {},
        "scale of 1",
    ),
    "MATRIX_DIAG": ([np.float64([1.1, 2.2])], output_tensor("float64", shape=(2, 2)), {}, "as float32"),
    "MUL": ([np.int8([2, 3]), np.int8([4, 5])], output_tensor("int8", shape=(2,)), {}, "no scale"),
    "QUANTIZE": ([np.float32([np.inf, 1])], output_tensor("int8", Q(1), (2,)), {}, "saturates"),
    "RESIZE_BILINEAR": (
        [input_tensor(make_random_array((2, 33, 33, 1), "int8"), Q(1)), constant_tensor([513, 513])],
        output_tensor("int8", Q(1), (2, 513, 513, 1)),
        {},
        "last row",
    ),
    "SOFTMAX": (
        [input_tensor(np.zeros((1, 1001), np.int8), Q(0.001))],
        output_tensor("int8", Q(1 / 256, -128), (1, 1001)),
        {"beta": 1.0},
        "sum to 512",
    ),
    "SQRT": ([input_tensor(np.int8([0, 9]), Q(1))], output_tensor("int8", Q(1e-12), (2,)), {}, "2^31 steps"),
}


def get_case_verdict(name):
    operands, result, options, _ = CASES[name]
    model, inputs = build_operator_model(name, operands, result, **options)
    return circlet.diff(model, *inputs).verdict


@pytest.mark.parametrize("name", CASES)
def test_documented_difference_is_identified(name):
    verdict = get_case_verdict(name)
    assert verdict.operator == 0
    assert any("docs/operators.md" in line and CASES[name][3] in line for line in verdict.details), verdict


@pytest.mark.parametrize("name", ["ARG_MAX", "BATCH_MATMUL", "MUL", "QUANTIZE", "RESIZE_BILINEAR", "SQRT"])
def test_other_fault_in_same_operator_is_not_reported_as_known(name, monkeypatch):
    original_trace_sample = RuntimeBackend.trace_sample

    def trace_with_fault(backend, sample, our_trace):
        trace = original_trace_sample(backend, sample, our_trace)
        output = trace.tensors[backend._graph.outputs[0]].array
        output.flat[0 if name in ("RESIZE_BILINEAR", "SQRT") else 1] ^= 1  # outside the known difference
        return trace

    monkeypatch.setattr(RuntimeBackend, "trace_sample", trace_with_fault)
    verdict = get_case_verdict(name)
    assert verdict.kind == "operator" and "docs/operators.md" not in " ".join(verdict.details)


def test_documented_rejection_is_identified_in_error():
    operands = [IMAGE, constant_tensor(make_random_array((2, 1, 1, 2))), None]
    model, inputs = build_operator_model(
        "CONV_2D", operands, output_tensor("float32", shape=IMAGE.shape), **WINDOW_OPTIONS
    )
    with pytest.raises(circlet.CircletError, match=r"docs/operators\.md .* CONV_2D rejects a missing bias"):
        circlet.diff(model, *inputs)


@pytest.mark.parametrize(
    "name", ["ops/litert_static_w8_a16_quantized_k_einsum", "real/keyword_svdf_8bit_state_i8"]
)
def test_documented_difference_in_zoo_model_is_identified(zoo, name):
    assert "docs/operators.md" in " ".join(circlet.diff(zoo / f"{name}.tflite").verdict.details)
