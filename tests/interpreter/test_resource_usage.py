"""Memory leaks, and the cost of preparing a large model."""

import cProfile
import gc
import sys
import tracemalloc
import weakref

import numpy as np
import pytest

import circlet
from tests.interpreter.graphs import build_accumulator_model, build_chain_model

ONES = np.ones(3, np.float32)


@pytest.mark.parametrize("has_graph_break", [False, True])
def test_repeated_calls_do_not_leak_memory(engine, has_graph_break):
    interpreter, index = circlet.load(build_accumulator_model(has_graph_break), engine), np.array(0, np.int32)

    def measure_memory_after(call_count):
        for _ in range(call_count):
            interpreter.run(ONES, index)
        gc.collect()
        sys._clear_internal_caches()  # it caches a few thousand of the attribute names that NumPy looks up
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        baseline_bytes = measure_memory_after(200)
        assert measure_memory_after(1000) - baseline_bytes < 8000
    finally:
        tracemalloc.stop()


def test_deleted_interpreter_frees_model_without_garbage_collection(engine):
    gc.disable()
    try:
        interpreter = circlet.load(build_accumulator_model(), engine)
        interpreter.run(ONES, 0)
        model = weakref.ref(interpreter.model)
        del interpreter
        assert model() is None
    finally:
        gc.enable()


def test_preparation_work_is_linear_in_operator_count():
    def count_function_calls(operator_count):
        model = build_chain_model(operator_count)
        with cProfile.Profile() as profile:
            circlet.load(model)
        return sum(entry.callcount for entry in profile.getstats())

    count_function_calls(10)  # excludes first-use imports from the counts
    assert count_function_calls(1500) < 12 * count_function_calls(150)
