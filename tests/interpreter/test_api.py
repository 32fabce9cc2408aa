import inspect
import subprocess
import sys

import numpy as np
import pytest

import circlet
from circlet.analysis.benchmark import Timing
from circlet.schema import read_model
from tests.interpreter.graphs import build_chain_model
from tests.support import (
    MODELS,
    GraphBuilder,
    assert_arrays_match,
    constant_tensor,
    get_reference_tensors,
    make_random_array,
    output_tensor,
)

DIGIT = np.load(MODELS / "digit.npy")
FLOAT_MODEL, INT8_MODEL = MODELS / "digits_f32.tflite", MODELS / "digits_i8.tflite"


def build_subtraction_model():
    graph = GraphBuilder()
    a, b = graph.input((2,), name="first:0"), graph.input((2,), name="second:0")
    difference = graph.op("SUB", [a, b], output_tensor("float32", name="out:0"))
    total = graph.op("ADD", [a, b])
    graph.signature("main", {"b": b, "a": a}, {"sum": total, "difference": difference})
    return graph.build([difference, total])


def test_inputs_and_outputs_are_addressed_by_index_tensor_name_or_signature_name(engine):
    interpreter = circlet.load(build_subtraction_model(), engine)
    a = np.float32([5, 7])
    b = np.float32([1, 2])
    for outputs in (
        interpreter.run(a, b),
        interpreter.run(a, b=b),
        interpreter.run({"second:0": b, "first:0": a}),
        interpreter.run(b=b, a=a, signature="main"),
    ):
        difference, _ = outputs
        assert difference is outputs[0] is outputs["difference"] is outputs["out:0"]
        assert difference.tolist() == [4, 5]
    assert outputs.tensors == {}
    assert list(dict(outputs)) == ["difference", "sum"]
    assert [port.name for port in interpreter.signatures["main"].inputs] == ["a", "b"]
    with pytest.raises(KeyError, match="difference"):
        outputs["product"]


@pytest.mark.parametrize(
    ("inputs", "keywords", "message"),
    [
        ([[1, 2]], {}, r"'second:0' is missing"),
        ([[1, 2]] * 3, {}, r"too many inputs: got 3"),
        ([[1, 2]] * 2, {"a": [1, 2]}, r"multiple values for input 'first:0'"),
        ([[1, 2]], {"c": [1, 2]}, r"no input 'c'; expected inputs: 'first:0' float32\[2\]"),
        ([[1, 2]] * 2, {"signature": "other"}, r"no signature 'other'; available signatures: 'main'"),
        ([[1, 2], np.ones((2, 1), np.float32)], {}, r"must be float32\[2\], but is float32\[2, 1\]"),
        ([[1, 2], np.ones(2)], {}, r"must be float32\[2\], but is float64\[2\]"),
        ([[1, 2], [[1], 2]], {}, r"not an array"),
        ([[1, 2], None], {}, r"must be float32"),
        ([[1, 2]] * 2, {"keep": [99]}, r"keep: .* no tensor 99"),
        ([[1, 2]] * 2, {"hook": circlet.Hook(print, "MUL")}, r"no operator 'MUL'"),
    ],
)
def test_invalid_run_arguments_raise_input_error(inputs, keywords, message):
    with pytest.raises(circlet.InputError, match=message):
        circlet.load(build_subtraction_model(), "numpy").run(*inputs, **keywords)


@pytest.mark.parametrize("setting", [{"engine": "gpu"}, {"arithmetic": "exact"}, {"threads": 0}])
def test_invalid_load_setting_raises_input_error(setting):
    with pytest.raises(circlet.InputError, match=next(iter(setting))):
        circlet.load(FLOAT_MODEL, **setting)


def test_outputs_alias_neither_each_other_nor_later_outputs(engine):
    graph = GraphBuilder()
    x = graph.input((2,))
    y = graph.op("NEG", [x])
    interpreter = circlet.load(graph.build([x, y, y, graph.constant(np.float32([3, 4]))]), engine)
    value = np.float32([1, 2])
    first = interpreter.run(value)
    for array in interpreter.run(value):
        array[...] = 0
    first[1][...] = 9
    assert [array.tolist() for array in first] == [[1, 2], [9, 9], [-1, -2], [3, 4]]
    assert [array.tolist() for array in interpreter.run(value)] == [[1, 2], [-1, -2], [-1, -2], [3, 4]]


