"""FULLY_CONNECTED with a `quant_spec`, which quantizes the input dynamically, block by block."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import circlet
from tests.support import (
    ENGINES,
    Q,
    assert_arrays_match,
    build_operator_model,
    constant_tensor,
    make_random_array,
    run_calls,
    run_reference,
)


def build_quant_spec_model(x, **entries):
    weights = constant_tensor(make_random_array((5, 96), "int2"), Q(np.linspace(0.1, 0.4, 5)), "int2")
    spec = bytes(flexbuffers.Dumps(entries))
    return build_operator_model(
        "FULLY_CONNECTED", [x, weights, constant_tensor(np.zeros(5, np.float32))], quant_spec=spec
    )


@pytest.mark.parametrize("spec", ["cint2_fp32_int4_e8m0_drq", "int2_fp32_int4_e8m0_drq"])
@pytest.mark.parametrize("dilation", [0, 1.0, 1.5])
@pytest.mark.parametrize("row_count", [1, 40])
def test_quant_spec_matches_reference(spec, dilation, row_count):
    # Each row's largest value is within a few ulps of a point at which the block's scale doubles.
    row_maxima = np.float32((7 + dilation) * 2.0 ** (np.arange(row_count) - 20))
    row_maxima = (row_maxima.view(np.int32) + np.arange(row_count, dtype=np.int32) % 5).view(np.float32)
    x = make_random_array((row_count, 96), "float32", 0, -1, 1) * row_maxima[:, None]
    x[:, 0], x[:, 32:64] = row_maxima, 0
    model, inputs = build_quant_spec_model(x, spec=spec, act_dilation=dilation)
    [expected] = run_reference(model, inputs)
    for engine in ENGINES:
        [[actual]] = run_calls(model, [inputs], engine)
        assert_arrays_match(actual / row_maxima[:, None], expected / row_maxima[:, None])


@pytest.mark.parametrize(
    "entries",
    [
        {"spec": "future_contract", "act_dilation": 0.5},
        {"spec": "int2_fp32_int4_e8m0_drq"},
        {"spec": "int2_fp32_int4_e8m0_drq", "act_dilation": -1.0},
        {"act_dilation": 0.5},
    ],
)
def test_unknown_or_malformed_quant_spec_is_unsupported(entries):
    model, _ = build_quant_spec_model(make_random_array((1, 96)), **entries)
    assert "quant_spec" in circlet.unsupported(model)[0]
