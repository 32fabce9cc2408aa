"""Runs one workload through each Python interface of circlet and LiteRT.

A session imports only its own runtime, so that a new process pays for no other.
"""

import importlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

type Arrays = Mapping[str, np.ndarray]
type NamedArrays = Iterable[tuple[str, np.ndarray]]
type Call = Callable[[], object]


class Request(NamedTuple):
    signature: str | None  # None selects the first subgraph of a model without signatures
    inputs: Arrays  # by name, without the KV caches


@dataclass(frozen=True)
class Workload:
    """A model, and its calls in order. A KV cache is a float32 input and output with the same name."""

    model_path: str
    requests: list[Request]
    cache_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)

    def create_caches(self, is_random: bool) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each cache. All its pages are written, so that they are resident as after long use."""
        for name, shape in self.cache_shapes.items():
            if is_random:
                yield name, np.random.default_rng(0).standard_normal(shape, np.float32)
            else:
                yield name, np.full(shape, 0, np.float32)


class RunSession:
    """`net.run`, with the caches in `output_buffers`."""

    def __init__(self, model_path: str, caches: NamedArrays, thread_count: int) -> None:
        import circlet

        self._net = circlet.load(model_path, threads=thread_count, prepare=False)
        self._caches = dict(caches)

    def make_call(self, request: Request) -> Call:
        inputs, output_buffers = {**request.inputs, **self._caches}, self._caches or None
        return partial(self._net.run, inputs, signature=request.signature, output_buffers=output_buffers)


class InterpreterSession:
    """`Interpreter`, through a signature runner if the model has one. That copies the caches in each call."""

    def __init__(self, package: str, model_path: str, caches: NamedArrays, thread_count: int) -> None:
        module = importlib.import_module(f"{package}.interpreter")
        self._interpreter = module.Interpreter(model_path=model_path, num_threads=thread_count)
        self._caches = dict(caches)

    def make_call(self, request: Request) -> Call:
        if request.signature is None:
            return self._make_invoke_call(request.inputs)
        runner = self._interpreter.get_signature_runner(request.signature)

        def run_signature() -> Arrays:
            outputs = runner(**request.inputs, **self._caches)
            self._caches = {name: outputs[name] for name in self._caches}
            return outputs

        return run_signature

    def _make_invoke_call(self, inputs: Arrays) -> Call:
        interpreter = self._interpreter
        indexed_inputs = [(item["index"], inputs[item["name"]]) for item in interpreter.get_input_details()]
        for index, array in indexed_inputs:
            interpreter.resize_tensor_input(index, array.shape)
        interpreter.allocate_tensors()
        output_indices = [item["index"] for item in interpreter.get_output_details()]

        def invoke_model() -> list[np.ndarray]:
            for index, array in indexed_inputs:
                interpreter.set_tensor(index, array)
            interpreter.invoke()
            return list(map(interpreter.get_tensor, output_indices))

        return invoke_model


class CompiledModelSession:
    """`CompiledModel`, with one buffer as both input and output for each cache."""

    def __init__(self, package: str, model_path: str, caches: NamedArrays, thread_count: int) -> None:
        module = importlib.import_module(f"{package}.compiled_model")
        severity = importlib.import_module(f"{package}.environment").LogSeverity.ERROR
        self._model = module.CompiledModel.from_file(
            model_path,
            environment=module.Environment.create(min_logger_severity=severity),
            options=module.Options(cpu_options=module.CpuOptions(num_threads=thread_count)),
        )
        self._first_key = self._model.get_signature_by_index(0)["key"]
        self._caches = {}
        for name, array in caches:
            self._caches[name] = self._model.create_input_buffer_by_name(self._first_key, name)
            self._caches[name].write(array)

    def make_call(self, request: Request) -> Call:
        model, key = self._model, request.signature or self._first_key
        input_details = model.get_input_tensor_details(key)
        for name, array in request.inputs.items():
            if input_details[name]["shape"] != list(array.shape):
                model.resize_input_tensor_by_name(key, name, array.shape)
        input_buffers = {name: model.create_input_buffer_by_name(key, name) for name in request.inputs}
        output_details = {
            name: details
            for name, details in model.get_output_tensor_details(key).items()
            if name not in self._caches
        }
        output_buffers = {name: model.create_output_buffer_by_name(key, name) for name in output_details}
        input_map, output_map = input_buffers | self._caches, output_buffers | self._caches

        def run_signature() -> Arrays:
            for name, array in request.inputs.items():
                input_buffers[name].write(array)
            model.run_by_name(key, input_map, output_map)
            return {
                name: output_buffers[name].read(math.prod(details["shape"]), details["dtype"])
                for name, details in output_details.items()
            }

        return run_signature


CIRCLET_SESSIONS = {
    "net.run": RunSession,
    "circlet CompiledModel": partial(CompiledModelSession, "circlet.litert"),
    "circlet Interpreter": partial(InterpreterSession, "circlet.litert"),
}
LITERT_SESSIONS = {
    "LiteRT CompiledModel": partial(CompiledModelSession, "ai_edge_litert"),
    "LiteRT Interpreter": partial(InterpreterSession, "ai_edge_litert"),
}
SESSIONS = CIRCLET_SESSIONS | LITERT_SESSIONS

type Session = RunSession | InterpreterSession | CompiledModelSession


def open_session(interface: str, workload: Workload, thread_count: int, has_random_caches: bool) -> Session:
    return SESSIONS[interface](workload.model_path, workload.create_caches(has_random_caches), thread_count)
