from pathlib import Path

import numpy as np
import pytest

from tests.cli.support import run_cli
from tests.io.support import (
    FLOAT_INPUT,
    FLOATS,
    assert_samples_equal,
    open_inputs,
    run_model,
    save_identity_model,
    write_test_file,
)


@pytest.fixture
def model():
    for directory, value in (("Data [2024]", 1), ("Data 2", 9)):
        Path("root", directory).mkdir(parents=True)
        for name in ("1", "2", "copy[1]"):
            np.save(f"root/{directory}/{name}.npy", np.float32([value]))
        for name in ("Thumbs.db", "desktop.ini", "README.txt", "LICENSE", "1.xmp", "~$1.csv"):
            Path("root", directory, name).write_text("junk")
    return save_identity_model((1,))


@pytest.mark.parametrize(
    ("pattern", "count"),
    [
        ("root/Data [2024]/*", 3),
        ("*/Data [2024]/*.npy", 3),
        ("root/Data [2024]/[12].npy", 2),
        ("root/Data [2024]/*[1].*", 1),
    ],
)
def test_glob_takes_brackets_literally_and_skips_sidecar_files(model, pattern, count):
    assert run_model(model, pattern).tolist() == [1] * count


@pytest.mark.parametrize("argument", ["root/Data 2", "root/Data 2/*"])
def test_unsupported_media_is_not_skipped(model, argument):
    Path("root/Data 2/photo.heic").write_text("image")
    assert "photo.heic" in run_cli("run", model, argument, status=2).stderr


def test_directory_and_glob_sort_naturally_and_continue_after_invalid_file(tmp_path):
    (tmp_path / "set").mkdir()
    for number in (10, 2):
        np.save(f"set/{number}.npy", FLOATS * number)
    for name in ("set/3.npy", "set/._2.npy", "set/README.txt"):
        write_test_file(name, "hello")
    for argument in ("set", "set/*.npy"):
        first, invalid, last = open_inputs(FLOAT_INPUT, argument)
        assert_samples_equal([first.load_arrays(), last.load_arrays()], [[FLOATS * 2], [FLOATS * 10]])
        assert "3.npy" in invalid.error
