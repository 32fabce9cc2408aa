"""Windows, output shapes and quantization axes that are inconsistent with the operands."""

import numpy as np
import pytest

import circlet
from tests.support import (
    OracleError,
    Q,
    assert_matches_reference,
    build_operator_model,
    check_operator,
    constant_tensor,
    input_tensor,
    make_random_array,
    output_tensor,
    run_reference,
)


def build_windowed_model(name, input_height, kernel_height, stride, dilation):
    x, weights = np.ones((1, input_height, 2, 1), np.float32), np.ones((1, kernel_height, 1, 1), np.float32)
    options = {"padding": "VALID", "stride_w": 1, "stride_h": stride}
    if "POOL" in name:
        return build_operator_model(name, [x], filter_height=kernel_height, filter_width=1, **options)
    if name == "TRANSPOSE_CONV":
        return build_operator_model(
            name, [constant_tensor(x.shape), constant_tensor(weights), x[:, :0]], **options
        )
    options["dilation_h_factor"] = dilation
    if name == "CONV_3D":
        return build_operator_model(
            name, [x[None], constant_tensor(weights[None].swapaxes(1, 2))], stride_d=1, **options
        )
    if name == "CONV_3D_TRANSPOSE":
        operands = [constant_tensor((1, *x.shape)), constant_tensor(weights[..., None]), x[None, :, :0]]
        return build_operator_model(name, operands, stride_d=1, **options)
    if name == "DEPTHWISE_CONV_2D":
        options["depth_multiplier"] = 1
    return build_operator_model(name, [x, constant_tensor(weights), constant_tensor([0.0])], **options)


@pytest.mark.parametrize(
    "name",
    [
        *("CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D", "TRANSPOSE_CONV", "CONV_3D_TRANSPOSE"),
        *("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"),
    ],
)
@pytest.mark.parametrize(
    "geometry", [(2, 3, 1, 1), (2, 4, 1, 1), (2, 5, 2, 1), (2, 6, 2, 1), (2, 3, 1, 3), (0, 1, 1, 1)]
)
def test_valid_window_larger_than_input_raises_where_reference_does(name, geometry):
    model, inputs = build_windowed_model(name, *geometry)
    try:
        run_reference(model, inputs)
    except OracleError:
        with pytest.raises(circlet.ModelError):
            circlet.load(model).run(*inputs)
    else:
        assert_matches_reference(model, inputs)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("padding", ["VALID", "SAME"])
@pytest.mark.parametrize("output_size", [(8, 7), (5, 14), (1, 2), (3, 2)])
@pytest.mark.parametrize("is_constant", [False, True])
def test_cropped_transpose_conv_matches_tflite_micro(dtype, padding, output_size, is_constant):
    shape, quantization = np.int32([1, *output_size, 2]), Q(0.05) if dtype == "int8" else None
    weights = constant_tensor(make_random_array((2, 5, 7, 3), dtype), quantization and Q([0.001, 0.002]))
    operands = [
        constant_tensor(shape) if is_constant else shape,
        weights,
        input_tensor(make_random_array((1, 4, 4, 3), dtype), quantization),
    ]
    output = output_tensor(dtype, quantization, shape)
    check_operator(
        "TRANSPOSE_CONV", operands, output, arithmetic="tflm", padding=padding, stride_h=2, stride_w=3
    )


@pytest.mark.parametrize(
    ("name", "dtype", "arithmetic"),
    [
        *((name, "int8", "litert") for name in ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV")),
        *((name, "float32", "litert") for name in ("DEPTHWISE_CONV_2D", "TRANSPOSE_CONV")),
        *(
            (name, "int8", "tflm")
            for name in ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED")
        ),
    ],
)
def test_mislabelled_quantization_axis_matches_reference(name, dtype, arithmetic):
    is_fully_connected, scales = name == "FULLY_CONNECTED", np.float32([0.001, 0.002, 0.003])
    shape = (3, 3) if is_fully_connected else (1, 3, 3, 3) if name == "DEPTHWISE_CONV_2D" else (3, 3, 3, 3)
    quantization = Q(0.1) if dtype == "int8" else None
    x = input_tensor(make_random_array((1, 3) if is_fully_connected else (1, 4, 4, 3), dtype), quantization)
    weights = constant_tensor(make_random_array(shape, "int8"), Q(scales, axis=1))
    bias = constant_tensor(np.zeros(3, "int32" if quantization else dtype), quantization and Q(scales * 0.1))
    operands = (
        [constant_tensor(x.values.shape), weights, x, bias]
        if name == "TRANSPOSE_CONV"
        else [x, weights, bias]
    )
    options = {} if is_fully_connected else {"stride_h": 1, "stride_w": 1}
    if name == "DEPTHWISE_CONV_2D":
        options["depth_multiplier"] = 1
    check_operator(
        name, operands, output_tensor(dtype, quantization, x.values.shape), arithmetic=arithmetic, **options
    )
