"""FarmHash's Fingerprint64, vectorized over keys of equal length. All arithmetic wraps in uint64."""

import numpy as np

from circlet.ir import Array

_K0, _K1, _K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F


def _rotate_right(x: Array, bits: int) -> Array:
    return x >> bits | x << (64 - bits)


def _shift_mix(x: Array) -> Array:
    return x ^ x >> 47


def _hash_16_bytes(u: Array, v: Array, multiplier: Array | int) -> Array:
    return _shift_mix((v ^ _shift_mix((u ^ v) * multiplier)) * multiplier) * multiplier


def _fetch_words(keys: Array, start: int, size: int = 8) -> Array:
    """Read one little-endian integer from each key. A negative `start` is relative to the end."""
    return keys[:, start : start + size or None].copy().view(f"<u{size}")[:, 0].astype(np.uint64)


def _hash_32_bytes(block: Array, a: Array, b: Array) -> tuple[Array, Array]:
    w, x, y, z = (_fetch_words(block, start) for start in (0, 8, 16, 24))
    total = a + w + x + y
    return total + z, _rotate_right(b + a + w + z, 21) + _rotate_right(total, 44) + a + w


def _hash_long_keys(keys: Array) -> Array:
    length, zeros = keys.shape[1], np.zeros(len(keys), np.uint64)
    y = (zeros + 81) * _K1 + 113
    x, z = (zeros + 81) * _K2 + _fetch_words(keys, 0), _shift_mix(y * _K2 + 113) * _K2
    v = w = (zeros, zeros)
    multiplier, factor = zeros + _K1, 1
    for start in range(0, length, 64):
        block = keys[:, start : start + 64]
        if start + 64 >= length:  # the last block overlaps the previous one, and uses different constants
            block, multiplier, factor = keys[:, -64:], multiplier + ((z & 0xFF) << 1), 9
            first = w[0] + ((length - 1) & 63)
            v, w = (v[0] + first, v[1]), (v[0] + first + first, w[1])
        x = (_rotate_right(x + y + v[0] + _fetch_words(block, 8), 37) * multiplier) ^ (w[1] * factor)
        y = (
            _rotate_right(y + v[1] + _fetch_words(block, 48), 42) * multiplier
            + v[0] * factor
            + _fetch_words(block, 40)
        )
        z = _rotate_right(z + w[0], 33) * multiplier
        v, w = (
            _hash_32_bytes(block, v[1] * multiplier, x + w[0]),
            _hash_32_bytes(block[:, 32:], z + w[1], y + _fetch_words(block, 16)),
        )
        x, z = z, x
    low = _hash_16_bytes(v[0], w[0], multiplier) + _shift_mix(y) * _K0 + z
    return _hash_16_bytes(low, _hash_16_bytes(v[1], w[1], multiplier) + x, multiplier)


def compute_fingerprints(keys: Array) -> Array:
    """Hash uint8 keys[count, length] to uint64[count]. The length must be at least 4."""
    length = keys.shape[1]
    multiplier = _K2 + 2 * length
    if length > 64:
        return _hash_long_keys(keys)
    if length < 8:
        return _hash_16_bytes(length + (_fetch_words(keys, 0, 4) << 3), _fetch_words(keys, -4, 4), multiplier)
    if length <= 16:
        a, b = _fetch_words(keys, 0) + _K2, _fetch_words(keys, -8)
        return _hash_16_bytes(
            _rotate_right(b, 37) * multiplier + a, (_rotate_right(a, 25) + b) * multiplier, multiplier
        )

    def mix_words(a: Array, b: Array, c: Array, d: Array, salt: Array | int) -> tuple[Array, Array]:
        u = _rotate_right(a + b, 43) + _rotate_right(c, 30) + d
        return u, _hash_16_bytes(u, a + _rotate_right(b + salt, 18) + c, multiplier)

    a = _fetch_words(keys, 0) * (_K1 if length <= 32 else _K2)
    y, z = mix_words(
        a, _fetch_words(keys, 8), _fetch_words(keys, -8) * multiplier, _fetch_words(keys, -16) * _K2, _K2
    )
    if length <= 32:
        return z
    g, h = (y + _fetch_words(keys, -32)) * multiplier, (z + _fetch_words(keys, -24)) * multiplier
    return mix_words(_fetch_words(keys, 16) * multiplier, _fetch_words(keys, 24), g, h, a)[1]
