"""Fourier transform operators, and the spectrogram and MFCC features. Floats are computed in float64."""

import math

import numpy as np

from circlet.errors import UnsupportedError
from circlet.ir import Array, Value, call_host, constant, dense, log, maximum, pad, sqrt
from circlet.kernels.common.checks import check_tensor_size, require_min_rank, require_rank
from circlet.kernels.common.custom_options import read_int_option
from circlet.kernels.common.operands import read_integer, read_sizes
from circlet.kernels.node import Node
from circlet.kernels.registry import ConstantOperand, kernel
from circlet.kernels.signal.fixed_point_fft import compute_inverse_real_fft, compute_real_fft
from circlet.kernels.type_groups import FLOAT32


@kernel("RFFT2D", dtypes=FLOAT32, host=True)
def rfft2d(op: Node, x: Value, fft_length: ConstantOperand) -> list[Value]:
    require_min_rank(op, x, 2)
    height, width = read_sizes(op, fft_length, "fft_length", 2)
    op.require(height and width, f"fft_length={[height, width]}: expected positive values")

    def compute_transform(values: Array) -> Array:
        rows = np.fft.rfft(values[..., :height, :].astype(np.float64), width)
        return rows if height == rows.shape[-2] == 1 else np.fft.fft(rows, height, -2)

    return call_host(
        compute_transform,
        [x],
        [((*x.shape[:-2], height, width // 2 + 1), np.complex64)],
        accepts_any_shape=True,
    )


@kernel("CUSTOM:SignalRfft", "CUSTOM:SignalIrfft", dtypes={"int16", "int32"})
@kernel("CUSTOM:SignalRfft", "CUSTOM:SignalIrfft", dtypes={"float32"}, host=True)
def signal_rfft_or_irfft(op: Node, x: Value) -> Value:
    """Transform the last axis. A spectrum has fft_length + 2 interleaved real and imaginary parts."""
    length, is_inverse = read_int_option(op, "fft_length", 4), op.name.endswith("Irfft")
    require_min_rank(op, x, 1)
    op.require(length % 2 == 0, f"option fft_length={length}: expected an even value")
    input_length = x.shape[-1]
    op.require(
        input_length == length + 2 if is_inverse else input_length <= length,
        f"input.shape={list(x.shape)}: expected a last dimension of "
        f"{length + 2 if is_inverse else f'at most {length}'} for fft_length={length}",
    )
    rows = x.reshape(math.prod(x.shape[:-1]), input_length)
    output_shape = (*x.shape[:-1], length if is_inverse else length + 2)

    def compute_float_transform(values: Array) -> Array:
        values = np.ascontiguousarray(values, np.float64)
        if is_inverse:
            return np.fft.irfft(values.view(np.complex128))
        return np.fft.rfft(values, length).view(np.float64)

    if x.dtype == np.float32:
        return call_host(compute_float_transform, [x], [(output_shape, np.float32)], accepts_any_shape=True)[
            0
        ]
    if length.bit_count() != 1:
        raise UnsupportedError(f"option fft_length={length}: expected a power of two for an integer FFT")
    if is_inverse:
        return compute_inverse_real_fft(rows).reshape(*output_shape)
    return compute_real_fft(pad(rows, [(0, 0), (0, length - input_length)])).reshape(*output_shape)


@kernel("CUSTOM:AudioSpectrogram", dtypes=FLOAT32, host=True)
def audio_spectrogram(op: Node, audio: Value) -> Value:
    """Convert audio[samples, channels] to [channels, frames, bins], with a periodic Hann window."""
    require_rank(op, audio, 2)
    window_size, stride = read_int_option(op, "window_size", 2), read_int_option(op, "stride", 1)
    fft_length = 1 << (window_size - 1).bit_length()
    frame_count = max((audio.shape[0] - window_size) // stride + 1, 0)
    output_shape = (audio.shape[1], frame_count, fft_length // 2 + 1)

    def compute_power_spectrum(samples: Array) -> Array:
        if len(samples) < window_size:
            return np.empty((samples.shape[1], 0, fft_length // 2 + 1))
        frames = np.lib.stride_tricks.sliding_window_view(samples.T, window_size, 1)[:, ::stride]
        spectrum = np.fft.rfft(frames * np.hanning(window_size + 1)[:-1], fft_length)
        return spectrum.real**2 + spectrum.imag**2

    [power_spectrum] = call_host(
        compute_power_spectrum, [audio], [(output_shape, np.float32)], accepts_any_shape=True
    )
    return power_spectrum if read_int_option(op, "magnitude_squared", default=0) else sqrt(power_spectrum)


def _compute_mel_weights(op: Node, bin_count: int, sample_rate: int, band_count: int) -> tuple[Array, slice]:
    """Return triangular filters [bands, used bins], evenly spaced on the mel scale, and the used bins."""
    low = read_int_option(op, "lower_frequency_limit")
    high = read_int_option(op, "upper_frequency_limit", low + 1)
    op.require(bin_count >= 2, f"the spectrogram has {bin_count} bins: expected at least 2")
    op.require(sample_rate > 0, f"sample_rate={sample_rate}: expected a positive value")
    hz_per_bin = 0.5 * sample_rate / (bin_count - 1)
    used_bins = slice(int(1.5 + low / hz_per_bin), int(high / hz_per_bin) + 1)
    op.require(
        used_bins.stop <= bin_count,
        f"option upper_frequency_limit={high} exceeds half of sample_rate={sample_rate}",
    )
    centers, spacing = np.linspace(np.log1p(low / 700), np.log1p(high / 700), band_count + 2, retstep=True)
    distances = np.log1p(np.arange(bin_count)[used_bins] * hz_per_bin / 700) - centers[1:-1, None]
    return np.maximum(1 - np.abs(distances) / spacing, 0), used_bins


@kernel("CUSTOM:Mfcc", dtypes=FLOAT32)
def mfcc(op: Node, power_spectrum: Value, sample_rate: ConstantOperand) -> Value:
    require_rank(op, power_spectrum, 3)
    bin_count = power_spectrum.shape[2]
    band_count = read_int_option(op, "filterbank_channel_count", 1)
    coefficient_count = read_int_option(op, "dct_coefficient_count", 1, band_count)
    check_tensor_size((band_count, max(coefficient_count, bin_count)), np.float64)  # the mel and DCT matrices
    weights, used_bins = _compute_mel_weights(
        op, bin_count, read_integer(op, sample_rate, "sample_rate"), band_count
    )
    energies = dense(sqrt(power_spectrum[..., used_bins].cast(np.float64)), constant(weights))
    angles = np.outer(np.arange(coefficient_count), np.arange(band_count) + 0.5) * np.pi / band_count
    dct_matrix = np.cos(angles) * np.sqrt(2 / band_count)
    return dense(log(maximum(energies, 1e-12)), constant(dct_matrix)).cast(np.float32)
