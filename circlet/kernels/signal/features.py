"""tflite-micro's Signal operators that extract features from an audio frame, in its integer arithmetic."""

import math

import numpy as np

from circlet.ir import Value, constant, leading_zeros, maximum, minimum, pad, sqrt, where
from circlet.kernels.common.array_ops import saturate_to_int16
from circlet.kernels.common.checks import check_tensor_size, require_dtype, require_rank, require_shape
from circlet.kernels.common.custom_options import read_int_option
from circlet.kernels.common.operands import read_sizes
from circlet.kernels.node import Node
from circlet.kernels.registry import ConstantOperand, kernel


def _require_vector(op: Node, x: Value, dtype: str, name: str) -> None:
    require_rank(op, x, 1, name)
    require_dtype(op, x, dtype, name)


def _compute_bit_length(x: Value) -> Value:
    return (32 - leading_zeros(x)).cast(np.int32)


def _extract_fraction_bits(x: Value, bit_count: int) -> Value:
    """Return the `bit_count` bits below the highest set bit of a uint32, as int32."""
    return ((x << leading_zeros(x)) >> (31 - bit_count)).cast(np.int32) & ((1 << bit_count) - 1)


@kernel("CUSTOM:SignalWindow", dtypes={"int16"})
def signal_window(op: Node, x: Value, weights: Value) -> Value:
    _require_vector(op, weights, "int16", "weights")
    op.require(
        weights.size and x.size % weights.size == 0,
        f"weights.size={weights.size}: expected a divisor of input.size={x.size}",
    )
    product = x.reshape(-1, weights.size).cast(np.int32) * weights.cast(np.int32)
    return saturate_to_int16(product >> read_int_option(op, "shift", 0, 31)).cast(np.int16).reshape(*x.shape)


@kernel("CUSTOM:SignalFftAutoScale", dtypes={"int16"})
def signal_fft_auto_scale(op: Node, x: Value) -> list[Value]:
    """Shift the samples left until the peak uses 15 bits. Return the shifted samples and the shift."""
    require_rank(op, x, 1)
    samples, indices = x.cast(np.int32), constant(np.arange(x.size, dtype=np.int32))
    # The reference's running maximum overflows at -32768. That discards all earlier samples, and the
    # increasing run of negative samples that follows.
    overflow_index = where(samples.equal(-32768), indices, -1).max()
    is_increasing_negative = (samples > pad(samples, [(1, 0)])[:-1]) & (samples < 0)
    start_index = where((indices > overflow_index) & ~is_increasing_negative, indices, x.size).min()
    peak = where(indices >= start_index, abs(samples), 0).max()
    shift = where(peak > 0, 15 - _compute_bit_length(peak), 0)
    return [(samples << shift).cast(np.int16), shift]


@kernel("CUSTOM:SignalEnergy", dtypes={"int16"})
def signal_energy(op: Node, spectrum: Value) -> Value:
    require_rank(op, spectrum, 1)
    bin_count = spectrum.size // 2
    end = read_int_option(op, "end_index", 0, bin_count)
    start = read_int_option(op, "start_index", 0, end)
    real, imag = (spectrum[2 * start + offset : 2 * end : 2].cast(np.int32) for offset in (0, 1))
    return pad((real * real + imag * imag).cast(np.uint32), [(start, bin_count - end)])


@kernel("CUSTOM:SignalFilterBank", dtypes={"uint32"})
def signal_filter_bank(
    op: Node,
    x: Value,
    falling_weights: ConstantOperand,
    rising_weights: ConstantOperand,
    *band_operands: ConstantOperand,
) -> Value:
    """Apply triangular filters. Each band of bins is one filter's falling edge and the next's rising edge.

    `band_operands` hold the first bin, the first weight index and the width of each band.
    """
    require_rank(op, x, 1)
    op.require(len(band_operands) == 3, f"expected 6 inputs, got {3 + len(band_operands)}")
    require_dtype(op, falling_weights, "int16", "weights")
    require_dtype(op, rising_weights, "int16", "unweights")
    channel_count = read_int_option(op, "num_channels")
    names = "channel_frequency_starts", "channel_weight_starts", "channel_widths"
    columns = [
        read_sizes(op, operand, name, channel_count + 1)
        for name, operand in zip(names, band_operands, strict=True)
    ]
    check_tensor_size((channel_count + 2, x.size), np.int64)
    matrix = np.zeros((channel_count + 2, x.size), np.int64)
    weight_count = min(falling_weights.size, rising_weights.size)
    for band, (first_bin, first_weight, width) in enumerate(zip(*columns, strict=True)):
        end_bin, end_weight = first_bin + width, first_weight + width
        op.require(
            end_bin <= x.size and end_weight <= weight_count,
            f"band {band} needs {end_bin} bins and {end_weight} weights, got {x.size} and {weight_count}",
        )
        for row, weights in ((band, falling_weights), (band + 1, rising_weights)):
            matrix[row, first_bin:end_bin] += weights.reshape(-1)[first_weight:end_weight]
    return (x.cast(np.int64) * matrix[1:-1]).sum(1).cast(np.uint64)


