"""Invalid operands raise ModelError, out-of-range data raises RunError, and oversized outputs LimitError."""

import tracemalloc

import numpy as np
import pytest

import circlet
from circlet.errors import LimitError, ModelError, RunError
from tests.kernels.checks import run_operator
from tests.kernels.operands import make_exhaustive_input
from tests.support import (
    ENGINES,
    Q,
    build_operator_model,
    constant_tensor,
    input_tensor,
    make_random_array,
    output_tensor,
)

X = make_random_array((4, 6))
IMAGE = make_random_array((1, 4, 6, 3))
ONE = np.float32(1)
INT32_MAX = 2**31 - 1


def run_on_engine(name, operands, options, engine="numpy"):
    """Run a single-operator model. `options["outputs"]` overrides the output, which is float32 by default."""
    options = dict(options)
    model, inputs = build_operator_model(name, operands, options.pop("outputs", "float32"), **options)
    return circlet.load(model, engine=engine).run(*inputs)


@pytest.mark.parametrize(
    ("name", "operands", "options", "message"),
    [
        ("RESHAPE", [X, constant_tensor([5, -1])], {}, "cannot reshape"),
        ("RESHAPE", [X, constant_tensor([-1, -1])], {}, "cannot reshape"),
        ("SQUEEZE", [X], {"squeeze_dims": (0,)}, "squeeze_dims"),
        ("EXPAND_DIMS", [X, constant_tensor(3)], {}, "axis 3"),
        ("TRANSPOSE", [X, constant_tensor([1, 1])], {}, "permutation of 2 axes"),
        ("TRANSPOSE", [X, constant_tensor([1.0, 0.0])], {}, "permutation.dtype"),
        ("TILE", [X, constant_tensor([1, -1])], {}, "negative"),
        (
            "BROADCAST_ARGS",
            [constant_tensor([2]), constant_tensor([3])],
            {"outputs": "int32"},
            "do not broadcast",
        ),
        ("CONCATENATION", [X, X[:, :2]], {}, "cannot concatenate"),
        ("CONCATENATION", [X, X], {"fused_activation_function": "RELU"}, "activation"),
        ("PACK", [X, X], {"values_count": 3}, "values_count=3"),
        ("UNPACK", [X], {"num": 1}, "4 outputs"),
        ("SPLIT", [constant_tensor(1), X], {"num_splits": 4, "outputs": ["float32"] * 4}, "num_splits=4"),
        ("SPLIT", [constant_tensor(1), X], {"num_splits": 0}, "0 parts"),
        (
            "SPLIT_V",
            [X, constant_tensor([7, -1]), constant_tensor(1)],
            {"num_splits": 2, "outputs": ["float32"] * 2},
            "size_splits",
        ),
        ("PAD", [X, constant_tensor([[0, -1], [0, 0]])], {}, "negative"),
        ("PAD", [X, constant_tensor([[0, 1]])], {}, "paddings.shape"),
        ("MIRROR_PAD", [X, constant_tensor([[4, 0], [0, 0]])], {}, "cannot mirror"),
        ("SLICE", [X, constant_tensor([3, 0]), constant_tensor([2, 6])], {}, "out of range"),
        (
            "STRIDED_SLICE",
            [X, constant_tensor([0]), constant_tensor([1]), constant_tensor([0])],
            {},
            "stride",
        ),
        (
            "STRIDED_SLICE",
            [X, constant_tensor([4]), constant_tensor([5]), constant_tensor([1])],
            {"shrink_axis_mask": 1},
            "out of range",
        ),
        ("STRIDED_SLICE", [X, *[constant_tensor([1, 1, 1])] * 3], {}, "3 axes"),
        ("DYNAMIC_UPDATE_SLICE", [X, X.T, constant_tensor([0, 0])], {}, "update.shape"),
        ("SPACE_TO_DEPTH", [IMAGE], {"block_size": 4}, "block size 4"),
        ("DEPTH_TO_SPACE", [IMAGE], {"block_size": 0}, "positive"),
        (
            "BATCH_TO_SPACE_ND",
            [IMAGE, constant_tensor([1, 1]), constant_tensor([[3, 3], [0, 0]])],
            {},
            "non-negative size",
        ),
        ("RESIZE_BILINEAR", [IMAGE, constant_tensor([0, 3])], {}, "positive heights"),
        (
            "RESIZE_BILINEAR",
            [IMAGE, constant_tensor([3, 3])],
            {"align_corners": True, "half_pixel_centers": True},
            "both",
        ),
        ("GATHER", [X, np.int32([[0]])], {"axis": 1, "batch_dims": 1}, "batch_dims=1"),
        ("GATHER_ND", [X, np.int32([0, 0, 0])], {}, "3 coordinates"),
        ("SCATTER_ND", [np.int32([[0]]), X, constant_tensor([4, 6])], {}, "updates.shape"),
        ("SELECT", [X[0] > 0, X, X], {}, "condition.shape"),
        ("MAXIMUM", [X, np.int32(1)], {}, "types differ"),
        ("ARG_MAX", [X[:0], constant_tensor(0)], {"outputs": "int32"}, "empty axis"),
        ("TOPK_V2", [X, constant_tensor(7)], {"outputs": ["float32", "int32"]}, "k=7"),
        ("RANGE", [constant_tensor(0.0), constant_tensor(1.0), constant_tensor(0.0)], {}, "delta=0"),
        ("BUCKETIZE", [X], {"boundaries": (2.0, 1.0), "outputs": "int32"}, "ascending order"),
        ("BITCAST", [X], {"outputs": "int64"}, "last dimension"),
    ],
)
def test_invalid_shape_or_option_raises_model_error(name, operands, options, message):
    with pytest.raises(ModelError, match=message):
        run_on_engine(name, operands, options)


