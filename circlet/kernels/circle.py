"""Normalization and transformer operators that exist only in the circle format."""

import math

import numpy as np

from circlet.errors import UnsupportedError
from circlet.ir import Value, check_all, concat, constant, dense, exp, matmul, sqrt, where
from circlet.kernels.common.checks import require_integers, require_rank, require_shape
from circlet.kernels.common.fused_activation import apply_activation, get_fused_activation
from circlet.kernels.node import Node
from circlet.kernels.registry import kernel
from circlet.kernels.type_groups import FLOAT32


def _flatten_channel_parameter(op: Node, parameter: Value, channel_count: int, name: str) -> Value:
    op.require(
        parameter.size in (1, channel_count), f"{name}.size={parameter.size}: expected 1 or {channel_count}"
    )
    return parameter.reshape(parameter.size)


def _compute_inverse_rms(op: Node, x: Value, axes: tuple[int, ...]) -> Value:
    element_count = math.prod(x.shape[axis] for axis in axes)
    return 1 / sqrt((x * x).sum(axes, keepdims=True) / element_count + op.options.epsilon)


@kernel("INSTANCE_NORM", dtypes=FLOAT32)
def instance_norm(op: Node, x: Value, gamma: Value, beta: Value) -> Value:
    """Normalize each channel of each batch item. The layout is NHWC for rank 4 and NCW for rank 3."""
    op.require(x.rank in (3, 4), f"input.shape={list(x.shape)}: expected rank 3 or 4")
    axes, channel_count = ((1, 2), x.shape[3]) if x.rank == 4 else ((2,), x.shape[1])
    gamma = _flatten_channel_parameter(op, gamma, channel_count, "gamma")
    beta = _flatten_channel_parameter(op, beta, channel_count, "beta")
    if x.rank == 3:
        gamma, beta = gamma[:, None], beta[:, None]
    centered = x - x.sum(axes, keepdims=True) / math.prod(x.shape[axis] for axis in axes)
    normalized = centered * (_compute_inverse_rms(op, centered, axes) * gamma) + beta
    return apply_activation(normalized, get_fused_activation(op))


@kernel("RMS_NORM", dtypes=FLOAT32)
def rms_norm(op: Node, x: Value, gamma: Value, beta: Value | None = None) -> Value:
    normalized = x * _compute_inverse_rms(op, x, (x.normalize_axis(-1),))
    scaled = normalized * _flatten_channel_parameter(op, gamma, x.shape[-1], "gamma")
    return scaled if beta is None else scaled + _flatten_channel_parameter(op, beta, x.shape[-1], "beta")


def _apply_rotary_embedding(op: Node, x: Value, sin: Value, cos: Value) -> Value:
    """Rotate each pair (x[..., i], x[..., i + half]), as in GPT-NeoX."""
    half, remainder = divmod(x.shape[x.normalize_axis(-1)], 2)
    op.require(not remainder, f"input.shape={list(x.shape)}: expected an even last dimension")
    return x * cos.broadcast(x.shape) + concat([-x[..., half:], x[..., :half]], -1) * sin.broadcast(x.shape)


@kernel("ROPE", dtypes=FLOAT32)
def rope(op: Node, x: Value, sin: Value, cos: Value) -> Value:
    if op.options.mode != "GPT_NEOX":
        raise UnsupportedError(f"mode={op.options.mode} has no known definition; expected GPT_NEOX")
    return _apply_rotary_embedding(op, x, sin, cos)


@kernel("ATTENTION", dtypes=FLOAT32)
def attention(op: Node, x: Value, *rest: Value) -> Value:
    """Decode one token with a Llama attention layer. The caches are [1, cache_length, heads, head_size]."""
    op.require(len(rest) == 10, f"expected 11 inputs, got {1 + len(rest)}")
    *weights, cos, sin, mask, key_cache, value_cache, token_index = rest
    require_rank(op, key_cache, 4, "key_cache")
    require_integers(op, token_index, "position")
    _, cache_length, head_count, head_size = key_cache.shape
    hidden_size = head_count * head_size
    require_shape(op, x, (1, 1, hidden_size), "input")
    for name, cache in (("key_cache", key_cache), ("value_cache", value_cache)):
        require_shape(op, cache, (1, cache_length, head_count, head_size), name)
    for matrix in weights:
        require_shape(op, matrix, (hidden_size, hidden_size), "weights")

    query, key, value = (dense(x, matrix).reshape(head_count, head_size) for matrix in weights[:3])
    query = _apply_rotary_embedding(op, query, sin.reshape(head_size), cos.reshape(head_size))
    key = _apply_rotary_embedding(op, key, sin.reshape(head_size), cos.reshape(head_size))
    token_index = token_index.reshape().cast(np.int64)
    in_bounds = (token_index >= 0) & (token_index < cache_length)
    token_index = check_all(token_index, in_bounds, "position is outside the caches")
    is_current_token = constant(np.arange(cache_length, dtype=np.int64)).equal(token_index)[:, None, None]
    key_cache = where(is_current_token, key, key_cache)
    value_cache = where(is_current_token, value, value_cache)
    for input_index, cache in ((8, key_cache), (9, value_cache)):
        if op.get_input(input_index).is_variable:
            op.context.update_variable(input_index, cache)

    scores = (key_cache[0] * query).sum(2).transpose(1, 0) / math.sqrt(head_size) + mask.reshape(cache_length)
    exponentials = exp(scores - scores.max(1, keepdims=True))
    probabilities = exponentials / exponentials.sum(1, keepdims=True)
    head_outputs = matmul(probabilities[:, None], value_cache[0].transpose(1, 0, 2))
    return dense(head_outputs.reshape(*x.shape), weights[3])
