"""Rewrites attention as a parallel loop over tiles of queries, so that no full score matrix is stored.

With many queries, a tile is computed transposed, as [key, query]. Vectors then run along the queries: keys
and values are read one scalar at a time, in any layout, and the softmax needs no horizontal reductions.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from circlet.codegen.analysis.affine_index import is_last_axis_contiguous
from circlet.codegen.integer_math import ceil_div
from circlet.codegen.lowered_ops import Copy
from circlet.codegen.options import CompileOptions
from circlet.codegen.passes.attention.cache_bounds import MagnitudeBounds, add_bound_state
from circlet.codegen.passes.attention.masking import (
    MaskedSoftmax,
    can_skip_keys,
    compute_kept_range,
    match_masked_softmax,
)
from circlet.codegen.passes.attention.matching import Attention, find_attentions
from circlet.codegen.passes.attention.operands import StoredOperand, is_cache
from circlet.codegen.size_estimates import get_nominal_size
from circlet.ir import (
    DynamicSlice,
    Program,
    Reduce,
    Reshape,
    Shape,
    Value,
    apply,
    build_parallel_loop,
    constant,
    matmul,
    minimum,
    reapply,
    rewrite_graph,
    use_source_location,
    where,
)
from circlet.ir.symbolic import Symbol, get_minimum, is_symbolic

_MIN_TRANSPOSED_ROWS = 8
_MIN_TILED_SCORES = 1 << 14  # fewer stay in the cache anyway
_MIN_COMPACTED_ROWS = 64  # for fewer queries, copying the keys and values costs more than their strides do
_KEY_BLOCK_SIZE, _MIN_KEY_BLOCKS = 16, 3  # every register tile fits the shortest range of keys
_MIN_SKIPPABLE_KEYS = 96


def _get_row_shape(value: Value) -> Shape:
    return tuple(size for size in value.shape[:-1] if size != 1)


def _find_row_axis(shape: Shape) -> int:
    return max((axis for axis, size in enumerate(shape[:-1]) if size != 1), default=0)


def _find_group_size(attention: Attention) -> int | None:
    """Return the length of the runs of rows within which every operand is contiguous or constant."""
    lengths = [attention.scores.shape[2]] + [
        _get_row_shape(user)[-1]
        for user, operand in attention.iterate_side_inputs()
        if _get_row_shape(operand)
    ]
    shortest = min(lengths, key=get_nominal_size)
    return shortest if all(length % shortest == 0 for length in lengths) else None


class _Matrices(NamedTuple):
    """The keys or the values."""

    distinct: Value  # [B / repetition_count, rows, depth]
    is_transposed: bool  # if so, the last two axes are swapped, as they are in memory
    repetition_count: int
    apply_scalings: Callable[[Value], Value]


class _Tile:
    """Selects the parts of operands that one iteration reads."""

    def __init__(self, first_row: Value, row_count: int) -> None:
        self._first_row, self._row_count = first_row, row_count
        self.slice_keys: Callable[[Value, int], Value] = lambda x, axis: x

    def get_coordinate(self, user_shape: Shape, axis: int) -> Value:
        """Return the first row's index along a leading `axis` of `user_shape`."""
        outer_size, inner_size = math.prod(user_shape[:axis]), math.prod(user_shape[axis + 1 : -1])
        coordinate = self._first_row / inner_size
        return coordinate if outer_size == 1 else coordinate % user_shape[axis]

    def select_rows(self, x: Value, user_shape: Shape, *, is_transposed: bool = False) -> Value:
        """Return the tile's rows of `x` as a matrix.

        `x` broadcasts to `user_shape`, up to a transposition.
        """
        x = x.reshape(*[1] * (len(user_shape) - x.rank), *x.shape)
        row_axis = _find_row_axis(user_shape)
        for axis in range(x.rank - 1):
            stored_axis = axis + (is_transposed and axis >= row_axis)
            if x.shape[stored_axis] != 1:
                size = self._row_count if axis == row_axis else 1
                x = apply(DynamicSlice(stored_axis, size), x, self.get_coordinate(user_shape, axis))
        return x.reshape(x.shape[row_axis], -1) if is_transposed else x.reshape(-1, x.shape[-1])

    def select_block(self, blocks: Value, user_shape: Shape) -> Value:
        """Return the tile's [key, row] matrix from `blocks`, which has one for each tile."""
        *outer, block_count, key_count, _ = blocks.shape
        block_tile = _Tile(self._first_row / self._row_count, 1)
        user_shape = (*user_shape[: len(outer)], block_count, 1)
        flat_blocks = blocks.reshape(*outer, block_count, key_count * self._row_count)
        return block_tile.select_rows(flat_blocks, user_shape).reshape(key_count, self._row_count)

    def select_matrix(self, matrices: _Matrices, scores_shape: Shape, key_axis: int) -> Value:
        x = matrices.distinct
        if x.shape[0] != 1:
            x = apply(DynamicSlice(0, 1), x, self.get_coordinate(scores_shape, 0) / matrices.repetition_count)
        x = matrices.apply_scalings(
            self.slice_keys(x.reshape(*x.shape[1:]), key_axis ^ matrices.is_transposed)
        )
        return x.transpose(1, 0) if matrices.is_transposed else x

    def restrict_keys(self, first_key: Value, last_key: Value, key_count: int, name: str) -> None:
        """Make `slice_keys` take whole blocks that cover first_key..last_key."""
        max_block_count, remainder = divmod(key_count, _KEY_BLOCK_SIZE)
        symbol = Symbol(name, _MIN_KEY_BLOCKS, max_block_count, is_runtime=True)
        first_block = first_key / _KEY_BLOCK_SIZE
        indices = first_block * _KEY_BLOCK_SIZE, last_key / _KEY_BLOCK_SIZE + 1 - first_block
        size = symbol.to_size() * _KEY_BLOCK_SIZE + remainder
        self.slice_keys = lambda x, axis: apply(DynamicSlice(axis, size, symbol), x, *indices)


