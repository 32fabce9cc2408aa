"""Builds the expression and memory accesses of one kernel, following views down to materialized values."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from circlet.codegen.analysis.affine_index import AffineIndex, AffineTerm, compute_dense_strides
from circlet.codegen.integer_math import round_up_to_power_of_two
from circlet.codegen.loop_ir import Access, Accumulator, Immediate, IndirectTerm, Node, TableLookup
from circlet.codegen.lowered_ops import ELEMENTWISE, Lookup, has_polynomial
from circlet.codegen.plan.buffers import Buffer, StridedView, create_packed_buffer
from circlet.codegen.plan.weight_packing import RepeatTable
from circlet.codegen.size_estimates import get_nominal_size
from circlet.codegen.targets import Target
from circlet.ir import DType, Gather, Map, Primitive, Shape, Value, constant
from circlet.ir.ops.data_movement import VIEWS
from circlet.ir.symbolic import Symbol, get_bounds, is_runtime, is_same_size, replace_atoms
from circlet.records import record

_MAX_NODES = 600
_MIN_TABLE_BYTES = 256  # the emitter loads whole vectors from this much of a table


class UnfusableError(Exception):
    """`value` has no affine index in this loop nest, so it needs a kernel of its own."""

    def __init__(self, value: Value) -> None:
        self.value = value


class BufferProvider(Protocol):
    """Gives a loop nest the locations of its operands. The `ensure` methods may schedule a copy."""

    target: Target
    runtime_sizes: dict[Symbol, Buffer]  # the location of each run-time symbol that has been computed

    def get_view(self, value: Value) -> StridedView | None:
        """Return the view of a materialized value, or None for a fused one."""

    def ensure_dense_copy(self, value: Value) -> StridedView:
        """Return a row-major copy of `value`."""

    def ensure_strided_view(self, value: Value) -> StridedView:
        """Return a view of `value`, copying it only if it is not a strided view of a materialized value."""


@dataclass(eq=False)
class MemoryAccess:
    """A mutable `Access`, whose axes may still be merged. Each becomes one kernel argument."""

    buffer: Buffer
    offset: int
    strides: list[int]
    indirect_terms: list[tuple[IndirectIndex, int]] = field(default_factory=list)  # each with its stride

    @property
    def argument_offset(self) -> int:
        """The part of `offset` that the dispatch loop adds. The kernel adds what is computed at run time."""
        if not is_runtime(self.offset):
            return self.offset
        return replace_atoms(self.offset, lambda atom: 0 if is_runtime(atom.to_size()) else None)


@record(eq=False)
class IndirectIndex:
    """A variable of an affine index whose value is loaded from memory."""

    access: MemoryAccess
    dtype: DType
    extent: int
    needs_bounds_check: bool
    source_location: str = ""


type _Operation = MemoryAccess | Immediate | TableLookup | Accumulator | Primitive


class _PendingNode(NamedTuple):
    operation: _Operation
    dtype: DType
    operands: tuple[int, ...]


def _require_affine(index: AffineIndex | None, value: Value) -> AffineIndex:
    if index is None:
        raise UnfusableError(value)
    return index


class LoopNestBuilder:
    def __init__(self, buffers: BufferProvider, shape: Shape, reduction: Value | None) -> None:
        self.shape = list(shape)
        self.accesses: list[MemoryAccess] = []
        self.source_locations: list[str] = []  # of each node
        self._buffers, self._reduction = buffers, reduction
        self._nodes: list[_PendingNode] = []
        self._node_indices: dict[tuple[Value, AffineIndex], int] = {}
        self._indirect_indices: dict[tuple[Value, AffineIndex, int], IndirectIndex] = {}

    def add_access(self, buffer: Buffer, address: AffineIndex) -> MemoryAccess:
        strides = list(address.get_loop_strides(len(self.shape)))
        indirect_terms = [
            (index, stride) for index, _, stride in address.terms if isinstance(index, IndirectIndex)
        ]
        self.accesses.append(MemoryAccess(buffer, address.offset, strides, indirect_terms))
        return self.accesses[-1]

    def add_base_pointer(self, buffer: Buffer) -> int:
        """Pass `buffer` to a kernel that computes its own offsets, and return the argument's index."""
        self.add_access(buffer, AffineIndex(0))
        return len(self.accesses) - 1

    def add_element(self, value: Value, index: AffineIndex, *, is_root: bool = False) -> int:
        """Return the node for the element of `value` at `index`.

        A materialized value is loaded, unless it `is_root`: the value that this kernel materializes.
        """
        if (value, index) not in self._node_indices:
            view = None if is_root else self._buffers.get_view(value)
            node = self._add_computation(value, index) if view is None else self._add_load(value, index, view)
            self._node_indices[value, index] = node
        return self._node_indices[value, index]

    def _append_node(self, value: Value, operation: _Operation, *operands: int) -> int:
        indirect_terms = operation.indirect_terms if isinstance(operation, MemoryAccess) else ()
        # A load that can fault is attributed to the gather, not to the producer of the table.
        checked_locations = (index.source_location for index, _ in indirect_terms if index.needs_bounds_check)
        self.source_locations.append(next(checked_locations, value.source_location))
        self._nodes.append(_PendingNode(operation, value.dtype, operands))
        return len(self._nodes) - 1

    def _add_element_access(self, value: Value, index: AffineIndex, view: StridedView) -> MemoryAccess:
        address = view.compute_address(index, value.shape)
        if address is None:
            view = self._buffers.ensure_dense_copy(value)
            address = view.compute_address(index, value.shape)
        assert address is not None
        return self.add_access(view.buffer, address)

    def _add_load(self, value: Value, index: AffineIndex, view: StridedView) -> int:
        if value.data is not None and value.size == 1 and not value.is_varying:
            return self._append_node(value, Immediate(int.from_bytes(value.data.tobytes(), "little")))
        return self._append_node(value, self._add_element_access(value, index, view))

    def _add_computation(self, value: Value, index: AffineIndex) -> int:
        primitive = value.primitive
        if value is self._reduction:
            return self._append_node(value, Accumulator())
        if isinstance(primitive, VIEWS):
            return self.add_element(value.operands[0], _require_affine(index.map_through_view(value), value))
        if isinstance(primitive, Gather):
            return self._add_gather(value, primitive.axis, index)
        if not isinstance(primitive, ELEMENTWISE) or len(self._nodes) > _MAX_NODES:
            raise UnfusableError(value)
        operand_indices = [
            _require_affine(index.map_through_broadcast(value.shape, operand.shape), value)
            for operand in value.operands
        ]
        operands = list(map(self.add_element, value.operands, operand_indices, strict=False))
        if isinstance(primitive, Lookup):
            size = round_up_to_power_of_two(
                max(primitive.table.size, _MIN_TABLE_BYTES // value.dtype.itemsize)
            )
            argument = self.add_base_pointer(
                create_packed_buffer(RepeatTable(size), constant(primitive.table))
            )
            return self._append_node(value, TableLookup(argument, size), *operands)
        return self._append_node(value, primitive, *operands)

    def _add_gather(self, gather: Value, axis: int, index: AffineIndex) -> int:
        """Return the node for the table's element, indexed along `axis` by an `IndirectIndex`."""
        table, indices = gather.operands
        table_strides, extent = compute_dense_strides(table.shape), table.shape[axis]
        direct_strides = (*table_strides[:axis], *[0] * indices.rank, *table_strides[axis + 1 :])
        index_strides = (*[0] * axis, *compute_dense_strides(indices.shape), *[0] * (table.rank - axis - 1))
        direct_index = _require_affine(index.apply_strides(gather.shape, direct_strides), gather)
        indices_index = _require_affine(index.apply_strides(gather.shape, index_strides), gather)

        key = (indices, indices_index, extent)
        if key not in self._indirect_indices:
            is_in_range = indices.data is not None and all(
                0 <= data.min() <= data.max() < get_bounds(extent)[0] for data in indices.iterate_contents()
            )
            access = self._add_element_access(
                indices, indices_index, self._buffers.ensure_strided_view(indices)
            )
            self._indirect_indices[key] = IndirectIndex(
                access, indices.dtype, extent, not is_in_range, gather.source_location
            )
        indirect_index = self._indirect_indices[key]
        terms = (*direct_index.terms, AffineTerm(indirect_index, extent, table_strides[axis]))
        node = self.add_element(table, table_index := AffineIndex(direct_index.offset, terms))
        is_used = any(used is indirect_index for access in self.accesses for used, _ in access.indirect_terms)
        if indirect_index.needs_bounds_check and not is_used:
            # The table is a broadcast, so no access would check the index.
            return self._append_node(
                table, self._add_element_access(table, table_index, self._buffers.ensure_dense_copy(table))
            )
        return node

    def remove_axis(self, axis: int) -> None:
        del self.shape[axis]
        for access in self.accesses:
            del access.strides[axis]

    def insert_unit_axis(self, axis: int) -> None:
        self.shape.insert(axis, 1)
        for access in self.accesses:
            access.strides.insert(axis, 0)

    def move_axis_to_front(self, axis: int) -> None:
        for items in (self.shape, *(access.strides for access in self.accesses)):
            items.insert(0, items.pop(axis))

    def coalesce_axes(self, start: int, stop: int) -> int:
        """Merge adjacent axes in start..stop-1 that every access traverses contiguously, and drop unit axes.

        Return the number of axes that remain of that range.
        """
        for axis in reversed(range(start, stop)):
            if self.shape[axis] != 1:
                is_contiguous = axis + 1 < stop and all(
                    is_same_size(access.strides[axis], access.strides[axis + 1] * self.shape[axis + 1])
                    for access in self.accesses
                )
                if not is_contiguous:
                    continue
                self.shape[axis + 1] *= self.shape[axis]
            self.remove_axis(axis)
            stop -= 1
        return stop - start

    def hoist_batch_axis(self, min_item_size: int) -> tuple[int, list[int]]:
        """Move the first axis into the dispatch loop, so that all batch sizes share one kernel.

        Return the batch count and each access's batch stride. Nothing is hoisted if a batch item has fewer
        than `min_item_size` elements.
        """
        if (
            len(self.shape) < 2
            or self.shape[0] == 1
            or get_nominal_size(math.prod(self.shape[1:])) < min_item_size
        ):
            return 1, [0] * len(self.accesses)
        if is_runtime(self.shape[0], *(access.strides[0] for access in self.accesses)):
            return 1, [0] * len(self.accesses)
        batch_count, batch_strides = self.shape[0], [access.strides[0] for access in self.accesses]
        self.remove_axis(0)
        self.insert_unit_axis(0)
        return batch_count, batch_strides

    def fold_bias_into_accumulator(self) -> int | None:
        """If the accumulator's only use adds a loaded value, remove the addition and return that node."""
        [accumulator] = [i for i, node in enumerate(self._nodes) if isinstance(node.operation, Accumulator)]
        users = [i for i, node in enumerate(self._nodes) if accumulator in node.operands]
        if len(users) != 1 or self._nodes[users[0]].operation != Map("add"):
            return None
        _, dtype, (left, bias) = self._nodes[users[0]]
        # A float sum may be reassociated only within one operator.
        if dtype.kind == "f" and self.source_locations[users[0]] != self.source_locations[accumulator]:
            return None
        if left != accumulator or not isinstance(self._nodes[bias].operation, MemoryAccess | Immediate):
            return None
        self._nodes[users[0]] = _PendingNode(Accumulator(), dtype, ())
        return bias

    @property
    def has_polynomial(self) -> bool:
        return has_polynomial(node.operation for node in self._nodes)

    @property
    def node_dtypes(self) -> list[DType]:
        return [node.dtype for node in self._nodes]

    def build_access(self, access: MemoryAccess) -> Access:
        indirect_terms = tuple(
            IndirectTerm(
                self.build_access(index.access),
                index.dtype,
                stride,
                index.extent if index.needs_bounds_check else None,
                index.extent,
            )
            for index, stride in access.indirect_terms
        )
        offset = access.offset - access.argument_offset
        return Access(self.accesses.index(access), tuple(access.strides), indirect_terms, offset)

    def build_nodes(self) -> tuple[Node, ...]:
        return tuple(
            Node(
                self.build_access(operation) if isinstance(operation, MemoryAccess) else operation,
                dtype,
                operands,
            )
            for operation, dtype, operands in self._nodes
        )
