"""What all the programs of one interpreter share: weights, worker threads and working memory."""

import os
import weakref
from collections.abc import Container, Iterable
from typing import TYPE_CHECKING

import numpy as np

from circlet.codegen.abi import allocate_aligned, allocate_zeroed_int64
from circlet.codegen.runtime.weight_store import WeightStore
from circlet.ir import Array

if TYPE_CHECKING:
    from circlet.codegen.runtime.jit import Driver
    from circlet.codegen.runtime.thread_pool import ThreadPool

UNKNOWN_BOUND = -1


def count_usable_cores() -> int:
    return os.process_cpu_count() or 1


class Workspace:
    """Memory for the arena and the scratch buffers of one call at a time."""

    def __init__(self, memory: Array) -> None:
        self.memory = memory
        self.lock = allocate_zeroed_int64(1)  # the trampoline holds it during a call


class CacheBounds:
    """Remembers a bound on the magnitudes in arrays that calls update in place, such as a KV cache.

    Attention can then skip the masked part of a cache without reading it. See
    `passes/attention/cache_bounds.py`. Only an array that the caller cannot write directly may be tracked.
    """

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Array], Array]] = {}  # by the array's id

    def track_array(self, cache: Array) -> None:
        """Remember the bound of `cache`. Whatever else writes to it must call `forget_bounds`."""
        key, entries = id(cache), self._entries
        if key not in entries:
            entries[key] = weakref.ref(cache, lambda _: entries.pop(key, None)), create_unknown_bound()

    def get_bound(self, cache: Array) -> Array:
        """Return the int32 scalar that the program reads and updates."""
        entry = self._entries.get(id(cache))
        return entry[1] if entry else create_unknown_bound()

    def forget_bounds(self, arrays: Iterable[Array], kept_ids: Container[int] = ()) -> None:
        if self._entries:
            for key in map(id, arrays):
                if key not in kept_ids and (entry := self._entries.get(key)):
                    entry[1][...] = UNKNOWN_BOUND


def create_unknown_bound() -> Array:
    return np.array(UNKNOWN_BOUND, np.int32)


class SharedResources:
    def __init__(self, thread_count: int = 1) -> None:
        self.thread_count = min(thread_count, count_usable_cores())
        self.weights = WeightStore()
        self.cache_bounds = CacheBounds()
        self._pools: list[ThreadPool] = []  # if threads race to create it, all use the first
        self._workspaces: list[weakref.ref[Workspace]] = []

    def get_thread_pool(self, driver: Driver) -> ThreadPool:
        from circlet.codegen.runtime.thread_pool import ThreadPool

        if not self._pools:
            self._pools.append(ThreadPool(driver, self.thread_count))
        return self._pools[0]

    def get_workspace(self, byte_count: int, capacity: int) -> Workspace:
        """Return the largest idle workspace if it has `byte_count` bytes, or else a new one of `capacity`."""
        workspaces = [workspace for reference in self._workspaces if (workspace := reference())]
        candidates = [item for item in workspaces if item.memory.size >= byte_count and not item.lock[0]]
        if candidates:
            return max(candidates, key=lambda workspace: workspace.memory.size)
        workspace = Workspace(allocate_aligned(capacity))
        self._workspaces = list(map(weakref.ref, [*workspaces, workspace]))
        return workspace
