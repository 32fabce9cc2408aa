"""Reading valid models, including the irregular files that real converters write."""

import gc
import json
import subprocess
import sys
import tracemalloc
import weakref
from dataclasses import FrozenInstanceError

import numpy as np
import pytest

import circlet
from circlet.errors import ModelError
from circlet.schema import read_model
from circlet.schema.flatbuffer import serialize_flatbuffer
from tests.fuzz.mutator import parse_model_tree
from tests.schema import make_layouts
from tests.support import (
    MODELS,
    GraphBuilder,
    Q,
    assert_matches_reference,
    build_operator_model,
    constant_tensor,
    input_tensor,
    make_random_array,
    output_tensor,
)

ZEROS = np.zeros((1, 4), np.float32)


def read_first_operator(root, layouts):
    return read_model(serialize_flatbuffer(root, layouts)).subgraphs[0].operators[0]


def test_layouts_match_installed_bindings():
    assert json.loads(make_layouts.LAYOUTS_PATH.read_text()) == make_layouts.generate_layouts()


def test_reading_imports_no_bindings():
    script = "import sys, circlet.schema as s; s.read_model(sys.argv[1]); print(*sys.modules)"
    module_names = subprocess.check_output(
        [sys.executable, "-c", script, MODELS / "digits_i8.circle"], text=True
    )
    assert not {"ai_edge_litert", "circle_schema", "flatbuffers", "ml_dtypes"} & set(module_names.split())


def test_format_is_detected_from_identifier_not_extension(tmp_path):
    path = tmp_path / "model.tflite"
    path.write_bytes((MODELS / "digits_i8.circle").read_bytes())
    assert read_model(path).format == "circle"


def test_constants_are_read_only_views_of_the_file():
    model = read_model(MODELS / "digits_f32.tflite")
    weights = next(tensor for tensor in model.subgraphs[0].tensors if tensor.name == "logits/weights")
    assert np.shares_memory(weights.data, np.frombuffer(model.source, np.uint8))
    assert not weights.data.flags.writeable
    with pytest.raises(FrozenInstanceError):
        weights.shape = ()


def test_model_is_independent_of_later_changes_to_source(tmp_path):
    original = (MODELS / "digits_i8.tflite").read_bytes()
    path, data = tmp_path / "model", bytearray(original)
    path.write_bytes(original)
    models = [read_model(path), read_model(data)]
    path.write_bytes(b"")
    data[:] = bytes(len(data))
    assert [bytes(model.source) for model in models] == [original, original]


def test_file_buffer_is_freed_by_reference_counting():
    gc.disable()
    try:
        file = weakref.ref(read_model(MODELS / "digits_i8.tflite").source.obj)
        assert file() is None
    finally:
        gc.enable()


def test_file_over_2_gb_is_independent_of_later_writes(tmp_path):
    root, layouts = parse_model_tree(build_operator_model("ADD", [ZEROS, constant_tensor(ZEROS)])[0])
    offset = (2 << 30) + 16
    root["buffers"][1] = {"offset": offset, "size": 16}
    with (tmp_path / "model").open("wb") as file:
        file.write(serialize_flatbuffer(root, layouts))
        file.seek(offset)
        file.write(np.float32([1, 2, 3, 4]).tobytes())
    model = read_model(tmp_path / "model")
    with (tmp_path / "model").open("r+b") as file:
        file.seek(offset)
        file.write(bytes(16))
    assert model.subgraphs[0].tensors[1].data.tolist() == [[1, 2, 3, 4]]
    (tmp_path / "model").write_bytes(b"")
    assert circlet.load(model, "numpy").run(ZEROS)[0].tolist() == [[1, 2, 3, 4]]


def test_large_file_of_another_format_is_rejected_from_its_header(tmp_path):
    with (tmp_path / "model").open("wb") as file:
        file.write(b"GGUF")
        file.truncate(2 << 30)
    tracemalloc.start()
    with pytest.raises(ModelError, match="GGUF"):
        read_model(tmp_path / "model")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 10 << 20


@pytest.mark.parametrize("byte_count", [3, 16, 64])
def test_nonempty_buffer_zero_does_not_make_computed_tensors_constant(byte_count):
    graph = GraphBuilder()
    graph.add(output_tensor("float32", shape=(100,)))  # unused
    negated = graph.op("NEG", [graph.input((1, 4))], output_tensor("float32", shape=(1, 4)))
    root, layouts = parse_model_tree(graph.build(graph.op("ADD", [negated, constant_tensor(ZEROS + 1)])))
    root["buffers"][0] = {"data": b"\x3f" * byte_count}
    assert_matches_reference(serialize_flatbuffer(root, layouts), [ZEROS + 3])


