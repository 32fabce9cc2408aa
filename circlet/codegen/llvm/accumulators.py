"""Accumulator handling for all reductions: initial values, loop-carried accumulators and lane folding."""

from collections.abc import Callable, Sequence

from circlet.codegen.llvm.epilogue import emit_expression
from circlet.codegen.llvm.ir_builder import Index, IRValue
from circlet.codegen.llvm.lanes import LanePoints
from circlet.codegen.llvm.tile import Tile
from circlet.codegen.llvm.vector_builder import VectorBuilder, make_splat_constant
from circlet.codegen.loop_ir import ReductionLoop
from circlet.ir import DType
from circlet.ir.symbolic import is_symbolic

# (indices, accumulators) -> accumulators
type LoopBody = Callable[[list[Index], list[IRValue]], list[IRValue]]


def emit_initial_accumulators(
    tile: Tile, initial_node: int | None, vector_points: Sequence[LanePoints], dtype: DType
) -> list[IRValue]:
    if initial_node is None:
        return [make_splat_constant(0, dtype, len(points)) for points in vector_points]
    return [emit_expression(tile, initial_node, points, len(points))[0] for points in vector_points]


def emit_reduction_loops(
    builder: VectorBuilder, extents: Sequence[int], accumulators: list[IRValue], emit_body: LoopBody
) -> list[IRValue]:
    """Emit nested loops over `extents` that carry `accumulators` through `emit_body`."""
    if not extents:
        return emit_body([], accumulators)
    with builder.emit_loop(0, extents[0], accumulators, may_be_empty=is_symbolic(extents[0])) as iteration:
        index = iteration.index
        iteration.carried = emit_reduction_loops(
            builder,
            extents[1:],
            iteration.carried,
            lambda inner, carried: emit_body([index, *inner], carried),
        )
    return iteration.carried


def emit_tap_position(
    builder: VectorBuilder, window_start: IRValue, indices: Sequence[Index], loops: Sequence[ReductionLoop]
) -> tuple[IRValue, Index]:
    """Return the input pointer at the tap with these loop `indices`, and the tap's flat index."""
    pointer = window_start
    tap_index: Index = 0
    for index, loop in zip(indices, loops, strict=True):
        pointer = builder.emit_offset(pointer, index, loop.input_stride)
        tap_index = builder.emit_add(builder.emit_mul(tap_index, loop.count), index)
    return pointer, tap_index


def emit_horizontal_reduction(
    builder: VectorBuilder,
    vectors: list[IRValue],
    group_size: int,
    combine: Callable[[IRValue, IRValue], IRValue],
) -> list[IRValue]:
    """Combine each `group_size` adjacent lanes into one. Each round merges pairs of vectors."""
    while group_size > 1:
        lanes = range(vectors[0].lane_count * min(len(vectors), 2))
        pairs = [(vectors[index], vectors[index : index + 2][-1]) for index in range(0, len(vectors), 2)]
        vectors = [
            combine(builder.emit_shuffle(*pair, lanes[::2]), builder.emit_shuffle(*pair, lanes[1::2]))
            for pair in pairs
        ]
        group_size //= 2
    return vectors
