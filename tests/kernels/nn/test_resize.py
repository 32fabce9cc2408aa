"""RESIZE_BILINEAR and RESIZE_NEAREST_NEIGHBOR, in each coordinate transformation mode."""

import numpy as np
import pytest

from tests.kernels.checks import run_operator
from tests.support import (
    GraphBuilder,
    Q,
    assert_matches_reference,
    check_operator,
    constant_tensor,
    input_tensor,
    make_random_array,
    output_tensor,
)

OUTPUT_SIZES = [(1, 1), (5, 9), (10, 18), (20, 27), (3, 4), (17, 33), (13, 7)]
COORDINATE_MODES = [{}, {"align_corners": True}, {"half_pixel_centers": True}]


def check_all_output_sizes(name, dtype, options):
    graph, quantization = GraphBuilder(), None if dtype == "float32" else Q(0.5)
    x = graph.input((2, 5, 9, 5), dtype, quantization)
    outputs = [
        graph.op(name, [x, constant_tensor(size)], output_tensor(dtype, quantization), **options)
        for size in OUTPUT_SIZES
    ]
    assert_matches_reference(graph.build(outputs), [make_random_array((2, 5, 9, 5), dtype)])


@pytest.mark.parametrize("options", COORDINATE_MODES, ids=str)
@pytest.mark.parametrize("dtype", ["float32", "uint8", "int8", "int16"])
def test_resize_bilinear_matches_reference(dtype, options):
    check_all_output_sizes("RESIZE_BILINEAR", dtype, options)


@pytest.mark.parametrize("options", [*COORDINATE_MODES, COORDINATE_MODES[1] | COORDINATE_MODES[2]], ids=str)
def test_resize_nearest_neighbor_matches_reference(options):
    check_all_output_sizes("RESIZE_NEAREST_NEIGHBOR", "int8", options)


@pytest.mark.parametrize("name", ["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"])
def test_output_size_may_be_a_model_input(name):
    check_operator(name, [make_random_array((1, 1, 3, 2)), np.int32([4, 5])])


@pytest.mark.parametrize("options", COORDINATE_MODES, ids=str)
def test_int8_resize_bilinear_matches_tflite_micro(options):
    x = input_tensor(make_random_array((1, 5, 9, 3), "int8"), Q(0.5))
    output = output_tensor("int8", Q(0.5), (1, 13, 20, 3))
    check_operator("RESIZE_BILINEAR", [x, constant_tensor([13, 20])], output, arithmetic="tflm", **options)


def test_rounded_scale_factor_does_not_read_beyond_last_column():
    """For 33 to 513 columns the reference rounds the factor to 66/1024, and reads into the next row."""
    x = make_random_array((1, 2, 33, 4), "int8")
    operands = [input_tensor(x, Q(1)), constant_tensor([2, 513])]
    y = run_operator("RESIZE_BILINEAR", operands, output_tensor("int8", Q(1)))
    np.testing.assert_array_equal(y[:, :, -1], x[:, :, -1])
