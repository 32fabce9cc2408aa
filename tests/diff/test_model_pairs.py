"""Comparison of two versions of a model."""

from dataclasses import replace

import numpy as np
import pytest

import circlet
from circlet.analysis.diff.tensor_matching import match_tensors
from circlet.kernels.quantization.affine import get_quantized_range
from circlet.schema import Tensor, read_model
from tests.diff.support import (
    DIGIT_INPUT,
    FLOAT_MODEL,
    INT8_MODEL,
    create_float_output,
    list_blamed_operators,
    narrow_output_range,
    transform_tensors,
)
from tests.support import MODELS, GraphBuilder, Q, constant_tensor, make_random_array, output_tensor


def test_tflite_and_circle_versions_are_identical():
    report = circlet.diff(INT8_MODEL, against=MODELS / "digits_i8.circle", samples=3)
    assert report.verdict.headline == "Identical in 9 tensors"


def test_changed_weights_are_blamed_on_their_layer():
    weights_index = read_model(FLOAT_MODEL).subgraphs[0].operators[1].inputs[1]

    def scale_weights(index, tensor):
        return Tensor.constant(tensor.name, tensor.data * 1.01) if index == weights_index else tensor

    report = circlet.diff(FLOAT_MODEL, DIGIT_INPUT, against=transform_tensors(FLOAT_MODEL, scale_weights))
    assert list_blamed_operators(report) == [1]


@pytest.mark.parametrize("is_float_first", [True, False])
def test_saturated_layer_ranks_first(is_float_first):
    float_model, saturated_model = MODELS / "digits_f32.circle", narrow_output_range(INT8_MODEL, 0)
    model, against = (float_model, saturated_model) if is_float_first else (saturated_model, float_model)
    report = circlet.diff(model, DIGIT_INPUT, against=against)
    worst, *others = report.blamed
    assert (worst.operator, worst.cause) == (0, "saturation") and "saturation" in report.verdict.headline
    assert all(layer.own.sqnr > worst.own.sqnr + 10 for layer in others)

    outputs = circlet.load(FLOAT_MODEL, "numpy").run(np.load(DIGIT_INPUT), keep=[worst.tensor])
    tensor = read_model(saturated_model).subgraphs[0].tensors[worst.tensor]
    range_max = (get_quantized_range(tensor)[1] - tensor.zero_point) * tensor.scale
    assert worst.saturated == pytest.approx((outputs.tensors[worst.tensor] > range_max).mean(), abs=0.01)


def test_error_from_ignored_scales_has_cause_arithmetic():
    report = circlet.diff(FLOAT_MODEL, DIGIT_INPUT, against=narrow_output_range(INT8_MODEL, 1))
    assert (report.blamed[0].kind, report.blamed[0].cause) == ("SPLIT", "arithmetic")  # SPLIT only copies


def test_calibrated_model_has_no_saturated_layer():
    report = circlet.diff(FLOAT_MODEL, DIGIT_INPUT, against=INT8_MODEL)
    assert report.is_lossy and not any(layer.saturated for layer in report.layers)
    assert report.outputs[0].errors.get_top_k_overlap(1) == 1


def test_saturated_layer_of_resnet8_ranks_first(zoo):
    saturated_model = narrow_output_range(zoo / "real/mlperf_resnet8_i8.tflite", 4)
    report = circlet.diff(zoo / "real/mlperf_resnet8_f32.tflite", against=saturated_model, samples=2)
    assert (report.verdict.operator, report.blamed[0].cause, len(report.layers)) == (4, "saturation", 17)


@pytest.mark.parametrize("name", ["mlperf_vww", "mlperf_toycar", "mnist_lstm"])
def test_every_tensor_of_zoo_model_pair_is_matched(zoo, name):
    report = circlet.diff(zoo / f"real/{name}_f32.tflite", against=zoo / f"real/{name}_i8.tflite")
    assert report.verdict.kind == "loss" and not report.notes


def test_weight_only_quantization_is_lossy(zoo):
    report = circlet.diff(zoo / "real/mlperf_toycar_dr.tflite", against=zoo / "real/mlperf_toycar_f32.tflite")
    assert report.is_lossy and report.ours == "mlperf_toycar_f32.tflite"


def test_unnamed_tensors_are_matched():
    unnamed_model = transform_tensors(INT8_MODEL, lambda index, tensor: replace(tensor, name=""))
    actual = circlet.diff(FLOAT_MODEL, DIGIT_INPUT, against=unnamed_model).to_dict()
    expected = circlet.diff(FLOAT_MODEL, DIGIT_INPUT, against=INT8_MODEL).to_dict()
    assert actual["layers"] == expected["layers"]


def test_parallel_branches_are_matched_by_weights_despite_swapped_names():
    left_weights, right_weights = (make_random_array((8, 8), seed=seed) for seed in (1, 2))
    float_graph, float_output = GraphBuilder(), create_float_output(1, 8)
    float_input = float_graph.input((1, 8))
    float_left, float_right = (
        float_graph.op(
            "FULLY_CONNECTED", [float_input, constant_tensor(weights)], replace(float_output, name=name)
        )
        for weights, name in [(left_weights, "dense_1"), (right_weights, "dense_2")]
    )
    float_relu = float_graph.op("RELU", [float_right], float_output)
    float_result = float_graph.op("SUB", [float_left, float_relu], float_output)
    float_model = float_graph.model([float_result])

    # The int8 version swaps the branches and their names, fuses the RELU, and converts at both ends.
    int8_graph, int8_output = GraphBuilder(), output_tensor("int8", Q(0.1), (1, 8))
    int8_input = int8_graph.op("QUANTIZE", [int8_graph.input((1, 8))], int8_output)
    int8_right, int8_left = (
        int8_graph.op(
            "FULLY_CONNECTED",
            [int8_input, constant_tensor(np.int8(weights * 30), Q(1 / 30))],
            replace(int8_output, name=name),
            fused_activation_function=activation,
        )
        for weights, name, activation in [
            (right_weights, "dense_1", "RELU"),
            (left_weights, "dense_2", "NONE"),
        ]
    )
    int8_result = int8_graph.op("SUB", [int8_left, int8_right], int8_output)
    int8_model = int8_graph.model([int8_graph.op("DEQUANTIZE", [int8_result], float_output)])

    assert match_tensors(float_model.subgraphs[0], int8_model.subgraphs[0]) == {
        float_input: int8_input,
        float_left: int8_left,
        float_relu: int8_right,
        float_result: int8_result,
    }


def test_reordered_outputs_are_matched():
    def build_model(*operator_names):
        graph = GraphBuilder()
        source = graph.input((4,))
        return graph.build([graph.op(name, [source], create_float_output(4)) for name in operator_names])

    assert circlet.diff(build_model("ABS", "NEG"), against=build_model("NEG", "ABS")).same


def test_unrelated_models_differ_in_outputs_or_are_rejected():
    def build_model(name, size):
        graph = GraphBuilder()
        return graph.build(
            [graph.op(name, [graph.input((size,))], output_tensor("float32", None, (size,), name))]
        )

    assert circlet.diff(build_model("ABS", 9), against=build_model("NEG", 9)).verdict.kind == "outputs"
    with pytest.raises(circlet.InputError, match=r"different input shapes: \[9\] and \[8\]"):
        circlet.diff(build_model("ABS", 9), against=build_model("ABS", 8))
