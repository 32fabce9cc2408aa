"""Tiled attention equals the untiled operators, whichever keys its mask removes."""

import numpy as np
import pytest

import circlet
from circlet.codegen.plan.schedule import ParallelFor
from circlet.codegen.planner import plan_program
from circlet.litert.compiled_model import CompiledModel
from tests.codegen.support import each_vector_width, make_options
from tests.interpreter.transformer import (
    REMOVED,
    add_attention,
    build_decoder_model,
    create_caches,
    make_decoder_inputs,
)
from tests.support import GraphBuilder, constant_tensor, make_random_array

KEY_COUNT = 203


def build_attention_model(batch_size=2, query_count=37):
    """Return the model, and its queries, keys, values and a mask that keeps every key."""
    graph = GraphBuilder()
    shapes = [
        (batch_size, 3, query_count, 24),
        (batch_size, 3, KEY_COUNT, 24),
        (batch_size, 3, KEY_COUNT, 20),
    ]
    arrays = [make_random_array(shape, seed=seed) for seed, shape in enumerate(shapes)]
    arrays.append(np.zeros((batch_size, 1, query_count, KEY_COUNT), np.float32))
    return graph.build([add_attention(graph, *(graph.input(array.shape) for array in arrays))]), arrays


def assert_matches_numpy(model, inputs, threads=1):
    actual, expected = (
        circlet.load(model, threads=threads).run(*inputs),
        circlet.load(model, "numpy").run(*inputs),
    )
    np.testing.assert_allclose(actual[0], expected[0], rtol=1e-5, atol=1e-5)


def make_kept_keys(pattern, shape):
    queries, keys = np.ogrid[: shape[-2], : shape[-1]]
    patterns = {
        "causal": keys <= queries + 20,
        "sliding window": abs(keys - 4 * queries - 30) < 9,
        "last key": (keys == shape[-1] - 1) | (queries < 0),
        "random": np.random.default_rng(0).random(shape) < 0.02,
        "fully masked row": (keys < 40) & (queries != 5),
    }
    return np.broadcast_to(patterns[pattern], shape)


def test_score_matrix_is_not_materialized():
    model, (queries, *_) = build_attention_model(query_count=400)
    plan = plan_program(circlet.load(model, "numpy").lower().program, make_options())
    assert any(isinstance(statement, ParallelFor) for statement in plan.schedule.body)
    assert plan.layout.arena_bytes + plan.layout.scratch_bytes < queries.nbytes // 24 * KEY_COUNT


@pytest.mark.parametrize("removed", [REMOVED, -np.inf, -1e9, -1e4, -3])
@pytest.mark.parametrize("pattern", ["causal", "sliding window", "last key", "random", "fully masked row"])
def test_masked_attention_matches_numpy(pattern, removed):
    model, inputs = build_attention_model()
    inputs[3][~make_kept_keys(pattern, inputs[3].shape)] = removed
    assert_matches_numpy(model, inputs)


@each_vector_width
@pytest.mark.parametrize(("batch_size", "query_count"), [(1, 70), (2, 64), (3, 9), (16, 2)])
def test_attention_matches_numpy_on_each_target(batch_size, query_count, target, monkeypatch):
    monkeypatch.setenv("CIRCLET_TARGET", target)
    model, inputs = build_attention_model(batch_size, query_count)
    inputs[3][~make_kept_keys("causal", inputs[3].shape)] = REMOVED
    assert_matches_numpy(model, inputs, threads=2)


@pytest.mark.parametrize(("operand_index", "value"), [(1, np.nan), (1, 1e12), (2, np.nan), (2, np.inf)])
def test_masked_key_is_not_skipped_if_it_can_change_the_result(operand_index, value):
    model, inputs = build_attention_model()
    inputs[3][..., 50:] = -1e9
    inputs[operand_index][1, 2, 190, 3] = value
    assert_matches_numpy(model, inputs)


@pytest.mark.parametrize("is_written_by_model", [False, True])
def test_nan_in_masked_part_of_in_place_cache_reaches_the_output(is_written_by_model):
    net, caches = circlet.load(build_decoder_model(1, 512)), create_caches(512)
    buffers = {"keys_out": caches[0], "values_out": caches[1]}
    net.run(*make_decoder_inputs(0, 1, *caches), output_buffers=buffers)
    if is_written_by_model:
        inputs = make_decoder_inputs(400, 1, *caches)
        net.run(inputs[0] * np.nan, *inputs[1:], output_buffers=buffers)
    else:
        caches[1][:, :, 400] = np.nan
    assert np.isnan(net.run(*make_decoder_inputs(1, 1, *caches), output_buffers=buffers)["y"]).all()


def test_nan_is_found_after_a_call_that_did_not_scan_the_cache():
    model = CompiledModel.from_buffer(build_decoder_model(1, 512))
    inputs, caches = model.create_input_buffers(0), create_caches(512)
    outputs = [model.create_output_buffers(0)[0], *inputs[3:5]]
    caches[1][:, :, 500] = np.nan
    inputs[4].write(caches[1])
    for position in (400, 1):
        for buffer, array in zip(inputs[:3], make_decoder_inputs(position, 1, *caches), strict=False):
            buffer.write(array)
        model.run_by_index(0, inputs, outputs)
        assert np.isnan(outputs[0].read(64, np.float32)).all()


def build_grouped_query_model(query_count, cache_length=512):
    """The cache is [batch, position, head, size], each of its heads serves three, and the keys are scaled."""
    graph, cache_shape = GraphBuilder(), (1, cache_length, 2, 32)
    queries, mask = graph.input((1, 6, query_count, 32)), graph.input((1, 1, query_count, cache_length))
    update, start, caches, repeated = graph.input((1, 1, 2, 32)), graph.input((4,), "int32"), [], []
    for _ in range(2):
        caches.append(graph.op("DYNAMIC_UPDATE_SLICE", [graph.input(cache_shape), update, start]))
        x = graph.op("RESHAPE", [caches[-1], constant_tensor([1, cache_length, 2, 1, 32])])
        x = graph.op("BROADCAST_TO", [x, constant_tensor([1, cache_length, 2, 3, 32])])
        x = graph.op("RESHAPE", [x, constant_tensor([1, cache_length, 6, 32])])
        repeated.append(graph.op("TRANSPOSE", [x, constant_tensor([0, 2, 1, 3])]))
    keys = graph.op("MUL", [repeated[0], np.float32(-0.7)])
    shapes = [graph.tensors[index].shape for index in graph.inputs]
    inputs = [make_random_array(shape, seed=seed) for seed, shape in enumerate(shapes)]
    inputs[1] = np.where(make_kept_keys("causal", shapes[1]), np.float32(0), np.float32(-1e9))
    inputs[3] = np.int32([0, 7, 0, 0])
    return graph.build([add_attention(graph, queries, keys, repeated[1], mask), *caches]), inputs


@pytest.mark.parametrize("query_count", [1, 32])
def test_scaled_and_repeated_cache_is_read_in_place(query_count):
    model, inputs = build_grouped_query_model(query_count)
    plan = plan_program(circlet.load(model, "numpy").lower().program, make_options())
    assert len(plan.compiled_program.bounded_caches) == 2
    assert plan.layout.arena_bytes < inputs[4].nbytes
    assert_matches_numpy(model, inputs)


@pytest.mark.parametrize("value", [np.nan, 1e12, -1e12])
def test_bound_of_scaled_cache_covers_masked_keys(value):
    model, inputs = build_grouped_query_model(1)
    inputs[4][0, 400, 1, 3] = value
    assert_matches_numpy(model, inputs)
