"""Generated code links and loads on every system, whatever else the process holds or does."""

import compileall
import ctypes
import mmap
import re
import shutil
import struct
import sys
from pathlib import Path

import numpy as np
import pytest

import circlet
from circlet.codegen import host_cpu, targets
from circlet.codegen.host_cpu import read_glibc_x86_features
from circlet.codegen.llvm.dispatch_loop import emit_driver
from circlet.codegen.llvm.loop_nest import emit_kernels
from circlet.codegen.llvm.module import compile_to_assembly, compile_to_object, format_module
from circlet.codegen.options import CompileOptions
from circlet.codegen.planner import plan_program
from circlet.codegen.runtime.elf_loader import load_elf_object
from circlet.codegen.runtime.linker import link_with_llvm
from circlet.ir import Program, apply_map, placeholder
from circlet.ir.ops.elementwise import FUNCTIONS
from tests.codegen.support import read_stdout, start_python
from tests.support import MODELS

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="requires fork and mmap flags")

# A mapping that is reserved between two sections puts them out of a 32-bit relocation's reach.
LOAD_AMONG_LARGE_MAPPINGS = """
import mmap, numpy as np
from tests.codegen.support import compile_native
from circlet.ir import Program, exp, placeholder
kept = []
for width in range(1, 41):
    kept.append(mmap.mmap(-1, 5 << 30, mmap.MAP_PRIVATE, prot=0))
    small = [mmap.mmap(-1, 4096) for _ in range(200)]
    kept += [small, mmap.mmap(-1, 5 << 30, mmap.MAP_PRIVATE, prot=0)]
    small.pop().close()
    x = placeholder((width,), np.float32)
    kept.append(run := compile_native(Program((x,), (exp(x) * (width + 0.5),))))
    assert np.allclose(run([np.zeros(width, np.float32)])[0], width + 0.5)
print("loaded")
"""


@posix_only
def test_code_loads_in_fragmented_address_space():
    assert [read_stdout(start_python(LOAD_AMONG_LARGE_MAPPINGS)) for _ in range(4)] == ["loaded"] * 4


def emit_every_float_function(target):
    inputs = tuple(placeholder((37,), dtype) for dtype in (np.float32, np.float64))
    binary = {"add", "sub", "mul", "div", "rem", "max", "min", "eq", "lt", "le", "pow", "atan2"}
    outputs = tuple(
        apply_map(name, x, *[x * 1.5] * (name in binary))
        for x in inputs
        for name, function in FUNCTIONS.items()
        if "f" in function.kinds
    )
    kernels = plan_program(Program(inputs, outputs), CompileOptions(target)).bytecode.kernels
    return format_module([*emit_kernels(kernels, target), *emit_driver(target)])


def read_elf_relocation_types(object_file):
    (table_offset,), (section_count,) = (
        struct.unpack_from(f, object_file, o) for f, o in (("Q", 40), ("H", 60))
    )
    types = set()
    for index in range(section_count):
        _, kind, _, _, offset, size = struct.unpack_from("IIQQQQ", object_file, table_offset + 64 * index)
        if kind == 4:  # SHT_RELA
            types |= {entry[1] for entry in struct.iter_unpack("QIIq", object_file[offset : offset + size])}
    return types


@pytest.mark.parametrize("name", ["generic", "avx2", "avx512-vbmi"])
def test_windows_code_has_only_absolute_relocations(name, monkeypatch):
    monkeypatch.setattr(targets, "_get_process_triple", lambda: "x86_64-pc-windows-msvc")
    target = targets.TARGETS[name]
    object_file = compile_to_object(emit_every_float_function(target), target, absolute_addresses=True)
    assert read_elf_relocation_types(object_file) == {1}  # R_X86_64_64


C99_FUNCTIONS = "atan2 ceil cos exp floor fmod log pow rint sin tanh trunc"


@pytest.mark.parametrize("triple", ["x86_64-pc-windows-msvc", "x86_64-apple-darwin", "x86_64-linux-musl"])
def test_generic_code_calls_only_c99_library_functions(triple, monkeypatch):
    monkeypatch.setattr(targets, "_get_process_triple", lambda: triple)
    target = targets.TARGETS["generic"]
    text = emit_every_float_function(target)
    called = set(re.findall(r"callq\s+_*(\w+)", compile_to_assembly(text, target)))
    available = {name + suffix for name in C99_FUNCTIONS.split() for suffix in ("", "f")}
    assert "rintf" in called
    assert called <= {*available, *re.findall(r"define.*@(\w+)", text), "chkstk", "chkstk_darwin"}


FORK_WHILE_BUSY = """
import os, signal, sys, threading, time, circlet
from circlet import load
{setup}
threading.Thread(target=work, daemon=True).start()
started.wait()
if not (child := os.fork()):
    signal.alarm(60)
    os._exit(load("models/digits_f32.tflite").engine != "native")
print(os.waitpid(child, 0)[1])
"""
HOLD_LLVMLITE_LOCK = """
import llvmlite.binding as llvm
started = threading.Event()
def work():
    with llvm.ffi.lib._lock:
        started.set()
        time.sleep(0.5)
"""
PAUSE_IN_COMPILER_IMPORT = """
started = threading.Event()
class SlowFinder:
    def find_spec(self, name, *_):
        if name == "circlet.codegen.plan.tiling":
            sys.setprofile(pause)
def pause(frame, *_):
    if frame.f_code.co_filename.endswith("tiling.py"):
        sys.setprofile(None)
        started.set()
        time.sleep(0.5)
sys.meta_path.insert(0, SlowFinder())
def work():
    load("models/digits_i8.tflite")
"""


