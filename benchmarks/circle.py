"""Benchmarks circlet against onert on the zoo's `circle/` models, interleaved on one core.

    pip install --no-deps onert==0.2.0.dev250922
    python benchmarks/circle.py

Single-operator models, and models for which onert's outputs are incorrect, are skipped.
"""

import csv
import os
import statistics
from pathlib import Path

import numpy as np
from onert import infer

import circlet
from circlet.analysis.benchmark import make_circlet_call, measure_interleaved

SECONDS_PER_RUNTIME = 0.3


def measure_model(model_directory: Path) -> tuple[float, float]:
    """Return the median latencies of circlet and onert, in seconds."""
    with np.load(model_directory / "inputs.npz") as archive:
        inputs = list(archive.values())
    model_path = model_directory / "model.circle"
    session = infer.session(str(model_path))
    calls = {
        "circlet": make_circlet_call(circlet.load(model_path), inputs),
        "onert": lambda: session.infer(inputs),
    }
    latencies = measure_interleaved(calls, SECONDS_PER_RUNTIME)
    return latencies["circlet"].median, latencies["onert"].median


def main() -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    circle_directory = Path(os.environ["CIRCLET_ZOO"], "circle")
    speedups = []
    print("| model | circlet (us) | onert (us) | speedup |\n|---|--:|--:|--:|")
    for row in csv.DictReader((circle_directory / "index.tsv").read_text().splitlines(), delimiter="\t"):
        name = row["name"]
        if row["onert"].startswith("ok") and not name.startswith("op_"):
            circlet_seconds, onert_seconds = measure_model(circle_directory / name)
            speedup = onert_seconds / circlet_seconds
            speedups.append(speedup)
            print(f"| {name} | {circlet_seconds * 1e6:,.1f} | {onert_seconds * 1e6:,.1f} | {speedup:.2f} |")
    print(f"\ngeometric mean {statistics.geometric_mean(speedups):.2f}, minimum {min(speedups):.2f}")


if __name__ == "__main__":
    main()
