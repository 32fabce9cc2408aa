"""MediaPipe's custom operators. Only LiteRT's XNNPACK delegate implements them, so it is the oracle."""

import struct

import numpy as np
import pytest

import circlet
from circlet.errors import ModelError
from tests.kernels.checks import run_on_all_engines
from tests.support import (
    GraphBuilder,
    assert_matches_reference,
    build_operator_model,
    check_operator,
    constant_tensor,
    make_random_array,
    output_tensor,
)

SAME, VALID = 1, 2  # TfLitePadding


def pack_pool_options(padding, height, width):
    """Return a TfLitePoolParams struct whose strides equal its filter size."""
    return struct.pack("<10i", padding, width, height, width, height, 0, 0, 0, 0, 0)


@pytest.mark.parametrize(
    ("padding", "kernel_size", "output_size"),
    [(SAME, (3, 3), (10, 18)), (SAME, (4, 3), (9, 16)), (VALID, (2, 4), (10, 19))],
)
def test_transpose_conv_with_bias_matches_xnnpack(padding, kernel_size, output_size):
    check_operator(
        "CUSTOM:Convolution2DTransposeBias",
        [
            make_random_array((1, 5, 6, 3)),
            constant_tensor(make_random_array((4, *kernel_size, 3))),
            constant_tensor(make_random_array((4,))),
        ],
        output_tensor("float32", shape=(1, *output_size, 4)),
        custom_options=struct.pack("<3i", padding, 3, 2),
        runtime="default",
    )


@pytest.mark.parametrize("window", [(2, 2), (2, 3), (3, 2)])
@pytest.mark.parametrize("has_ties", [False, True])
def test_max_pool_then_unpool_matches_xnnpack(window, has_ties):
    x, graph = make_random_array((1, 6, 12, 5)), GraphBuilder()
    pooled = output_tensor("float32", shape=(1, 6 // window[0], 12 // window[1], 5))
    maxima_and_indices = graph.op(
        "CUSTOM:MaxPoolingWithArgmax2D",
        [graph.input(x.shape)],
        [pooled] * 2,
        custom_options=pack_pool_options(SAME, *window),
    )
    y = graph.op(
        "CUSTOM:MaxUnpooling2D",
        maxima_and_indices,
        output_tensor("float32", shape=x.shape),
        custom_options=pack_pool_options(VALID, *window),
    )
    assert_matches_reference(graph.build([y]), [x.round() if has_ties else x], runtime="default")


def test_argmax_indices_are_row_major_and_exclude_padding():
    x = np.float32([[-5, -1, -7], [-3, -2, -6]]).reshape(1, 2, 3, 1)
    model, _ = build_operator_model(
        "CUSTOM:MaxPoolingWithArgmax2D", [x], ["float32"] * 2, custom_options=pack_pool_options(SAME, 2, 2)
    )
    values, indices = run_on_all_engines(model, [x])
    assert values.ravel().tolist() == [-1, -6]
    assert indices.astype(int).ravel().tolist() == [1, 2]


@pytest.mark.parametrize("options", [b"", pack_pool_options(0, 2, 2), pack_pool_options(SAME, 0, 2)])
def test_invalid_options_are_rejected(options):
    model, inputs = build_operator_model(
        "CUSTOM:MaxUnpooling2D", [make_random_array((1, 2, 2, 1))] * 2, custom_options=options
    )
    with pytest.raises(ModelError, match="MaxUnpooling2D"):
        circlet.load(model, engine="numpy").run(*inputs)
