"""Finds the results that can be computed by updating a parameter in place."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from circlet.codegen.plan.layer_calls import get_layer_call
from circlet.ir import GetResult, Reshape, UpdateSlice, Value, topological_sort


class InPlaceUpdate(NamedTuple):
    parameter: Value
    updates: list[Value]  # the `UpdateSlice` values between the result and the parameter, last first
    # If so, other values read the parameter, and nothing reads the result. It is then stored after all else.
    is_deferred: bool


def _walk_updated_operands(value: Value) -> Iterator[Value]:
    yield value
    while isinstance(value.primitive, Reshape | UpdateSlice):
        value = value.operands[0]
        yield value


def _get_updated_operand(result: Value) -> Value | None:
    """If `result` is that of a layer call which updates an operand in place, return the operand."""
    if call := get_layer_call(result):
        for input_index, output_index in call.layer.schedule.in_place_pairs:
            if result.primitive == GetResult(output_index, (result.shape, result.dtype)):
                return result.operands[0].operands[input_index]
    return None


def find_in_place_updates(results: Sequence[Value]) -> dict[int, InPlaceUpdate]:
    """Map the index of each such result to its update. Each parameter has at most one."""
    chains = {
        index: chain
        for index, result in enumerate(results)
        if (chain := list(_walk_updated_operands(result)))[-1].primitive is None
        and chain[-1].data is None
        and any(isinstance(value.primitive, UpdateSlice) for value in chain)
    }
    call_operands = {
        index: item
        for index, result in enumerate(results)
        if (item := _get_updated_operand(result)) is not None
    }
    if not chains and not call_operands:
        return {}
    use_counts = Counter(operand for value in topological_sort(results) for operand in value.operands)
    use_counts.update(results)
    updates_by_parameter: dict[Value, tuple[int, InPlaceUpdate]] = {}
    for index, parameter in call_operands.items():
        if use_counts[parameter] == 1:
            updates_by_parameter.setdefault(
                parameter, (index, InPlaceUpdate(parameter, [], is_deferred=False))
            )
    for index, chain in chains.items():
        updates = [value for value in chain if isinstance(value.primitive, UpdateSlice)]
        split = chain.index(updates[0]) + 1
        if all(use_counts[value] == 1 for value in chain[split:]):
            updates_by_parameter.setdefault(
                chain[-1], (index, InPlaceUpdate(chain[-1], updates, is_deferred=False))
            )
        elif len(updates) == 1 and all(use_counts[value] == 1 for value in chain[:split]):
            updates_by_parameter.setdefault(
                chain[-1], (index, InPlaceUpdate(chain[-1], updates, is_deferred=True))
            )
    return dict(updates_by_parameter.values())
