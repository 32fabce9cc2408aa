"""Links kernels into this process. Each is reused if loaded, else read from the cache, else compiled."""

import ctypes
import hashlib
import itertools
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakValueDictionary

from circlet.codegen.abi import CYCLE_COUNTER_SYMBOL, TRAMPOLINE_SYMBOL, WORKER_LOOP_SYMBOL, get_kernel_symbol
from circlet.codegen.locking import COMPILER_LOCK
from circlet.codegen.options import CompileOptions
from circlet.codegen.runtime.cache_keys import compute_cache_key
from circlet.codegen.runtime.code_cache import CodeCache
from circlet.codegen.runtime.linker import NEEDS_ABSOLUTE_ADDRESSES, Library, link_object
from circlet.codegen.targets import Target
from circlet.records import record

if TYPE_CHECKING:
    from circlet.codegen.loop_ir import FusedKernel

_KERNELS_PER_MODULE = 6  # the unit of work of a compiler thread


class FunctionId(NamedTuple):
    """Identifies a function across processes."""

    cache_key: str  # of its object file
    symbol: str
    kernel_digest: str = ""


@record(eq=False)
class LoadedFunction:
    id: FunctionId
    address: int
    library: Library  # keeps the code loaded


_loaded_kernels: WeakValueDictionary[tuple[str, str], LoadedFunction] = (
    WeakValueDictionary()
)  # by target and digest


def _link_object(
    object_file: bytes, function_ids: Sequence[FunctionId], target: Target
) -> list[LoadedFunction]:
    library = link_object(object_file, [function_id.symbol for function_id in function_ids])
    functions = [
        LoadedFunction(function_id, library[function_id.symbol], library) for function_id in function_ids
    ]
    _loaded_kernels.update(
        {(target.name, item.id.kernel_digest): item for item in functions if item.id.kernel_digest}
    )
    return functions


class _Module(NamedTuple):
    function_ids: list[FunctionId]  # with one cache key
    emit: Callable[[], str]  # returns its LLVM IR

    @property
    def cache_key(self) -> str:
        return self.function_ids[0].cache_key


def _describe_module(
    description: str, symbols: Sequence[str], target: Target, emit: Callable[[], str]
) -> _Module:
    key = compute_cache_key(target, description)
    return _Module([FunctionId(key, symbol) for symbol in symbols], emit)


def _load_modules(modules: Sequence[_Module], options: CompileOptions) -> list[list[LoadedFunction]]:
    """Return the functions of each module. Those that are not cached are compiled in parallel."""
    code_cache = CodeCache(options.cache_directory)
    object_files = {item.cache_key: cached for item in modules if (cached := code_cache.read(item.cache_key))}
    if missing := [module for module in modules if module.cache_key not in object_files]:
        from circlet.codegen.llvm.module import compile_to_objects

        texts = (module.emit() for module in missing)
        with closing(
            compile_to_objects(texts, options.target, absolute_addresses=NEEDS_ABSOLUTE_ADDRESSES)
        ) as compiled:
            for module, object_file in zip(missing, compiled, strict=True):
                object_files[module.cache_key] = object_file
                code_cache.write(module.cache_key, object_file)
    return [_link_object(object_files[item.cache_key], item.function_ids, options.target) for item in modules]


def load_functions(
    description: str, symbols: Sequence[str], options: CompileOptions, emit_module: Callable[[], str]
) -> list[LoadedFunction]:
    """Load `symbols` from the module that `description` identifies. `emit_module` runs on a cache miss."""
    with COMPILER_LOCK:
        return _load_modules([_describe_module(description, symbols, options.target, emit_module)], options)[
            0
        ]


def load_cached_kernels(
    function_ids: Sequence[FunctionId], options: CompileOptions
) -> list[LoadedFunction] | None:
    """Load kernels that some process has compiled, or return None if one has been evicted from the cache."""
    with COMPILER_LOCK:
        functions = {
            item: _loaded_kernels.get((options.target.name, item.kernel_digest)) for item in function_ids
        }
        for key in {function_id.cache_key for function_id, function in functions.items() if function is None}:
            if (object_file := CodeCache(options.cache_directory).read(key)) is None:
                return None
            object_ids = [function_id for function_id in functions if function_id.cache_key == key]
            functions.update(
                zip(object_ids, _link_object(object_file, object_ids, options.target), strict=True)
            )
        return [function for function in functions.values() if function]


def _emit_kernel_module(kernels: Sequence[FusedKernel], target: Target) -> str:
    from circlet.codegen.llvm.loop_nest import emit_kernels
    from circlet.codegen.llvm.module import format_module

    return format_module(emit_kernels(kernels, target))


def load_kernels(kernels: Sequence[FusedKernel], options: CompileOptions) -> list[LoadedFunction]:
    """Return a function for each of the distinct `kernels`."""
    target = options.target
    kernels_by_digest = {hashlib.sha256(repr(kernel).encode()).hexdigest()[:32]: kernel for kernel in kernels}
    with COMPILER_LOCK:
        functions = {digest: _loaded_kernels.get((target.name, digest)) for digest in kernels_by_digest}
        missing_digests = [digest for digest, function in functions.items() if function is None]
        modules = []
        for digests in itertools.batched(missing_digests, _KERNELS_PER_MODULE, strict=False):
            key = compute_cache_key(target, "".join(digests))
            function_ids = [
                FunctionId(key, get_kernel_symbol(index), digest) for index, digest in enumerate(digests)
            ]
            batch = [kernels_by_digest[digest] for digest in digests]
            modules.append(_Module(function_ids, partial(_emit_kernel_module, batch, target)))
        if needs_driver := target not in _drivers:  # it is compiled beside the kernels
            modules.append(_describe_driver(target))
        loaded = _load_modules(modules, options)
        if needs_driver:
            _register_driver(target, loaded.pop())
        functions.update((item.id.kernel_digest, item) for item in itertools.chain.from_iterable(loaded))
        return [function for function in functions.values() if function]


@record()
class Driver:
    """The entry points of the dispatch loop's module."""

    trampoline_address: int
    run_worker_loop: Callable[[int, int], int]  # releases the GIL
    read_cycle_counter: Callable[[], int]
    functions: list[LoadedFunction]  # keeps their code loaded


_drivers: dict[Target, Driver] = {}


def _emit_driver_module(target: Target) -> str:
    from circlet.codegen.llvm.cpython_trampoline import emit_trampoline
    from circlet.codegen.llvm.dispatch_loop import emit_driver
    from circlet.codegen.llvm.module import format_module

    return format_module([*emit_driver(target), *emit_trampoline(target)])


def _describe_driver(target: Target) -> _Module:
    description = f"driver for object headers of {object.__basicsize__} bytes"
    symbols = (TRAMPOLINE_SYMBOL, WORKER_LOOP_SYMBOL, CYCLE_COUNTER_SYMBOL)
    return _describe_module(description, symbols, target, partial(_emit_driver_module, target))


def _register_driver(target: Target, functions: list[LoadedFunction]) -> None:
    trampoline, worker_loop, cycle_counter = (function.address for function in functions)
    run_worker_loop = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int64)(worker_loop)
    read_cycle_counter = ctypes.PYFUNCTYPE(ctypes.c_int64)(cycle_counter)
    _drivers[target] = Driver(trampoline, run_worker_loop, read_cycle_counter, functions)


def load_driver(options: CompileOptions) -> Driver:
    target = options.target
    with COMPILER_LOCK:
        if target not in _drivers:
            _register_driver(target, *_load_modules([_describe_driver(target)], options))
        return _drivers[target]
