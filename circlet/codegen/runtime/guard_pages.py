"""Allocation for CIRCLET_GUARD_PAGES: each buffer adjoins an inaccessible page, so overruns segfault."""

import ctypes
import mmap

import numpy as np

from circlet.codegen.integer_math import ceil_div
from circlet.codegen.options import GuardPageSide
from circlet.ir import Array

_POISON_BYTE = 0xFD
_PROT_NONE = 0


def allocate_guarded(byte_count: int, side: GuardPageSide) -> Array:
    """Return poisoned bytes whose start or end touches a guard page."""
    page_bytes = mmap.PAGESIZE
    accessible_bytes = ceil_div(byte_count, page_bytes) * page_bytes
    mapping = np.frombuffer(mmap.mmap(-1, accessible_bytes + 2 * page_bytes, mmap.MAP_PRIVATE), np.uint8)
    mapping[:] = _POISON_BYTE
    mprotect = ctypes.CDLL(None, use_errno=True).mprotect
    for offset in (0, page_bytes + accessible_bytes):
        if mprotect(ctypes.c_void_p(mapping.ctypes.data + offset), ctypes.c_size_t(page_bytes), _PROT_NONE):
            raise OSError(ctypes.get_errno(), "mprotect failed for a guard page")
    start = page_bytes if side == "start" else page_bytes + accessible_bytes - byte_count
    return mapping[start : start + byte_count]


def copy_to_guarded_memory(array: Array, side: GuardPageSide) -> Array:
    """Return a guarded copy of `array`. An object array, which kernels never access, is returned as it is."""
    if array.dtype.hasobject:
        return array
    copy = np.ndarray(array.shape, array.dtype, allocate_guarded(array.nbytes, side))
    copy[...] = array
    return copy
