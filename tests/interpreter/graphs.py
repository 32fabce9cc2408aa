"""Small models with state, loops and graph breaks."""

import numpy as np

from tests.support import GraphBuilder, constant_tensor, output_tensor


def add_variable_handle(graph, name="total"):
    return graph.op("VAR_HANDLE", [], "resource", shared_name=name)


def add_read_variable(graph, name="total", tensor_type="float32"):
    return graph.op("READ_VARIABLE", [add_variable_handle(graph, name)], tensor_type)


def add_assign_variable(graph, value, name="total"):
    graph.op("ASSIGN_VARIABLE", [add_variable_handle(graph, name), value], [])


def add_variable_initializer(graph, value, name="total"):
    initializer = graph.subgraph()
    add_assign_variable(initializer, constant_tensor(value), name)
    graph.op("CALL_ONCE", [], [], init_subgraph_index=initializer.returns())


def build_accumulator_model(has_graph_break=False):
    """Build `total += x; return total[index]`. An index out of range fails after the assignment."""
    graph = GraphBuilder()
    x, index = graph.input((3,), name="x"), graph.input((), "int32", name="index")
    add_variable_initializer(graph, np.float32([10, 20, 30]))
    total = graph.op("ADD", [add_read_variable(graph), x])
    add_assign_variable(graph, total)
    if has_graph_break:
        total = graph.op("UNIQUE", [total], ["float32", "int32"], idx_out_type="int32")[0]
    return graph.build(graph.op("GATHER", [total, index]))


def add_counted_loop(graph, limit, value, build_body, *resources):
    """Add `for counter in range(limit): value = build_body(body, counter, value, *resources)`."""
    tensor_types = ["int32", "int32", graph.tensors[value].type, *["resource"] * len(resources)]
    condition, body = graph.subgraph(), graph.subgraph()
    counter, end, *_ = (condition.input((), tensor_type) for tensor_type in tensor_types)
    condition.returns(condition.op("LESS", [counter, end], "bool"))
    counter, end, carried, *body_resources = (body.input((), tensor_type) for tensor_type in tensor_types)
    body.returns(
        body.op("ADD", [counter, constant_tensor(1)], "int32"),
        end,
        build_body(body, counter, carried, *body_resources),
        *body_resources,
    )
    options = {"cond_subgraph_index": condition.index, "body_subgraph_index": body.index}
    return graph.op(
        "WHILE",
        [constant_tensor(0), limit, value, *resources],
        [output_tensor(tensor_type) for tensor_type in tensor_types],
        **options,
    )[2]


def build_chain_model(operator_count):
    graph = GraphBuilder()
    x = graph.input((1, 8), name="x")
    for index in range(operator_count):
        x = graph.op(
            "MUL" if index % 2 else "ADD",
            [x, constant_tensor(np.float32([0.5]))],
            output_tensor("float32", shape=(1, 8)),
        )
    return graph.build(x)
