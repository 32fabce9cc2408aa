"""Operators that change a tensor's type."""

import numpy as np

from circlet.ir import Array, Value, call_host, where
from circlet.kernels.common.array_ops import promote_to_float32
from circlet.kernels.node import Node
from circlet.kernels.quantization.affine import get_quantized_range
from circlet.kernels.registry import kernel
from circlet.kernels.type_groups import ALL_TYPES, BOOL, COMPLEX_TYPES
from circlet.schema.tensor_encoding import PACKED_BITS

_CASTABLE_TYPES = ALL_TYPES - {"string"}
_BITCASTABLE_TYPES = _CASTABLE_TYPES.difference(PACKED_BITS)


@kernel("CAST", dtypes=_CASTABLE_TYPES)
def cast(op: Node, x: Value) -> Value:
    output_type = op.output.type
    op.require(output_type in _CASTABLE_TYPES, f"cannot cast to output type {output_type}")
    dtype, x = op.output.dtype, promote_to_float32(x)
    if x.dtype.kind == "c" and dtype.kind != "c":
        x = real(op, x)
    if output_type in PACKED_BITS:
        x = x.cast(np.float32).clamp(*get_quantized_range(op.output))
    if x.dtype.kind == "f" and dtype.kind in "iu":
        return where(x.equal(x), x, np.inf).cast(dtype)  # the reference converts NaN to the type's maximum
    if dtype.kind in "fV" and dtype.itemsize < 4:
        x = x.cast(np.float32)
    return x.cast(dtype)


@kernel("BITCAST", dtypes=_BITCASTABLE_TYPES, host=True)
def bitcast(op: Node, x: Value) -> Value:
    """Reinterpret the bits of `x`. A wider output type removes the last axis, and a narrower one adds one."""
    dtype = op.output.dtype
    op.require(op.output.type in _BITCASTABLE_TYPES - BOOL, f"cannot bitcast to output type {op.output.type}")
    if x.dtype == bool:
        x = x.cast(np.uint8)
    if dtype.itemsize == x.dtype.itemsize:
        return x.bitcast(dtype)
    if dtype.itemsize < x.dtype.itemsize:
        shape = (*x.shape, x.dtype.itemsize // dtype.itemsize)
    else:
        size_ratio, shape = dtype.itemsize // x.dtype.itemsize, x.shape[:-1]
        op.require(
            x.shape[-1:] == (size_ratio,),
            f"input.shape={list(x.shape)}: expected a last dimension of {size_ratio} for output type {dtype}",
        )
    return call_host(lambda values: values.flatten().view(dtype).reshape(shape), [x], [(shape, dtype)])[0]


@kernel("REAL", dtypes=COMPLEX_TYPES, host=True)
def real(op: Node, x: Value) -> Value:
    return x.cast(np.finfo(x.dtype).dtype)


def _copy_imaginary_part(values: Array) -> Array:
    return values.imag.copy()


@kernel("IMAG", "COMPLEX_ABS", dtypes=COMPLEX_TYPES, host=True)
def imag_or_complex_abs(op: Node, x: Value) -> Value:
    function = _copy_imaginary_part if op.name == "IMAG" else np.abs
    return call_host(function, [x], [(x.shape, np.finfo(x.dtype).dtype)], accepts_any_shape=True)[0]
