"""SLICE, STRIDED_SLICE and DYNAMIC_UPDATE_SLICE."""

import itertools

import numpy as np
import pytest

import circlet
from tests.kernels.checks import assert_operator_returns
from tests.kernels.operands import ARRAY_3D, int32_constant
from tests.support import (
    GraphBuilder,
    assert_calls_match_reference,
    assert_matches_reference,
    build_operator_model,
    check_operator,
    constant_tensor,
)
from tests.support.engines import has_graph_break


@pytest.mark.parametrize(
    ("begin", "size"),
    [
        (int32_constant(1, 0, 2), int32_constant(-1, 5, 3)),
        (np.int64([1, 0, 2]), np.int64([-1, 2, -1])),
        (np.int32([4, 0, 0]), int32_constant(0, 5, 6)),
    ],
)
def test_slice_matches_reference(begin, size):
    check_operator("SLICE", [ARRAY_3D, begin, size])


@pytest.mark.parametrize(
    ("update", "start"),
    [
        (-ARRAY_3D[:2, :1], np.int64([2**40, -3, 1])),
        (-ARRAY_3D, np.int32([1, 1, 1])),
        (-ARRAY_3D[:1, :2, :3], int32_constant(1, 2, 3)),
        (ARRAY_3D[:0], int32_constant(1, 2, 3)),
    ],
)
def test_dynamic_update_slice_matches_reference(update, start):
    check_operator("DYNAMIC_UPDATE_SLICE", [ARRAY_3D, update, start])


@pytest.mark.parametrize("seed", range(8))
def test_strided_slice_with_random_masks_matches_reference(seed):
    rng = np.random.default_rng(seed)
    graph, outputs = GraphBuilder(), []
    x = graph.input(ARRAY_3D.shape)
    for _ in range(25):
        index_kinds = list(rng.choice(["range", "range", "index"], rng.integers(1, 4)))
        optional_kinds = ["new", "new", "ellipsis"] if len(index_kinds) < ARRAY_3D.ndim else ["new"]
        for optional_kind in optional_kinds:
            if rng.random() < 0.4:
                index_kinds.insert(rng.integers(len(index_kinds) + 1), optional_kind)
        is_range = np.array(index_kinds) == "range"
        begin = np.where(
            is_range, rng.integers(-8, 8, len(index_kinds)), rng.integers(-4, 4, len(index_kinds))
        )
        end = rng.integers(-8, 8, len(index_kinds))
        strides = np.where(is_range, rng.choice([1, 1, 2, 3], len(index_kinds)), 1)
        axis_bits = 1 << np.arange(len(index_kinds))
        kind_by_mask = {"new_axis_mask": "new", "ellipsis_mask": "ellipsis", "shrink_axis_mask": "index"}
        options = {
            mask: int(axis_bits[np.array(index_kinds) == kind].sum()) for mask, kind in kind_by_mask.items()
        }
        options |= {
            mask: int(rng.integers(64) & axis_bits[is_range].sum()) for mask in ("begin_mask", "end_mask")
        }
        operands = [x, *(constant_tensor(np.int32(operand)) for operand in (begin, end, strides))]
        outputs.append(graph.op("STRIDED_SLICE", operands, **options))
    assert_matches_reference(graph.build(outputs), [ARRAY_3D])


def test_strided_slice_with_negative_strides_matches_reference():
    graph = GraphBuilder()
    x, slices = graph.input((5,)), itertools.product((-7, -2, 3, 9), (-7, -1, 0, 3), (-1, -2))
    outputs = [graph.op("STRIDED_SLICE", [x, *map(int32_constant, bounds)]) for bounds in slices]
    outputs.append(
        graph.op(
            "STRIDED_SLICE",
            [x, int32_constant(0), int32_constant(0), int32_constant(-1)],
            begin_mask=1,
            end_mask=1,
        )
    )
    assert_matches_reference(graph.build(outputs), [np.arange(5, dtype=np.float32)])


def test_ellipsis_may_match_zero_axes():
    """TensorFlow and NumPy allow this. The reference assigns it one axis, and drops the last range."""
    begin, end, strides = int32_constant(1, 0, 2, 3), int32_constant(3, 0, 4, 6), int32_constant(1, 1, 1, 1)
    expected = ARRAY_3D[1:3, ..., 2:4, 3:6]
    assert_operator_returns(expected, "STRIDED_SLICE", [ARRAY_3D, begin, end, strides], ellipsis_mask=2)


@pytest.mark.parametrize(
    ("name", "constant_operands", "options"),
    [
        ("SLICE", [int32_constant(2, 3, 6)], {}),
        ("STRIDED_SLICE", [int32_constant(2, 3, 6), int32_constant(1, 2, 1)], {"offset": True}),
        (
            "STRIDED_SLICE",
            [int32_constant(0, 0, 0), int32_constant(1, 1, 1)],
            {"shrink_axis_mask": 3, "begin_mask": 4, "end_mask": 4},
        ),
        ("STRIDED_SLICE", [int32_constant(4, 5, 6), int32_constant(1, 1, 1)], {}),
    ],
)
def test_begin_may_change_between_calls(name, constant_operands, options):
    model, _ = build_operator_model(name, [ARRAY_3D, np.int32([0, 0, 0]), *constant_operands], **options)
    calls = [[ARRAY_3D, begin] for begin in np.int32([[0, 0, 0], [2, 1, 0], [1, 2, 0]])]
    assert_calls_match_reference(model, calls)


def test_computed_begin_causes_no_graph_break():
    graph = GraphBuilder()
    x, row_index = graph.input(ARRAY_3D.shape), graph.input((), "int32")
    begin = graph.op("PACK", [row_index, constant_tensor(1), constant_tensor(0)], "int32", values_count=3)
    row = graph.op("SLICE", [x, begin, int32_constant(1, -1, -1)])
    shrunk_row = graph.op(
        "STRIDED_SLICE", [x, begin, int32_constant(0, 3, 6), int32_constant(1, 1, 1)], shrink_axis_mask=1
    )
    model = graph.build([shrunk_row, graph.op("DYNAMIC_UPDATE_SLICE", [x, graph.op("NEG", [row]), begin])])
    assert not has_graph_break(circlet.load(model, engine="numpy"))
    assert_matches_reference(model, [ARRAY_3D, np.int32(2)])


def test_negative_computed_index_counts_from_the_end():
    check_operator(
        "STRIDED_SLICE", [ARRAY_3D, np.int32([-2]), np.int32([-1]), int32_constant(1)], shrink_axis_mask=1
    )
