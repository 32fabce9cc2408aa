"""CAST and BITCAST."""

import numpy as np
import pytest

from tests.kernels.operands import SPECIAL_FLOATS
from tests.support import GraphBuilder, assert_matches_reference, check_operator, make_random_array

CAST_TYPES = [
    *("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"),
    *("float16", "float32", "float64", "complex64"),
]


@pytest.mark.parametrize("input_dtype", CAST_TYPES)
def test_cast_between_all_types_matches_reference(input_dtype):
    values = make_random_array((40,), input_dtype)
    if values.dtype.kind in "fc":
        values = np.concatenate([values * 100, SPECIAL_FLOATS, [6e4, -6e4]]).astype(input_dtype)
    graph = GraphBuilder()
    x = graph.input(values.shape, input_dtype)
    assert_matches_reference(
        graph.build([graph.op("CAST", [x], output_dtype) for output_dtype in CAST_TYPES]), [values]
    )


@pytest.mark.parametrize("dtype", ["int4", "uint4", "int2", "bfloat16"])
def test_cast_to_packed_types_and_bfloat16_matches_reference(dtype):
    graph, values = GraphBuilder(), np.concatenate([make_random_array((41,)) * 9, SPECIAL_FLOATS[1:]])
    model = graph.build(graph.op("CAST", [graph.op("CAST", [graph.input(values.shape)], dtype)]))
    assert_matches_reference(model, [values])


@pytest.mark.parametrize(
    ("input_dtype", "output_dtype"), [("float32", "uint32"), ("int16", "int64"), ("int64", "int16")]
)
def test_bitcast_matches_reference(input_dtype, output_dtype):
    check_operator("BITCAST", [make_random_array((3, 4), input_dtype)], output_dtype)
