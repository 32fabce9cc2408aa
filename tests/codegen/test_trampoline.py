"""The CPython trampoline validates every array, and the layout of NumPy's array object."""

import sys
from enum import IntEnum

import numpy as np
import pytest

from circlet.codegen.runtime import trampoline
from circlet.errors import RunError
from tests.codegen.support import compile_native, trace_program

X = np.arange(1, 13, dtype=np.int32).reshape(3, 4)


@pytest.fixture(scope="module")
def try_fast_call():
    return compile_native(trace_program(lambda x: [24 / x, x.sum()], [X])).try_fast_call


def test_outputs_are_allocated_or_overwritten(try_fast_call):
    outputs = []
    assert try_fast_call((), (X,), outputs)
    first = outputs[0]
    assert try_fast_call((), (X * 2,), outputs)
    assert outputs[0] is first and np.array_equal(first, 12 // X) and outputs[1] == 2 * X.sum()


@pytest.mark.parametrize(
    "inputs",
    [
        *((), (X, X), (None,), (X.tolist(),), (np.ma.array(X),)),
        *((X[:2],), (X.ravel(),), (X[None],), (X.reshape(4, 3),), (X[::-1],), (np.asfortranarray(X),)),
        *((X.astype(dtype),) for dtype in (np.uint32, np.float32, np.int16, ">i4")),
    ],
)
def test_mismatched_inputs_are_rejected(try_fast_call, inputs):
    outputs = []
    assert try_fast_call((), inputs, outputs) is False and not outputs


def test_undersized_outputs_are_rejected(try_fast_call):
    assert not try_fast_call((), (X,), [X[:1].copy(), np.array(0, np.int32)])


def test_reference_counts_are_unchanged_by_success_and_failure(try_fast_call):
    zeros, outputs = X * 0, []
    before = sys.getrefcount(X), sys.getrefcount(zeros), sys.getrefcount(X.dtype)
    for _ in range(100):
        with pytest.raises(RunError, match="division by zero"):
            try_fast_call((), (zeros,), [])
        assert try_fast_call((), (X,), outputs)
        outputs.clear()
    after = sys.getrefcount(X), sys.getrefcount(zeros), sys.getrefcount(X.dtype)
    assert np.abs(np.subtract(after, before)).max() < 10


def test_unknown_array_layout_is_detected(monkeypatch):
    assert trampoline.has_expected_array_layout()
    fields = {field.name: field.value for field in trampoline.ArrayObjectField}
    swapped = fields | {"DATA": fields["DTYPE"], "DTYPE": fields["DATA"]}
    monkeypatch.setattr(trampoline, "ArrayObjectField", IntEnum("ArrayObjectField", swapped))
    assert not trampoline.has_expected_array_layout()
