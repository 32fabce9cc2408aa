"""Small index, shape and dtype helpers on top of the IR."""

import numpy as np
from numpy.typing import DTypeLike

from circlet.ir import Array, IndexRange, Value, arange, as_value, constant
from circlet.ir.symbolic import is_symbolic
from circlet.kernels.common.checks import check_tensor_size


def make_indices(count: int, dtype: DTypeLike = np.int32) -> Array:
    """Return `np.arange(count)` after checking its size against the limits."""
    check_tensor_size((count,), dtype)
    return np.arange(count, dtype=dtype)


def make_index_vector(count: int, dtype: DTypeLike = np.int32) -> Value:
    """Return 0..count-1 as a value. `count` may be symbolic."""
    return arange(count).cast(dtype) if is_symbolic(count) else constant(make_indices(count, dtype))


def make_scalar(size: int, dtype: DTypeLike) -> Value:
    """Return `size`, which may be symbolic, cast to `dtype`."""
    return as_value(size, np.dtype(np.int64)).cast(dtype)


def reshape_for_axis(vector: Value, axis: int, rank: int) -> Value:
    """Reshape `vector` to broadcast along `axis` of a tensor of rank `rank`."""
    return vector.reshape(vector.size, *[1] * (rank - axis - 1))


def insert_axis(x: Value, axis: int) -> Value:
    """Insert a dimension of size 1. `axis` is its index in the result, as in `np.expand_dims`."""
    axis = x[None].normalize_axis(axis)
    return x.reshape(*x.shape[:axis], 1, *x.shape[axis:])


def select_axis_range(x: Value, axis: int, indices: range | IndexRange) -> Value:
    """Select `indices` along `axis`, and keep the other axes in full."""
    ranges: list[range | IndexRange] = [IndexRange(0, size) for size in x.shape]
    ranges[axis] = indices
    return x.select_ranges(ranges)


def promote_to_float32(x: Value) -> Value:
    """Cast floats narrower than float32 to float32, and return other types unchanged."""
    return x.cast(np.float32) if x.dtype.kind in "fV" and x.dtype.itemsize < 4 else x


def saturate_to_int16(x: Value) -> Value:
    """Clamp `x` to the int16 range without changing its dtype."""
    return x.clamp(-32768, 32767)
