from dataclasses import replace

import numpy as np
import pytest

import circlet
from circlet.errors import InputError, UnsupportedError
from circlet.schema import Tensor, read_model
from tests.kernels.recurrent.lstm_models import SEQUENCE_LSTM, build_float_lstm
from tests.support import (
    ENGINES,
    MODELS,
    GraphBuilder,
    Q,
    assert_arrays_match,
    build_operator_model,
    constant_tensor,
    make_random_array,
    output_tensor,
    run_reference,
)

DIGITS, DIGIT = MODELS / "digits_f32.tflite", np.load(MODELS / "digit.npy")
pytestmark = pytest.mark.parametrize("engine", ENGINES)


def assert_matches_finite_difference(gradient, function, point):
    """Compare with a float32 central difference in the gradient's direction, where the slope is largest."""
    delta = (gradient * (3e-4 / np.abs(gradient).max())).astype(np.float32)
    assert np.sum(gradient * delta) == pytest.approx(
        (function(point + delta) - function(point - delta)) / 2, rel=5e-3
    )


def get_last_layer_tensors(interpreter):
    """Return the tensor indices of the last layer's weights, bias and logits."""
    layer = interpreter.model.subgraphs[0].operators[-2]
    return *layer.inputs[1:], *layer.outputs


def test_input_gradient_matches_finite_difference_of_reference(engine):
    x, output_gradient = make_random_array(DIGIT.shape, low=0, high=1), make_random_array((1, 10))
    gradients = circlet.load(DIGITS, engine).gradients(x, output_gradient)
    assert list(gradients) == ["image"]
    assert_arrays_match(gradients.outputs, run_reference(DIGITS, [x]))
    assert_matches_finite_difference(
        gradients["image"], lambda point: np.sum(run_reference(DIGITS, [point])[0] * output_gradient), x
    )


def test_weight_gradients_match_finite_differences(engine):
    x, output_gradient = make_random_array(DIGIT.shape, low=0, high=1), make_random_array((1, 10))
    model = read_model(DIGITS)
    [graph] = model.subgraphs
    weights = [
        index for index, tensor in enumerate(graph.tensors) if tensor.is_constant and tensor.type == "float32"
    ]
    gradients = circlet.load(model, engine).gradients(x, output_gradient, weights)
    for index in weights:

        def compute_loss(values, index=index):
            tensors = (*graph.tensors[:index], Tensor.constant("new", values), *graph.tensors[index + 1 :])
            edited_model = replace(model, subgraphs=(replace(graph, tensors=tensors),))
            return np.sum(circlet.load(edited_model, "numpy").run(x)[0] * output_gradient)

        assert_matches_finite_difference(gradients[index], compute_loss, graph.tensors[index].data)


def test_fine_tuning_last_layer_lowers_loss(engine):
    interpreter, target = circlet.load(DIGITS, engine), np.eye(10)[[1]]
    *trained_indices, logits = get_last_layer_tensors(interpreter)
    weights = {index: interpreter.model.subgraphs[0].tensors[index].data for index in trained_indices}
    losses = []
    for _ in range(20):
        gradients = interpreter.gradients(
            DIGIT, lambda outputs: {logits: outputs[0] - target}, trained_indices, weights=weights
        )
        losses.append(-np.log(gradients.outputs[0][0, 1]))
        weights = {index: values - 0.005 * gradients[index] for index, values in weights.items()}
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < losses[0] / 10
    assert interpreter.run(DIGIT)[0].argmax() == 7  # the model's own weights are unchanged


def test_tensors_merged_by_lowering_have_separate_gradients(engine):
    graph = GraphBuilder()
    x = graph.input((2, 3), name="x")
    same = graph.op("RESHAPE", [x, constant_tensor([2, 3])], output_tensor("float32", name="same"))
    flat = graph.op("RESHAPE", [same, constant_tensor([6])], output_tensor("float32", name="flat"))
    restored = graph.op("RESHAPE", [flat, constant_tensor([2, 3])])
    interpreter = circlet.load(graph.build([graph.op("ADD", [restored, x])]), engine)
    gradients = interpreter.gradients(make_random_array((2, 3)), np.ones((2, 3)), ["x", "same", "flat"])
    shapes_and_values = [(gradient.shape, *np.unique(gradient)) for gradient in gradients.values()]
    assert shapes_and_values == [((2, 3), 2), ((2, 3), 1), ((6,), 1)]


