"""Bounds the magnitudes in a tensor. For a cache that is updated in place, that costs O(new elements).

The program gets one more state scalar for each such cache. The runtime keeps it with the cache's array, and
makes it negative whenever other code may have written the array, as the caller of `run` always may. Only
then is the whole cache scanned.
"""

import math
from collections.abc import Sequence

import numpy as np

from circlet.codegen.abi import MIN_BOUNDED_CACHE_BYTES
from circlet.codegen.passes.attention.operands import StoredOperand
from circlet.ir import (
    DynamicSlice,
    Program,
    Reshape,
    UpdateSlice,
    Value,
    apply,
    constant,
    maximum,
    placeholder,
    where,
)
from circlet.ir.symbolic import Symbol, is_symbolic
from circlet.records import record

_MAX_SCANNED_PARTS = 16


@record(eq=False)
class BoundedProgram(Program):
    # For each trailing entry of `state` that is a bound: the indices of its cache's parameter and result.
    bounded_caches: tuple[tuple[int, int], ...] = ()


def get_bounded_caches(program: Program) -> tuple[tuple[int, int], ...]:
    return program.bounded_caches if isinstance(program, BoundedProgram) else ()


def add_bound_state(
    program: Program, state: Sequence[tuple[Value, Value]], bounded_caches: Sequence[tuple[int, int]]
) -> Program:
    caches = (*get_bounded_caches(program), *bounded_caches)
    return BoundedProgram(program.inputs, program.outputs, (*program.state, *state), caches)


def _compute_max_bits(x: Value, axes: Sequence[int] | None = None) -> Value:
    """Return the bits of the largest magnitude. As integers they order like floats, with NaNs on top."""
    return (x.bitcast(np.int32) & 0x7FFFFFFF).max(axes)


def _strip_reshape(value: Value) -> Value:
    return value.operands[0] if isinstance(value.primitive, Reshape) else value


class MagnitudeBounds:
    """Builds bounds for the values of `program`, from their counterparts in `rewritten`."""

    def __init__(self, program: Program, rewritten: dict[Value, Value], *, remembers_bounds: bool) -> None:
        self._rewritten = rewritten
        self._parameter_indices = {value: index for index, value in enumerate(program.parameters)}
        self._result_indices = {_strip_reshape(value): index for index, value in enumerate(program.results)}
        self._remembers_bounds = remembers_bounds
        self._bounds: dict[Value, Value] = {}
        self.state: list[tuple[Value, Value]] = []
        self.bounded_caches: list[tuple[int, int]] = []

    def is_remembered(self, value: Value) -> bool:
        """Return whether `value` is a view of a cache whose bound can be carried from call to call."""
        base = StoredOperand.trace(value).base
        return (
            self._remembers_bounds
            and isinstance(base.primitive, UpdateSlice)
            and base in self._result_indices
            and _strip_reshape(base.operands[0]) in self._parameter_indices
            and not is_symbolic(*base.shape)
            and base.nbytes >= MIN_BOUNDED_CACHE_BYTES
        )

    def _compute_cache_bits(self, cache: Value, may_scan: Value) -> Value:
        previous_bits, updated = placeholder((), np.int32), self._rewritten[cache]
        # Threads divide the first axis, and each reads the parts along the second as concurrent streams.
        part_count = math.gcd(math.prod(cache.shape[:-1]), _MAX_SCANNED_PARTS)
        group_count = min(part_count, 2)
        parts = updated.reshape(group_count, part_count // group_count, -1, cache.shape[-1])
        row_count = Symbol(f"scanned_rows{len(self.state)}", 1, parts.shape[2], is_runtime=True)
        scanned_rows = where((previous_bits < 0) & may_scan, constant(parts.shape[2], np.int64), 1)
        scanned = apply(
            DynamicSlice(2, row_count.to_size(), row_count), parts, constant(0, np.int32), scanned_rows
        )
        scanned_bits = _compute_max_bits(scanned, axes=(2, 3)).max()
        bits = maximum(maximum(previous_bits, scanned_bits), _compute_max_bits(updated.operands[1]))
        bits = where((previous_bits < 0) & ~may_scan, previous_bits, bits)  # -1 is a NaN
        self.state.append((previous_bits, bits))
        parameter_index = self._parameter_indices[_strip_reshape(cache.operands[0])]
        self.bounded_caches.append((parameter_index, self._result_indices[cache]))
        return bits

    def restrict_scan(self, cache: Value, may_scan: Value) -> None:
        """Leave the bound of a remembered `cache` NaN in a call that does not know it, unless `may_scan`."""
        if (base := StoredOperand.trace(cache).base) not in self._bounds:
            self._bounds[base] = self._compute_cache_bits(base, may_scan).bitcast(np.float32)

    def get_bound(self, value: Value) -> Value:
        """Return a float32 scalar that is at least each magnitude in `value`, or NaN if it has a NaN."""
        operand = StoredOperand.trace(value)
        base = operand.base
        if self.is_remembered(base):
            self.restrict_scan(base, constant(True))
        elif base not in self._bounds:
            self._bounds[base] = _compute_max_bits(self._rewritten[base]).bitcast(np.float32)
        bound = self._bounds[base]
        if not operand.scalings:
            return bound
        # The scalings are monotonic, so the extremes are at the ends. The last term keeps a NaN.
        return maximum(abs(operand.apply_scalings(bound)), abs(operand.apply_scalings(-bound))) + bound * 0
