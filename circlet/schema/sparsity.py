"""Sparse constants, stored as a tree with one level per dimension. A level is dense or compressed (CSR)."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from circlet.errors import ModelError


@dataclass(frozen=True, eq=False)
class CompressedLevel:
    """Node i of the parent level has the children `indices[segments[i]:segments[i + 1]]`."""

    segments: NDArray[np.int64]
    indices: NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Sparsity:
    """The layout of a sparse tensor. Axis rank + i is the block dimension of tensor axis `block_map[i]`."""

    traversal_order: tuple[int, ...]
    block_map: tuple[int, ...]
    levels: tuple[int | CompressedLevel, ...]  # in traversal order; an int is the size of a dense level

    def count_stored_values(self, shape: tuple[int, ...]) -> int:
        """Return the number of stored values. Raise a ModelError if the levels are invalid for `shape`."""
        node_count = 1
        for level, (size, _) in zip(self.levels, self._compute_sizes_and_strides(shape), strict=True):
            if isinstance(level, int):
                if level != size:
                    raise ModelError(f"sparsity has dense_size={level}: expected the dimension {size}")
                node_count *= size
                continue
            segments = level.segments[: node_count + 1]
            if len(segments) <= node_count or segments[0] != 0 or (np.diff(segments) < 0).any():
                raise ModelError(
                    f"invalid sparse segments: expected {node_count + 1:,} non-decreasing offsets "
                    "starting at 0"
                )
            max_end = min(len(level.indices), node_count * size)
            if segments[-1] > max_end:
                raise ModelError(f"sparse segments end at {segments[-1]:,}: expected at most {max_end:,}")
            node_count = int(segments[-1])
            indices = level.indices[:node_count]
            if ((indices < 0) | (indices >= size)).any():
                raise ModelError(f"a sparse index is out of range for a dimension of size {size}")
        return node_count

    def densify(self, stored_values: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
        dense = np.zeros(shape, stored_values.dtype)
        if stored_values.size == 0:
            return dense
        flat_indices = np.zeros(1, np.int64)  # of the nodes of the current level
        for level, (size, stride) in zip(self.levels, self._compute_sizes_and_strides(shape), strict=True):
            if isinstance(level, int):
                flat_indices = np.add.outer(flat_indices, np.arange(size) * stride).reshape(-1)
            else:
                flat_indices = np.repeat(flat_indices, np.diff(level.segments[: len(flat_indices) + 1]))
                flat_indices += level.indices[: len(flat_indices)] * stride
        dense.reshape(-1)[flat_indices] = stored_values
        return dense

    def _compute_sizes_and_strides(self, shape: tuple[int, ...]) -> list[tuple[int, int]]:
        """Return the size of each level, and its element stride in the dense tensor."""
        rank, level_count = len(shape), len(shape) + len(self.block_map)
        if sorted(self.traversal_order) != list(range(level_count)) or len(self.levels) != level_count:
            raise ModelError(
                f"invalid sparsity: expected {level_count} levels, and a traversal_order that is a "
                "permutation of them"
            )
        axes = [(size, math.prod(shape[axis + 1 :])) for axis, size in enumerate(shape)]
        for block_axis, axis in enumerate(self.block_map, start=rank):
            block_size = self.levels[self.traversal_order.index(block_axis)]
            if (
                not 0 <= axis < rank
                or not isinstance(block_size, int)
                or block_size <= 0
                or axes[axis][0] % block_size
            ):
                raise ModelError(f"the sparse blocks of axis {axis} do not divide shape {list(shape)}")
            size, stride = axes[axis]
            axes[axis] = (size // block_size, stride * block_size)
            axes.append((block_size, stride))
        return [axes[axis] for axis in self.traversal_order]
