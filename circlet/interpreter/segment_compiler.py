"""Compiles the program of a segment with the model's engine, and binds it to the model's state."""

from collections.abc import Callable, Sequence
from threading import RLock

from circlet import ir
from circlet.codegen.compiled_program import SizeEvaluator
from circlet.interpreter.engines import Engine, ExecutableFactory
from circlet.interpreter.lowering.graph_breaks import BreakHandler, RuntimeContext
from circlet.interpreter.lowering.program_builder import LoweringConfig, ProgramBuilder
from circlet.interpreter.state import StateBinding
from circlet.ir import Array, Executable, NumpyExecutable, Program
from circlet.ir.symbolic import get_size_environment
from circlet.records import record

type ProgramTransform = Callable[[Program], Program]

PLAN_CACHE_SIZE = 64  # entries for each subgraph, keyed by input shapes and kept tensors
SEGMENT_CACHE_SIZE = 128  # compiled programs for each graph break
BOUND_SEGMENT_CACHE_SIZE = 1024  # entries for each graph break, keyed by the shapes or contents that reach it

_NON_ARITHMETIC_PRIMITIVES = (
    *(ir.Broadcast, ir.Concat, ir.Gather, ir.Pad, ir.Reshape),
    *(ir.Slice, ir.Transpose, ir.HostCallback, ir.GetResult),
)


@record(eq=False)
class SegmentExecutable:
    """A compiled program, its state, and the handler for the graph break that ends it, if any."""

    executable: Executable
    state_binding: StateBinding
    break_handler: BreakHandler | None
    forwarded_indices: list[int] | None  # of the inputs, if the program only passes them to its break handler

    def __call__(self, runtime: RuntimeContext, inputs: Sequence[Array]) -> list[Array]:
        """Run the program, but not the break handler."""
        if self.forwarded_indices is not None:
            return [inputs[index] for index in self.forwarded_indices]
        if not self.state_binding.names:
            outputs: list[Array] = []
            is_done = self.executable.try_fast_call((), tuple(inputs), outputs)
            return outputs if is_done else self.executable(inputs)
        runtime.lock_and_snapshot(self.state_binding.updated_names)
        return self.executable(inputs, self.state_binding.get_arrays())


@record(eq=False)
class SegmentBinder:
    """Binds the sizes of a compiled program."""

    program: ExecutableFactory
    state_binding: StateBinding
    break_handler: BreakHandler | None
    forwarded_indices: list[int] | None = None

    def __call__(self, evaluate: SizeEvaluator) -> SegmentExecutable:
        return SegmentExecutable(
            self.program(evaluate), self.state_binding, self.break_handler, self.forwarded_indices
        )


class SegmentCompiler:
    """The compilation settings of one model. `transform_program` rewrites each program before compilation."""

    def __init__(
        self,
        config: LoweringConfig,
        engine: Engine,
        transform_program: ProgramTransform | None = None,
    ) -> None:
        self.config = config
        self.engine = engine
        self.lock = RLock()  # held while compiling; acquire it after the state's lock, not before
        self.transform_program = transform_program

    def compile_segment(
        self,
        builder: ProgramBuilder,
        program: Program,
        break_handler: BreakHandler | None,
        *,
        use_numpy_engine: bool,
        is_whole_subgraph: bool = False,
    ) -> SegmentBinder:
        """Compile `program`, which `builder` has built, and return the function that binds its sizes.

        A static part of a subgraph that only moves data runs on NumPy: both engines give identical bits for
        it, and compiling gains little.
        """
        if self.transform_program:
            program = self.transform_program(program)
        output_bytes = sum(value.nbytes for value in program.outputs)
        self.config.limits.check("arena_bytes", output_bytes, "the memory for the outputs")
        state_binding = builder.make_state_binding()
        if break_handler and not program.state and set(program.outputs) <= set(program.inputs):
            forwarded_indices = [program.inputs.index(value) for value in program.outputs]
            empty_program = NumpyExecutable(Program((), ()))
            return SegmentBinder(lambda _: empty_program, state_binding, break_handler, forwarded_indices)
        is_static_part = not (is_whole_subgraph or get_size_environment().samples)
        use_numpy = use_numpy_engine or (is_static_part and _is_data_movement_only(program))
        compiled = self.engine.compile_program(program, use_numpy=use_numpy)
        return SegmentBinder(compiled, state_binding, break_handler)


def _is_data_movement_only(program: Program) -> bool:
    return all(
        value.primitive is None or isinstance(value.primitive, _NON_ARITHMETIC_PRIMITIVES)
        for value in program.values
    )
