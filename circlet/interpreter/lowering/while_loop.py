"""Lowers WHILE to unrolled code, to a `Loop` primitive, or, if neither applies, to a loop in Python."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from circlet.errors import ModelError
from circlet.interpreter.lowering.graph_breaks import DynamicShapeBreak, GraphBreak, RuntimeContext
from circlet.interpreter.lowering.program_builder import ProgramBuilder
from circlet.ir import Array, Value, build_loop, evaluate_sizes
from circlet.records import record

# Unrolling makes the counter a constant, and so each iteration's slices static, but it adds compile time.
MAX_UNROLLED_OPERATORS = 3000  # in one program
MAX_SHORT_LOOP_OPERATORS = 128  # a longer loop is unrolled only if it cannot be a `Loop`


class _UncarriedStateFound(Exception):
    """The body uses state that the loop does not carry yet, so the loop must be built again."""


@record(eq=False)
class WhileLoop:
    """One WHILE operator in the program that `builder` is building."""

    builder: ProgramBuilder
    inline_subgraph: Callable[[int, Sequence[Value]], list[Value]]  # (subgraph index, arguments) -> outputs
    condition_index: int
    body_index: int

    def lower(self, initial_values: Sequence[Value]) -> list[Value]:
        """Return the loop's results, or raise the graph break that runs it in Python."""
        builder, saved_updates = self.builder, self.builder.state_updates
        attempts: list[Callable[[Sequence[Value]], list[Value] | None]] = [
            self._build_loop_primitive,
            self._try_peel_first_iteration,
            self._try_unroll,
        ]
        if builder.prefers_unrolling:
            attempts.insert(0, attempts.pop())
        else:
            attempts.insert(0, partial(self._try_unroll, is_short_only=True))
        for attempt in attempts:
            with suppress(GraphBreak):
                if (results := attempt(initial_values)) is not None:
                    return results
            builder.state_updates = saved_updates
        handler = partial(_run_python_loop, self.condition_index, self.body_index)
        raise DynamicShapeBreak(handler, initial_values)

    def _inline_condition(self, values: Sequence[Value]) -> Value:
        return _get_condition_scalar(self.inline_subgraph(self.condition_index, values))

    def _try_peel_first_iteration(self, values: Sequence[Value]) -> list[Value] | None:
        """Start the `Loop` at the second iteration, for values whose shapes change only in the first."""
        condition = evaluate_sizes(self._inline_condition(values))
        if condition is None or not condition.item():
            return None
        return self._build_loop_primitive(self.inline_subgraph(self.body_index, values))

    def _try_unroll(self, values: Sequence[Value], *, is_short_only: bool = False) -> list[Value] | None:
        """Return the results, or None if a condition is not constant or the program's budget runs out."""
        builder, limit = self.builder, MAX_UNROLLED_OPERATORS
        if is_short_only:
            limit = min(builder.unrolled_operator_count + MAX_SHORT_LOOP_OPERATORS, limit)
        while builder.unrolled_operator_count < limit:
            previous_count, previous_unrolled_count = builder.operator_count, builder.unrolled_operator_count
            condition = self._inline_condition(values).data
            if condition is None:
                return None
            if not condition.item():
                return list(values)
            values = self.inline_subgraph(self.body_index, values)
            # An iteration costs at least 1, so that a loop without operators ends too. Nested loops have
            # already added their own cost.
            iteration_cost = 1 + builder.operator_count - previous_count
            builder.unrolled_operator_count = max(
                builder.unrolled_operator_count, previous_unrolled_count + iteration_cost
            )
        builder.has_skipped_unrolling |= is_short_only
        return None

    def _build_loop_primitive(self, initial_values: Sequence[Value]) -> list[Value]:
        """Build a `Loop` that carries the condition, the values that the body changes, and modified state."""
        builder, body = self.builder, self.builder.config.graphs[self.body_index]
        if not len(body.inputs) == len(body.outputs) == len(initial_values):
            raise ModelError(
                f"the loop body must have {len(initial_values)} inputs and outputs, "
                f"but has {len(body.inputs)} inputs and {len(body.outputs)} outputs"
            )
        # Loop-invariant values stay outside the loop, so that weights and handles remain constants.
        varying_indices = [
            index
            for index, (input_tensor, output_tensor) in enumerate(zip(body.inputs, body.outputs, strict=True))
            if input_tensor != output_tensor
        ]
        initial_condition = self._inline_condition(initial_values).reshape()
        entry_updates = builder.state_updates
        carried_names: list[str] = []  # of the state arrays that the loop carries

        def unpack_loop_state(carried: Sequence[Value]) -> list[Value]:
            """Make the carried state current, and return the body's arguments."""
            carried_state = carried[len(varying_indices) :]
            builder.state_updates = entry_updates | dict(zip(carried_names, carried_state, strict=True))
            varying_values = dict(zip(varying_indices, carried, strict=False))
            return [varying_values.get(index, value) for index, value in enumerate(initial_values)]

        def pack_loop_state(values: Sequence[Value]) -> list[Value]:
            return [*(values[index] for index in varying_indices), *map(builder.read_state, carried_names)]

        def build_iteration(_counter: Value, _condition: Value, *carried: Value) -> list[Value]:
            state_input_count = len(builder.state_inputs)
            values = self.inline_subgraph(self.body_index, unpack_loop_state(carried))
            if any(values[index].shape != initial_values[index].shape for index in varying_indices):
                raise GraphBreak
            next_condition = self._inline_condition(values).reshape()
            uncarried_names = [
                name
                for name, value in builder.state_updates.items()
                if value is not entry_updates.get(name) and name not in carried_names
            ]
            # A state placeholder must be created before the loop, so a first read also forces a rebuild.
            if uncarried_names or len(builder.state_inputs) > state_input_count:
                carried_names.extend(uncarried_names)
                raise _UncarriedStateFound
            return [next_condition, *pack_loop_state(values)]

        while True:
            builder.state_updates = entry_updates
            try:
                results = build_loop(build_iteration, [initial_condition, *pack_loop_state(initial_values)])
            except _UncarriedStateFound:
                continue
            return unpack_loop_state(results[1:])


def _run_python_loop(
    condition_index: int, body_index: int, runtime: RuntimeContext, *initial_arrays: Array
) -> Sequence[Array]:
    arrays: Sequence[Array] = initial_arrays
    is_resized = False  # shapes that change between iterations are not worth compiling for
    while True:
        condition = runtime.run_subgraph(condition_index, arrays, use_numpy_engine=is_resized)
        if not _get_condition_scalar(condition).item():
            return arrays
        arrays = runtime.run_subgraph(body_index, arrays, use_numpy_engine=is_resized)
        is_resized = [array.shape for array in arrays] != [array.shape for array in initial_arrays]


def _get_condition_scalar[Result: (Value, Array)](results: Sequence[Result]) -> Result:
    if len(results) != 1 or results[0].size != 1 or results[0].dtype != bool:
        actual = ", ".join(f"{result.dtype}{list(result.shape)}" for result in results) or "nothing"
        raise ModelError(f"the loop condition must return one bool, but returns {actual}")
    return results[0]
