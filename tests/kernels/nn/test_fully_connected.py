"""FULLY_CONNECTED, in each type and weight format."""

from dataclasses import replace

import numpy as np
import pytest

from circlet.schema.sparsity import CompressedLevel, Sparsity
from tests.kernels.checks import check_on_references, run_operator
from tests.kernels.nn.layers import (
    DYNAMIC_RANGE,
    DYNAMIC_RANGE_INT4,
    DYNAMIC_RANGE_LAYERS,
    FLOAT,
    INT8,
    INT8_PER_TENSOR,
    INT8_WITH_INT4_WEIGHTS,
    INT16_WITH_INT4_WEIGHTS,
    INT16_WITH_INT32_BIAS,
    INTEGER_LAYERS,
    LayerTypes,
    make_layer_tensors,
    parametrize_types,
)
from tests.kernels.operands import ACTIVATIONS, dequantize
from tests.support import (
    Q,
    assert_arrays_match,
    check_operator,
    constant_tensor,
    input_tensor,
    make_random_array,
    output_tensor,
)


@parametrize_types(
    FLOAT,
    *INTEGER_LAYERS,
    INT16_WITH_INT32_BIAS,
    INT8_WITH_INT4_WEIGHTS,
    LayerTypes("int8", "int4", "int32", False),
    LayerTypes("int8", "int2", "int32", True),
    INT16_WITH_INT4_WEIGHTS,
    LayerTypes("int16", "int16", "int64", True),
    LayerTypes("int16", "int16", "int32", False),
    *DYNAMIC_RANGE_LAYERS,
    DYNAMIC_RANGE_INT4,
    LayerTypes("float32", "int2", "float32", True),
    LayerTypes("float32", "uint8", "float32", False),
)
@pytest.mark.parametrize("case_index", range(4))
def test_fully_connected_matches_reference(types, case_index):
    rng = np.random.default_rng(case_index)
    input_shape = [(40, 33), (2, 3, 8), (1, 300), (6, 2, 2, 4)][case_index]
    weight_shape = [(67, 33), (5, 8), (130, 300), (20, 16)][case_index]
    x, weights, bias, output = make_layer_tensors(
        rng, types, input_shape, weight_shape, with_ties=case_index != 2
    )
    is_per_tensor_int8 = types.input == "int8" and not types.is_per_channel
    check_on_references(
        "FULLY_CONNECTED",
        [x, weights, bias if case_index != 1 else None],
        output,
        tflm=types.is_supported_by_tflm and (types.weights in ("int8", "float32") or is_per_tensor_int8),
        keep_num_dims=case_index == 1,
        asymmetric_quantize_inputs=case_index % 2 == 0,
        fused_activation_function=ACTIVATIONS[case_index],
        **types.bias_options,
    )


def test_int16_accumulator_may_exceed_32_bits():
    x = input_tensor(np.full((2, 700), -32768, np.int16), Q(1e-3))
    weights = constant_tensor(np.full((3, 700), 127, np.int8), Q(1e-2))
    (y,) = check_operator("FULLY_CONNECTED", [x, weights, None], output_tensor("int16", Q(1.0)))
    assert (y == -29131).all()


@pytest.mark.parametrize("asymmetric", [False, True])
def test_dynamic_range_layer_returns_bias_for_zero_row(asymmetric):
    x, weights, bias, output = make_layer_tensors(np.random.default_rng(0), DYNAMIC_RANGE, (3, 20), (4, 20))
    x.values[1] = 0
    (y,) = check_operator(
        "FULLY_CONNECTED", [x, weights, bias], output, asymmetric_quantize_inputs=asymmetric
    )
    assert_arrays_match(y[1], bias.data)


def test_weight_zero_point_is_applied():
    x, weights, bias, output = make_layer_tensors(
        np.random.default_rng(0), INT8_PER_TENSOR, (9, 20), (14, 20)
    )
    check_on_references(
        "FULLY_CONNECTED", [x, constant_tensor(weights.data, Q(weights.scale, -1)), bias], output
    )


