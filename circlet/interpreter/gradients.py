"""Implements `Interpreter.gradients`: compiles the forward and the reverse pass as one program."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np

from circlet.errors import InputError, UnsupportedError
from circlet.interpreter.arguments import TensorKey, TensorKeys, list_tensor_keys
from circlet.interpreter.lowering.subgraph import lower_subgraph
from circlet.interpreter.lru_cache import LRUCache
from circlet.interpreter.outputs import Outputs, make_outputs
from circlet.interpreter.runtime_graph import RuntimeGraph, Slot
from circlet.interpreter.segment_compiler import PLAN_CACHE_SIZE, SegmentCompiler
from circlet.interpreter.signatures import EntryPoint
from circlet.interpreter.state import StateBinding
from circlet.ir import Array, Program, Shape, Value, constant, placeholder, rewrite_graph
from circlet.ir.autodiff import compute_gradients

type _TensorShapes = tuple[tuple[int, Shape], ...]  # tensor indices, each with the shape of its argument
type _GradientFunction = Callable[[Sequence[Array]], list[Array]]

_FLOAT_TYPES = ("float16", "bfloat16", "float32", "float64")
_GRADIENT_ALIGNMENT = 16  # bytes


class Gradients(dict[int | str, Array]):
    """A gradient for each tensor in `wrt`, under the same index or name."""

    outputs: Outputs  # of the forward pass


@dataclass(frozen=True)
class _ProgramSpec:
    """Everything that determines a gradient program.

    The program takes the inputs, the weights and the seeds (output gradients), in that order. It returns the
    outputs and then the gradients.
    """

    subgraph_index: int
    output_indices: tuple[int, ...]
    input_shapes: tuple[Shape, ...]
    weight_shapes: _TensorShapes
    seed_shapes: _TensorShapes = ()
    wrt_indices: tuple[int, ...] = ()


class _TensorSubstitutions:
    """Replaces overridden tensors by placeholders, and gives each tensor in `wrt` a distinct IR value."""

    def __init__(self, graph: RuntimeGraph, spec: _ProgramSpec) -> None:
        self._graph = graph
        self._wrt_indices = spec.wrt_indices
        self.overrides = _make_placeholders(graph, spec.weight_shapes)
        # Constant folding would erase a constant in `wrt`, so a placeholder stands for it until the reverse
        # pass is built.
        self.constants_by_placeholder: dict[Value, Value] = {}

    def make_constant_bindings(self) -> dict[Slot, Value]:
        """Return the affected model constants. No operator assigns them, so lowering must bind them."""
        tensors = self._graph.tensors
        indices = {*self.overrides, *self._wrt_indices}.difference(self._graph.inputs)
        return {index: constant(tensors[index].data) for index in indices if tensors[index].is_constant}

    def rewrite_assignment(self, slot: Slot, value: Value) -> Value:
        if isinstance(slot, int) and slot in self.overrides:
            _check_shape(self._graph, slot, value, self.overrides[slot], "weights")
            return self.overrides[slot]
        if slot in self._wrt_indices and value.data is not None:
            substitute = placeholder(value.shape, value.dtype)
            self.constants_by_placeholder[substitute] = value
            return substitute
        if slot in self._wrt_indices and slot not in self._graph.inputs:
            return value * 1  # a reshape or an identity operator may return its operand's own IR value
        return value


class Differentiator:
    """Computes one model's gradients, and caches the recently used programs."""

    def __init__(self, compiler: SegmentCompiler) -> None:
        self._compiler = compiler
        self._functions: LRUCache[_GradientFunction] = LRUCache(PLAN_CACHE_SIZE)

    def compute_gradients(
        self,
        entry_point: EntryPoint,
        inputs: Any,
        output_gradients: Any,
        wrt: TensorKeys | None,
        weights: Mapping[TensorKey, Any],
    ) -> Gradients:
        graph = self._compiler.config.graphs[entry_point.subgraph]
        values = entry_point.bind_arguments(_split_by_port(inputs, len(entry_point.inputs)), {})
        input_arrays = [
            port.coerce_input(value) for port, value in zip(entry_point.inputs, values, strict=True)
        ]
        overrides = _coerce_float_arrays(entry_point, graph, weights, "weights")
        if overridden_inputs := overrides.keys() & {*graph.inputs}:
            location = graph.get_tensor_location(min(overridden_inputs))
            raise InputError(f"weights: cannot override {location}, which is an input")
        if wrt is None:
            wrt = [port.name for port in entry_point.inputs if port.tensor.type in _FLOAT_TYPES]
            if not wrt:
                raise UnsupportedError("the model has no float input: gradients need a float model")
        wrt_keys = list_tensor_keys(wrt)
        wrt_indices = tuple(_find_float_tensor(entry_point, graph, key, "wrt") for key in wrt_keys)
        output_indices = tuple(port.index for port in entry_point.outputs)
        input_shapes = tuple(array.shape for array in input_arrays)
        forward_spec = _ProgramSpec(graph.index, output_indices, input_shapes, _list_shapes(overrides))
        forward_arguments = [*input_arrays, *overrides.values()]

        if callable(output_gradients):
            outputs = self._get_function(forward_spec)(forward_arguments)
            output_gradients = output_gradients(make_outputs(outputs, entry_point.output_names))
        seed_values = _map_output_gradients(output_indices, output_gradients)
        seeds = _coerce_float_arrays(entry_point, graph, seed_values, "output_gradients")
        if not seeds:
            raise InputError("output_gradients is empty: expected at least one gradient")
        spec = replace(forward_spec, seed_shapes=_list_shapes(seeds), wrt_indices=wrt_indices)
        results = self._get_function(spec)([*forward_arguments, *seeds.values()])
        wrt_gradients = Gradients(zip(wrt_keys, results[len(output_indices) :], strict=True))
        wrt_gradients.outputs = make_outputs(results[: len(output_indices)], entry_point.output_names)
        return wrt_gradients

    def _get_function(self, spec: _ProgramSpec) -> _GradientFunction:
        config = self._compiler.config
        key = spec, config.state.resource_types
        if function := self._functions.get(key):
            return function
        with config.state.lock, self._compiler.lock, config.limits.activate():
            return self._functions.put(key, self._compile_function(spec))

    def _build_program(self, spec: _ProgramSpec) -> tuple[Program, StateBinding]:
        """Return the program, whose last inputs are the state arrays, and the binding for those."""
        config = self._compiler.config
        graph = config.graphs[spec.subgraph_index]
        substitutions = _TensorSubstitutions(graph, spec)
        seeds = _make_placeholders(graph, spec.seed_shapes)
        lowered = lower_subgraph(
            config,
            graph,
            graph.get_input_types(spec.input_shapes),
            constants=substitutions.make_constant_bindings(),
            rewrite_assignment=substitutions.rewrite_assignment,
            prefers_unrolling=True,  # a `Loop` with a condition has no gradient
        )
        lowered.require_complete("it has no gradient")
        scope = lowered.scope
        for index, seed in seeds.items():
            _check_shape(graph, index, scope[index], seed, "output_gradients")
        wrt_gradients = compute_gradients(
            [scope[index] for index in seeds],
            list(seeds.values()),
            [scope[index] for index in spec.wrt_indices],
        )
        outputs = [scope[index] for index in spec.output_indices]
        results = rewrite_graph(
            [*outputs, *wrt_gradients], replacements=substitutions.constants_by_placeholder
        )
        # The state is passed as ordinary inputs, so that computing a gradient does not advance it.
        parameters = (
            *lowered.inputs.values(),
            *substitutions.overrides.values(),
            *seeds.values(),
            *scope.builder.state_inputs.values(),
        )
        return Program(parameters, tuple(results)), scope.builder.make_state_binding()

    def _compile_function(self, spec: _ProgramSpec) -> _GradientFunction:
        compiler, state = self._compiler, self._compiler.config.state
        program, state_binding = self._build_program(spec)
        executable = compiler.engine.make_executable(program)
        output_count = len(spec.output_indices)
        result_types = [(value.shape, value.dtype) for value in program.outputs]
        output_types, gradient_types = result_types[:output_count], result_types[output_count:]
        # The gradients are views of one allocation: many separate ones would get fresh pages on each call.
        padded_sizes = (
            value.nbytes + -value.nbytes % _GRADIENT_ALIGNMENT for value in program.outputs[output_count:]
        )
        *offsets, total_bytes = accumulate(padded_sizes, initial=0)

        def run_program(arrays: Sequence[Array]) -> list[Array]:
            with state.lock:
                arguments = (*arrays, *(array.copy() for array in state_binding.get_arrays()))
            storage = np.empty(total_bytes, np.uint8)
            results = [np.empty(shape, dtype) for shape, dtype in output_types]
            results += [
                np.ndarray(shape, dtype, storage, offset)
                for (shape, dtype), offset in zip(gradient_types, offsets, strict=True)
            ]
            return results if executable.try_fast_call((), arguments, results) else executable(arguments)

        return run_program


