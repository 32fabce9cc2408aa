"""Packed weights are in load order, and give the same products."""

import numpy as np
import pytest

from circlet.codegen.plan.weight_packing import (
    PackContractionWeights,
    PanelLayout,
    interleave_int4_steps,
    pack_int4,
    select_scale_format,
    split_into_int8_terms,
)
from circlet.ir import constant


def test_packed_weights_are_in_load_order():
    filters = np.arange(3 * 6, dtype=np.int8).reshape(3, 1, 6)
    packed = PackContractionWeights(PanelLayout(3, 2, 1), 4, np.dtype(np.int8)).evaluate(filters)
    # The tail panel has outputs 1 and 2, and the last depth step is shifted back to inputs 2 to 5.
    assert packed.reshape(3, 2, 8).tolist() == [
        [[0, 1, 2, 3, 6, 7, 8, 9], [0, 0, 4, 5, 0, 0, 10, 11]],
        [[12, 13, 14, 15, 0, 0, 0, 0], [0, 0, 16, 17, 0, 0, 0, 0]],
        [[6, 7, 8, 9, 12, 13, 14, 15], [0, 0, 10, 11, 0, 0, 16, 17]],
    ]


@pytest.mark.parametrize(("step_depth", "dtype"), [(4, "int8"), (2, "int16"), (1, "float32")])
@pytest.mark.parametrize(("output_count", "lane_count"), [(1, 4), (5, 4), (37, 8), (64, 16)])
def test_packed_weights_give_the_matrix_product(step_depth, dtype, output_count, lane_count):
    rng, panels = np.random.default_rng(0), PanelLayout.create(output_count, lane_count)
    for depth in (1, 3, 4, 5, 11):
        filters = rng.integers(-128, 128, (output_count, 2, depth), np.int8)
        x = rng.integers(1, 99, (2, depth))
        packed = PackContractionWeights(panels, step_depth, np.dtype(dtype)).evaluate(filters)
        packed = packed.reshape(panels.panel_count, -1, lane_count, step_depth).astype(np.int64)
        starts = np.minimum(np.arange(0, depth, step_depth), max(depth - step_depth, 0))
        padded_x = np.pad(x, [(0, 0), (0, step_depth)], constant_values=7)  # must meet only zero weights
        loaded_x = np.array([tap[start : start + step_depth] for tap in padded_x for start in starts])
        sums, expected = np.einsum("psld,sd->pl", packed, loaded_x).ravel(), (filters * x).sum((1, 2))
        tail_size = panels.tail_count * lane_count
        assert sums[:output_count].tolist() == expected.tolist()
        assert sums[sums.size - tail_size :].tolist() == expected[output_count - tail_size :].tolist()


@pytest.mark.parametrize("step_depth", [1, 2, 4])
def test_int4_steps_share_bytes_in_pairs(step_depth):
    weights = np.random.default_rng(0).integers(-8, 8, (3, 64), np.int8)
    steps = (weights + 8).astype(np.uint8).reshape(3, -1, 2, step_depth)
    expected = (steps[:, :, 0] | steps[:, :, 1] << 4).reshape(3, 32)
    np.testing.assert_array_equal(
        interleave_int4_steps(pack_int4(weights), step_depth), expected, strict=True
    )


@pytest.mark.parametrize(
    ("scale", "expected"), [(3 * 2.0**-40, "bfloat16"), (1 + 2.0**-10, "float16"), (0.1, "float32")]
)
def test_scales_are_stored_in_the_narrowest_exact_format(scale, expected):
    assert select_scale_format(constant([[0.5, scale]], np.float32)) == expected


def test_int8_terms_sum_to_the_wide_weights():
    weights = np.arange(-255, 256, dtype=np.int16)
    terms = split_into_int8_terms(weights, np.dtype(np.int8))
    assert terms.dtype == np.int8
    assert terms.sum(0).tolist() == weights.tolist()
