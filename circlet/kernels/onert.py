"""TensorFlow operators that early converters wrote as custom operators, and that ONE's runtime supports."""

import numpy as np

from circlet.ir import Value, erf, where
from circlet.kernels.common.array_ops import make_index_vector
from circlet.kernels.common.checks import require_integers, require_same_type
from circlet.kernels.common.operands import read_integers
from circlet.kernels.node import Node
from circlet.kernels.registry import ConstantOperand, kernel
from circlet.kernels.type_groups import BOOL, FLOAT32, INDEX_TYPES


@kernel("CUSTOM:AddV2", dtypes=FLOAT32 | INDEX_TYPES)
def add_v2(op: Node, lhs: Value, rhs: Value) -> Value:
    require_same_type(op, lhs, rhs)
    return lhs + rhs


@kernel("CUSTOM:All", dtypes=BOOL)
def reduce_all(op: Node, x: Value, axes: ConstantOperand) -> Value:
    reduced_axes = sorted({x.normalize_axis(axis) for axis in read_integers(op, axes, "axes")})
    return x.min(reduced_axes, keepdims=bool(op.custom_options.get("keep_dims")))


@kernel("CUSTOM:Erf", dtypes=FLOAT32)
def erf_(op: Node, x: Value) -> Value:
    return erf(x)


@kernel("CUSTOM:MatrixBandPart", dtypes=FLOAT32 | INDEX_TYPES)
def matrix_band_part(op: Node, x: Value, num_lower: Value, num_upper: Value) -> Value:
    """Keep `num_lower` subdiagonals and `num_upper` superdiagonals. A negative count keeps all of them."""
    rows, columns = (make_index_vector(x.shape[x.normalize_axis(axis)], np.int64) for axis in (-2, -1))
    for name, count, distance in (
        ("num_lower", num_lower, rows[:, None] - columns),
        ("num_upper", num_upper, columns - rows[:, None]),
    ):
        require_integers(op, count, name)
        limit = count.reshape().cast(np.int64)
        x = where((limit < 0) | (distance <= limit), x, 0)
    return x
