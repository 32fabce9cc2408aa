"""Measures the time from process start to the end of a workload, and the peak memory, in a new process."""

import os
import pickle
import sys
import time
from typing import NamedTuple

from benchmarks.sessions import Workload, open_session


class ProcessCost(NamedTuple):
    seconds: float
    peak_megabytes: float


def read_status_megabytes(field: str) -> float:
    with open("/proc/self/status") as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def measure_process(
    interface: str, workload: Workload, thread_count: int, cache_directory: str
) -> ProcessCost:
    """Run `workload` in a new process whose code cache is `cache_directory`. Imports are included."""
    import subprocess

    arguments, start_time = pickle.dumps((interface, workload, thread_count)), time.monotonic()
    worker = subprocess.run(
        [sys.executable, "-m", __spec__.name],
        input=arguments,
        capture_output=True,
        env=os.environ | {"CIRCLET_CACHE_DIR": cache_directory},
    )
    if worker.returncode:
        raise RuntimeError(f"{interface} failed on {workload.model_path}:\n{worker.stderr.decode()}")
    end_time, peak_megabytes = map(float, worker.stdout.splitlines()[-1].split())
    return ProcessCost(end_time - start_time, peak_megabytes)


def main() -> None:
    interface, workload, thread_count = pickle.load(sys.stdin.buffer)
    session = open_session(interface, workload, thread_count, has_random_caches=False)
    for request in workload.requests:
        session.make_call(request)()
    print(time.monotonic(), read_status_megabytes("VmHWM"))


if __name__ == "__main__":
    main()
