"""Random operators. With the same seeds, they use the same random streams as the reference."""

import math
import os

import numpy as np

from circlet.ir import Array, Value, call_host, concat, constant
from circlet.kernels.common.checks import require_output_count, require_output_type, require_rank
from circlet.kernels.common.operands import read_sizes
from circlet.kernels.node import Node
from circlet.kernels.registry import ConstantOperand, kernel
from circlet.kernels.tensor.random_generators import (
    generate_philox_words,
    generate_threefry_words,
    sample_normal,
    sample_uniform,
)
from circlet.kernels.type_groups import FLOAT32, INDEX_TYPES


def _advance_generator(op: Node, blocks_per_call: int) -> Value:
    """Return the Philox state for this call, and advance the stored counter by `blocks_per_call`.

    If both seeds are zero, the operating system provides them.
    """
    seeds = np.array([op.options.seed, op.options.seed2], np.int64)
    seeds = seeds.astype(np.int32).astype(np.uint64)  # the reference truncates each seed to 32 bits
    if not seeds.any():
        seeds = np.frombuffer(os.urandom(16), np.uint64)
    state = op.context.read_state("stream", np.append(seeds, np.uint64(0)))
    op.context.write_state("stream", state + constant([0, 0, blocks_per_call % 2**64], np.uint64))
    return state


@kernel("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", dtypes=FLOAT32, keyed_on=None, host=True)
def random_uniform_or_normal(op: Node, shape: ConstantOperand) -> list[Value]:
    output_shape = read_sizes(op, shape, "shape")
    count = math.prod(output_shape)
    sample_distribution = sample_uniform if op.name == "RANDOM_UNIFORM" else sample_normal

    def draw_samples(state: Array) -> Array:
        return sample_distribution(state, count).reshape(output_shape)

    return call_host(draw_samples, [_advance_generator(op, -(-count // 4))], [(output_shape, np.float32)])


@kernel("MULTINOMIAL", dtypes=FLOAT32, host=True)
def multinomial(op: Node, logits: Value, num_samples: ConstantOperand) -> list[Value]:
    require_rank(op, logits, 2, "logits")
    batch_size, class_count = logits.shape
    [sample_count] = read_sizes(op, num_samples, "num_samples", 1)
    op.require(class_count > 0, f"logits.shape={list(logits.shape)}: expected at least one class")
    require_output_type(op, INDEX_TYPES)
    output_shape = batch_size, sample_count

    def draw_samples(state: Array, logits: Array) -> Array:
        high, low = generate_philox_words(state, 2 * batch_size * sample_count).reshape(-1, 2).T
        uniform = (((high & 0xFFFFF) << 32 | low) * 2.0**-52).reshape(output_shape)
        logits = np.where(np.isfinite(logits), logits, -np.inf).astype(np.float64)
        cdfs = np.nan_to_num(np.exp(logits - logits.max(1, keepdims=True))).cumsum(1)  # not normalized
        samples = [
            np.searchsorted(cdf, row * cdf[-1], "right") for cdf, row in zip(cdfs, uniform, strict=True)
        ]
        return np.reshape(samples, output_shape)

    # The reference skips far more blocks than it consumes.
    state = _advance_generator(op, batch_size * -(-sample_count // 4) * 4 * 512)
    return call_host(draw_samples, [state, logits], [(output_shape, op.output.dtype)])


@kernel("STABLEHLO_RNG_BIT_GENERATOR", dtypes={"uint64"}, host=True)
def stablehlo_rng_bit_generator(op: Node, state: Value) -> list[Value]:
    """Return the next state and random bits.

    `state` is (key, low counter half, high counter half). Without a high half, the key is used for it.
    """
    is_threefry = op.options.algorithm == "THREEFRY"
    op.require(
        state.shape == (2,) or (state.shape == (3,) and not is_threefry),
        f"state.shape={list(state.shape)}: expected {'[2]' if is_threefry else '[2] or [3]'}",
    )
    require_output_count(op, 2)
    require_output_type(op, INDEX_TYPES | {"uint32", "uint64"}, 1)
    shape, dtype = op.outputs[1].shape, op.outputs[1].dtype
    word_count = op.outputs[1].size * dtype.itemsize // 4
    generate_words = generate_threefry_words if is_threefry else generate_philox_words

    def generate_bits(generator_state: Array) -> Array:
        return generate_words(generator_state, word_count).astype(np.uint32).view(dtype).reshape(shape)

    generator_state = concat([state[:1], state[2:] if state.size == 3 else state[:1], state[1:2]], 0)
    [bits] = call_host(generate_bits, [generator_state], [(shape, dtype)])
    block_count = -(-word_count // (2 if is_threefry else 4))
    return [state + constant([0, block_count, 0][: state.size], np.uint64), bits]
