"""Affine indices through chains of views."""

import math

import numpy as np

from circlet.codegen.analysis.affine_index import AffineIndex
from circlet.ir import placeholder
from tests.codegen.support import plan_function


def evaluate_index(index, shape):
    return index.offset + np.tensordot(index.get_loop_strides(len(shape)), np.indices(shape), 1)


def apply_random_view(rng, value, array):
    """Apply the same transpose, slice, broadcast or reshape to `value` and to `array`."""
    kind = rng.integers(4)
    if kind == 0:
        axes = rng.permutation(array.ndim)
        return value.transpose(*axes), array.transpose(axes)
    if kind == 1:
        key = tuple(slice(int(rng.integers(n)), None, int(rng.choice([1, 1, 2, -1]))) for n in array.shape)
        return value[key], array[key]
    if kind == 2:
        return value.broadcast((2, *array.shape)), np.broadcast_to(array, (2, *array.shape))
    row_count = rng.choice([n for n in range(1, array.size + 1) if array.size % n == 0])
    return value.reshape(row_count, -1), array.reshape(row_count, -1)


def test_index_through_views_addresses_the_same_elements_as_numpy():
    rng, affine_count = np.random.default_rng(0), 0
    for _ in range(1000):
        shape = tuple(rng.integers(1, 7, rng.integers(1, 5)).tolist())
        source = value = placeholder(shape, np.int32)
        array = np.arange(math.prod(shape)).reshape(shape)
        for _ in range(4):
            value, array = apply_random_view(rng, value, array)
        index = AffineIndex.from_shape(value.shape)
        while index and value is not source:
            index, value = index.map_through_view(value), value.operands[0]
        if index:
            affine_count += 1
            np.testing.assert_array_equal(evaluate_index(index, array.shape), array)
    assert affine_count > 700


def test_index_that_carries_between_axes_is_not_affine():
    index = AffineIndex.from_shape((6,))
    assert index.apply_strides((2, 3), (3, 1)).get_loop_strides(1) == (1,)
    assert index.apply_strides((2, 3), (4, 1)) is None


def test_large_transpose_uses_square_tiles():
    plan = plan_function(lambda x: x.transpose(1, 0), np.empty((1024, 512), np.float32), target="avx512")
    [call] = plan.schedule.body
    assert (call.batch_count, call.kernel.tiling.tile) == (1, (16, 16))
