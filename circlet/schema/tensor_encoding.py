"""Encodes and decodes the byte layout of each tensor type."""

import math
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from circlet.errors import ModelError, UnsupportedError

PACKED_BITS = {"int4": 4, "uint4": 4, "int2": 2}

# A GGML block is a float16 scale followed by 32 quantized values.
GGML_BLOCK_SIZE = 32
GGML_BLOCK_BYTES = {"ggml_q4_0": 18, "ggml_q8_0": 34}

_STRIP_BYTES = 64 << 10  # unpacking makes several passes over a strip, which stays in the L2 cache

_DECODED_DTYPES = {
    "int4": "int8",
    "uint4": "uint8",
    "int2": "int8",
    "ggml_q4_0": "int8",
    "ggml_q8_0": "int8",
    "string": "object",
    "variant": "object",
    "resource": "int32",
}
_ML_DTYPES = ("bfloat16", "float8_e4m3fn", "float8_e5m2")
_TYPES_WITHOUT_LAYOUT = ("mxfp4", "mxint8", "ggml_q4_1", "ggml_q8_1")


@cache
def get_numpy_dtype(type: str) -> np.dtype[Any]:
    """Return the dtype of the decoded values of a tensor type."""
    if type in _TYPES_WITHOUT_LAYOUT:
        raise UnsupportedError(f"the type {type.upper()} is not supported: its byte layout is not defined")
    if type in _ML_DTYPES:
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, type))
    return np.dtype(_DECODED_DTYPES.get(type, type))


def get_tensor_type(dtype: DTypeLike) -> str:
    """Return the tensor type that stores values of `dtype`."""
    dtype = np.dtype(dtype)
    return "string" if dtype.kind in "OSU" else dtype.name


def compute_encoded_size(type: str, count: int) -> int:
    """Return the encoded size of `count` values in bytes. For strings, this covers only the header."""
    if type in PACKED_BITS:
        return (count * PACKED_BITS[type] + 7) // 8
    if type in GGML_BLOCK_BYTES:
        return count // GGML_BLOCK_SIZE * GGML_BLOCK_BYTES[type]
    if type == "string":
        return 4 * (count + 2) if count else 0  # the int32 count, then count + 1 offsets
    return count * get_numpy_dtype(type).itemsize


def check_buffer(buffer: memoryview, type: str, count: int) -> None:
    """Raise a ModelError unless `count` values of `type` can be decoded from `buffer`."""
    if type == "variant":
        raise UnsupportedError("a constant of type VARIANT is not supported")
    min_bytes = compute_encoded_size(type, count)
    if len(buffer) < min_bytes:
        raise ModelError(
            f"the buffer has {len(buffer):,} bytes: expected {min_bytes:,} for {count:,} {type} values"
        )
    if type == "string" and count:
        header = np.frombuffer(buffer, "<i4", count + 2).astype(np.int64)
        if header[0] != count:
            raise ModelError(f"the buffer has {header[0]:,} strings: expected {count:,} from the shape")
        if header[1] < min_bytes or header[-1] > len(buffer) or (np.diff(header[1:]) < 0).any():
            raise ModelError("the offsets of the strings are decreasing or outside the buffer")


def decode_tensor(buffer: memoryview | bytes, type: str, shape: tuple[int, ...]) -> NDArray[Any]:
    """Decode `buffer`. The result is a view if the values need no conversion and are aligned."""
    count = math.prod(shape)
    check_buffer(memoryview(buffer), type, count)
    if count == 0:
        return np.empty(shape, get_numpy_dtype(type))
    raw = np.frombuffer(buffer, np.uint8, compute_encoded_size(type, count))
    values: NDArray[Any]
    if type == "string":
        values = np.empty(count, object)
        values[:] = [bytes(buffer[start:end]) for start, end in pairwise(raw.view("<i4")[1:].tolist())]
    elif type in PACKED_BITS:
        values = _unpack_bits(raw, PACKED_BITS[type], get_numpy_dtype(type))[:count]
    elif type == "ggml_q8_0":
        values = raw.reshape(-1, GGML_BLOCK_BYTES[type])[:, 2:].view(np.int8)
    elif type == "ggml_q4_0":
        # Byte i of a block stores element i in its low nibble and i + 16 in its high one, biased by 8.
        nibble_pairs = raw.reshape(-1, GGML_BLOCK_BYTES[type])[:, 2:]
        values = np.concatenate([nibble_pairs & 15, nibble_pairs >> 4], axis=1).view(np.int8) - np.int8(8)
    elif type == "bool":
        values = raw != 0
    else:
        values = raw.view(get_numpy_dtype(type))
    return np.require(values.reshape(shape), requirements=["C", "A"])


def _unpack_bits(raw: NDArray[np.uint8], bits: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Unpack sub-byte integers, low bits first. Shifting left and then right extends the sign."""
    words = np.empty(len(raw), f"<u{8 // bits}")  # a byte for each value
    for start in range(0, len(raw), _STRIP_BYTES):
        packed, strip = (
            raw[start : start + _STRIP_BYTES].astype(words.dtype),
            words[start : start + _STRIP_BYTES],
        )
        strip[:] = 0
        for lane in range(8 // bits):
            high_bits = 8 * lane + 8 - bits
            strip |= packed << (high_bits - bits * lane) & ((1 << bits) - 1) << high_bits
        np.right_shift(strip.view(dtype), 8 - bits, out=strip.view(dtype))
    return words.view(dtype)


def decode_ggml_scales(buffer: memoryview, type: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
    if not shape or shape[-1] % GGML_BLOCK_SIZE:
        raise ModelError(
            f"shape={list(shape)}: the last dimension of {type} must be a multiple of {GGML_BLOCK_SIZE}"
        )
    count = math.prod(shape)
    check_buffer(buffer, type, count)
    float16_view = np.frombuffer(buffer, "<f2", compute_encoded_size(type, count) // 2)
    scales = float16_view[:: GGML_BLOCK_BYTES[type] // 2].astype(np.float32)
    return scales.reshape(*shape[:-1], shape[-1] // GGML_BLOCK_SIZE)


def encode_tensor(values: NDArray[Any], type: str, block_scales: NDArray[np.float32] | None = None) -> bytes:
    """Encode `values`, inverting `decode_tensor`. GGML types interleave `block_scales` with them."""
    if type == "string":
        strings = [item.encode() if isinstance(item, str) else bytes(item) for item in values.flat]
        offsets = np.cumsum([compute_encoded_size(type, len(strings)) or 8, *map(len, strings)])
        return np.array([len(strings), *offsets], "<i4").tobytes() + b"".join(strings)
    flat_values = values.astype(get_numpy_dtype(type)).reshape(-1)
    if type in PACKED_BITS:
        bits = np.unpackbits(
            flat_values.view(np.uint8)[:, None], axis=1, count=PACKED_BITS[type], bitorder="little"
        )
        return np.packbits(bits, bitorder="little").tobytes()
    if type in GGML_BLOCK_BYTES:
        blocks: NDArray[Any] = flat_values.reshape(-1, GGML_BLOCK_SIZE).view(np.uint8)
        if type == "ggml_q4_0":
            blocks = (blocks[:, :16] + 8) | ((blocks[:, 16:] + 8) << 4)
        scales = np.array(block_scales, "<f2").reshape(-1, 1).view(np.uint8)
        return np.concatenate([scales, blocks], axis=1).tobytes()
    return flat_values.tobytes()
