"""The on-disk cache of object code and plans. It is private to its user, and can be deleted at any time.

An entry starts with a digest of its key and contents, so a damaged entry is a cache miss. So is every read
if the directory is inaccessible, and writes then do nothing.
"""

import contextlib
import hashlib
import os
from pathlib import Path

from circlet.records import record

MAX_CACHE_BYTES = 256 << 20
_MIN_ENTRY_BYTES = 16 << 10  # each entry counts as at least this much, which bounds their number
_DIGEST_BYTES = 32
_SUFFIX = ".code"
_remaining_bytes: dict[Path, int] = {}  # what this process may add to a directory before it evicts again


def _require_private(status: os.stat_result) -> None:
    """Raise PermissionError if another user can write the file, because its contents are executed."""
    if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        raise PermissionError("the code cache is writable by other users")


def _compute_digest(key: str, contents: bytes) -> bytes:
    return hashlib.sha256(key.encode() + contents).digest()


def _evict_entries(directory: Path, max_bytes: int) -> None:
    """Delete the least recently used files, including the temporary files of killed writers."""
    entries = []
    for path in directory.glob("*" + _SUFFIX):
        with contextlib.suppress(FileNotFoundError):  # another process evicted it
            entries.append((path.stat(), path))
    total_bytes = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total_bytes += max(status.st_size, _MIN_ENTRY_BYTES)
        if total_bytes > max_bytes:
            path.unlink(missing_ok=True)


@record()
class CodeCache:
    root: Path | None  # None selects the user's cache directory

    def _open_directory(self) -> Path:
        root = self.root
        if root is None:
            import platformdirs

            try:
                root = platformdirs.user_cache_path("circlet")
            except RuntimeError as error:  # the user has no home directory, as in some containers
                raise FileNotFoundError(str(error)) from None
        directory = root / "code"
        directory.mkdir(0o700, parents=True, exist_ok=True)
        _require_private(directory.stat())
        return directory

    def read(self, key: str) -> bytes | None:
        try:
            path = self._open_directory() / (key + _SUFFIX)
            with path.open("rb") as file:
                _require_private(
                    os.fstat(file.fileno())
                )  # the directory may have been replaced since its check
                digest, contents = file.read(_DIGEST_BYTES), file.read()
        except OSError:
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return contents if digest == _compute_digest(key, contents) else None

    def write(self, key: str, contents: bytes) -> None:
        import tempfile

        with contextlib.suppress(OSError):
            directory = self._open_directory()
            descriptor, temporary_path = tempfile.mkstemp(_SUFFIX, "tmp-", directory)
            try:
                with open(descriptor, "wb") as file:
                    file.write(_compute_digest(key, contents) + contents)
                os.replace(temporary_path, directory / (key + _SUFFIX))
            finally:
                Path(temporary_path).unlink(missing_ok=True)
            _remaining_bytes[directory] = _remaining_bytes.get(directory, 0) - max(
                len(contents), _MIN_ENTRY_BYTES
            )
            if _remaining_bytes[directory] < 0:
                _remaining_bytes[directory] = MAX_CACHE_BYTES // 16
                _evict_entries(directory, MAX_CACHE_BYTES - _remaining_bytes[directory])
