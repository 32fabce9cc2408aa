"""Invalid, unsupported and oversized models are rejected with an error that gives the location."""

import gzip
import struct
import tracemalloc

import numpy as np
import pytest

from circlet.errors import LimitError, ModelError, UnsupportedError
from circlet.limits import Limits
from circlet.schema import CompressedLevel, Sparsity, Tensor, read_model
from circlet.schema.flatbuffer import Flatbuffer, serialize_flatbuffer
from circlet.schema.table_layouts import get_table_layouts
from tests.fuzz.mutator import parse_model_tree
from tests.support import MODELS, GraphBuilder, build_operator_model, constant_tensor, output_tensor

DIGITS_BYTES = (MODELS / "digits_i8.tflite").read_bytes()
WEIGHTS_LOCATION = r"subgraph 0: tensor 10 \('conv/weights'\): "
CONV_LOCATION = r"subgraph 0: operator 0 \(CONV_2D\): "


def mutate_digits_model(path, value, format="tflite"):
    """Return the digits model with one field replaced. `path` is like "subgraphs.0.inputs"."""
    root, layouts = parse_model_tree(MODELS / f"digits_i8.{format}")
    *parent_keys, field = (int(key) if key.isdigit() else key for key in path.split("."))
    node = root
    for key in parent_keys:
        node = node[key]
    node[field] = value
    return serialize_flatbuffer(root, layouts)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (DIGITS_BYTES[:5], "truncated"),
        (DIGITS_BYTES[:4000], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS pointer"),
        (b"\n\n<!DOCTYPE html>\n<html>", "web page"),
        (b"\xef\xbb\xbf<html lang=en>", "web page"),
        (gzip.compress(DIGITS_BYTES), "gzip"),
        (b"\x08\x07\x12\x07pytorch\x1a\x032.1", "ONNX"),
        ((MODELS / "digit.npy").read_bytes(), "NumPy array"),
        ((MODELS / "digit.png").read_bytes(), "an image"),
        (b"PK\x03\x04" + bytes(30), "unreadable zip archive"),
        (bytes(100), "not a .tflite or .circle model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_error_identifies_type_of_non_model_file(data, message):
    with pytest.raises(ModelError, match=message):
        read_model(data)


def test_missing_file_and_plain_directory_are_rejected(tmp_path):
    with pytest.raises(ModelError, match=r"absent\.tflite': No such file"):
        read_model(tmp_path / "absent.tflite")
    with pytest.raises(ModelError, match="is a directory"):
        read_model(tmp_path)


def test_file_truncated_at_any_offset_is_rejected():
    for size in range(8, len(DIGITS_BYTES) - 16, 13):  # the last bytes may be padding
        with pytest.raises(ModelError, match="truncated"):
            read_model(DIGITS_BYTES[:size])


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("subgraphs", [], "no subgraph"),
        ("subgraphs.0.inputs", [99], "subgraph 0: tensor index 99"),
        ("subgraphs.0.inputs", [0, 0], "subgraph 0: .* duplicate"),
        ("subgraphs.0.outputs", [-1], "subgraph 0: tensor index -1"),
        ("subgraphs.0.operators", [], r"subgraph 0: output tensor 9 \('probabilities'\) is never"),
        ("subgraphs.0.tensors.10.buffer", 99, WEIGHTS_LOCATION + "buffer index 99"),
        (
            "subgraphs.0.tensors.10.shape",
            [16, 3, 3, 2],
            WEIGHTS_LOCATION + "the buffer has 144 bytes: .* 288",
        ),
        ("subgraphs.0.tensors.10.shape", [16, -3, -3, 1], WEIGHTS_LOCATION + ".* negative"),
        ("subgraphs.0.tensors.10.type", 99, WEIGHTS_LOCATION + "unknown type 99"),
        ("subgraphs.0.tensors.10.external_buffer", 1, WEIGHTS_LOCATION + "external buffers"),
        (
            "subgraphs.0.tensors.10.quantization.quantized_dimension",
            4,
            WEIGHTS_LOCATION + "quantized_dimension=4",
        ),
        ("subgraphs.0.tensors.10.quantization.quantized_dimension", 1, WEIGHTS_LOCATION + ".* 16 scales"),
        ("subgraphs.0.tensors.10.quantization.zero_point", [0, 0], WEIGHTS_LOCATION + ".* 2 zero points"),
        (
            "subgraphs.0.tensors.10.quantization.zero_point",
            [128],
            WEIGHTS_LOCATION + ".* 128 is out of range for int8",
        ),
        ("buffers.1", {"offset": 1 << 40, "size": 144}, WEIGHTS_LOCATION + "the file is truncated"),
        ("subgraphs.0.operators.0.opcode_index", 99, "operator 0: operator code index 99"),
        ("operator_codes.0.builtin_code", 999, "operator 0: unknown operator code 999"),
        ("subgraphs.0.operators.0.inputs", [0, -2], CONV_LOCATION + "tensor index -2"),
        ("subgraphs.0.operators.0.inputs", [1], CONV_LOCATION + r"input tensor 1 \('conv'\) is read before"),
        ("subgraphs.0.operators.0.intermediates", [99], CONV_LOCATION + "tensor index 99"),
        ("subgraphs.0.operators.0.outputs", [-1], CONV_LOCATION + "tensor index -1"),
        ("subgraphs.0.operators.0.outputs", [10], CONV_LOCATION + ".* is a constant"),
        ("subgraphs.0.operators.0.outputs", [1, 1], CONV_LOCATION + ".* already has a value"),
        ("subgraphs.0.operators.0.builtin_options.stride_w", 0, CONV_LOCATION + "stride_w=0"),
        (
            "subgraphs.0.operators.0.builtin_options.dilation_h_factor",
            -1,
            CONV_LOCATION + "dilation_h_factor=-1",
        ),
        ("subgraphs.0.operators.0.builtin_options.padding", 7, CONV_LOCATION + "unknown padding 7"),
        ("signature_defs.0.subgraph_index", 1, "signature 0 .* subgraph index 1"),
        ("signature_defs.0.inputs.0.tensor_index", 99, "signature 0 .* tensor index 99"),
        ("signature_defs", [{"signature_key": "a"}] * 2, "signature 1 .* duplicate signature key"),
        ("metadata", [{"name": "m", "buffer": 99}], r"metadata 0 \('m'\): buffer index 99"),
    ],
)
def test_error_reports_location_of_invalid_field(path, value, message):
    with pytest.raises(ModelError, match=message):
        read_model(mutate_digits_model(path, value))


