"""A KV cache in resource variables, which a prefill and a decode signature share."""

import tracemalloc

import numpy as np
import pytest

import circlet
from tests.interpreter.graphs import add_assign_variable, add_read_variable
from tests.interpreter.transformer import (
    HEAD_COUNT,
    HEAD_SIZE,
    add_decoder_inputs,
    add_decoder_layer,
    add_faulting_output,
    build_decoder_model,
    create_caches,
    make_decoder_inputs,
)
from tests.support import GraphBuilder, assert_arrays_match, constant_tensor, run_reference

TOKEN_COUNTS = {"prefill": 8, "decode": 1}
CACHE_NAMES = ("keys", "values")


def add_graph_break(graph, x):
    """Return `x`, after a RESHAPE to a shape that depends on its values."""
    shape = graph.op("SHAPE", [x], "int32", out_type="int32")
    maximum = graph.op("CAST", [graph.op("REDUCE_MAX", [x, constant_tensor([0, 1, -1, -2])])], "int32")
    zero = graph.op("MUL", [maximum, constant_tensor(0)], "int32")
    return graph.op("RESHAPE", [x, graph.op("ADD", [shape, zero], "int32")])


def build_model(cache_length, break_location):
    main = GraphBuilder()
    graphs, initializer = {"prefill": main, "decode": main.subgraph()}, main.subgraph()
    for name in CACHE_NAMES:
        shape = constant_tensor([1, HEAD_COUNT, cache_length, HEAD_SIZE])
        add_assign_variable(initializer, initializer.op("FILL", [shape, np.float32(0)]), name)
    for key, graph in graphs.items():
        graph.op("CALL_ONCE", [], [], init_subgraph_index=initializer.index)
        x, start, mask = add_decoder_inputs(graph, TOKEN_COUNTS[key], cache_length)
        x = add_graph_break(graph, x) if break_location == "before" else x
        caches = [(add_read_variable(graph, name), f"{name}_out") for name in CACHE_NAMES]
        y, updated = add_decoder_layer(graph, x, start, mask, caches)
        for name, cache in zip(CACHE_NAMES, updated, strict=True):
            add_assign_variable(graph, cache, name)
        y = add_faulting_output(graph, add_graph_break(graph, y) if break_location == "after" else y)
        graph.signature(key, dict(zip(["x", "start", "mask", "index"], graph.inputs, strict=True)), {"y": y})
    return main.build()


def make_inputs(signature, position, caches, index=0):
    return [*make_decoder_inputs(position, TOKEN_COUNTS[signature], *caches)[:3], np.int32([index])]


@pytest.mark.parametrize("break_location", [None, "before", "after"])
def test_signatures_share_cache_and_failed_call_leaves_it_unchanged(engine, break_location):
    net, caches = circlet.load(build_model(256, break_location), engine), create_caches(256)
    for signature, position in ("prefill", 0), ("decode", 8), ("prefill", 9), ("decode", 17):
        saved = net.get_state()
        with pytest.raises(circlet.RunError, match="GATHER"):
            net.run(*make_inputs(signature, position, caches, index=5), signature=signature)
        np.testing.assert_equal(net.get_state(), saved)
        [y] = net.run(*make_inputs(signature, position, caches), signature=signature)
        token_count = TOKEN_COUNTS[signature]
        inputs = make_decoder_inputs(position, token_count, *caches)
        expected, *caches = run_reference(build_decoder_model(token_count, 256), inputs)
        assert_arrays_match([y, *map(net.get_state().get, CACHE_NAMES)], [expected, *caches])


@pytest.mark.parametrize("break_location", [None, "before"])
def test_decoding_does_not_copy_cache(break_location):
    net, caches = circlet.load(build_model(8192, break_location), prepare=False), create_caches(8192)
    inputs = make_inputs("decode", 0, caches)
    net.run(*inputs, signature="decode")
    tracemalloc.start()
    try:
        net.run(*inputs, signature="decode")
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < caches[0].nbytes / 16
    workspaces = [reference() for reference in net._engine.resources._workspaces]
    assert max(item.memory.nbytes for item in workspaces if item) < caches[0].nbytes / 2
