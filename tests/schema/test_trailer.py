"""Rewriting a model keeps its appended bytes and its uninterpreted fields, or raises an error."""

import io
import zipfile
from dataclasses import replace

import numpy as np
import pytest

from circlet.analysis.extract import extract_operators, select_signature
from circlet.errors import UnsupportedError
from circlet.schema import read_model, write_model
from circlet.schema.flatbuffer import serialize_flatbuffer
from tests.fuzz.mutator import parse_model_tree
from tests.support import GraphBuilder, build_operator_model

INPUT = np.ones(4, np.float32)
BYTECODE = b"NPU bytecode" * 20


def append_labels(data):
    file = io.BytesIO(data)
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("labels.txt", "cat\ndog")
    return file.getvalue()


def read_labels(data):
    return zipfile.ZipFile(io.BytesIO(data)).read("labels.txt")


@pytest.mark.parametrize("format", ["tflite", "circle"])
def test_appended_bytes_keep_their_offset_before_an_archive(format):
    data = append_labels(build_operator_model("CUSTOM:DISPATCH_OP", [INPUT])[0] + BYTECODE)
    model = read_model(data)
    for copy in (write_model(model, format), write_model(extract_operators(model, [0]).model, format)):
        assert copy.index(BYTECODE) == data.index(BYTECODE)
        assert read_labels(copy) == b"cat\ndog"


def test_appended_bytes_move_only_without_custom_operators():
    def write_larger_model(name):
        return write_model(
            replace(read_model(build_operator_model(name, [INPUT])[0] + BYTECODE), description="x" * 999)
        )

    assert write_larger_model("ABS").endswith(BYTECODE)
    with pytest.raises(UnsupportedError, match="file offset"):
        write_larger_model("CUSTOM:Npu")


def test_dispatch_operator_is_rejected_without_appended_bytecode():
    root, layouts = parse_model_tree(build_operator_model("CUSTOM:DISPATCH_OP", [INPUT])[0])
    root["subgraphs"][0]["operators"][0]["custom_options"] = b"bytecode_offset"
    with pytest.raises(UnsupportedError, match="NPU bytecode"):
        write_model(read_model(serialize_flatbuffer(root, layouts)))


def test_model_without_appended_bytes_has_no_trailer():
    assert read_model(build_operator_model("CUSTOM:Npu", [INPUT], custom_options=b"abc")[0]).trailer is None


def test_first_signature_keeps_its_metadata_and_labels():
    graph = GraphBuilder()
    x = graph.input((4,))
    graph.signature("main", {"x": x}, {"y": graph.op("ABS", [x])})
    model = read_model(append_labels(graph.build(metadata={"TFLITE_METADATA": memoryview(b"normalization")})))
    copy = write_model(select_signature(model, "main"))
    assert read_model(copy).metadata["TFLITE_METADATA"] == b"normalization"
    assert read_labels(copy) == b"cat\ndog"


@pytest.mark.parametrize("format", ["tflite", "circle"])
def test_uninterpreted_fields_are_written_back(format):
    root, layouts = parse_model_tree(build_operator_model("ABS", [INPUT])[0])
    subgraph = root["subgraphs"][0]
    root.update(buffers=[{}, {}, {"data": b"notes"}], metadata_buffer=[2])
    subgraph["debug_metadata_index"] = 3
    subgraph["operators"][0].update(mutating_variable_inputs=[True], debug_metadata_index=5)
    subgraph["tensors"][0].update(
        quantization={"min": [-1], "max": [6]}, variant_tensors=[{"shape": [2], "type": 2}]
    )
    model = read_model(write_model(read_model(serialize_flatbuffer(root, layouts)), format))
    [graph] = model.subgraphs
    assert model.unnamed_metadata == (b"notes",)
    assert graph.passthrough_fields == {"debug_metadata_index": 3}
    assert graph.operators[0].passthrough_fields == {
        "mutating_variable_inputs": (True,),
        "debug_metadata_index": 5,
    }
    assert graph.tensors[0].passthrough_fields == {
        "min": (-1,),
        "max": (6,),
        "variant_tensors": [{"shape": (2,), "type": 2}],
    }
