"""A comparison in stages gives the report of a single stage, and holds only the tensors that it needs."""

import itertools
import tracemalloc

import numpy as np
import pytest

import circlet
from circlet.analysis.diff import runtime_backend, stages
from circlet.analysis.reference_runtimes.client import RemoteInterpreter, WorkerCrashError
from circlet.schema import read_model
from tests.diff.support import (
    DIGIT_INPUT,
    FLOAT_MODEL,
    INT8_MODEL,
    create_dump,
    create_float_output,
    list_blamed_operators,
    narrow_output_range,
    propagate_fault,
)
from tests.interpreter.graphs import build_accumulator_model
from tests.support import GraphBuilder, make_random_array


def set_stage_bytes(monkeypatch, byte_count):
    for module in (stages, runtime_backend):
        monkeypatch.setattr(module, "STAGE_BYTES", byte_count)


def create_sparse_faulty_dump():
    """Return every second tensor of a run with a fault in operator 1, so that segments span stages."""
    dump = create_dump(INT8_MODEL, np.load(DIGIT_INPUT))
    return {
        index: array
        for index, array in propagate_fault(INT8_MODEL, dump, 2, dump[2] // 2).items()
        if index % 2 == 0
    }


COMPARISONS = {
    "reference": lambda: circlet.diff(INT8_MODEL, samples=3),
    "float reference": lambda: circlet.diff(FLOAT_MODEL, engine="numpy", samples=2),
    "xnnpack": lambda: circlet.diff(INT8_MODEL, against="xnnpack", samples=3),
    "other arithmetic": lambda: circlet.diff(INT8_MODEL, against="tflm", samples=400, workers=1),
    "other model": lambda: circlet.diff(INT8_MODEL, against=narrow_output_range(INT8_MODEL, 1), samples=2),
    "quantized model": lambda: circlet.diff(FLOAT_MODEL, against=INT8_MODEL, engine="numpy", samples=2),
    "sparse dump": lambda: circlet.diff(
        INT8_MODEL, np.load(DIGIT_INPUT), against=create_sparse_faulty_dump()
    ),
}


@pytest.mark.parametrize("stage_bytes", [1, 1200])
@pytest.mark.parametrize("run_comparison", COMPARISONS.values(), ids=COMPARISONS)
def test_report_does_not_depend_on_stages(run_comparison, stage_bytes, monkeypatch):
    expected = run_comparison()
    set_stage_bytes(monkeypatch, stage_bytes)
    assert len(stages.split_into_stages(read_model(INT8_MODEL))) > 1
    assert run_comparison().to_dict() == expected.to_dict()


def test_fault_is_found_across_stages(monkeypatch):
    set_stage_bytes(monkeypatch, 1)
    assert list_blamed_operators(COMPARISONS["sparse dump"]()) == [1]


def test_model_with_state_is_one_stage(monkeypatch):
    set_stage_bytes(monkeypatch, 1)
    assert len(stages.split_into_stages(read_model(build_accumulator_model()))) == 1


@pytest.mark.parametrize("against", ["reference", "numpy"])
def test_peak_memory_is_a_fraction_of_all_activations(against, monkeypatch):
    graph, x, layer_count = GraphBuilder(), make_random_array((512, 1024)), 60
    value = residual = graph.op("NEG", [graph.input(x.shape)], create_float_output(*x.shape))
    for _ in range(layer_count):
        value = graph.op("ADD", [value, residual], create_float_output(*x.shape))
    model = graph.build(value)
    set_stage_bytes(monkeypatch, 2 * x.nbytes)
    tracemalloc.start()
    try:
        report = circlet.diff(
            model, x, against=against, engine="numpy" if against == "reference" else "native"
        )
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert report.same and len(report.layers) > layer_count - 1
    assert peak_bytes < layer_count * x.nbytes / 2  # each side has this many tensors


def test_reference_runs_one_stage_at_a_time(monkeypatch):
    operator_counts, original_init = [], RemoteInterpreter.__init__
    set_stage_bytes(monkeypatch, 1)

    def record_model(interpreter, worker, runtime, model_data, preserve_tensors=False):
        original_init(interpreter, worker, runtime, model_data, preserve_tensors)
        interpreter.operator_count = len(read_model(model_data).subgraphs[0].operators)

    def record_run(interpreter, inputs, original_run=RemoteInterpreter.run):
        operator_counts.append(interpreter.operator_count)
        return original_run(interpreter, inputs)

    monkeypatch.setattr(RemoteInterpreter, "__init__", record_model)
    monkeypatch.setattr(RemoteInterpreter, "run", record_run)
    assert circlet.diff(INT8_MODEL).same
    assert operator_counts == [1] * len(read_model(INT8_MODEL).subgraphs[0].operators)


def test_failed_stage_falls_back_to_whole_model(monkeypatch):
    expected, call_numbers = COMPARISONS["reference"](), itertools.count()
    set_stage_bytes(monkeypatch, 1)

    def crash_in_third_stage(interpreter, inputs, original_run=RemoteInterpreter.run):
        if next(call_numbers) == 2:
            raise WorkerCrashError("signal 11")
        return original_run(interpreter, inputs)

    monkeypatch.setattr(RemoteInterpreter, "run", crash_in_third_stage)
    assert COMPARISONS["reference"]().to_dict() == expected.to_dict()
    assert next(call_numbers) == 3 + expected.to_dict()["samples"]
