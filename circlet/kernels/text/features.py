"""SKIP_GRAM and LSH_PROJECTION, the feature extractors of small text models."""

import re
from collections.abc import Iterator

import numpy as np

from circlet.ir import Array, Value, call_host, constant
from circlet.kernels.common.checks import require_rank, require_shape
from circlet.kernels.node import Node
from circlet.kernels.registry import kernel
from circlet.kernels.text.farmhash import compute_fingerprints
from circlet.kernels.type_groups import FLOAT32
from circlet.limits import get_current_limits
from circlet.schema.tensor_encoding import encode_tensor

_STRING_OVERHEAD_BYTES = 64  # the memory of a Python bytes object, excluding its contents


def _generate_skip_grams(word_count: int, ngram_size: int, max_skip: int) -> Iterator[list[int]]:
    """Yield increasing lists of up to `ngram_size` word indices that skip at most `max_skip` words at a time.

    The traversal is post-order: an n-gram follows its extensions. The yielded list is reused.
    """
    ngram: list[int] = []
    stack = [iter(range(word_count))]
    while stack:
        index = next(stack[-1], None)
        if index is not None:
            ngram.append(index)
            stop = min(index + 2 + max_skip, word_count) if len(ngram) < ngram_size else 0
            stack.append(iter(range(index + 1, stop)))
            continue
        stack.pop()
        if ngram:
            yield ngram
            ngram.pop()


def _check_skip_gram_memory(words: list[bytes], ngram_size: int, max_skip: int) -> None:
    """Check the skip-grams against `tensor_bytes` by counting them: the count can be exponential."""
    counts_by_last_word, total_bytes = np.ones(len(words)), 0  # of the n-grams with the current length
    max_word_bytes, limits = max(map(len, words)) + 1, get_current_limits()
    window_starts = np.maximum(np.arange(len(words)) - max(max_skip + 1, 0), 0)
    for length in range(1, ngram_size + 1):
        total_bytes += int(counts_by_last_word.sum()) * (_STRING_OVERHEAD_BYTES + length * max_word_bytes)
        limits.check("tensor_bytes", total_bytes, "the size of the skip-grams")
        prefix_sums = np.append(0, counts_by_last_word.cumsum())
        counts_by_last_word = prefix_sums[:-1] - prefix_sums[window_starts]


@kernel("SKIP_GRAM", dtypes={"string"}, host=True)
def skip_gram(op: Node, text: Value) -> list[Value]:
    ngram_size, max_skip = op.options.ngram_size, op.options.max_skip_size
    include_shorter = op.options.include_all_ngrams
    op.require(ngram_size > 0, f"ngram_size={ngram_size}: expected a positive value")
    op.require(text.size, "input is empty: expected a string")

    def extract_skip_grams(strings: Array) -> list[Array]:
        sentence = strings.flat[0]
        # As in the reference, a word after exactly one leading space is dropped, unless it ends the string.
        words = re.sub(rb"^\s\S+\s", b"", sentence).split() if re.search(rb"\s", sentence[1:]) else [sentence]
        if not sentence or len(words) < ngram_size:
            return [np.empty(0, object)]
        _check_skip_gram_memory(words, ngram_size, max_skip)
        ngrams = [
            b" ".join(words[index] for index in indices)
            for indices in _generate_skip_grams(len(words), ngram_size, max_skip)
            if include_shorter or len(indices) == ngram_size
        ]
        return [np.array(ngrams, object)]

    return op.context.call_dynamic(extract_skip_grams, text)


@kernel("LSH_PROJECTION", dtypes=FLOAT32, host=True)
def lsh_projection(op: Node, seeds: Value, x: Value, weights: Value | None = None) -> Value:
    """Compute one bit per seed: the sign of the weighted sum of fingerprint(seed, item) over the items."""
    require_rank(op, seeds, 2, "seeds")
    hash_count, bit_count = seeds.shape
    op.require(bit_count <= 32, f"seeds.shape={list(seeds.shape)}: expected at most 32 bits per hash")
    op.require(x.rank and x.shape[0], f"input.shape={list(x.shape)}: expected at least one item")
    op.require(op.options.type in ("SPARSE", "DENSE"), f"type={op.options.type}: expected SPARSE or DENSE")
    item_count = x.shape[0]
    if weights is None:
        weights = constant(1, np.float32).broadcast([item_count])
    require_shape(op, weights, [item_count], "weights")

    def compute_sign_bits(seed_values: Array, items: Array, weight_values: Array) -> Array:
        # The reference splits the serialized tensor into items of equal size, even for strings.
        data = np.frombuffer(encode_tensor(items, op.get_input(1).type, None), np.uint8)
        item_bytes = data.size // item_count
        keys = np.empty((item_count, 4 + item_bytes), np.uint8)
        keys[:, 4:] = data[: item_count * item_bytes].reshape(item_count, item_bytes)
        bits = []
        for seed in seed_values.astype("<f4").reshape(-1, 1):
            keys[:, :4] = seed.view(np.uint8)
            terms = compute_fingerprints(keys).view(np.int64) * weight_values.astype(float)
            bits.append(terms.cumsum()[-1] > 0)  # unlike sum, cumsum adds sequentially
        return np.reshape(bits, (hash_count, bit_count))

    [sign_bits] = call_host(compute_sign_bits, [seeds, x, weights], [(seeds.shape, np.int32)])
    if op.options.type == "DENSE":
        return sign_bits.reshape(seeds.size)
    offsets = (np.arange(hash_count) << bit_count % 32).astype(np.int32)
    return (sign_bits << np.arange(bit_count, dtype=np.int32)[::-1]).sum(1) + offsets
