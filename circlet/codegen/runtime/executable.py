"""The native engine's programs: linked to their code and weights, then bound to the values of their sizes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from circlet.codegen.abi import MIN_BOUNDED_CACHE_BYTES
from circlet.codegen.compiled_program import CompiledProgram, SizeEvaluator
from circlet.codegen.options import CompileOptions
from circlet.codegen.runtime.call_frame import CallFrame, FrameTemplate
from circlet.codegen.runtime.guard_pages import copy_to_guarded_memory
from circlet.codegen.runtime.jit import LoadedFunction
from circlet.codegen.runtime.resources import SharedResources, create_unknown_bound
from circlet.ir import Array, FastCall, reject_fast_call
from circlet.ir.primitive import TensorType
from circlet.ir.symbolic import make_evaluator

_NO_ARRAY = np.empty(0)  # stands for an output that the call allocates


class LinkedProgram:
    def __init__(
        self,
        program: CompiledProgram,
        kernels: list[LoadedFunction],
        options: CompileOptions,
        resources: SharedResources,
    ) -> None:
        constants = resources.weights.load_constants(program.slots)
        self._program = program.drop_constant_sources()
        self._template = FrameTemplate(self._program, kernels, constants, options, resources)

    def bind(self, evaluate: SizeEvaluator | None = None) -> NativeExecutable:
        """Return the executable for the sizes that `evaluate` gives. A static program needs none."""
        evaluate = evaluate or make_evaluator({})
        return NativeExecutable(self._program.bind(evaluate), self._template, evaluate)


class NativeExecutable:
    """An `Executable` that any number of threads may call."""

    def __init__(self, program: CompiledProgram, template: FrameTemplate, evaluate: SizeEvaluator) -> None:
        self.program = program
        self.output_types: Sequence[TensorType] = [(view.shape, view.dtype) for view in program.outputs]
        self.in_place_pairs: Sequence[tuple[int, int]] = program.in_place_pairs
        self._template, self._evaluate, self._guard_pages = template, evaluate, template.options.guard_pages
        # One for each frame: as many as there have been concurrent calls.
        self._trampolines = [self._create_frame().create_trampoline()]
        self.try_fast_call: FastCall = self._trampolines[0]
        if self._guard_pages:
            self.try_fast_call = reject_fast_call
        elif program.bounded_caches or any(view.nbytes >= MIN_BOUNDED_CACHE_BYTES for view in program.state):
            self.try_fast_call = self._try_call_with_bounds

    @property
    def weight_bytes(self) -> int:
        return self._template.weight_bytes

    def _create_frame(self) -> CallFrame:
        return CallFrame(self.program, self._template, self._evaluate)

    def _append_bounds(
        self, state: tuple[Array, ...], inputs: Sequence[Any], outputs: list[Array]
    ) -> tuple[Array, ...]:
        """Return `state` and the bound of each cache.

        Forget the bounds of other arrays that the call writes.
        """
        cache_bounds, bounds, kept_ids = self._template.resources.cache_bounds, [], set()
        parameters, results = (
            (*inputs, *state),
            (*(outputs or [_NO_ARRAY] * len(self.program.outputs)), *state),
        )
        for parameter_index, result_index in self.program.bounded_caches:
            if (cache := parameters[parameter_index]) is results[result_index]:
                kept_ids.add(id(cache))
                if parameter_index >= len(inputs):
                    cache_bounds.track_array(cache)
                bounds.append(cache_bounds.get_bound(cache))
            else:
                bounds.append(create_unknown_bound())
        cache_bounds.forget_bounds((*outputs, *state), kept_ids)
        return (*state, *bounds)

    def _try_call_with_bounds(
        self, state: tuple[Array, ...], inputs: tuple[Any, ...], outputs: list[Array]
    ) -> bool:
        if len(inputs) != len(self.program.inputs):
            return False
        return self._trampolines[0](self._append_bounds(state, inputs, outputs), inputs, outputs)

    def __call__(
        self, inputs: Sequence[Array], state: tuple[Array, ...] = (), outputs: list[Array] | None = None, /
    ) -> list[Array]:
        arrays, outputs = tuple([np.asarray(array, order="C") for array in inputs]), outputs or []
        if (side := self._guard_pages) and not outputs:
            arrays = tuple(copy_to_guarded_memory(array, side) for array in arrays)
            outputs = [
                copy_to_guarded_memory(np.empty(view.shape, view.dtype), side)
                for view in self.program.outputs
            ]
        state = self._append_bounds(state, arrays, outputs)
        for trampoline in self._trampolines:
            if trampoline(state, arrays, outputs):
                return outputs
        # Another thread can take a shared workspace at any time, but not a private one.
        for is_private in (False, True):
            trampoline = CallFrame(
                self.program, self._template, self._evaluate, is_private
            ).create_trampoline()
            if trampoline(state, arrays, outputs):
                self._trampolines.append(trampoline)
                return outputs
        raise TypeError("the shapes or dtypes of the arrays do not match the program's parameters")

    def create_private_call(self) -> tuple[CallFrame, FastCall]:
        """Return a new frame, in which a profiler can install counters, and the function that runs it."""
        frame = CallFrame(self.program, self._template, self._evaluate, is_private=True)
        trampoline = frame.create_trampoline()
        return frame, lambda state, inputs, outputs: trampoline(
            self._append_bounds(state, inputs, outputs), inputs, outputs
        )
