"""Validated reading of a custom operator's flexbuffer options."""

import math

from circlet.kernels.node import Node

INT32_MAX = 2**31 - 1


def read_float_option(op: Node, name: str, default: float | None = None) -> float:
    value = op.custom_options.get(name, default)
    if not isinstance(value, int | float) or math.isnan(value):
        op.fail(f"option {name} is {'missing' if value is None else 'not a number'}")
    return value


def read_int_option(
    op: Node, name: str, low: int = 0, high: int = INT32_MAX, default: int | None = None
) -> int:
    """Return an option that must be in [low, high]. A float is truncated."""
    value = read_float_option(op, name, default)
    op.require(low <= value <= high, f"option {name}={value}: expected a value in [{low}, {high}]")
    return int(value)
