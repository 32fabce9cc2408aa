"""A small decoder layer with a KV cache, in the form that converters export."""

import numpy as np

from tests.support import GraphBuilder, constant_tensor, make_random_array, output_tensor

HEAD_COUNT, HEAD_SIZE = 2, 32
WIDTH = HEAD_COUNT * HEAD_SIZE
REMOVED = np.finfo(np.float32).min


def add_attention(graph, queries, keys, values, mask=None):
    """Operands are [batch, heads, positions, head size]. `mask` is added to the scores."""
    scores = graph.op("BATCH_MATMUL", [queries, keys], adj_y=True)
    scores = graph.op("MUL", [scores, np.float32(0.25)])
    if mask is not None:
        scores = graph.op("ADD", [scores, mask])
    return graph.op("BATCH_MATMUL", [graph.op("SOFTMAX", [scores], beta=1.0), values])


def add_projection(graph, x, seed):
    weights = make_random_array((WIDTH, WIDTH), seed=seed) / np.float32(8)
    return graph.op("FULLY_CONNECTED", [x, weights, None], keep_num_dims=True)


def _add_heads(graph, x):
    split = graph.op("RESHAPE", [x, constant_tensor([1, -1, HEAD_COUNT, HEAD_SIZE])])
    return graph.op("TRANSPOSE", [split, constant_tensor([0, 2, 1, 3])])


def add_decoder_layer(graph, x, start, mask, caches, seed=0, projection=add_projection):
    """Return the attended values, and the updated `caches`, which are (tensor, output name) pairs."""
    updated = [
        graph.op(
            "DYNAMIC_UPDATE_SLICE",
            [cache, _add_heads(graph, projection(graph, x, seed + index)), start],
            output_tensor("float32", shape=graph.tensors[cache].shape, name=name),
        )
        for index, (cache, name) in enumerate(caches)
    ]
    return add_attention(graph, _add_heads(graph, projection(graph, x, seed + 2)), *updated, mask), updated


def add_decoder_inputs(graph, token_count, cache_length):
    return (
        graph.input((1, token_count, WIDTH), name="x"),
        graph.input((4,), "int32", name="start"),
        graph.input((1, 1, token_count, cache_length), name="mask"),
    )


def add_cache_inputs(graph, cache_length, names):
    return [
        (graph.input((1, HEAD_COUNT, cache_length, HEAD_SIZE), name=name), f"{name}_out") for name in names
    ]


def add_faulting_output(graph, x):
    index = graph.input((1,), "int32", name="index")
    return graph.op("GATHER", [x, index], output_tensor("float32", name="y"), axis=0)


def build_decoder_model(token_count, cache_length):
    """Inputs: x, start, mask, keys, values, and an index that can fault. Outputs: y, keys_out, values_out."""
    graph = GraphBuilder()
    inputs = add_decoder_inputs(graph, token_count, cache_length)
    attended, caches = add_decoder_layer(
        graph, *inputs, add_cache_inputs(graph, cache_length, ["keys", "values"])
    )
    y = add_faulting_output(graph, attended)
    names = ["x", "start", "mask", "keys", "values", "index"]
    outputs = {"y": y, "keys_out": caches[0], "values_out": caches[1]}
    graph.signature("step", dict(zip(names, graph.inputs, strict=True)), outputs)
    return graph.build([y, *caches])


def make_decoder_inputs(position, token_count, keys, values):
    """Return the inputs of a call whose tokens start at `position`, with a causal mask."""
    is_kept = np.arange(keys.shape[2]) <= position + np.arange(token_count)[:, None]
    return [
        make_random_array((1, token_count, WIDTH), seed=position),
        np.int32([0, 0, position, 0]),
        np.where(is_kept, np.float32(0), REMOVED)[None, None],
        keys,
        values,
        np.int32([0]),
    ]


def create_caches(cache_length):
    return [np.zeros((1, HEAD_COUNT, cache_length, HEAD_SIZE), np.float32) for _ in range(2)]
