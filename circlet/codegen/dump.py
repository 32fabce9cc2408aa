"""Writes the output of each compiler stage to CIRCLET_DUMP_DIR."""

import itertools
from collections.abc import Callable
from pathlib import Path

from circlet.errors import InputError


class CompilerDump:
    """The numbered files of one program, in a new subdirectory of `root`. With no `root` it does nothing."""

    def __init__(self, root: Path | None) -> None:
        self._root = root
        self._directory: Path | None = None
        self._file_indices = itertools.count()

    def write(self, name: str, format_stage: Callable[[], str]) -> None:
        if self._root is None:
            return
        try:
            self._directory = self._directory or _create_program_directory(self._root)
            path = self._directory / f"{next(self._file_indices):02}-{name}"
            path.write_text(format_stage(), encoding="utf-8")
        except OSError as error:
            raise InputError(f"cannot write to CIRCLET_DUMP_DIR={str(self._root)!r}: {error}") from error


def _create_program_directory(root: Path) -> Path:
    """Create the first `program-N` that does not exist, so that no earlier dump is overwritten."""
    root.mkdir(parents=True, exist_ok=True)
    index = 0
    while True:
        try:
            (directory := root / f"program-{index}").mkdir()
            return directory
        except FileExistsError:
            index += 1
