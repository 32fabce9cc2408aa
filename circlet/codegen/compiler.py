"""The entry point of just-in-time compilation.

The compiler's stages are imported on demand, because a cached program needs none of them.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from circlet.codegen.compiled_program import SizeEvaluator
from circlet.codegen.errors import wrap_compiler_errors
from circlet.codegen.locking import COMPILER_LOCK
from circlet.codegen.options import CompileOptions, get_cache_directory
from circlet.codegen.runtime.cache_keys import compute_cache_key
from circlet.codegen.runtime.code_cache import CodeCache
from circlet.codegen.runtime.resources import SharedResources
from circlet.codegen.runtime.trampoline import has_expected_array_layout
from circlet.codegen.runtime.weight_store import ConstantDigests
from circlet.ir import Program
from circlet.ir.symbolic import get_size_environment

if TYPE_CHECKING:
    from circlet.codegen.runtime.executable import LinkedProgram, NativeExecutable
    from circlet.codegen.runtime.plan_cache import Plan


def run_cached_check(description: str, check: Callable[[], bool]) -> bool:
    """Return the result of `check`, which `description` determines. The cache remembers a success."""
    with COMPILER_LOCK:
        code_cache, key = CodeCache(get_cache_directory()), compute_cache_key(None, description)
        if code_cache.read(key) is not None:
            return True
        if has_passed := check():
            code_cache.write(key, b"")
        return has_passed


def _import_llvm() -> bool:
    return bool(import_module("llvmlite.binding"))


@cache
def get_unavailable_reason() -> str | None:
    """Return why this process cannot run generated code, or None if it can."""
    if sys.maxsize < 1 << 32 or sys.byteorder != "little":
        return "generated code requires a 64-bit little-endian process"
    with COMPILER_LOCK:
        try:
            if sys.platform == "linux":  # a warm start may need no LLVM
                from circlet.codegen.runtime.elf_loader import check_executable_memory

                check_executable_memory()
                run_cached_check(f"import {import_module('llvmlite').__file__}", _import_llvm)
            else:
                import_module("llvmlite.binding").check_jit_execution()
        except (ImportError, OSError) as error:
            return str(error)
    return None if has_expected_array_layout() else "this NumPy has an unknown PyArrayObject layout"


class NativeProgram:
    """A compiled program. It packs its weights when it is first bound, after the caller has freed the IR."""

    def __init__(self, plan: Plan, options: CompileOptions, resources: SharedResources) -> None:
        self.plan, self._options, self._resources = plan, options, resources
        self._linked: LinkedProgram | None = None

    def __call__(self, evaluate: SizeEvaluator | None = None) -> NativeExecutable:
        """Return the executable for the sizes that `evaluate` gives. A static program needs none."""
        if self._linked is None:
            with COMPILER_LOCK, wrap_compiler_errors():
                from circlet.codegen.runtime.executable import LinkedProgram

                self._linked = LinkedProgram(
                    self.plan.program, self.plan.kernels, self._options, self._resources
                )
            del self.plan  # it refers to unpacked weights
        return self._linked.bind(evaluate)


def _create_plan(program: Program, options: CompileOptions, digests: ConstantDigests) -> Plan:
    from circlet.codegen.planner import plan_program
    from circlet.codegen.runtime.jit import load_kernels
    from circlet.codegen.runtime.plan_cache import Plan

    stages = plan_program(program, options)
    compiled, kernels = stages.compiled_program, stages.bytecode.kernels
    del stages  # frees the folded constants before LLVM allocates
    compiled = replace(compiled, slots=digests.identify_slots(compiled.slots))
    return Plan(compiled, get_size_environment().guards, load_kernels(kernels, options))


def compile_program(program: Program, options: CompileOptions, resources: SharedResources) -> NativeProgram:
    """Compile `program`, or load it from the cache. Its state must have dtypes with native support.

    If it has symbolic sizes, the active `SizeEnvironment` receives the guards that the code relies on.
    """
    with COMPILER_LOCK, wrap_compiler_errors():
        from circlet.codegen.runtime.program_cache import find_program_entry

        digests = resources.weights.create_digests()
        entry = find_program_entry(program, options, digests)
        if entry and (cached := entry.read(get_size_environment())):
            return NativeProgram(cached[0], options, resources)
        plan = _create_plan(program, options, digests)
        if entry:
            entry.write(plan)
        return NativeProgram(plan, options, resources)
