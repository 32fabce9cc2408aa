"""Checks one mutated model in a worker process, and classifies the outcome."""

import multiprocessing
import os
import resource
import signal
import traceback
import warnings
import zlib
from contextlib import suppress
from enum import Enum
from pathlib import Path

import circlet
from circlet.errors import CircletError, LimitError
from circlet.limits import Limits
from circlet.schema import read_model, write_model
from tests.support import assert_arrays_match, make_random_inputs
from tests.zoo import rules

# These are low, so that a large mutant is rejected and a timeout indicates a bug.
LIMITS = Limits(tensor_bytes=1 << 20, arena_bytes=64 << 20, unpacked_bytes=1 << 20)
MEMORY_LIMIT_BYTES = 3 << 30
TIMEOUT_SECONDS = 20
LOOP_TIMEOUT_SECONDS = 5  # a valid WHILE may never terminate, but it must then respond to SIGINT
INTERRUPT_TIMEOUT_SECONDS = 5


class Outcome(Enum):
    REJECTED_BY_READER = "rejected by the reader"
    REJECTED_BY_INTERPRETER = "rejected by the interpreter"
    COMPLETED = "completed"
    LOOP_INTERRUPTED = "infinite loop, interrupted"
    ENGINE_MISMATCH = "engine mismatch"
    UNEXPECTED_EXCEPTION = "unexpected exception"
    TIMEOUT = "timeout"
    CRASH = "crash"

    @property
    def is_failure(self):
        return self in (Outcome.ENGINE_MISMATCH, Outcome.UNEXPECTED_EXCEPTION, Outcome.TIMEOUT, Outcome.CRASH)


class EngineMismatchError(Exception):
    """The engines return different outputs, or only one of them rejects the model."""


def check_mutant(model_bytes, seed_inputs, engines):
    """Read, rewrite and run a mutant. Return an Outcome that is not a failure, or raise an exception."""
    try:
        with LIMITS.activate():
            model = read_model(model_bytes)
    except CircletError:
        return Outcome.REJECTED_BY_READER
    for graph in model.subgraphs:
        assert all(tensor.data is None or tensor.data.shape == tensor.shape for tensor in graph.tensors)
    with suppress(circlet.UnsupportedError):  # the writer rejects fields that it cannot preserve
        read_model(write_model(model))

    inputs, outputs_by_engine, errors = _select_inputs(model, seed_inputs), [], []
    arithmetic = "litert" if zlib.crc32(model_bytes) % 4 else "tflm"
    for engine in engines:
        try:
            interpreter = circlet.load(model_bytes, engine=engine, arithmetic=arithmetic, limits=LIMITS)
            # The second call checks the state that the first leaves.
            outputs_by_engine.append([*interpreter.run(*inputs), *interpreter.run(*inputs)])
        except CircletError as error:
            if isinstance(error.__cause__, MemoryError):  # a limit should have prevented the allocation
                raise error.__cause__ from None
            errors.append(error)

    # The engines need different amounts of memory, so only a LimitError may come from just one of them.
    if outputs_by_engine and errors and not isinstance(errors[0], LimitError):
        raise EngineMismatchError(f"only one engine raises: {errors[0]}")
    if len(outputs_by_engine) == 2 and not _is_nondeterministic(model):
        try:
            assert_arrays_match(*outputs_by_engine, tolerance=_select_tolerance(model))
        except AssertionError as error:
            raise EngineMismatchError(str(error)) from error
    return Outcome.REJECTED_BY_INTERPRETER if errors else Outcome.COMPLETED


def _select_inputs(model, seed_inputs):
    """Reuse each seed input whose shape and dtype still match: random indices are rarely valid."""
    subgraph = model.signatures[0].subgraph if model.signatures else 0
    inputs = make_random_inputs(model, subgraph=subgraph)
    for index, (random_input, seed_input) in enumerate(zip(inputs, seed_inputs, strict=False)):
        if (random_input.shape, random_input.dtype) == (seed_input.shape, seed_input.dtype):
            inputs[index] = seed_input
    return inputs


def _is_nondeterministic(model):
    """Return whether the model has an unseeded random operator."""
    all_options = [operator.options for graph in model.subgraphs for operator in graph.operators]
    return any(
        "seed" in options and options.seed % 2**32 == options.seed2 % 2**32 == 0 for options in all_options
    )


def _select_tolerance(model):
    """One ulp can change a rounding to an integer or to bfloat16, which needs the zoo's widest tolerance."""
    has_bfloat16 = any(tensor.type == "bfloat16" for graph in model.subgraphs for tensor in graph.tensors)
    return (
        rules.QUANTIZING_MODEL_TOLERANCE if has_bfloat16 or rules.quantizes_computed_floats(model) else 1e-3
    )


def _describe_exception(error):
    """Return the exception's type and message, and the innermost frame inside circlet."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in reversed(frames) if "/circlet/" in frame.filename), frames[-1])
    message = " ".join(str(error).split())[:200]
    return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno} {frame.name}: {message}"


def _run_worker(connection, engines):
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    warnings.simplefilter("error", RuntimeWarning)  # NumPy's warnings must not reach the application
    connection.send("ready")
    while True:
        model_bytes, inputs = connection.recv()
        try:
            connection.send((check_mutant(model_bytes, inputs, engines), ""))
        except KeyboardInterrupt:
            connection.send((Outcome.TIMEOUT, "interrupted"))
        except EngineMismatchError as error:
            connection.send((Outcome.ENGINE_MISMATCH, _describe_exception(error)))
        except Exception as error:
            connection.send((Outcome.UNEXPECTED_EXCEPTION, _describe_exception(error)))


class MutantRunner:
    """Runs `check_mutant` in a worker process, which it restarts after a crash or a timeout."""

    def __init__(self, engines):
        self._engines, self._process, self._connection = engines, None, None

    def run(self, model_bytes, inputs):
        """Return the Outcome and, for a failure, a one-line description."""
        if self._process is None:
            self._start_worker()
        self._connection.send((model_bytes, inputs))
        try:
            if self._connection.poll(LOOP_TIMEOUT_SECONDS):
                return self._connection.recv()
            has_loop = "WHILE" in list_operators(model_bytes)
            if not has_loop and self._connection.poll(TIMEOUT_SECONDS - LOOP_TIMEOUT_SECONDS):
                return self._connection.recv()
            os.kill(self._process.pid, signal.SIGINT)
            has_responded = self._connection.poll(INTERRUPT_TIMEOUT_SECONDS) and self._connection.recv()
            result = Outcome.LOOP_INTERRUPTED if has_responded and has_loop else Outcome.TIMEOUT, ""
        except EOFError, ConnectionError:
            self._process.join()
            result = Outcome.CRASH, f"exit status {self._process.exitcode}"
        self.close()
        return result

    def close(self):
        if self._process:
            self._process.kill()
            self._process.join()
            self._process = None

    def _start_worker(self):
        context = multiprocessing.get_context("spawn")
        self._connection, worker_connection = context.Pipe()
        self._process = context.Process(
            target=_run_worker, args=(worker_connection, self._engines), daemon=True
        )
        self._process.start()
        worker_connection.close()
        self._connection.recv()  # so that imports do not count towards the timeout


def list_operators(model_bytes):
    """Return the sorted operator names of a mutant, or an empty list if it cannot be read."""
    try:
        return sorted(
            {operator.name for graph in read_model(model_bytes).subgraphs for operator in graph.operators}
        )
    except Exception:
        return []
