"""Weights that are quantized with a `block_shape`."""

from dataclasses import replace

import numpy as np
import pytest

import circlet
from circlet.analysis.extract import extract_operators
from circlet.schema import Quantization, read_model, write_model
from tests.support import (
    Q,
    assert_arrays_match,
    build_operator_model,
    check_operator,
    constant_tensor,
    input_tensor,
    make_random_array,
    output_tensor,
    run_reference,
)

# (dtype, block shape, shape of the scales, zero points) for weights of shape [6, 64].
LAYOUTS = [
    ("int2", (1, 32), (6, 2), -0.5),
    ("int2", (1, 32), (6, 1), 0),
    ("int4", (4, 16), (2, 4), [[1, -2, 0, 3]]),
    ("uint4", (1, 24), (6, 3), 8),
    ("int8", (6, 1), (1, 64), [[300.25]]),
    ("uint8", (2, 100), (3, 1), 0),
    ("uint8", (1, 8), (1, 1), 127.5),
    ("int16", (5, 32), (2, 2), -7),
]
parametrize_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: f"{layout[0]}-{layout[1]}")


def make_blockwise_weights(
    dtype, block_shape, scale_shape, zero_points, shape=(6, 64), scale_dtype="float32"
):
    max_magnitude = {"int2": 2, "int4": 8, "uint4": 16, "int16": 32768}.get(dtype, 256)
    scales = make_random_array(scale_shape, "float32", 3, 0.5, 1.5) / max_magnitude
    quantization = Quantization.from_block_shape(block_shape, scales.astype(scale_dtype), zero_points)
    return constant_tensor(
        make_random_array(shape, dtype, 1), replace(quantization, scale_type=scale_dtype), dtype
    )


@parametrize_layout
@pytest.mark.parametrize(("row_count", "asymmetric"), [(1, False), (3, True), (20, False)])
def test_dynamic_range_fully_connected_matches_reference(layout, row_count, asymmetric):
    operands = [
        make_random_array((row_count, 64)),
        make_blockwise_weights(*layout),
        constant_tensor(make_random_array((6,))),
    ]
    check_operator("FULLY_CONNECTED", operands, asymmetric_quantize_inputs=asymmetric)


@parametrize_layout
def test_int8_fully_connected_is_bit_exact(layout):
    x = input_tensor(make_random_array((2, 9, 64), "int8"), Q(0.02, -3))
    bias = constant_tensor(make_random_array((6,), "int32", 2, -99, 99), Q(np.linspace(0.01, 0.02, 6)))
    [y] = check_operator(
        "FULLY_CONNECTED",
        [x, make_blockwise_weights(*layout), bias],
        output_tensor("int8", Q(0.05, -90)),
        keep_num_dims=True,
        fused_activation_function="RELU6",
    )
    assert len(np.unique(y)) > 9


@pytest.mark.parametrize(
    ("input_dtype", "output_dtype"), [("int8", "float32"), ("int8", "float16"), ("float16", "float16")]
)
def test_fully_connected_with_float_output_matches_reference(input_dtype, output_dtype):
    x = input_tensor(make_random_array((2, 64), input_dtype), Q(0.02, -3) if input_dtype == "int8" else None)
    weights = make_blockwise_weights(*LAYOUTS[0], scale_dtype="float16")
    operands = [x, weights, constant_tensor(make_random_array((6,), output_dtype))]
    check_operator("FULLY_CONNECTED", operands, output_dtype, fused_activation_function="RELU")


@parametrize_layout
def test_dequantize_and_embedding_lookup_match_reference(layout):
    check_operator("DEQUANTIZE", [make_blockwise_weights(*layout)])
    check_operator("EMBEDDING_LOOKUP", [np.int32([5, 0, 3, 3]), make_blockwise_weights(*layout)])


def test_embedding_lookup_of_rank_3_matches_reference():
    table = make_blockwise_weights("int4", (2, 2, 3), (3, 2, 3), 0.5, (5, 4, 7))
    check_operator("EMBEDDING_LOOKUP", [np.int32([4, 1]), table], "float16")


@pytest.mark.parametrize(
    "output", [output_tensor("int8", Q(0.1, 5)), output_tensor("float32"), output_tensor("float16")]
)
@pytest.mark.parametrize(("adj_x", "adj_y"), [(False, False), (True, True)])
@pytest.mark.parametrize("is_constant", [False, True])
def test_batch_matmul_matches_reference(output, adj_x, adj_y, is_constant):
    x = input_tensor(make_random_array((2, 1, 20, 20), "int8"), Q(0.02, 7))
    weights = make_blockwise_weights("int8", (2, 8, 6), (2, 3, 4), [[[1.5]], [[-2]]], (3, 20, 20))
    right = weights if is_constant else input_tensor(weights.data, weights.quantization)
    check_operator("BATCH_MATMUL", [x, right], output, adj_x=adj_x, adj_y=adj_y)


def test_operator_without_blockwise_kernel_rejects_block_shape():
    weights = make_blockwise_weights("int8", (1, 1, 1, 4), (1, 1, 1, 1), 0, (2, 1, 1, 4))
    model, _ = build_operator_model(
        "CONV_2D", [make_random_array((1, 2, 2, 4)), weights], stride_w=1, stride_h=1
    )
    with pytest.raises(circlet.UnsupportedError, match="blocks"):
        circlet.load(model)


@parametrize_layout
def test_block_shape_survives_rewriting_and_extraction(layout):
    model, inputs = build_operator_model(
        "FULLY_CONNECTED", [make_random_array((1, 64)), make_blockwise_weights(*layout), None]
    )
    for copy in (read_model(model), extract_operators(read_model(model), [0]).model):
        assert_arrays_match(
            run_reference(write_model(copy), inputs), run_reference(model, inputs), tolerance=0
        )
    with pytest.raises(circlet.UnsupportedError, match=r"\.circle"):
        write_model(read_model(model), "circle")
