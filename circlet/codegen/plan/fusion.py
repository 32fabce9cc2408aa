"""Decides which values are materialized in memory. Every other value is fused into the kernel that uses it.

A kernel contains at most one reduction, and no reduction is computed by two kernels. Beyond that, a value is
materialized if fusing it would compute it more than once.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from circlet.codegen.lowered_ops import ELEMENTWISE, REDUCTIONS, Copy, FlipSignBit
from circlet.codegen.size_estimates import get_nominal_size
from circlet.ir import (
    Bitcast,
    BlockwiseMatmul,
    Cast,
    Concat,
    Contraction,
    Gather,
    Map,
    Pad,
    Reduce,
    ReduceWindow,
    Reshape,
    UpdateSlice,
    Value,
)
from circlet.ir.ops.data_movement import VIEWS

FUSIBLE = (*ELEMENTWISE, *VIEWS, *REDUCTIONS, Gather)
_MAX_SCALAR_RECOMPUTATIONS = 3  # recomputing a scalar is cheaper than a kernel call of its own
_MAX_CHAIN_LENGTH = 96  # bounds a kernel's code size, and the recursion depth of the searches through it


def is_rematerializable(value: Value) -> bool:
    """Return whether `value` is cheaper to recompute than to store: a view, or a widening with an offset."""
    primitive = value.primitive
    if isinstance(primitive, Map) and primitive.function == "add" and value.operands[1].data is not None:
        return isinstance(value.operands[0].primitive, Cast) and is_rematerializable(value.operands[0])
    if isinstance(primitive, Cast):
        return value.dtype.itemsize > value.operands[0].dtype.itemsize
    return isinstance(primitive, (*VIEWS, FlipSignBit, Bitcast))


def get_view_base(value: Value) -> Value:
    while isinstance(value.primitive, VIEWS):
        value = value.operands[0]
    return value


class _Consumer(NamedTuple):
    """A kernel into which a value would be fused."""

    kernel: object  # the value that the kernel stores, or the index of a copy
    is_repeated: bool  # whether it would evaluate each element more than once, as under a broadcast


class FusionPlanner:
    """Selects the materialized values. `partition_graph` adds those that no loop nest can fuse."""

    def __init__(self, values: Sequence[Value], results: Sequence[Value]) -> None:
        self.materialized = {value for value in values if not isinstance(value.primitive, FUSIBLE)}
        self.use_counts = Counter([*results, *(operand for value in values for operand in value.operands)])
        # The reduction in whose epilogue each value can be computed.
        self._reductions: dict[Value, Value] = {}
        self._copied = list(results)  # values that a kernel writes to a destination chosen by their user
        for value in values:
            self._apply_operand_constraints(value)
        copied_bases = list(map(get_view_base, self._copied))
        self.materialized.update(base for base in copied_bases if not is_rematerializable(base))
        self._materialize_shared_values(values)
        self._separate_reductions(values)
        self.materialized.update(
            [base for base in copied_bases if self.find_fused_reduction(base) is not None]
        )
        self._materialize_shared_values(values)

    def _apply_operand_constraints(self, value: Value) -> None:
        """Record the operands that the primitive of `value` must read from memory."""
        primitive, operands = value.primitive, value.operands
        if isinstance(primitive, Concat | Pad | Copy | UpdateSlice):
            self._copied += operands
        elif isinstance(primitive, Contraction | BlockwiseMatmul | ReduceWindow):
            self.materialized.add(get_view_base(operands[0]))
            self._copied += operands[1:]
        elif isinstance(primitive, Gather):
            self.materialized.add(get_view_base(operands[1]))
        elif not isinstance(primitive, (*ELEMENTWISE, *VIEWS, Reduce)):
            self.materialized.update(map(get_view_base, operands))

    def _materialize_shared_values(self, values: Sequence[Value]) -> None:
        """Materialize each value that would be computed by several kernels, or repeatedly by one."""
        consumers: dict[Value, set[_Consumer]] = {value: set() for value in values}
        for copy_index, value in enumerate(self._copied):
            consumers[value].add(_Consumer(copy_index, False))
        for value in reversed(values):
            is_scalar = value.size == 1 and isinstance(value.primitive, ELEMENTWISE)
            kernel_count = len({consumer.kernel for consumer in consumers[value]})
            is_shared = kernel_count > (_MAX_SCALAR_RECOMPUTATIONS if is_scalar else 1)
            is_repeated = any(consumer.is_repeated for consumer in consumers[value])
            if (is_shared or is_repeated) and not is_rematerializable(value):
                self.materialized.add(value)
            kernels = {_Consumer(value, False)} if value in self.materialized else consumers[value]
            if isinstance(value.primitive, Gather):
                table = value.operands[0]
                consumers[table] |= (
                    kernels if get_nominal_size(table.size - value.size) >= 0 else {_Consumer(value, True)}
                )
            elif isinstance(value.primitive, (*ELEMENTWISE, *VIEWS, Reduce)):
                for operand in value.operands:
                    if operand in self.materialized:
                        continue
                    is_broadcast = get_nominal_size(operand.size) < get_nominal_size(value.size)
                    consumers[operand] |= (
                        {_Consumer(k, True) for k, _ in kernels} if is_broadcast else kernels
                    )

    def _separate_reductions(self, values: Sequence[Value]) -> None:
        """Materialize values until every kernel has at most one reduction and a bounded expression."""
        chain_lengths: dict[Value, int] = {}
        for value in values:
            fused_operands = [operand for operand in value.operands if operand not in self.materialized]
            chain_lengths[value] = 1 + max((chain_lengths[operand] for operand in fused_operands), default=0)
            if chain_lengths[value] > _MAX_CHAIN_LENGTH:
                self.materialized.add(value)
            reductions = {
                operand: reduction
                for operand in fused_operands
                if (reduction := self.find_fused_reduction(operand)) is not None
            }
            kept = None
            if reductions and isinstance(value.primitive, (*ELEMENTWISE, Reshape)):
                # Prefer a contraction or a window, and then the latest reduction.
                kept = max(
                    (reduction for reduction in reductions.values() if reduction.size == value.size),
                    key=lambda reduction: (
                        not isinstance(reduction.primitive, Reduce),
                        reduction.creation_index,
                    ),
                    default=None,
                )
            for operand, reduction in reductions.items():
                if reduction is not kept:
                    self._materialize_narrowest(operand)
            if isinstance(value.primitive, REDUCTIONS):
                self._reductions[value] = value
            elif kept is not None:
                self._reductions[value] = kept

    def find_fused_reduction(self, value: Value) -> Value | None:
        """Return the reduction that the kernel which computes `value` contains, if any."""
        reduction = self._reductions.get(value)
        frontier = {value}
        while reduction is not None and frontier and reduction not in frontier:
            frontier = {
                operand for user in frontier for operand in self._get_epilogue_operands(user, reduction)
            }
        return reduction if frontier else None

    def _get_epilogue_operands(self, value: Value, reduction: Value) -> set[Value]:
        """Return the fused operands of `value` that depend on `reduction`."""
        return {
            operand
            for operand in value.operands
            if operand not in self.materialized and self._reductions.get(operand) is reduction
        }

    def _materialize_narrowest(self, value: Value) -> None:
        """Materialize the narrowest value that lies on every path from the fused reduction to `value`."""
        reduction, dominators = self._reductions[value], [value]
        while dominators[-1] is not reduction:
            operands = self._get_epilogue_operands(dominators[-1], reduction)
            if len(operands) != 1:
                break
            dominators.append(operands.pop())
        self.materialized.add(
            min(
                dominators,
                key=lambda item: (item.dtype.itemsize, isinstance(item.primitive, Reshape | FlipSignBit)),
            )
        )

    def break_fusion(self, unfusable: Value, root: Value) -> None:
        """Materialize more values, because `unfusable` could not be fused into the kernel of `root`."""
        reduction, previous_count = self.find_fused_reduction(root), len(self.materialized)
        if (
            reduction is not None
            and self.find_fused_reduction(unfusable) is reduction
            and unfusable is not reduction
        ):
            operands = self._get_epilogue_operands(unfusable, reduction)
            for operand in sorted(operands, key=lambda value: value.creation_index):
                self._materialize_narrowest(operand)
        elif unfusable is root:
            self.materialized.update(operand for operand in root.operands if operand.primitive)
        else:
            self.materialized.add(unfusable)
        assert len(self.materialized) > previous_count, f"no kernel can compute {unfusable}"
