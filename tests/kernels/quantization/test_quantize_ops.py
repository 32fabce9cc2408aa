"""QUANTIZE, DEQUANTIZE and FAKE_QUANT."""

import numpy as np
import pytest

from tests.kernels.checks import check_on_references, run_operator
from tests.kernels.operands import (
    QUANTIZED_TYPES,
    TIE_MULTIPLIERS,
    make_exhaustive_input,
    make_quantized_input,
    make_quantized_output,
    make_random_scale,
    make_random_zero_point,
)
from tests.support import (
    GraphBuilder,
    Q,
    assert_arrays_match,
    assert_matches_reference,
    check_operator,
    constant_tensor,
    input_tensor,
    make_random_array,
    output_tensor,
)


@pytest.mark.parametrize("dtype", QUANTIZED_TYPES)
def test_quantize_rounds_ties_away_from_zero(dtype):
    rng = np.random.default_rng(0)
    scale = np.float32(make_random_scale(rng, dtype))
    ties = np.arange(-700, 700, dtype=np.float32) / 2 * scale
    x = np.stack([ties, np.nextafter(ties, 0), ties * 300, make_random_array(1400)])
    check_on_references("QUANTIZE", [x], make_quantized_output(rng, dtype, scale), tflm=dtype != "uint8")


@pytest.mark.parametrize("dtype", QUANTIZED_TYPES)
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_per_axis_quantization_matches_reference(dtype, axis):
    rng, shape = np.random.default_rng(axis), (3, 4, 5)
    channel_count = shape[axis]
    quantization = Q(
        [make_random_scale(rng, dtype) for _ in range(channel_count)],
        [make_random_zero_point(rng, dtype) for _ in range(channel_count)],
        axis,
    )
    (y,) = check_operator("QUANTIZE", [make_random_array(shape)], output_tensor(dtype, quantization, shape))
    if dtype != "int16":
        check_on_references("DEQUANTIZE", [input_tensor(y, quantization)], "float32")


def test_quantize_saturates_out_of_range_values():
    x = np.array([np.inf, 1e20, -np.inf, -1e20], np.float32)
    assert run_operator("QUANTIZE", [x], output_tensor("int8", Q(0.1, 3))).tolist() == [127, 127, -128, -128]


@pytest.mark.parametrize(("dtype", "zero_point"), [("int4", 1), ("uint4", 7)])
def test_4_bit_round_trip_matches_reference(dtype, zero_point):
    graph = GraphBuilder()
    quantized = graph.op("QUANTIZE", [graph.input((3, 7))], output_tensor(dtype, Q(0.2, zero_point)))
    assert_matches_reference(graph.build(graph.op("DEQUANTIZE", [quantized])), [make_random_array((3, 7))])


@pytest.mark.parametrize(
    ("input_dtype", "output_dtype"),
    [
        *(
            (input_dtype, output_dtype)
            for input_dtype in ("int8", "uint8")
            for output_dtype in QUANTIZED_TYPES
        ),
        *(("int16", output_dtype) for output_dtype in ("int8", "int16", "int32")),
        *(("int32", output_dtype) for output_dtype in ("int8", "int16")),
    ],
)
def test_requantize_is_bit_exact(input_dtype, output_dtype):
    rng = np.random.default_rng(0)
    for multiplier in [1, *TIE_MULTIPLIERS]:
        x = make_quantized_input(rng, 2000, input_dtype, radius=200 if input_dtype == "int16" else None)
        output = make_quantized_output(rng, output_dtype, x.tensor.scale / multiplier)
        check_on_references("QUANTIZE", [x], output, tflm=input_dtype != "uint8" or output_dtype == "int8")


def test_requantize_between_int8_and_uint8_is_bit_exact():
    check_on_references(
        "QUANTIZE", [make_exhaustive_input("int8", 0.1, -5)], output_tensor("uint8", Q(0.1, 123))
    )
    check_on_references(
        "QUANTIZE", [make_exhaustive_input("uint8", 0.1, 0)], output_tensor("int8", Q(0.1, -128))
    )


@pytest.mark.parametrize(("dtype", "zero_point"), [("int8", -9), ("uint8", 100), ("int16", 0)])
def test_dequantize_is_bit_exact(dtype, zero_point):
    x = make_exhaustive_input(dtype, 0.0123, zero_point)
    expected = check_on_references("DEQUANTIZE", [x], "float32")
    assert np.array_equal(run_operator("DEQUANTIZE", [x], "float32"), expected)


@pytest.mark.parametrize("dtype", ["float16", "int4", "uint4", "int2"])
def test_dequantize_of_float16_and_packed_constants_matches_reference(dtype):
    quantization = None if dtype == "float16" else Q(0.3, 1)
    check_operator("DEQUANTIZE", [constant_tensor(make_random_array((3, 7), dtype), quantization, dtype)])


def test_dequantize_applies_one_scale_per_block():
    values, scales = make_random_array((3, 8), "int4"), make_random_array((3, 2), "float16", low=0.1)
    y = run_operator("DEQUANTIZE", [constant_tensor(values, Q(scales, block_size=4), "int4")], "float32")
    assert_arrays_match(y, values * scales.astype(np.float32).repeat(4, 1))


@pytest.mark.parametrize(("low", "high", "bit_width"), [(-1.0, 1.0, 8), (-0.13, 2.7, 4), (0.0, 6.0, 16)])
def test_fake_quant_matches_reference(low, high, bit_width):
    check_operator("FAKE_QUANT", [make_random_array(2000) * 2], min=low, max=high, num_bits=bit_width)
