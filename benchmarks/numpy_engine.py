"""Benchmarks the NumPy engine against LiteRT's reference kernels, interleaved on one thread.

    python benchmarks/numpy_engine.py MODEL.tflite...

Models that the reference cannot run, or runs in under 5 ms, are skipped. Each result is the minimum CPU time
of several calls, so it is insensitive to other load on the machine.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # read when NumPy is imported

import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import circlet

MIN_REFERENCE_SECONDS = 5e-3
ROUND_COUNT = 4


def measure_cpu_time(call: Callable[[], object]) -> float:
    start = time.process_time()
    call()
    return time.process_time() - start


def measure_model(path: Path) -> tuple[float, float] | None:
    """Return the seconds per call of the reference and the NumPy engine, or None to skip the model."""
    try:
        reference = Interpreter(
            model_content=path.read_bytes(), experimental_op_resolver_type=OpResolverType.BUILTIN_REF
        )
        reference.allocate_tensors()
        net = circlet.load(path, engine="numpy")
    except RuntimeError, ValueError, circlet.UnsupportedError:
        return None
    rng = np.random.default_rng(0)
    inputs = [
        rng.uniform(0, 100 if port.dtype.itemsize < 4 else 1, port.shape).astype(port.dtype)
        for port in net.inputs
    ]
    for details, array in zip(reference.get_input_details(), inputs, strict=True):
        reference.set_tensor(details["index"], array)
    rounds = [
        (measure_cpu_time(reference.invoke), measure_cpu_time(lambda: net.run(*inputs)))
        for _ in range(ROUND_COUNT)
    ]
    reference_seconds, numpy_seconds = map(min, zip(*rounds, strict=True))
    return (reference_seconds, numpy_seconds) if reference_seconds >= MIN_REFERENCE_SECONDS else None


def measure_in_subprocess(path: Path) -> tuple[float, float] | None:
    """Run `measure_model` in a subprocess, because the reference aborts on some models."""
    with ProcessPoolExecutor(1) as executor, suppress(BrokenExecutor):
        return executor.submit(measure_model, path).result()
    return None


def main(paths: list[Path]) -> None:
    speedups = []
    print(f"{'model':40} {'reference ms':>12} {'numpy ms':>9} {'speedup':>9}")
    for path in paths:
        if times := measure_in_subprocess(path):
            reference_ms, numpy_ms = (1e3 * seconds for seconds in times)
            speedups.append(reference_ms / numpy_ms)
            print(f"{path.stem:40} {reference_ms:12.1f} {numpy_ms:9.1f} {speedups[-1]:9.2f}", flush=True)
    if not speedups:
        sys.exit(f"no model has a reference latency of at least {MIN_REFERENCE_SECONDS * 1e3:g} ms")
    mean = statistics.geometric_mean(speedups)
    print(f"{len(speedups)} models: geometric mean {mean:.2f}, minimum {min(speedups):.2f}")


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]])
