"""The NumPy engine: evaluates a program one primitive at a time. It is the oracle for generated code."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from circlet.diagnostics import prefix_message
from circlet.errors import RunError
from circlet.ir.ops.data_movement import VIEWS
from circlet.ir.primitive import TUPLE_DTYPE, Array, TensorType
from circlet.ir.program import Program, reject_fast_call
from circlet.ir.symbolic import get_sample
from circlet.ir.value import Value
from circlet.limits import get_current_limits


def _evaluate_value(value: Value, operands: Sequence[Any]) -> Any:
    assert value.primitive is not None
    try:
        result = value.primitive.evaluate(*operands)
    except RunError as error:
        raise RunError(prefix_message(value.source_location, str(error))) from error.__cause__
    return result if value.dtype == TUPLE_DTYPE else np.asarray(result, value.dtype)


class NumpyExecutable:
    """Evaluates primitives in order, and frees each array after its last use."""

    try_fast_call = staticmethod(reject_fast_call)

    def __init__(self, program: Program) -> None:
        self.output_types: Sequence[TensorType] = [(value.shape, value.dtype) for value in program.outputs]
        self.in_place_pairs: Sequence[tuple[int, int]] = ()
        self._parameters = program.parameters
        self._results = program.results
        self._output_count = len(program.outputs)
        self._constants = {value: value.data for value in program.values if value.data is not None}
        last_users = {operand: value for value in program.values for operand in value.operands}
        # Each operation in execution order, with the operands that are dead after it.
        self._schedule: dict[Value, list[Value]] = {value: [] for value in program.values if value.primitive}
        for operand in last_users.keys() - set(self._results):
            self._schedule[last_users[operand]].append(operand)
        get_current_limits().check(
            "arena_bytes", self._compute_peak_bytes(), "the size of the intermediate tensors"
        )

    def _compute_peak_bytes(self) -> int:
        """Return the largest total size of simultaneously live intermediate arrays, not counting views."""
        results, owners = set(self._results), dict[Value, Value]()
        reference_counts: Counter[Value] = Counter()
        live_bytes = peak_bytes = 0
        for value, dead_operands in self._schedule.items():
            if isinstance(value.primitive, VIEWS):
                if value.operands[0] in owners:
                    owners[value] = owners[value.operands[0]]
                    reference_counts[owners[value]] += 1
            elif value not in results:
                owners[value], reference_counts[value] = value, 1
                live_bytes += get_sample(value.nbytes)
            peak_bytes = max(peak_bytes, live_bytes)
            for owner in (owners[operand] for operand in dead_operands if operand in owners):
                reference_counts[owner] -= 1
                live_bytes -= 0 if reference_counts[owner] else get_sample(owner.nbytes)
        return peak_bytes

    def __call__(
        self, inputs: Sequence[Array], state: tuple[Array, ...] = (), outputs: list[Array] | None = None, /
    ) -> list[Array]:
        arrays = self._constants | dict(zip(self._parameters, [*inputs, *state], strict=True))
        with np.errstate(all="ignore"):
            for value, dead_operands in self._schedule.items():
                arrays[value] = _evaluate_value(value, [arrays[operand] for operand in value.operands])
                for operand in dead_operands:
                    del arrays[operand]
        results = [np.array(arrays[value], order="C") for value in self._results]
        for array, updated in zip(state, results[self._output_count :], strict=True):
            array[...] = updated
        for array, result in zip(outputs or (), results, strict=False):
            array[...] = result
        return outputs or results[: self._output_count]
