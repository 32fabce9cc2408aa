"""Creates the built-in function that runs a frame. `llvm/cpython_trampoline.py` emits its code."""

import ctypes
import importlib
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from circlet.codegen.abi import NPY_ARRAY_C_CONTIGUOUS, ApiFunction, ArrayObjectField, TrampolineField
from circlet.ir import Array, DType, FastCall, Shape

_NUMPY_API_INDICES = {  # fixed by NumPy's C API
    ApiFunction.PyArray_Type: 2,
    ApiFunction.PyArray_EquivTypes: 182,
    ApiFunction.PyArray_Empty: 184,
}
_METH_FASTCALL = 0x80
_new_builtin_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


class TensorSpec(NamedTuple):
    frame_index: int  # the word that receives the array's data pointer
    dtype: DType
    shape: Shape


class _Closure(np.ndarray):
    """The words of `TrampolineField`, with references to the objects that they point to."""

    referents: object


def has_expected_array_layout() -> bool:
    """Return whether NumPy's PyArrayObject matches `ArrayObjectField`, which the trampoline reads."""
    if np.ndarray.__basicsize__ < object.__basicsize__ + 8 * (max(ArrayObjectField) + 1):
        return False
    array = np.zeros((2, 3, 5), np.int16)

    def read_field(
        field: ArrayObjectField, c_type: type[ctypes.c_int | ctypes.c_size_t] = ctypes.c_size_t
    ) -> int:
        return c_type.from_address(id(array) + object.__basicsize__ + 8 * field).value

    return (
        read_field(ArrayObjectField.TYPE) == id(np.ndarray)
        and read_field(ArrayObjectField.DATA) == array.ctypes.data
        and read_field(ArrayObjectField.RANK, ctypes.c_int) == array.ndim
        and read_field(ArrayObjectField.DTYPE) == id(array.dtype)
        and read_field(ArrayObjectField.FLAGS, ctypes.c_int) == array.flags.num
        and array.flags.num & 3 == NPY_ARRAY_C_CONTIGUOUS
        and tuple((ctypes.c_int64 * array.ndim).from_address(read_field(ArrayObjectField.SHAPE)))
        == array.shape
    )


@cache
def _build_api_table() -> Array:
    prototype = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_int64), ctypes.py_object, ctypes.c_char_p)
    capsule = importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API
    numpy_api = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    addresses = [
        numpy_api[_NUMPY_API_INDICES[function]]
        if function in _NUMPY_API_INDICES
        else ctypes.cast(ctypes.pythonapi[function.name], ctypes.c_void_p).value
        for function in ApiFunction
    ]
    return np.array(addresses, np.int64)


def create_trampoline(
    code_address: int,
    frame: Array,
    lock: Array,
    specs: Sequence[Sequence[TensorSpec]],
    exit_handler: Callable[..., None],
) -> FastCall:
    """Return a built-in function that runs `frame`. `specs` describes the state, inputs and outputs."""
    all_specs = [spec for group in specs for spec in group]
    shapes = [np.array(spec.shape, np.intp) for spec in all_specs]
    words = [0] * TrampolineField.ARRAY_COUNTS + [len(group) for group in specs]
    words[TrampolineField.API_TABLE] = _build_api_table().ctypes.data
    words[TrampolineField.LOCK] = lock.ctypes.data
    words[TrampolineField.FRAME] = frame_address = frame.ctypes.data
    words[TrampolineField.EXIT_HANDLER] = id(exit_handler)
    for spec, shape in zip(all_specs, shapes, strict=True):
        words += [
            frame_address + frame.itemsize * spec.frame_index,
            id(spec.dtype),
            shape.size,
            shape.ctypes.data,
        ]
    name = ctypes.create_string_buffer(b"circlet_call")
    method_definition = np.array([ctypes.addressof(name), code_address, _METH_FASTCALL, 0], np.int64)
    closure = np.array(words, np.int64).view(_Closure)
    closure.referents = (
        _build_api_table(),
        frame,
        lock,
        exit_handler,
        all_specs,
        shapes,
        name,
        method_definition,
    )
    return _new_builtin_function(method_definition.ctypes.data, closure, None)
