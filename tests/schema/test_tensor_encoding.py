"""The byte layout of each tensor type, of blockwise quantization and of sparse tensors."""

from dataclasses import replace

import numpy as np
import pytest

from circlet.errors import ModelError
from circlet.schema import CompressedLevel, Sparsity, Tensor, decode_tensor, read_model, write_model
from tests.support import (
    Q,
    assert_arrays_match,
    build_operator_model,
    constant_tensor,
    make_random_array,
    run_reference,
)

TYPES = """float16 float32 float64 bfloat16 float8_e4m3fn float8_e5m2 complex64 complex128 bool string
    int2 int4 uint4 int8 uint8 int16 uint16 int32 uint32 int64 uint64""".split()  # noqa: SIM905


def round_trip_tensor(tensor, format="tflite"):
    return read_model(build_operator_model("RELU", [tensor], format=format)[0]).subgraphs[0].tensors[0]


@pytest.mark.parametrize("type", TYPES)
@pytest.mark.parametrize("shape", [(), (3, 5), (2, 0)])
def test_every_type_round_trips(type, shape):
    values = make_random_array(shape, type)
    tensor = round_trip_tensor(constant_tensor(values, type=type))
    assert (tensor.type, tensor.dtype) == (type, values.dtype)
    assert_arrays_match(tensor.data, values, tolerance=0)


@pytest.mark.parametrize("type", ["int2", "int4", "uint4"])
def test_packed_integers_match_reference(type):
    tensor = Tensor("", (3, 5), type, Q(1.0), buffer=make_random_array((8,), "uint8").data)
    (expected,) = run_reference(*build_operator_model("DEQUANTIZE", [tensor]))
    assert_arrays_match(round_trip_tensor(tensor).data.astype(np.float32), expected, tolerance=0)


@pytest.mark.parametrize("type", ["float16", "bfloat16"])
def test_16_bit_floats_match_reference(type):
    tensor = constant_tensor(make_random_array((7,)), type=type)
    (expected,) = run_reference(*build_operator_model("CAST", [tensor]))
    assert_arrays_match(round_trip_tensor(tensor).data.astype(np.float32), expected, tolerance=0)


def test_string_encoding_matches_reference():
    strings = constant_tensor([b"", b"two words", "\u00e9t\u00e9".encode()])
    (gathered,) = run_reference(*build_operator_model("GATHER", [strings, np.int32([2, 0, 1])], "string"))
    assert gathered.tolist() == strings.data[[2, 0, 1]].tolist()


def test_any_nonzero_byte_is_true():
    assert decode_tensor(b"\x00\x01\x02\xff", "bool", (4,)).view(np.uint8).tolist() == [0, 1, 1, 1]


def test_unaligned_buffer_decodes_to_aligned_array():
    values = decode_tensor(memoryview(b"x" + np.float64([1, 2]).tobytes())[1:], "float64", (2,))
    assert values.flags.aligned and values.tolist() == [1, 2]


def test_uint4_round_trips_with_circle_enum_value():
    assert round_trip_tensor(constant_tensor([1, 15], type="uint4"), "circle").data.tolist() == [1, 15]


@pytest.mark.parametrize(
    ("type", "payload", "values"),
    [
        ("ggml_q4_0", bytes(i | (15 - i) << 4 for i in range(16)), [*range(-8, 8), *range(7, -9, -1)]),
        ("ggml_q8_0", np.arange(-16, 16, dtype=np.int8).tobytes(), [*range(-16, 16)]),
    ],
)
def test_ggml_blocks_are_int8_values_with_blockwise_scales(type, payload, values):
    stored = np.float16(0.5).tobytes() + payload + np.float16(-3).tobytes() + payload
    tensor = round_trip_tensor(Tensor("", (2, 32), type, buffer=memoryview(stored)), "circle")
    assert tensor.data.dtype == np.int8 and tensor.data.tolist() == [values, values]
    assert (tensor.quantization.scales.tolist(), tensor.quantization.block_size) == ([[0.5], [-3]], 32)
    assert constant_tensor(tensor.data, tensor.quantization, type).buffer == stored


