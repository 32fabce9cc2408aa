"""Emits one task of a cache-blocked contraction.

    for each block of the depth:
        for each channel tile:
            stage the weights: decode them into a dense copy in scratch memory
            for each pixel tile:
                accumulate the block

With several blocks, one pass over the tiles initializes their accumulators in scratch memory, and one runs
their epilogues.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

from circlet.codegen.abi import ALIGNMENT
from circlet.codegen.integer_math import ceil_div, round_up_to_power_of_two
from circlet.codegen.llvm.accumulators import (
    emit_horizontal_reduction,
    emit_reduction_loops,
    emit_tap_position,
)
from circlet.codegen.llvm.contraction import (
    WeightLoader,
    emit_contraction_epilogue,
    emit_first_accumulators,
    emit_weight_pointer,
)
from circlet.codegen.llvm.intrinsics import emit_prefetch
from circlet.codegen.llvm.ir_builder import Index, IRValue, to_ir_value
from circlet.codegen.llvm.lanes import list_tile_points
from circlet.codegen.llvm.microkernels import PairedMicrokernel, create_microkernel
from circlet.codegen.llvm.tile import Tile
from circlet.codegen.llvm.vector_builder import SCRATCH, get_element_type
from circlet.codegen.loop_ir import Access, ContractionSpec

# (the offset of the chunk's input in bytes, its index in the block, carried values) -> carried values
type _ChunkBody = Callable[[IRValue, Index, list[IRValue]], list[IRValue]]


class _Block(NamedTuple):
    tap_indices: list[Index]  # empty if the block spans all taps
    first_chunk_in_tap: Index
    first_chunk: Index  # among those of all taps
    chunk_count: Index  # at each tap


class _BlockedTask:
    def __init__(self, task: Tile, spec: ContractionSpec) -> None:
        assert spec.blocking is not None
        self._task, self._spec, self._blocking, self._builder = task, spec, spec.blocking, task.builder
        self._microkernel = microkernel = create_microkernel(task, spec)
        self._steps = steps = microkernel.steps
        *self._pixel_axes, self._channel_axis = range(len(task.origin))
        self._chunk_depth = microkernel.step_count * spec.step_depth
        self._inner_taps = spec.tap_loops if spec.blocking.spans_taps else ()
        self._outer_taps = () if spec.blocking.spans_taps else spec.tap_loops
        self._chunks_per_block = (
            math.prod(loop.count for loop in self._inner_taps)
            * spec.blocking.block_depth
            // self._chunk_depth
        )

        self._vector_bytes = vector_bytes = task.builder.target.vector_bytes
        self._accumulator_count = len(steps.pixel_offsets) * steps.vector_count
        self._staged_chunk_bytes = microkernel.operand_count * steps.vector_count * vector_bytes
        blocking = spec.blocking
        assert (
            blocking.stages_weights * self._chunks_per_block * self._staged_chunk_bytes
            <= blocking.staged_bytes
        )
        self._staged = SCRATCH
        self._input_terms = task.builder.emit_offset(self._staged, blocking.staged_bytes)
        self._accumulators = task.builder.emit_offset(self._input_terms, blocking.input_term_bytes)

    def _store_vectors(self, pointer: IRValue, vectors: Sequence[IRValue]) -> None:
        for index, vector in enumerate(vectors):
            self._builder.emit_line(
                f"store {vector}, {self._builder.emit_offset(pointer, index, self._vector_bytes)}"
            )

    def _load_vector(self, pointer: IRValue, index: int, prototype: IRValue) -> IRValue:
        """Load a vector of the type of `prototype`. Scratch memory changes, so the load is not hoisted."""
        address = self._builder.emit_offset(pointer, index, self._vector_bytes)
        return self._builder.emit_effect(
            prototype.element_type, prototype.lane_count, f"load {prototype.type}, {address}"
        )

    def _locate_accumulators(self, column: Tile, tile: Tile) -> IRValue:
        builder, tile_bytes = self._builder, self._accumulator_count * self._vector_bytes
        pointer = builder.emit_offset(
            self._accumulators, column.index_in_task, self._blocking.max_pixel_tiles * tile_bytes
        )
        return builder.emit_offset(pointer, tile.index_in_task, tile_bytes)

    def _load_accumulators(self, pointer: IRValue) -> list[IRValue]:
        prototype = IRValue("", get_element_type(self._spec.result_dtype), self._steps.lane_count)
        return [self._load_vector(pointer, index, prototype) for index in range(self._accumulator_count)]

    @contextmanager
    def _emit_accumulator_pass(self) -> Iterator[tuple[Tile, IRValue]]:
        """Emit loops over all tiles, and yield the tile and the address of its accumulators."""
        with self._task.emit_loops(self._pixel_axes) as row, row.emit_loops([self._channel_axis]) as tile:
            yield tile, self._locate_accumulators(tile, row)

    @contextmanager
    def _emit_block_loops(self) -> Iterator[_Block]:
        builder, depth, block_depth = self._builder, self._spec.depth, self._blocking.block_depth
        chunks_per_tap, chunk_count = depth // self._chunk_depth, block_depth // self._chunk_depth
        with ExitStack() as loops:
            *tap_indices, block_index = (
                loops.enter_context(builder.emit_loop(0, count)).index
                for count in (*(loop.count for loop in self._outer_taps), ceil_div(depth, block_depth))
            )
            _, tap_index = emit_tap_position(builder, self._staged, tap_indices, self._outer_taps)
            start = builder.emit_mul(block_index, chunk_count)
            remaining = builder.emit_add(builder.emit_mul(start, -1), chunks_per_tap)
            yield _Block(
                tap_indices,
                start,
                builder.emit_add(builder.emit_mul(tap_index, chunks_per_tap), start),
                builder.emit_umin(remaining, chunk_count) if depth % block_depth else chunk_count,
            )

    def _emit_chunk_loops(
        self,
        tile: Tile,
        block: _Block,
        carried: list[IRValue],
        emit_body: _ChunkBody,
        chunks_per_iteration: int = 1,
    ) -> list[IRValue]:
        """Emit loops over the chunks of `block`, for the input of `tile`."""
        builder, chunk_bytes = self._builder, self._chunk_depth * self._spec.dot.input_dtype.itemsize
        x, _ = emit_tap_position(
            builder, tile.emit_pointer(self._spec.input), block.tap_indices, self._outer_taps
        )
        x = builder.emit_offset(x, block.first_chunk_in_tap, chunk_bytes)
        count = block.chunk_count
        count = (
            count // chunks_per_iteration
            if isinstance(count, int)
            else builder.emit_binary("udiv", count, chunks_per_iteration)
        )

        def emit_tap(tap_indices: list[Index], carried: list[IRValue]) -> list[IRValue]:
            tap_input, tap_index = emit_tap_position(builder, x, tap_indices, self._inner_taps)
            with builder.emit_loop(0, count, carried) as iteration:
                index = builder.emit_mul(iteration.index, chunks_per_iteration)
                index_in_block = builder.emit_add(builder.emit_mul(tap_index, block.chunk_count), index)
                iteration.carried = emit_body(
                    builder.emit_offset(tap_input, index, chunk_bytes), index_in_block, iteration.carried
                )
            return iteration.carried

        return emit_reduction_loops(builder, [loop.count for loop in self._inner_taps], carried, emit_tap)

    def _store_input_terms(self, microkernel: PairedMicrokernel, block: _Block) -> None:
        """Store, for each pixel tile, one vector with each pixel's sum of x0 x1 over `block`."""
        builder, lane_count = self._builder, self._steps.lane_count
        with self._task.emit_loops(self._pixel_axes) as tile:
            sums = [microkernel.zero] * len(self._steps.pixel_offsets)
            sums = self._emit_chunk_loops(
                tile,
                block,
                sums,
                lambda x, _, carried: microkernel.add_input_terms(carried, x),
                lane_count // 2,
            )
            sums += [microkernel.zero] * (round_up_to_power_of_two(len(sums)) - len(sums))
            totals = emit_horizontal_reduction(builder, sums, lane_count, partial(builder.emit_binary, "add"))
            self._store_vectors(
                builder.emit_offset(self._input_terms, tile.index_in_task, self._vector_bytes), totals
            )

    def _subtract_paired_terms(
        self, tile: Tile, accumulators: list[IRValue], weight_terms: list[IRValue]
    ) -> list[IRValue]:
        builder, results = self._builder, list[IRValue]()
        input_terms = builder.emit_offset(self._input_terms, tile.index_in_task, self._vector_bytes)
        for pixel in range(len(self._steps.pixel_offsets)):
            input_term = builder.emit_effect(
                "i32", 0, f"load i32, {builder.emit_offset(input_terms, pixel, 4)}"
            )
            for weight_term in weight_terms:
                term = builder.emit_binary(
                    "add", builder.emit_splat(input_term, self._steps.lane_count), weight_term
                )
                results.append(builder.emit_binary("sub", accumulators[len(results)], term))
        return results

    def _stage_weights(
        self, column: Tile, block: _Block
    ) -> tuple[Callable[[Index], WeightLoader], list[IRValue]]:
        """Return a function from a chunk's index in `block` to its loader, and any sums of w0 w1."""
        builder, microkernel, vector_count = self._builder, self._microkernel, self._steps.vector_count
        weights = emit_weight_pointer(column, self._spec)

        def make_decoder(index: Index) -> WeightLoader:
            return microkernel.make_weight_loader(weights, builder.emit_add(block.first_chunk, index))

        if not self._blocking.stages_weights:
            return make_decoder, []
        operands: list[IRValue] = []

        def stage_chunk(x: IRValue, index: Index, sums: list[IRValue]) -> list[IRValue]:
            decode = make_decoder(index)
            chunk = builder.emit_offset(self._staged, index, self._staged_chunk_bytes)
            for item, vector in itertools.product(range(microkernel.operand_count), range(vector_count)):
                operands.append(decode(item, vector))
                self._store_vectors(
                    builder.emit_offset(chunk, len(operands) - 1, self._vector_bytes), operands[-1:]
                )
            return (
                microkernel.add_weight_terms(sums, decode)
                if isinstance(microkernel, PairedMicrokernel)
                else sums
            )

        def make_loader(index: Index) -> WeightLoader:
            chunk = builder.emit_offset(self._staged, index, self._staged_chunk_bytes)
            return lambda item, vector: self._load_vector(
                chunk, item * vector_count + vector, operands[item * vector_count]
            )

        sums = [microkernel.zero] * (vector_count if self._blocking.pairs_steps else 0)
        return make_loader, self._emit_chunk_loops(column, block, sums, stage_chunk)

    def _locate_next_weights(self, column: Tile, block: _Block) -> IRValue:
        """Return the address of the weights that follow those of `column` and `block` in the loop order."""
        builder, spec, steps = self._builder, self._spec, self._steps
        chunks_per_panel = spec.step_count // self._microkernel.step_count
        weights, tile_stride = (
            emit_weight_pointer(column, spec),
            steps.vector_count * steps.weight_vector_stride,
        )
        if self._blocking.spans_taps:
            return builder.emit_offset(weights, tile_stride)
        chunk_bytes = (
            steps.weight_vector_stride // chunks_per_panel
            if spec.panel_count
            else self._microkernel.step_count * spec.weight_step_bytes
        )
        end_chunk = to_ir_value(builder.emit_add(block.first_chunk, block.chunk_count))
        next_column = builder.emit_offset(weights, tile_stride)
        next_block = builder.emit_select(
            builder.emit_compare("icmp eq", end_chunk, chunks_per_panel),
            next_column,
            builder.emit_offset(emit_weight_pointer(self._task, spec), end_chunk, chunk_bytes),
        )
        column_count = to_ir_value(builder.emit_size(column.max_tiles_in_task))
        is_last_column = builder.emit_compare(
            "icmp eq", to_ir_value(builder.emit_add(column.index_in_task, 1)), column_count
        )
        return builder.emit_select(
            is_last_column, next_block, builder.emit_offset(next_column, block.first_chunk, chunk_bytes)
        )

    def _prefetch_share(self, tile: Tile, weights: IRValue) -> None:
        """Prefetch this pixel tile's share of one block of a channel tile's `weights`."""
        builder, spec, steps = self._builder, self._spec, self._steps
        step_count = self._chunks_per_block * self._microkernel.step_count
        offsets: Sequence[int]
        if spec.panel_count:
            line_count = ceil_div(steps.weight_vector_stride * step_count // spec.step_count, ALIGNMENT)
            stride, offsets = (
                ALIGNMENT,
                [index * steps.weight_vector_stride for index in range(steps.vector_count)],
            )
        else:
            line_count, stride = step_count, spec.weight_step_bytes
            row_bytes = steps.vector_count * steps.weight_vector_stride
            offsets = [*range(0, row_bytes, ALIGNMENT), row_bytes - 1]  # a row need not be aligned
        tile_count = to_ir_value(builder.emit_size(tile.max_tiles_in_task))
        share = builder.emit_binary(
            "udiv", builder.emit_binary("add", tile_count, line_count - 1), tile_count
        )
        start = builder.emit_offset(weights, builder.emit_mul(tile.index_in_task, share), stride)
        with builder.emit_loop(0, share) as iteration:
            for offset in offsets:
                emit_prefetch(
                    builder, builder.emit_offset(builder.emit_offset(start, iteration.index, stride), offset)
                )

    def _prefetch_epilogue_operands(self, tile: Tile) -> None:
        """Prefetch the tile's rows of the result and of any residual, which the CPU does not predict."""
        kernel = tile.kernel
        row_starts = list_tile_points((*kernel.tiling.tile[:-1], 1))
        for access in (kernel.result, *(node.operation for node in kernel.nodes)):
            if isinstance(access, Access) and not access.indirect_terms and 0 not in access.strides[-2:]:
                for address in filter(None, tile.emit_addresses(access, row_starts)):
                    emit_prefetch(self._builder, self._builder.emit_offset(*address))

    def _prefetch_chunk(self, weights: IRValue, chunk_index: Index) -> None:
        """Prefetch one chunk's share of the panels at `weights`.

        One stream for each panel is about 25% faster than a single one, if it advances by whole cache lines.
        """
        builder, panel_count = self._builder, self._steps.vector_count
        stream_bytes = self._steps.weight_vector_stride
        stream_count = 1 if stream_bytes % (self._chunks_per_block * ALIGNMENT) else panel_count
        stream_bytes *= panel_count // stream_count
        chunk_bytes = ceil_div(stream_bytes, self._chunks_per_block)
        chunk = builder.emit_offset(weights, chunk_index, chunk_bytes)
        for stream, offset in itertools.product(range(stream_count), range(0, chunk_bytes, ALIGNMENT)):
            emit_prefetch(builder, builder.emit_offset(chunk, stream * stream_bytes + offset))

    def _emit_column(self, column: Tile, block: _Block) -> None:
        """Accumulate `block` for all pixel tiles of one channel tile."""
        builder, spec, is_only_block = self._builder, self._spec, self._blocking.spans_taps
        make_loader, weight_terms = self._stage_weights(column, block)
        next_weights = self._locate_next_weights(column, block) if spec.prefetch_partition_count else None
        streams_weights = self._blocking.streams_weights
        with column.emit_loops(self._pixel_axes) as tile:

            def emit_chunk(x: IRValue, index: Index, carried: list[IRValue]) -> list[IRValue]:
                if next_weights and streams_weights:
                    self._prefetch_chunk(next_weights, index)
                chunk_index = builder.emit_add(block.first_chunk, index)
                return self._microkernel.emit_chunk(tile, carried, x, make_loader(index), chunk_index)

            if next_weights and not streams_weights:
                self._prefetch_share(tile, next_weights)
            if not streams_weights:
                self._prefetch_epilogue_operands(tile)
            saved = None if is_only_block else self._locate_accumulators(column, tile)
            accumulators = self._load_accumulators(saved) if saved else emit_first_accumulators(tile, spec)
            if weight_terms:
                accumulators = self._subtract_paired_terms(tile, accumulators, weight_terms)
            accumulators = self._emit_chunk_loops(tile, block, accumulators, emit_chunk)
            if saved:
                self._store_vectors(saved, accumulators)
            else:
                emit_contraction_epilogue(tile, spec, accumulators)

    def emit(self) -> None:
        if not self._blocking.spans_taps:
            with self._emit_accumulator_pass() as (tile, saved):
                self._store_vectors(saved, emit_first_accumulators(tile, self._spec))
        with self._emit_block_loops() as block:
            if isinstance(self._microkernel, PairedMicrokernel):
                self._store_input_terms(self._microkernel, block)
            with self._task.emit_loops([self._channel_axis]) as column:
                self._emit_column(column, block)
        if not self._blocking.spans_taps:
            with self._emit_accumulator_pass() as (tile, saved):
                emit_contraction_epilogue(tile, self._spec, self._load_accumulators(saved))


def emit_blocked_contraction(task: Tile, spec: ContractionSpec) -> None:
    """Emit the task whose first tile is `task`."""
    _BlockedTask(task, spec).emit()
