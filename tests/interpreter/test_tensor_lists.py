"""Loops that write a tensor list by SLICE, SLICE and CONCATENATION, as TensorFlow's converter emits them."""

import numpy as np
import pytest

import circlet
from tests.interpreter.graphs import add_counted_loop
from tests.interpreter.test_control_flow import assert_calls_match_reference, count_loop_primitives
from tests.support import ENGINES, GraphBuilder, assert_arrays_match, constant_tensor, make_random_array

LENGTH, WIDTH = 40, 3


def add_index_vector(graph, first, other):
    vector = graph.op("RESHAPE", [first, constant_tensor([1])], "int32")
    return graph.op("CONCATENATION", [vector, constant_tensor([other])], "int32")


def add_list_write(graph, items, index, item, skipped_count=1):
    tail_start = graph.op("ADD", [index, constant_tensor(skipped_count)], "int32")
    head = graph.op("SLICE", [items, constant_tensor([0, 0]), add_index_vector(graph, index, -1)])
    tail = graph.op("SLICE", [items, add_index_vector(graph, tail_start, 0), constant_tensor([-1, -1])])
    return graph.op("CONCATENATION", [head, graph.op("EXPAND_DIMS", [item, constant_tensor(0)]), tail])


def add_running_sum(body, counter, items, skipped_count=1):
    """Add `items[counter + 1] += items[counter]`."""
    index = body.op("ADD", [counter, constant_tensor(1)], "int32")
    item = body.op("ADD", [body.op("GATHER", [items, counter]), body.op("GATHER", [items, index])])
    return add_list_write(body, items, index, item, skipped_count)


def build_list_model(build_body, iteration_count=None):
    graph = GraphBuilder()
    items = graph.input((LENGTH, WIDTH), shape_signature=(-1, -1))
    limit = graph.input((), "int32") if iteration_count is None else constant_tensor(iteration_count)
    return graph.build(add_counted_loop(graph, limit, items, build_body))


@pytest.mark.parametrize(("iteration_count", "expected_loop_count"), [(2, 0), (LENGTH - 1, 1)])
def test_constant_trip_count(iteration_count, expected_loop_count):
    model = build_list_model(add_running_sum, iteration_count)
    net = assert_calls_match_reference(model, [[make_random_array((LENGTH, WIDTH))]])
    assert count_loop_primitives(net) == expected_loop_count


def test_computed_trip_count_and_list_shape():
    model, items = build_list_model(add_running_sum), make_random_array((LENGTH, WIDTH))
    net = assert_calls_match_reference(model, [[items, np.array(count, np.int32)] for count in (7, 0, 39)])
    assert count_loop_primitives(net) == 1
    for shape in (9, 5), (70, 2):
        items = make_random_array(shape)
        assert_arrays_match(net.run(items, shape[0] - 1)[0], items.cumsum(0))


def test_slices_that_drop_an_item_shrink_the_list():
    model = build_list_model(lambda *operands: add_running_sum(*operands, skipped_count=2))
    assert_calls_match_reference(model, [[make_random_array((LENGTH, WIDTH)), np.array(4, np.int32)]])


@pytest.mark.parametrize("engine", ENGINES)
def test_index_past_the_list_is_an_error(engine):
    def add_write(body, counter, items):
        return add_list_write(body, items, counter, body.constant(np.ones(WIDTH, np.float32)))

    with pytest.raises(circlet.RunError, match=r"CONCATENATION.*out of range"):
        circlet.load(build_list_model(add_write), engine).run(make_random_array((LENGTH, WIDTH)), LENGTH + 1)


def test_value_that_changes_shape_in_first_iteration_is_carried_by_loop_primitive():
    graph, addend = GraphBuilder(), make_random_array((4, WIDTH))
    y = add_counted_loop(
        graph, constant_tensor(2000), graph.input((1, WIDTH)), lambda body, _, x: body.op("ADD", [x, addend])
    )
    net = assert_calls_match_reference(graph.build(y), [[make_random_array((1, WIDTH))]])
    assert count_loop_primitives(net) == 1


@pytest.mark.parametrize("engine", ENGINES)
def test_empty_list_takes_its_item_shape_from_the_first_item(engine):
    """The converter stores a batch size of 1 in the list of an RNN whose batch size is dynamic."""
    graph, item = GraphBuilder(), make_random_array((WIDTH,))

    def add_write(body, counter, items):
        return add_list_write(body, items, counter, body.op("MUL", [item, body.op("CAST", [counter])]))

    items = graph.constant(np.zeros((LENGTH, 1), np.float32))
    net = circlet.load(
        graph.build(add_counted_loop(graph, constant_tensor(LENGTH), items, add_write)), engine
    )
    assert_arrays_match(net.run()[0], np.arange(LENGTH, dtype=np.float32)[:, None] * item)
    assert count_loop_primitives(net) == 1


def test_long_loop_that_computes_a_shape_causes_no_graph_break():
    graph = GraphBuilder()
    shape = add_counted_loop(
        graph,
        constant_tensor(100),
        graph.constant([1]),
        lambda body, _, size: body.op("ADD", [size, constant_tensor(1)], "int32"),
    )
    model = graph.build(graph.op("BROADCAST_TO", [graph.input((1,)), shape]))
    assert circlet.load(model).lower().program.outputs[0].shape == (101,)


def test_gradient_of_list_writes():
    net = circlet.load(build_list_model(add_running_sum, LENGTH - 1))
    seed = make_random_array((LENGTH, WIDTH))
    [gradient] = net.gradients(seed, seed).values()
    assert_arrays_match(gradient, seed[::-1].cumsum(0)[::-1])
