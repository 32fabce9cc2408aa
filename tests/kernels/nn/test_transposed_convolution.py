"""TRANSPOSE_CONV."""

import numpy as np
import pytest

from tests.kernels.checks import check_on_references
from tests.kernels.nn.layers import (
    DYNAMIC_RANGE_LAYERS,
    FLOAT,
    INT16_WITH_INT32_BIAS,
    INTEGER_LAYERS,
    make_layer_tensors,
    make_random_window_options,
    parametrize_types,
)
from tests.support import constant_tensor


@parametrize_types(FLOAT, *INTEGER_LAYERS, INT16_WITH_INT32_BIAS, *DYNAMIC_RANGE_LAYERS)
@pytest.mark.parametrize("case_index", range(6))
def test_transpose_conv_matches_reference(types, case_index):
    rng = np.random.default_rng(case_index)
    kernel_size = [(3, 3), (4, 4), (2, 2), (1, 5), (5, 2), (2, 3)][case_index]
    options = make_random_window_options(rng, case_index, dilated=False) | types.bias_options
    output_size = (7 + case_index, 10)
    window_extents = kernel_size if options["padding"] == "VALID" else (1, 1)
    input_size = [
        (size - extent) // options[stride_name] + 1
        for size, extent, stride_name in zip(
            output_size, window_extents, ["stride_h", "stride_w"], strict=True
        )
    ]
    x, weights, bias, output = make_layer_tensors(
        rng, types, (2, *input_size, 5), (6, *kernel_size, 5), with_ties=case_index != 2
    )
    operands = [constant_tensor([2, *output_size, 6]), weights, x, *([bias] if case_index != 3 else [])]
    # tflite-micro reads an int32 bias as int64 here.
    check_on_references(
        "TRANSPOSE_CONV",
        operands,
        output,
        tflm=types.is_supported_by_tflm and types != INT16_WITH_INT32_BIAS,
        **options,
    )
