"""Opens the files that commit 5a40572 stored. format_1/README.md says how each was written."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import circlet
from circlet.schema import read_model
from tests.cli.support import run_cli_json
from tests.support import ENGINES, assert_arrays_match

FIXTURES = Path(__file__).parent / "format_1"

# The outputs of stateful.tflite on call 3. All but "word" depend on the state from calls 1 and 2.
THIRD_CALL_OUTPUTS = {
    "sum": [[16, 32, 48]],  # [10, 20, 30] + (1 + 2 + 3) * [1, 2, 3]
    "rnn": [[11, 22, 33]],  # hidden = x + 2 * hidden
    "word": [b"two"],
    "random": [0.8690897226333618, 0.04222714900970459, 0.35364603996276855, 0.23803174495697021],
    "frames": [[1, 2, 3, 4, 2, 4, 6, 8, 3, 6, 9, 12]],
    "frames_valid": True,
    "stack": [1, 2, 3, 4, 2, 4, 6, 8, 3, 6, 9, 12],
    "stack_valid": True,
    "denoised": [285, 530, 855, 1061],
    "noise": [15082, 70819, 45250, 141640],
}


def make_inputs(call_number):
    return [
        np.float32([[1, 2, 3]]) * call_number,
        np.int16([1, 2, 3, 4]) * call_number,
        np.uint32([100, 200, 300, 400]) * call_number,
        np.int64([2]),
    ]


def convert_to_lists(arrays):
    return {name: array.tolist() for name, array in arrays.items()}


def load_archive(name):
    with np.load(FIXTURES / name, allow_pickle=True) as archive:  # a table's strings are an object array
        return dict(archive)


def test_pickled_interpreter_restores_settings_and_state():
    interpreter = pickle.loads((FIXTURES / "interpreter.pickle").read_bytes())
    assert (interpreter.engine, interpreter.threads, interpreter.arithmetic) == ("native", 2, "tflm")
    assert interpreter.limits == circlet.Limits(rank=8)
    assert convert_to_lists(interpreter.run(*make_inputs(3))) == THIRD_CALL_OUTPUTS
    interpreter.reset()
    assert interpreter.run(*make_inputs(1))["sum"].tolist() == [[11, 22, 33]]


@pytest.mark.parametrize("engine", ENGINES)
def test_saved_state_resumes_stream(engine):
    interpreter = circlet.load(FIXTURES / "stateful.tflite", engine, arithmetic="tflm")
    saved_state = load_archive("state.npz")
    interpreter.set_state(saved_state)
    assert convert_to_lists(interpreter.run(*make_inputs(3))) == THIRD_CALL_OUTPUTS
    assert interpreter.get_state().keys() == saved_state.keys()


def test_pickled_outputs_keep_names_and_kept_tensors():
    outputs = pickle.loads((FIXTURES / "outputs.pickle").read_bytes())
    assert convert_to_lists(outputs) == THIRD_CALL_OUTPUTS
    assert outputs["rnn"] is outputs[1]
    assert convert_to_lists(outputs.tensors) == {"hidden": THIRD_CALL_OUTPUTS["rnn"]}


@pytest.mark.parametrize("dump_name", ["dump", "dump.npz"])
def test_dump_matches_current_run_in_every_tensor(dump_name):
    report = run_cli_json("diff", FIXTURES / "digits.tflite", "--against", FIXTURES / dump_name)
    assert report["same"]
    dumped_names = {key.split("_", 1)[1] for key in load_archive("dump.npz")}
    assert {layer["name"] for layer in report["layers"]} == dumped_names


def test_saved_case_reproduces_its_divergence():
    case = FIXTURES / "case"
    arguments = ("diff", case / "model.tflite", case / "inputs.npz", "--against")
    assert run_cli_json(*arguments, case / "ours.npz")["same"]
    report = run_cli_json(*arguments, case / "theirs.npz", status=1)
    assert (report["verdict"]["kind"], report["verdict"]["operator"]) == ("operator", 0)
    [output] = report["outputs"]
    assert (output["elements"], output["differing"], output["max_steps"]) == (1024, 1, 1)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("file_name", "model_format", "input_key", "output_key"),
    [
        ("digits.circle", "circle", "0_image", "9_probabilities"),
        ("part.tflite", "tflite", "2_depthwise", "6_gated"),
    ],
)
def test_written_model_computes_dumped_values(engine, file_name, model_format, input_key, output_key):
    model, dump = read_model(FIXTURES / file_name), load_archive("dump.npz")
    assert model.format == model_format
    assert_arrays_match(circlet.load(model, engine).run(dump[input_key]), [dump[output_key]])
