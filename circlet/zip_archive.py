"""Reads the entries of an untrusted zip archive. Import it on demand: `zipfile` slows start-up."""

import zipfile
import zlib
from typing import IO

from circlet.diagnostics import quote_name

# What `zipfile` raises for a corrupt archive.
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, OSError, EOFError, ValueError, RuntimeError, OverflowError)


def open_entry(
    archive: zipfile.ZipFile, entry: zipfile.ZipInfo, error_type: type[Exception] = ValueError
) -> IO[bytes]:
    """Raise `error_type` unless `entry` is stored or deflated.

    Only for those methods does `zipfile` bound the output of one decompression call.
    """
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise error_type(
            f"{quote_name(entry.filename)} uses zip compression method {entry.compress_type}: "
            "expected stored or deflate"
        )
    return archive.open(entry)


def read_entry(
    archive: zipfile.ZipFile, entry: zipfile.ZipInfo, error_type: type[Exception] = ValueError
) -> bytes:
    """Return at most the declared size of `entry`, which the caller has checked against its limit."""
    with open_entry(archive, entry, error_type) as file:
        return file.read(entry.file_size)
