"""The memory of one call in flight, and the handling of the dispatch loop's exits to Python."""

import time
from collections import ChainMap
from collections.abc import Sequence

import numpy as np

from circlet.codegen.abi import (
    ARENA_SLOT,
    FIRST_SEPARATE_SLOT,
    SCRATCH_SLOT,
    ExitStatus,
    FrameField,
    allocate_aligned,
    allocate_zeroed_int64,
    is_native_dtype,
)
from circlet.codegen.compiled_program import CompiledProgram, HostInvocation, SizeEvaluator, SlotView
from circlet.codegen.options import CompileOptions
from circlet.codegen.runtime.guard_pages import allocate_guarded, copy_to_guarded_memory
from circlet.codegen.runtime.jit import LoadedFunction, load_driver
from circlet.codegen.runtime.resources import SharedResources, Workspace
from circlet.codegen.runtime.thread_pool import Calibration
from circlet.codegen.runtime.trampoline import TensorSpec, create_trampoline
from circlet.diagnostics import prefix_message
from circlet.errors import RunError
from circlet.ir import Array, FastCall


class FrameTemplate:
    """The parts of a frame that do not depend on the values of sizes."""

    def __init__(
        self,
        program: CompiledProgram,
        kernels: list[LoadedFunction],
        constants: dict[int, Array],
        options: CompileOptions,
        resources: SharedResources,
    ) -> None:
        self.options, self.resources, self.driver = options, resources, load_driver(options)
        self.weight_bytes = sum({id(array): array.nbytes for array in constants.values()}.values())
        if side := options.guard_pages:
            constants = {slot: copy_to_guarded_memory(array, side) for slot, array in constants.items()}
        self.constants = constants
        self._kernels = kernels  # keeps their code loaded
        self._kernel_table = np.array([kernel.address for kernel in kernels], np.int64)
        self.words = np.zeros(FrameField.SLOT_BASES + FIRST_SEPARATE_SLOT + len(program.slots), np.int64)
        self.words[FrameField.KERNEL_TABLE] = self._kernel_table.ctypes.data
        self.words[FrameField.MIN_PARALLEL_CYCLES] = options.min_parallel_cycles
        for slot, array in constants.items():
            self.words[FrameField.SLOT_BASES + slot] = array.ctypes.data


class CallFrame:
    def __init__(
        self,
        program: CompiledProgram,
        template: FrameTemplate,
        evaluate: SizeEvaluator,
        is_private: bool = False,
    ) -> None:
        """Unless it `is_private`, the frame shares its working memory with other frames."""
        self._program, self._template = program, template
        self.words = allocate_zeroed_int64(len(template.words))
        self.words[:] = template.words
        self.words[FrameField.BYTECODE] = program.bytecode.ctypes.data
        self.host_seconds: Array | None = None  # by instruction index, while profiling
        self._external_slots = [view.slot for view in (*program.state, *program.inputs, *program.outputs)]
        self._cached_arrays: dict[SlotView, Array] = {}  # of the memory that this frame owns
        self._slot_memory: ChainMap[int, Array] = ChainMap({}, template.constants)

        cycles = program.bytecode[program.cycle_word_indices]
        parallel_cycles = int(cycles[cycles > template.options.min_parallel_cycles].sum())
        thread_count = template.resources.thread_count if parallel_cycles else 1
        self._calibration = None
        if thread_count > 1:
            pool = template.resources.get_thread_pool(template.driver)
            self._calibration = Calibration(pool, self.words, parallel_cycles)
        self._allocate_memory(thread_count, evaluate, is_private)

    def _allocate_memory(self, thread_count: int, evaluate: SizeEvaluator, is_private: bool) -> None:
        program, side = self._program, self._template.options.guard_pages
        self.words[FrameField.SCRATCH_BYTES] = scratch_bytes = program.scratch_bytes
        byte_count = program.arena_bytes + scratch_bytes * thread_count
        if side:
            self._workspace = Workspace(allocate_guarded(byte_count, side))
            for index, slot in program.slots.items():
                if slot.kind == "arena":
                    self._bind_slot(index, allocate_guarded(evaluate(slot.nbytes), side))
        elif is_private:
            self._workspace = Workspace(allocate_aligned(byte_count))
        else:  # headroom lets later, larger shapes share it; pages that are never touched cost nothing
            capacity = 2 * byte_count if program.symbolic_words.sizes else byte_count
            self._workspace = self._template.resources.get_workspace(byte_count, capacity)
        self._bind_slot(ARENA_SLOT, self._workspace.memory)
        self._bind_slot(SCRATCH_SLOT, self._workspace.memory[program.arena_bytes :])

    def _bind_slot(self, slot: int, array: Array) -> None:
        self._slot_memory[slot] = array = np.asarray(array, order="C")
        self.words[FrameField.SLOT_BASES + slot] = array.ctypes.data

    def create_trampoline(self) -> FastCall:
        """Return a built-in function that runs this frame, and keeps it alive."""
        specs = [
            [TensorSpec(FrameField.SLOT_BASES + view.slot, view.dtype, view.shape) for view in views]
            for views in (self._program.state, self._program.inputs, self._program.outputs)
        ]
        return create_trampoline(
            self._template.driver.trampoline_address,
            self.words,
            self._workspace.lock,
            specs,
            self._handle_driver_exit,
        )

    def _handle_driver_exit(
        self, state: Sequence[Array], inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> None:
        """Handle the dispatch loop's exit. YIELD needs nothing: entering Python runs signal handlers."""
        status, index = self.words.item(FrameField.STATUS), self.words.item(FrameField.INSTRUCTION_INDEX)
        if status == ExitStatus.HOST_CALL:
            start_seconds = time.perf_counter()
            external_arrays = dict(zip(self._external_slots, (*state, *inputs, *outputs), strict=True))
            self._run_host_call(self._program.host_calls[index], external_arrays)
            if self.host_seconds is not None:
                self.host_seconds[index] += time.perf_counter() - start_seconds
        elif status == ExitStatus.FAULT:
            raise RunError(self._program.fault_messages[index, self.words.item(FrameField.FAULT_NODE)])
        elif status == ExitStatus.POOL_MAINTENANCE and self._calibration:
            self._calibration.prepare_call()

    def _get_array(self, view: SlotView, external_arrays: dict[int, Array]) -> Array:
        array = self._cached_arrays.get(view)
        if array is None:
            is_external = view.slot in external_arrays
            memory = external_arrays[view.slot] if is_external else self._slot_memory[view.slot]
            if not is_native_dtype(view.dtype):
                return memory
            if 0 in view.shape:
                return np.empty(view.shape, view.dtype)
            array = np.ndarray(view.shape, view.dtype, memory, view.offset, view.strides)
            if not is_external:
                self._cached_arrays[view] = array
        return array

    def _run_host_call(self, call: HostInvocation, external_arrays: dict[int, Array]) -> None:
        try:
            with np.errstate(all="ignore"):
                results = call.callback.evaluate(
                    *[self._get_array(view, external_arrays) for view in call.operands]
                )
        except RunError as error:
            raise RunError(prefix_message(call.source_location, str(error))) from error.__cause__
        for view, result in zip(call.results, results, strict=True):
            if not is_native_dtype(view.dtype) and view.slot not in external_arrays:
                self._slot_memory[view.slot] = np.array(result)  # a copy: it may be a view of the arena
            else:
                self._get_array(view, external_arrays)[...] = result
