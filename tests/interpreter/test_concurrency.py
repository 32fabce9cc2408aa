"""Threads, pickling and child processes."""

import multiprocessing
import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import circlet
from tests.interpreter.graphs import (
    add_assign_variable,
    add_read_variable,
    add_variable_initializer,
    build_accumulator_model,
)
from tests.support import MODELS, GraphBuilder, assert_arrays_match, constant_tensor, make_random_array

ONES = np.ones(3, np.float32)
needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="requires os.fork")


def test_concurrent_calls_match_serial_calls(engine):
    interpreter = circlet.load(MODELS / "digits_i8.tflite", engine, prepare=False)
    images = make_random_array((1000, 1, 8, 8, 1), "int8")
    with ThreadPoolExecutor(4) as pool:
        concurrent_outputs = list(pool.map(lambda image: interpreter.run(image)[0], images))
    assert_arrays_match(concurrent_outputs, [interpreter.run(image)[0] for image in images])


@pytest.mark.parametrize("has_graph_break", [False, True])
def test_concurrent_stateful_calls_lose_no_update(engine, has_graph_break):
    interpreter = circlet.load(build_accumulator_model(has_graph_break), engine)
    with ThreadPoolExecutor(4) as pool:
        totals = list(pool.map(lambda _: interpreter.run(ONES, 0)[0].item(), range(1000)))
    assert sorted(totals) == list(range(11, 1011))


def load_callback_model(function, is_stateful=False):
    graph = GraphBuilder()
    x = graph.input((3,))
    if is_stateful:
        add_variable_initializer(graph, ONES)
        add_assign_variable(graph, x := graph.op("ADD", [add_read_variable(graph), x]))
    return circlet.load(graph.build(graph.op("CUSTOM:Wait", [x])), custom_operators={"Wait": function})


def test_stateless_calls_run_in_parallel():
    barrier = threading.Barrier(2, timeout=20)
    interpreter = load_callback_model(lambda x: x + barrier.wait())
    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(lambda x: interpreter.run(x)[0][0], [ONES, ONES])) == [1, 2]


def test_pickle_copies_state_without_sharing_it(engine):
    interpreter = circlet.load(build_accumulator_model(), engine)
    first = interpreter.run(ONES, 0)
    copy = pickle.loads(pickle.dumps(interpreter))
    assert (copy.engine, copy.run(ONES, 0)[0], copy.run(ONES, 0)[0]) == (interpreter.engine, 12, 13)
    assert interpreter.run(ONES, 0)[0] == 12
    copy.reset()
    assert dict(pickle.loads(pickle.dumps(first))) == dict(copy.run(ONES, 0))


def send_first_output(interpreter, inputs, queue):
    queue.put(interpreter.run(*inputs)[0])


def run_in_child_process(method, interpreter, *inputs):
    context = multiprocessing.get_context(method)
    queue = context.Queue()
    child = context.Process(target=send_first_output, args=(interpreter, inputs, queue), daemon=True)
    child.start()
    try:
        return queue.get(timeout=60)
    finally:
        child.kill()
        child.join()


@pytest.mark.parametrize("method", [pytest.param("fork", marks=needs_fork), "spawn"])
def test_interpreter_runs_in_child_process(method):
    interpreter, image = circlet.load(MODELS / "digits_i8.tflite", threads=2), np.load(MODELS / "digit.npy")
    expected = interpreter.run(image)[0]
    assert_arrays_match(run_in_child_process(method, interpreter, image), expected)


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_fork_rolls_back_unfinished_call_of_another_thread():
    entered, finish = threading.Event(), threading.Event()

    def wait_once(x):
        if not entered.is_set():
            entered.set()
            finish.wait(60)
        return x

    interpreter = load_callback_model(wait_once, is_stateful=True)
    with ThreadPoolExecutor(1) as pool:
        unfinished = pool.submit(interpreter.run, 100 * ONES)
        assert entered.wait(60)
        try:
            assert run_in_child_process("fork", interpreter, ONES).tolist() == [2, 2, 2]
        finally:
            finish.set()
        assert unfinished.result()[0].tolist() == [101, 101, 101]


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_never_sees_partial_state_update(engine):
    graph, shape = GraphBuilder(), (1 << 20,)
    x = graph.input(shape)
    add_assign_variable(graph, x)
    interpreter = circlet.load(graph.build(graph.op("SUM", [x, constant_tensor([0])])), engine)
    stop = threading.Event()
    inputs = [np.full(shape, value, np.float32) for value in (1, 2)]
    interpreter.run(inputs[0])
    interpreter.prepare()  # the variable exists now, so calls update it in place

    def alternate_state():
        while not stop.is_set():
            for array in inputs:
                interpreter.run(array)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(alternate_state)
        try:
            for _ in range(30):
                if not (child := os.fork()):
                    os._exit(int(any(np.ptp(array) for array in interpreter.get_state().values())))
                assert os.waitpid(child, 0)[1] == 0
        finally:
            stop.set()
