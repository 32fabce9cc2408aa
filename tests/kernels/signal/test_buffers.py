"""The stateful buffering operators of tflite-micro's signal library."""

import pytest

import circlet
from circlet.errors import LimitError
from tests.kernels.checks import assert_random_calls_match
from tests.kernels.signal.models import TFLITE_TYPE_CODES, build_signal_model
from tests.support import ENGINES, assert_arrays_match, make_random_array, run_calls, run_reference_calls


@pytest.mark.parametrize("delay_length", [0, 3, 20])
def test_delay_matches_reference(delay_length):
    model, _ = build_signal_model(
        "Delay", [make_random_array((2, 8), "int16")], [("int16", (2, 8))], delay_length=delay_length
    )
    assert_random_calls_match(model, 5, "tflm")


def test_delay_above_memory_limit_is_rejected():
    model, inputs = build_signal_model(
        "Delay", [make_random_array((64, 8), "int16")], [("int16", (64, 8))], delay_length=2**31 - 1
    )
    with pytest.raises(LimitError):
        circlet.load(model, engine="numpy").run(*inputs)


@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_overlap_add_matches_reference(dtype):
    model, _ = build_signal_model(
        "OverlapAdd",
        [make_random_array((2, 3, 10), dtype)],
        [(dtype, (2, 12))],
        T=TFLITE_TYPE_CODES[dtype],
        frame_step=4,
    )
    assert_random_calls_match(model, 3, "tflm")


@pytest.mark.parametrize(
    ("name", "input_shape", "output_shape", "options"),
    [
        ("Framer", (2, 8), (2, 2, 14), {"frame_size": 14, "frame_step": 4, "prefill": False}),
        ("Framer", (4,), (1, 10), {"frame_size": 10, "frame_step": 4, "prefill": True}),
        (
            "Stacker",
            (3,),
            (12,),
            {"num_channels": 3, "stacker_left_context": 1, "stacker_right_context": 2, "stacker_step": 2},
        ),
        (
            "Stacker",
            (3,),
            (9,),
            {"num_channels": 3, "stacker_left_context": 2, "stacker_right_context": 0, "stacker_step": 1},
        ),
    ],
)
def test_valid_frames_match_reference(name, input_shape, output_shape, options):
    calls = [[make_random_array(input_shape, "int16", seed)] for seed in range(8)]
    model, _ = build_signal_model(name, calls[0], [("int16", output_shape), ("bool", ())], **options)
    expected = run_reference_calls(model, calls, "tflm")
    assert any(is_valid for _, is_valid in expected)
    for engine in ENGINES:
        for actual, (frames, is_valid) in zip(run_calls(model, calls, engine), expected, strict=True):
            assert actual[1] == is_valid
            if is_valid:
                assert_arrays_match(actual[0], frames)
