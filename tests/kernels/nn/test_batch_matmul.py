"""BATCH_MATMUL and its custom-operator form."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

from tests.kernels.checks import assert_quantized_close, check_on_references, run_operator
from tests.kernels.operands import dequantize, make_quantized_input, make_quantized_output
from tests.support import (
    Q,
    assert_arrays_match,
    check_operator,
    constant_tensor,
    input_tensor,
    make_random_array,
    output_tensor,
)


@pytest.mark.parametrize(
    "dtypes", [("float32",) * 2, ("int8",) * 2, ("int16",) * 2, ("int16", "int8")], ids="-".join
)
@pytest.mark.parametrize("case_index", range(4))
def test_batch_matmul_matches_reference(dtypes, case_index):
    rng = np.random.default_rng(case_index)
    left_batch_shape, right_batch_shape = [((), ()), ((2, 1), (3,)), ((3,), ()), ((2, 1, 2), (1, 3, 2))][
        case_index
    ]
    adj_x, adj_y = case_index % 2 == 1, case_index >= 2
    shapes = (
        (*left_batch_shape, *((9, 13) if adj_x else (13, 9))),
        (*right_batch_shape, *((18, 9) if adj_y else (9, 18))),
    )
    if dtypes[0] == "float32":
        (a, b), output = (input_tensor(make_random_array(shape, seed=rng)) for shape in shapes), "float32"
    else:
        a, b = (
            make_quantized_input(rng, shape, dtype, radius=40 if dtype == "int16" else 4)
            for shape, dtype in zip(shapes, dtypes, strict=True)
        )
        if dtypes == ("int16", "int8"):
            b = input_tensor(b.values, Q(0.02))
        output = make_quantized_output(rng, dtypes[0], a.tensor.scale * b.tensor.scale / 0.75)
    b = constant_tensor(b.values, b.tensor.quantization) if case_index == 2 else b
    check_on_references("BATCH_MATMUL", [a, b], output, tflm=dtypes[0] == dtypes[1], adj_x=adj_x, adj_y=adj_y)


def test_per_column_scales_are_applied():
    """The reference treats such weights as having scale 0."""
    rng = np.random.default_rng(0)
    a, b = make_quantized_input(rng, (9, 20), "int16"), make_random_array((20, 6), "int8")
    quantization = Q(rng.uniform(0.001, 0.002, 6), axis=1)
    output = output_tensor("int16", Q(a.tensor.scale * 9))
    y = run_operator("BATCH_MATMUL", [a, constant_tensor(b, quantization)], output)
    expected = dequantize(a.values, a.tensor.quantization) @ dequantize(b, quantization)
    assert_quantized_close(y, expected, output.quantization)


def test_custom_batch_matmul_v2_matches_numpy():
    a, b = make_random_array((2, 3, 4)), make_random_array((5, 4))
    options = flexbuffers.Dumps({"adj_x": False, "adj_y": True})
    assert_arrays_match(
        run_operator("CUSTOM:BatchMatMulV2", [a, b], "float32", custom_options=options), a @ b.T
    )


def test_int32_output_matches_reference():
    rng = np.random.default_rng(0)
    check_operator(
        "BATCH_MATMUL", [make_random_array(shape, "int8", rng) for shape in [(2, 3, 4), (4, 5)]], "int32"
    )


@pytest.mark.parametrize("asymmetric", [False, True])
@pytest.mark.parametrize(("adj_y", "scale_count"), [(False, 1), (False, 7), (True, 7)])
def test_dynamic_range_batch_matmul_matches_reference(asymmetric, adj_y, scale_count):
    values = make_random_array((2, 7, 20) if adj_y else (2, 20, 7), "int8")
    b = constant_tensor(values, Q(make_random_array(scale_count, low=0.01, high=0.1), axis=1 if adj_y else 2))
    check_operator(
        "BATCH_MATMUL", [make_random_array((2, 5, 20)), b], adj_y=adj_y, asymmetric_quantize_inputs=asymmetric
    )
