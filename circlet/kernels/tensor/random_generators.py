"""The reference's counter-based random number generators, in NumPy.

A `state` is uint64[3]: the key, the high half of the counter, and the low half of the counter.
"""

import numpy as np

from circlet.ir import Array

_MASK_32 = 0xFFFFFFFF


def generate_philox_words(state: Array, count: int) -> Array:
    """Return the next `count` 32-bit words of Philox 4x32-10, as uint64."""
    key, counter_high, counter_low = state
    counters = counter_low + np.arange(-(-count // 4), dtype=np.uint64)
    a, b, c, d = counters & _MASK_32, counters >> 32, counter_high & _MASK_32, counter_high >> 32
    for round_index in range(10):
        product_a, product_c = a * 0xD2511F53, c * 0xCD9E8D57
        key_low = (int(key) + round_index * 0x9E3779B9) & _MASK_32
        key_high = (int(key >> 32) + round_index * 0xBB67AE85) & _MASK_32
        a, b = (product_c >> 32) ^ b ^ key_low, product_c & _MASK_32
        c, d = (product_a >> 32) ^ d ^ key_high, product_a & _MASK_32
    return np.stack([a, b, c, d], 1).reshape(-1)[:count]


def generate_threefry_words(state: Array, count: int) -> Array:
    """Return the next `count` 32-bit words of Threefry 2x32-20. The counter's high half is unused."""
    key = state[:1].view(np.uint32)
    key_schedule = np.append(key, key[0] ^ key[1] ^ 0x1BD11BDA)
    counters = state[2] + np.arange(-(-count // 2), dtype=np.uint64)
    a, b = (counters.view(np.uint32).reshape(-1, 2) + key).T
    for injection in range(1, 6):  # the key is injected after every four rounds
        for rotation in (13, 15, 26, 6) if injection % 2 else (17, 29, 16, 24):
            a = a + b
            b = (b << rotation | b >> 32 - rotation) ^ a
        a, b = a + key_schedule[injection % 3], b + key_schedule[(injection + 1) % 3] + injection
    return np.stack([a, b], 1).reshape(-1)[:count]


def sample_uniform(state: Array, count: int) -> Array:
    """Return float32 samples in [0, 1), from the low 23 bits of Philox words."""
    return (generate_philox_words(state, count) & 0x7FFFFF).astype(np.float32) * np.float32(2.0**-23)


def sample_normal(state: Array, count: int) -> Array:
    """Return standard normal float32 samples, by the Box-Muller transform."""
    first, second = sample_uniform(state, count + count % 2).reshape(-1, 2).T
    radius = np.sqrt(-2 * np.log(np.maximum(first, np.float32(1e-7))))
    angle = (2 * np.pi * second.astype(np.float64)).astype(np.float32)
    return np.stack([np.sin(angle) * radius, np.cos(angle) * radius], 1).reshape(-1)[:count]
