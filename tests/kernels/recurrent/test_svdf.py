"""SVDF."""

import numpy as np
import pytest

import circlet
from circlet.errors import ModelError
from tests.kernels.checks import assert_outputs_vary, assert_random_calls_match
from tests.kernels.operands import variable_tensor
from tests.kernels.recurrent.rnn_weights import WEIGHT_MODES, make_weights
from tests.support import (
    Q,
    build_operator_model,
    constant_tensor,
    input_tensor,
    make_random_array,
    output_tensor,
)


def build_float_svdf(dtype="float32", rank=2, memory_size=5, has_bias=True, **options):
    operands = [
        make_random_array((2, 7)),
        make_weights((12, 7), dtype, 1),
        make_weights((12, memory_size), dtype, 2),
        make_weights((12 // rank,), "float32", 3) if has_bias else None,
        variable_tensor((2, 12 * memory_size)),
    ]
    return build_operator_model("SVDF", operands, rank=rank, **options)[0]


@pytest.mark.parametrize(("dtype", "asymmetric"), WEIGHT_MODES)
@pytest.mark.parametrize(
    ("rank", "memory_size", "has_bias", "activation"), [(1, 1, False, "NONE"), (3, 5, True, "RELU")]
)
def test_svdf_matches_reference(dtype, asymmetric, rank, memory_size, has_bias, activation):
    options = {"fused_activation_function": activation, "asymmetric_quantize_inputs": asymmetric}
    assert_random_calls_match(build_float_svdf(dtype, rank, memory_size, has_bias, **options), 8)


@pytest.mark.parametrize(("arithmetic", "dtype"), [("litert", "int16"), ("tflm", "int16"), ("tflm", "int8")])
@pytest.mark.parametrize("rank", [1, 2])
def test_integer_svdf_is_bit_exact(arithmetic, dtype, rank):
    state_quantization, time_weight_quantization = (
        (Q(0.0001), Q(0.0007)) if dtype == "int16" else (Q(0.021, 9), Q(0.005))
    )
    operands = [
        input_tensor(make_random_array((2, 7), "int8"), Q(0.02, -5)),
        make_weights((12, 7), "int8", 1),
        constant_tensor(
            make_random_array((12, 5), dtype, 2, *((-999, 999) if dtype == "int16" else (-127, 127))),
            time_weight_quantization,
        ),
        constant_tensor(
            make_random_array((12 // rank,), "int32"),
            Q(state_quantization.scales * time_weight_quantization.scales),
        ),
        variable_tensor((2, 60), dtype, state_quantization),
    ]
    output = output_tensor("int8", Q(0.023, 3), (2, 12 // rank))
    model, _ = build_operator_model("SVDF", operands, output, rank=rank, fused_activation_function="RELU")
    assert_outputs_vary(assert_random_calls_match(model, 100, arithmetic))


def test_svdf_rejects_filter_count_not_divisible_by_rank():
    with pytest.raises(ModelError, match="rank=5"):
        circlet.load(build_float_svdf(rank=5), engine="numpy").run(np.zeros((2, 7), np.float32))
