"""The zoo's models, and the reference runtimes that run each."""

import csv
import os
from dataclasses import dataclass
from pathlib import Path

import pytest

# The runtimes of `tests.support.run_reference` in order of preference, and their columns in index.tsv.
_RUNTIME_COLUMNS = {"litert": "litert_ref", "tflm": "tflite_micro", "default": "litert_default"}


@dataclass(frozen=True)
class ZooEntry:
    name: str
    path: Path
    runtimes: tuple[str, ...]


def _read_index(relative_path):
    """Return (directory of the index, row) for each row, or nothing if CIRCLET_ZOO is not set."""
    if not os.environ.get("CIRCLET_ZOO"):
        return []
    path = Path(os.environ["CIRCLET_ZOO"], relative_path)
    with path.open(newline="") as file:
        return [(path.parent, row) for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)]


def list_tflite_entries():
    return [
        ZooEntry(
            row["path"].removesuffix(".tflite"),
            directory / row["path"],
            tuple(runtime for runtime, column in _RUNTIME_COLUMNS.items() if row[column] == "ok"),
        )
        for directory, row in _read_index("index.tsv")
    ]


def list_circle_entries():
    return [
        ZooEntry(f"circle/{row['name']}", directory / row["name"], ())
        for directory, row in _read_index("circle/index.tsv")
    ]


def parametrize_entry(entries):
    """Parametrize a test by entry. With no entries, as without the zoo, pytest skips the test."""
    return pytest.mark.parametrize("entry", [pytest.param(entry, id=entry.name) for entry in entries])
