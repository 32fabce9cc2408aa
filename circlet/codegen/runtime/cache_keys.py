"""Computes cache keys, which cover all the code that an entry depends on."""

import hashlib
import io
import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np

from circlet.codegen.targets import Target
from circlet.version import __version__

_HASHED_PACKAGES = ("codegen", "interpreter", "ir", "kernels", "schema")


def _read_modules(directory: str) -> Iterator[bytes]:
    """Yield the contents of each module at any depth: its source, or else its bytecode."""
    for parent, subdirectories, names in os.walk(directory):
        subdirectories[:] = sorted(set(subdirectories) - {"__pycache__"})
        for name in sorted(names):
            if name.endswith((".py", ".pyc", ".json")):
                with io.FileIO(f"{parent}/{name}") as file:  # twice as fast as `Path.read_bytes`
                    yield file.readall()


@cache
def compute_code_digest() -> str:
    """Identify circlet and its libraries, so that an upgrade or an edit invalidates the cache."""
    import llvmlite

    digest = hashlib.sha256(f"{__version__} {llvmlite.__version__} {np.__version__} {sys.version}".encode())
    if archive := getattr(__spec__.loader, "archive", None):  # circlet is imported from a zip file
        status = os.stat(archive)
        digest.update(f"{archive} {status.st_size} {status.st_mtime_ns}".encode())
    for package in _HASHED_PACKAGES:  # a frozen application has no files
        for contents in _read_modules(str(Path(__file__).parents[2] / package)):
            digest.update(contents)
    return digest.hexdigest()


def compute_cache_key(target: Target | None, description: str) -> str:
    """Return the key of the entry that `description` determines, for `target` or for every target."""
    text = f"{compute_code_digest()} {target} {target and target.triple} {description}"
    return hashlib.sha256(text.encode()).hexdigest()
