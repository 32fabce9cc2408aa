"""Fixed-point functions that match those of the reference kernels, which derive from gemmlowp.

A value is an int32 or int16 with `integer_bits` bits between the sign and the binary point. Unless stated
otherwise, a result has no integer bits (Q0.31 or Q0.15), and the type's maximum represents 1.
"""

import math

import numpy as np

from circlet.ir import Value, constant, leading_zeros, maximum, minimum, rescale_fixed_point, where


def _count_value_bits(x: Value) -> int:
    """Return the number of bits of `x` without the sign."""
    return 8 * x.dtype.itemsize - 1


def _get_type_max(x: Value) -> int:
    return (1 << _count_value_bits(x)) - 1


def _make_constant(real: float, like: Value, integer_bits: int = 0) -> Value:
    """Return `real` in the dtype of `like`. An int16 constant is rounded from the int32 one."""
    int32_constant = constant(round(real * 2 ** (31 - integer_bits)), np.int32)
    return rounding_right_shift(int32_constant, 31 - _count_value_bits(like)).cast(like.dtype)


def multiply(a: Value, b: Value | int) -> Value:
    """Return the high half of 2 * a * b, with ties rounded up (SaturatingRoundingDoublingHighMul).

    The integer bits of the result are the sum of those of the factors.
    """
    if a.dtype == np.int32:
        return rescale_fixed_point(a, b, 0)
    product = a.cast(np.int32) * (b.cast(np.int32) if isinstance(b, Value) else b)
    return minimum((product + (1 << 14)) >> 15, _get_type_max(a)).cast(a.dtype)


def rounding_right_shift(x: Value, amount: Value | int) -> Value:
    """Return x / 2^amount, with ties rounded away from zero (RoundingDivideByPOT)."""
    if not isinstance(amount, Value):
        amount = constant(min(amount, _count_value_bits(x)), x.dtype)
    mask = (1 << amount) - 1
    threshold = (mask >> 1) + (x < 0).cast(x.dtype)
    return (x >> amount) + ((x & mask) > threshold).cast(x.dtype)


def saturating_left_shift(x: Value, amount: int) -> Value:
    """Return x * 2^amount, saturated to the range of the dtype."""
    limit = _get_type_max(x) >> amount
    return where(x > limit, _get_type_max(x), maximum(x, -limit - 1) << amount)


def _compute_exp_near_zero(a: Value) -> Value:
    """Return exp(a) for `a` in [-1/4, 0), from the fourth-order Taylor polynomial at -1/8."""
    constant_term = _make_constant(math.exp(-1 / 8), a)
    x = a + _make_constant(1 / 8, a)
    x2 = multiply(x, x)
    # x + x^2/2 + x^3/6 + x^4/24 = x + (x^2 + (x^4/4 + x^3) / 3) / 2
    high_order_terms = multiply(
        rounding_right_shift(multiply(x2, x2), 2) + multiply(x2, x), _make_constant(1 / 3, a)
    )
    delta = multiply(x + rounding_right_shift(high_order_terms + x2, 1), constant_term)
    return constant_term + minimum(delta, _get_type_max(a) - constant_term)


def exp_negative(a: Value, integer_bits: int) -> Value:
    """Return exp(a) for a <= 0.

    `a` is split into a remainder in [-1/4, 0), which a polynomial handles, and a multiple of 1/4. Each set
    bit 2^k of that multiple contributes the constant factor exp(-2^k).
    """
    fraction_bits = _count_value_bits(a) - integer_bits
    quarter = 1 << fraction_bits - 2
    remainder = (a & quarter - 1) - quarter
    quarters = remainder - a
    result = _compute_exp_near_zero(remainder << integer_bits)
    for exponent in range(-2, min(integer_bits, 5)):
        factor = _make_constant(math.exp(-(2.0**exponent)), a)
        is_bit_clear = (quarters & 1 << fraction_bits + exponent).equal(0)
        result = where(is_bit_clear, result, multiply(result, factor))
    if integer_bits > 5:
        result = where(a < -(32 << fraction_bits), 0, result)
    return where(a.equal(0), _get_type_max(a), result)


def _compute_two_over_one_plus(a: Value) -> Value:
    """Return 2 / (1 + a) with two integer bits for `a` in [0, 1], by three Newton-Raphson iterations."""
    half_denominator = (a >> 1) + _make_constant(1 / 2, a)
    x = _make_constant(48 / 17, a, 2) + multiply(half_denominator, _make_constant(-32 / 17, a, 2))
    for _ in range(3):
        error = _make_constant(1, a, 2) - multiply(half_denominator, x)
        x = x + saturating_left_shift(multiply(x, error), 2)
    return x