@parametrize_types(FLOAT, INT8, INT8_PER_TENSOR, *DYNAMIC_RANGE_LAYERS)
def test_block_sparse_weights_match_reference(types):
    rng = np.random.default_rng(0)
    x, weights, bias, output = make_layer_tensors(rng, types, (30, 64), (12, 64))
    is_stored_block = rng.random((12, 4)) < 0.6
    block_level = CompressedLevel(np.append(0, is_stored_block.sum(1).cumsum()), is_stored_block.nonzero()[1])
    stored_blocks = constant_tensor(weights.data.reshape(12, 4, 16)[is_stored_block], weights.quantization)
    sparse_weights = replace(
        stored_blocks, shape=(12, 64), sparsity=Sparsity((0, 1, 2), (1,), (12, block_level, 16))
    )
    check_operator("FULLY_CONNECTED", [x, sparse_weights, bias], output)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_shuffled_uint8_weights_match_reference(batch_size):
    x = input_tensor(make_random_array((batch_size, 32), "uint8"), Q(0.5, 128))
    operands = [
        x,
        constant_tensor(make_random_array((8, 32), "uint8"), Q(0.25, 128)),
        constant_tensor(np.arange(8, dtype=np.int32), Q(0.125)),
    ]
    outputs = [output_tensor("int16", Q(1.0)), output_tensor("uint8", shape=(batch_size, 32))]
    check_operator("FULLY_CONNECTED", operands, outputs, weights_format="SHUFFLED4x16INT8")


def test_shuffled_float_weights_are_unshuffled():
    x, weights = make_random_array((3, 5)), make_random_array((32, 5))
    shuffled = constant_tensor(weights.reshape(2, 16, 5).transpose(0, 2, 1).reshape(32, 5))
    options = {"weights_format": "SHUFFLED16x1FLOAT32", "format": "circle"}
    assert_arrays_match(run_operator("FULLY_CONNECTED", [x, shuffled], "float32", **options), x @ weights.T)


@pytest.mark.parametrize(("row_count", "unit_count", "depth"), [(5, 8, 96), (40, 8, 96), (1, 150, 512)])
def test_blockwise_weights_match_xnnpack(row_count, unit_count, depth):
    scales = make_random_array((unit_count, depth // 32), "float16", low=0.01, high=0.1)
    weights = constant_tensor(
        make_random_array((unit_count, depth), "int4"), Q(scales, block_size=32), "int4"
    )
    operands = [
        make_random_array((row_count, depth)),
        weights,
        constant_tensor(make_random_array(unit_count)),
    ]
    check_operator("FULLY_CONNECTED", operands, runtime="default")


@pytest.mark.parametrize(("dtype", "storage_dtype"), [("ggml_q4_0", "int4"), ("ggml_q8_0", "int8")])
def test_ggml_weights_multiply_blockwise_quantized_input(dtype, storage_dtype):
    values = make_random_array((5, 64), storage_dtype)
    scales = make_random_array((5, 2), "float16", low=0.01, high=0.1)
    quantized_input = make_random_array((3, 64), "int8", low=-126).astype(np.float32)
    quantized_input[:, ::32] = 127
    x = (quantized_input + np.where(quantized_input == 127, 0, np.float32(0.3))) / 64
    y = run_operator(
        "FULLY_CONNECTED",
        [x, constant_tensor(values, Q(scales, block_size=32), dtype)],
        "float32",
        format="circle",
    )
    assert_arrays_match(y, quantized_input / 64 @ (values * scales.astype(np.float32).repeat(32, 1)).T)


@pytest.mark.parametrize(
    ("dtype", "zero_point"), [("float16", None), ("uint4", 7), ("int4", 0), ("uint8", 130), ("int16", 0)]
)
def test_circle_dequantizes_weights_for_float_input(dtype, zero_point):
    x, values = make_random_array((3, 10)), make_random_array((4, 10), dtype)
    quantization = None if zero_point is None else Q([0.1, 0.2, 0.3, 0.4], zero_point)
    y = run_operator(
        "FULLY_CONNECTED", [x, constant_tensor(values, quantization, dtype)], "float32", format="circle"
    )
    assert_arrays_match(y, np.float32(x @ (dequantize(values, quantization) if quantization else values).T))
