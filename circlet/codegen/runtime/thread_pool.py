"""The worker threads of an interpreter.

An idle worker spins briefly in native code, and then parks in Python.
"""

import contextlib
import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Generator
from queue import SimpleQueue
from typing import NamedTuple

from circlet.codegen.abi import CACHE_LINE_WORDS, FrameField, ThreadPoolField, allocate_zeroed_int64
from circlet.codegen.runtime.jit import Driver
from circlet.ir import Array

# With fewer cycles of parallel kernels, moving data between cores may cost more than the threads gain.
_ALWAYS_PARALLEL_CYCLES = 1_000_000
_WARMUP_CALLS, _TIMED_CALLS, _STEADY_CALLS = 4, 16, 2000

_system_library = ctypes.CDLL("kernel32" if sys.platform == "win32" else None)
_yield_function = _system_library.SwitchToThread if sys.platform == "win32" else _system_library.sched_yield

# Carries the cores that the woken worker may use (empty where affinity is not supported), or None to exit.
_WakeQueue = SimpleQueue[set[int] | None]


class _ParkedWorker(NamedTuple):
    native_id: int
    wake_queue: _WakeQueue


def _set_affinity(native_id: int, cores: set[int]) -> None:
    if cores:
        with contextlib.suppress(OSError):  # a sandbox may forbid it
            os.sched_setaffinity(native_id, cores)


def _run_worker(
    driver: Driver, pool_words: Array, thread_index: int, wake_queue: _WakeQueue, parked: list[_ParkedWorker]
) -> None:
    while True:
        was_idle = driver.run_worker_loop(pool_words.ctypes.data, thread_index)
        if was_idle and pool_words[ThreadPoolField.LOCKED]:
            continue  # a call began while this thread waited for the GIL, and would run without it
        parked.append(_ParkedWorker(threading.get_native_id(), wake_queue))
        pool_words[ThreadPoolField.NEEDS_MAINTENANCE] = 1
        if (cores := wake_queue.get()) is None:
            return
        _set_affinity(0, cores)


def _wake_worker(worker: _ParkedWorker) -> None:
    """Wake `worker` on another core. Linux prefers the waker's, where it would wait for the whole call."""
    cores = os.sched_getaffinity(0) if sys.platform == "linux" else set()
    _set_affinity(worker.native_id, cores and cores - {_system_library.sched_getcpu()})
    worker.wake_queue.put(cores)


def _shut_down_workers(wake_queues: list[_WakeQueue]) -> None:
    for wake_queue in wake_queues:
        wake_queue.put(None)


def _generate_calibration_phases(always_parallel: bool) -> Generator[tuple[bool, int], int]:
    """Yield (single_threaded, call_count) for each phase. The caller sends the phase's elapsed cycles.

    The cost of parallelism depends on core topology and load, so a short program periodically times both
    modes, and keeps the faster.
    """
    while True:
        elapsed_cycles = {}
        for single_threaded in () if always_parallel else (False, True):
            yield single_threaded, _WARMUP_CALLS
            elapsed_cycles[single_threaded] = yield single_threaded, _TIMED_CALLS
        yield not always_parallel and elapsed_cycles[True] < elapsed_cycles[False], _STEADY_CALLS


class ThreadPool:
    """Serves one call at a time. The workers start on demand, and exit when the pool is collected."""

    def __init__(self, driver: Driver, thread_count: int) -> None:
        self._driver, self._thread_count = driver, thread_count
        self._words = allocate_zeroed_int64(CACHE_LINE_WORDS * (thread_count + 2))
        self.address = self._words.ctypes.data
        self._wake_queues: list[_WakeQueue] = []
        weakref.finalize(self, _shut_down_workers, self._wake_queues)
        self.reset()
        _pools.add(self)

    def reset(self) -> None:
        """Enter the state without workers: that of a new pool, or of a pool in a forked child."""
        self._lock, self._parked = threading.Lock(), list[_ParkedWorker]()
        self._wake_queues.clear()
        words = self._words
        words[:] = 0
        words[ThreadPoolField.THREAD_COUNT] = self._thread_count
        words[ThreadPoolField.YIELD_FUNCTION] = ctypes.cast(_yield_function, ctypes.c_void_p).value or 0
        words[ThreadPoolField.NEEDS_MAINTENANCE] = 1

    def prepare_workers(self) -> int:
        """Start or wake the workers, and return the cycles that it took."""
        words, start_cycles = self._words, self._driver.read_cycle_counter()
        with self._lock:
            for thread_index in range(len(self._wake_queues) + 1, self._thread_count):
                self._wake_queues.append(SimpleQueue())
                arguments = (self._driver, words, thread_index, self._wake_queues[-1], self._parked)
                threading.Thread(
                    target=_run_worker, args=arguments, name=f"circlet-{thread_index}", daemon=True
                ).start()
            while self._parked:
                _wake_worker(self._parked.pop())
        return self._driver.read_cycle_counter() - start_cycles


class Calibration:
    """Decides whether the calls of one frame use the pool."""

    def __init__(self, pool: ThreadPool, frame: Array, parallel_cycles: int) -> None:
        self._pool, self._frame = pool, frame
        self._phases = _generate_calibration_phases(parallel_cycles > _ALWAYS_PARALLEL_CYCLES)
        frame[FrameField.THREAD_POOL] = pool.address
        frame[FrameField.SINGLE_THREADED], frame[FrameField.REMAINING_CALLS] = next(self._phases)

    def prepare_call(self) -> None:
        """Begin the next phase if this one has ended, and otherwise prepare the workers."""
        frame = self._frame
        if frame[FrameField.REMAINING_CALLS]:
            frame[FrameField.ELAPSED_CYCLES] += self._pool.prepare_workers()
        else:
            phase = self._phases.send(int(frame[FrameField.ELAPSED_CYCLES]))
            frame[FrameField.SINGLE_THREADED], frame[FrameField.REMAINING_CALLS] = phase
            frame[FrameField.ELAPSED_CYCLES] = 0


_pools: weakref.WeakSet[ThreadPool] = weakref.WeakSet()


def _reset_pools_after_fork() -> None:
    for pool in _pools:
        pool.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_pools_after_fork)
