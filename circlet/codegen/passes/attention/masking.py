"""Finds the range of keys outside which a softmax is exactly zero.

Let the unmasked scores be at most 2^26 in magnitude, and let a row's mask have an entry of at least -2^20. A
key whose mask is at most -2^28 then lies over 2^27 below the row's maximum, so its exponential is 0. It
changes neither the maximum nor the sum, and it adds 0 to the output if its value is finite. All three
conditions are checked in each call, and no key is skipped unless they hold.
"""

import math
from typing import NamedTuple

import numpy as np

from circlet.codegen.passes.attention.cache_bounds import MagnitudeBounds
from circlet.codegen.passes.attention.matching import Attention
from circlet.codegen.passes.pattern_matching import match_constant_operand
from circlet.ir import Map, Reduce, Reshape, Select, Value, constant, where

_MAX_SCORE, _MIN_KEPT_MASK, _MAX_REMOVED_MASK = 2.0**26, -(2.0**20), -(2.0**28)
_MIN_SOFTMAX_SCALE, _MIN_CLAMP = 2.0**-10, 2.0**30
_BOUNDABLE_FUNCTIONS = (Map("add"), Map("sub"), Map("mul"), Map("tanh"))


class MaskedSoftmax(NamedTuple):
    masked: Value  # scores + mask, or a selection between the scores and a constant
    scores: Value
    mask: Value  # a side input: additive, or the condition of the selection
    mask_values: tuple[float, float] | None = (
        None  # what the condition adds if it is true, and if it is false
    )


def _strip_reshapes(value: Value) -> Value:
    while isinstance(value.primitive, Reshape):
        value = value.operands[0]
    return value


def _strip_clamps(value: Value) -> Value:
    """Skip reshapes, and clamps beyond every threshold here, such as ADD's to the finite floats."""
    value = _strip_reshapes(value)
    for function, sign in (("min", 1), ("max", -1)):
        if (match := match_constant_operand(value, function)) and (sign * match[1] >= _MIN_CLAMP).all():
            return _strip_clamps(match[0])
    return value


def _match_operands(value: Value, primitive: object) -> list[Value]:
    value = _strip_reshapes(value)
    return list(map(_strip_reshapes, value.operands)) if value.primitive == primitive else []


def _is_reduction_of(value: Value, kind: str, x: Value) -> bool:
    primitive = value.primitive
    return (
        isinstance(primitive, Reduce) and primitive.kind == kind and _strip_reshapes(value.operands[0]) is x
    )


def _match_softmax_input(probabilities: Value) -> Value | None:
    """Return x if `probabilities` is e / sum(e), where e = exp((x - max(x)) * scale)."""
    match _match_operands(probabilities, Map("div")), _match_operands(probabilities, Map("mul")):
        case [exponentials, total], _:
            pass
        case _, [exponentials, reciprocal] if operands := _match_operands(reciprocal, Map("div")):
            one, total = operands
            if one.data is None or one.size != 1 or one.data != 1:
                return None
        case _:
            return None
    if not _is_reduction_of(total, "sum", exponentials) or exponentials.primitive != Map("exp"):
        return None
    differences = _strip_reshapes(exponentials.operands[0])
    if (scaled := match_constant_operand(differences, "mul")) and scaled[1].size == 1:
        differences = scaled[0] if _MIN_SOFTMAX_SCALE <= scaled[1].item() < math.inf else differences
    match _match_operands(differences, Map("sub")):
        case [x, largest] if _is_reduction_of(largest, "max", x):
            return _strip_clamps(x)
    return None


def match_masked_softmax(attention: Attention) -> MaskedSoftmax | None:
    masked, inside = _match_softmax_input(attention.region[-1]), {attention.scores, *attention.region}
    if masked is None or masked not in attention.region:
        return None
    match masked.primitive, sorted(masked.operands, key=lambda operand: operand not in inside):
        case Map("add"), [scores, mask] if mask not in inside:
            softmax = MaskedSoftmax(masked, scores, mask)
        case Select(), [scores, mask, fill] if mask is masked.operands[0] and mask not in inside:
            if fill.data is None or fill.size != 1:
                return None
            mask_values = (0, fill.data.item()) if scores is masked.operands[1] else (fill.data.item(), 0)
            softmax = MaskedSoftmax(masked, scores, mask, mask_values)
        case _:
            return None
    has_key_axis = softmax.mask.shape[-1:] == attention.scores.shape[3:]
    return softmax if has_key_axis and _is_boundable(softmax.scores, attention) else None


def _is_boundable(value: Value, attention: Attention) -> bool:
    if value not in attention.region or (value := _strip_clamps(value)) not in attention.region:
        return True
    is_supported = value.primitive in _BOUNDABLE_FUNCTIONS
    if (divisor := match_constant_operand(value, "div")) and divisor[1].size == 1:
        is_supported = True
    return is_supported and all(_is_boundable(operand, attention) for operand in value.operands)


def _bound_scores(value: Value, attention: Attention, bounds: MagnitudeBounds) -> Value:
    value = _strip_clamps(value) if value in attention.region else value
    if value is attention.scores:
        return (
            bounds.get_bound(attention.queries)
            * bounds.get_bound(attention.keys)
            * attention.queries.shape[3]
        )
    if value not in attention.region:
        return bounds.get_bound(value)
    first, *others = (_bound_scores(operand, attention, bounds) for operand in value.operands)
    first = first * 2 * 0.5  # overflows wherever rounding could make the operand overflow
    match value.primitive:
        case Map("add" | "sub"):
            return first + others[0]
        case Map("mul"):
            return first * others[0]
        case Map("div"):
            return first / others[0]
    return first


def can_skip_keys(softmax: MaskedSoftmax, attention: Attention, bounds: MagnitudeBounds) -> Value:
    """Return a boolean scalar: whether the scores are small enough, and the values are finite."""
    has_small_scores = _bound_scores(softmax.scores, attention, bounds) <= _MAX_SCORE
    return has_small_scores & (bounds.get_bound(attention.values) < math.inf)


def compute_kept_range(mask: Value, mask_values: tuple[float, float] | None) -> tuple[Value, Value]:
    """Return the first and the last key that each row of `mask` keeps, with a last axis of size 1."""
    if mask_values:
        mask = where(mask, constant(mask_values[0], np.float32), mask_values[1])
    key_count = mask.shape[-1]
    indices, is_removed = constant(np.arange(key_count, dtype=np.int32)), mask <= _MAX_REMOVED_MASK
    has_kept_key = mask.max(-1, keepdims=True) >= _MIN_KEPT_MASK
    first = where(is_removed, key_count, indices).min(-1, keepdims=True)
    last = where(is_removed, -1, indices).max(-1, keepdims=True)
    return where(has_kept_key, first, 0), where(has_kept_key, last, key_count - 1)
