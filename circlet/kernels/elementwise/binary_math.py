"""Binary operators that ignore quantization and have no fused activation, such as POW and MAXIMUM."""

import operator

import numpy as np

from circlet.ir import (
    Value,
    atan2,
    check_all,
    evaluate_sizes,
    floor,
    make_size_vector,
    maximum,
    minimum,
    power,
    where,
)
from circlet.ir.primitive import infer_broadcast_shape
from circlet.kernels.common.array_ops import promote_to_float32
from circlet.kernels.common.checks import require_same_type
from circlet.kernels.elementwise.binary import BinaryFunction
from circlet.kernels.node import Node
from circlet.kernels.registry import kernel
from circlet.kernels.type_groups import ALL_FLOAT_TYPES, BOOL, FLOAT32, INDEX_TYPES, NUMERIC_TYPES


def _floor_mod(dividend: Value, divisor: Value) -> Value:
    remainder = dividend % divisor
    return where(~remainder.equal(0) & ((remainder < 0) ^ (divisor < 0)), remainder + divisor, remainder)


def _floor_divide(dividend: Value, divisor: Value) -> Value:
    if dividend.dtype.kind == "f":
        # A float32 quotient could round up to the next integer.
        return floor(dividend.cast(np.float64) / divisor.cast(np.float64))
    quotient = dividend / divisor
    was_rounded_up = ~(quotient * divisor).equal(dividend) & ((dividend < 0) ^ (divisor < 0))
    return quotient - was_rounded_up.cast(dividend.dtype)


def _compute_integer_power(base: Value, exponent: Value) -> Value:
    """Exponentiate by squaring. Overflow wraps, as in all integer arithmetic."""
    exponent = check_all(exponent, exponent >= 0, "integer POW with a negative exponent")
    if exponent.data is None:
        bit_count = 8 * base.dtype.itemsize - 1
    else:
        bit_count = int(exponent.data.max(initial=0)).bit_length()
    result = where((exponent & 1) > 0, base, 1)
    for bit in range(1, bit_count):
        base = base * base
        result = where((exponent & (1 << bit)) > 0, result * base, result)
    return result


def _compute_power(base: Value, exponent: Value) -> Value:
    if base.dtype.kind != "f":
        return _compute_integer_power(base, exponent)
    if exponent.data is not None and exponent.size == 1 and exponent.data.item() in (2, 3):
        base = base.broadcast(infer_broadcast_shape(base, exponent))
        return base * base if exponent.data.item() == 2 else base * base * base
    return power(base, exponent)


_SIZE_DIVISIONS = {"FLOOR_DIV": operator.floordiv, "FLOOR_MOD": operator.mod}
# The operand order of `maximum` and `minimum` determines which operand's NaN propagates.
_BINARY_FUNCTIONS: dict[str, BinaryFunction] = {
    "ATAN2": atan2,
    "FLOOR_DIV": _floor_divide,
    "FLOOR_MOD": _floor_mod,
    "MAXIMUM": lambda a, b: maximum(b, a),
    "MINIMUM": lambda a, b: minimum(b, a),
    "POW": _compute_power,
    "STABLEHLO_ADD": lambda a, b: a | b if a.dtype == bool else a + b,
    "STABLEHLO_MULTIPLY": lambda a, b: a & b if a.dtype == bool else a * b,
    "STABLEHLO_MAXIMUM": maximum,
    "STABLEHLO_MINIMUM": minimum,
}


@kernel("ATAN2", dtypes=ALL_FLOAT_TYPES)
@kernel("POW", dtypes=FLOAT32 | INDEX_TYPES)
@kernel("FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM", dtypes=NUMERIC_TYPES)
@kernel(*(name for name in _BINARY_FUNCTIONS if name.startswith("STABLEHLO")), dtypes=NUMERIC_TYPES | BOOL)
def lower_binary_math(op: Node, lhs: Value, rhs: Value) -> Value:
    require_same_type(op, lhs, rhs)
    if op.name in _SIZE_DIVISIONS and lhs.data is None and rhs.data is not None and (rhs.data > 0).all():
        shape = infer_broadcast_shape(lhs, rhs)
        if (sizes := evaluate_sizes(lhs.broadcast(shape))) is not None:  # avoids a guard on each remainder
            divisors = np.broadcast_to(rhs.data, shape).ravel().tolist()
            results = list(map(_SIZE_DIVISIONS[op.name], sizes.flat, divisors, strict=True))
            return make_size_vector(results, lhs.dtype).reshape(*shape)
    return _BINARY_FUNCTIONS[op.name](promote_to_float32(lhs), promote_to_float32(rhs)).cast(lhs.dtype)
