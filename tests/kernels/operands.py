"""Operands for kernel tests, with quantizations that put results on rounding ties."""

import numpy as np

from tests.support import Q, constant_tensor, input_tensor, make_random_array, output_tensor

QUANTIZED_TYPES = ["int8", "uint8", "int16"]
ACTIVATIONS = ["NONE", "RELU", "RELU6", "RELU_N1_TO_1"]
# Short binary fractions make many products exact ties. As a ratio of float32 scales each is slightly inexact,
# which also exposes a multiplier that is derived in the wrong precision.
TIE_MULTIPLIERS = [0.75, 1.5, 0.625, 0.375, 3 / 64, 0.5]
SPECIAL_FLOATS = np.float32(
    [np.nan, -np.inf, np.inf, 0, -0.0, 0.5, -0.5, 1.5, -2.5, 0.49999997, 1, -1, 3, -7.25]
)

SCALAR = np.float32(1.5)
EMPTY = np.zeros((2, 0, 3), np.float32)
ARRAY_3D = make_random_array((4, 5, 6))
ARRAY_4D = make_random_array((3, 4, 5, 6))


def int32_constant(*values):
    return constant_tensor(np.int32(values))


def variable_tensor(shape, dtype="float32", quantization=None):
    return output_tensor(dtype, quantization, shape, is_variable=True)


def make_indices(*shape, dtype="int32", low=0, high=2):
    return make_random_array(shape, dtype, low=low, high=high)


def make_random_scale(rng, dtype):
    return float(np.float32(rng.uniform(0.01, 0.1) / (256 if dtype == "int16" else 1)))


def make_random_zero_point(rng, dtype):
    return 0 if dtype == "int16" else int(rng.integers(-40, 40)) + (128 if dtype == "uint8" else 0)


def make_quantized_input(rng, shape, dtype, scale=None, radius=None):
    """Return an input with values over the whole range of `dtype`, or within `radius` of the zero point."""
    zero_point = make_random_zero_point(rng, dtype)
    bounds = (zero_point - radius, zero_point + radius) if radius else ()
    values = make_random_array(shape, dtype, rng, *bounds)
    return input_tensor(values, Q(scale or make_random_scale(rng, dtype), zero_point))


def make_quantized_output(rng, dtype, scale):
    return output_tensor(dtype, Q(scale, make_random_zero_point(rng, dtype)))


def list_all_values(dtype):
    return np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).astype(dtype)


def make_exhaustive_input(dtype, scale, zero_point=0):
    """Return an input that holds every value of `dtype`, in rows of 16."""
    return input_tensor(list_all_values(dtype).reshape(-1, 16), Q(scale, zero_point))


def dequantize(values, quantization):
    """Return the real values in float64. The quantization is per tensor or per axis."""
    shape = [-1 if axis == quantization.axis else 1 for axis in range(np.ndim(values))]
    scales, zero_points = quantization.scales.reshape(shape), quantization.zero_points.reshape(shape)
    return (values - zero_points) * scales.astype(np.float64)


def add_reducer_subgraph(graph, operator_name, dtype="float32"):
    """Add a subgraph that combines two scalars, and return its index. None selects the second scalar."""
    body = graph.subgraph()
    operands = [body.input((), dtype), body.input((), dtype)]
    return body.returns(body.op(operator_name, operands, dtype) if operator_name else operands[1])
