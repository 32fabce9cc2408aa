"""GATHER, GATHER_ND, the lookup operators and REVERSE_SEQUENCE."""

import numpy as np
import pytest

from tests.kernels.checks import assert_operator_returns
from tests.kernels.operands import ARRAY_4D, dequantize, make_indices
from tests.support import Q, check_operator, constant_tensor, make_random_array


@pytest.mark.parametrize(
    ("indices", "axis", "batch_dims"),
    [
        (make_indices(), 0, 0),
        (make_indices(7, dtype="int16"), -1, 0),
        (make_indices(2, 2, dtype="int64"), 2, 0),
        (make_indices(0), 1, 0),
        (make_indices(3, 2), 1, 1),
        (make_indices(3, 2, 2, dtype="int64"), 3, 1),
        (make_indices(3, 4), 2, 2),
        (make_indices(3, 4, 7), -1, -1),
    ],
)
def test_gather_matches_reference(indices, axis, batch_dims):
    check_operator("GATHER", [ARRAY_4D, indices], axis=axis, batch_dims=batch_dims)


@pytest.mark.parametrize(
    "indices",
    [
        make_indices(4),
        make_indices(5, 1, dtype="int16"),
        make_indices(2, 3, 3, dtype="int64"),
        make_indices(0, 2),
    ],
)
def test_gather_nd_matches_reference(indices):
    check_operator("GATHER_ND", [ARRAY_4D, indices])


@pytest.mark.parametrize("dtype", ["ggml_q4_0", "ggml_q8_0"])
def test_gather_dequantizes_rows_of_ggml_table(dtype):
    values, scales = make_indices(5, 64, dtype="int8", low=-8, high=7), make_random_array((5, 2), "float16")
    table, indices = constant_tensor(values, Q(scales, block_size=32), dtype), make_indices(2, 3, high=4)
    real_values = values * np.repeat(scales.astype(np.float32), 32, axis=1)
    assert_operator_returns(real_values[indices], "GATHER", [table, indices], format="circle")


@pytest.mark.parametrize("output_dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("dtype", "scale_shape", "block_size"),
    [
        *((dtype, (1,), 0) for dtype in ("int8", "uint8", "int4", "int2")),
        *((dtype, (5,), 0) for dtype in ("int8", "uint8", "int4", "int2")),
        ("int4", (5, 2), 32),
        ("int2", (5, 2), 32),
    ],
)
def test_embedding_lookup_in_quantized_table_matches_reference(dtype, scale_shape, block_size, output_dtype):
    quantization = Q(make_random_array(scale_shape, "float16", low=0.1, high=1), block_size=block_size)
    check_operator(
        "EMBEDDING_LOOKUP",
        [make_indices(7, high=4), constant_tensor(make_random_array((5, 64), dtype), quantization, dtype)],
        output_dtype,
    )


def test_embedding_lookup_applies_zero_points():
    """The reference rejects a table with zero points."""
    values, indices = make_random_array((3, 2, 4), "uint8"), make_indices(5)
    quantization = Q(np.float32([0.5, 0.25, 2]), np.array([7, 128, 255]))
    expected = dequantize(values, quantization).astype(np.float32)[indices]
    assert_operator_returns(expected, "EMBEDDING_LOOKUP", [indices, constant_tensor(values, quantization)])


def test_hashtable_lookup_of_rows_matches_reference():
    check_operator(
        "HASHTABLE_LOOKUP", [np.int32([4, 0, -9, 5]), np.int32([-9, 1, 4]), ARRAY_4D], ["float32", "uint8"]
    )


@pytest.mark.parametrize(("batch_axis", "sequence_axis"), [(0, 1), (0, 3), (3, 1), (2, 0)])
def test_reverse_sequence_matches_reference(batch_axis, sequence_axis):
    lengths = make_indices(ARRAY_4D.shape[batch_axis], dtype="int64", high=ARRAY_4D.shape[sequence_axis])
    check_operator("REVERSE_SEQUENCE", [ARRAY_4D, lengths], batch_dim=batch_axis, seq_dim=sequence_axis)
