"""Appends kernel calls to a list of statements, and tracks where the values computed so far are."""

from collections.abc import Mapping

from circlet.codegen.analysis.affine_index import AffineIndex
from circlet.codegen.lowered_ops import Copy
from circlet.codegen.plan.buffers import Buffer, StridedView, create_constant_view, create_tensor_buffer
from circlet.codegen.plan.destinations import (
    ASSEMBLED,
    iterate_border_stores,
    iterate_operand_stores,
    look_through_reshape,
)
from circlet.codegen.plan.fusion import get_view_base
from circlet.codegen.plan.loop_nests import LoopNest, StackIndex
from circlet.codegen.plan.partition import KernelGroup, Partition, partition_copy
from circlet.codegen.plan.schedule import KernelCall, Statement
from circlet.codegen.targets import Target
from circlet.ir import Pad, Value, use_source_location
from circlet.ir.ops.data_movement import VIEWS
from circlet.ir.symbolic import Symbol


class KernelSequence:
    """The `BufferProvider` of the loop nests of one program: the main one or a loop body."""

    def __init__(
        self,
        target: Target,
        partition: Partition,
        parameter_views: Mapping[Value, StridedView],
        runtime_sizes: dict[Symbol, Buffer],
    ) -> None:
        self.target, self.runtime_sizes = target, runtime_sizes
        self.body: list[Statement] = []
        self.views = dict(parameter_views)
        self._partition = partition
        self._dense_copies: dict[Value, StridedView] = {}

    def get_view(self, value: Value) -> StridedView | None:
        if value.data is not None and value not in self.views:
            self.views[value] = create_constant_view(value)
        return self.views.get(value)

    def is_stored_at(self, value: Value, destination: StridedView) -> bool:
        source, view = look_through_reshape(value, destination, self._partition)
        return view is not None and self.views.get(source) == view

    def build_copy(self, value: Value, source: StridedView, destination: StridedView) -> KernelCall:
        """Return a call that copies a tensor with the type of `value` from `source` to `destination`."""
        loaded = Value(value.shape, value.dtype)
        loaded.source_location, self.views[loaded] = value.source_location, source
        return LoopNest(self, loaded).build_call(loaded, destination, is_root=False, stack_index=None)

    def _emit_group(
        self,
        value: Value,
        group: KernelGroup,
        destination: StridedView,
        stack_index: StackIndex | None = None,
    ) -> None:
        nest, is_root = group.create_nest(self), self.get_view(value) is None
        if nest.can_store(value, destination):
            self.body.append(nest.build_call(value, destination, is_root=is_root, stack_index=stack_index))
        else:
            self.emit_definition(value, group)
            self.emit_store(value, destination, stack_index)

    def emit_definition(
        self, value: Value, group: KernelGroup | None, destination: StridedView | None = None
    ) -> None:
        """Compute `value` into `destination`, or by default into a new buffer."""
        view = destination or create_tensor_buffer(value.shape, value.dtype)
        with use_source_location(value.source_location):
            if group:
                self._emit_group(value, group, view)
            else:
                assert isinstance(value.primitive, ASSEMBLED)
                borders = iterate_border_stores(value, view) if isinstance(value.primitive, Pad) else ()
                for part, part_view in (*iterate_operand_stores(value, view), *borders):
                    self.emit_store(part, part_view)
        self.views[value] = view

    def emit_store(
        self, value: Value, destination: StridedView, stack_index: StackIndex | None = None
    ) -> None:
        """Write `value` to `destination`, unless it is already there."""
        if not value.size or self.is_stored_at(value, destination):
            return
        *operands, (_, group) = partition_copy(value, self.views, self.target).items()
        for operand, operand_group in operands:
            self.emit_definition(operand, operand_group)
        if group is None:
            self.emit_definition(value, None)
        self._emit_group(value, group or KernelGroup(value), destination, stack_index)

    def emit_copy(self, value: Value) -> Value:
        """Return a value that is a new row-major copy of `value`."""
        with use_source_location(value.source_location):
            copy = Value(value.shape, value.dtype, Copy(), (value,))
        self.emit_definition(copy, None)
        return copy

    def ensure_dense_copy(self, value: Value) -> StridedView:
        if value not in self._dense_copies:
            is_constant = value.data is not None
            self._dense_copies[value] = (
                create_constant_view(value) if is_constant else self.views[self.emit_copy(value)]
            )
        return self._dense_copies[value]

    def ensure_strided_view(self, value: Value) -> StridedView:
        if not value.size:
            return self.get_view(value) or create_tensor_buffer(value.shape, value.dtype)
        if isinstance((base := get_view_base(value)).primitive, ASSEMBLED) and base not in self.views:
            self.emit_definition(base, None)  # a loop nest has padded its operand
        index: AffineIndex | None = AffineIndex.from_shape(value.shape)
        source = value
        while index and (view := self.get_view(source)) is None and isinstance(source.primitive, VIEWS):
            index, source = index.map_through_view(source), source.operands[0]
        strided_view = view.reindex(index, source.shape, value.rank) if index and view else None
        return strided_view or self.ensure_dense_copy(value)