@posix_only
@pytest.mark.parametrize("setup", [HOLD_LLVMLITE_LOCK, PAUSE_IN_COMPILER_IMPORT], ids=["llvmlite", "import"])
def test_forked_child_compiles_although_another_thread_held_a_lock(setup, tmp_path):
    process = start_python(
        FORK_WHILE_BUSY.format(setup=setup), CIRCLET_CACHE_DIR=tmp_path, PYTHONWARNINGS="ignore"
    )
    assert read_stdout(process) == "0"


def test_32_bit_process_runs_on_numpy():
    script = """
import sys, numpy as np, circlet
sys.maxsize = 2**31 - 1
net = circlet.load("models/digits_i8.tflite")
print(net.engine, net.run(np.load("models/digit.npy"))[0].argmax())
"""
    assert read_stdout(start_python(script)) == "numpy 7"


def test_32_bit_process_does_not_compile_for_itself(monkeypatch):
    monkeypatch.setattr(sys, "maxsize", 2**31 - 1)
    with pytest.raises(circlet.UnsupportedError, match="32-bit"):
        compile_to_object("", targets.TARGETS["generic"])


@pytest.mark.skipif(sys.platform != "linux", reason="reads the Linux auxiliary vector")
def test_arm_dot_product_is_read_from_hwcap(monkeypatch):
    monkeypatch.setattr(targets, "_AT_HWCAP", 6)  # AT_PAGESZ, whose value is known on any CPU
    page_size = mmap.PAGESIZE
    for bit, expected in ((page_size, True), (page_size << 1, False)):
        monkeypatch.setattr(targets, "_HWCAP_ASIMDDP", bit)
        assert targets._has_arm_dot_product() is expected


def test_cache_key_of_bytecode_only_install_covers_version_and_code(tmp_path):
    def get_cache_key(directory_name, edited_file=None):
        root = tmp_path / directory_name
        shutil.copytree(Path(circlet.__file__).parent, root / "circlet", ignore=lambda *_: ["__pycache__"])
        if edited_file:
            with (root / "circlet" / edited_file).open("a") as file:
                file.write("__version__ = 'edited'\n")
        mode = compileall.py_compile.PycInvalidationMode.UNCHECKED_HASH
        compileall.compile_dir(root, quiet=1, legacy=True, stripdir=root, invalidation_mode=mode)
        for source in root.rglob("*.py"):
            source.unlink()
        script = f"""
import sys
sys.path.insert(0, {str(root)!r})
from circlet.codegen import targets
from circlet.codegen.runtime import cache_keys
assert cache_keys.__file__.endswith(".pyc")
print(cache_keys.compute_cache_key(targets.TARGETS["generic"], ""))
"""
        return read_stdout(start_python(script))

    keys = [
        get_cache_key("a"),
        get_cache_key("b", "version.py"),
        get_cache_key("c", "codegen/llvm/loop_nest.py"),
    ]
    assert len(set(keys)) == 3


@pytest.mark.parametrize(
    ("failure", "expected"),
    [(KeyError("x"), circlet.UnsupportedError), (MemoryError(), circlet.LimitError)],
)
def test_compiler_failure_is_a_circlet_error(failure, expected, monkeypatch, tmp_path):
    def fail(*_):
        raise failure

    monkeypatch.setenv("CIRCLET_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("circlet.codegen.planner.schedule_program", fail)
    with pytest.raises(expected) as raised:
        circlet.load(MODELS / "digits_i8.tflite")
    assert raised.value.__cause__ is failure


x86_linux_only = pytest.mark.skipif(not read_glibc_x86_features(), reason="requires x86-64 Linux with glibc")
CALLS_LIBM = """
declare double @pow(double, double)
define double @power(double %x, double %y) nounwind {
  %scaled = fmul double %x, 1.5
  %result = call double @pow(double %scaled, double %y)
  ret double %result
}
"""


@x86_linux_only
@pytest.mark.parametrize("link", [load_elf_object, lambda code: link_with_llvm(code, ["power"])])
def test_linkers_resolve_constants_and_library_calls(link):
    library = link(compile_to_object(CALLS_LIBM, targets.TARGETS["generic"]))
    assert ctypes.CFUNCTYPE(*[ctypes.c_double] * 3)(library["power"])(2, 3) == 27


@x86_linux_only
@pytest.mark.parametrize(
    "text", [CALLS_LIBM.replace("@pow(", "@circlet_undefined("), CALLS_LIBM + "@counter = global i64 1"]
)
def test_elf_loader_declines_unknown_symbols_and_writable_data(text):
    assert load_elf_object(compile_to_object(text, targets.TARGETS["generic"])) is None


@x86_linux_only
def test_glibc_and_llvm_detect_the_same_features():
    import llvmlite.binding as llvm

    names = {
        name for target in targets.TARGETS.values() if target.family == "x86" for name in target.features
    }
    assert names == host_cpu._FEATURE_BITS.keys()
    llvm_features = llvm.get_host_cpu_features()
    assert read_glibc_x86_features() == {name for name in names if llvm_features[name]}
    assert llvm.get_process_triple().startswith("x86_64")


def test_model_compiles_while_python_exits(tmp_path):
    script = """
import atexit, circlet
net = circlet.load("models/digits_f32.tflite")
atexit.register(lambda: print(circlet.load("models/digits_i8.tflite").engine))
"""
    assert read_stdout(start_python(script, CIRCLET_CACHE_DIR=tmp_path)) == "native"
