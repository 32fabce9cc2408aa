import numpy as np
import pytest
from flatbuffers import flexbuffers

import circlet
from tests.support import GraphBuilder, assert_arrays_match, make_random_array


def load_repeat_model(function, engine="numpy", options=bytes(flexbuffers.Dumps({"times": 2}))):  # noqa: B008
    graph = GraphBuilder()
    y = graph.op("CUSTOM:Repeat", [graph.op("NEG", [graph.input((2,))])], custom_options=options)
    return circlet.load(graph.build(graph.op("ADD", [y, y])), engine, custom_operators={"Repeat": function})


def test_custom_function_receives_arrays_and_options(engine):
    interpreter = load_repeat_model(lambda x, times: np.repeat(x, times), engine)
    assert interpreter.run([1, 2])[0].tolist() == [-2, -2, -4, -4]
    interpreter = load_repeat_model(lambda x, raw_options: x * raw_options[0], engine, b"\3")
    assert interpreter.run([1, 2])[0].tolist() == [-6, -12]


def test_custom_function_annotations_are_not_evaluated():
    def repeat(x: OnlyForTypeCheckers, times: int):  # noqa: F821
        return np.repeat(x, times)

    assert load_repeat_model(repeat).run([1, 2])[0].tolist() == [-2, -2, -4, -4]


def test_custom_function_errors_are_reported():
    with pytest.raises(circlet.RunError, match=r"operator 1 .*must return float32, not bool"):
        load_repeat_model(lambda x, times: x > 0).run([1, 2])
    with pytest.raises(ValueError, match="read-only"):
        load_repeat_model(lambda x, times: x.fill(0)).run([1, 2])


def test_zoo_model_runs_with_custom_operator(zoo, engine):
    interpreter = circlet.load(
        zoo / "ops/litert_custom_sinh.tflite", engine, custom_operators={"Sinh": np.sinh}
    )
    x = make_random_array(interpreter.inputs[0].shape)
    assert_arrays_match(interpreter.run(x)[0], np.sinh(x))
