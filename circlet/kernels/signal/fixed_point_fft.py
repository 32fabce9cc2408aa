"""Real FFTs of int16 or int32 samples that reproduce every rounding of KISS FFT's fixed-point build.

The length is a power of two. Each stage divides by its radix, so both directions scale by 1 / length.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from circlet.ir import Array, DType, Value, concat, constant, pad


def _double_width(x: Value) -> Value:
    return x.cast(f"int{16 * x.dtype.itemsize}")


def _round_product(product: Value, dtype: DType) -> Value:
    """Round a double-width product of two fractions to a fraction of `dtype`, with ties rounded up."""
    fraction_bits = 8 * dtype.itemsize - 1
    return ((product + (1 << fraction_bits - 1)) >> fraction_bits).cast(dtype)


@dataclass(frozen=True)
class _Complex:
    real: Value
    imag: Value

    def __getitem__(self, key: Any) -> _Complex:
        return _Complex(self.real[key], self.imag[key])

    def __add__(self, other: _Complex) -> _Complex:
        return _Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: _Complex) -> _Complex:
        return _Complex(self.real - other.real, self.imag - other.imag)

    def __truediv__(self, divisor: int) -> _Complex:
        dtype = self.real.dtype
        reciprocal = np.iinfo(dtype).max // divisor
        return _Complex(*(_round_product(_double_width(part) * reciprocal, dtype) for part in self.parts))

    @property
    def parts(self) -> tuple[Value, Value]:
        return self.real, self.imag

    def conjugate(self) -> _Complex:
        return _Complex(self.real, -self.imag)

    def apply_twiddles(self, angles: Array) -> _Complex:
        """Multiply by exp(i * angles), with the twiddle factors rounded to the dtype."""
        dtype, (a, b) = self.real.dtype, map(_double_width, self.parts)
        c, d = (
            constant(np.floor(0.5 + np.iinfo(dtype).max * part), a.dtype)
            for part in (np.cos(angles), np.sin(angles))
        )
        return _Complex(_round_product(a * c - b * d, dtype), _round_product(a * d + b * c, dtype))

    def interleave_parts(self) -> Value:
        row_count, length = self.real.shape
        return concat([part[..., None] for part in self.parts], 2).reshape(row_count, 2 * length)


def _concat_bins(*segments: _Complex) -> _Complex:
    return _Complex(
        concat([segment.real for segment in segments], 1), concat([segment.imag for segment in segments], 1)
    )


def _compute_complex_fft(x: _Complex, sign: int) -> _Complex:
    """Transform x[rows, length]. `sign` is that of the exponent: -1 for forward and 1 for inverse.

    Between stages the layout is [rows, frequency, decimated subsequence], so no bit reversal is needed.
    """
    length = x.real.shape[1]
    x = x[:, None]
    while (bin_count := x.real.shape[1]) < length:
        radix = 2 if bin_count == 1 and length.bit_length() % 2 == 0 else 4
        width = length // (bin_count * radix)
        angles = sign * 2 * np.pi * (np.arange(bin_count)[:, None] * width) / length
        first, *others = (x[..., k * width : (k + 1) * width] / radix for k in range(radix))
        twiddled = [term.apply_twiddles(k * angles) for k, term in enumerate(others, 1)]
        if radix == 2:
            x = _concat_bins(first + twiddled[0], first - twiddled[0])
            continue
        even_sum, even_difference = first + twiddled[1], first - twiddled[1]
        odd_sum, odd_difference = twiddled[0] + twiddled[2], twiddled[0] - twiddled[2]
        real, imag = odd_difference.parts
        rotated = _Complex(-imag, real) if sign > 0 else _Complex(imag, -real)  # multiplied by sign * i
        x = _concat_bins(
            even_sum + odd_sum, even_difference + rotated, even_sum - odd_sum, even_difference - rotated
        )
    return x[..., 0]


def _combine_mirrored_bins(x: _Complex, half_length: int, sign: int) -> tuple[_Complex, _Complex]:
    """Return the sum and the twiddled difference of bins k and half_length - k, for k <= half_length / 2."""
    pair_count = half_length // 2
    low = x[:, 1 : pair_count + 1] / 2
    high = x[:, half_length - 1 : max(pair_count - 1, 0) : -1].conjugate() / 2
    angles = sign * np.pi * (np.arange(1, pair_count + 1) / half_length + 0.5)
    return low + high, (low - high).apply_twiddles(angles)


def compute_real_fft(samples: Value) -> Value:
    """Transform [rows, length] to [rows, length + 2], with interleaved real and imaginary parts."""
    packed_spectrum = _compute_complex_fft(_Complex(samples[:, ::2], samples[:, 1::2]), -1)
    sums, differences = _combine_mirrored_bins(packed_spectrum, samples.shape[1] // 2, -1)
    (a, b), (c, d) = sums.parts, differences.parts
    if samples.dtype == np.int16:  # C promotes int16 operands before it adds them, but not int32 operands
        a, b, c, d = map(_double_width, (a, b, c, d))
    low_real, low_imag, high_real, high_imag = (
        (doubled >> 1).cast(samples.dtype) for doubled in (a + c, b + d, a - c, d - b)
    )
    dc = packed_spectrum[:, :1] / 2  # it determines both the DC bin and the Nyquist bin
    real = concat([dc.real + dc.imag, low_real[:, :-1], high_real[:, ::-1], dc.real - dc.imag], 1)
    imag = pad(concat([low_imag[:, :-1], high_imag[:, ::-1]], 1), [(0, 0), (1, 1)])
    return _Complex(real, imag).interleave_parts()


def compute_inverse_real_fft(spectrum: Value) -> Value:
    """Transform [rows, length + 2] to [rows, length]."""
    bins = _Complex(spectrum[:, ::2], spectrum[:, 1::2])
    sums, differences = _combine_mirrored_bins(bins, spectrum.shape[1] // 2 - 1, 1)
    dc, nyquist = bins.real[:, :1], bins.real[:, -1:]
    packed_spectrum = _concat_bins(
        _Complex(dc + nyquist, dc - nyquist) / 2,
        (sums + differences)[:, :-1],
        (sums - differences).conjugate()[:, ::-1],
    )
    return _compute_complex_fft(packed_spectrum, 1).interleave_parts()
