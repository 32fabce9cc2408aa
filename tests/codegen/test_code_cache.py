"""The code cache is private, bounded, and never the cause of a failure or a wrong result."""

import os
import signal
import stat

import pytest

from circlet.codegen.runtime import code_cache
from tests.codegen.support import SUPPORTED_TARGETS, read_stdout, start_python

pytestmark = pytest.mark.skipif(os.name != "posix", reason="they use POSIX permissions and signals")

# Prints the predicted class and whether anything was compiled.
SCRIPT = """
import sys, numpy as np, circlet
net = circlet.load("models/digits_f32.tflite")
assert net.engine == "native"
print(net.run(np.load("models/digit.npy"))[0].argmax(), "circlet.codegen.llvm.module" in sys.modules)
"""
COMPILED, CACHED = "7 True", "7 False"


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("CIRCLET_CACHE_DIR", str(tmp_path))
    return tmp_path / "code"


@pytest.fixture
def cache(directory):
    return code_cache.CodeCache(directory.parent)


def run_digit_model(prelude="", **environment):
    return read_stdout(start_python(prelude + SCRIPT, **environment))


def test_concurrent_processes_leave_a_valid_cache(directory):
    processes = [start_python(SCRIPT) for _ in range(3)]
    assert {read_stdout(process) for process in processes} <= {COMPILED, CACHED}
    assert run_digit_model() == CACHED
    assert not list(directory.glob("tmp-*"))


def test_cache_key_covers_target_llvmlite_and_compiler_source(directory):
    assert run_digit_model() == COMPILED
    if len(SUPPORTED_TARGETS) > 1:
        assert (
            run_digit_model(CIRCLET_TARGET="generic" if os.environ.get("CIRCLET_TARGET") != "generic" else "")
            == COMPILED
        )
    assert run_digit_model("import llvmlite; llvmlite.__version__ += '.1'") == COMPILED
    edited = """
import io
class EditedFile(io.FileIO):
    def readall(self):
        return super().readall() + b"#" * str(self.name).endswith("softmax.py")
io.FileIO = EditedFile
"""
    assert run_digit_model(edited) == COMPILED
    assert run_digit_model() == CACHED


def test_corrupt_entries_are_recompiled_and_replaced(directory):
    run_digit_model()
    for entry in directory.iterdir():
        stored = bytearray(entry.read_bytes())
        stored[len(stored) // 4] ^= 1
        entry.write_bytes(stored)
    assert [run_digit_model(), run_digit_model()] == [COMPILED, CACHED]


@pytest.mark.parametrize(
    "corrupt", [lambda b: b"", lambda b: b[:-1], lambda b: b + b"\0", lambda b: bytes(len(b))]
)
def test_corrupt_entry_is_a_cache_miss(cache, directory, corrupt):
    cache.write("key", b"code")
    assert cache.read("key") == b"code"
    [entry] = directory.iterdir()
    entry.write_bytes(corrupt(entry.read_bytes()))
    assert cache.read("key") is None


def test_renamed_entry_is_a_cache_miss(cache, directory):
    cache.write("one", b"code")
    (directory / "one.code").rename(directory / "two.code")
    assert cache.read("two") is None


def test_temporary_file_of_killed_writer_is_evicted(cache, directory, monkeypatch):
    writer = start_python("import os\nos.replace = lambda *_: os.kill(os.getpid(), 9)" + SCRIPT)
    writer.communicate()
    assert writer.returncode == -signal.SIGKILL
    [temporary_file] = directory.iterdir()
    assert run_digit_model() == COMPILED
    os.utime(temporary_file, (0, 0))
    monkeypatch.setattr(code_cache, "MAX_CACHE_BYTES", 100_000)
    cache.write("key", b"code")
    assert not temporary_file.exists()


def test_full_disk_disables_the_cache(directory):
    assert run_digit_model("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))") == COMPILED
    assert not list(directory.iterdir())


def test_uncreatable_directory_disables_the_cache(directory):
    directory.write_text("a file")
    assert run_digit_model() == COMPILED
    assert directory.read_text() == "a file"


def test_read_only_cache_is_still_read(cache, directory, monkeypatch):
    def raise_read_only_error(*_):
        raise OSError(30, "Read-only file system")

    cache.write("old", b"code")
    monkeypatch.setattr(os, "utime", raise_read_only_error)
    monkeypatch.setattr(os, "open", raise_read_only_error)
    cache.write("new", b"code")
    assert (cache.read("old"), cache.read("new")) == (b"code", None)


def test_cache_is_private_to_its_user(cache, directory):
    mask = os.umask(0)
    try:
        cache.write("key", b"code")
    finally:
        os.umask(mask)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (directory, directory / "key.code")] == [
        0o700,
        0o600,
    ]


@pytest.mark.parametrize("path", [".", "key.code"])
def test_world_writable_entry_is_not_loaded(cache, directory, path):
    cache.write("key", b"code")
    (directory / path).chmod(0o777)
    assert cache.read("key") is None


def test_directory_of_another_user_is_not_used(cache, directory, monkeypatch):
    cache.write("key", b"code")
    monkeypatch.setattr(os, "getuid", lambda: directory.stat().st_uid + 1)
    cache.write("other", b"code")
    assert cache.read("key") is None
    assert [entry.name for entry in directory.iterdir()] == ["key.code"]


def test_missing_home_directory_creates_no_files(tmp_path, monkeypatch):
    for name in ("CIRCLET_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    monkeypatch.chdir(tmp_path)
    code_cache.CodeCache(None).write("key", b"code")
    assert not list(tmp_path.iterdir())


def test_cache_evicts_least_recently_used_entries(cache, directory, monkeypatch):
    monkeypatch.setattr(code_cache, "MAX_CACHE_BYTES", 1 << 20)
    for number in range(30):
        cache.write(str(number), bytes(100_000))
        os.utime(directory / f"{number}.code", (number, number))
        assert cache.read("0")
        assert sum(entry.stat().st_size for entry in directory.iterdir()) <= 1 << 20
    assert {int(entry.stem) for entry in directory.iterdir()} == {0, *range(22, 30)}
