"""Operators that query a tensor's shape, or rearrange its elements without changing them."""

import math
from itertools import zip_longest

from circlet.ir import Value, constant, make_size_vector
from circlet.kernels.common.array_ops import insert_axis
from circlet.kernels.common.operands import (
    get_index_dtype,
    read_integer,
    read_integers,
    read_shape,
    read_sizes,
)
from circlet.kernels.node import Node
from circlet.kernels.registry import ConstantOperand, SizeOperand, kernel
from circlet.kernels.type_groups import ALL_TYPES, INDEX_TYPES
from circlet.limits import get_current_limits


@kernel("RESHAPE", dtypes=ALL_TYPES)
def reshape(op: Node, x: Value, shape: SizeOperand | None = None) -> Value:
    if shape is not None and shape.ndim == 1 and shape.dtype.kind in "iO":
        output_shape = read_integers(op, shape, "shape")
    else:
        output_shape = list(op.options.new_shape or ())
        if output_shape == [0] and x.size:  # legacy converters encoded a scalar shape as [0]
            output_shape = []
    get_current_limits().check("rank", len(output_shape), "the output rank")
    if x.size == 0 and 0 in output_shape and output_shape.count(-1) == 1:
        # Ignore zero dimensions on both sides, so that the -1 dimension has a unique solution.
        explicit_size = -math.prod(filter(None, output_shape))
        output_shape[output_shape.index(-1)] = math.prod(filter(None, x.shape)) // explicit_size
    return x.reshape(*output_shape)


@kernel("SQUEEZE", dtypes=ALL_TYPES)
def squeeze(op: Node, x: Value) -> Value:
    """Remove the axes `squeeze_dims`, or every axis of size 1 if that option is empty."""
    axes = {x.normalize_axis(axis) for axis in op.options.squeeze_dims or ()}
    op.require(
        all(x.shape[axis] == 1 for axis in axes),
        f"squeeze_dims={sorted(axes)}: expected axes of size 1 in input.shape={list(x.shape)}",
    )
    axes = axes or {axis for axis, size in enumerate(x.shape) if size == 1}
    return x.reshape(*(size for axis, size in enumerate(x.shape) if axis not in axes))


@kernel("EXPAND_DIMS", dtypes=ALL_TYPES)
def expand_dims(op: Node, x: Value, axis: ConstantOperand) -> Value:
    return insert_axis(x, read_integer(op, axis, "axis"))


@kernel("TRANSPOSE", dtypes=ALL_TYPES)
def transpose(op: Node, x: Value, permutation: ConstantOperand) -> Value:
    return x.transpose(*map(x.normalize_axis, read_integers(op, permutation, "permutation", x.rank)))


@kernel("BROADCAST_TO", "CUSTOM:BroadcastTo", dtypes=ALL_TYPES)
def broadcast_to(op: Node, x: Value, shape: SizeOperand) -> Value:
    return x.broadcast(read_shape(op, shape))


@kernel("TILE", dtypes=ALL_TYPES)
def tile(op: Node, x: Value, multiples: SizeOperand) -> Value:
    for axis, repeat_count in enumerate(read_sizes(op, multiples, "multiples", x.rank)):
        outer, size, inner = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        x = x.reshape(*outer, 1, size, *inner).broadcast((*outer, repeat_count, size, *inner))
        x = x.reshape(*outer, repeat_count * size, *inner)
    return x


@kernel("REVERSE_V2", dtypes=ALL_TYPES)
def reverse(op: Node, x: Value, axes: ConstantOperand) -> Value:
    reversed_axes = set(map(x.normalize_axis, read_integers(op, axes, "axes")))
    return x[tuple(slice(None, None, -1 if axis in reversed_axes else 1) for axis in range(x.rank))]


@kernel("DENSIFY", dtypes=ALL_TYPES)
def densify(op: Node, x: Value) -> Value:
    return x  # sparse constants are densified when they are decoded


@kernel("SHAPE", dtypes=ALL_TYPES)
def get_shape(op: Node, x: Value) -> Value:
    return make_size_vector(x.shape, get_index_dtype(op))


@kernel("RANK", dtypes=ALL_TYPES)
def get_rank(op: Node, x: Value) -> Value:
    return constant(x.rank, get_index_dtype(op))


@kernel("BROADCAST_ARGS", dtypes=INDEX_TYPES)
def broadcast_args(op: Node, lhs: SizeOperand, rhs: SizeOperand) -> Value:
    lhs_shape, rhs_shape = read_sizes(op, lhs, "shape"), read_sizes(op, rhs, "shape")
    size_pairs = list(zip_longest(reversed(lhs_shape), reversed(rhs_shape), fillvalue=1))[::-1]
    op.require(
        all(lhs_size == rhs_size or 1 in (lhs_size, rhs_size) for lhs_size, rhs_size in size_pairs),
        f"shapes {lhs_shape} and {rhs_shape} do not broadcast",
    )
    return make_size_vector(
        [rhs_size if lhs_size == 1 else lhs_size for lhs_size, rhs_size in size_pairs], op.get_input(0).dtype
    )