def test_blockwise_weights_match_litert():
    scales = make_random_array((4, 2), "float16", low=0.1, high=2)
    weights = constant_tensor(make_random_array((4, 64), "int4"), Q(scales, axis=1, block_size=32), "int4")
    model, inputs = build_operator_model("FULLY_CONNECTED", [np.eye(64, dtype=np.float32), weights, None])
    tensor = read_model(model).subgraphs[0].tensors[1]
    dequantized = tensor.data * tensor.quantization.scales.repeat(32, axis=1)
    [expected] = run_reference(model, inputs, "default")
    assert_arrays_match(dequantized.T, expected, tolerance=1e-2)  # XNNPACK rounds the scales to bfloat16


@pytest.mark.parametrize("format", ["tflite", "circle"])
def test_blockwise_scales_and_zero_points_are_stored_once(format):
    quantization = Q([[0.1, 0.2]], [[1, -2]], axis=1, block_size=2)
    weights = constant_tensor(np.int8([[1, 2, 3, 4]]), quantization)
    model = read_model(build_operator_model("RELU", [weights], format=format)[0])
    tensors = read_model(write_model(model)).subgraphs[0].tensors
    assert len(tensors) == len(model.subgraphs[0].tensors)
    assert_arrays_match(tensors[0].quantization.scales, quantization.scales, tolerance=0)
    assert tensors[0].quantization.zero_points.tolist() == [[1, -2]]


def make_csr_level(segments, indices):
    return CompressedLevel(np.array(segments), np.array(indices))


def make_sparse_tensor(sparsity, value_count):
    return Tensor(
        "",
        (4, 6),
        "float32",
        buffer=constant_tensor(np.arange(1.0, value_count + 1).tolist()).buffer,
        sparsity=sparsity,
    )


ROW_MAJOR_CSR = Sparsity((0, 1), (), (4, make_csr_level([0, 2, 2, 3, 4], [0, 5, 1, 3])))


@pytest.mark.parametrize(
    ("sparsity", "value_count"),
    [
        (ROW_MAJOR_CSR, 4),
        (Sparsity((1, 0), (), (6, make_csr_level([0, 1, 1, 1, 3, 3, 4], [2, 0, 3, 1]))), 4),
        (Sparsity((0, 1), (), (make_csr_level([0, 2], [1, 3]), make_csr_level([0, 1, 3], [4, 0, 2]))), 3),
        (Sparsity((0, 1, 2), (1,), (4, make_csr_level([0, 1, 1, 3, 3], [1, 0, 1]), 3)), 9),
        (Sparsity((0, 1, 2, 3), (0, 1), (2, make_csr_level([0, 2, 3], [0, 2, 1]), 2, 2)), 12),
        (Sparsity((0, 1, 3, 2), (0, 1), (2, make_csr_level([0, 1, 2], [1, 0]), 3, 2)), 12),
    ],
)
def test_densified_constants_match_reference(sparsity, value_count):
    tensor = make_sparse_tensor(sparsity, value_count)
    assert_arrays_match(
        round_trip_tensor(tensor).data,
        run_reference(*build_operator_model("DENSIFY", [tensor]))[0],
        tolerance=0,
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"levels": (4, make_csr_level([0, 2, 2, 3, 4], [0, 6, 1, 3]))}, "index is out of range"),
        ({"levels": (4, make_csr_level([0, 2, 1, 3, 4], [0, 5, 1, 3]))}, "non-decreasing offsets"),
        ({"levels": (4, make_csr_level([0, 2], [0, 5]))}, "expected 5 non-decreasing"),
        ({"levels": (4, make_csr_level([0, 2, 2, 3, 9], [0, 5, 1, 3]))}, "end at 9: expected at most 4"),
        ({"levels": (4, 6)}, "buffer has 16 bytes"),
        ({"levels": (5, 6)}, "dense_size=5"),
        ({"traversal_order": (0, 0)}, "expected 2 levels"),
        ({"traversal_order": (0, 1, 2), "block_map": (1,), "levels": (4, 1, 4)}, "do not divide"),
    ],
)
def test_invalid_sparsity_is_rejected_on_read(change, message):
    with pytest.raises(ModelError, match=f"subgraph 0: tensor 0 .*{message}"):
        round_trip_tensor(make_sparse_tensor(replace(ROW_MAJOR_CSR, **change), 4))
