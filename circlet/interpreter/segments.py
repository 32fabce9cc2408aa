"""Builds a segment: the operators of a subgraph between two graph breaks, compiled as one program."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from circlet.codegen.compiled_program import SizeEvaluator
from circlet.interpreter.break_handlers import (
    SpecializedOperator,
    list_runtime_operands,
    make_dynamic_shape_handler,
)
from circlet.interpreter.live_values import LIVE_SIZES_SLOT, NO_CONSTANTS, LiveConstants
from circlet.interpreter.lowering.graph_breaks import BreakHandler, DynamicShapeBreak
from circlet.interpreter.lowering.subgraph import LoweredSubgraph, lower_subgraph
from circlet.interpreter.runtime_graph import RuntimeGraph, Slot, SlotTypes
from circlet.interpreter.segment_compiler import SegmentCompiler, SegmentExecutable
from circlet.ir import Array, DType, Shape, Value, evaluate_sizes
from circlet.limits import get_folded_constants
from circlet.records import record


@record(eq=False)
class SegmentTemplate:
    """The compiled operators before `stop_index`, whose sizes may be symbolic.

    The last segment of a subgraph returns the subgraph's outputs and then the kept tensors. Any other returns
    the `computed_slots` and then the operands of its break handler.
    """

    bind_executable: Callable[[SizeEvaluator], SegmentExecutable]
    input_slots: tuple[Slot, ...]
    stop_index: int
    tensor_shapes: dict[int, Shape]  # of the tensors that it receives or writes
    # The tensors that are live after the graph break, by origin.
    computed_slots: tuple[Slot, ...] = ()
    passthrough_slots: tuple[Slot, ...] = ()  # computed before this segment
    live_constants: LiveConstants = NO_CONSTANTS

    def bind(self, evaluate: SizeEvaluator) -> Segment:
        live_sizes = tuple(map(evaluate, self.live_constants.sizes))
        return Segment(self, self.bind_executable(evaluate), evaluate, live_sizes)


class Segment(NamedTuple):
    """A template that is bound to the shapes of its inputs."""

    template: SegmentTemplate
    executable: SegmentExecutable
    evaluate: SizeEvaluator
    live_sizes: Shape  # the shape of `LIVE_SIZES_SLOT` for the next segment

    def get_tensor_shapes(self) -> dict[int, Shape]:
        return {
            index: tuple(map(self.evaluate, shape)) for index, shape in self.template.tensor_shapes.items()
        }


def build_segment(
    compiler: SegmentCompiler,
    graph: RuntimeGraph,
    start_index: int,
    input_types: SlotTypes,
    constants: LiveConstants,
    keep: tuple[Slot, ...],
    use_numpy_engine: bool,
) -> SegmentTemplate:
    """Lower and compile the operators from `start_index` to the next graph break or the subgraph's end."""
    live_sizes = input_types[LIVE_SIZES_SLOT][0] if constants.sizes else ()
    input_types = {slot: tensor_type for slot, tensor_type in input_types.items() if slot != LIVE_SIZES_SLOT}
    lowered = lower_subgraph(
        compiler.config,
        graph,
        input_types,
        constants=constants.make_bindings(live_sizes),
        start_index=start_index,
        keep=frozenset(keep),
    )
    tensor_shapes = {
        slot: value.shape for slot, value in lowered.scope.values.items() if isinstance(slot, int)
    }
    if lowered.graph_break:
        return _build_segment_with_break(compiler, lowered, tensor_shapes, keep, use_numpy_engine)
    builder = lowered.scope.builder
    program = builder.build_program(
        list(lowered.inputs.values()), [lowered.scope[slot] for slot in (*graph.outputs, *keep)]
    )
    del lowered  # frees the folded constants that the program does not use, before compilation allocates
    executable = compiler.compile_segment(
        builder, program, None, use_numpy_engine=use_numpy_engine, is_whole_subgraph=start_index == 0
    )
    return SegmentTemplate(executable, tuple(input_types), len(graph.operators), tensor_shapes)


def _build_segment_with_break(
    compiler: SegmentCompiler,
    lowered: LoweredSubgraph,
    tensor_shapes: dict[int, Shape],
    keep: tuple[Slot, ...],
    use_numpy_engine: bool,
) -> SegmentTemplate:
    scope, stop_index, limits = lowered.scope, lowered.stop_index, compiler.config.limits
    graph, kept_slots = scope.graph, frozenset(keep)
    passthrough: dict[Slot, Value] = {}
    folded: dict[Slot, Value] = {}
    computed: dict[Slot, Value] = {}
    size_tensors: dict[Slot, tuple[Array, DType]] = {}
    for slot, value in scope.values.items():
        if slot in kept_slots or graph.is_live_after(slot, stop_index):
            if value is lowered.inputs.get(slot):
                passthrough[slot] = value
            elif value.data is not None:
                folded[slot] = value
            elif (sizes := evaluate_sizes(value)) is not None:
                size_tensors[slot] = sizes, value.dtype
            else:
                computed[slot] = value
    live_bytes = sum(value.nbytes for value in (*passthrough.values(), *computed.values()))
    limits.check("arena_bytes", live_bytes, "the memory for intermediate tensors")

    break_handler: BreakHandler
    if isinstance(lowered.graph_break, DynamicShapeBreak):
        break_handler = make_dynamic_shape_handler(graph, stop_index, lowered.graph_break, limits)
        handler_operands = list_runtime_operands(lowered.graph_break.operands)
    else:
        operands = scope.get_operands(stop_index)
        break_handler = SpecializedOperator(compiler, graph, stop_index, operands, use_numpy_engine)
        handler_operands = list_runtime_operands(operands)

    # The program takes only the live tensors that it reads.
    program = scope.builder.build_program([], [*computed.values(), *handler_operands])
    used_values = set(program.values)
    inputs = {slot: value for slot, value in lowered.inputs.items() if value in used_values}
    program = replace(program, inputs=tuple(inputs.values()))

    folding_tracker = get_folded_constants()
    live_constants = LiveConstants(folded, folding_tracker.live_bytes if folding_tracker else 0, size_tensors)
    executable = compiler.compile_segment(
        scope.builder, program, break_handler, use_numpy_engine=use_numpy_engine
    )
    return SegmentTemplate(
        executable,
        tuple(inputs),
        stop_index,
        tensor_shapes,
        tuple(computed),
        tuple(passthrough),
        live_constants,
    )
