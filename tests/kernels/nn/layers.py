"""Random operands for convolutions and FULLY_CONNECTED, in each combination of types."""

from typing import NamedTuple

import numpy as np
import pytest

from tests.kernels.operands import ACTIVATIONS, make_quantized_input, make_quantized_output, make_random_scale
from tests.support import Q, constant_tensor, input_tensor, make_random_array, output_tensor


class LayerTypes(NamedTuple):
    input: str
    weights: str
    bias: str
    is_per_channel: bool

    @property
    def is_supported_by_tflm(self):
        is_dynamic_range = self.input == "float32" and self.weights != "float32"
        return self.input != "uint8" and self.weights != "int2" and not is_dynamic_range

    @property
    def bias_options(self):
        return {"quantized_bias_type": self.bias} if self.input == "int16" else {}


FLOAT = LayerTypes("float32", "float32", "float32", False)
INT8 = LayerTypes("int8", "int8", "int32", True)
INT8_PER_TENSOR = LayerTypes("int8", "int8", "int32", False)
UINT8 = LayerTypes("uint8", "uint8", "int32", False)
INT16 = LayerTypes("int16", "int8", "int64", True)
INT16_PER_TENSOR = LayerTypes("int16", "int8", "int64", False)
INT16_WITH_INT32_BIAS = LayerTypes("int16", "int8", "int32", True)
INT8_WITH_INT4_WEIGHTS = LayerTypes("int8", "int4", "int32", True)
INT16_WITH_INT4_WEIGHTS = LayerTypes("int16", "int4", "int64", True)
DYNAMIC_RANGE = LayerTypes("float32", "int8", "float32", True)
DYNAMIC_RANGE_PER_TENSOR = LayerTypes("float32", "int8", "float32", False)
DYNAMIC_RANGE_INT4 = LayerTypes("float32", "int4", "float32", True)
INTEGER_LAYERS = [INT8, INT8_PER_TENSOR, UINT8, INT16, INT16_PER_TENSOR]
DYNAMIC_RANGE_LAYERS = [DYNAMIC_RANGE, DYNAMIC_RANGE_PER_TENSOR]

UNIT_STRIDE_OPTIONS = {"padding": "SAME", "stride_h": 1, "stride_w": 1}


def parametrize_types(*combinations):
    return pytest.mark.parametrize("types", combinations, ids=lambda types: "-".join(map(str, types)))


def make_layer_tensors(rng, types, input_shape, weight_shape, channel_axis=0, with_ties=True):
    """Return the input, weights, bias and output of a layer.

    With `with_ties`, integer accumulators are small and often requantize to a rounding tie. Otherwise the
    operands span their whole range.
    """
    if types.input == "float32":
        return _make_float_input_layer(rng, types, input_shape, weight_shape, channel_axis)
    channel_count = weight_shape[channel_axis]
    scale_count = channel_count if types.is_per_channel else 1
    input_radius = 400 if types.input == "int16" else 4
    x = make_quantized_input(rng, input_shape, types.input, radius=input_radius if with_ties else None)
    output_scale = make_random_scale(rng, types.input)

    # These multipliers keep most outputs of full-range operands from saturating.
    reduction_length = np.prod(weight_shape) // channel_count
    ratio_to_int8_range = {"int4": 16, "int2": 64, "int16": 1 / 256}.get(types.weights, 1)
    multipliers = rng.uniform(0.002, 0.01, scale_count) / np.sqrt(reduction_length) * ratio_to_int8_range
    if with_ties:
        multipliers = rng.choice([0.75, 0.375, 0.5, 0.125, 1.5], scale_count)
    scales = np.float32(multipliers * output_scale / x.tensor.scale)

    zero_point = 121 if types.weights == "uint8" else 0
    weight_bounds = (zero_point - 2, zero_point + 1) if with_ties else ()
    weight_values = make_random_array(weight_shape, types.weights, rng, *weight_bounds)
    weights = constant_tensor(weight_values, Q(scales, zero_point, channel_axis), types.weights)
    bias_values = make_random_array(channel_count, types.bias, rng, -50, 50)
    bias = constant_tensor(bias_values, Q(scales * np.float32(x.tensor.scale)))
    return x, weights, bias, make_quantized_output(rng, types.input, output_scale)


def _make_float_input_layer(rng, types, input_shape, weight_shape, channel_axis):
    channel_count = weight_shape[channel_axis]
    scales = rng.uniform(0.002, 0.02, channel_count if types.is_per_channel else 1)
    quantization = None if types.weights == "float32" else Q(scales, axis=channel_axis)
    # Dynamic-range weights are symmetric and signed, even in a tensor whose type is uint8.
    low = -127 if types.weights in ("int8", "uint8") else None
    weight_values = make_random_array(weight_shape, types.weights.replace("uint", "int"), rng, low)
    weights = constant_tensor(weight_values, quantization, types.weights)
    bias = constant_tensor(make_random_array(channel_count, seed=rng))
    x = input_tensor(make_random_array(input_shape, seed=rng) + 0.5)
    return x, weights, bias, output_tensor("float32")


def make_random_window_options(rng, case_index, dilated=True):
    names = ["stride_h", "stride_w", *(["dilation_h_factor", "dilation_w_factor"] if dilated else [])]
    options = {name: int(rng.integers(1, 4 if "stride" in name else 3)) for name in names}
    return options | {
        "padding": ["SAME", "VALID"][case_index % 2],
        "fused_activation_function": ACTIVATIONS[case_index % 4],
    }
