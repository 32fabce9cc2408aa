"""Quantized weights give the same results for every row count, from one packed copy."""

import numpy as np
import pytest

import circlet
from circlet.schema import tensor_encoding
from circlet.schema.model import Quantization
from tests.support import ENGINES, GraphBuilder, Q, assert_arrays_match, constant_tensor, make_random_array

UNIT_COUNT, DEPTH = 168, 416


def make_weights(kind):
    block_scales = make_random_array((UNIT_COUNT, DEPTH // 32), "float16", low=0.01, high=0.1)
    type = kind.split()[0]
    if kind.endswith("per channel"):
        quantization = Q(block_scales[:, 0].astype(np.float32))
    elif kind.endswith("zero points"):
        zero_points = make_random_array(block_scales.shape, type, 1).astype(np.float32)
        quantization = Quantization.from_block_shape((1, 32), block_scales.astype(np.float32), zero_points)
    else:
        quantization = Q(block_scales, block_size=32)
    return constant_tensor(make_random_array((UNIT_COUNT, DEPTH), type), quantization, type)


def build_model(kind):
    graph = GraphBuilder()
    x = graph.input((1, DEPTH), shape_signature=(-1, DEPTH))
    return graph.build([graph.op("FULLY_CONNECTED", [x, make_weights(kind), None])])


@pytest.mark.parametrize("kind", ["int8 per channel", "int4 per channel", "int4 blockwise"])
def test_symbolic_row_counts_match_numpy_and_share_one_packed_copy(kind):
    model = build_model(kind)
    net, numpy_net = circlet.load(model, threads=2), circlet.load(model, "numpy")
    for row_count in (1, 40, 9, 2, 3, 5, 200, 777):
        x = make_random_array((row_count, DEPTH))
        assert_arrays_match(net.run(x), numpy_net.run(x), f"{row_count} rows", tolerance=1e-6)
    packed_bytes = sum(array.nbytes for array in net._engine.resources.weights._arrays.values())
    assert packed_bytes < UNIT_COUNT * DEPTH * (1.1 if kind.startswith("int8") else 0.6)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("type", ["int4", "uint4", "int8", "uint8"])
def test_blockwise_zero_points_match_dequantized_weights(type, engine):
    weights, x = make_weights(f"{type} with zero points"), make_random_array((11, DEPTH), "int8", low=-127)
    x[:, 0] = 127  # so that the input's scale is 1
    scales, zero_points = (
        item.repeat(32, 1) for item in (weights.quantization.scales, weights.quantization.zero_points)
    )
    expected = x @ ((weights.data - zero_points.astype(np.float64)) * scales).T
    [actual] = circlet.load(build_model(f"{type} with zero points"), engine).run(x.astype(np.float32))
    assert_arrays_match(actual, expected.astype(np.float32), tolerance=1e-6)


def test_warm_load_packs_blockwise_weights_without_decoding_them(tmp_path, monkeypatch):
    monkeypatch.setenv("CIRCLET_CACHE_DIR", str(tmp_path / "cache"))
    path, x = tmp_path / "model.tflite", make_random_array((1, DEPTH))
    path.write_bytes(build_model("int4 blockwise"))
    expected = circlet.load(path, "numpy").run(x)
    assert_arrays_match(circlet.load(path).run(x), expected, tolerance=1e-6)
    monkeypatch.delattr(tensor_encoding, "_unpack_bits")
    assert_arrays_match(circlet.load(path).run(x), expected, tolerance=1e-6)
