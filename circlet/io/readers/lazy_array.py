"""An array that is read from its file on demand."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from circlet.diagnostics import quote_name
from circlet.errors import InputError
from circlet.io.readers.errors import format_names
from circlet.ir import Array, DType, Shape
from circlet.limits import get_current_limits

_BLOCK_BYTES = 1 << 18


@dataclass(frozen=True)
class LazyArray:
    shape: Shape
    dtype: DType
    # Takes the row count of a block, or None to yield the entire array as one block.
    read_rows: Callable[[int | None], Iterator[Array]]
    has_declared_dtype: bool = True  # False for CSV and JSON, where `dtype` is inferred from the text

    @classmethod
    def from_array(cls, array: Array, has_declared_dtype: bool = True) -> LazyArray:
        return cls(array.shape, array.dtype, partial(slice_rows, array), has_declared_dtype)

    def read_all(self) -> Array:
        """Read the entire array, subject to the tensor_bytes limit."""
        byte_count = math.prod(self.shape) * self.dtype.itemsize
        get_current_limits().check("tensor_bytes", byte_count, "the array size")
        [array] = self.read_rows(None)
        return array

    def read_blocks(self) -> Iterator[Array]:
        """Yield slices of axis 0, each of at most _BLOCK_BYTES or else a single row."""
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        get_current_limits().check("tensor_bytes", row_bytes, "the sample size")
        return self.read_rows(max(1, _BLOCK_BYTES // max(row_bytes, 1)))


# The arrays of a file, by key. An array is validated only when it is opened, so unused ones may be invalid.
type ArrayOpeners = Mapping[str, Callable[[], LazyArray]]


def open_array(openers: ArrayOpeners, key: str) -> LazyArray:
    if key not in openers:
        raise InputError(f"no array named {quote_name(key)}; available: {format_names(list(openers))}")
    return openers[key]()


def slice_rows(array: Any, row_count: int | None) -> Iterator[Array]:
    """Implement `LazyArray.read_rows` for an object with NumPy indexing, such as an HDF5 dataset."""
    if row_count is None:
        yield np.asarray(array[...])
    else:
        yield from (array[start : start + row_count] for start in range(0, len(array), row_count))