class _AttentionTiler:
    def __init__(self, program: Program, options: CompileOptions) -> None:
        self._attentions = {attention.output: attention for attention in find_attentions(program)}
        self._rewritten: dict[Value, Value] = {}
        self.bounds = MagnitudeBounds(
            program, self._rewritten, remembers_bounds=options.remembers_cache_bounds
        )
        self._max_tile_rows = max(2 * options.target.get_lane_count(np.dtype(np.float32)), 16)
        # Layers share a mask, and so the values that are derived from it.
        self._compute_kept_range = cache(compute_kept_range)
        self._transposed_inputs: dict[tuple[Value, Shape], Value] = {}
        self.tiled_count = 0

    @property
    def has_candidates(self) -> bool:
        return bool(self._attentions)

    def rewrite_value(self, value: Value, operands: tuple[Value, ...]) -> Value:
        tiled = self._tile_attention(self._attentions[value]) if value in self._attentions else None
        self._rewritten[value] = reapply(value, operands) if tiled is None else tiled
        return self._rewritten[value]

    def _find_skippable_softmax(self, attention: Attention, is_transposed: bool) -> MaskedSoftmax | None:
        key_count = attention.scores.shape[3]
        if is_symbolic(key_count) or key_count < _MIN_SKIPPABLE_KEYS:
            return None
        # With few queries, scanning the keys and values for their bounds costs as much as attending to them.
        has_cheap_bounds = is_transposed or all(
            map(self.bounds.is_remembered, (attention.keys, attention.values))
        )
        return match_masked_softmax(attention) if has_cheap_bounds else None

    def _prepare_matrices(self, original: Value, row_count: int) -> _Matrices:
        """Return the distinct matrices of weights[B, rows, 1, 1, depth], dense unless they are a cache."""
        operand, (_, rows, _, _, depth) = StoredOperand.trace(original), original.shape
        repetition_count = operand.count_repetitions(original.shape)
        matrices = operand.apply_views(self._rewritten[operand.base]).reshape(
            -1, repetition_count, rows, depth
        )[:, 0]
        if not is_cache(operand.base) and get_nominal_size(row_count) >= _MIN_COMPACTED_ROWS:
            matrices = apply(Copy(), matrices)
        # The passes over the loop body cannot see the strides of its parameters.
        is_transposed = not is_last_axis_contiguous(matrices)
        return _Matrices(
            matrices.transpose(0, 2, 1) if is_transposed else matrices,
            is_transposed,
            repetition_count,
            operand.apply_scalings,
        )

    def _transpose_side_input(
        self, operand: Value, user_shape: Shape, block_rows: int | None
    ) -> Value | None:
        """Return `operand` with its key axis before its row axis, or None if it lacks one of them.

        With `block_rows`, each block of rows is transposed separately, which makes a tile contiguous.
        """
        shape = (*[1] * (len(user_shape) - operand.rank), *operand.shape)
        row_axis = _find_row_axis(user_shape)
        if 1 in (shape[row_axis], shape[-1]):
            return None
        if block_rows:
            shape = (*shape[:row_axis], shape[row_axis] // block_rows, block_rows, shape[-1])
            row_axis += 1
        key = operand, shape
        if key not in self._transposed_inputs:
            moved = self._rewritten[operand].reshape(*shape).move_axis(-1, row_axis)
            self._transposed_inputs[key] = apply(Copy(), moved)
        return self._transposed_inputs[key]

    def _tile_attention(self, attention: Attention) -> Value | None:
        scores_shape, group_size = attention.scores.shape, _find_group_size(attention)
        if group_size is None:
            return None
        is_transposed = get_nominal_size(group_size) >= _MIN_TRANSPOSED_ROWS
        softmax = self._find_skippable_softmax(attention, is_transposed)
        if softmax is None and get_nominal_size(attention.scores.size) < _MIN_TILED_SCORES:
            return None
        self.tiled_count += 1
        row_count, key_count = math.prod(scores_shape[:3]), scores_shape[3]
        tile_rows = get_minimum(group_size, self._max_tile_rows)
        tiles_per_group = ceil_div(group_size, self._max_tile_rows)
        keys, values = (
            self._prepare_matrices(x, scores_shape[2]) for x in (attention.keys, attention.values)
        )
        block_rows = None if is_symbolic(group_size) or group_size % tile_rows else tile_rows
        transposed_inputs = {
            (user, operand): self._transpose_side_input(operand, user.shape, block_rows)
            if is_transposed
            else None
            for user, operand in attention.iterate_side_inputs()
        }
        if softmax:
            kept_range = self._compute_kept_range(self._rewritten[softmax.mask], softmax.mask_values)
            if not is_transposed:  # a scan then costs about as much as attending to half of the keys
                is_mostly_masked = kept_range[1].max() - kept_range[0].min() < key_count // 2
                for operand in (attention.keys, attention.values):
                    self.bounds.restrict_scan(operand, is_mostly_masked)
            can_skip = can_skip_keys(softmax, attention, self.bounds)

        def select_side_input(tile: _Tile, user: Value, operand: Value) -> Value:
            if operand.size == 1:
                return self._rewritten[operand].reshape()
            if (transposed := transposed_inputs[user, operand]) is not None:
                select_matrix = (
                    tile.select_block if block_rows else partial(tile.select_rows, is_transposed=True)
                )
                return tile.slice_keys(select_matrix(transposed, user.shape), 0)
            rows = tile.select_rows(self._rewritten[operand], user.shape)
            rows = rows if operand.shape[-1] == 1 else tile.slice_keys(rows, 1)
            return rows.transpose(1, 0) if is_transposed else rows

        def build_body(iteration: Value) -> list[Value]:
            row_in_group = minimum(iteration % tiles_per_group * self._max_tile_rows, group_size - tile_rows)
            first_row = iteration / tiles_per_group * group_size + row_in_group
            tile = _Tile(first_row, tile_rows)
            if softmax:
                first_keys, last_keys = (tile.select_rows(item, softmax.masked.shape) for item in kept_range)
                first_key, last_key = (
                    where(can_skip, first_keys.min(), 0),
                    where(can_skip, last_keys.max(), key_count),
                )
                tile.restrict_keys(first_key, last_key, key_count, f"key_blocks{self.tiled_count}")
            with use_source_location(attention.scores.source_location):
                all_queries = self._rewritten[attention.queries]
                queries = tile.select_rows(all_queries, all_queries.shape)
                key_rows = tile.select_matrix(keys, scores_shape, key_axis=0)
                factors = (key_rows, queries) if is_transposed else (queries, key_rows)
                scores = matmul(factors[0], factors[1].transpose(1, 0))
            weights = _rebuild_region(
                attention, scores, 0 if is_transposed else 1, partial(select_side_input, tile)
            )
            value_columns = tile.select_matrix(values, scores_shape, key_axis=1)
            if is_transposed:
                output = matmul(value_columns, weights).transpose(1, 0)
            else:
                output = matmul(weights, value_columns.transpose(1, 0))
            return [output, first_row, constant(0, np.int32)]

        trip_count = row_count // group_size * tiles_per_group
        output = build_parallel_loop(build_body, trip_count, (row_count, attention.output.shape[3]))
        return output.reshape(*attention.output.shape)


def _rebuild_region(
    attention: Attention, scores: Value, key_axis: int, select_side_input: Callable[[Value, Value], Value]
) -> Value:
    """Apply the row-wise operations to one tile's matrix of `scores`."""
    tiles = {attention.scores: scores}
    for value in attention.region:
        with use_source_location(value.source_location):
            operands = [
                tiles[item] if item in tiles else select_side_input(value, item) for item in value.operands
            ]
            if isinstance(value.primitive, Reshape):
                tiles[value] = operands[0]
            elif isinstance(value.primitive, Reduce):
                tiles[value] = apply(Reduce(value.primitive.kind, (key_axis,)), *operands)
            else:
                tiles[value] = reapply(value, tuple(operands))
    return tiles[attention.region[-1]]


def tile_attention(program: Program, options: CompileOptions) -> Program:
    tiler = _AttentionTiler(program, options)
    if not tiler.has_candidates:
        return program
    tiled = program.replace_results(rewrite_graph(program.results, tiler.rewrite_value))
    return add_bound_state(tiled, tiler.bounds.state, tiler.bounds.bounded_caches)
