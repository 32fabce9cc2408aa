"""Finds runs of consecutive layers that apply the same primitives, wired in the same way."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from circlet.codegen.passes.pattern_matching import build_user_map
from circlet.ir import Array, Concat, Pad, Program, Transpose, Value

type Layer = Sequence[Value]  # consecutive computed values

_MIN_LAYER_VALUES = 32
_MIN_SAVED_VALUES = 512  # fewer compile quickly, and keep every optimization across layers
_MAX_CANDIDATE_PERIODS = 8
# The passes and the scheduler merge these with their neighbors, which a boundary would prevent.
_MERGING_PRIMITIVES = (Pad, Concat, Transpose)
_SINGLE_USE_COST, _PROHIBITIVE_COST = 3, 1 << 20


def _number_operations(values: Sequence[Value]) -> Array:
    """Return equal numbers for values with the same primitive and the same operand types."""
    numbers: dict[object, int] = {}
    signatures = (
        (value.primitive, *[(item.shape, item.dtype, item.data is None) for item in value.operands])
        for value in values
    )
    return np.array([numbers.setdefault(signature, len(numbers)) for signature in signatures])


def _find_periodic_range(numbers: Array) -> tuple[range, int]:
    """Return the range in which the most numbers equal those one period earlier, and that period."""
    order = np.argsort(numbers, stable=True)
    gaps = np.diff(order)[np.diff(numbers[order]) == 0]
    best_start = best_length = best_period = 0
    for period, _ in Counter(gaps[gaps >= _MIN_LAYER_VALUES].tolist()).most_common(_MAX_CANDIDATE_PERIODS):
        mismatches = np.flatnonzero(np.concat([[True], numbers[period:] != numbers[:-period], [True]]))
        lengths = np.diff(mismatches) - 1
        if lengths.max() > best_length:
            best_start, best_length, best_period = (
                int(mismatches[lengths.argmax()]),
                int(lengths.max()),
                period,
            )
    return range(best_start, best_start + best_length + best_period), best_period


def _compute_boundary_costs(values: Sequence[Value]) -> Array:
    """Return the cost of a boundary before each value: about the number of values that cross it."""
    indices, changes = {value: index for index, value in enumerate(values)}, np.zeros(len(values) + 1, int)
    for value, users in build_user_map(values).items():
        if value in indices:
            changes[indices[value] + 1] += (cost := _SINGLE_USE_COST if len(users) == 1 else 1)
            changes[indices[users[-1]] + 1] -= cost
            for user in users:
                if (
                    any(isinstance(item.primitive, _MERGING_PRIMITIVES) for item in (value, user))
                    and indices[user] - indices[value] < _MIN_LAYER_VALUES
                ):
                    changes[indices[value] + 1] += _PROHIBITIVE_COST
                    changes[indices[user] + 1] -= _PROHIBITIVE_COST
    return changes.cumsum()


def _get_wiring(layer: Layer) -> list[int | None]:
    """Return the index in `layer` of each operand of each value, or None for one from outside."""
    indices = {value: index for index, value in enumerate(layer)}
    return [indices.get(operand) for value in layer for operand in value.operands]


def _iterate_runs(values: Sequence[Value], numbers: Array, costs: Array) -> Iterator[list[Layer]]:
    periodic, period = _find_periodic_range(numbers)
    if len(periodic) - period < max(_MIN_SAVED_VALUES, period):
        return
    yield from _iterate_runs(values[: periodic.start], numbers[: periodic.start], costs)
    first = min(periodic[:period], key=lambda start: costs[start + period])
    if costs[first + period] < _PROHIBITIVE_COST:
        layers = [
            values[start : start + period] for start in range(first, periodic.stop - period + 1, period)
        ]
        for _, group in groupby(layers, _get_wiring):
            if (len(run := list(group)) - 1) * period >= _MIN_SAVED_VALUES:
                yield run
    yield from _iterate_runs(values[periodic.stop :], numbers[periodic.stop :], costs[periodic.stop :])


def find_repeated_layers(program: Program) -> list[list[Layer]]:
    """Return disjoint runs of isomorphic layers, in order. Their constants may differ."""
    values = [value for value in program.values if value.primitive]
    if len(values) <= _MIN_SAVED_VALUES:
        return []
    return list(_iterate_runs(values, _number_operations(values), _compute_boundary_costs(values)))
