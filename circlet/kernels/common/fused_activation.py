"""Fused activation functions, identified by their schema names."""

import math
from collections.abc import Callable

import numpy as np

from circlet.errors import UnsupportedError
from circlet.ir import Value, logistic, maximum, tanh
from circlet.kernels.node import Node

ACTIVATION_BOUNDS = {
    "NONE": (-math.inf, math.inf),
    "RELU": (0, math.inf),
    "RELU6": (0, 6),
    "RELU_N1_TO_1": (-1, 1),
}
_FLOAT_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "TANH": tanh,
    "SIGMOID": logistic,
    "SIGN_BIT": lambda x: (x.bitcast(np.int32) < 0).cast(x.dtype),
}


def get_fused_activation(op: Node) -> str:
    return str(op.options.get("fused_activation_function", "NONE"))


def get_activation_bounds(activation: str) -> tuple[float, float]:
    """Return the real (low, high) bounds of an activation that is a clamp."""
    if activation not in ACTIVATION_BOUNDS:
        raise UnsupportedError(f"fused activation {activation} is not supported for this tensor type")
    return ACTIVATION_BOUNDS[activation]


def apply_activation(x: Value, activation: str) -> Value:
    """Apply a fused activation to floats or unquantized integers."""
    if activation in _FLOAT_ACTIVATIONS and x.dtype == np.float32:
        return _FLOAT_ACTIVATIONS[activation](x)
    return clamp_to_bounds(x, get_activation_bounds(activation))


def clamp_to_bounds(x: Value, bounds: tuple[float, float]) -> Value:
    """Clamp floats or unquantized integers to (low, high), which may be infinite."""
    low, high = bounds
    if x.dtype.kind == "u":
        low = max(low, 0)
    if high < math.inf:
        return x.clamp(low, high)
    return maximum(x, low) if low > -math.inf else x
