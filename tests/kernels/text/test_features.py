"""SKIP_GRAM and LSH_PROJECTION."""

import numpy as np
import pytest

import circlet
from circlet.errors import LimitError
from tests.support import build_operator_model, check_operator, constant_tensor, make_random_array


@pytest.mark.parametrize(
    "text",
    [b"The quick brown fox jumps over", b" lost a\tb  c\nd e ", b"  kept a b c", b" only", b"one", b""],
)
@pytest.mark.parametrize(
    ("ngram_size", "max_skip_size", "include_all_ngrams"),
    [(1, 0, False), (2, 0, True), (3, 2, False), (3, 1, True)],
)
def test_skip_gram_matches_reference(text, ngram_size, max_skip_size, include_all_ngrams):
    options = {
        "ngram_size": ngram_size,
        "max_skip_size": max_skip_size,
        "include_all_ngrams": include_all_ngrams,
    }
    check_operator("SKIP_GRAM", [np.array([text], object)], "string", **options)


def test_skip_gram_count_above_limit_is_rejected():
    sentence = np.array([b"word " * 200], object)
    model, inputs = build_operator_model("SKIP_GRAM", [sentence], "string", ngram_size=50, max_skip_size=100)
    with pytest.raises(LimitError, match="skip-grams"):
        circlet.load(model, engine="numpy").run(*inputs)


@pytest.mark.parametrize("item_byte_count", [1, 3, 4, 12, 13, 28, 29, 60, 61, 124, 125, 300])
def test_dense_lsh_projection_matches_reference_for_each_hash_input_length(item_byte_count):
    check_operator(
        "LSH_PROJECTION",
        [constant_tensor(make_random_array((4, 16))), make_random_array((3, item_byte_count), "uint8")],
        "int32",
        type="DENSE",
    )


@pytest.mark.parametrize("dtype", ["int32", "float32", "string"])
@pytest.mark.parametrize("bit_count", [5, 32])
def test_sparse_lsh_projection_matches_reference(dtype, bit_count):
    operands = [make_random_array((3, bit_count)), make_random_array((5, 2), dtype), make_random_array((5,))]
    check_operator("LSH_PROJECTION", operands, "int32", type="SPARSE")
