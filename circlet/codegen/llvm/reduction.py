"""Emits the reduction of an arbitrary expression. Along the innermost axis, lanes share one output."""

from dataclasses import replace
from functools import partial

from circlet.codegen.integer_math import ceil_div, round_up_to_power_of_two
from circlet.codegen.llvm.accumulators import emit_horizontal_reduction, emit_reduction_loops
from circlet.codegen.llvm.elementwise import emit_function
from circlet.codegen.llvm.epilogue import emit_epilogue, emit_expression
from circlet.codegen.llvm.ir_builder import Index, IRValue, make_vector_constant, to_ir_value
from circlet.codegen.llvm.lanes import list_tile_points, split_into_vectors
from circlet.codegen.llvm.tile import Tile
from circlet.codegen.llvm.vector_builder import make_lane_mask, make_splat_constant
from circlet.codegen.loop_ir import ReduceSpec
from circlet.ir.ops.reduction import get_identity_element
from circlet.ir.symbolic import is_symbolic

_COMBINING_FUNCTIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}


def emit_reduce(tile: Tile, spec: ReduceSpec) -> None:
    builder, dtype, reduction_lanes = (
        tile.builder,
        tile.kernel.nodes[spec.reduced_node].dtype,
        spec.reduction_lanes,
    )
    output_points = list_tile_points(tile.kernel.tiling.tile)
    total_lanes = len(output_points) * reduction_lanes
    lane_count = min(builder.target.get_lane_count(dtype), round_up_to_power_of_two(total_lanes))
    identity = make_splat_constant(get_identity_element(spec.kind, dtype), dtype, lane_count)
    outer_zeros = (0,) * (len(spec.extents) - 1)

    def combine(accumulator: IRValue, term: IRValue) -> IRValue:
        return emit_function(builder, _COMBINING_FUNCTIONS[spec.kind], dtype, accumulator, term)

    def accumulate_terms(start: list[Index], term_count: int, accumulators: list[IRValue]) -> list[IRValue]:
        """Accumulate, for each output, `term_count` terms from the reduction coordinates `start` on."""
        points = [
            (*point, *outer_zeros, lane) if lane < term_count else None
            for point in output_points
            for lane in range(reduction_lanes)
        ]
        inner_tile, results = replace(tile, origin=[*tile.origin, *start]), []
        for accumulator, vector_points in zip(
            accumulators, split_into_vectors(points, lane_count), strict=True
        ):
            if any(vector_points):
                [term] = emit_expression(inner_tile, spec.reduced_node, vector_points, lane_count)
                if term_count < reduction_lanes:
                    term = builder.emit_select(make_lane_mask(vector_points), term, identity)
                accumulator = combine(accumulator, term)
            results.append(accumulator)
        return results

    def accumulate_element(
        outer_indices: list[Index], start: int, indices: list[Index], accumulators: list[IRValue]
    ) -> list[IRValue]:
        """Accumulate one term of a partial vector, in the lane that a whole vector would put it in."""
        inner_tile = replace(tile, origin=[*tile.origin, *outer_indices, builder.emit_add(start, indices[0])])
        points = [(*point, *outer_zeros, 0) for point in output_points for _ in range(reduction_lanes)]
        active_lane = builder.emit_splat(
            builder.emit_cast("trunc", to_ir_value(indices[0]), "i32"), lane_count
        )
        results = []
        for index, vector_points in enumerate(split_into_vectors(points, lane_count)):
            [term] = emit_expression(inner_tile, spec.reduced_node, vector_points, lane_count)
            lanes = [(index * lane_count + lane) % reduction_lanes for lane in range(lane_count)]
            is_active = builder.emit_compare("icmp eq", active_lane, make_vector_constant(lanes, "i32"))
            results.append(combine(accumulators[index], builder.emit_select(is_active, term, identity)))
        return results

    def reduce_last_axis(outer_indices: list[Index], accumulators: list[IRValue]) -> list[IRValue]:
        def emit_iteration(indices: list[Index], carried: list[IRValue]) -> list[IRValue]:
            start = [*outer_indices, builder.emit_mul(indices[0], reduction_lanes)]
            return accumulate_terms(start, reduction_lanes, carried)

        full_count, remainder = divmod(spec.extents[-1], reduction_lanes)
        if full_count:
            accumulators = emit_reduction_loops(builder, [full_count], accumulators, emit_iteration)
        if is_symbolic(remainder):
            emit_element = partial(accumulate_element, outer_indices, full_count * reduction_lanes)
            accumulators = emit_reduction_loops(builder, [remainder], accumulators, emit_element)
        elif remainder:
            accumulators = accumulate_terms(
                [*outer_indices, full_count * reduction_lanes], remainder, accumulators
            )
        return accumulators

    initial = [identity] * ceil_div(total_lanes, lane_count)
    accumulators = emit_reduction_loops(builder, spec.extents[:-1], initial, reduce_last_axis)
    emit_epilogue(
        tile, output_points, emit_horizontal_reduction(builder, accumulators, reduction_lanes, combine)
    )
