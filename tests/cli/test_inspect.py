"""`circlet inspect`."""

from pathlib import Path

import numpy as np
import pytest

from circlet.analysis.inspection.repetition import merge_numbered_names
from circlet.ir import constant, rescale_fixed_point
from circlet.schema import read_model
from tests.cli.support import (
    DIGITS,
    build_accumulator_model,
    build_identity_model,
    run_cli,
    run_cli_expecting_error,
    run_cli_json,
    save_model,
)
from tests.interpreter.graphs import add_counted_loop
from tests.support import (
    GraphBuilder,
    Q,
    build_operator_model,
    constant_tensor,
    input_tensor,
    make_random_array,
    output_tensor,
    run_reference,
)


def get_live_bytes(graph, outputs):
    [subgraph] = run_cli_json("inspect", save_model(Path("model.tflite"), graph, outputs))["subgraphs"]
    return [layer["live_bytes"] for layer in subgraph["layers"]]


def test_layer_costs_and_peak_memory():
    info = run_cli_json("inspect", DIGITS)
    [graph] = info["subgraphs"]
    expected_macs = [8 * 8 * 16 * 9, 4 * 4 * 32 * 9, 0, 0, 0, 0, 2560, 0]
    assert [layer["macs"] for layer in graph["layers"]] == expected_macs
    assert graph["layers"][0]["weight_bytes"] == 16 * 9 + 16 * 4
    assert graph["layers"][0]["weights"] == "int8 per channel"
    assert (graph["peak_bytes"], graph["peak_operator"]) == (8 * 8 * 16 + 4 * 4 * 32, 1)
    assert info["runnable"]


def test_tensor_is_live_until_its_last_use():
    graph = GraphBuilder()
    source = graph.input((1, 100))
    total = graph.op("ADD", [source, graph.op("NEG", [graph.op("ABS", [source])])])  # shapes are inferred
    assert get_live_bytes(graph, total) == [800, 1200, 1200]


def test_unused_tensor_is_live_at_one_operator_and_output_until_the_end():
    graph = GraphBuilder()
    source, _unused_input = graph.input((1, 100)), graph.input((1, 1))
    early_output = graph.op("ABS", [source])
    graph.op("NEG", [source])
    assert get_live_bytes(graph, [early_output, graph.op("SQUARE", [source])]) == [804, 1200, 1200]


def test_dynamic_dimension_is_printed_as_question_mark():
    model = save_model(Path("model.tflite"), *build_identity_model(("x", (-1, 4), "float32")))
    assert "float32[?, 4]" in run_cli("inspect", model).stdout


def test_resource_variable_is_listed_as_state():
    model = save_model(Path("model.tflite"), *build_accumulator_model(2))
    assert {"name": "total", "type": "float32", "shape": [1, 2]} in run_cli_json("inspect", model)["state"]


def test_model_with_unsupported_operator_is_described():
    graph = GraphBuilder()
    features = graph.op("CUSTOM:Unknown", [graph.input((1, 4))], output_tensor("float32", shape=(1, 4)))
    logits = graph.op("FULLY_CONNECTED", [features, constant_tensor(np.ones((3, 4), np.float32)), None])
    model = save_model(Path("model.tflite"), graph, logits)
    info = run_cli_json("inspect", model)
    assert not info["runnable"]
    assert "Unknown" in info["obstacles"][0]
    assert info["subgraphs"][0]["macs"] == 12
    assert "Unknown" in run_cli_json("inspect", model, "--op", 0)["obstacle"]
    assert run_cli_json("inspect", model, "--op", 1)["steps"]


def test_reported_multipliers_and_clamp_reproduce_reference():
    image, weights = (
        make_random_array((1, 9, 9, 4), "int8"),
        make_random_array((3, 1, 1, 4), "int8", low=-127),
    )
    model, inputs = build_operator_model(
        "CONV_2D",
        [
            input_tensor(image, Q(0.02)),
            constant_tensor(weights, Q([0.01, 0.003, 0.02])),
            constant_tensor([0] * 3, Q([2e-4, 6e-5, 4e-4])),
        ],
        [output_tensor("int8", Q(0.05, -20))],
        padding="SAME",
        stride_w=1,
        stride_h=1,
        fused_activation_function="RELU6",
    )
    Path("model.tflite").write_bytes(model)
    details = run_cli_json("inspect", "model.tflite", "--op", 0)
    [rescale], [clamp] = details["rescalings"], details["clamps"]
    assert (clamp["low"], clamp["high"]) == (-20, 100)
    assert rescale["real"] == pytest.approx([0.004, 0.0012, 0.008])
    accumulators = constant(image.astype(np.int32) @ weights[:, 0, 0].T.astype(np.int32))
    rescaled = rescale_fixed_point(accumulators, rescale["multiplier"], rescale["shift"], rescale["rounding"])
    np.testing.assert_array_equal(np.clip(rescaled.data - 20, -20, 100), run_reference(model, inputs)[0])


