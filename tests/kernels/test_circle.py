"""Operators that only circle has. No installable runtime has them all, so float64 formulas are the oracle."""

import numpy as np
import pytest

import circlet
from circlet.errors import RunError, UnsupportedError
from tests.kernels.checks import assert_operator_returns
from tests.kernels.operands import variable_tensor
from tests.support import (
    ENGINES,
    assert_arrays_match,
    build_operator_model,
    constant_tensor,
    make_random_array,
    run_calls,
)


def check_circle_operator(name, operands, expected, **options):
    assert_operator_returns(expected.astype(np.float32), name, operands, format="circle", **options)


def apply_rotary_embedding(x, sin, cos):
    first_half, second_half = np.split(x, 2, -1)
    return x * cos + np.concatenate([-second_half, first_half], -1) * sin


@pytest.mark.parametrize(
    ("shape", "axes", "gamma_shape"), [((2, 5, 6, 3), (1, 2), (3,)), ((2, 3, 9), 2, (3, 1))]
)
def test_instance_norm_matches_formula(shape, axes, gamma_shape):
    x, gamma, beta = make_random_array(shape) + 4, make_random_array((3,)), make_random_array((1,))
    normalized = (x - x.mean(axes, float, keepdims=True)) / np.sqrt(x.var(axes, float, keepdims=True) + 0.01)
    expected = np.maximum(normalized * gamma.reshape(gamma_shape) + beta, 0)
    check_circle_operator(
        "INSTANCE_NORM",
        [x, constant_tensor(gamma), constant_tensor(beta)],
        expected,
        epsilon=0.01,
        fused_activation_function="RELU",
    )


@pytest.mark.parametrize("with_beta", [False, True])
def test_rms_norm_matches_formula(with_beta):
    x = make_random_array((2, 3, 8))
    gamma = make_random_array((8,), seed=1)
    beta = make_random_array((8,), seed=2)
    expected = gamma * x / np.sqrt((x * x).mean(-1, float, keepdims=True) + 0.01) + beta * with_beta
    check_circle_operator(
        "RMS_NORM",
        [x, constant_tensor(gamma), constant_tensor(beta) if with_beta else None],
        expected,
        epsilon=0.01,
    )


def test_rope_rotates_each_position_by_its_own_angles():
    x, angles = make_random_array((1, 2, 5, 8)), make_random_array((1, 1, 5, 8))
    check_circle_operator(
        "ROPE", [x, np.sin(angles), np.cos(angles)], apply_rotary_embedding(x, np.sin(angles), np.cos(angles))
    )


@pytest.mark.parametrize("time_step_count", [1, 4])
def test_gru_matches_formula(time_step_count):
    x, initial_state = make_random_array((time_step_count, 1, 5)), make_random_array((1, 3))
    input_weights, recurrent_weights = make_random_array((9, 5)), make_random_array((9, 3))
    bias = make_random_array((9,))
    state = initial_state[0].astype(float)
    for features in x[:, 0]:
        input_terms = (input_weights @ features + bias).reshape(3, 3)
        recurrent_terms = (recurrent_weights @ state).reshape(3, 3)
        update_gate, reset_gate = 1 / (1 + np.exp(-input_terms[:2] - recurrent_terms[:2]))
        candidate = np.tanh(input_terms[2] + reset_gate * recurrent_terms[2])
        state = update_gate * state + (1 - update_gate) * candidate
    parameters = map(constant_tensor, (input_weights, bias, recurrent_weights))
    check_circle_operator(
        "GRU", [x, *parameters, None, constant_tensor(initial_state)], state.reshape(1, 1, 3)
    )


@pytest.mark.parametrize("engine", ENGINES)
def test_attention_decodes_incrementally_with_kv_cache(engine):
    weights = make_random_array((4, 8, 8))
    tokens, angles = make_random_array((3, 8)), make_random_array((3, 4))

    def make_inputs(time_step):
        mask = np.where(np.arange(3) <= time_step, 0, -np.inf).astype(np.float32)
        token, angle = tokens[time_step % 3], angles[time_step % 3]
        return [token.reshape(1, 1, 8), np.cos(angle), np.sin(angle), mask, np.int64([time_step])]

    x, cos, sin, mask, cache_index = make_inputs(0)
    caches = [variable_tensor((1, 3, 2, 4))] * 2
    operands = [x, *map(constant_tensor, weights), cos, sin, mask, *caches, cache_index]
    model, _ = build_operator_model("ATTENTION", operands, format="circle")
    outputs_by_call = run_calls(model, [make_inputs(time_step) for time_step in range(3)], engine)

    queries, keys, values = ((tokens.astype(float) @ matrix.T).reshape(3, 2, 4) for matrix in weights[:3])
    queries, keys = (
        apply_rotary_embedding(heads, np.sin(angles)[:, None], np.cos(angles)[:, None])
        for heads in (queries, keys)
    )
    for time_step, outputs in enumerate(outputs_by_call):
        scores = np.exp(np.einsum("hd,shd->hs", queries[time_step], keys[: time_step + 1]) / 2)
        context = np.einsum("hs,shd->hd", scores / scores.sum(1, keepdims=True), values[: time_step + 1])
        assert_arrays_match(outputs, [(weights[3] @ context.ravel()).astype(np.float32).reshape(1, 1, 8)])
    with pytest.raises(RunError, match="cache"):
        run_calls(model, [make_inputs(3)], engine)


@pytest.mark.parametrize("name", ["BCQ_FULLY_CONNECTED", "BCQ_GATHER", "RUN_MODEL"])
def test_undocumented_operator_is_unsupported(name):
    model, inputs = build_operator_model(name, [make_random_array((2, 2))], format="circle")
    with pytest.raises(UnsupportedError, match=name):
        circlet.load(model, engine="numpy").run(*inputs)
