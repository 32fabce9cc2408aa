"""Builds the synthetic models that `benchmarks.costs` compiles."""

import numpy as np

from tests.support import GraphBuilder, constant_tensor


def build_dense_chain(operator_count: int) -> bytes:
    """Return a chain of 16x16 FULLY_CONNECTED operators, each with distinct weights."""
    graph = GraphBuilder()
    tensor = graph.input((1, 16), "float32")
    for index in range(operator_count):
        weights = constant_tensor(np.full((16, 16), 1 / (16 + index), np.float32))
        tensor = graph.op("FULLY_CONNECTED", [tensor, weights, None], "float32")
    return graph.build([tensor])


def build_transformer(layer_count: int = 4, hidden_size: int = 256, head_count: int = 4) -> bytes:
    """Return a transformer encoder. Its stored sequence length is 128, and it can be resized to any other."""
    graph, rng = GraphBuilder(), np.random.default_rng(0)

    def make_random_constant(*shape):
        return constant_tensor(rng.normal(0, 0.05, shape).astype(np.float32))

    def add_dense(tensor, output_size=hidden_size, input_size=hidden_size):
        weights, bias = make_random_constant(output_size, input_size), make_random_constant(output_size)
        return graph.op("FULLY_CONNECTED", [tensor, weights, bias], keep_num_dims=True)

    def add_reshape(tensor, *shape):
        return graph.op("RESHAPE", [tensor, constant_tensor(np.int32(shape))])

    def swap_token_and_head_axes(tensor):
        return graph.op("TRANSPOSE", [tensor, constant_tensor(np.int32([1, 0, 2]))])

    def add_mean(tensor):
        return graph.op("MEAN", [tensor, constant_tensor(np.int32([2]))], keep_dims=True)

    def add_layer_norm(tensor):
        centered = graph.op("SUB", [tensor, add_mean(tensor)])
        variance = add_mean(graph.op("SQUARE", [centered]))
        return graph.op("MUL", [centered, graph.op("RSQRT", [variance])])

    def add_attention(tensor):
        query, key, value = (
            swap_token_and_head_axes(
                add_reshape(add_dense(tensor), -1, head_count, hidden_size // head_count)
            )
            for _ in range(3)
        )
        attention = graph.op("SOFTMAX", [graph.op("BATCH_MATMUL", [query, key], adj_y=True)], beta=1.0)
        context = swap_token_and_head_axes(graph.op("BATCH_MATMUL", [attention, value]))
        return add_dense(add_reshape(context, 1, -1, hidden_size))

    def add_feed_forward(tensor):
        expanded = graph.op("GELU", [add_dense(tensor, output_size=4 * hidden_size)])
        return add_dense(expanded, input_size=4 * hidden_size)

    hidden = graph.input((1, 128, hidden_size), "float32")
    for _ in range(layer_count):
        hidden = add_layer_norm(graph.op("ADD", [hidden, add_attention(hidden)]))
        hidden = add_layer_norm(graph.op("ADD", [hidden, add_feed_forward(hidden)]))
    return graph.build([hidden])
