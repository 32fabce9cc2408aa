"""Returns freed memory to the operating system."""

import ctypes
import sys


def trim_heap() -> None:
    """Release the free pages of glibc's heap, which keeps temporary arrays of up to 32 MiB resident."""
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(ctypes.c_size_t(0))