def _compute_inverse_of_one_plus(a: Value) -> Value:
    """Return 1 / (1 + a) for `a` in [0, 1]."""
    return saturating_left_shift(_compute_two_over_one_plus(a), 1)


def reciprocal(x: Value, integer_bits: int) -> tuple[Value, Value]:
    """Return (fraction, shift) with 1 / x = fraction / 2^shift, for a positive int32 `x`."""
    headroom = leading_zeros(x)
    return _compute_inverse_of_one_plus((x << headroom) & _get_type_max(x)), integer_bits - headroom


def logistic(a: Value, integer_bits: int) -> Value:
    result_if_positive = _compute_inverse_of_one_plus(exp_negative(-abs(a), integer_bits))
    return where(
        a > 0,
        result_if_positive,
        where(a < 0, _get_type_max(a) - result_if_positive, _make_constant(1 / 2, a)),
    )


def tanh(a: Value, integer_bits: int) -> Value:
    # tanh(|a|) = 2 / (1 + exp(-2|a|)) - 1. One more integer bit doubles the argument.
    quotient = _compute_two_over_one_plus(exp_negative(-abs(a), integer_bits + 1))
    magnitude = saturating_left_shift(quotient - _make_constant(1, a, 2), 2)
    return where(a > 0, magnitude, where(a < 0, -magnitude, 0))


def compute_inverse_sqrt(x: Value) -> tuple[Value, Value]:
    """Return (mantissa, exponent) of 1 / sqrt(x) for `rescale_fixed_point`. An int32 below 1 counts as 1."""
    bit_pairs = ((leading_zeros(maximum(x, 2)) - 1) >> 1) - 1  # normalizes x into [2^27, 2^29)
    half_input = rounding_right_shift(where(bit_pairs < 0, x >> 2, x << bit_pairs * 2) >> 1, 1)
    estimate = _make_constant(1, x, 3)
    for _ in range(5):  # Newton-Raphson: y = 1.5 * y - x / 2 * y^3
        cube = saturating_left_shift(multiply(multiply(estimate, estimate), estimate), 6)
        difference = multiply(estimate, _make_constant(1.5, x, 3)) - multiply(half_input, cube)
        estimate = saturating_left_shift(difference, 3)
    mantissa = multiply(estimate, _make_constant(math.sqrt(1 / 2), x)) << maximum(bit_pairs - 11, 0)
    return where(x > 1, mantissa, _get_type_max(x)), where(x > 1, minimum(bit_pairs - 11, 0), 0)


def log(x: Value, integer_bits: int) -> Value:
    """Return the natural logarithm, with five integer bits, of an int32 that represents at least 1."""
    sqrt_half, fourth_root = _make_constant(0.5**0.5, x), 2**0.25
    # x = r * 2^exponent, where r is within a factor of sqrt(2) of 2^(-1/4). `exponent` has six integer bits.
    headroom, scaled_headroom = leading_zeros(x) - 1, leading_zeros(multiply(x, sqrt_half)) - 1
    shifted = where(scaled_headroom > headroom, _get_type_max(x), x << scaled_headroom)
    r = minimum(saturating_left_shift(multiply(x << headroom, sqrt_half), 1), shifted)
    exponent = maximum((integer_bits - headroom) * 4 - 3, (integer_bits - scaled_headroom) * 4 - 1) << 23
    # A rational approximation of log(r * 2^(1/4)).
    center = _make_constant(1 / fourth_root, x)
    mean = ((r.cast(np.int64) + center.cast(np.int64) + 1) >> 1).cast(np.int32)
    q = (r - center) * 2
    q2 = multiply(q, q)
    numerator = multiply(q, r) + multiply(multiply(q, q2), _make_constant(11 / 240 * fourth_root, x))
    polynomial = _make_constant(2 / fourth_root - fourth_root, x) + q
    polynomial = polynomial + multiply(q2, _make_constant(fourth_root / 20, x))
    denominator_minus_one = multiply(mean, polynomial) + multiply(q, _make_constant(fourth_root / 4, x))
    inverse_denominator = _compute_inverse_of_one_plus(denominator_minus_one)
    exponent_term = multiply(exponent, _make_constant(math.log(2), x))
    fraction_term = multiply(rounding_right_shift(numerator, 6), inverse_denominator)
    return saturating_left_shift(exponent_term + fraction_term, 1)


def compute_input_radius(integer_bits: int, exponent: int) -> int:
    """Return the largest input magnitude that a multiplier with `exponent` keeps within `integer_bits`."""
    return math.floor((2**integer_bits - 1) * 2.0 ** (31 - integer_bits - exponent))
