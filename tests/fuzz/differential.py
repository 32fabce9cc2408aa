"""Run random graphs on both engines and on LiteRT's reference kernels, and shrink those that disagree.

    python -m tests.fuzz.differential --count 5000 --save /tmp/faults
    python -m tests.fuzz.differential --first 123 --count 1
    python -m tests.fuzz.differential --large --count 500

The seed also selects the native engine's target, thread count and guard pages. Generated code runs in a
child process with memory and time limits. Each failure is saved with a script that reproduces it.
"""

import argparse
import os
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import circlet
from tests.fuzz.native_runner import TOLERANCE, NativeConfig, check_native_engine, compare_outputs
from tests.fuzz.recipes import generate_graph
from tests.support import OracleError, run_reference

REPRODUCER_TEMPLATE = '''"""{failure}

{graph}
"""

import os

os.environ.update({environment!r})
import numpy as np
import circlet

model, inputs = __file__[:-2] + "tflite", list(np.load(__file__[:-2] + "npz").values())
numpy_outputs = circlet.load(model, "numpy").run(*inputs)
for actual, expected in zip(circlet.load(model, threads={threads}).run(*inputs), numpy_outputs):
    tolerance = {tolerance} * np.abs(expected).max() * (expected.dtype.kind == "f")
    differs = ~np.isclose(actual, expected, 0, tolerance)
    print(differs.sum(), "of", differs.size, "differ:", np.argwhere(differs)[:4].tolist())
    print(actual[differs][:4], expected[differs][:4])
'''


@dataclass
class CampaignStatistics:
    graph_count: int = 0
    operator_count: int = 0
    reference_error_count: int = 0  # graphs that the reference rejected or aborted on
    failure_counts: Counter = field(default_factory=Counter)  # by `Failure.kind`


def check_graph(graph, config, statistics):
    """Return the first Failure, or None if both engines and the reference agree."""
    model, inputs = graph.build_model()
    numpy_outputs = circlet.load(model, "numpy").run(*inputs)
    if failure := check_native_engine(model, inputs, numpy_outputs, config):
        return failure
    try:
        reference_outputs = run_reference(model, inputs)
    except OracleError:
        statistics.reference_error_count += 1
        return None
    return compare_outputs(numpy_outputs, reference_outputs, "numpy differs from the reference")


def shrink_graph(graph, failure, config):
    """Greedily remove outputs and operators while the same kind of failure persists."""
    for candidate in graph.generate_reductions():
        candidate_failure = check_graph(candidate, config, CampaignStatistics())
        if candidate_failure and candidate_failure.kind == failure.kind:
            return shrink_graph(candidate, candidate_failure, config)
    return graph, failure


def save_reproducer(path, graph, failure, config):
    model, inputs = graph.build_model()
    path.with_suffix(".tflite").write_bytes(model)
    np.savez(path.with_suffix(".npz"), *inputs)
    script = REPRODUCER_TEMPLATE.format(
        failure=failure,
        graph=graph,
        environment=config.environment,
        threads=config.thread_count,
        tolerance=TOLERANCE,
    )
    path.with_suffix(".py").write_text(script)


def run_campaign(seeds, statistics, output_directory=None, large=False, target=None):
    """Yield a report of each failure, and update `statistics`. `target` overrides the random target."""
    circlet.load(generate_graph(0).build_model()[0])  # imports the compiler once, before the forks
    for seed in seeds:
        graph, config = generate_graph(seed, large), NativeConfig.from_seed(seed, target)
        statistics.graph_count += 1
        statistics.operator_count += len(graph.operators)
        if failure := check_graph(graph, config, statistics):
            statistics.failure_counts[failure.kind] += 1
            graph, failure = shrink_graph(graph, failure, config)
            if output_directory:
                save_reproducer(output_directory / f"graph{seed}", graph, failure, config)
            yield f"seed {seed}, {config}: {failure}\n{graph}\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--first", type=int, default=0, help="seed of the first graph")
    parser.add_argument("--count", type=int, default=5000, help="number of graphs")
    parser.add_argument("--large", action="store_true", help="use tensors of up to 1.5 million elements")
    parser.add_argument("--save", type=Path, help="output directory for the reproducers")
    arguments = parser.parse_args()
    if arguments.save:
        arguments.save.mkdir(parents=True, exist_ok=True)
    seeds, statistics = range(arguments.first, arguments.first + arguments.count), CampaignStatistics()
    with tempfile.TemporaryDirectory() as os.environ["CIRCLET_CACHE_DIR"]:
        for report in run_campaign(seeds, statistics, arguments.save, arguments.large):
            print(report, flush=True)
    print(statistics)
    return int(bool(statistics.failure_counts))


if __name__ == "__main__":
    raise SystemExit(main())
