"""Run random graphs with symbolic dimensions, at several sizes, and compare the native engine with NumPy.

python -m tests.fuzz.dynamic_shapes --count 2000
"""

import argparse
import contextlib
import os
import tempfile
from dataclasses import replace

import numpy as np

import circlet
from circlet.schema import read_model, write_model
from tests.fuzz.native_runner import NativeConfig, compare_outputs, run_in_child
from tests.fuzz.recipes import generate_graph
from tests.fuzz.symbolic_operators import generate_operator_model
from tests.support import make_random_array


def store_unit_sizes(model, axes):
    """Return `model` with a stored size of 1 along `axes` of each input, so that its sizes are symbolic."""
    [graph] = model.subgraphs
    tensors = list(graph.tensors)
    for index in graph.inputs:
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(tensors[index].shape))
        signature = tuple(-1 if axis in axes else size for axis, size in enumerate(shape))
        tensors[index] = replace(tensors[index], shape=shape, shape_signature=signature)
    return replace(model, subgraphs=(replace(graph, tensors=tuple(tensors)),))


def resize_inputs(inputs, axes, rng):
    """Return random inputs in which equal sizes along an axis in `axes` are replaced by equal sizes."""
    new_sizes = {}

    def get_new_size(axis, size):
        if axis not in axes or size == 1:
            return size
        return new_sizes.setdefault((axis, size), int(rng.integers(2, 2 * size + 3)))

    return [
        make_random_array(
            tuple(map(get_new_size, range(array.ndim), array.shape, strict=True)), array.dtype, rng
        )
        for array in inputs
    ]


def generate_resized_graph(seed):
    """Return a random graph with symbolic dimensions, and the inputs of four calls."""
    contents, inputs = generate_graph(seed).build_model()
    rng = np.random.default_rng(seed)
    axes = [{0}, {1}, {0, 1}, {1, 2}, {0, 1, 2}, {0, 1, 2, 3}][rng.integers(6)]
    model = write_model(store_unit_sizes(read_model(contents), axes))
    return model, [inputs, *(resize_inputs(inputs, axes, rng) for _ in range(3))]


def check_seed(seed):
    """Return a Failure, or None. An odd seed tests one operator whose size operands are computed."""
    model, call_inputs = (generate_operator_model if seed % 2 else generate_resized_graph)(seed // 2)
    config, calls = NativeConfig.from_seed(seed), []
    for arrays in call_inputs:
        with contextlib.suppress(circlet.CircletError):  # a constant operand may not match the new sizes
            calls.append((arrays, circlet.load(model, "numpy").run(*arrays)))

    def check_calls():
        net = circlet.load(model, threads=config.thread_count)
        failures = (
            compare_outputs(net.run(*arrays), expected, f"native differs at {[x.shape for x in arrays]}")
            for arrays, expected in calls
        )
        return next(filter(None, failures), None)

    return run_in_child(check_calls, config)


def run_campaign(seeds):
    circlet.load(generate_graph(0).build_model()[0])  # imports the compiler once, before the forks
    for seed in seeds:
        if failure := check_seed(seed):
            yield f"seed {seed}, {NativeConfig.from_seed(seed)}: {failure}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--first", type=int, default=0, help="seed of the first graph")
    parser.add_argument("--count", type=int, default=2000, help="number of graphs")
    arguments, failure_count = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as os.environ["CIRCLET_CACHE_DIR"]:
        for report in run_campaign(range(arguments.first, arguments.first + arguments.count)):
            print(report, flush=True)
            failure_count += 1
    return int(bool(failure_count))


if __name__ == "__main__":
    raise SystemExit(main())
