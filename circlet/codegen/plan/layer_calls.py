"""Calls of a repeated layer, whose schedule is built once and then copied with each instance's buffers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field, replace
from typing import NoReturn

from circlet.codegen.plan.buffers import Buffer, StridedView
from circlet.codegen.plan.schedule import (
    Argument,
    Checkpoint,
    HostCall,
    KernelCall,
    ParallelFor,
    Schedule,
    SequentialLoop,
    Statement,
    TensorView,
    iterate_buffers,
    iterate_nested_buffers,
)
from circlet.ir import GetResult, Value
from circlet.ir.primitive import TensorType, TuplePrimitive
from circlet.ir.printer import Description, describe_primitive
from circlet.ir.varying_constants import is_varying, select_instance
from circlet.records import record


@record(eq=False)
class RepeatedLayer:
    schedule: Schedule  # it has no state
    shared_inputs: frozenset[int]  # the indices of those that every instance binds to the same value


@record(eq=False)
class LayerCall(TuplePrimitive):
    """Runs one instance of `layer`, with the constants and the source locations of that instance."""

    layer: RepeatedLayer = field(repr=False)
    instance: int
    source_locations: Mapping[str, str] = field(repr=False)  # by those of the layer's schedule

    @property
    def result_types(self) -> tuple[TensorType, ...]:
        return tuple((tensor.shape, tensor.dtype) for tensor in self.layer.schedule.outputs)

    def evaluate(self, *operands: object) -> NoReturn:
        raise TypeError("a layer call has only a schedule; evaluate the program before it is outlined")


@describe_primitive.register
def _describe_layer_call(call: LayerCall) -> Description:
    return "call_layer", [f"instance={call.instance}"]


def get_layer_call(value: Value) -> LayerCall | None:
    """Return the call of which `value` is a result."""
    producer = value.operands[0].primitive if isinstance(value.primitive, GetResult) else None
    return producer if isinstance(producer, LayerCall) else None


def _find_instance_buffers(layer: RepeatedLayer) -> set[Buffer]:
    """Return the buffers whose contents depend on the instance. The others are computed only once."""
    schedule = layer.schedule
    buffers = {
        item.view.buffer for index, item in enumerate(schedule.io_tensors) if index not in layer.shared_inputs
    }
    buffers.update(item for item in iterate_nested_buffers(schedule.body) if is_varying(item.contents))
    previous_count = None
    while previous_count != len(buffers):  # a later statement may overwrite a part of an earlier result
        previous_count = len(buffers)
        for statement in schedule.body:
            if not isinstance(statement, KernelCall) or not buffers.isdisjoint(iterate_buffers(statement)):
                buffers.update(_iterate_written_buffers(statement))
    return buffers


def _iterate_written_buffers(statement: Statement) -> Iterator[Buffer]:
    match statement:
        case KernelCall():
            yield statement.result_buffer
        case HostCall():
            yield from (tensor.view.buffer for tensor in statement.results)
        case Checkpoint():
            yield statement.save.result_buffer
        case SequentialLoop() | ParallelFor():
            yield statement.counter if isinstance(statement, SequentialLoop) else statement.index
            for inner in statement.body:
                yield from _iterate_written_buffers(inner)


class _Instantiator:
    def __init__(self, call: LayerCall, instance_buffers: set[Buffer], views: Sequence[StridedView]) -> None:
        self._locations = call.source_locations
        self._addresses = {
            buffer: (replace(buffer, contents=select_instance(buffer.contents, call.instance)), 0)
            for buffer in instance_buffers
        }
        for tensor, view in zip(call.layer.schedule.io_tensors, views, strict=True):
            self._addresses[tensor.view.buffer] = view.buffer, view.offset

    def _get_buffer(self, buffer: Buffer) -> Buffer:
        return self._addresses.get(buffer, (buffer, 0))[0]

    def _relocate[Pointer: (Argument, StridedView)](self, pointer: Pointer) -> Pointer:
        if pointer.buffer not in self._addresses:
            return pointer
        buffer, offset = self._addresses[pointer.buffer]
        return replace(pointer, buffer=buffer, offset=pointer.offset + offset)

    def _relocate_tensors(self, tensors: Sequence[TensorView]) -> tuple[TensorView, ...]:
        return tuple(replace(tensor, view=self._relocate(tensor.view)) for tensor in tensors)

    def _copy_call(self, call: KernelCall) -> KernelCall:
        return replace(
            call,
            arguments=tuple(map(self._relocate, call.arguments)),
            source_locations=tuple(self._locations.get(item, item) for item in call.source_locations),
            runtime_sizes=tuple((symbol, self._get_buffer(buffer)) for symbol, buffer in call.runtime_sizes),
            fallback=call.fallback and self._copy_call(call.fallback),
        )

    def copy_body(self, body: Sequence[Statement]) -> Iterator[Statement]:
        for statement in body:
            match statement:
                case KernelCall():
                    yield self._copy_call(statement)
                case HostCall(callback, location, operands, results):
                    location = self._locations.get(location, location)
                    yield HostCall(callback, location, *map(self._relocate_tensors, (operands, results)))
                case Checkpoint(save, restore):
                    if self._get_buffer(restore.result_buffer).kind == "external":
                        yield Checkpoint(self._copy_call(save), self._copy_call(restore))
                case SequentialLoop(inner, counter, trip_count, condition):
                    condition = condition and self._get_buffer(condition)
                    yield SequentialLoop(
                        tuple(self.copy_body(inner)), self._get_buffer(counter), trip_count, condition
                    )
                case ParallelFor(calls, _, _, index):
                    yield replace(
                        statement, body=tuple(map(self._copy_call, calls)), index=self._get_buffer(index)
                    )


class LayerExpander:
    """Expands the layer calls of one program, in execution order."""

    def __init__(self) -> None:
        self._instance_buffers: dict[RepeatedLayer, set[Buffer]] = {}

    def expand_call(self, call: LayerCall, views: Sequence[StridedView]) -> list[Statement]:
        """Return the statements of `call`. `views` are dense, and hold its operands and then its results."""
        layer, body = call.layer, call.layer.schedule.body
        if layer in self._instance_buffers:
            buffers = self._instance_buffers[layer]
            body = tuple(
                item for item in body if not isinstance(item, KernelCall) or item.result_buffer in buffers
            )
        else:
            buffers = self._instance_buffers[layer] = _find_instance_buffers(layer)
        return list(_Instantiator(call, buffers, views).copy_body(body))