@pytest.mark.parametrize(
    ("name", "operands", "output", "message"),
    [
        ("ADD", [make_random_array(3), make_random_array(4)], "float32", "do not broadcast"),
        ("MUL", [make_random_array(3), make_random_array(3, "int32")], "float32", "types differ"),
        ("SUB", [make_exhaustive_input("int8", 0.1)] * 2, "int8", "expected one scale"),
        (
            "ADD",
            [make_random_array(16, "int16"), make_exhaustive_input("int16", 0.1)],
            "int16",
            "expected one scale",
        ),
        ("RELU", [make_random_array(3, "int8")], output_tensor("int8", Q(0.1, 3)), "expected one scale"),
        (
            "MEAN",
            [make_random_array(3, "int16"), constant_tensor([0])],
            output_tensor("int16", Q(0.1)),
            "expected one scale",
        ),
        ("ADD_N", [make_random_array(3), make_random_array(1)], "float32", "shape="),
        ("QUANTIZE", [make_random_array(3)], output_tensor("int8", Q(0.0)), "positive scales"),
        ("DEQUANTIZE", [make_random_array(3, "int8")], "float32", "no quantization scale"),
        ("FAKE_QUANT", [make_random_array(3)], "float32", "num_bits=0"),
    ],
)
def test_invalid_arithmetic_operand_raises_model_error(name, operands, output, message):
    with pytest.raises(ModelError, match=message):
        run_operator(name, operands, output)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("name", "operands", "options"),
    [
        ("GATHER", [X, np.int32([4])], {}),
        ("GATHER", [X, np.int64([-1])], {}),
        ("GATHER", [X, np.int32([6, 0, 0, 0])], {"axis": 1, "batch_dims": 1}),
        ("GATHER_ND", [X, np.int32([0, 6])], {}),
        ("GATHER_ND", [X, np.int64([0, 2**32])], {}),
        ("EMBEDDING_LOOKUP", [np.int32([4]), X], {}),
        ("SLICE", [X, np.int32([0, 1]), constant_tensor([2, 6])], {}),
        ("SLICE", [X, np.int64([2**32, 0]), constant_tensor([2, 6])], {}),
        (
            "STRIDED_SLICE",
            [X, np.int32([4]), constant_tensor([5]), constant_tensor([1])],
            {"shrink_axis_mask": 1},
        ),
        ("SCATTER_ND", [np.int32([[-1]]), X[:1], constant_tensor([4, 6])], {}),
        ("SPARSE_TO_DENSE", [np.int32([5]), constant_tensor([5]), ONE, ONE], {}),
        ("SEGMENT_SUM", [X, np.int32([0, 1, 0, 1])], {}),
        ("UNSORTED_SEGMENT_SUM", [X, np.int32([0, 1, 2, 0]), constant_tensor(2)], {}),
        ("REVERSE_SEQUENCE", [X, np.int32([7, 0, 0, 0])], {"seq_dim": 1}),
        ("FLOOR_DIV", [np.int32([1]), np.int32([0])], {"outputs": "int32"}),
        ("FLOOR_MOD", [np.int32([1]), np.int32([0])], {"outputs": "int32"}),
        ("POW", [np.int32([2]), np.int32([-1])], {"outputs": "int32"}),
        ("SQRT", [input_tensor(np.int8([-1]), Q(1))], {"outputs": output_tensor("int8", Q(1))}),
    ],
)
def test_out_of_range_data_raises_run_error(name, operands, options, engine):
    with pytest.raises(RunError):
        run_on_engine(name, operands, options, engine)


@pytest.mark.parametrize(
    ("name", "operands", "options"),
    [
        ("FILL", [constant_tensor([INT32_MAX, INT32_MAX]), ONE], {}),
        ("FILL", [constant_tensor([1] * 99), ONE], {}),
        ("TILE", [X, constant_tensor([INT32_MAX, INT32_MAX])], {}),
        ("PAD", [constant_tensor(X), constant_tensor([[INT32_MAX, INT32_MAX], [0, 0]])], {}),
        ("RESIZE_BILINEAR", [IMAGE, constant_tensor([INT32_MAX, 1])], {}),
        ("RESIZE_NEAREST_NEIGHBOR", [IMAGE, constant_tensor([10**8, 10**8])], {}),
        ("ONE_HOT", [np.zeros(99, np.int32), constant_tensor(10**9), ONE, ONE], {}),
        ("RANGE", [constant_tensor(0.0), constant_tensor(1e30), constant_tensor(1.0)], {}),
        ("SCATTER_ND", [np.int32([[0, 0]]), X[0, :1], constant_tensor([INT32_MAX, INT32_MAX])], {}),
        ("UNSORTED_SEGMENT_SUM", [X, np.int32([0, 0, 0, 0]), constant_tensor(INT32_MAX)], {}),
        ("SEGMENT_SUM", [X, np.int32([0, 0, 0, INT32_MAX])], {}),
        ("DILATE", [X, constant_tensor([INT32_MAX, 1]), ONE], {}),
    ],
)
def test_oversized_output_is_rejected_before_allocation(name, operands, options):
    tracemalloc.start()
    try:
        with pytest.raises(LimitError):
            run_on_engine(name, operands, options)
        assert tracemalloc.get_traced_memory()[1] < 50 << 20
    finally:
        tracemalloc.stop()
