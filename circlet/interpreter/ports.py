"""Describes an input or an output of a model, and validates and converts a caller's value for it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from circlet.diagnostics import quote_name
from circlet.errors import InputError
from circlet.interpreter.quantization import Converter, evaluate_formula
from circlet.ir import Array, DType, Shape
from circlet.kernels.quantization.affine import dequantize, get_quantized_range, quantize
from circlet.schema import Quantization, Tensor
from circlet.schema.tensor_encoding import PACKED_BITS


@dataclass(frozen=True, eq=False)
class Port:
    """An input or an output."""

    name: str
    index: int  # of the tensor in its subgraph
    tensor: Tensor = field(repr=False)

    @property
    def shape(self) -> Shape:
        """The shape stored in the model, where a dynamic dimension is usually 1."""
        return self.tensor.shape

    @cached_property
    def shape_signature(self) -> Shape:
        """`shape`, with -1 for each dynamic dimension."""
        signature = self.tensor.shape_signature
        if not signature or len(signature) != len(self.shape):
            return self.shape
        return tuple(
            -1 if declared < 0 else size for declared, size in zip(signature, self.shape, strict=True)
        )

    @cached_property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @cached_property
    def quantization(self) -> Quantization | None:
        """The tensor's quantization, or None unless it is an integer tensor with a nonzero scale."""
        quantization = self.tensor.quantization
        return (
            quantization if quantization and self.dtype.kind in "iu" and quantization.scales.any() else None
        )

    def __repr__(self) -> str:
        return f"Port({quote_name(self.name)}, {self.format_type()})"

    def format_type(self) -> str:
        """Format the type and the shape signature, as in "float32[?, 2]"."""
        sizes = ("?" if size < 0 else str(size) for size in self.shape_signature)
        return f"{self.tensor.type}[{', '.join(sizes)}]"

    def accepts_shape(self, shape: Shape) -> bool:
        """Return whether `shape` matches the port's shape in every static dimension."""
        signature = self.shape_signature
        return shape == signature or (
            len(shape) == len(signature)
            and all(expected in (-1, actual) for expected, actual in zip(signature, shape, strict=True))
        )

    def coerce_input(
        self, value: Any, allow_any_shape: bool = False, converter: Converter = evaluate_formula
    ) -> Array:
        """Return `value` as an array of the port's dtype. Floats are quantized; a lossy cast is an error."""
        try:
            array = np.asarray(value)
        except (TypeError, ValueError) as error:
            raise InputError(f"input {quote_name(self.name)} is not an array: {error}") from None
        if not (allow_any_shape or self.accepts_shape(array.shape)):
            is_batch = self.shape[:1] == (1,) and array.shape[1:] == self.shape[1:] and array.ndim > 0
            raise self._make_mismatch_error(array, "; use run_many for several samples" if is_batch else "")
        if self.dtype.kind == "O":
            # Convert `value` again, because an "S" array drops the trailing zeros of bytes.
            return self._encode_strings(np.array(value, object) if array.dtype.kind in "SU" else array)
        if array.dtype != self.dtype:
            array = self._convert_dtype(array, _is_untyped(value), converter)
        if self.tensor.type in PACKED_BITS:
            self._check_range(array)
        return array

    def _make_mismatch_error(self, array: Array, hint: str = "") -> InputError:
        actual = f"{array.dtype.name}{list(array.shape)}"
        return InputError(
            f"input {quote_name(self.name)} must be {self.format_type()}, but is {actual}{hint}"
        )

    def _convert_dtype(self, array: Array, is_untyped: bool, converter: Converter) -> Array:
        source_kind, target_kind = array.dtype.kind, self.dtype.kind
        if not array.dtype.isnative and array.dtype.newbyteorder() == self.dtype:
            return array.astype(self.dtype)
        if self.quantization:
            if source_kind != "f":
                hint = f"; pass quantized {self.dtype} values, or floats to be quantized"
                raise self._make_mismatch_error(array, hint)
            return self.quantize(array, converter)
        if is_untyped and (array.size == 0 or (source_kind in "iu" and target_kind in "iu")):
            self._check_range(array)
            return array.astype(self.dtype)
        # The kind of bfloat16 is "V".
        if is_untyped and ((source_kind in "iuf" and target_kind in "fcV") or source_kind == target_kind):
            with np.errstate(over="ignore"):
                return array.astype(self.dtype)
        raise self._make_mismatch_error(array)

    def _check_range(self, array: Array) -> None:
        if array.size:
            minimum, maximum = get_quantized_range(self.tensor)
            if int(array.min()) < minimum or int(array.max()) > maximum:
                raise InputError(
                    f"input {quote_name(self.name)} has a value outside {self.tensor.type}: "
                    f"expected [{minimum}, {maximum}], got [{array.min()}, {array.max()}]"
                )

    def _encode_strings(self, array: Array) -> Array:
        """Return an object array of `bytes`. A `str` is encoded as UTF-8."""
        if not all(isinstance(item, str | bytes) for item in array.flat):
            raise self._make_mismatch_error(array, "; pass str or bytes")
        strings = np.empty(array.size, object)
        try:
            strings[:] = [item.encode() if isinstance(item, str) else bytes(item) for item in array.flat]
        except UnicodeEncodeError as error:
            raise InputError(f"input {quote_name(self.name)} cannot be encoded as UTF-8: {error}") from None
        return strings.reshape(array.shape)

    def quantize(self, real: Array, converter: Converter = evaluate_formula) -> Array:
        """Quantize `real` with the rounding of QUANTIZE. A value that is out of range saturates."""
        if real.dtype != np.float32:
            with np.errstate(over="ignore"):
                real = real.astype(np.float32)
        if np.isnan(real).any():
            raise InputError(
                f"input {quote_name(self.name)} has a NaN, which cannot be quantized to {self.tensor.type}"
            )
        return converter(quantize, self.tensor, real)

    def dequantize(self, quantized: Array, converter: Converter = evaluate_formula) -> Array:
        """Return the float32 values of `quantized`, or `quantized` itself if the port is not quantized."""
        return converter(dequantize, self.tensor, quantized) if self.quantization else quantized


def accepts_any_value_of_dtype(tensor: Tensor) -> bool:
    """Return whether an array of the tensor's dtype is valid without a check of its elements.

    That is false for strings, whose dtype is `object`, and for types narrower than their dtype, like int4.
    """
    return tensor.dtype.kind != "O" and tensor.type not in PACKED_BITS


def _is_untyped(value: Any) -> bool:
    """Return whether `value` consists of Python numbers, which have no dtype."""
    if isinstance(value, list | tuple):
        return all(map(_is_untyped, value))
    return type(value) in (bool, int, float, complex, range)
