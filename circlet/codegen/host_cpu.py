"""Detects the x86 features of the host through glibc, which is much faster to ask than LLVM is to load."""

import ctypes
import os
import sys
from functools import cache

# By LLVM's name: the leaf index, the register and the bit, from glibc's <bits/platform/x86.h>.
_FEATURE_BITS = {
    "fma": (0, 2, 12),
    "f16c": (0, 2, 29),
    "avx2": (1, 1, 5),
    "bmi2": (1, 1, 8),
    "avx512f": (1, 1, 16),
    "avx512dq": (1, 1, 17),
    "avx512bw": (1, 1, 30),
    "avx512vl": (1, 1, 31),
    "avx512vbmi": (1, 2, 1),
    "avx512vnni": (1, 2, 11),
    "avxvnni": (6, 0, 4),
}
_ACTIVE_REGISTERS_INDEX = 4  # after the raw CPUID registers: the features that the OS has enabled too


@cache
def read_glibc_x86_features() -> frozenset[str] | None:
    """Return the usable features that targets name, or None unless this is x86-64 with glibc 2.33+."""
    if sys.platform != "linux" or os.uname().machine != "x86_64":
        return None
    get_leaf = getattr(ctypes.CDLL(None), "__x86_get_cpuid_feature_leaf", None)
    if get_leaf is None:
        return None
    get_leaf.restype = ctypes.POINTER(ctypes.c_uint32)
    return frozenset(
        name
        for name, (leaf, register, bit) in _FEATURE_BITS.items()
        if get_leaf(leaf)[_ACTIVE_REGISTERS_INDEX + register] >> bit & 1
    )
