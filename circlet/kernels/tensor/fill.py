"""Operators that generate a tensor: constants, ranges, one-hot encodings and diagonal matrices."""

import math

import numpy as np

from circlet.ir import Array, Value, arange, constant, where
from circlet.ir.symbolic import is_symbolic
from circlet.kernels.common.array_ops import insert_axis, make_index_vector, reshape_for_axis
from circlet.kernels.common.checks import (
    check_tensor_size,
    require_integers,
    require_min_rank,
    require_same_type,
    require_shape,
    require_size,
)
from circlet.kernels.common.operands import read_shape, read_sizes
from circlet.kernels.node import Node
from circlet.kernels.registry import SizeOperand, kernel
from circlet.kernels.type_groups import ALL_TYPES, BOOL, FLOAT32, INDEX_TYPES, NUMERIC_TYPES


@kernel("FILL", dtypes=ALL_TYPES, keyed_on=1)
def fill(op: Node, shape: SizeOperand, value: Value) -> Value:
    return value.reshape().broadcast(read_shape(op, shape))


@kernel("ZEROS_LIKE", dtypes=NUMERIC_TYPES | BOOL)
def zeros_like(op: Node, x: Value) -> Value:
    return constant(0, x.dtype).broadcast(x.shape)


@kernel("RANGE", dtypes=FLOAT32 | INDEX_TYPES, host=True)
def range_(op: Node, start: Value, limit: Value, delta: Value) -> list[Value]:
    require_same_type(op, start, limit, delta)
    for name, operand in (("start", start), ("limit", limit), ("delta", delta)):
        require_size(op, operand, 1, name)

    def generate_range(*operands: Array) -> list[Array]:
        start, limit, delta = (operand.flat[0] for operand in operands)
        description = f"start={start}, limit={limit}, delta={delta}"
        op.require(
            (delta > 0 and start <= limit) or (delta < 0 and start >= limit),
            f"{description}: expected a nonzero delta with the sign of limit - start",
        )
        if start.dtype.kind == "f":
            with np.errstate(all="ignore"):
                quotient = (limit - start) / delta
            op.require(np.isfinite(quotient), f"{description}: the number of elements is not finite")
            count = math.ceil(quotient)
        else:
            count = -((int(start) - int(limit)) // int(delta))
        check_tensor_size((count,), start.dtype)
        increments = np.full(count, delta)
        increments[:1] = start
        # Repeated addition accumulates the same float error as the reference.
        return [np.cumsum(increments, dtype=increments.dtype)]

    # A computed start, such as a token index, changes with each call while the length often stays the same.
    # Specializing on it would recompile each time.
    if start.data is None:
        return op.context.call_dynamic(generate_range, start, limit, delta)
    stop = op.context.get_sizes(limit).item()
    if is_symbolic(stop) and delta.data == 1 and stop > start.data.item():
        return [arange(stop - start.data.item()).cast(start.dtype) + start.reshape()]
    return [
        constant(
            generate_range(
                start.data, op.context.get_constant_value(limit), op.context.get_constant_value(delta)
            )[0]
        )
    ]


@kernel("ONE_HOT", dtypes=ALL_TYPES, keyed_on=2)
def one_hot(op: Node, indices: Value, depth: SizeOperand, on_value: Value, off_value: Value) -> Value:
    require_integers(op, indices)
    [class_count] = read_sizes(op, depth, "depth", 1)
    indices = insert_axis(indices if indices.dtype.itemsize >= 4 else indices.cast(np.int32), op.options.axis)
    check_tensor_size((indices.size, class_count), on_value.dtype)
    axis = indices.normalize_axis(op.options.axis)
    class_indices = reshape_for_axis(make_index_vector(class_count, indices.dtype), axis, indices.rank)
    return where(indices.equal(class_indices), on_value.reshape(), off_value.reshape())


def _make_diagonal_mask(row_count: int, column_count: int) -> Value:
    return make_index_vector(row_count)[:, None].equal(make_index_vector(column_count))


@kernel("MATRIX_DIAG", dtypes=NUMERIC_TYPES | BOOL)
def matrix_diag(op: Node, diagonal: Value) -> Value:
    size = diagonal.shape[diagonal.normalize_axis(-1)]
    return where(_make_diagonal_mask(size, size), diagonal[..., None], 0)


@kernel("MATRIX_SET_DIAG", dtypes=NUMERIC_TYPES | BOOL)
def matrix_set_diag(op: Node, x: Value, diagonal: Value) -> Value:
    require_min_rank(op, x, 2)
    *batch_shape, row_count, column_count = x.shape
    require_shape(op, diagonal, (*batch_shape, min(row_count, column_count)), "diagonal")
    mask = _make_diagonal_mask(row_count, column_count)
    return where(mask, insert_axis(diagonal, -1 if row_count <= column_count else -2), x)
