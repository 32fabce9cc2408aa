"""Threads change no result, and park when they have no work."""

import gc
import inspect
import multiprocessing
import sys
import threading
import time
from functools import partial

import numpy as np
import pytest

from circlet.codegen.runtime import resources
from circlet.errors import RunError
from circlet.ir import constant, convolve, convolve_depthwise, maximum
from tests.codegen.support import compile_native, each_vector_width, read_stdout, start_python, trace_program
from tests.support import make_random_array

X = make_random_array((1, 40, 40, 32))


def build_network(x):
    x = maximum(convolve(x, constant(make_random_array((48, 3, 3, 32))), padding=((1, 1), (1, 1))), 0)
    x = convolve(
        convolve_depthwise(x, constant(make_random_array((3, 3, 48)))),
        constant(make_random_array((70, 1, 1, 48))),
    )
    return [x, x.sum((1, 2)), x.sum(3), x.sum()]


PROGRAM = trace_program(build_network, [X])


@pytest.fixture(autouse=True)
def report_many_cores(monkeypatch):
    """Allow worker threads on any machine, also more than it has cores."""
    monkeypatch.setattr(resources, "count_usable_cores", lambda: 64)


def get_output_bytes(run):
    return [array.tobytes() for array in run([X])]


def start_workers(threads):
    """Return an executable that has run once, and its worker threads."""
    before, run = set(threading.enumerate()), compile_native(PROGRAM, threads=threads)
    run([X])
    workers = set(threading.enumerate()) - before
    assert len(workers) == threads - 1
    return run, workers


@pytest.mark.parametrize("threads", [2, 3, 16])
def test_thread_count_does_not_change_results(threads):
    (run, _), expected = start_workers(threads), get_output_bytes(compile_native(PROGRAM))
    assert all(get_output_bytes(run) == expected for _ in range(20))


@each_vector_width
def test_float_window_sum_is_independent_of_tile_position(target):
    """Tiles overlap, so threads would otherwise race to store different bits."""
    x = np.ascontiguousarray(np.broadcast_to(make_random_array((1, 1, 1, 32)), (1, 23, 47, 32)))
    for stride in (1, 2):
        layer = partial(
            convolve_depthwise, weights=constant(make_random_array((5, 5, 32))), stride=(stride, stride)
        )
        [y] = compile_native(trace_program(layer, [x]), target)([x])
        assert (y == y[:, :1, :1]).all()


def test_concurrent_callers_share_one_pool():
    (run, _), results = start_workers(2), []
    callers = [
        threading.Thread(target=lambda: results.extend(get_output_bytes(run) for _ in range(10)))
        for _ in range(3)
    ]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    assert results == [get_output_bytes(compile_native(PROGRAM))] * 30


def test_fault_in_worker_raises_in_caller():
    divisors = np.ones(1 << 20, np.int32)
    run = compile_native(trace_program(lambda x: 6 / x, [divisors]), threads=4)
    assert (run([divisors])[0] == 6).all()
    divisors[-1] = 0
    with pytest.raises(RunError, match="division by zero"):
        run([divisors])


def test_idle_workers_park():
    run, workers = start_workers(4)

    def is_parked(worker):
        frame = sys._current_frames()[worker.ident]
        return "wake_queue.get()" in inspect.getframeinfo(frame).code_context[0]

    deadline = time.monotonic() + 60
    while not all(map(is_parked, workers)):
        assert time.monotonic() < deadline, "a worker is still spinning"
        time.sleep(0.01)
    assert get_output_bytes(run) == get_output_bytes(compile_native(PROGRAM))


def test_workers_exit_when_executable_is_collected():
    run, workers = start_workers(4)
    gc.disable()
    try:
        del run
        for worker in workers:
            worker.join(10)
    finally:
        gc.enable()
    assert not any(worker.is_alive() for worker in workers)


def test_workers_do_not_block_process_exit():
    script = "from tests.codegen.test_threads import *\n"
    script += "resources.count_usable_cores = lambda: 4\nrun = start_workers(4)\n"
    assert read_stdout(start_python(script + "print('done')")) == "done"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="there is no fork")
def test_forked_child_starts_its_own_workers():
    run, _ = start_workers(3)
    expected = get_output_bytes(run)

    def check_child():
        assert get_output_bytes(run) == expected
        assert threading.active_count() == 3

    child = multiprocessing.get_context("fork").Process(target=check_child, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert get_output_bytes(run) == expected


def test_thread_count_is_capped_at_core_count(monkeypatch):
    monkeypatch.setattr(resources, "count_usable_cores", lambda: 2)
    before, run = set(threading.enumerate()), compile_native(PROGRAM, threads=1000)
    run([X])
    assert len(set(threading.enumerate()) - before) == 1
