"""`bench --profile` on each kind of model. The tests assert counts and attribution, never a duration."""

from pathlib import Path

import numpy as np
import pytest

import circlet
from tests.cli.support import DIGITS_FLOAT, run_cli, run_cli_json
from tests.interpreter.graphs import add_counted_loop, build_accumulator_model
from tests.interpreter.transformer import (
    HEAD_COUNT,
    HEAD_SIZE,
    WIDTH,
    add_attention,
    add_projection,
    build_decoder_model,
    create_caches,
    make_decoder_inputs,
)
from tests.support import GraphBuilder, constant_tensor, make_random_array

ROW = make_random_array((1, WIDTH))


def profile_model(model, *inputs, threads=1, **options):
    interpreter = circlet.load(model, threads=threads, prepare=False)
    profile = circlet.bench(interpreter, *inputs, seconds=0, profile=True, **options).profile
    assert all(kernel.operators for kernel in profile.steps)
    return profile


def get_macs(profile, grouping):
    return {group.name: group.macs for group in profile.group_by(grouping)}


@pytest.mark.parametrize("is_limit_constant", [True, False])
def test_loop_body_is_counted_for_each_iteration(is_limit_constant):
    graph = GraphBuilder()
    x, limit = graph.input(ROW.shape), graph.input((), "int32")
    result = add_counted_loop(
        graph,
        constant_tensor(37) if is_limit_constant else limit,
        x,
        lambda body, _, x: add_projection(body, x, 0),
    )
    profile = profile_model(graph.build(result), ROW, np.int32(37))
    assert get_macs(profile, "type")["FULLY_CONNECTED"] == 37 * WIDTH * WIDTH


def test_graph_break_and_the_segments_around_it_are_profiled():
    profile = profile_model(build_accumulator_model(has_graph_break=True), np.float32([1, 2, 3]), np.int32(0))
    assert {"ADD", "UNIQUE", "GATHER"} <= get_macs(profile, "type").keys()
    assert {kernel.kind for kernel in profile.steps if kernel.operator_type == "UNIQUE"} >= {"host"}


@pytest.mark.parametrize("row_count", [2, 19])
def test_symbolic_sizes_have_the_values_of_the_inputs(row_count):
    graph = GraphBuilder()
    model = graph.build(add_projection(graph, graph.input(ROW.shape, shape_signature=(-1, WIDTH)), 0))
    profile = profile_model(model, make_random_array((row_count, WIDTH)))
    assert get_macs(profile, "operator") == {"operator 0 (FULLY_CONNECTED)": row_count * WIDTH * WIDTH}


@pytest.mark.parametrize("threads", [1, 2])
def test_tiled_attention_is_attributed_to_its_operators(threads):
    graph, shape = GraphBuilder(), (1, 4, 256, 32)
    model = graph.build(add_attention(graph, *(graph.input(shape) for _ in range(3))))
    macs = get_macs(profile_model(model, *[make_random_array(shape)] * 3, threads=threads), "operator")
    assert macs["operator 0 (BATCH_MATMUL)"] == macs["operator 3 (BATCH_MATMUL)"] == 4 * 256 * 256 * 32
    assert "operator 2 (SOFTMAX)" in macs


def test_skipped_keys_are_not_counted_and_in_place_leaves_the_inputs_unchanged():
    cache_length = 4096
    model, caches = build_decoder_model(1, cache_length), create_caches(cache_length)
    short, full = (
        get_macs(profile_model(model, *make_decoder_inputs(position, 1, *caches), in_place=True), "type")
        for position in (100, cache_length - 1)
    )
    macs_per_key = 2 * HEAD_COUNT * HEAD_SIZE
    assert full["BATCH_MATMUL"] == cache_length * macs_per_key
    assert 101 * macs_per_key <= short["BATCH_MATMUL"] < 200 * macs_per_key
    assert "DYNAMIC_UPDATE_SLICE" in short
    assert not any(cache.any() for cache in caches)


def test_copies_of_inputs_belong_to_their_operator():
    graph = GraphBuilder()
    model = graph.build(graph.op("CONCATENATION", [graph.input(ROW.shape), graph.input(ROW.shape)], axis=1))
    assert list(get_macs(profile_model(model, ROW, ROW), "operator")) == ["operator 0 (CONCATENATION)"]


@pytest.mark.parametrize("grouping", ["operator", "type", "shape"])
def test_groups_add_up_to_the_kernels(grouping):
    timing = run_cli_json("bench", DIGITS_FLOAT, "--group-by", grouping, "--seconds", 0)
    kernels, groups = timing["profile"]["steps"], timing["groups"]
    assert sum(group["kernel_count"] for group in groups) == len(kernels)
    for key in ("seconds", "macs", "bytes"):
        assert sum(group[key] for group in groups) == pytest.approx(sum(kernel[key] for kernel in kernels))


def test_repeated_layers_share_a_row():
    graph = GraphBuilder()
    x = graph.input(ROW.shape)
    for seed in range(3):
        x = add_projection(graph, x, seed)
    Path("model.tflite").write_bytes(graph.build(x))
    output = run_cli("bench", "model.tflite", "--group-by", "type", "--seconds", 0).stdout
    assert "The slowest 1 of 1 types" in output and "3  FULLY_CONNECTED" in output
