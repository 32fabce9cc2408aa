"""Runs one signature of a `CompiledModel` on tensor buffers."""

import operator
from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any, NamedTuple

from circlet.diagnostics import quote_name
from circlet.errors import CircletError
from circlet.interpreter.output_buffers import check_buffers_are_disjoint, select_destinations
from circlet.interpreter.ports import Port, accepts_any_value_of_dtype
from circlet.interpreter.signatures import EntryPoint
from circlet.interpreter.state import Transaction
from circlet.ir import Array, Shape
from circlet.litert.errors import LiteRTRuntimeError, LiteRTValueError
from circlet.litert.loaded_model import CompiledSubgraph, LoadedModel
from circlet.litert.tensor_buffer import TensorBuffer
from circlet.schema import Signature

type RunInto = Callable[[Sequence[Array], list[Array]], list[Array]]

DEFAULT_SIGNATURE_KEY = "<placeholder signature>"  # LiteRT's key for a model without signatures


class _Binding(NamedTuple):
    """Buffers that have passed all checks, and that `run_into` reads and writes directly."""

    input_buffers: list[TensorBuffer]
    output_buffers: list[TensorBuffer]
    run_into: RunInto
    resource_types: object  # the value of `State.resource_types` that `run_into` is compiled for


def _get_arrays(buffers: Iterable[TensorBuffer]) -> list[Array]:
    try:
        return [buffer._get_array() for buffer in buffers]
    except LiteRTRuntimeError as error:
        raise LiteRTValueError(str(error)) from None


def _check_element_type(port: Port) -> None:
    if not accepts_any_value_of_dtype(port.tensor):
        raise LiteRTRuntimeError(
            f"{quote_name(port.name)} is {port.format_type()}, which a TensorBuffer cannot hold; "
            "use circlet.litert.Interpreter"
        )


def _check_buffer_types(direction: str, ports: Sequence[Port], arrays: Sequence[Array]) -> None:
    if len(arrays) != len(ports):
        raise LiteRTRuntimeError(
            f"{direction} buffer size mismatch: expected {len(ports)} buffers, got {len(arrays)}"
        )
    for port, array in zip(ports, arrays, strict=True):
        _check_element_type(port)
        if array.dtype != port.dtype:
            raise LiteRTRuntimeError(
                f"{direction} {quote_name(port.name)} is {port.dtype}, but its buffer is {array.dtype}"
            )


def _get_output_view(port: Port, array: Array, shape: Shape) -> Array:
    """Return the leading elements of `array` as `shape`. As in LiteRT, an output buffer may be larger."""
    if array.shape == shape:
        return array
    if array.size < (size := prod(shape)):
        raise LiteRTRuntimeError(
            f"Output {quote_name(port.name)} has shape {list(shape)}, "
            f"but its buffer has only {array.size} elements"
        )
    return array.reshape(-1)[:size].reshape(shape)


class CompiledSignature:
    """A signature's ports and its current input shapes. With `signature=None`, it is the first subgraph."""

    def __init__(self, loaded_model: LoadedModel, signature: Signature | None) -> None:
        self._loaded_model = loaded_model
        self._entry_point = entry_point = EntryPoint(loaded_model.model, signature)
        self.key = signature.key if signature else DEFAULT_SIGNATURE_KEY
        self.subgraph_index = entry_point.subgraph
        self.inputs, self.outputs = entry_point.inputs, entry_point.outputs
        self.input_indices = {port.name: index for index, port in enumerate(self.inputs)}
        self.output_indices = {port.name: index for index, port in enumerate(self.outputs)}
        self.input_shapes = [port.shape for port in self.inputs]
        self._result_shapes: list[Shape] | None = None  # of the last run with the current `input_shapes`
        self._binding: _Binding | None = None  # of the last run

    def _compile(self) -> CompiledSubgraph:
        shapes, kept_indices = tuple(self.input_shapes), self._entry_point.intermediate_outputs
        return self._loaded_model.compile_subgraph(self.subgraph_index, shapes, kept_indices)

    def get_output_shapes(self) -> list[Shape]:
        """A shape that depends on data is that of the last run, or the stored one before the first run."""
        if self._result_shapes is not None:
            return self._result_shapes
        compiled = self._compile()
        if compiled.plan.executable:
            return [shape for shape, _ in compiled.plan.executable.output_types]
        return [compiled.tensor_shapes.get(port.index, port.shape) for port in self.outputs]

    def resize_input(self, index: int, sizes: Iterable[Any], strict: bool) -> None:
        port, shape = self.inputs[index], tuple(map(operator.index, sizes))
        if shape == self.input_shapes[index]:
            return
        if min(shape, default=0) < 0 or (strict and not port.accepts_shape(shape)):
            raise LiteRTRuntimeError(
                f"Cannot resize input {quote_name(port.name)}, {port.format_type()}, to {list(shape)}"
            )
        self.input_shapes[index], self._result_shapes, self._binding = shape, None, None

    def run(self, input_buffers: list[TensorBuffer], output_buffers: list[TensorBuffer]) -> None:
        inputs, outputs = _get_arrays(input_buffers), _get_arrays(output_buffers)
        binding, cache_bounds = self._binding, self._loaded_model.cache_bounds
        for buffer in output_buffers:
            if buffer._cache_bounds is not cache_bounds:
                buffer._begin_write(cache_bounds)
        try:
            if (
                binding
                and binding.input_buffers == input_buffers
                and binding.output_buffers == output_buffers
                and binding.resource_types == self._loaded_model.executor.state.resource_types
            ):
                binding.run_into(inputs, outputs)
            else:
                self._binding = None
                resource_types = self._loaded_model.executor.state.resource_types
                if run_into := self._check_and_run(inputs, outputs):
                    self._binding = _Binding(input_buffers, output_buffers, run_into, resource_types)
        except CircletError as error:
            raise LiteRTRuntimeError(f"Failed to invoke the compiled model: {error}") from error

    def _check_and_run(self, inputs: list[Array], outputs: list[Array]) -> RunInto | None:
        """Run the signature, and return the function that did so if it wrote all `outputs` directly."""
        _check_buffer_types("Input", self.inputs, inputs)
        _check_buffer_types("Output", self.outputs, outputs)
        check_buffers_are_disjoint(dict(enumerate(outputs)))
        for index, array in enumerate(inputs):
            self.resize_input(index, array.shape, strict=True)
        plan, state = self._compile().plan, self._loaded_model.executor.state
        if plan.executable and plan.run_into:
            views = self._get_output_views(outputs, [shape for shape, _ in plan.executable.output_types])
            results = plan.run_into(
                inputs, select_destinations(plan.executable, inputs, dict(enumerate(views)))
            )
        else:
            # The output shapes are known only after the call, which a short buffer must then undo.
            with Transaction(state) as transaction:
                transaction.lock_and_snapshot()
                results = plan.run(inputs)
                views = self._get_output_views(outputs, [result.shape for result in results])
        self._result_shapes = [result.shape for result in results]
        indirect_indices = [index for index, array in enumerate(outputs) if results[index] is not array]
        self._loaded_model.cache_bounds.forget_bounds(outputs[index] for index in indirect_indices)
        for index in indirect_indices:
            views[index][...] = results[index]
        return None if indirect_indices else plan.run_into

    def _get_output_views(self, outputs: list[Array], shapes: list[Shape]) -> list[Array]:
        return list(map(_get_output_view, self.outputs, outputs, shapes, strict=True))


def create_buffer(port: Port, shape: Shape) -> TensorBuffer:
    _check_element_type(port)
    return TensorBuffer._allocate(shape, port.dtype)
