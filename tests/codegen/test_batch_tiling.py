"""Batch tiling runs a sequence of kernels on a few batch items at a time."""

import numpy as np
import pytest

from circlet.ir import NumpyExecutable, matmul
from tests.codegen.support import compile_native, plan_function, trace_program

HEAD_COUNT = 6


def build_attention(q, k, v, mask):
    """Build an integer stand-in for attention, so that the engines agree exactly."""
    scores = matmul(q, k.transpose(0, 1, 3, 2)) + mask
    weights = scores - scores.sum(3, keepdims=True)
    return matmul(weights, v.cast(np.int32))


def make_attention_inputs(token_count, mask_shape):
    rng = np.random.default_rng(0)
    q, k, v = rng.integers(-9, 9, (3, 1, HEAD_COUNT, token_count, 8), np.int8)
    return q, k, v, rng.integers(-9, 9, mask_shape, np.int32)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("mask_shape", [(270,), (271, 271), (272,), (272, 272), (HEAD_COUNT, 1, 272)])
def test_tiled_attention_matches_numpy(mask_shape, threads):
    arrays = make_attention_inputs(mask_shape[-1], mask_shape)
    program = trace_program(build_attention, arrays)
    [actual], [expected] = compile_native(program, threads=threads)(arrays), NumpyExecutable(program)(arrays)
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_attention_heads_share_one_score_buffer():
    token_count = 272  # a multiple of the dot depth: a padding kernel would end the tiled region
    plan = plan_function(build_attention, *make_attention_inputs(token_count, token_count))
    assert plan.layout.arena_bytes < HEAD_COUNT * token_count * token_count * 4 / 2
