"""Comparison against LiteRT, tflite-micro and circlet's NumPy engine."""

import gc
import importlib.util
import tracemalloc

import numpy as np
import pytest

import circlet
from circlet.analysis.diff.runtime_backend import RuntimeBackend
from circlet.analysis.reference_runtimes.client import (
    RemoteInterpreter,
    RemoteRuntimeError,
    WorkerCrashError,
    WorkerProcess,
)
from circlet.schema import write_model
from tests.diff.support import (
    DIGIT_INPUT,
    FLOAT_MODEL,
    INT8_MODEL,
    create_float_output,
    list_blamed_operators,
)
from tests.support import (
    MODELS,
    GraphBuilder,
    Q,
    constant_tensor,
    make_random_array,
    output_tensor,
    run_reference,
)


@pytest.mark.parametrize("against", ["reference", "numpy"])
@pytest.mark.parametrize("name", ["digits_i8.tflite", "digits_i8.circle", "digits_f32.circle"])
def test_native_engine_matches_reference_and_numpy_engine(name, against):
    report = circlet.diff(MODELS / name, DIGIT_INPUT, against=against)
    assert report.same and not report.notes and report.case is None
    assert [layer.operator for layer in report.layers] == [None, 0, 1, 2, 2, 3, 4, 5, 6, 7]


def test_tflm_divergence_is_reproduced_by_tflm_arithmetic():
    [layer] = circlet.diff(INT8_MODEL, against="tflm", samples=400).blamed
    assert (layer.kind, layer.own.max_steps, layer.reproduced_by) == ("FULLY_CONNECTED", 1, ["tflm"])
    assert circlet.diff(INT8_MODEL, against="tflm", samples=400, arithmetic="tflm").same


@pytest.mark.parametrize(("against", "runtime"), [("xnnpack", "default"), ("optimized", "optimized")])
def test_case_reproduces_divergence_with_single_operator(against, runtime):
    report = circlet.diff(INT8_MODEL, against=against, samples=100)
    case = report.case
    [operator], [ours], [theirs] = case.model.subgraphs[0].operators, case.ours.values(), case.theirs.values()
    assert operator.name == report.blamed[0].kind and not np.array_equal(ours, theirs)
    model_data, inputs = write_model(case.model), list(case.inputs.values())
    np.testing.assert_array_equal(run_reference(model_data, inputs)[0], ours)
    np.testing.assert_array_equal(run_reference(model_data, inputs, runtime)[0], theirs)


def test_resnet8_first_divergence_for_each_runtime(zoo):
    model = zoo / "real/mlperf_resnet8_i8.tflite"
    assert circlet.diff(model).verdict.headline == "Identical in 16 tensors"
    assert circlet.diff(model, against="xnnpack").blamed[0].kind == "CONV_2D"
    assert list_blamed_operators(circlet.diff(model, against="tflm", samples=50)) == [14]


def test_accumulated_error_is_drift_and_blames_no_operator():
    report = circlet.diff(INT8_MODEL, against="xnnpack", samples=200, steps=1)
    assert (report.verdict.kind, report.blamed) == ("drift", [])


def build_crashing_model():
    graph, probabilities = GraphBuilder(), output_tensor("int8", Q(1 / 256, -128), (1, 1001))
    logits = graph.op(
        "RELU", [graph.input((1, 1001), "int8", Q(0.001))], output_tensor("int8", Q(0.001), (1, 1001))
    )
    softmax = graph.op("SOFTMAX", [logits], probabilities, beta=1.0)  # the reference aborts on this row
    return graph.build([graph.op("RELU", [softmax], probabilities)])


def test_runtime_crash_is_attributed_to_operator():
    report = circlet.diff(build_crashing_model(), samples=2)
    assert (report.same, report.verdict.kind, report.verdict.operator) == (False, "crash", 1)
    assert [(layer.operator, layer.total.samples) for layer in report.layers] == [(None, 2), (0, 2)]
    assert [operator.name for operator in report.case.model.subgraphs[0].operators] == ["SOFTMAX"]


def test_crash_while_freeing_interpreter_is_attributed_to_operator(monkeypatch):
    def crash_on_close(interpreter):
        raise WorkerCrashError("signal 6, Aborted")

    monkeypatch.setattr(RemoteInterpreter, "close", crash_on_close)
    verdict = circlet.diff(build_crashing_model()).verdict
    assert (verdict.kind, verdict.operator) == ("crash", 0)


