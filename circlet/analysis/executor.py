"""Maps a function over samples: serially, in a thread or process pool, or on a Dask cluster."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from circlet.errors import CircletError, InputError, RunError
from circlet.io.inputs.sample import Sample
from circlet.ir import Array
from circlet.limits import Limits, get_current_limits

type SampleFunction[Result] = Callable[[Sequence[Array]], Result]

_CALIBRATION_SECONDS = 0.02  # the serial run from which the time per sample is estimated
_MIN_PROCESS_POOL_SECONDS = 2.0  # the minimum remaining time; spawning processes takes about 0.5 s
_MIN_THREADED_SAMPLE_SECONDS = 15e-6  # a faster sample is dominated by Python code, which holds the GIL
_CHUNK_SECONDS = 0.1
_CHUNK_BYTES = 2 << 20
_MAX_WINDOWS_PROCESSES = 61  # the limit of ProcessPoolExecutor


class SampleResult[Result](NamedTuple):
    name: str
    label: int | None
    result: Result | None
    error: str | None = None  # why the sample could not be read or run


def map_samples[Result](
    create_function: Callable[[], SampleFunction[Result]],
    samples: Iterable[Sample],
    sample_count: int,
    workers: int | None = 1,
    scheduler: str | None = None,
    allow_threads: bool = False,
) -> Iterator[SampleResult[Result]]:
    """Yield the result of a function on each sample's arrays, in order and in bounded memory.

    Each worker calls `create_function` once; it and the results must be picklable. An InputError or RunError
    is recorded in the sample's result, and any other exception propagates.

    `workers=None` uses a process per core if the job is long enough to amortize their startup. A shorter job
    uses threads if `allow_threads`, which is profitable only if `create_function` is cheap.
    """
    pending_samples, function = iter(samples), create_function()
    # The first sample is not timed, because it compiles the model. That also fills the workers' code cache.
    yield from (_process_sample(function, sample) for sample in islice(pending_samples, 1))
    is_parallel_requested = scheduler is not None or (workers or 1) > 1
    start_time, timed_count, elapsed_seconds = time.perf_counter(), 0, 0.0
    for sample in pending_samples:
        yield _process_sample(function, sample)
        timed_count += 1
        elapsed_seconds = time.perf_counter() - start_time
        if is_parallel_requested or elapsed_seconds > _CALIBRATION_SECONDS:
            break
    remaining_count = sample_count - 1 - timed_count
    seconds_per_sample = elapsed_seconds / max(timed_count, 1)

    open_local_pool = _open_process_pool
    if workers is None:
        use_processes = remaining_count * seconds_per_sample > _MIN_PROCESS_POOL_SECONDS
        is_profitable = use_processes or (allow_threads and seconds_per_sample > _MIN_THREADED_SAMPLE_SECONDS)
        workers = _count_cpus() if is_profitable and remaining_count > 0 and not scheduler else 1
        open_local_pool = _open_process_pool if use_processes else _open_thread_pool
    if remaining_count <= 0 or (workers == 1 and scheduler is None):
        yield from (_process_sample(function, sample) for sample in pending_samples)
        return

    job, workers = _Job(create_function, get_current_limits()), min(workers, remaining_count)
    with _open_dask_pool(job, scheduler) if scheduler else open_local_pool(job, workers) as pool:
        chunk_size = min(int(_CHUNK_SECONDS / seconds_per_sample), remaining_count // pool.worker_count)
        chunks = _split_into_chunks(pending_samples, max(1, chunk_size))
        for results in pool.executor.map(pool.process_chunk, chunks, buffersize=2 * pool.worker_count):
            yield from results


def _count_cpus() -> int:
    """Return the number of CPUs that the affinity mask and the cgroup quota allow."""
    from loky import cpu_count  # takes 0.1 s to import

    return cpu_count()


def _process_sample[Result](function: SampleFunction[Result], sample: Sample) -> SampleResult[Result]:
    try:
        return SampleResult(sample.name, sample.label, function(sample.load_arrays()))
    except (InputError, RunError) as error:
        return SampleResult(sample.name, sample.label, None, str(error))


def _split_into_chunks(samples: Iterator[Sample], chunk_size: int) -> Iterator[list[Sample]]:
    """Yield lists of `chunk_size` samples. A list ends early once it exceeds _CHUNK_BYTES."""
    chunk: list[Sample] = []
    byte_count = 0
    for sample in samples:
        chunk.append(sample)
        byte_count += sample.nbytes
        if len(chunk) == chunk_size or byte_count > _CHUNK_BYTES:
            yield chunk
            chunk, byte_count = [], 0
    if chunk:
        yield chunk


@dataclass
class _Job:
    """The data that each worker receives once. Each thread creates its own function, to share no state."""

    create_function: Callable[[], SampleFunction[Any]]
    limits: Limits
    function_by_thread: dict[int, SampleFunction[Any]] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Job, (self.create_function, self.limits)

    def process_chunk(self, chunk: list[Sample]) -> list[SampleResult[Any]]:
        with self.limits.activate():
            thread_id = threading.get_ident()
            if thread_id not in self.function_by_thread:
                self.function_by_thread[thread_id] = self.create_function()
            return [_process_sample(self.function_by_thread[thread_id], sample) for sample in chunk]


class _WorkerPool(NamedTuple):
    executor: Executor
    process_chunk: Callable[..., list[SampleResult[Any]]]
    worker_count: int


_worker_jobs: list[_Job] = []  # in a worker process, its one job


def _initialize_worker(job: _Job) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C terminates the worker without a traceback
    _worker_jobs.append(job)


def _process_chunk_in_worker(chunk: list[Sample]) -> list[SampleResult[Any]]:
    return _worker_jobs[0].process_chunk(chunk)


@contextmanager
def _open_thread_pool(job: _Job, worker_count: int) -> Iterator[_WorkerPool]:
    from concurrent.futures import ThreadPoolExecutor

    executor = ThreadPoolExecutor(worker_count)
    try:
        yield _WorkerPool(executor, job.process_chunk, worker_count)
    finally:
        executor.shutdown(cancel_futures=True)


@contextmanager
def _open_process_pool(job: _Job, worker_count: int) -> Iterator[_WorkerPool]:
    import multiprocessing
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

    if sys.platform == "win32":
        worker_count = min(worker_count, _MAX_WINDOWS_PROCESSES)
    executor = ProcessPoolExecutor(
        worker_count, multiprocessing.get_context("spawn"), _initialize_worker, (job,)
    )
    try:
        yield _WorkerPool(executor, _process_chunk_in_worker, worker_count)
    except BrokenProcessPool:
        raise CircletError(
            "a worker process terminated unexpectedly, possibly out of memory; reduce --workers"
        ) from None
    finally:
        executor.shutdown(cancel_futures=True)


@contextmanager
def _open_dask_pool(job: _Job, scheduler_address: str) -> Iterator[_WorkerPool]:
    from circlet.analysis.dask_executor import open_cluster

    with open_cluster(scheduler_address, job) as (executor, thread_count):
        yield _WorkerPool(executor, _Job.process_chunk, thread_count)
