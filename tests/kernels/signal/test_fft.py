"""RFFT2D, AudioSpectrogram, Mfcc, and the FFTs of tflite-micro's signal library."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

from tests.kernels.signal.models import TFLITE_TYPE_CODES, check_signal_operator
from tests.support import (
    check_operator,
    constant_tensor,
    make_random_array,
)


@pytest.mark.parametrize(
    ("shape", "fft_lengths"),
    [((3, 1, 16), (1, 16)), ((4, 4), (4, 4)), ((2, 3, 5), (8, 16)), ((2, 9, 11), (4, 8))],
)
def test_rfft2d_crops_and_pads_input_to_fft_lengths(shape, fft_lengths):
    check_operator("RFFT2D", [make_random_array(shape), constant_tensor(fft_lengths)], "complex64")


@pytest.mark.parametrize(("window_size", "stride", "squared"), [(64, 16, True), (50, 70, False)])
def test_audio_spectrogram_matches_reference(window_size, stride, squared):
    options = flexbuffers.Dumps({"window_size": window_size, "stride": stride, "magnitude_squared": squared})
    check_operator("CUSTOM:AudioSpectrogram", [make_random_array((300, 2))], custom_options=options)


@pytest.mark.parametrize(("sample_rate", "upper_frequency"), [(16000, 4000), (22050, 7600)])
def test_mfcc_matches_reference(sample_rate, upper_frequency):
    options = {
        "upper_frequency_limit": upper_frequency,
        "lower_frequency_limit": 20,
        "filterbank_channel_count": 40,
        "dct_coefficient_count": 13,
    }
    spectrogram = make_random_array((2, 3, 257), low=0, high=50)
    check_operator(
        "CUSTOM:Mfcc",
        [spectrogram, constant_tensor(np.int32([sample_rate]))],
        custom_options=flexbuffers.Dumps(options),
    )


@pytest.mark.parametrize("dtype", TFLITE_TYPE_CODES)
@pytest.mark.parametrize("fft_length", [4, 64, 512])
def test_rfft_and_irfft_match_reference(dtype, fft_length):
    bounds = (-(2**31), 2**31 - 1) if dtype == "int32" else ()
    samples, spectrum = (
        make_random_array((2, size), dtype, 1, *bounds) for size in (fft_length - 1, fft_length + 2)
    )
    options = {"T": TFLITE_TYPE_CODES[dtype], "fft_length": fft_length}
    check_signal_operator("Rfft", [samples], [(dtype, spectrum.shape)], **options)
    check_signal_operator("Irfft", [spectrum], [(dtype, (2, fft_length))], **options)
