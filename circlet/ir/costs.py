"""Counts the arithmetic operations of IR values."""

import math

from circlet.ir.ops.blockwise import BlockwiseMatmul
from circlet.ir.ops.reduction import Contraction, ReduceWindow
from circlet.ir.primitive import Shape
from circlet.ir.value import Value


def count_dot_macs(outer_shape: Shape, inner_shape: Shape) -> int:
    """Return the MACs of a loop nest that performs prod(inner_shape) at each index of `outer_shape`."""
    return math.prod(outer_shape) * math.prod(inner_shape)


def count_macs(value: Value) -> int:
    """Return the multiply-accumulates of the primitive that computes `value`."""
    match value.primitive:
        case Contraction():
            return count_dot_macs(value.shape, value.operands[1].shape[2:])
        case BlockwiseMatmul():
            return count_dot_macs(value.shape, value.operands[0].shape[1:])
        case ReduceWindow("dot", geometry):
            return count_dot_macs(value.shape, geometry.size)
    return 0