@pytest.mark.parametrize(
    ("path", "value", "name"),
    [
        ("subgraphs.0.tensors.10.compression_type", 1, "Huffman"),
        ("subgraphs.0.tensors.10.type", -6, "MXFP4"),
        ("subgraphs.0.tensors.10.type", -7, "MXINT8"),
        ("subgraphs.0.tensors.10.type", -3, "GGML_Q4_1"),
        ("subgraphs.0.tensors.10.quantization", {"details_type": 2, "details": {}}, "MXQuantization"),
        ("subgraphs.0.data_format", 1, "CHANNELS_FIRST"),
    ],
)
def test_error_names_unsupported_circle_feature(path, value, name):
    with pytest.raises(UnsupportedError, match=name):
        read_model(mutate_digits_model(path, value, "circle"))


@pytest.mark.parametrize("header", [(3, 16, 17, 18), (2, 16, 19, 18), (2, 16, 17, 99), (2, -4, 17, 18)])
def test_invalid_string_header_is_rejected(header):
    strings = Tensor("", (2,), "string", buffer=memoryview(struct.pack("<4i", *header) + b"ab"))
    with pytest.raises(ModelError, match=r"tensor 0 .* strings"):
        read_model(build_operator_model("RELU", [strings])[0])


def test_tensor_name_in_error_is_truncated_and_escaped():
    with pytest.raises(ModelError) as caught:
        read_model(mutate_digits_model("subgraphs.0.tensors.10", {"name": "\x1b[2J\n" * 999, "shape": [-1]}))
    assert str(caught.value).isprintable() and len(str(caught.value)) < 300


def build_call_graph_model(callees):
    """Return a model in which subgraph i calls subgraph `callees[i]`."""
    graphs = [GraphBuilder()]
    graphs += [graphs[0].subgraph() for _ in callees]
    for graph, callee in zip(graphs, callees, strict=False):
        graph.op("CALL_ONCE", [], [], init_subgraph_index=callee)
    return graphs[0].build()


@pytest.mark.parametrize(
    ("callees", "message"),
    [([0], "calls itself"), ([1, 2, 1], "calls itself"), ([5], "subgraph index 5")],
)
def test_recursive_or_out_of_range_call_is_rejected(callees, message):
    with pytest.raises(ModelError, match=message):
        read_model(build_call_graph_model(callees))


def test_call_depth_above_nesting_limit_is_rejected():
    assert read_model(build_call_graph_model(range(1, 33)))
    with pytest.raises(LimitError, match="nesting=32"):
        read_model(build_call_graph_model(range(1, 3000)))


@pytest.mark.parametrize(
    ("shape", "limit"),
    [([1] * 17, "rank"), ([1 << 30] * 4, "tensor_bytes"), ([0, *[1 << 30] * 4], "tensor_bytes")],
)
def test_shape_above_limit_is_rejected(shape, limit):
    with pytest.raises(LimitError, match=f"tensor 1 .* {limit}="):
        read_model(mutate_digits_model("subgraphs.0.tensors.1.shape", shape))


def test_reader_uses_active_limits():
    with Limits(operators=7).activate(), pytest.raises(LimitError, match="operators=7"):
        read_model(DIGITS_BYTES)
    with Limits(rank=17).activate():
        assert read_model(mutate_digits_model("subgraphs.0.tensors.1.shape", [1] * 17))


def test_total_dense_size_of_sparse_tensors_is_limited():
    all_zeros = Sparsity((0,), (), (CompressedLevel(np.array([0, 0]), np.array([], int)),))
    with pytest.raises(LimitError, match="unpacked_bytes"):
        read_model(
            build_operator_model("ADD_N", [output_tensor("int8", shape=[1 << 30], sparsity=all_zeros)] * 5)[0]
        )


def test_aliased_offsets_are_rejected_with_bounded_memory():
    graph = GraphBuilder()
    graph.add(constant_tensor(1.0, name="x" * 1_000_000))
    for _ in range(3000):
        graph.input(())
    data = bytearray(graph.build())
    file = Flatbuffer(memoryview(bytes(data)), get_table_layouts("tflite"))
    long_name_offset, *other_offsets = (
        table.get_field_offset("name") for table in file.read_root_table()["subgraphs"][0]["tensors"]
    )
    for offset in other_offsets:
        struct.pack_into("<I", data, offset, file.resolve_offset(long_name_offset) - offset)
    tracemalloc.start()
    try:
        with pytest.raises(ModelError, match="offsets refer to the same bytes"):
            read_model(data)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 10 * len(data)  # decoding every name would take 3 GB
