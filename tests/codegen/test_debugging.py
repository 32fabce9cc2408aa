"""CIRCLET_DUMP_DIR, CIRCLET_DISABLE_PASSES and the verifiers."""

from dataclasses import replace

import numpy as np
import pytest

import circlet
from circlet.codegen.passes import pipeline
from circlet.codegen.plan.verifier import verify_schedule
from circlet.codegen.planner import PASS_NAMES
from circlet.ir import constant, dense, tanh
from circlet.ir.verifier import VerificationError
from tests.codegen.c_harness import assert_outputs_close
from tests.codegen.support import plan_function
from tests.support import MODELS, make_random_array, make_random_inputs


def test_dump_directory_receives_every_stage_of_each_program(tmp_path, monkeypatch):
    monkeypatch.setenv("CIRCLET_DUMP_DIR", str(tmp_path))
    for _ in range(2):  # the second load must bypass the plan cache
        circlet.load(MODELS / "digits_i8.tflite")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["program-0", "program-1"]
    dumps = {path.name[3:]: path.read_text() for path in (tmp_path / "program-1").iterdir()}
    assert {f"{name}.ir" for name in pipeline.OPTIONAL_PASS_NAMES} < dumps.keys()
    assert "rescale" in dumps["input.ir"] and "rescale" not in dumps["lower_requantize.ir"]
    assert "operator 0 (CONV_2D)" in dumps["schedule.txt"]
    assert "call kernel0" in dumps["bytecode.txt"]
    assert "@kernel0(" in dumps["kernels.ll"] and "kernel0:" in dumps["kernels.s"]


@pytest.mark.parametrize("disabled", [*PASS_NAMES, ",".join(PASS_NAMES)])
@pytest.mark.parametrize("name", ["digits_i8", "digits_f32"])
def test_disabling_passes_does_not_change_results(name, disabled, monkeypatch):
    monkeypatch.setenv("CIRCLET_DISABLE_PASSES", disabled)
    net, numpy_net = (circlet.load(MODELS / f"{name}.tflite", engine) for engine in ("native", "numpy"))
    inputs = make_random_inputs(net.model)
    assert_outputs_close(net.model, [net.run(*inputs)], [numpy_net.run(*inputs)])


def test_unknown_pass_name_is_rejected(monkeypatch):
    monkeypatch.setenv("CIRCLET_DISABLE_PASSES", "simplfy")
    with pytest.raises(circlet.InputError, match=r"'simplfy'.*simplify"):
        circlet.load(MODELS / "digits_i8.tflite")


@pytest.fixture
def plan():
    """Three kernel calls in a chain, with two arena buffers between them."""

    def build_layers(x):
        for seed in range(3):
            x = tanh(dense(x, constant(make_random_array((32, 32), seed=seed))))
        return x

    return plan_function(build_layers, np.zeros((4, 32), np.float32))


def test_program_verifier_names_the_faulty_pass(monkeypatch):
    faulty_pass = pipeline.Pass(
        "faulty", lambda program, _: program.replace_results([program.results[0].cast(np.int8)])
    )
    monkeypatch.setattr(pipeline, "_PASSES", (faulty_pass,))
    with pytest.raises(VerificationError, match="after stage faulty"):
        plan_function(tanh, np.zeros(4, np.float32))


def test_schedule_verifier_detects_out_of_bounds_access(plan):
    buffer = plan.schedule.body[0].result_buffer
    object.__setattr__(buffer, "nbytes", buffer.nbytes - 1)
    with pytest.raises(VerificationError, match=r"statement 0.*out of bounds"):
        verify_schedule(plan.schedule, plan.layout)


@pytest.mark.parametrize("removed_index", [0, 2])
def test_schedule_verifier_detects_unwritten_bytes(plan, removed_index):
    body = list(plan.schedule.body)
    del body[removed_index]
    with pytest.raises(VerificationError, match="never written"):
        verify_schedule(replace(plan.schedule, body=tuple(body)), plan.layout)


def test_schedule_verifier_detects_overlapping_live_buffers(plan):
    first, second = (call.result_buffer for call in plan.schedule.body[:2])
    addresses = plan.layout.addresses | {second: plan.layout.addresses[first]}
    with pytest.raises(VerificationError, match="overlapping buffer"):
        verify_schedule(plan.schedule, replace(plan.layout, addresses=addresses))
