"""Splitting the inputs of a model with a dynamic batch dimension into samples."""

import json
import tracemalloc

import numpy as np
import pytest

import circlet
from tests.diff.support import create_dump, run_cli
from tests.support import GraphBuilder, constant_tensor, make_random_array, output_tensor

DATA = make_random_array((20, 8))


def create_batch_output(*shape):
    return output_tensor("float32", shape=(1, *shape), shape_signature=(-1, *shape))


def add_batch_input(graph, *shape):
    return graph.input((1, *shape), shape_signature=(-1, *shape))


def build_classifier(noise=0.0, depth=8):
    graph = GraphBuilder()
    weight_noise = np.float32(noise) * make_random_array((10, depth), seed=2)
    weights = constant_tensor(make_random_array((10, depth), seed=1) + weight_noise)
    operands = [add_batch_input(graph, depth), weights, None]
    return graph.build([graph.op("FULLY_CONNECTED", operands, create_batch_output(10))])


MODEL, NOISY_MODEL = build_classifier(), build_classifier(0.5)


def compute_top1_agreement():
    ours, theirs = (circlet.load(model).run(DATA)[0].argmax(1) for model in (MODEL, NOISY_MODEL))
    assert 0 < (ours == theirs).mean() < 1
    return (ours == theirs).mean()


@pytest.mark.parametrize("shape", [(20, 8), (20, 1, 8), (4, 5, 8)])
def test_each_row_of_file_is_a_sample(tmp_path, monkeypatch, shape):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.tflite").write_bytes(MODEL)
    (tmp_path / "b.tflite").write_bytes(NOISY_MODEL)
    np.save("x.npy", DATA.reshape(shape))
    report = json.loads(
        run_cli("diff", "a.tflite", "x.npy", "--against", "b.tflite", "--json", exit_code=1).stdout
    )
    assert (report["samples"], report["outputs"][0]["top1"]) == (20, compute_top1_agreement())


def test_each_row_of_array_in_memory_is_a_sample():
    expected = circlet.diff(MODEL, samples=list(DATA), against=NOISY_MODEL).to_dict()
    assert expected["samples"] == 20
    assert circlet.diff(MODEL, DATA, against=NOISY_MODEL).to_dict() == expected
    assert circlet.diff(MODEL, samples=[DATA[:7], DATA[7:]], against=NOISY_MODEL).to_dict() == expected


def test_top_k_of_dumped_batch_is_computed_per_row():
    assert (
        circlet.diff(MODEL, DATA, against=create_dump(NOISY_MODEL, DATA))
        .outputs[0]
        .errors.get_top_k_overlap(1)
        == compute_top1_agreement()
    )


def test_input_without_batch_is_shared_by_rows():
    graph = GraphBuilder()
    model = graph.build(
        [graph.op("ADD", [add_batch_input(graph, 8), graph.input((8,))], create_batch_output(8))]
    )
    report = circlet.diff(model, DATA, DATA[0])
    assert report.same and report.samples == 20


@pytest.mark.parametrize(("name", "axis"), [("CUMSUM", 0), ("SUM", [0])])
def test_rows_that_depend_on_each_other_stay_one_sample(name, axis):
    graph = GraphBuilder()
    result = create_batch_output(8) if name == "CUMSUM" else output_tensor("float32", shape=(8,))
    report = circlet.diff(
        graph.build([graph.op(name, [add_batch_input(graph, 8), constant_tensor(axis)], result)]), DATA
    )
    assert report.same and report.samples == 1


def test_memory_does_not_grow_with_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("circlet.io.readers.lazy_array._BLOCK_BYTES", 1 << 16)
    model, peaks = build_classifier(depth=4096), []
    for row_count in (20, 20, 200):  # the first run imports and compiles
        np.save(tmp_path / "x.npy", make_random_array((row_count, 4096)))
        tracemalloc.start()
        assert circlet.diff(model, tmp_path / "x.npy", against="numpy").samples == row_count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]
