"""Counted loops and scans with loop-carried state."""

from collections.abc import Callable, Sequence

import numpy as np

from circlet.ir import Value, build_loop, constant

type LoopBody = Callable[..., Sequence[Value]]


def build_counted_loop(body: LoopBody, state: Sequence[Value], trip_count: int) -> list[Value]:
    """Call `build_loop`, or inline the body if `trip_count` is 1."""
    if trip_count != 1:
        return build_loop(body, state, trip_count)
    results = body(constant(0, np.int32), *state)
    return [*results[: len(state)], *(output[None] for output in results[len(state) :])]


def build_scan(body: LoopBody, state: Sequence[Value], sequences: Sequence[Value]) -> list[Value]:
    """Iterate over axis 0 of `sequences`, and return (*final state, *stacked outputs).

    `body(*state, *one element of each sequence)` returns (*next state, *outputs).
    """
    length = sequences[0].shape[0]

    def build_iteration(index: Value, *carried: Value) -> Sequence[Value]:
        if length == 0:  # the body never runs, but it determines the output types
            elements = [constant(np.zeros(sequence.shape[1:], sequence.dtype)) for sequence in sequences]
        else:
            elements = [sequence[0] if length == 1 else sequence.take(index) for sequence in sequences]
        return body(*carried, *elements)

    return build_counted_loop(build_iteration, state, length)
