"""Expands directories and globs to input files."""

import glob
import os
import re
from pathlib import Path

from circlet.diagnostics import quote_name
from circlet.errors import InputError
from circlet.io.readers.csv import CSV_SUFFIXES
from circlet.io.readers.dispatch import InputFile, has_supported_format, is_raw_file

# Image and audio formats without a decoder. They count as samples, so they fail instead of being skipped.
_UNSUPPORTED_MEDIA_SUFFIXES = {
    *(".heic", ".heif", ".avif", ".jxl", ".jp2"),
    *(".m4a", ".aac", ".opus", ".aif", ".aiff", ".wma"),
}
_SYSTEM_FILE_NAMES = {
    "__macosx",
    "@eadir",
    "$recycle.bin",
    "system volume information",
    "thumbs.db",
    "desktop.ini",
    "icon\r",
}
_OFFICE_LOCK_FILE_PREFIX = "~$"
_FILE_AND_KEY_PATTERN = re.compile(r"(?P<path>.+?\.(?:npz|h5|hdf5|json)):(?P<key>.+)", re.IGNORECASE)


def find_files(argument: str) -> list[InputFile]:
    """Expand `argument`, which is tried as a directory, a file, FILE:KEY and a glob, in that order."""
    if os.path.isdir(argument):
        paths = list_input_files(Path(argument))
        if not paths:
            raise InputError(f"directory {quote_name(argument)} contains no files of a supported type")
        return [InputFile(path) for path in paths]
    if os.path.exists(argument):
        return [InputFile(Path(argument))]
    if (match := _FILE_AND_KEY_PATTERN.fullmatch(argument)) and os.path.isfile(match["path"]):
        return [InputFile(Path(match["path"]), match["key"])]
    paths = _expand_glob(argument)
    if not paths:
        raise InputError(f"file not found: {quote_name(argument)}")
    return [InputFile(path) for path in sorted(_drop_sidecar_files(paths), key=get_natural_sort_key)]


def list_input_files(directory: Path) -> list[Path]:
    """List the visible sample files under `directory`, recursively. If there are none, list its raw files."""

    def raise_error(error: OSError) -> None:
        raise error

    paths = []
    for parent, subdirectories, names in os.walk(directory, onerror=raise_error):
        subdirectories[:] = filter(is_visible_file, subdirectories)
        paths += [Path(parent, name) for name in names if is_visible_file(name)]
    return sorted(
        list(filter(_is_sample_file, paths)) or filter(is_raw_file, paths), key=get_natural_sort_key
    )


def is_visible_file(name: str) -> bool:
    return not name.startswith(".") and not _is_system_file(name)


def get_natural_sort_key(path: str | os.PathLike[str]) -> list[str | int]:
    """Return a key that compares digit sequences numerically, so that 2.png sorts before 10.png."""
    parts = re.split(r"(\d+)", os.fspath(path))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _expand_glob(pattern: str) -> list[Path]:
    """Return the matching files. Brackets are tried as literals first, and then as a character class."""
    path = Path(pattern)
    root = next((parent for parent in path.parents if os.path.isdir(parent)), None)
    if root is None:
        return []
    relative_pattern = str(path.relative_to(root))
    for candidate in dict.fromkeys((relative_pattern.replace("[", "[[]"), relative_pattern)):
        names = glob.glob(candidate, root_dir=root, recursive=True)
        if matches := [
            root / name
            for name in names
            if (root / name).is_file() and not any(map(_is_system_file, Path(name).parts))
        ]:
            return matches
    return []


def _drop_sidecar_files(paths: list[Path]) -> list[Path]:
    """Drop the files, such as README.txt, LICENSE and 1.xmp, that a glob matched beside its samples."""
    suffixes = {path.suffix.lower() for path in paths}
    has_sample_files = any(map(_is_sample_file, paths))
    if not has_sample_files and not any(map(is_raw_file, paths)):
        return [path for path in paths if path.suffix.lower() == ".txt"] or paths
    return [
        path
        for path in paths
        if _is_sample_file(path)
        or (is_raw_file(path) and (path.suffix or not has_sample_files))
        or (path.suffix.lower() == ".txt" and suffixes & CSV_SUFFIXES)
    ]


def _is_sample_file(path: Path) -> bool:
    return has_supported_format(path) or path.suffix.lower() in _UNSUPPORTED_MEDIA_SUFFIXES


def _is_system_file(name: str) -> bool:
    return name.casefold() in _SYSTEM_FILE_NAMES or name.startswith(_OFFICE_LOCK_FILE_PREFIX)
