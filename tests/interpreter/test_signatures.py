"""Signatures that name intermediate tensors, and signatures beside others that circlet cannot run."""

import pickle

import numpy as np
import pytest

import circlet
from circlet import litert
from tests.cli.support import run_cli, run_cli_expecting_error, run_cli_json
from tests.support import GraphBuilder, assert_arrays_match, output_tensor, run_reference

X = np.float32([1, -2])
VECTOR = output_tensor("float32", shape=(2,))


def build_training_model(keys, is_flex_in_initializer=False):
    graph = GraphBuilder()
    for subgraph, key in zip((graph, graph.subgraph()), keys, strict=True):
        x = subgraph.input((2,))
        if key == "train" and is_flex_in_initializer:
            initializer = graph.subgraph()
            initializer.op("CUSTOM:FlexReluGrad", [X])
            subgraph.op("CALL_ONCE", [], [], init_subgraph_index=initializer.returns())
        name = "NEG" if key == "infer" or is_flex_in_initializer else "CUSTOM:FlexReluGrad"
        subgraph.signature(key, {"x": x}, {"y": subgraph.op(name, [x], VECTOR)})
    return graph.build()


parametrize_key_order = pytest.mark.parametrize("keys", [("infer", "train"), ("train", "infer")])


@parametrize_key_order
@pytest.mark.parametrize("is_flex_in_initializer", [False, True])
def test_only_the_flex_signature_is_rejected(keys, is_flex_in_initializer):
    model = build_training_model(keys, is_flex_in_initializer)
    interpreter = pickle.loads(pickle.dumps(circlet.load(model)))
    assert_arrays_match(interpreter.run(X, signature="infer")["y"], -X)
    with pytest.raises(
        circlet.UnsupportedError, match=r"'train' has unsupported .*FlexReluGrad.* can run: 'infer'"
    ):
        interpreter.run(X, signature="train")
    assert circlet.unsupported(model) == ["the TensorFlow (Flex) operator 'FlexReluGrad'"]


def test_first_subgraph_that_needs_flex_is_rejected_when_called():
    interpreter = circlet.load(build_training_model(("train", "infer")))
    with pytest.raises(circlet.UnsupportedError, match="first subgraph"):
        interpreter.run(X)


@parametrize_key_order
def test_litert_interface_rejects_only_the_flex_signature(keys):
    interpreter = litert.Interpreter(model_content=build_training_model(keys))
    if keys[0] == "infer":
        interpreter.allocate_tensors()
    with pytest.raises(RuntimeError, match="FlexReluGrad"):
        interpreter.get_signature_runner("train")(x=X)
    assert_arrays_match(interpreter.get_signature_runner("infer")(x=X)["y"], -X)


@parametrize_key_order
def test_commands_refuse_only_the_flex_signature(keys, tmp_path):
    path = tmp_path / "model.tflite"
    path.write_bytes(build_training_model(keys))
    np.save(tmp_path / "x.npy", X)
    run_cli("run", path, tmp_path / "x.npy", "--signature", "infer")
    run_cli("diff", path, "--signature", "infer")
    assert "FlexReluGrad" in run_cli_expecting_error("run", path, tmp_path / "x.npy", "--signature", "train")
    report = run_cli_json("inspect", path)
    assert {entry["key"]: entry["runnable"] for entry in report["signatures"]} == {
        "infer": True,
        "train": False,
    }
    assert report["runnable"] and "'train'" in report["obstacles"][0]


def build_intermediate_output_model():
    graph = GraphBuilder()
    x = graph.input((2,))
    intermediate = graph.op("NEG", [x], VECTOR)
    graph.returns(y := graph.op("RELU", [intermediate], VECTOR))
    graph.signature("main", {"x": x}, {"y": y, "inner": intermediate})
    return graph.build()


def test_signature_returns_intermediate_tensor(engine):
    model = build_intermediate_output_model()
    expected, interpreter = run_reference(model, {"x": X}, signature="main"), circlet.load(model, engine)
    assert_arrays_match(expected["inner"], -X)
    runner = litert.Interpreter(model_content=model, engine=engine).get_signature_runner()
    for actual in (
        interpreter.run(X, signature="main"),
        interpreter.run(X, signature="main", keep=[0]),
        runner(x=X),
    ):
        assert_arrays_match([actual[name] for name in expected], list(expected.values()))
    assert_arrays_match(interpreter.run_many([X, X], signature="main")["inner"], np.stack([-X, -X]))
    assert len(interpreter.run(X)) == 1 and len(interpreter.lower(signature="main").program.outputs) == 2


def test_gradients_include_intermediate_output_of_signature():
    interpreter = circlet.load(build_intermediate_output_model())
    gradients = interpreter.gradients(X, lambda outputs: {"inner": outputs["inner"]}, signature="main")
    assert_arrays_match(gradients["x"], X)
    assert_arrays_match(gradients.outputs["inner"], -X)


def test_commands_accept_signature_with_intermediate_output(tmp_path):
    path = tmp_path / "model.tflite"
    path.write_bytes(build_intermediate_output_model())
    for arguments in ([], ["--signature", "main"]):
        assert "inner" in run_cli("run", path, *arguments).stdout
        run_cli("diff", path, *arguments)
    extracted = run_cli_json("extract", path, "--signature", "main", "-o", tmp_path / "copy.tflite")
    assert [port["name"] for port in extracted["outputs"]] == ["y", "inner"]


def test_signature_with_intermediate_input_is_rejected_but_first_subgraph_runs():
    graph = GraphBuilder()
    intermediate = graph.op("NEG", [graph.input((2,))], VECTOR)
    graph.signature("main", {"x": intermediate}, {"y": graph.op("ABS", [intermediate], VECTOR)})
    interpreter = circlet.load(graph.build())
    assert_arrays_match(interpreter.run(X), [abs(X)])
    with pytest.raises(circlet.UnsupportedError, match="signature input 'x'"):
        interpreter.run(X, signature="main")


def test_npu_operator_with_scratch_tensor_is_named_and_inspected(tmp_path):
    graph, path = GraphBuilder(), tmp_path / "vela.tflite"
    scratch = graph.add(output_tensor("uint8", shape=(64,)))
    path.write_bytes(graph.build(graph.op("CUSTOM:ethos-u", [scratch, graph.input((2,))], VECTOR)))
    assert "Ethos-U NPU operator 'ethos-u'" in run_cli_expecting_error("run", path)
    assert run_cli_json("inspect", path)["operators"][0]["operator"] == "CUSTOM:ethos-u"
    assert len(run_cli_json("extract", path, "--ops", "0", "-o", tmp_path / "part.tflite")["inputs"]) == 1
    with pytest.raises(circlet.UnsupportedError, match="nothing writes"):
        circlet.load(path, custom_operators={"ethos-u": lambda scratch, x: x})


@pytest.mark.parametrize("registerer", ["TF_RegisterOps", lambda resolver: None])
def test_litert_interface_rejects_custom_op_registerers(registerer):
    model = build_intermediate_output_model()
    with pytest.raises(ValueError, match="custom_operators"):
        litert.InterpreterWithCustomOps([registerer], model_content=model)
    litert.InterpreterWithCustomOps([], model_content=model).allocate_tensors()