def test_run_many_matches_single_runs(engine):
    interpreter, samples = circlet.load(INT8_MODEL, engine), make_random_array((5, 8, 8, 1), low=0, high=1)
    for dequantize in (False, True):
        expected = np.concatenate(
            [interpreter.run(sample[None], dequantize=dequantize)[0] for sample in samples]
        )
        for batch in (samples, samples[:, None]):
            assert_arrays_match(
                interpreter.run_many(image=batch, dequantize=dequantize)["probabilities"],
                expected,
                tolerance=0,
            )
    with pytest.raises(circlet.InputError, match="run_many"):
        interpreter.run(samples)
    with pytest.raises(circlet.InputError, match="samples"):
        interpreter.run_many(samples[:, 1:])


def test_kept_tensors_and_hook_arrays_match_reference(engine):
    interpreter, hook_calls = circlet.load(INT8_MODEL, engine), []
    image, graph = interpreter.inputs[0].quantize(DIGIT), interpreter.model.subgraphs[0]
    expected = get_reference_tensors(INT8_MODEL, [image])
    for index, array in interpreter.run(image, keep=expected).tensors.items():
        assert_arrays_match(array, expected[index])
    name = graph.tensors[graph.operators[0].outputs[0]].name
    outputs = interpreter.run(image, keep=name, hook=circlet.Hook(hook_calls.append, [0, "SOFTMAX"]))
    assert [call.index for call in hook_calls] == [0, len(graph.operators) - 1]
    assert_arrays_match(outputs.tensors[name], hook_calls[0].outputs[0])
    for call in hook_calls:
        operator = graph.operators[call.index]
        assert_arrays_match(
            [call.inputs[0], *call.outputs],
            [expected[index] for index in (operator.inputs[0], *operator.outputs)],
        )


def test_all_unsupported_features_are_listed_in_one_error():
    graph = GraphBuilder()
    x = graph.input((2,), "bool")
    results = [
        graph.op(name, [x], "bool")
        for name in ("TANH", "CUSTOM:Mine", "CUSTOM:FlexErf", "STABLEHLO_IOTA", "TANH")
    ]
    features = circlet.unsupported(graph.build(results))
    assert features == [
        "TANH on bool",
        "the custom operator 'Mine'",
        "the TensorFlow (Flex) operator 'FlexErf'",
        "STABLEHLO_IOTA",
    ]
    with pytest.raises(circlet.UnsupportedError) as error_info:
        circlet.load(graph.build(results))
    assert all(item in str(error_info.value) for item in features)


def test_output_dtype_mismatch_raises_model_error():
    graph = GraphBuilder()
    with pytest.raises(circlet.ModelError, match=r"^operator 0 \(NEG\): "):
        circlet.load(graph.build(graph.op("NEG", [graph.input((2,))], "int8")))


def test_tensor_bytes_limit_applies_to_computed_tensors():
    graph = GraphBuilder()
    model = graph.build(graph.op("TILE", [graph.input((100,)), constant_tensor([100])]))
    with pytest.raises(circlet.LimitError, match=r"operator 0 \(TILE\).*tensor_bytes"):
        circlet.load(model, limits=circlet.Limits(tensor_bytes=1000))


def test_signatures_that_name_lazily_imported_types_can_be_inspected():
    assert "wrt" in inspect.signature(circlet.Interpreter.gradients).parameters
    assert "profile" in inspect.signature(Timing).parameters


def test_model_object_lowers_to_one_program():
    lowered = circlet.load(read_model(build_chain_model(3)), "numpy", prepare=False).lower({"x": (4, 8)})
    assert lowered.program.outputs[0].shape == (4, 8)
    assert [value.source_location for value in lowered.values.values() if value.primitive] == [
        "operator 0 (ADD)",
        "operator 1 (MUL)",
        "operator 2 (ADD)",
    ]


def run_python(script):
    process = subprocess.run(
        [sys.executable, "-c", script, FLOAT_MODEL], capture_output=True, text=True, check=True
    )
    return process.stdout + process.stderr


def test_import_is_lazy_and_run_prints_nothing():
    assert not run_python(
        "import circlet, sys; assert 'numpy' not in sys.modules; "
        "circlet.load(sys.argv[1]).run([[[[0.5]] * 8] * 8])"
    )


def test_numpy_engine_is_used_without_llvmlite():
    script = "import circlet, sys; sys.modules['llvmlite'] = None; print(circlet.load(sys.argv[1]).engine)"
    assert run_python(script) == "numpy\n"
