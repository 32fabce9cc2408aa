"""Shape and type checks on operands. `name` is the operand's name in the error message."""

from collections.abc import Collection, Sequence

from numpy.typing import DTypeLike

from circlet.ir import Array, Value, placeholder
from circlet.kernels.node import Node


def require_rank(op: Node, x: Value, rank: int, name: str = "input") -> None:
    op.require(x.rank == rank, f"{name}.shape={list(x.shape)}: expected rank {rank}")


def require_min_rank(op: Node, x: Value, rank: int, name: str = "input") -> None:
    op.require(x.rank >= rank, f"{name}.shape={list(x.shape)}: expected rank {rank} or higher")


def require_shape(op: Node, x: Value, shape: Sequence[int], name: str) -> None:
    op.require(x.shape == tuple(shape), f"{name}.shape={list(x.shape)}: expected {list(shape)}")


def require_size(op: Node, x: Value | Array, size: int, name: str) -> None:
    op.require(x.size == size, f"{name}.size={x.size}: expected {size}")


def require_dtype(op: Node, x: Value | Array, dtype: str, name: str) -> None:
    op.require(x.dtype == dtype, f"{name}.dtype={x.dtype}: expected {dtype}")


def require_integers(op: Node, x: Value | Array, name: str = "indices") -> None:
    op.require(x.dtype.kind in "iu", f"{name}.dtype={x.dtype}: expected an integer type")


def require_same_type(op: Node, first: Value, *others: Value) -> None:
    for other in others:
        op.require(other.dtype == first.dtype, f"operand types differ: {first.dtype} and {other.dtype}")


def require_output_type(op: Node, types: Collection[str], index: int = 0) -> None:
    actual = op.get_output(index).type
    op.require(actual in types, f"output {index} has type {actual}: expected {' or '.join(sorted(types))}")


def require_output_count(op: Node, count: int) -> None:
    op.require(len(op.outputs) == count, f"expected {count} outputs, got {len(op.outputs)}")


def check_tensor_size(shape: Sequence[int], dtype: DTypeLike) -> None:
    """Raise a LimitError if a tensor of this shape would exceed `tensor_bytes`. Nothing is allocated."""
    placeholder(shape, dtype)
