"""The seed corpus: valid models for the mutator, each with valid inputs."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from circlet.errors import CircletError
from circlet.schema import CompressedLevel, Sparsity, Tensor, read_model
from tests.support import (
    MODELS,
    GraphBuilder,
    Q,
    build_operator_model,
    constant_tensor,
    input_tensor,
    make_random_array,
    make_random_inputs,
    output_tensor,
)

STRIDES = {"stride_h": 1, "stride_w": 2}


def generate_layer_seeds(dtype):
    def make_quantization(scale, zero_point=0):
        return Q(scale, zero_point) if dtype == "int8" else None

    def make_weights(*shape):
        return constant_tensor(make_random_array(shape, dtype, low=-100, high=100), make_quantization(0.01))

    def make_bias(size):
        return constant_tensor(
            make_random_array((size,), "int32" if dtype == "int8" else dtype), make_quantization(0.001)
        )

    def make_image():
        return input_tensor(make_random_array((1, 5, 6, 4), dtype), make_quantization(0.1, 3))

    output = output_tensor(dtype, make_quantization(0.5, -2))
    output_like_input = output_tensor(dtype, make_quantization(0.1, 3))
    yield build_operator_model(
        "CONV_2D", [make_image(), make_weights(3, 3, 2, 4), make_bias(3)], output, **STRIDES
    )
    yield build_operator_model(
        "DEPTHWISE_CONV_2D", [make_image(), make_weights(1, 3, 3, 8), make_bias(8)], output, **STRIDES
    )
    yield build_operator_model(
        "TRANSPOSE_CONV",
        [constant_tensor([1, 5, 12, 2]), make_weights(2, 3, 3, 4), make_image()],
        output,
        **STRIDES,
    )
    yield build_operator_model("FULLY_CONNECTED", [make_image(), make_weights(5, 24), make_bias(5)], output)
    yield build_operator_model("BATCH_MATMUL", [make_image(), make_weights(4, 3)], output)
    for name in ("MAX_POOL_2D", "AVERAGE_POOL_2D"):
        yield build_operator_model(
            name, [make_image()], output_like_input, filter_height=2, filter_width=3, **STRIDES
        )
    for name in ("ADD", "MUL", "PRELU", "SQUARED_DIFFERENCE"):
        yield build_operator_model(name, [make_image(), make_weights(6, 4)], output)
    for name in ("RELU6", "HARD_SWISH", "LEAKY_RELU"):
        yield build_operator_model(name, [make_image()], output)
    yield build_operator_model(
        "SOFTMAX", [make_image()], output_tensor(dtype, make_quantization(1 / 256, -128)), beta=1.0
    )
    yield build_operator_model("CONCATENATION", [make_image(), make_image()], output_like_input, axis=2)
    for name, *constants in (
        ("MEAN", [1, 2]),
        ("REDUCE_MAX", [3]),
        ("PAD", [[0, 0], [1, 2], [0, 1], [0, 0]]),
        ("MIRROR_PAD", [[0, 0], [1, 2], [0, 1], [0, 0]]),
        ("RESHAPE", [-1, 8]),
        ("TRANSPOSE", [0, 3, 1, 2]),
        ("TILE", [1, 2, 1, 2]),
        ("SLICE", [0, 1, 2, 0], [1, 2, -1, 3]),
        ("STRIDED_SLICE", [0, 4, 0, 0], [1, 0, 6, 4], [1, -2, 2, 1]),
        ("RESIZE_BILINEAR", [7, 9]),
        ("RESIZE_NEAREST_NEIGHBOR", [3, 9]),
        ("SPACE_TO_BATCH_ND", [2, 2], [[0, 1], [0, 0]]),
    ):
        yield build_operator_model(name, [make_image(), *map(constant_tensor, constants)], output_like_input)


def generate_indexing_seeds():
    table, indices = make_random_array((5, 4)), np.array([[1], [3]], np.int32)
    yield build_operator_model("GATHER", [table, indices])
    yield build_operator_model("GATHER_ND", [table, indices])
    yield build_operator_model("SCATTER_ND", [indices, table[:2], constant_tensor([5, 4])])
    yield build_operator_model("DYNAMIC_UPDATE_SLICE", [table, table[:2], indices[:, 0]])
    yield build_operator_model("FLOOR_DIV", [indices, constant_tensor([2, -3])], "int32")
    yield build_operator_model("TOPK_V2", [table, constant_tensor(2)], ["float32", "int32"])
    yield build_operator_model("WHERE", [table > 0], "int64")
    yield build_operator_model("GATHER", [constant_tensor([b"a", b"", b"bc", b"d"]), indices], "string")


def generate_weight_format_seeds():
    x = make_random_array((2, 32))
    int4_values = make_random_array((3, 32), "int4")
    yield build_operator_model(
        "FULLY_CONNECTED", [x, constant_tensor(int4_values, Q([0.1, 0.2, 0.3]), "int4"), None]
    )
    blockwise_quantization = Q([[0.5], [0.25], [2]], axis=1, block_size=32)
    yield build_operator_model(
        "FULLY_CONNECTED", [x, constant_tensor(int4_values, blockwise_quantization, "int4"), None]
    )
    yield build_operator_model(
        "FULLY_CONNECTED",
        [x, constant_tensor(int4_values, blockwise_quantization, "ggml_q4_0"), None],
        format="circle",
    )
    sparsity = Sparsity((0, 1), (), (2, CompressedLevel(np.array([0, 1, 3]), np.array([2, 0, 3]))))
    sparse = Tensor("", (2, 4), "float32", buffer=constant_tensor([1.0, 2.0, 3.0]).buffer, sparsity=sparsity)
    yield build_operator_model("DENSIFY", [sparse])
    yield build_operator_model("RMS_NORM", [x[None], constant_tensor(x[0])], format="circle", epsilon=1e-5)


def build_stateful_loop_model():
    graph = GraphBuilder()
    condition, body = graph.subgraph(), graph.subgraph()
    count, _ = condition.input((), "int32"), condition.input((3,))
    condition.returns(condition.op("LESS", [count, constant_tensor(4)], "bool"))
    count, x = body.input((), "int32"), body.input((3,))
    body.returns(
        body.op("ADD", [count, constant_tensor(1)], "int32"),
        body.op("MUL", [x, x], output_tensor("float32", shape=[3])),
    )
    x = graph.input((3,))
    loop_options = {"cond_subgraph_index": condition.index, "body_subgraph_index": body.index}
    _, y = graph.op(
        "WHILE", [constant_tensor(0), x], ["int32", output_tensor("float32", shape=[3])], **loop_options
    )
    handle = graph.op("VAR_HANDLE", [], "resource", shared_name="v")
    graph.op("ASSIGN_VARIABLE", [handle, y], [])
    graph.signature(
        "main", {"x": x}, {"y": graph.op("READ_VARIABLE", [handle], output_tensor("float32", shape=[3]))}
    )
    return graph.build()


def list_builtin_seeds():
    networks = [build_stateful_loop_model(), *(path.read_bytes() for path in sorted(MODELS.glob("digits_*")))]
    operator_seeds = [
        *generate_layer_seeds("float32"),
        *generate_layer_seeds("int8"),
        *generate_indexing_seeds(),
        *generate_weight_format_seeds(),
    ]
    return [(model, make_random_inputs(model)) for model in networks] + operator_seeds


def load_saved_seeds(directory):
    """Yield the models that the test suite saved under CIRCLET_TEST_SEEDS, with their inputs."""
    for path in sorted(Path(directory).glob("*.model")):
        inputs_path = path.with_suffix(".npz")
        yield path.read_bytes(), list(np.load(inputs_path).values()) if inputs_path.exists() else []


def group_seeds_by_operator(seed_directory=None):
    """Return lists of seeds. Sampling a list first keeps an operator with many tests from dominating."""
    groups = defaultdict(list)
    for model, inputs in [
        *list_builtin_seeds(),
        *(load_saved_seeds(seed_directory) if seed_directory else ()),
    ]:
        try:
            names = {operator.name for graph in read_model(model).subgraphs for operator in graph.operators}
        except CircletError:
            continue
        groups[min(names) if len(names) == 1 else f"graph {min(len(names), 20)}"].append((model, inputs))
    return list(groups.values())
