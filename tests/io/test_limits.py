import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import soundfile
from PIL import Image

from circlet import LimitError, Limits, load
from circlet.analysis.evaluation import evaluate
from tests.cli.support import DIGITS, run_cli, run_cli_expecting_error
from tests.io.support import build_tensor_metadata, save_identity_model


def write_large_page(path):
    Image.new("L", (5, 5)).save(
        path, save_all=True, append_images=[Image.new("L", (2000, 2000))], compression="tiff_lzw"
    )


def write_large_chunk(path):
    with h5py.File(path, "w") as file:
        file.create_dataset(
            "x", data=np.zeros((2, 25), "f"), maxshape=(None, 25), chunks=(50_000, 25), compression="gzip"
        )


LARGE_FILES = {
    "x.png": ((1, 5, 5), lambda path: Image.new("1", (2000, 2000)).save(path)),
    "x.jpg": ((1, 5, 5), lambda path: Image.new("L", (2000, 2000)).save(path)),
    "x.tif": ((1, 5, 5), write_large_page),
    "x.flac": ((1, -1), lambda path: soundfile.write(path, np.zeros(1 << 20), 8000)),
    "x.h5": ((1, 25), write_large_chunk),
    "x.npz": ((1, -1), lambda path: np.savez_compressed(path, np.zeros(1 << 19, np.float16))),
}


@pytest.mark.parametrize("limit", ["tensor_bytes", "unpacked_bytes"])
@pytest.mark.parametrize("name", LARGE_FILES)
def test_limits_bound_decoded_size(name, limit):
    shape, write_file = LARGE_FILES[name]
    write_file(name)
    model, flags = save_identity_model(shape), ["--range=0,1"] * (len(shape) == 3)
    with Limits(**{limit: 1 << 20}).activate():
        assert limit in run_cli("run", model, name, *flags, status=2).stderr


def test_limits_bound_associated_label_file():
    model = save_identity_model(
        (1, 2), outputs=[build_tensor_metadata(files=[("a.txt", 2)])], files={"a.txt": "a\n" * 100_000}
    )
    np.save("x.npy", np.float32([1, 2]))
    with Limits(unpacked_bytes=1 << 20).activate():
        assert "unpacked_bytes" in run_cli_expecting_error("run", model, "x.npy")


def test_oversized_npy_header_is_rejected():
    with zipfile.ZipFile("x.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", b"\x93NUMPY\x02\x00\xff\xff\xff\xff" + b" " * 100_000)
    assert "header" in run_cli_expecting_error("run", save_identity_model((1, 2)), "x.npz")


def test_evaluate_applies_the_interpreters_limits():
    Path("set/7").mkdir(parents=True)
    for size in (8, 2000):
        Image.new("1", (size, size)).save(f"set/7/{size}.png")
    with pytest.raises(LimitError, match="2000x2000"):
        evaluate(load(DIGITS, limits=Limits(tensor_bytes=1 << 20)), "set")
