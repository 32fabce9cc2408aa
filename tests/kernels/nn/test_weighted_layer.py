"""The handling of weights and biases that convolutions and FULLY_CONNECTED share."""

import numpy as np
import pytest

from circlet.errors import ModelError
from tests.kernels.checks import assert_quantized_close, run_operator
from tests.kernels.nn.layers import (
    DYNAMIC_RANGE,
    FLOAT,
    INT8,
    INT16,
    UINT8,
    UNIT_STRIDE_OPTIONS,
    make_layer_tensors,
    parametrize_types,
)
from tests.kernels.operands import dequantize, make_quantized_input, make_quantized_output
from tests.support import Q, check_operator, constant_tensor, input_tensor, make_random_array, output_tensor


@parametrize_types(FLOAT, INT8, UINT8, INT16, DYNAMIC_RANGE)
@pytest.mark.parametrize("name", ["CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"])
def test_weights_and_bias_may_be_model_inputs(types, name):
    weight_shape = {"CONV_2D": (4, 3, 3, 6), "DEPTHWISE_CONV_2D": (1, 3, 3, 6), "FULLY_CONNECTED": (7, 6)}[
        name
    ]
    channel_axis = 3 if name == "DEPTHWISE_CONV_2D" else 0
    x, *constants, output = make_layer_tensors(
        np.random.default_rng(0), types, (1, 4, 5, 6), weight_shape, channel_axis
    )
    operands = [x, *(input_tensor(tensor.data, tensor.quantization) for tensor in constants)]
    check_operator(name, operands, output, **({} if name == "FULLY_CONNECTED" else UNIT_STRIDE_OPTIONS))


@pytest.mark.parametrize(
    ("dtype", "weight_dtype"), [("uint8", "uint8"), ("int16", "int16"), ("int16", "uint4")]
)
@pytest.mark.parametrize("name", ["CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED"])
def test_circle_supports_per_channel_weight_zero_points(name, dtype, weight_dtype):
    rng = np.random.default_rng(0)
    weight_shape = {"DEPTHWISE_CONV_2D": (1, 3, 3, 4), "FULLY_CONNECTED": (4, 4)}.get(name, (4, 3, 3, 4))
    channel_axis = 3 if name == "DEPTHWISE_CONV_2D" else 0
    x = make_quantized_input(rng, (1, 5, 5, 4), dtype)
    weight_values = make_random_array(weight_shape, weight_dtype, rng)
    quantization = Q(
        rng.uniform(0.5, 1, 4) / weight_values.max(), make_random_array(4, weight_dtype, rng), channel_axis
    )
    options = {} if name == "FULLY_CONNECTED" else UNIT_STRIDE_OPTIONS | {"stride_h": 2}

    def make_operands(x, weights):
        if name == "TRANSPOSE_CONV":
            return [constant_tensor([1, 10, 5, 4]), weights, x]
        return [x, weights, constant_tensor(np.zeros(4, np.float32)) if weights.type == "float32" else None]

    float_operands = (
        np.float32(dequantize(x.values, x.tensor.quantization)),
        constant_tensor(np.float32(dequantize(weight_values, quantization))),
    )
    (expected,) = check_operator(name, make_operands(*float_operands), **options)
    output = make_quantized_output(rng, dtype, x.tensor.scale * 8)
    y = run_operator(
        name,
        make_operands(x, constant_tensor(weight_values, quantization, weight_dtype)),
        output,
        format="circle",
        **options,
    )
    max_steps = 1.5 if dtype == "int16" else 1  # int16 requantization uses 15-bit multipliers
    assert_quantized_close(y, expected, output.quantization, max_steps)


IMAGE, FILTERS = make_random_array((1, 4, 4, 3)), constant_tensor(make_random_array((2, 3, 3, 3)))
INT8_IMAGE = input_tensor(make_random_array((1, 4, 4, 3), "int8"), Q(0.1))
INT8_FILTER_VALUES = make_random_array((2, 3, 3, 3), "int8")


@pytest.mark.parametrize(
    ("name", "operands", "output", "message"),
    [
        ("CONV_2D", [IMAGE[0], FILTERS], "float32", "rank 4"),
        ("CONV_2D", [IMAGE[..., :2], FILTERS], "float32", "2 input channels"),
        ("CONV_2D", [IMAGE, FILTERS, constant_tensor([1.0])], "float32", "bias.size=1"),
        ("CONV_2D", [IMAGE, FILTERS, constant_tensor([1, 2])], "float32", "bias.dtype=int32"),
        ("CONV_2D", [IMAGE, FILTERS], "int8", "output type int8"),
        (
            "CONV_2D",
            [INT8_IMAGE, constant_tensor(INT8_FILTER_VALUES)],
            output_tensor("int8", Q(1)),
            "no quantization scale",
        ),
        ("CONV_2D", [INT8_IMAGE, FILTERS], output_tensor("int8", Q(1)), "integer type"),
        (
            "CONV_2D",
            [INT8_IMAGE, constant_tensor(INT8_FILTER_VALUES, Q([1, 2, 3], axis=1))],
            output_tensor("int8", Q(1)),
            "one per output",
        ),
        (
            "CONV_2D",
            [INT8_IMAGE, constant_tensor(INT8_FILTER_VALUES, Q([1, np.nan]))],
            output_tensor("int8", Q(1)),
            "not finite",
        ),
        (
            "CONV_2D",
            [INT8_IMAGE, constant_tensor(INT8_FILTER_VALUES, Q(1))],
            output_tensor("int8", Q(1, 200)),
            "zero point",
        ),
        ("DEPTHWISE_CONV_2D", [IMAGE, FILTERS], "float32", "weights.shape"),
        ("TRANSPOSE_CONV", [constant_tensor([1, 9, 4, 2]), FILTERS, IMAGE], "float32", "output_shape"),
        ("FULLY_CONNECTED", [IMAGE, constant_tensor(make_random_array((2, 5)))], "float32", "rows of size 5"),
        ("BATCH_MATMUL", [IMAGE, IMAGE], "float32", "cannot multiply"),
    ],
)
def test_invalid_layer_is_rejected(name, operands, output, message):
    with pytest.raises(ModelError, match=message):
        run_operator(name, operands, output, **(UNIT_STRIDE_OPTIONS if "CONV" in name else {}))
