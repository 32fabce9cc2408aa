"""`Limits.arena_bytes` bounds the memory that a small model file can allocate, at any stage."""

import tracemalloc

import numpy as np
import pytest

import circlet
from tests.support import GraphBuilder, constant_tensor

ELEMENT_COUNT = 1 << 20  # 4 MiB of float32
LIMITS = circlet.Limits(tensor_bytes=8 << 20, arena_bytes=32 << 20)


def add_negated_fill(graph, value):
    return graph.op(
        "NEG", [graph.op("FILL", [constant_tensor([ELEMENT_COUNT]), constant_tensor(float(value))])]
    )


def add_range(graph, value):
    return graph.op(
        "RANGE",
        [constant_tensor(float(value)), constant_tensor(float(value + ELEMENT_COUNT)), constant_tensor(1.0)],
    )


def add_cumulative_fill(graph, value):
    return graph.op(
        "CUMSUM",
        [
            graph.op("FILL", [constant_tensor([ELEMENT_COUNT]), constant_tensor(float(value))]),
            constant_tensor(0),
        ],
    )


def build_table_model(add_table, table_count, has_graph_breaks=False):
    graph = GraphBuilder()
    index, outputs = graph.input((1,), "int32"), []
    for value in range(table_count):
        outputs.append(graph.op("GATHER", [add_table(graph, value), index]))
        if has_graph_breaks:
            outputs += graph.op("UNIQUE", [outputs[-1]], ["float32", "int32"])
    return graph.build(outputs)


def assert_rejected_before_allocation(model, engine, *inputs):
    tracemalloc.start()
    try:
        with pytest.raises(circlet.LimitError, match="arena_bytes"):
            circlet.load(model, engine, limits=LIMITS).run(*inputs)
        assert tracemalloc.get_traced_memory()[1] < 3 * LIMITS.arena_bytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("has_graph_breaks", [False, True])
@pytest.mark.parametrize("add_table", [add_negated_fill, add_range, add_cumulative_fill])
def test_folded_constants_count_against_arena_limit(add_table, has_graph_breaks, engine):
    assert_rejected_before_allocation(
        build_table_model(add_table, 64, has_graph_breaks), engine, np.int32([0])
    )


def test_folded_constants_within_limit_load(engine):
    interpreter = circlet.load(build_table_model(add_negated_fill, 3), engine, limits=LIMITS)
    assert [output.item() for output in interpreter.run(np.int32([5]))] == [0, -1, -2]


def test_outputs_count_against_arena_limit(engine):
    graph = GraphBuilder()
    x = graph.input((1,))
    outputs = [graph.op("BROADCAST_TO", [x, constant_tensor([ELEMENT_COUNT])]) for _ in range(64)]
    assert_rejected_before_allocation(graph.build(outputs), engine, np.float32([1]))


def test_live_intermediate_tensors_count_against_arena_limit(engine):
    graph = GraphBuilder()
    tensors = [graph.op("BROADCAST_TO", [graph.input((1,)), constant_tensor([ELEMENT_COUNT])])]
    for _ in range(64):
        tensors.append(graph.op("CUMSUM", [tensors[-1], constant_tensor(0)]))
    total = graph.op("SUM", [graph.op("ADD_N", tensors[::-1]), constant_tensor([0])])
    assert_rejected_before_allocation(graph.build(total), engine, np.float32([0]))


def test_numpy_convolution_does_not_materialize_all_patches():
    graph, x = GraphBuilder(), np.ones((1, 512, 512, 1), np.float32)
    operands = [
        graph.input(x.shape),
        constant_tensor(np.ones((1, 21, 21, 1), np.float32)),
        constant_tensor([0.0]),
    ]
    interpreter = circlet.load(
        graph.build(graph.op("CONV_2D", operands, padding="VALID", stride_h=1, stride_w=1)), "numpy"
    )
    tracemalloc.start()
    try:
        assert (interpreter.run(x)[0] == 21 * 21).all()
        assert tracemalloc.get_traced_memory()[1] < 64 << 20  # the patches take 800 MiB
    finally:
        tracemalloc.stop()
