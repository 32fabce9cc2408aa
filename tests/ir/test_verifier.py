"""`verify_program` accepts valid programs, and detects each violated invariant."""

import numpy as np
import pytest

from circlet import ir
from circlet.ir.primitive import TUPLE_DTYPE
from circlet.ir.verifier import VerificationError, verify_program

FLOAT32, INT32 = np.dtype(np.float32), np.dtype(np.int32)


def make_vector(primitive, *operands):
    """Return a float32[2] value without type inference."""
    return ir.Value((2,), FLOAT32, primitive, operands)


def make_host_tuple(x, dtype=FLOAT32):
    return ir.Value((), TUPLE_DTYPE, ir.HostCallback(abs, (((2,), dtype),)), (x,))


def get_first_result(operand):
    return make_vector(ir.GetResult(0, ((2,), FLOAT32)), operand)


def make_loop(x, build_body, carried_dtype=FLOAT32):
    carried = ir.placeholder((2,), carried_dtype)
    body = ir.Program((ir.placeholder((), INT32), carried), (build_body(carried),))
    return get_first_result(ir.Value((), TUPLE_DTYPE, ir.Loop(body, 1, 3), (x,)))


def make_cycle(x):
    value = -x
    value.operands = (-value,)
    return value


INVALID_OUTPUTS = {
    "cycle": (make_cycle, "created after its user"),
    "operand types": (lambda x: make_vector(ir.Map("add"), x, x.cast(INT32)), "float32 and int32"),
    "result type": (lambda x: make_vector(ir.Map("lt"), x, x), "the type is .*float32.*expected .*bool"),
    "constant data": (lambda x: ir.Value((2,), FLOAT32, data=np.zeros(3, FLOAT32)), "the data type"),
    "free placeholder": (lambda x: x + ir.placeholder((2,), FLOAT32), "not a parameter"),
    "result of a non-tuple": (get_first_result, "expected a loop or a host callback"),
    "tuple element type": (lambda x: get_first_result(make_host_tuple(x, INT32)), "expected .*int32"),
    "tuple operand": (
        lambda x: ir.Value((), FLOAT32, ir.Cast(FLOAT32), (make_host_tuple(x),)),
        "only GetResult",
    ),
    "loop operand": (lambda x: make_loop(x, abs, INT32), "the operand types"),
    "carried type": (lambda x: make_loop(x, lambda carried: carried.cast(INT32)), "the carried types"),
    "capture in loop body": (lambda x: make_loop(x, lambda carried: carried + x), "not a parameter"),
}


@pytest.fixture
def x():
    return ir.placeholder((2,), FLOAT32)


def test_valid_program_is_accepted(x):
    state = ir.placeholder((2,), FLOAT32)
    outputs = (make_loop(x, abs), get_first_result(make_host_tuple(x)), x + 1)
    program = ir.Program((x,), outputs, ((state, state + x),))
    assert verify_program(program, original=ir.Program((x,), (x, x, x))) is None


@pytest.mark.parametrize(("build_output", "message"), INVALID_OUTPUTS.values(), ids=INVALID_OUTPUTS)
def test_invalid_value_is_detected(x, build_output, message):
    program = ir.Program((x,), (build_output(x),))
    with pytest.raises(VerificationError, match=message):
        verify_program(program)


def test_state_update_of_another_type_is_detected(x):
    with pytest.raises(VerificationError, match="the updated type"):
        verify_program(ir.Program((), (), ((x, x.cast(INT32)),)))


def test_rewrite_that_changes_an_output_type_is_detected(x):
    with pytest.raises(VerificationError, match="the output types"):
        verify_program(ir.Program((x,), (x[:1],)), original=ir.Program((x,), (x,)))