def test_buffer_zero_initializes_tensor_with_no_other_source():
    root, layouts = parse_model_tree(build_operator_model("ADD", [ZEROS, constant_tensor(ZEROS + 2)])[0])
    root["buffers"][0] = {"data": (ZEROS + 2).tobytes()}
    root["subgraphs"][0]["tensors"][1]["buffer"] = 0
    assert circlet.load(serialize_flatbuffer(root, layouts)).run(ZEROS)[0].tolist() == [[2] * 4]


@pytest.mark.parametrize(
    ("format", "int8_code", "int32_code", "name"),
    [
        ("tflite", 101, 0, "ABS"),
        ("tflite", 0, 101, "ABS"),
        ("tflite", 127, 150, "GELU"),
        ("circle", -2, 0, "INSTANCE_NORM"),
        ("circle", -6, -6, "RMS_NORM"),
        ("circle", 127, -7, "ROPE"),
    ],
)
def test_opcode_may_be_in_either_field(format, int8_code, int32_code, name):
    root, layouts = parse_model_tree(build_operator_model("RELU", [ZEROS], format=format)[0])
    root["operator_codes"][0].update(deprecated_builtin_code=int8_code, builtin_code=int32_code)
    root["operator_codes"].append({"deprecated_builtin_code": 127, "builtin_code": 9999})  # never used
    assert read_first_operator(root, layouts).name == name


@pytest.mark.parametrize("tag", [0, 9], ids=["no table", "another operator's table"])
def test_operator_without_options_table_matches_reference(tag):
    a, b = (
        input_tensor(make_random_array((64,), "int16", seed), Q(2.0**-exponent))
        for seed, exponent in ((0, 9), (1, 12))
    )
    model, inputs = build_operator_model("ADD", [a, b], output_tensor("int16", Q(2.0**-9)))
    root, layouts = parse_model_tree(model)
    root["subgraphs"][0]["operators"][0].update(builtin_options_type=tag, builtin_options={"beta": 1.0})
    assert read_first_operator(root, layouts).options == {
        "fused_activation_function": "NONE",
        "pot_scale_int16": False,
    }
    assert_matches_reference(serialize_flatbuffer(root, layouts), inputs)


@pytest.mark.parametrize("format", ["tflite", "circle"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("BATCH_MATMUL", {"adj_x": False, "adj_y": True}),
        ("MIRROR_PAD", {"mode": "SYMMETRIC"}),
        ("ARG_MAX", {"output_type": "int64"}),
        ("SQUEEZE", {"squeeze_dims": (0, -1)}),
        ("VAR_HANDLE", {"shared_name": "\u00e9tat"}),
        ("RANDOM_UNIFORM", {"seed": 1 << 40}),
        ("STABLEHLO_PAD", {"edge_padding_low": (1, 2)}),
    ],
)
def test_options_are_plain_values_with_the_same_names_in_both_formats(name, options, format):
    model = read_model(build_operator_model(name, [ZEROS], format=format, **options)[0])
    assert options.items() <= model.subgraphs[0].operators[0].options.items()


def test_quantized_dimension_of_rank_1_tensor_is_normalized_to_0():
    model = read_model(build_operator_model("RELU", [constant_tensor([1, 2], Q([0.5, 0.25], axis=3))])[0])
    assert model.subgraphs[0].tensors[0].quantization.axis == 0


def test_empty_tensor_without_producer_is_constant():
    model = read_model(build_operator_model("RESHAPE", [ZEROS, constant_tensor(np.zeros(0, np.int32))])[0])
    assert model.subgraphs[0].tensors[1].data.shape == (0,)


def test_input_with_buffer_is_not_constant():
    graph = GraphBuilder()
    graph.inputs.append(graph.constant(ZEROS))
    assert not read_model(graph.build(graph.op("RELU", graph.inputs))).subgraphs[0].tensors[0].is_constant


@pytest.mark.parametrize("quantization", [None, Q(0), Q(-1), Q(np.inf), Q(np.nan), Q([1, 2])])
def test_invalid_scale_raises_on_access_not_on_read(quantization):
    weights = constant_tensor(np.int8([1, 2]), quantization, name="w")
    model = read_model(build_operator_model("RELU", [weights])[0])
    with pytest.raises(ModelError, match=r"tensor 'w' has .* scale"):
        _ = model.subgraphs[0].tensors[0].scale


def test_function_call_count_is_linear_in_operator_count():
    def count_function_calls(operator_count):
        graph = GraphBuilder()
        x = graph.input((4,))
        for _ in range(operator_count):
            x = graph.op("ADD", [x, constant_tensor(1.0)])
        data, events = graph.build(x), []
        sys.setprofile(lambda *_: events.append(None))
        try:
            read_model(data)
        finally:
            sys.setprofile(None)
        return len(events)

    assert count_function_calls(2000) < 10.5 * count_function_calls(200)
