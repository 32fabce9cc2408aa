"""Random number operators, which reproduce the reference's generators."""

import numpy as np
import pytest

import circlet
from tests.support import (
    build_operator_model,
    check_operator,
    constant_tensor,
    make_random_array,
    output_tensor,
)


@pytest.mark.parametrize("name", ["RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL"])
@pytest.mark.parametrize(("shape", "seed", "seed2"), [((5, 6), 7, 0), ((2, 33), -3, 2**40 + 1)])
def test_seeded_random_floats_match_reference(name, shape, seed, seed2):
    check_operator(name, [constant_tensor(shape)], calls=3, seed=seed, seed2=seed2)


def test_generator_state_advances_when_shape_is_a_model_input():
    check_operator("RANDOM_UNIFORM", [np.array([3, 3], np.int32)], calls=3, seed=1, seed2=2)


def test_unseeded_output_differs_between_loads_and_calls():
    model, _ = build_operator_model("RANDOM_UNIFORM", [constant_tensor([8])])
    interpreters = [circlet.load(model, engine="numpy") for _ in range(2)]
    assert len({interpreter.run()[0].tobytes() for interpreter in interpreters * 2}) == 4


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_multinomial_matches_reference(dtype):
    logits = make_random_array((3, 9))
    logits[1, 2:5] = [-np.inf, np.inf, np.nan]
    check_operator("MULTINOMIAL", [logits, constant_tensor(13)], dtype, calls=3, seed=5, seed2=6)


@pytest.mark.parametrize("dtype", ["int32", "uint64"])
@pytest.mark.parametrize(
    ("algorithm", "state_size"), [("THREEFRY", 2), ("PHILOX", 2), ("PHILOX", 3), ("DEFAULT", 3)]
)
def test_rng_bit_generator_matches_reference(dtype, algorithm, state_size):
    state = np.array([0x123456789ABCDEF0, 2**32 - 2, 2**63 + 5], np.uint64)[:state_size]
    outputs = [output_tensor("uint64", shape=[state_size]), output_tensor(dtype, shape=(3, 5))]
    check_operator("STABLEHLO_RNG_BIT_GENERATOR", [state], outputs, algorithm=algorithm)
