"""The feature extraction operators of tflite-micro's signal library."""

import numpy as np
import pytest

import circlet
from circlet.errors import CircletError
from tests.kernels.signal.models import build_signal_model, check_signal_operator
from tests.support import (
    assert_calls_match_reference,
    assert_matches_reference,
    constant_tensor,
    make_random_array,
)


def make_log_uniform_integers(count, dtype, seed=0):
    """Return boundary values, followed by random unsigned integers of every bit length."""
    rng, bit_width = np.random.default_rng(seed), 8 * np.dtype(dtype).itemsize
    values = rng.integers(0, 2**bit_width, count, dtype) >> rng.integers(0, bit_width, count, dtype)
    return np.concatenate([np.array([0, 1, 2, 3, 2**32 - 1, 2**bit_width - 1], dtype), values])[:count]


def test_window_saturates():
    check_signal_operator(
        "Window",
        [make_random_array((2, 40), "int16"), constant_tensor(make_random_array((40,), "int16"))],
        [("int16", (2, 40))],
        shift=13,
    )


def test_fft_auto_scale_matches_reference_including_int16_minimum():
    rng = np.random.default_rng(0)
    frames = [
        rng.choice([-32768, -900, -70, -3, 0, 5, 300, 32767][index % 2 : 2 + index % 7], 6)
        for index in range(300)
    ]
    frames = [np.int16(frame) for frame in [*frames, np.zeros(6)]]
    model, _ = build_signal_model("FftAutoScale", frames[:1], [("int16", (6,)), ("int32", ())])
    assert_calls_match_reference(model, [[frame] for frame in frames], "tflm")


def test_energy_matches_reference():
    check_signal_operator(
        "Energy", [make_random_array((66,), "int16")], [("uint32", (33,))], start_index=0, end_index=33
    )


def build_filter_bank_model(band_widths):
    weights = [constant_tensor(make_random_array((24,), "int16", seed)) for seed in (1, 2)]
    bands = [constant_tensor(np.int16(column)) for column in ([1, 4, 8, 12], [0, 4, 8, 16], band_widths)]
    return build_signal_model(
        "FilterBank",
        [make_log_uniform_integers(20, "uint32"), *weights, *bands],
        [("uint64", (3,))],
        num_channels=3,
    )


def test_filter_bank_matches_reference():
    model, inputs = build_filter_bank_model([4, 4, 6, 8])
    assert_matches_reference(model, inputs, "tflm")


def test_filter_bank_rejects_band_beyond_input():
    model, inputs = build_filter_bank_model([4, 4, 6, 9])
    with pytest.raises(CircletError, match="band 3"):
        circlet.load(model, engine="numpy").run(*inputs)


@pytest.mark.parametrize("scale_bits", [0, 3])
def test_filter_bank_square_root_rounds_like_reference(scale_bits):
    roots = make_log_uniform_integers(500, "uint32").astype(np.uint64)
    x = np.concatenate(
        [
            make_log_uniform_integers(500, "uint64"),
            *(roots * roots + offset for offset in (0, roots, roots + 1)),
        ]
    )
    check_signal_operator("FilterBankSquareRoot", [x, np.int32(scale_bits)], [("uint32", x.shape)])


@pytest.mark.parametrize("clamping", [False, True])
def test_spectral_subtraction_updates_noise_estimate_across_calls(clamping):
    calls = [[make_log_uniform_integers(41, "uint32", seed) >> 8] for seed in range(8)]
    model, _ = build_signal_model(
        "FilterBankSpectralSubtraction",
        calls[0],
        [("uint32", (41,))] * 2,
        smoothing=409,
        one_minus_smoothing=15975,
        smoothing_bits=10,
        clamping=clamping,
        alternate_smoothing=983,
        alternate_one_minus_smoothing=15401,
        num_channels=41,
        min_signal_remaining=819,
        spectral_subtraction_bits=14,
    )
    assert_calls_match_reference(model, calls, "tflm")


def test_pcan_matches_reference():
    operands = [
        make_log_uniform_integers(2000, "uint32", 1),
        make_log_uniform_integers(2000, "uint32", 2),
        constant_tensor(make_random_array((125,), "int16")),
    ]
    check_signal_operator("PCAN", operands, [("uint32", (2000,))], snr_shift=6)


@pytest.mark.parametrize(("output_scale", "correction_bits"), [(64, 3), (1600, 0)])
def test_filter_bank_log_matches_reference(output_scale, correction_bits):
    x = make_log_uniform_integers(50000, "uint32")
    check_signal_operator(
        "FilterBankLog",
        [x],
        [("int16", x.shape)],
        output_scale=output_scale,
        input_correction_bits=correction_bits,
    )
