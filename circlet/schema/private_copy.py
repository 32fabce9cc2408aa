"""Maps a private copy of a large model file, whose pages need not stay resident after they are read.

A mapping of the file itself would expose a loaded model to later writes, and to SIGBUS after a truncation.
"""

import contextlib
import mmap
import os
import sys
from collections.abc import Iterator
from typing import BinaryIO

MIN_MAPPED_BYTES = 8 << 20
_CHUNK_BYTES = 4 << 20
_LARGE_FILE_DIRECTORY = "/var/tmp"  # /tmp is often a tmpfs, whose files occupy memory


class _PrivateMapping(mmap.mmap):
    """A read-only mapping, so that dropping its pages loses nothing. A caller's own mapping may be dirty."""


def map_private_copy(file: BinaryIO) -> memoryview | None:
    """Copy `file` from its start to a temporary file without a name, and map that.

    Return None if there is no writable temporary directory with enough space.
    """
    import shutil
    import tempfile

    is_default = sys.platform == "linux" and not os.environ.get("TMPDIR")
    try:
        with tempfile.TemporaryFile(dir=_LARGE_FILE_DIRECTORY if is_default else None) as copy:
            file.seek(0)
            shutil.copyfileobj(file, copy, 1 << 18)
            copy.flush()
            return memoryview(_PrivateMapping(copy.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError, ValueError:  # ValueError: the file has become empty
        return None


def release_pages(data: memoryview | None) -> None:
    """If `data` is a view of a private copy, remove all of the copy's pages from the resident set."""
    if data is not None and isinstance(data.obj, _PrivateMapping) and sys.platform != "win32":
        with contextlib.suppress(OSError):  # the process has locked its memory
            data.obj.madvise(mmap.MADV_DONTNEED)


def iterate_chunks(data: memoryview) -> Iterator[memoryview]:
    """Yield consecutive parts of `data`. Of a private copy, only one part is resident at a time."""
    for start in range(0, len(data), _CHUNK_BYTES):
        yield data[start : start + _CHUNK_BYTES]
        release_pages(data)