def test_operator_ir_uses_printer_mnemonics_and_attributes():
    assert run_cli_json("inspect", DIGITS, "--op", 0)["steps"][1] == (
        "%1 = contract(%0, constant int8[1, 16, 3, 3, 1], size=(3, 3), stride=(1, 1), dilation=(1, 1), "
        "groups=1): int32[1, 8, 8, 16]"
    )


def test_every_operator_index_can_be_inspected():
    operators = read_model(DIGITS).subgraphs[0].operators
    for index, operator in enumerate(operators):
        assert operator.name in run_cli("inspect", DIGITS, "--op", index).stdout
    assert len(run_cli_json("inspect", DIGITS, "--op", 3)["tables"][0]["entries"]) == 256
    assert "0 to 7" in run_cli_expecting_error("inspect", DIGITS, "--op", len(operators))


def test_mobilenet_v2_macs_match_published_figure(zoo):
    info = run_cli_json("inspect", zoo / "real/mobilenet_v2_224_u8.tflite")
    assert round(info["subgraphs"][0]["macs"], -7) == 300_000_000
    assert info["signatures"][0]["outputs"][0]["metadata"]["labels"] == 1001


def save_repetitive_model(layer_count):
    """Save a model with one ABS, then `layer_count` blocks of three operators, each with its own input."""
    graph = GraphBuilder()
    x = graph.op("ABS", [graph.input((1, 4), name="x")])
    for index in range(layer_count):
        x = graph.op(
            "NEG", [graph.op("ADD", [graph.op("TANH", [x]), graph.input((1, 4), name=f"bias_{index}")])]
        )
    return save_model(Path("model.tflite"), graph, graph.op("SQUARE", [x]))


def test_repeated_layers_and_numbered_inputs_are_summarized():
    output = run_cli("inspect", save_repetitive_model(12)).stdout
    assert "bias_{0..11}" in output
    rows = output.partition("Layers\n")[2].splitlines()[1:7]
    assert [row.split()[0] for row in rows] == ["0", "1", "2", "3", "...", "37"]
    assert rows[4].strip() == "... 4-36: 11 more copies of 1-3 (--all lists them)"


def test_all_option_and_json_list_everything():
    path = save_repetitive_model(12)
    output = run_cli("inspect", path, "--all").stdout
    assert output.partition("Layers\n")[2].count("TANH") == output.count("bias_") == 12
    assert len(run_cli_json("inspect", path)["subgraphs"][0]["layers"]) == 38


def test_short_repetition_is_listed_in_full():
    path = save_repetitive_model(3)
    assert run_cli("inspect", path).stdout == run_cli("inspect", path, "--all").stdout


def test_equal_subgraphs_are_listed_once():
    graph = GraphBuilder()
    x = graph.input((3,))
    for _ in range(3):
        x = add_counted_loop(graph, constant_tensor(2), x, lambda body, _, value: body.op("NEG", [value]))
    output = run_cli("inspect", save_model(Path("model.tflite"), graph, x)).stdout
    assert "Subgraphs with the same layers: 3, 5 " in output and "Subgraph 3" not in output


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("k.0.b2 k.1.b2 k.3.b2 k.2.b2 x", "k.{0..3}.b2 x"),
        ("k08 k09 k10 k11", "k{08..11}"),
        ("k0 k1 k2 k4", "k0 k1 k2 k4"),
        ("k0 k1 k2 k3 k3", "k0 k1 k2 k3 k3"),
        ("k0_0 k1_1 k2_2 k3_3", "k0_0 k1_1 k2_2 k3_3"),
    ],
)
def test_only_consecutive_names_are_merged(names, expected):
    assert [
        name for name, _ in merge_numbered_names([(name, ()) for name in names.split()])
    ] == expected.split()
