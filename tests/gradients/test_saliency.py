import shutil

import numpy as np
import pytest
from PIL import Image

from tests.cli.support import run_cli_expecting_error, run_cli_json
from tests.support import ENGINES, MODELS, GraphBuilder, constant_tensor

DIGITS, DIGIT = MODELS / "digits_f32.tflite", MODELS / "digit.png"
COMMAND = ("saliency", "--range", "0,1")


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize("class_index", [0, 1])
def test_saliency_map_highlights_pixels_that_class_depends_on(tmp_path, engine, channels_first, class_index):
    """Class 0 depends on the top left quadrant, and its logit is large enough to saturate the softmax."""
    weights, graph = np.zeros((2, 3, 8, 12), np.float32), GraphBuilder()
    weights[0, :, :4, :6], weights[1, 2, 4:, 6:] = 9, -1
    weights = weights if channels_first else weights.transpose(0, 2, 3, 1)
    logits = graph.op(
        "FULLY_CONNECTED",
        [graph.input((1, *weights.shape[1:])), constant_tensor(weights.reshape(2, -1)), None],
    )
    (tmp_path / "model.tflite").write_bytes(graph.build([graph.op("SOFTMAX", [logits], beta=1.0)]))
    Image.new("RGB", (600, 400), "grey").save(tmp_path / "in.png")
    class_options = ["--class", 1] if class_index else []
    file_arguments = tmp_path / "model.tflite", tmp_path / "in.png", "-o", tmp_path / "map.png"
    assert run_cli_json(*COMMAND, *file_arguments, *class_options, "--engine", engine)["class"] == class_index
    red = np.asarray(Image.open(tmp_path / "map.png"))[..., 0]
    assert red.shape == (400, 600)
    assert (red[100::200, 150::300] > 200).tolist() == [[class_index == 0, False], [False, class_index == 1]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([DIGITS, DIGIT, "--class", 10, "-o", "map.png"], "class 10 is out of range"),
        ([DIGITS, DIGIT, "--class", -1, "-o", "map.png"], "class -1 is out of range"),
        ([MODELS / "digits_i8.tflite", DIGIT, "-o", "map.png"], "float model"),
        ([DIGITS, MODELS / "digit.npy", "-o", "map.png"], "image format"),
        ([DIGITS, "absent.png", "-o", "map.png"], "absent.png"),
        ([DIGITS, DIGIT, "-o", "map.jpg"], ".png"),
        ([DIGITS, "digit.png", "-o", "digit.png"], "digit.png"),
    ],
)
def test_invalid_arguments_report_cause_and_write_nothing(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    shutil.copy(DIGIT, tmp_path)
    assert message in run_cli_expecting_error(*COMMAND, *arguments, "--engine", "numpy")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"digit.png": DIGIT.read_bytes()}
