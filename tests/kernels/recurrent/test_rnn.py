"""RNN and its unidirectional and bidirectional sequence forms."""

import pytest

from tests.kernels.checks import assert_random_calls_match
from tests.kernels.operands import variable_tensor
from tests.kernels.recurrent.rnn_weights import WEIGHT_MODES, make_weights
from tests.support import (
    build_operator_model,
    make_random_array,
)


def make_direction_operands(dtype, seed):
    """Return the input weights, recurrent weights, bias and state of one direction."""
    bias = make_weights((9,), "float32", seed)
    return [
        make_weights((9, 6), dtype, seed + 1),
        make_weights((9, 9), dtype, seed + 2),
        bias,
        variable_tensor((2, 9)),
    ]


@pytest.mark.parametrize(("dtype", "asymmetric"), WEIGHT_MODES)
@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("RNN", (2, 6), {"fused_activation_function": "RELU"}),
        ("UNIDIRECTIONAL_SEQUENCE_RNN", (4, 2, 6), {"time_major": True, "fused_activation_function": "TANH"}),
        ("UNIDIRECTIONAL_SEQUENCE_RNN", (2, 4, 6), {"time_major": False}),
    ],
)
def test_rnn_matches_reference(name, shape, options, dtype, asymmetric):
    operands = [make_random_array(shape), *make_direction_operands(dtype, 0)]
    assert_random_calls_match(
        build_operator_model(name, operands, asymmetric_quantize_inputs=asymmetric, **options)[0]
    )


@pytest.mark.parametrize(
    ("dtype", "auxiliary_input", "merge_outputs", "time_major"),
    [
        ("float32", None, True, True),
        ("float32", "weighted", True, False),
        ("float32", "backward input", False, True),
        ("int8", None, False, False),
        ("int8", "weighted", True, False),
    ],
)
def test_bidirectional_rnn_matches_reference(dtype, auxiliary_input, merge_outputs, time_major):
    x = make_random_array((4, 2, 6) if time_major else (2, 4, 6))
    auxiliary_weights = [
        make_weights((9, 6), dtype, seed) if auxiliary_input == "weighted" else None for seed in (7, 8)
    ]
    model, _ = build_operator_model(
        "BIDIRECTIONAL_SEQUENCE_RNN",
        [
            x,
            *make_direction_operands(dtype, 0),
            *make_direction_operands(dtype, 3),
            x if auxiliary_input else None,
            *auxiliary_weights,
        ],
        ["float32"] * (1 if merge_outputs else 2),
        merge_outputs=merge_outputs,
        time_major=time_major,
        fused_activation_function="RELU",
    )
    assert_random_calls_match(model)
