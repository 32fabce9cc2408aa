"""Operators that move spatial blocks to or from the channel axis or the batch axis."""

import math

from circlet.ir import Value, pad
from circlet.kernels.common.checks import require_min_rank, require_rank
from circlet.kernels.common.operands import get_output_zero, read_size_pairs, read_sizes
from circlet.kernels.node import Node
from circlet.kernels.registry import ConstantOperand, SizeOperand, kernel
from circlet.kernels.type_groups import ALL_TYPES


def _read_block_size(op: Node, x: Value) -> int:
    require_rank(op, x, 4)
    op.require(op.options.block_size > 0, f"block_size={op.options.block_size}: expected a positive value")
    return op.options.block_size


def _count_blocks(op: Node, size: int, block_size: int) -> int:
    op.require(size % block_size == 0, f"dimension {size} is not divisible by the block size {block_size}")
    return size // block_size


@kernel("SPACE_TO_DEPTH", dtypes=ALL_TYPES)
def space_to_depth(op: Node, x: Value) -> Value:
    block_size = _read_block_size(op, x)
    batch, height, width, depth = x.shape
    rows, columns = _count_blocks(op, height, block_size), _count_blocks(op, width, block_size)
    blocks = x.reshape(batch, rows, block_size, columns, block_size * depth).transpose(0, 1, 3, 2, 4)
    return blocks.reshape(batch, rows, columns, block_size * block_size * depth)


@kernel("DEPTH_TO_SPACE", dtypes=ALL_TYPES)
def depth_to_space(op: Node, x: Value) -> Value:
    block_size = _read_block_size(op, x)
    batch, rows, columns, input_depth = x.shape
    depth = _count_blocks(op, input_depth, block_size * block_size)
    blocks = x.reshape(batch, rows, columns, block_size, block_size * depth).transpose(0, 1, 3, 2, 4)
    return blocks.reshape(batch, rows * block_size, columns * block_size, depth)


def _read_block_shape(op: Node, x: Value, block_shape: ConstantOperand) -> list[int]:
    require_min_rank(op, x, block_shape.size + 1)
    block_sizes = read_sizes(op, block_shape, "block_shape")
    op.require(0 not in block_sizes, f"block_shape={block_sizes}: expected positive values")
    return block_sizes


@kernel("SPACE_TO_BATCH_ND", dtypes=ALL_TYPES)
def space_to_batch(op: Node, x: Value, block_shape: ConstantOperand, paddings: SizeOperand) -> Value:
    block_sizes = _read_block_shape(op, x, block_shape)
    spatial_rank = len(block_sizes)
    batch, inner = x.shape[0], x.shape[1 + spatial_rank :]
    widths = [(0, 0), *read_size_pairs(op, paddings, "paddings", spatial_rank), *[(0, 0)] * len(inner)]
    x = pad(x, widths, get_output_zero(op))
    block_counts = [
        _count_blocks(op, size, block_size)
        for size, block_size in zip(x.shape[1:], block_sizes, strict=False)
    ]
    split_shape = [size for pair in zip(block_counts, block_sizes, strict=True) for size in pair]
    x = x.reshape(batch, *split_shape, math.prod(inner))
    x = x.transpose(*range(2, x.rank, 2), 0, *range(1, x.rank, 2))
    return x.reshape(math.prod(block_sizes) * batch, *block_counts, *inner)


@kernel("BATCH_TO_SPACE_ND", dtypes=ALL_TYPES)
def batch_to_space(op: Node, x: Value, block_shape: ConstantOperand, crops: SizeOperand) -> Value:
    block_sizes = _read_block_shape(op, x, block_shape)
    spatial_rank = len(block_sizes)
    batch = _count_blocks(op, x.shape[0], math.prod(block_sizes))
    block_counts, inner = x.shape[1 : 1 + spatial_rank], x.shape[1 + spatial_rank :]
    x = x.reshape(*block_sizes, batch, *block_counts, math.prod(inner))
    interleaved_axes = [axis for index in range(spatial_rank) for axis in (spatial_rank + 1 + index, index)]
    x = x.transpose(spatial_rank, *interleaved_axes, x.rank - 1)
    spatial_shape = [count * size for count, size in zip(block_counts, block_sizes, strict=True)]
    x = x.reshape(batch, *spatial_shape, *inner)
    for axis, (before, after) in enumerate(read_size_pairs(op, crops, "crops", spatial_rank), start=1):
        x = x.slice(axis, before, x.shape[axis] - before - after)
    return x
