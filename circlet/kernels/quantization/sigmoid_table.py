"""The reference's int16 logistic and tanh, which interpolate in one 256-entry table.

The argument of both is `x * multiplier / 2^shift` in units of 1 / (3 * 4096). The result is Q0.15.
"""

import numpy as np

from circlet.ir import Value, constant, minimum, where

# The table holds round(65536 * logistic(i / 24)), plus 1 at these indices.
_INCREMENTED_INDICES = (
    4, 8, 12, 14, 15, 16, 17, 19, 20, 21, 22, 25, 27, 28, 29, 30, 31, 33, 34, 35, 37, 39, 40, 41, 43,
    44, 45, 46, 49, 50, 54, 62, 63, 64, 66, 82, 86, 93, 100, 103, 112, 116, 135, 255,
)  # fmt: skip


def _scale_input(x: Value, multiplier: int, shift: int) -> Value:
    if multiplier == 0:  # the reference's encoding of the input scale 2^(shift - 12)
        multiplier, shift = 3 << shift, 0
    return (x.cast(np.int32) * multiplier + (1 << shift >> 1)) >> shift


def _interpolate_sigmoid(magnitude: Value, fraction_bits: int, saturation_value: int) -> Value:
    """Interpolate the table at `magnitude`. It and the result have `fraction_bits` fractional bits."""
    table = np.rint(65536 / (1 + np.exp(np.arange(256) / -24))).astype(np.int32)
    table[list(_INCREMENTED_INDICES)] += 1
    bases, slopes = [*(table[:-1] << fraction_bits), saturation_value], [*np.diff(table), 0]
    index = minimum(magnitude >> fraction_bits, 255).cast(np.uint8)
    base, slope = (constant(column, np.int32).take(index) for column in (bases, slopes))
    return base + slope * (magnitude & (1 << fraction_bits) - 1)


def logistic_int16(x: Value, multiplier: int, shift: int) -> Value:
    argument = _scale_input(x, multiplier, shift)
    result_if_positive = _interpolate_sigmoid(abs(argument), 9, 0x7FFF << 10)
    result = where(argument >= 0, result_if_positive, (1 << 25) - 1 - result_if_positive)
    return ((result + (1 << 9)) >> 10).cast(np.int16)


def tanh_int16(x: Value, multiplier: int, shift: int) -> Value:
    """Compute tanh(x) as 2 * logistic(2x) - 1."""
    argument = _scale_input(x, multiplier, shift)
    result_if_positive = _interpolate_sigmoid(abs(argument), 8, 0xFFFF << 8) - (1 << 23)
    result = where(argument >= 0, result_if_positive, -1 - result_if_positive)
    return ((result + (1 << 7)) >> 8).cast(np.int16)
