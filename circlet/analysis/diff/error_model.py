"""Estimates the rounding error that another runtime may make in each float primitive.

The error is scaled to the operands: that of a sum is proportional to the magnitudes of its terms, even if
they cancel. docs/diff.md tabulates the formulas.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from circlet.ir import (
    Array,
    BlockwiseMatmul,
    Cast,
    Contraction,
    Gather,
    Map,
    Reduce,
    ReduceWindow,
    Value,
    WindowGeometry,
)

# Errors, in units of the type's epsilon.
_ARITHMETIC_ERROR = 2
_FUNCTION_ERROR = 8
_BACKWARD_ERROR = 64

_ARITHMETIC_FUNCTIONS = ("add", "sub", "mul", "div", "sqrt")
_APPROXIMATED_FUNCTIONS = ("exp", "expm1", "log", "tanh", "erf", "erfc", "sin", "cos", "pow", "atan2")
_LOGISTIC_TAIL = 1.3e-4  # logistic(-9); below it the reference returns exp(x), which is larger by the square
_MAX_EXACT_MAGNITUDE = 2**16


def is_inexact(dtype: np.dtype[Any]) -> bool:
    """Return whether `dtype` is a float or complex type, including bfloat16."""
    return dtype.kind in "fc" or dtype == ml_dtypes.bfloat16


def get_epsilon(dtype: np.dtype[Any]) -> float:
    return float(ml_dtypes.finfo(dtype).eps)


def estimate_backward_error(array: Array) -> Array:
    """Return the input error that stands in for the rounding inside a function that has no primitives."""
    return np.abs(array) * (_BACKWARD_ERROR * get_epsilon(array.dtype))


@dataclass
class ErrorModel:
    """The rounding errors of one model's primitives."""

    storage_epsilon: float  # of the model's narrowest float type, in which a runtime may compute
    resize_locations: tuple[str, ...] = ()  # the source locations of the RESIZE_BILINEAR operators

    def estimate_error(self, value: Value, result: Array, operands: Sequence[Array]) -> Array | None:
        """Return the largest plausible error of each element of `result`, or None if `value` is exact."""
        epsilon = get_epsilon(result.dtype)
        match value.primitive:
            case Map(function) if function in _ARITHMETIC_FUNCTIONS:
                relative_error = max(_ARITHMETIC_ERROR * epsilon, self.storage_epsilon / 2)
                terms = operands if function in ("add", "sub") else [result]
                error = sum((np.abs(term) * relative_error for term in terms), np.zeros(()))
                is_exact = _has_exact_arithmetic(result)
                for operand in operands:
                    is_exact = is_exact & _has_exact_arithmetic(operand)
                if _is_logistic(value):
                    error = error + np.where(np.abs(result) < _LOGISTIC_TAIL, result * result, 0)
                return np.where(is_exact, 0, error)
            case Map(function) if function in _APPROXIMATED_FUNCTIONS:
                return _compute_error_scale(function, operands[0], result) * (_FUNCTION_ERROR * epsilon)
            case Contraction() | ReduceWindow("dot" | "sum") | Reduce("sum") as primitive:
                return self._estimate_sum_error(primitive, result, operands)
            case BlockwiseMatmul() as primitive:
                x, zero_points, weights, *scales = operands
                centered = np.abs(x.astype(np.int16) - zero_points), np.zeros_like(zero_points)
                magnitudes = primitive.evaluate(
                    *centered, np.abs(weights, dtype=np.int16), *map(np.abs, scales)
                )
                return magnitudes * (epsilon * (4 + math.sqrt(scales[0].shape[1])))
            case Reduce("prod"):
                return np.abs(result) * (epsilon * (4 + math.sqrt(operands[0].size / result.size)))
            # The location of an inlined operator is prefixed with those of its callers.
            case Gather(axis) if value.source_location.endswith(self.resize_locations):
                # A source coordinate's rounding error is proportional to its size, and shifts the weights.
                magnitudes = np.abs(np.nan_to_num(operands[0], posinf=0, neginf=0))
                return magnitudes.max(axis, keepdims=True) * (epsilon * magnitudes.shape[axis])
            case Cast() if is_inexact(operands[0].dtype) and get_epsilon(operands[0].dtype) < epsilon:
                return np.where(result == operands[0], 0, np.abs(result) * epsilon)
        return None

    def _estimate_sum_error(
        self, primitive: Contraction | ReduceWindow | Reduce, result: Array, operands: Sequence[Array]
    ) -> Array:
        """Return the error of a sum of n terms.

        Errors of random sign grow as sqrt(n) * sum(|term|). Those of equal terms have equal signs, and grow
        as n * |result|; for a `Reduce`, a sequential sum measures that part directly.
        """
        magnitudes = [np.abs(operand) for operand in operands]
        if isinstance(primitive, Contraction):
            input_magnitudes, weight_magnitudes = magnitudes
            term_count = math.prod(weight_magnitudes.shape[2:])
            # Winograd's transforms multiply each input of a window by every tap, so use the largest tap.
            window_sum = ReduceWindow("sum", primitive.geometry, input_magnitudes.dtype)
            magnitudes = [window_sum.evaluate(input_magnitudes), weight_magnitudes.max((2, 3), keepdims=True)]
            primitive = replace(primitive, geometry=WindowGeometry((1, 1)))
        elif isinstance(primitive, ReduceWindow):
            term_count = math.prod(primitive.geometry.size)
        else:
            term_count = operands[0].size // result.size
        magnitude_sum = primitive.evaluate(*magnitudes)
        if magnitude_sum.max() < _MAX_EXACT_MAGNITUDE and all(
            _has_exact_arithmetic(operand).all() for operand in operands
        ):
            return np.zeros(())

        epsilon = get_epsilon(result.dtype)
        if isinstance(primitive, Reduce) and term_count:
            terms = np.moveaxis(operands[0], primitive.axes, range(-len(primitive.axes), 0))
            sequential_sum = np.cumsum(terms.reshape(*result.shape, term_count), -1, result.dtype)[..., -1]
            systematic_error = 2 * np.abs(sequential_sum - result)
        else:
            systematic_error = np.abs(result) * (epsilon * term_count / 8)
        relative_error = max(epsilon * (4 + math.sqrt(term_count) / 2), self.storage_epsilon)
        return magnitude_sum * relative_error + systematic_error


def _has_exact_arithmetic(array: Array) -> Array:
    """Return a mask of the small multiples of 1/16, such as loop counters, on which float32 is exact."""
    scaled = array * 16
    return (scaled == np.rint(scaled)) & (np.abs(array) < _MAX_EXACT_MAGNITUDE)


def _is_logistic(value: Value) -> bool:
    """Return whether `value` is a / (b + exp(c))."""
    if value.primitive != Map("div") or value.operands[1].primitive != Map("add"):
        return False
    return any(term.primitive == Map("exp") for term in value.operands[1].operands)


def _compute_error_scale(function: str, argument: Array, result: Array) -> Array:
    """Return the magnitude to which the error of a polynomial or rational approximation is proportional."""
    if function in ("sin", "cos"):  # the range reduction rounds the argument
        return np.abs(result) + np.abs(argument) / 2
    if function in ("log", "expm1", "erf", "erfc"):  # accurate in absolute terms where the result is small
        return np.abs(result) + 0.5
    return np.abs(result)