def _list_shapes(arrays: Mapping[int, Array]) -> _TensorShapes:
    return tuple((index, array.shape) for index, array in arrays.items())


def _make_placeholders(graph: RuntimeGraph, shapes: _TensorShapes) -> dict[int, Value]:
    return {index: placeholder(shape, graph.tensors[index].dtype) for index, shape in shapes}


def _check_shape(graph: RuntimeGraph, index: int, expected: Value, actual: Value, parameter: str) -> None:
    if actual.shape != expected.shape:
        raise InputError(
            f"{parameter}: the value for {graph.get_tensor_location(index)} "
            f"must have shape {list(expected.shape)}, not {list(actual.shape)}"
        )


def _split_by_port(argument: Any, port_count: int) -> Sequence[Any]:
    """Return the items of a list or tuple, one for each port, or `[argument]` for anything else.

    With one port, a list is that port's value as nested numbers, unless it holds exactly one array.
    """
    if not isinstance(argument, list | tuple):
        return [argument]
    holds_one_array = len(argument) == 1 and isinstance(argument[0], np.ndarray)
    return argument if port_count != 1 or holds_one_array else [argument]


def _map_output_gradients(output_indices: Sequence[int], output_gradients: Any) -> Mapping[TensorKey, Any]:
    """Return `output_gradients` as a mapping from tensor keys. A None in a list omits that output."""
    if isinstance(output_gradients, Mapping):
        return output_gradients
    values = _split_by_port(output_gradients, len(output_indices))
    if len(values) != len(output_indices):
        raise InputError(
            f"output_gradients: expected {len(output_indices)} items, one for each output, got {len(values)}"
        )
    pairs = [(index, value) for index, value in zip(output_indices, values, strict=True) if value is not None]
    if len(dict(pairs)) != len(pairs):
        raise InputError("output_gradients: two outputs are the same tensor; pass their summed gradient once")
    return dict(pairs)


