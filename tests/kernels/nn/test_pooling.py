"""AVERAGE_POOL_2D, MAX_POOL_2D and L2_POOL_2D."""

import numpy as np
import pytest

from tests.kernels.checks import assert_quantized_close, check_on_references, run_operator
from tests.kernels.operands import ACTIVATIONS, QUANTIZED_TYPES, dequantize, make_quantized_input
from tests.support import (
    Q,
    assert_arrays_match,
    check_operator,
    input_tensor,
    make_random_array,
    output_tensor,
)

# (filter size, strides, padding)
WINDOWS = [
    ((2, 2), (2, 2), "VALID"),
    ((3, 3), (2, 1), "SAME"),
    ((9, 8), (1, 1), "VALID"),
    ((2, 5), (3, 2), "SAME"),
    ((30, 21), (2, 3), "SAME"),
    ((1, 1), (2, 2), "SAME"),
]


def make_pool_options(filter_size, strides, padding):
    names = "filter_height", "filter_width", "stride_h", "stride_w", "padding"
    return dict(zip(names, (*filter_size, *strides, padding), strict=True))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("L2_POOL_2D", "float32"),
        *(
            (name, dtype)
            for name in ("AVERAGE_POOL_2D", "MAX_POOL_2D")
            for dtype in ["float32", *QUANTIZED_TYPES]
        ),
    ],
)
@pytest.mark.parametrize("case_index", range(len(WINDOWS)))
def test_pool_matches_reference(name, dtype, case_index):
    rng, shape = np.random.default_rng(case_index), (2, 9, 8, [3, 19, 70][case_index % 3])
    x = (
        input_tensor(make_random_array(shape) * 4)
        if dtype == "float32"
        else make_quantized_input(rng, shape, dtype)
    )
    options = make_pool_options(*WINDOWS[case_index]) | {
        "fused_activation_function": ACTIVATIONS[case_index % 4]
    }
    check_on_references(
        name, [x], output_tensor(dtype, x.tensor.quantization), tflm=dtype != "uint8", **options
    )


@pytest.mark.parametrize("name", ["AVERAGE_POOL_2D", "MAX_POOL_2D"])
def test_pool_requantizes_in_circle_but_not_in_tflite(name):
    x = make_quantized_input(np.random.default_rng(0), (1, 6, 7, 5), "uint8", 0.05)
    output = output_tensor("uint8", Q(0.03, 90))
    options = make_pool_options(*WINDOWS[1])
    check_operator(name, [x], output, **options)
    (real_values,) = check_operator(
        name, [np.float32(dequantize(x.values, x.tensor.quantization))], **options
    )
    assert_quantized_close(
        run_operator(name, [x], output, format="circle", **options), real_values, output.quantization
    )


def test_filter_larger_than_input_is_clipped_to_input():
    x = make_random_array((1, 3, 4, 2))
    y = run_operator("MAX_POOL_2D", [x], "float32", **make_pool_options((2**30, 2**30), (1, 1), "SAME"))
    assert_arrays_match(y, np.broadcast_to(x.max((1, 2)), x.shape))
