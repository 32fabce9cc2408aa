"""Writes the directory of `diff --save-case`, replacing only a case that circlet saved there."""

import hashlib
import zipfile
from pathlib import Path

from circlet.analysis.diff.results import Case
from circlet.errors import CircletError
from circlet.io.atomic_write import OutputFiles
from circlet.io.inputs.model_ports import ModelPorts
from circlet.io.output_writers import get_archive_keys, write_npz
from circlet.io.readers.dispatch import CASE_ARCHIVES
from circlet.schema import read_model, write_model

_MODEL_NAMES = ("model.tflite", "model.circle")
_COMMENT_PREFIX = b"circlet case, model sha256="


def write_case(case: Case, directory: Path, files: OutputFiles) -> None:
    """Write the model and its three archives, whose zip comment holds the model's digest."""
    previous_paths, model_data = _find_previous_case(directory), write_model(case.model)
    paths = [directory / name for name in (f"model.{case.model.format}", *CASE_ARCHIVES)]
    temporary_model, *temporary_archives = (
        files.replace_generated_file(path, path in previous_paths, "--save-case") for path in paths
    )
    temporary_model.write_bytes(model_data)
    for archive, arrays in zip(temporary_archives, (case.inputs, case.ours, case.theirs), strict=True):
        write_npz(archive, arrays, _create_comment(model_data))
    for path in previous_paths.difference(paths):
        files.remove(path)


def _create_comment(model_data: bytes) -> bytes:
    return _COMMENT_PREFIX + hashlib.sha256(model_data).hexdigest().encode()


def _find_previous_case(directory: Path) -> set[Path]:
    """Return the files of the case in `directory`, recognized by their comments or else by their keys."""
    comments, keys = {}, {}
    for path in (directory / name for name in CASE_ARCHIVES):
        if path.is_file():
            try:
                with zipfile.ZipFile(path) as archive:
                    comments[path] = archive.comment
                    keys[path] = {name.removesuffix(".npy") for name in archive.namelist()}
            except zipfile.BadZipFile, UnicodeError, NotImplementedError:
                continue
    model_paths = [path for name in _MODEL_NAMES if (path := directory / name).is_file()]
    if tagged_archives := {path for path, comment in comments.items() if comment.startswith(_COMMENT_PREFIX)}:
        return tagged_archives | {
            path for path in model_paths if _create_comment(path.read_bytes()) in comments.values()
        }
    if len(keys) < len(CASE_ARCHIVES):
        return set()
    matching_models = {path for path in model_paths if _do_keys_match_model(path, *keys.values())}
    return matching_models | keys.keys() if matching_models else set()


def _do_keys_match_model(path: Path, input_keys: set[str], our_keys: set[str], their_keys: set[str]) -> bool:
    try:
        ports = ModelPorts.from_model(read_model(path.read_bytes()))
    except CircletError:
        return False
    expected_inputs = set(get_archive_keys([port.name for port in ports.inputs]))
    expected_outputs = set(get_archive_keys([port.name for port in ports.outputs]))
    return input_keys == expected_inputs and bool(our_keys) and our_keys | their_keys <= expected_outputs
