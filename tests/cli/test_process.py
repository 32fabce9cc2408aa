"""Behavior that all subcommands share: help, error reporting, signals and imports."""

import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from circlet.cli import COMMAND_SUMMARIES
from tests.cli.support import DIGITS, run_cli, run_cli_expecting_error
from tests.support import MODELS

RUN_DIGITS = ["-m", "circlet.cli", "run", DIGITS]


@pytest.mark.parametrize("command", COMMAND_SUMMARIES)
def test_help_lists_json_option(command):
    assert "--json" in run_cli(command, "--help").stdout


@pytest.mark.parametrize("command", ["run", "inspect"])
def test_invalid_model_path_reports_one_line_error(command):
    Path("pointer.tflite").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "LFS" in run_cli_expecting_error(command, "pointer.tflite")
    assert "No such file" in run_cli_expecting_error(command, "missing.tflite")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_leaves_no_output_file_and_no_traceback(signal_number):
    # The printed results exceed the pipe's capacity, so the run cannot finish before the signal.
    np.save("samples.npy", np.zeros((50_000, 8, 8, 1), np.int8))
    with subprocess.Popen(
        [sys.executable, *RUN_DIGITS, "samples.npy", "-o", "out/outputs.npz", "--engine=numpy"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores SIGINT
    ) as process:
        process.stdout.readline()
        process.send_signal(signal_number)
        _, stderr = process.communicate()
    assert process.returncode == 128 + signal_number
    assert b"Traceback" not in stderr
    assert not os.path.exists("out")


@pytest.mark.parametrize("output_name", ["out.npz", "out.h5"])
def test_write_failure_reports_one_line_error_and_leaves_no_file(output_name):
    if output_name.endswith(".h5"):
        pytest.importorskip("h5py")
    np.save("samples.npy", np.zeros((3, 8, 8, 1), np.int8))
    process = subprocess.run(
        [sys.executable, "-B", *RUN_DIGITS, "samples.npy", "-o", output_name, "--engine=numpy"],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
    )
    assert (process.returncode, process.stderr) == (2, "error: File too large\n")
    assert os.listdir() == ["samples.npy"]


def test_run_on_npy_imports_no_unneeded_library():
    command = [sys.executable, "-X", "importtime", *RUN_DIGITS, MODELS / "digit.npy"]
    import_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in import_log.splitlines()}
    assert "numpy" in modules
    assert not modules & {"rich", "PIL", "h5py", "jinja2", "soundfile", "distributed", "multiprocessing"}