def _find_float_tensor(entry_point: EntryPoint, graph: RuntimeGraph, key: TensorKey, parameter: str) -> int:
    """Return the index of the float tensor for `key`. A port's name takes precedence over a tensor's."""
    port_tensors = [port.index for port in (*entry_point.inputs, *entry_point.outputs) if port.name == key]
    index = port_tensors[0] if port_tensors else graph.find_tensor_index(key, parameter)
    tensor = graph.tensors[index]
    if tensor.type not in _FLOAT_TYPES or tensor.is_variable:
        actual = "a variable" if tensor.is_variable else tensor.type
        location = graph.get_tensor_location(index)
        raise InputError(f"{parameter}: {location} is {actual}; expected a non-variable float tensor")
    return index


def _coerce_float_arrays(
    entry_point: EntryPoint, graph: RuntimeGraph, values: Mapping[TensorKey, Any], parameter: str
) -> dict[int, Array]:
    """Return `values` by tensor index, each cast to its tensor's dtype.

    Any real dtype is accepted, because NumPy arithmetic on a loss or a weight update often yields float64.
    """
    arrays = {}
    for key, value in values.items():
        index = _find_float_tensor(entry_point, graph, key, parameter)
        location = graph.get_tensor_location(index)
        if index in arrays:
            raise InputError(f"{parameter}: got multiple values for {location}")
        try:
            arrays[index] = np.asarray(value).astype(
                graph.tensors[index].dtype, casting="same_kind", copy=False
            )
        except TypeError, ValueError:
            raise InputError(
                f"{parameter}: the value for {location} is not an array of real numbers"
            ) from None
    return arrays
