"""Once a model is loaded, its results do not depend on its file, and its file need not stay resident."""

import gc
import mmap
import pickle
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import circlet
from circlet.schema import private_copy
from tests.support import GraphBuilder, assert_arrays_match, constant_tensor, make_random_array

WIDTH = 512


def build_model(row_count):
    """An embedding table, which is read where it is, and a layer, which is packed."""
    graph = GraphBuilder()
    indices = graph.input((2,), "int32", shape_signature=(-1,))
    table, weights = (constant_tensor(make_random_array((row_count, WIDTH), seed=seed)) for seed in (1, 2))
    rows = graph.op("GATHER", [table, indices], "float32", axis=0)
    return graph.build([graph.op("FULLY_CONNECTED", [rows, weights, None])])


@pytest.fixture(scope="module")
def large_model():
    return build_model(private_copy.MIN_MAPPED_BYTES // (4 * WIDTH))


def overwrite_file(path):
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))


def truncate_file(path):
    path.write_bytes(b"")


@pytest.mark.parametrize("damage_file", [overwrite_file, truncate_file, Path.unlink])
@pytest.mark.parametrize("is_large", [False, True])
def test_results_do_not_depend_on_the_file(engine, is_large, damage_file, large_model, tmp_path):
    content, path = large_model if is_large else build_model(32), tmp_path / "model.tflite"
    path.write_bytes(content)
    net, reference = circlet.load(path, engine), circlet.load(content, engine)
    assert isinstance(net.model.source.obj, mmap.mmap) == is_large
    net.prepare()
    damage_file(path)
    for interpreter, length in ((net, 2), (net, 31), (pickle.loads(pickle.dumps(net)), 5)):
        indices = np.arange(length, dtype=np.int32)
        np.testing.assert_array_equal(interpreter.run(indices)[0], reference.run(indices)[0])


def test_large_file_loads_without_a_temporary_directory(large_model, tmp_path, monkeypatch):
    (path := tmp_path / "model.tflite").write_bytes(large_model)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "missing"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    net, indices = circlet.load(path), np.arange(2, dtype=np.int32)
    assert not isinstance(net.model.source.obj, mmap.mmap)
    assert_arrays_match(net.run(indices)[0], circlet.load(large_model).run(indices)[0])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/smaps")
def test_private_copy_has_no_name_and_does_not_stay_resident(large_model, tmp_path, monkeypatch):
    def list_resident_kibibytes():
        pattern = rf"{re.escape(str(directory))}.*?\nRss: *(\d+)"
        return [int(size) for size in re.findall(pattern, Path("/proc/self/smaps").read_text(), re.DOTALL)]

    (path := tmp_path / "model.tflite").write_bytes(large_model)
    (directory := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(directory))
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    net = circlet.load(path)
    net.prepare()
    assert not list(directory.iterdir())
    assert list_resident_kibibytes() == [0]
    del net
    gc.collect()
    assert list_resident_kibibytes() == []
