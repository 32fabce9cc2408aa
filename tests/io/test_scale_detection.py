"""Detection of data whose scale or sample rate differs from that of the model's input."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

from tests.cli.support import build_identity_model, run_cli_expecting_error
from tests.io.support import (
    build_normalization_metadata,
    build_tensor_metadata,
    run_model,
    save_identity_model,
    save_model,
)
from tests.support import GraphBuilder, Q, make_random_array, output_tensor

SHAPE = (1, 10, 10, 3)
PIXELS = make_random_array(SHAPE, "uint8")
UNIT_RANGE = Q(1 / 255, -128)
QUANTIZED_PIXELS = PIXELS.astype(int) - 128


def save_float_io_model():
    graph = GraphBuilder()
    return save_model(
        graph, graph.op("QUANTIZE", [graph.input(SHAPE)], output_tensor("int8", UNIT_RANGE, SHAPE))
    )


MODELS = {
    "quantized": lambda: save_identity_model(SHAPE, "int8", UNIT_RANGE),
    "metadata": lambda: save_identity_model(SHAPE, inputs=[build_normalization_metadata(0, 255)]),
    "float input before QUANTIZE": save_float_io_model,
}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "values", [PIXELS * 1.0, PIXELS / 127.5 - 1, (PIXELS > 245) * 254.5], ids=["pixels", "signed", "sparse"]
)
def test_floats_with_wrong_scale_are_rejected(model, values):
    np.save("x.npy", values)
    np.savetxt("x.csv", values.reshape(1, -1), delimiter=",")
    for name in ("x.npy", "x.csv"):
        assert "--numbers real" in run_cli_expecting_error("run", MODELS[model](), name)
        assert run_model(MODELS[model](), name, "--numbers=real").shape == SHAPE


def test_isolated_outliers_saturate():
    values = PIXELS / 255
    values.flat[:2] = 100, -0.3
    np.save("x.npy", values)
    assert run_model(MODELS["quantized"](), "x.npy").ravel().tolist() == [
        127,
        -128,
        *QUANTIZED_PIXELS.flat[2:],
    ]


def test_saved_case_inputs_may_have_any_range():
    for name in ("inputs", "ours", "theirs"):
        np.savez(name, np.full(SHAPE, 9, np.float32))
    assert (run_model(save_float_io_model(), "inputs.npz") == 127).all()


def test_scale_is_checked_per_row():
    np.save("x.npy", np.concatenate([PIXELS, *[PIXELS / 255] * 200]))
    assert "x.npy[0]" in run_cli_expecting_error("run", MODELS["quantized"](), "x.npy")


def test_flags_specify_scale_of_float_arrays():
    model = MODELS["quantized"]()
    np.save("pixels.npy", np.float32(PIXELS))
    np.save("stored.npy", np.float32(QUANTIZED_PIXELS))
    np.save("real.npy", PIXELS / 255)
    np.testing.assert_array_equal(run_model(model, "pixels.npy", "--range=0,1"), QUANTIZED_PIXELS)
    np.testing.assert_array_equal(run_model(model, "stored.npy", "--numbers=stored"), QUANTIZED_PIXELS)
    assert "already normalized" in run_cli_expecting_error("run", model, "real.npy", "--range=0,1")


def test_normalized_floats_are_rejected_for_input_of_0_to_255():
    np.save("x.npy", PIXELS / 255)
    assert "expects 0 to 255" in run_cli_expecting_error(
        "run", save_identity_model(SHAPE, "int8", Q(1.0, -128)), "x.npy"
    )


@pytest.mark.parametrize(("quantization", "value_range"), [(UNIT_RANGE, "0,255"), (Q(1.0, -128), "0,1")])
def test_range_that_contradicts_quantization_is_rejected(quantization, value_range):
    Image.fromarray(PIXELS[0]).save("x.png")
    assert "quantized for" in run_cli_expecting_error(
        "run", save_identity_model(SHAPE, "int8", quantization), "x.png", "--range", value_range
    )


@pytest.mark.parametrize("subtype", ["FLOAT", "DOUBLE"])
def test_float_audio_at_pcm_scale_requires_numbers_flag(subtype):
    model, pcm = save_identity_model((1, 4)), np.array([0, 0, 0, 0, 8192, -16384, 0, 0.0])
    soundfile.write("x.wav", pcm, 8000, subtype)
    assert "--numbers stored" in run_cli_expecting_error("run", model, "x.wav")
    np.testing.assert_array_equal(run_model(model, "x.wav", "--numbers=stored").ravel(), pcm / 32768)
    soundfile.write("x.wav", [1.25, 0, 0, 0], 8000, subtype)
    assert run_model(model, "x.wav").max() == 1.25


def test_array_at_pcm_scale_is_rejected_for_audio_input():
    np.save("x.npy", np.float32(make_random_array((100,), "int16")))
    model = save_identity_model((100,), inputs=[build_tensor_metadata(content=(4, {0: np.uint32(16000)}))])
    assert "expects -1 to 1" in run_cli_expecting_error("run", model, "x.npy")


def test_mixed_sample_rates_are_rejected():
    for name, rate in (("a", 16000), ("b", 48000)):
        Path("set", name).mkdir(parents=True)
        soundfile.write(f"set/{name}/x.wav", np.zeros(2), rate)
    for command in ("run", "eval"):
        assert "48000 Hz" in run_cli_expecting_error(command, save_identity_model((1, 2)), "set")
    model = save_model(*build_identity_model(("near", (1, 2), "float32"), ("far", (1, 2), "float32")))
    assert "sample rates" in run_cli_expecting_error("run", model, "set/a/x.wav", "set/b/x.wav")
