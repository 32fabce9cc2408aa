"""Validated reading of operands that hold shapes, axes and indices, and of output tensor metadata."""

import numpy as np

from circlet.ir import Array, DType, Value, split_vector
from circlet.ir.symbolic import is_symbolic
from circlet.kernels.common.checks import require_integers, require_output_type, require_size
from circlet.kernels.node import Node
from circlet.limits import get_current_limits


def read_integers(op: Node, values: Array, name: str, count: int | None = None) -> list[int]:
    """Return the flattened operand as Python integers, whose arithmetic cannot overflow."""
    if not (values.dtype.kind == "O" and is_symbolic(*values.flat)):
        require_integers(op, values, name)
    if count is not None:
        require_size(op, values, count, name)
    return values.reshape(-1).tolist()


def read_integer(op: Node, value: Array, name: str) -> int:
    return read_integers(op, value, name, 1)[0]


def read_sizes(op: Node, values: Array, name: str, count: int | None = None) -> list[int]:
    """Return the flattened operand as non-negative Python integers."""
    sizes = read_integers(op, values, name, count)
    minimum_size = next((size for size in sizes if size < 0), 0)
    op.require(minimum_size >= 0, f"{name} contains {minimum_size}: expected non-negative values")
    return sizes


def read_shape(op: Node, values: Array) -> list[int]:
    get_current_limits().check("rank", values.size, "the output rank")
    return read_sizes(op, values, "shape")


def read_size_pairs(op: Node, values: Array, name: str, axis_count: int) -> list[tuple[int, int]]:
    """Return (before, after) for each axis from an operand of shape [axis_count, 2]."""
    op.require(
        values.shape == (axis_count, 2), f"{name}.shape={list(values.shape)}: expected [{axis_count}, 2]"
    )
    sizes = read_sizes(op, values, name)
    return list(zip(sizes[::2], sizes[1::2], strict=True))


def unpack_scalars(op: Node, vector: Value, name: str, count: int) -> list[Value]:
    """Apply `split_vector` to an operand that must have `count` integers."""
    require_integers(op, vector, name)
    require_size(op, vector, count, name)
    return split_vector(vector)


def get_output_zero(op: Node) -> Array:
    """Return the output's representation of zero: 0.0, the zero point, or the empty string."""
    dtype = op.output.dtype
    if dtype.kind == "O":
        return np.array(b"", object)
    if dtype.kind not in "iu":
        return np.zeros((), dtype)
    zero_point, bounds = op.output.zero_point, np.iinfo(dtype)
    op.require(
        bounds.min <= zero_point <= bounds.max, f"output zero point {zero_point} is out of range for {dtype}"
    )
    return np.array(zero_point, dtype)


def get_index_dtype(op: Node, output_index: int = 0) -> DType:
    """Return the dtype of an output that holds indices or sizes."""
    require_output_type(op, ("int16", "int32", "int64"), output_index)
    return op.outputs[output_index].dtype
