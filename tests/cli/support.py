"""Runs the CLI in-process, and builds small models for CLI tests."""

import json

import numpy as np
from click.testing import CliRunner

from circlet.cli import group
from tests.support import MODELS, GraphBuilder, constant_tensor, output_tensor

DIGITS = MODELS / "digits_i8.tflite"
DIGITS_FLOAT = MODELS / "digits_f32.tflite"


def run_cli(*arguments, status=0):
    """Run `circlet` with `arguments`, and assert that its exit status is `status`."""
    result = CliRunner().invoke(group, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def run_cli_json(*arguments, status=0):
    return json.loads(run_cli(*arguments, "--json", status=status).stdout)


def run_cli_expecting_error(*arguments):
    """Assert that the command fails with a one-line error message, and return that line."""
    [line] = run_cli(*arguments, status=2).stderr.splitlines()
    assert line.startswith("error: ")
    return line


def save_model(path, graph, outputs, **fields):
    path.write_bytes(graph.build(outputs, **fields))
    return path


def build_identity_model(*inputs):
    """Return (graph, outputs) of a model that copies its inputs.

    Each input is (name, shape, type) or (name, shape, type, quantization). -1 marks a dynamic dimension.
    """
    graph = GraphBuilder()
    outputs = []
    for name, shape, tensor_type, *quantization in inputs:
        stored_shape = [abs(size) for size in shape]
        source = graph.input(
            stored_shape, tensor_type, *quantization, name=name, shape_signature=tuple(shape)
        )
        destination = output_tensor(tensor_type, *quantization, shape=stored_shape, name=f"{name}_out")
        identity_permutation = constant_tensor(np.arange(len(shape), dtype=np.int32))
        outputs.append(graph.op("TRANSPOSE", [source, identity_permutation], destination))
    return graph, outputs


def build_accumulator_model(size):
    """Return (graph, outputs) of a stateful model that outputs the running sum of its [1, size] input."""
    graph = GraphBuilder()
    addend = graph.input((1, size), name="x")
    handle = graph.op("VAR_HANDLE", [], "resource", shared_name="total")
    initializer = graph.subgraph()
    initializer_handle = initializer.op("VAR_HANDLE", [], "resource", shared_name="total")
    initializer.op(
        "ASSIGN_VARIABLE", [initializer_handle, constant_tensor(np.zeros((1, size), np.float32))], []
    )
    graph.op("CALL_ONCE", [], [], init_subgraph_index=initializer.returns())
    previous_total = graph.op("READ_VARIABLE", [handle])
    total = graph.op("ADD", [previous_total, addend], output_tensor("float32", shape=(1, size)))
    graph.op("ASSIGN_VARIABLE", [handle, total], [])
    return graph, [total]


def build_arg_max_segmenter(height, width):
    """Return (graph, output) of a model whose mask is the brightest channel of each RGB pixel."""
    graph = GraphBuilder()
    image = graph.input((1, height, width, 3), "uint8")
    return graph, graph.op(
        "ARG_MAX", [image, constant_tensor(3)], output_tensor("int32"), output_type="int32"
    )