def test_missing_runtime_error_includes_install_command(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(circlet.CircletError, match=r"pip install 'circlet\[tflm\]'"):
        circlet.diff(INT8_MODEL, against="tflm")


def test_circle_only_operator_error_suggests_numpy_engine():
    graph = GraphBuilder()
    operands = [graph.input((1, 2, 4)), constant_tensor(np.ones(4, np.float32))]
    model = graph.build([graph.op("RMS_NORM", operands, epsilon=1e-6)], "circle")
    with pytest.raises(circlet.UnsupportedError, match=r"(?s)RMS_NORM.*--against numpy"):
        circlet.diff(model)
    assert circlet.diff(model, against="numpy").same


def test_rejected_model_error_includes_runtime_message():
    graph = GraphBuilder()
    model = graph.build([graph.op("SIGN", [graph.input((2,))], create_float_output(2))])
    with pytest.raises(RemoteRuntimeError, match=r"tflite-micro cannot run this model.*SIGN"):
        circlet.diff(model, against="tflm")


def test_outputs_are_taken_from_untraced_run(monkeypatch):
    original_init = RuntimeBackend.__init__

    def initialize_with_faulty_untraced_run(backend, *arguments):
        original_init(backend, *arguments)
        original_run = backend._untraced_interpreter.run
        backend._untraced_interpreter.run = lambda inputs: [array + 1 for array in original_run(inputs)]

    monkeypatch.setattr(RuntimeBackend, "__init__", initialize_with_faulty_untraced_run)
    report = circlet.diff(FLOAT_MODEL, DIGIT_INPUT, against="xnnpack")
    assert report.verdict.kind == "tracing" and "changed their outputs" in report.notes[0]


def test_unused_while_output_is_omitted(zoo):
    report = circlet.diff(zoo / "real/precise_gru_while_f32.tflite")
    assert report.same and "may not write" in report.notes[0]


def build_accumulator_model():
    graph, vector = GraphBuilder(), create_float_output(2)
    handle = graph.op("VAR_HANDLE", [], "resource", shared_name="sum")
    initializer = graph.subgraph()
    initializer_handle = initializer.op("VAR_HANDLE", [], "resource", shared_name="sum")
    initializer.op("ASSIGN_VARIABLE", [initializer_handle, constant_tensor(np.zeros(2, np.float32))], [])
    graph.op("CALL_ONCE", [], [], init_subgraph_index=initializer.returns())
    total = graph.op("ADD", [graph.op("READ_VARIABLE", [handle], vector), graph.input((2,))], vector)
    graph.op("ASSIGN_VARIABLE", [handle, total], [])
    return graph.build([total])


@pytest.mark.parametrize("keep_state", [False, True])
def test_keep_state_applies_to_both_sides(keep_state):
    samples = make_random_array((4, 2))
    assert circlet.diff(build_accumulator_model(), samples=samples, keep_state=keep_state).same


def test_fault_propagated_through_state_is_inherited(tmp_path):
    for sample_index, (old_sum, new_sum) in enumerate([(0, 5), (5, 6), (6, 7)]):  # the first sum should be 1
        values = {"1": old_sum, "2": 1, "3": new_sum}
        np.savez(
            tmp_path / f"{sample_index}.npz",
            **{key: np.full(2, value, np.float32) for key, value in values.items()},
        )
    [layer] = circlet.diff(build_accumulator_model(), against=tmp_path, keep_state=True).blamed
    assert (layer.kind, layer.own.differing_samples, layer.total.differing_samples) == ("ADD", 1, 3)


def test_signature_selects_subgraph():
    first_graph = GraphBuilder()
    first_input = first_graph.input((3,))
    first_graph.signature("first", {"x": first_input}, {"y": first_graph.op("NEG", [first_input])})
    second_graph = first_graph.subgraph()
    second_input = second_graph.input((5,))
    second_graph.signature("second", {"x": second_input}, {"y": second_graph.op("ABS", [second_input])})
    report = circlet.diff(first_graph.build(), {"x": np.ones(5, np.float32)}, signature="second")
    assert report.same and report.layers[-1].kind == "ABS"


def test_report_does_not_depend_on_worker_count():
    serial, parallel = (
        circlet.diff(INT8_MODEL, against="xnnpack", samples=60, workers=count) for count in (1, 2)
    )
    assert parallel.to_dict() == serial.to_dict()
    np.testing.assert_equal(parallel.case.inputs, serial.case.inputs)


def test_report_from_dask_cluster_equals_local_report():
    distributed = pytest.importorskip("distributed")
    settings = {"n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**settings) as cluster:
        report = circlet.diff(INT8_MODEL, against="xnnpack", samples=30, scheduler=cluster.scheduler_address)
    assert report.to_dict() == circlet.diff(INT8_MODEL, against="xnnpack", samples=30).to_dict()


def test_memory_does_not_grow_with_sample_count():
    allocated_bytes = []

    def generate_samples():
        for sample_index in range(121):
            if sample_index in (40, 120):
                gc.collect()
                allocated_bytes.append(tracemalloc.get_traced_memory()[0])
            yield make_random_array((1, 8, 8, 1), "int8", sample_index)

    tracemalloc.start()
    try:
        assert circlet.diff(INT8_MODEL, against="xnnpack", samples=generate_samples()).samples == 121
    finally:
        tracemalloc.stop()
    assert allocated_bytes[1] - allocated_bytes[0] < 30_000


def test_worker_process_terminates_after_comparison(monkeypatch):
    processes, original_start = [], WorkerProcess.start

    def start_and_record(worker):
        processes.append(original_start(worker))
        return processes[-1]

    monkeypatch.setattr(WorkerProcess, "start", start_and_record)
    circlet.diff(INT8_MODEL)
    assert processes and all(process.poll() is not None for process in processes)