@kernel("CUSTOM:SignalFilterBankSquareRoot", dtypes={"uint64"})
def signal_filter_bank_square_root(op: Node, x: Value, shift: Value) -> Value:
    """Return round(sqrt(x)) >> shift. The root saturates at 16 bits if x < 2^32, and else at 32 bits."""
    require_dtype(op, shift, "int32", "shift")
    max_root = where(x > 0xFFFFFFFF, constant(0xFFFFFFFF, np.uint64), 0xFFFF)
    root = minimum(sqrt(x.cast(np.float64)).cast(np.uint64), max_root)
    root = minimum(root + (x > root * root + root).cast(np.uint64), max_root)
    return root.cast(np.uint32) >> (shift.reshape().cast(np.uint32) & 31)


@kernel("CUSTOM:SignalFilterBankSpectralSubtraction", dtypes={"uint32"})
def signal_spectral_subtraction(op: Node, x: Value) -> list[Value]:
    """Subtract an exponential moving average of the input. Return the result and that noise estimate."""
    require_shape(op, x, [read_int_option(op, "num_channels")], "input")
    smoothing_bits = read_int_option(op, "smoothing_bits", 0, 31)
    coefficient_bits = read_int_option(op, "spectral_subtraction_bits", 0, 63)

    def apply_coefficient(values: Value, name: str) -> Value:
        """Multiply even channels by the option `name`, and odd channels by `alternate_<name>`."""
        pair = np.array([read_int_option(op, name), read_int_option(op, "alternate_" + name)], np.uint64)
        return values.cast(np.uint64) * np.resize(pair, x.size)

    signal = x << smoothing_bits
    previous_noise = op.context.read_state("noise", np.zeros(x.size, np.uint32))
    smoothed = apply_coefficient(signal, "smoothing") + apply_coefficient(
        previous_noise, "one_minus_smoothing"
    )
    noise = (smoothed >> coefficient_bits).cast(np.uint32)
    clamped_noise = minimum(noise, signal)
    if read_int_option(op, "clamping"):
        noise = clamped_noise
    op.context.write_state("noise", noise)
    scaled_floor = x.cast(np.uint64) * read_int_option(op, "min_signal_remaining")
    signal_floor = (scaled_floor >> coefficient_bits).cast(np.uint32)
    return [maximum((signal - clamped_noise) >> smoothing_bits, signal_floor), noise]


@kernel("CUSTOM:SignalPCAN", dtypes={"uint32"})
def signal_pcan(op: Node, x: Value, noise: Value, gain_table: Value) -> Value:
    """Apply per-channel amplitude normalization.

    `gain_table` holds the gains for noise 0 to 2, then three quadratic coefficients per octave of the noise.
    """
    _require_vector(op, noise, "uint32", "noise_estimate")
    _require_vector(op, gain_table, "int16", "gain_table")
    require_shape(op, x, noise.shape, "input")
    is_direct_lookup, fraction = noise <= 2, _extract_fraction_bits(noise, 10)
    table_index = where(is_direct_lookup, noise.cast(np.int32), 4 * _compute_bit_length(noise) - 6)
    base, linear, quadratic = (gain_table.cast(np.int32).take(table_index + offset) for offset in range(3))
    delta = ((((quadratic * fraction) >> 5) + (linear << 5)) * fraction + (1 << 14)) >> 15
    gain = where(is_direct_lookup, base, base + delta).cast(np.int16).cast(np.uint32)
    product = x.cast(np.uint64) * gain.cast(np.uint64)
    snr = (product >> read_int_option(op, "snr_shift", 0, 63)).cast(np.uint32)
    return where(snr < 2 << 12, (snr * snr) >> 20, (snr >> 6) - 64)


@kernel("CUSTOM:SignalFilterBankLog", dtypes={"uint32"})
def signal_filter_bank_log(op: Node, x: Value) -> Value:
    """Return the scaled natural logarithm, derived from log2 with 16 fractional bits.

    For a fraction f, log2(1 + f) is f plus a correction that is interpolated in a table of 128 segments.
    """
    x = x << read_int_option(op, "input_correction_bits", 0, 31)
    knots = np.arange(129) / 128
    corrections = np.round((np.log2(1 + knots) - knots) * 65536).astype(np.int32)
    fraction = _extract_fraction_bits(x, 16)
    base, slope = (constant(column).take(fraction >> 9) for column in (corrections, np.diff(corrections)))
    log2 = ((_compute_bit_length(x) - 1) << 16) + fraction + base + ((slope * (fraction & 511)) >> 16)
    natural_log = ((log2.cast(np.int64) * round(math.log(2) * 65536) + 32768) >> 16).cast(np.uint32)
    scaled = (natural_log * read_int_option(op, "output_scale") + 32768) >> 16
    return where(x > 1, minimum(scaled, 32767), 0).cast(np.int16)
