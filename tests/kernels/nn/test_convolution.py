"""CONV_2D and DEPTHWISE_CONV_2D."""

from dataclasses import replace

import numpy as np
import pytest

from tests.kernels.checks import check_on_references, run_operator
from tests.kernels.nn.layers import (
    DYNAMIC_RANGE,
    DYNAMIC_RANGE_INT4,
    DYNAMIC_RANGE_LAYERS,
    FLOAT,
    INT8,
    INT8_PER_TENSOR,
    INT8_WITH_INT4_WEIGHTS,
    INT16,
    INT16_WITH_INT4_WEIGHTS,
    INT16_WITH_INT32_BIAS,
    INTEGER_LAYERS,
    UINT8,
    UNIT_STRIDE_OPTIONS,
    make_layer_tensors,
    make_random_window_options,
    parametrize_types,
)
from tests.support import Q, assert_arrays_match, check_operator, constant_tensor


@parametrize_types(
    FLOAT,
    *INTEGER_LAYERS,
    INT16_WITH_INT32_BIAS,
    INT8_WITH_INT4_WEIGHTS,
    INT16_WITH_INT4_WEIGHTS,
    *DYNAMIC_RANGE_LAYERS,
    DYNAMIC_RANGE_INT4,
)
@pytest.mark.parametrize("case_index", range(4))
def test_conv_2d_matches_reference(types, case_index):
    rng = np.random.default_rng(case_index)
    input_channels, kernel_size, output_channels = [
        (3, (3, 3), 17),
        (5, (1, 1), 8),
        (1, (2, 5), 3),
        (18, (3, 1), 70),
    ][case_index]
    *operands, output = make_layer_tensors(
        rng,
        types,
        (2, 9, 11, input_channels),
        (output_channels, *kernel_size, input_channels),
        with_ties=case_index != 2,
    )
    tflm = types.is_supported_by_tflm and types != INT16_WITH_INT4_WEIGHTS
    check_on_references(
        "CONV_2D",
        operands,
        output,
        tflm=tflm,
        **make_random_window_options(rng, case_index),
        **types.bias_options,
    )


@parametrize_types(FLOAT, INT8, UINT8, INT16, DYNAMIC_RANGE)
def test_grouped_conv_2d_matches_reference(types):
    *operands, output = make_layer_tensors(np.random.default_rng(0), types, (2, 5, 6, 12), (9, 3, 2, 4))
    check_on_references("CONV_2D", operands, output, tflm=types.is_supported_by_tflm, **UNIT_STRIDE_OPTIONS)


def test_conv_2d_bias_is_optional():
    x, weights, bias, output = make_layer_tensors(np.random.default_rng(0), INT8, (1, 5, 5, 3), (4, 3, 3, 3))
    (expected,) = check_operator(
        "CONV_2D",
        [x, weights, constant_tensor(bias.data * 0, bias.quantization)],
        output,
        **UNIT_STRIDE_OPTIONS,
    )
    assert_arrays_match(run_operator("CONV_2D", [x, weights], output, **UNIT_STRIDE_OPTIONS), expected)


def test_int8_filter_zero_point_is_applied_except_under_tflm_arithmetic():
    x, weights, bias, output = make_layer_tensors(
        np.random.default_rng(0), INT8_PER_TENSOR, (1, 5, 5, 3), (4, 3, 3, 3)
    )
    operands = [x, constant_tensor(weights.data, Q(weights.scale, 2)), bias]
    (expected,) = check_operator(
        "CONV_2D",
        [x, constant_tensor(weights.data - 2, Q(weights.scale)), bias],
        output,
        **UNIT_STRIDE_OPTIONS,
    )
    assert_arrays_match(run_operator("CONV_2D", operands, output, **UNIT_STRIDE_OPTIONS), expected)
    check_operator(
        "CONV_2D", operands, replace(output, shape=expected.shape), arithmetic="tflm", **UNIT_STRIDE_OPTIONS
    )


@parametrize_types(FLOAT, *INTEGER_LAYERS, INT8_WITH_INT4_WEIGHTS, DYNAMIC_RANGE)
@pytest.mark.parametrize("case_index", range(4))
def test_depthwise_conv_2d_matches_reference(types, case_index):
    rng = np.random.default_rng(case_index)
    input_channels, kernel_size, depth_multiplier = [
        (19, (3, 3), 1),
        (3, (2, 4), 3),
        (1, (5, 3), 8),
        (70, (3, 3), 1),
    ][case_index]
    *operands, output = make_layer_tensors(
        rng,
        types,
        (2, 9, 11, input_channels),
        (1, *kernel_size, input_channels * depth_multiplier),
        3,
        with_ties=case_index != 2,
    )
    options = make_random_window_options(rng, case_index) | {"depth_multiplier": depth_multiplier}
    check_on_references("DEPTHWISE_CONV_2D", operands, output, tflm=types.is_supported_by_tflm, **options)