def test_gradient_through_split_and_softmax_with_several_outputs(engine):
    graph = GraphBuilder()
    halves = graph.op(
        "SPLIT", [constant_tensor(np.int32(1)), graph.input((2, 6))], ["float32"] * 2, num_splits=2
    )
    interpreter = circlet.load(graph.build([graph.op("SOFTMAX", halves[:1], beta=1.0), halves[1]]), engine)
    x = make_random_array((2, 6))
    first_gradient = make_random_array((2, 3), seed=1)
    second_gradient = make_random_array((2, 3), seed=2)
    y = interpreter.run(x)[0]
    softmax_gradient = y * (first_gradient - (first_gradient * y).sum(1, keepdims=True))
    assert_arrays_match(
        [*interpreter.gradients([x], [first_gradient, second_gradient]).values()],
        [np.hstack([softmax_gradient, second_gradient])],
    )
    assert_arrays_match(
        [*interpreter.gradients([x], [None, second_gradient]).values()],
        [np.hstack([0 * first_gradient, second_gradient])],
    )


def test_float16_weights_have_gradient_at_dequantize_output(engine):
    graph, float16_weights = GraphBuilder(), make_random_array((3, 4), "float16")
    weights = graph.op("DEQUANTIZE", [constant_tensor(float16_weights)])
    interpreter = circlet.load(
        graph.build([graph.op("FULLY_CONNECTED", [graph.input((2, 4), name="x"), weights, None])]), engine
    )
    x, output_gradient = make_random_array((2, 4)), make_random_array((2, 3))
    assert_arrays_match(
        [*interpreter.gradients(x, output_gradient, ["x", weights]).values()],
        [output_gradient @ float16_weights, output_gradient.T @ x],
    )
    assert_arrays_match(
        interpreter.gradients(x, output_gradient, weights={weights: 2 * float16_weights})["x"],
        output_gradient @ (2 * float16_weights),
    )


def test_lstm_backpropagates_through_time_without_advancing_state(engine):
    interpreter = circlet.load(build_float_lstm(SEQUENCE_LSTM, "float", "peephole projection"), engine)
    x, output_gradient = make_random_array((5, 2, 7)), make_random_array((5, 2, 12))
    interpreter.run(x)
    state, [gradient] = interpreter.get_state(), interpreter.gradients(x, output_gradient).values()
    assert_arrays_match([*interpreter.get_state().values()], [*state.values()])

    def compute_loss_from_state(point):
        interpreter.set_state(state)
        return np.sum(interpreter.run(point)[0] * output_gradient)

    assert_matches_finite_difference(gradient, compute_loss_from_state, x)


def test_error_names_operator_without_gradient(engine):
    graph = GraphBuilder()
    x = graph.input((1, 4))
    rounded = graph.op("DEQUANTIZE", [graph.op("QUANTIZE", [x], output_tensor("int8", Q(0.1)))])
    interpreter = circlet.load(graph.build([rounded, graph.op("NEG", [x])]), engine)
    with pytest.raises(UnsupportedError, match=r"operator 0 \(QUANTIZE\).*no gradient"):
        interpreter.gradients(make_random_array((1, 4)), [np.ones((1, 4)), None])
    # The second output does not depend on QUANTIZE.
    [gradient] = interpreter.gradients(make_random_array((1, 4)), [None, np.ones((1, 4))]).values()
    assert gradient.tolist() == [[-1] * 4]


def test_dynamic_range_layers_have_no_gradient(engine):
    model, [x] = build_operator_model(
        "FULLY_CONNECTED",
        [make_random_array((1, 4)), constant_tensor(make_random_array((2, 4), "int8"), Q(0.1)), None],
    )
    with pytest.raises(UnsupportedError, match="FULLY_CONNECTED"):
        circlet.load(model, engine).gradients(x, np.ones((1, 2)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"output_gradients": np.ones(10)}, r"must have shape \[1, 10\]"),
        ({"output_gradients": {}}, "output_gradients is empty"),
        ({"output_gradients": "seven"}, "not an array of real numbers"),
        ({"wrt": "nothing"}, "no tensor"),
        ({"weights": {"image": DIGIT}}, "which is an input"),
        ({"weights": {"probabilities": np.ones(3)}}, "must have shape"),
    ],
)
def test_invalid_arguments_raise_input_error(engine, arguments, message):
    with pytest.raises(InputError, match=message):
        circlet.load(DIGITS, engine).gradients(DIGIT, **{"output_gradients": np.ones((1, 10)), **arguments})
