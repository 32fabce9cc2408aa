"""Reading models from nnpackage directories and zip archives."""

import json
import shutil
import zipfile

import pytest

from circlet.errors import LimitError, ModelError, UnsupportedError
from circlet.limits import Limits
from circlet.schema import read_model
from tests.support import MODELS

DIGITS_BYTES = (MODELS / "digits_i8.circle").read_bytes()


@pytest.fixture
def package_directory(tmp_path):
    (tmp_path / "outside.circle").write_bytes(DIGITS_BYTES)
    (tmp_path / "package/metadata").mkdir(parents=True)
    (tmp_path / "package/digits.circle").write_bytes(DIGITS_BYTES)
    return tmp_path / "package"


@pytest.fixture(params=["directory", "zip", "zip with top-level directory"])
def create_package(request, package_directory):
    def write_package(manifest, encoding="utf-8"):
        text = manifest if isinstance(manifest, str) else json.dumps(manifest)
        (package_directory / "metadata/MANIFEST").write_text(text, encoding)
        if request.param == "directory":
            return package_directory
        root = package_directory if request.param == "zip" else package_directory.parent
        return shutil.make_archive(str(package_directory), "zip", root, package_directory.relative_to(root))

    return write_package


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_model_is_read_with_any_manifest_encoding(create_package, encoding):
    assert read_model(create_package({"models": ["./digits.circle"]}, encoding)).source == DIGITS_BYTES


@pytest.mark.parametrize("name", ["../outside.circle", "a/../../outside.circle", "..\\outside.circle", None])
def test_path_traversal_in_manifest_is_rejected(create_package, package_directory, name):
    with pytest.raises(ModelError, match="outside the nnpackage"):
        read_model(create_package({"models": [name or str(package_directory.parent / "outside.circle")]}))


def test_symlink_to_file_outside_package_is_rejected(package_directory):
    (package_directory / "link.circle").symlink_to(package_directory.parent / "outside.circle")
    (package_directory / "metadata/MANIFEST").write_text('{"models": ["link.circle"]}')
    with pytest.raises(ModelError, match="outside the nnpackage"):
        read_model(package_directory)


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ("{", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ([], 'no "models" list'),
        ({"models": [3]}, 'no "models" list'),
        ({"models": ["a", "b"]}, "has 2 models"),
        ({"models": ["absent.circle"]}, "no file .*absent.circle"),
        ({"models": ["metadata"]}, "no file"),
        ({"models": ["x" * 5000]}, "no file"),
        ({"models": ["\ud800"]}, "no file"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_invalid_manifest_is_rejected(create_package, manifest, message):
    with pytest.raises(ModelError, match=message):
        read_model(create_package(manifest))


def test_zip_member_above_unpacked_bytes_limit_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "p.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("metadata/MANIFEST", '{"models": ["m"]}')
        archive.writestr("m", bytes(2 << 20))
    with Limits(unpacked_bytes=1 << 20).activate(), pytest.raises(LimitError, match="unpacked_bytes"):
        read_model(tmp_path / "p.zip")


def test_corrupt_zip_yields_intact_model_or_circlet_error(package_directory):
    (package_directory / "metadata/MANIFEST").write_text('{"models": ["digits.circle"]}')
    shutil.make_archive(str(package_directory), "zip", package_directory)
    original = package_directory.with_suffix(".zip").read_bytes()
    for offset in [*range(200), *range(len(original) - 400, len(original))]:
        for mask in (0x01, 0xFF):
            data = bytearray(original)
            data[offset] ^= mask
            try:
                assert read_model(data).source == DIGITS_BYTES
            except ModelError, LimitError:
                continue


def test_model_with_appended_zip_is_not_treated_as_package(tmp_path):
    (tmp_path / "model").write_bytes(DIGITS_BYTES)
    with zipfile.ZipFile(tmp_path / "model", "a") as archive:
        archive.writestr("labels.txt", "zero")
    assert read_model(tmp_path / "model").format == "circle"


def test_zip_with_unbounded_compression_method_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "p.zip", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("metadata/MANIFEST", "{}")
    with pytest.raises(UnsupportedError, match="compression method 12: expected stored or deflate"):
        read_model(tmp_path / "p.zip")
