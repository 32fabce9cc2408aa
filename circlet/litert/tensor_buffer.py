"""The counterpart of `ai_edge_litert.tensor_buffer`."""

from contextlib import suppress
from math import prod
from typing import Any, Self

import numpy as np

from circlet.codegen.abi import allocate_aligned
from circlet.codegen.runtime.resources import CacheBounds
from circlet.ir import Array, DType, Shape
from circlet.litert.errors import LiteRTRuntimeError, LiteRTValueError

_HOST_MEMORY_ALIGNMENT = 64
# `write` and `read` do not convert, so the omission of float64 catches a common mistake.
_TRANSFER_DTYPES = frozenset(map(np.dtype, ("float32", "float16", "int64", "int32", "int8", "uint8", "bool")))
_TRANSFER_ML_DTYPE_NAMES = ("bfloat16", "float8_e4m3fn", "float8_e5m2")  # names avoid importing ml_dtypes


def _check_dtype(dtype: Any, buffer_dtype: DType | None = None) -> DType:
    """Return `dtype` as a NumPy dtype, if LiteRT can transfer it or it is `buffer_dtype`."""
    with suppress(TypeError):
        result = np.dtype(dtype)
        if result in _TRANSFER_DTYPES or result is buffer_dtype or result.name in _TRANSFER_ML_DTYPE_NAMES:
            return result
    raise LiteRTValueError(f"Unsupported dtype: {dtype}")


def _check_array(data_array: object, buffer_dtype: DType | None = None) -> None:
    if not isinstance(data_array, np.ndarray):
        raise LiteRTValueError("data_array must be a NumPy array")
    _check_dtype(data_array.dtype, buffer_dtype)


def _get_bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


class TensorBuffer:
    """The memory of one input or output. A `CompiledModel` or `create_from_host_memory` creates one."""

    def __init__(self, array: Array, *, is_host_memory: bool = False) -> None:
        self._array: Array | None = array  # C-contiguous; None once destroyed
        self._is_host_memory = is_host_memory  # if so, the caller can write to it at any time
        self._cache_bounds: CacheBounds | None = None  # of the model that wrote the whole current content

    @classmethod
    def _allocate(cls, shape: Shape, dtype: DType) -> Self:
        memory = allocate_aligned(prod(shape) * dtype.itemsize)
        memory.fill(0)
        return cls(memory.view(dtype).reshape(shape))

    @classmethod
    def create_from_host_memory(cls, data_array: Array) -> Self:
        """Wrap `data_array` without a copy. As in LiteRT, one that is not aligned to 64 bytes is copied."""
        _check_array(data_array)
        if not data_array.flags.c_contiguous:
            raise LiteRTValueError("data_array must be C-contiguous for zero-copy host-memory binding")
        if data_array.ctypes.data % _HOST_MEMORY_ALIGNMENT == 0:
            return cls(data_array.view(np.ndarray), is_host_memory=True)
        buffer = cls._allocate(data_array.shape, data_array.dtype)
        buffer.write(data_array)
        return buffer

    def _get_array(self) -> Array:
        if self._array is None:
            raise LiteRTRuntimeError("TensorBuffer has been destroyed")
        return self._array

    def _begin_write(self, writer: CacheBounds | None = None) -> Array:
        """Return the array, and discard the bound on its magnitudes that a model may remember.

        `writer` belongs to the model that is about to write the array, if one is.
        """
        array = self._get_array()
        if not array.flags.writeable:
            raise LiteRTRuntimeError("the TensorBuffer wraps a read-only array")
        if self._cache_bounds:
            self._cache_bounds.forget_bounds([array])
        if writer and not self._is_host_memory:
            writer.track_array(array)
        self._cache_bounds = writer
        return array

    def write(self, data_array: Array) -> None:
        """Copy the bytes of `data_array` to the start of the buffer, without conversion."""
        array = self._begin_write()
        _check_array(data_array, array.dtype)
        if data_array.dtype == array.dtype and data_array.shape == array.shape:
            array[...] = data_array
        elif data_array.nbytes <= array.nbytes:
            _get_bytes(array)[: data_array.nbytes] = _get_bytes(np.ascontiguousarray(data_array))
        else:
            raise LiteRTRuntimeError(
                f"source buffer is larger than the tensor buffer: {data_array.nbytes} > {array.nbytes} bytes"
            )

    def read(self, num_elements: int, output_dtype: Any) -> Array:
        """Return a copy of the buffer's first bytes, as `num_elements` elements of `output_dtype`."""
        array = self._get_array()
        result = np.empty(num_elements, _check_dtype(output_dtype, array.dtype))
        if result.nbytes > array.nbytes:
            raise LiteRTRuntimeError(
                f"destination buffer is larger than the tensor buffer: {result.nbytes} > {array.nbytes} bytes"
            )
        result[...] = np.ndarray(result.shape, result.dtype, array)
        return result

    def get_tensor_details(self) -> dict[str, Any]:
        array = self._get_array()
        return {"dtype": array.dtype.name, "shape": list(array.shape)}

    def destroy(self) -> None:
        """Release the memory. Any later use of the buffer raises an error."""
        self._array = None
