"""Bit-level building blocks that several passes emit."""

import numpy as np

from circlet.codegen.lowered_ops import UncheckedShift
from circlet.ir import Value, apply, constant


def shift_unchecked(direction: str, x: Value, amount: Value | int) -> Value:
    """Shift `x` by an `amount` that is known to be in 0..bits-1."""
    amount = amount.cast(x.dtype) if isinstance(amount, Value) else constant(amount, x.dtype)
    return apply(UncheckedShift(direction), x, amount)


def copy_sign(magnitude: Value, x: Value) -> Value:
    """Return the non-negative float `magnitude` with the sign of `x`."""
    unsigned = np.dtype(f"u{x.dtype.itemsize}")
    sign_mask = 1 << (8 * unsigned.itemsize - 1)
    return ((x.bitcast(unsigned) & sign_mask) | magnitude.bitcast(unsigned)).bitcast(x.dtype)
