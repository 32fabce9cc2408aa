"""MEAN, SUM and the REDUCE operators."""

import numpy as np
import pytest

from circlet.errors import ModelError
from tests.kernels.checks import check_on_references, run_operator
from tests.kernels.operands import (
    QUANTIZED_TYPES,
    TIE_MULTIPLIERS,
    make_quantized_input,
    make_quantized_output,
)
from tests.support import check_operator, constant_tensor, make_random_array, output_tensor

AXES = [[1, 2], [-1], [0, 3, 0], [0, 1, 2, 3], [2], []]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *(
            (name, dtype)
            for name in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD")
            for dtype in ("float32", "int32", "int64")
        ),
        *((name, "bool") for name in ("REDUCE_ANY", "REDUCE_ALL", "REDUCE_MAX", "SUM", "REDUCE_PROD")),
    ],
)
def test_unquantized_reduction_matches_reference(name, dtype):
    x = make_random_array((2, 5, 3, 7), dtype)
    for case_index, axes in enumerate(AXES):
        check_operator(name, [x, constant_tensor(np.int32(axes))], dtype, keep_dims=case_index % 2 == 0)
    check_operator(name, [x, np.int32(-2)], dtype)
    check_operator(name, [x[0, 0, 0, 0], constant_tensor([0])], dtype)
    check_operator(name, [x[:, :0], constant_tensor([1])], dtype)


@pytest.mark.parametrize("name", ["MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"])
@pytest.mark.parametrize("dtype", QUANTIZED_TYPES)
@pytest.mark.parametrize("case_index", range(len(AXES)))
def test_quantized_reduction_is_bit_exact(name, dtype, case_index):
    rng = np.random.default_rng(case_index)
    x = make_quantized_input(rng, (6, 4, 3 + case_index, 40), dtype, radius=20 if name == "SUM" else None)
    if name.startswith("REDUCE") or case_index == 0:
        output = output_tensor(dtype, x.tensor.quantization)
    else:
        output = make_quantized_output(rng, dtype, x.tensor.scale / TIE_MULTIPLIERS[case_index])
    tflm = bool(AXES[case_index]) and (dtype == "int8" or (dtype == "int16" and name in ("MEAN", "SUM")))
    check_on_references(
        name,
        [x, constant_tensor(np.int32(AXES[case_index]))],
        output,
        tflm=tflm,
        keep_dims=case_index % 2 == 0,
    )


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize("axes", [[1], [0, 2], [3]])
def test_quantized_reduce_prod_is_bit_exact(dtype, axes):
    rng = np.random.default_rng(0)
    x = make_quantized_input(rng, (2, 5, 3, 1, 30), dtype, 1.5 / np.iinfo(dtype).max)
    check_operator(
        "REDUCE_PROD", [x, constant_tensor(axes)], make_quantized_output(rng, dtype, x.tensor.scale)
    )


def test_out_of_range_axis_is_rejected():
    with pytest.raises(ModelError, match="axis 2"):
        run_operator("MEAN", [make_random_array((2, 3)), constant_tensor([2])], "float32")
