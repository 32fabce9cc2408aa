import numpy as np
import pytest

import circlet
from tests.interpreter.graphs import (
    add_assign_variable,
    add_read_variable,
    add_variable_initializer,
    build_accumulator_model,
)
from tests.support import (
    GraphBuilder,
    assert_arrays_match,
    assert_matches_reference,
    constant_tensor,
    make_random_array,
    run_reference_calls,
)

ONES = np.ones(3, np.float32)


def build_rnn_model():
    graph = GraphBuilder()
    weights = [
        constant_tensor(make_random_array((4, 3))),
        constant_tensor(make_random_array((4, 4))),
        constant_tensor(make_random_array((4,))),
    ]
    return graph.build(
        graph.op("RNN", [graph.input((1, 3)), *weights, graph.variable((1, 4), name="hidden")])
    )


def test_variables_persist_between_calls(engine):
    assert_matches_reference(
        build_accumulator_model(), [ONES, np.array(1, np.int32)], calls=3, engines=[engine]
    )
    assert_matches_reference(build_rnn_model(), [make_random_array((1, 3))], calls=3, engines=[engine])


def test_state_can_be_saved_restored_and_reset(engine):
    interpreter = circlet.load(build_accumulator_model(), engine)
    interpreter.run(ONES, 0)
    saved = interpreter.get_state()
    assert interpreter.run(ONES, 0)[0] == 12
    assert {name: array.tolist() for name, array in saved.items()} == {"total": [11, 21, 31]}
    for _ in range(2):
        interpreter.set_state(saved)
        assert interpreter.run(ONES, 0)[0] == 12
    interpreter.reset()
    assert interpreter.run(ONES, 0)[0] == 11


@pytest.mark.parametrize(
    "saved",
    [
        {"hiden": np.zeros((1, 4), np.float32)},
        {"hidden": np.zeros((1, 5), np.float32)},
        {"hidden": np.zeros((1, 4))},
    ],
)
def test_set_state_rejects_unknown_name_shape_or_dtype(engine, saved):
    with pytest.raises(circlet.InputError, match="'hid"):
        circlet.load(build_rnn_model(), engine).set_state(saved)


@pytest.mark.parametrize("has_graph_break", [False, True])
def test_failed_call_rolls_back_state(engine, has_graph_break):
    interpreter = circlet.load(build_accumulator_model(has_graph_break), engine)
    interpreter.run(ONES, 0)
    with pytest.raises(circlet.RunError, match="GATHER"):
        interpreter.run(ONES, 3)
    with pytest.raises(circlet.RunError, match="GATHER"):
        interpreter.run_many(np.ones((3, 3), np.float32), [0, 1, 3])
    with pytest.raises(ZeroDivisionError):
        interpreter.run(ONES, 0, hook=circlet.Hook(lambda call: 1 / 0))
    assert interpreter.run(ONES, 0)[0] == 12


def test_hook_receives_variable_value_before_operator_updates_it(engine):
    interpreter, hook_calls = circlet.load(build_rnn_model(), engine), []
    first = interpreter.run(make_random_array((1, 3)))[0]
    outputs = interpreter.run(make_random_array((1, 3)), hook=circlet.Hook(hook_calls.append), keep="hidden")
    assert_arrays_match(hook_calls[0].inputs[4], first)
    assert_arrays_match(outputs.tensors["hidden"], outputs[0])


def build_writer_reader_model():
    graph = GraphBuilder()
    x = graph.input((1,), shape_signature=(-1,))
    add_assign_variable(graph, x)
    graph.signature("write", {"x": x}, {"y": graph.op("NEG", [x])})
    reader = graph.subgraph()
    reader.signature("read", {}, {"y": reader.op("ABS", [add_read_variable(reader)])})
    return graph.build()


def test_signatures_share_variable_whose_shape_changes(engine):
    model, calls = build_writer_reader_model(), []
    for values in ([-1], [-2], [-3, 4], [5]):
        calls += [("write", {"x": np.float32(values)}), ("read", {})]
    interpreter = circlet.load(model, engine)
    for (key, inputs), expected in zip(calls, run_reference_calls(model, calls), strict=True):
        assert_arrays_match(interpreter.run(inputs, signature=key)["y"], expected["y"])


def test_reading_unassigned_variable_raises_run_error(engine):
    interpreter = circlet.load(build_writer_reader_model(), engine)
    for _ in range(2):
        with pytest.raises(circlet.RunError, match="'total' is read before it is assigned"):
            interpreter.run(signature="read")
        interpreter.run(np.float32([-2]), signature="write")
        assert interpreter.run(signature="read")[0] == 2
        interpreter.reset()


def test_variable_can_grow_on_each_call(engine):
    graph = GraphBuilder()
    add_variable_initializer(graph, np.float32([7]))
    add_assign_variable(graph, graph.op("CONCATENATION", [add_read_variable(graph), graph.input((3,))]))
    assert_matches_reference(graph.build(add_read_variable(graph)), [ONES], calls=3, engines=[engine])


@pytest.mark.parametrize("uses_call_once", [False, True])
@pytest.mark.parametrize("has_string_keys", [False, True])
def test_hash_table_lookup_matches_reference_before_and_after_reset(engine, uses_call_once, has_string_keys):
    words, numbers = np.array([b"a", b"bb", b"a", b"?"], object), np.int64([5, 6, 7, -1])
    keys, values = (words, numbers) if has_string_keys else (numbers, words)
    key_type, value_type = ("string", "int64") if has_string_keys else ("int64", "string")

    def add_table_handle(subgraph):
        return subgraph.op(
            "HASHTABLE", [], "resource", table_id=3, key_dtype=key_type, value_dtype=value_type
        )

    graph = GraphBuilder()
    importer = graph.subgraph() if uses_call_once else graph
    importer.op(
        "HASHTABLE_IMPORT",
        [add_table_handle(importer), constant_tensor(keys[:3]), constant_tensor(values[:3])],
        [],
    )
    if uses_call_once:
        graph.op("CALL_ONCE", [], [], init_subgraph_index=importer.index)
    lookup = graph.op(
        "HASHTABLE_FIND",
        [add_table_handle(graph), graph.input((4,), key_type), constant_tensor(values[3:])],
        value_type,
    )
    model = graph.build([lookup, graph.op("HASHTABLE_SIZE", [add_table_handle(graph)], "int64")])
    expected = assert_matches_reference(model, [keys], calls=2, engines=[engine])
    interpreter = circlet.load(model, engine)
    interpreter.run(keys)
    interpreter.reset()
    assert_arrays_match(interpreter.run(keys), expected)
