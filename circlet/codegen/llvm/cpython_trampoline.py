"""The machine code of the built-in function `trampoline(state, inputs, outputs)`, through which Python calls.

It checks the arrays, binds their memory to a frame, and runs the driver without the GIL. Through ctypes and
NumPy the same takes over a microsecond, which is most of a small model's time.
"""

from collections.abc import Iterator

from circlet.codegen.abi import (
    NPY_ARRAY_C_CONTIGUOUS,
    TENSOR_SPEC_WORDS,
    TRAMPOLINE_SYMBOL,
    WORD_BYTES,
    ApiFunction,
    ArrayObjectField,
    ExitStatus,
    FrameField,
    TensorSpecField,
    TrampolineField,
)
from circlet.codegen.llvm.dispatch_loop import roll_back, run_frame
from circlet.codegen.llvm.ir_builder import NULL, Index, IRValue, make_constant
from circlet.codegen.llvm.module import FunctionDefinition
from circlet.codegen.llvm.scalar_builder import ScalarBuilder, define_function, emit_functions
from circlet.codegen.targets import Target

_STATE, _INPUTS, _OUTPUTS = _PYTHON_ARGUMENTS = range(3)
_PYTHON_ERROR, _REJECTED, _ACCEPTED = -1, 0, 1


def _call_api(
    builder: ScalarBuilder, api: IRValue, function: ApiFunction, *arguments: Index, result_type: str = "ptr"
) -> IRValue:
    return builder.emit_call(builder.emit_load(api, function, "ptr"), *arguments, result_type=result_type)


def _call_void_api(builder: ScalarBuilder, api: IRValue, function: ApiFunction, argument: IRValue) -> None:
    builder.emit_line(f"call void {builder.emit_load(api, function, 'ptr').name}({argument})")


def _skip_object_header(builder: ScalarBuilder, array: IRValue) -> IRValue:
    return builder.emit_offset(array, object.__basicsize__)


@define_function("bind_array", api="ptr", array="ptr", spec="ptr")
def bind_array(builder: ScalarBuilder, api: IRValue, array: IRValue, spec: IRValue) -> None:
    """If `array` is a C-contiguous ndarray that matches `spec`, store its data pointer in the frame."""

    def reject_unless_equal(actual: IRValue, expected: IRValue) -> None:
        builder.emit_return_if(builder.emit_not_equal(actual, expected), _REJECTED)

    fields, rank = _skip_object_header(builder, array), builder.emit_load(spec, TensorSpecField.RANK)
    reject_unless_equal(
        builder.emit_load(fields, ArrayObjectField.TYPE), builder.emit_load(api, ApiFunction.PyArray_Type)
    )
    reject_unless_equal(
        builder.emit_cast("sext", builder.emit_load(fields, ArrayObjectField.RANK, "i32"), "i64"), rank
    )
    flags = builder.emit_load(fields, ArrayObjectField.FLAGS, "i32")
    builder.emit_return_if(
        builder.emit_equal(builder.emit_binary("and", flags, NPY_ARRAY_C_CONTIGUOUS), 0), _REJECTED
    )
    dtypes = (
        builder.emit_load(fields, ArrayObjectField.DTYPE, "ptr"),
        builder.emit_load(spec, TensorSpecField.DTYPE, "ptr"),
    )
    are_equivalent = _call_api(builder, api, ApiFunction.PyArray_EquivTypes, *dtypes, result_type="i8")
    builder.emit_return_if(builder.emit_equal(are_equivalent, 0), _REJECTED)
    with builder.emit_if(builder.emit_not_equal(rank, 0)), builder.emit_loop(0, rank) as axis:
        reject_unless_equal(
            builder.emit_load(builder.emit_load(fields, ArrayObjectField.SHAPE, "ptr"), axis.index),
            builder.emit_load(builder.emit_load(spec, TensorSpecField.SHAPE, "ptr"), axis.index),
        )
    base_address = builder.emit_load(spec, TensorSpecField.BASE_ADDRESS, "ptr")
    builder.emit_store(base_address, 0, builder.emit_load(fields, ArrayObjectField.DATA))
    builder.emit_return(_ACCEPTED)


def _append_new_output(builder: ScalarBuilder, api: IRValue, spec: IRValue, outputs: IRValue) -> None:
    dtype, rank = (
        builder.emit_load(spec, TensorSpecField.DTYPE, "ptr"),
        builder.emit_load(spec, TensorSpecField.RANK, "i32"),
    )
    _call_void_api(builder, api, ApiFunction.Py_IncRef, dtype)  # PyArray_Empty steals a reference
    shape, is_fortran = builder.emit_load(spec, TensorSpecField.SHAPE, "ptr"), make_constant(0, "i32")
    array = _call_api(builder, api, ApiFunction.PyArray_Empty, rank, shape, dtype, is_fortran)
    builder.emit_return_if(builder.emit_equal(array, NULL), _PYTHON_ERROR)
    append_status = _call_api(builder, api, ApiFunction.PyList_Append, outputs, array, result_type="i32")
    _call_void_api(builder, api, ApiFunction.Py_DecRef, array)
    builder.emit_return_if(builder.emit_not_equal(append_status, 0), _PYTHON_ERROR)


@define_function("bind_arguments", api="ptr", closure="ptr", arguments="ptr")
def bind_arguments(builder: ScalarBuilder, api: IRValue, closure: IRValue, arguments: IRValue) -> None:
    """Bind the state tuple, the inputs tuple and the outputs list, which is filled first if it is empty."""
    first_spec = builder.emit_word_address(closure, TrampolineField.FIRST_TENSOR_SPEC)
    for argument in _PYTHON_ARGUMENTS:
        arrays = builder.emit_load(arguments, argument, "ptr")
        expected_count = builder.emit_load(closure, TrampolineField.ARRAY_COUNTS + argument)
        count = _call_api(builder, api, ApiFunction.PyObject_Size, arrays, result_type="i64")
        allocates = builder.emit_equal(count, 0) if argument == _OUTPUTS else make_constant("false", "i1")
        is_valid_count = builder.emit_binary("or", builder.emit_equal(count, expected_count), allocates)
        builder.emit_return_if(builder.emit_equal(is_valid_count, 0), _REJECTED)
        with (
            builder.emit_if(builder.emit_not_equal(expected_count, 0)),
            builder.emit_loop(0, expected_count) as item,
        ):
            spec = builder.emit_offset(first_spec, item.index, WORD_BYTES * TENSOR_SPEC_WORDS)
            if argument == _OUTPUTS:
                with builder.emit_if(allocates):
                    _append_new_output(builder, api, spec, arrays)
            get_item = ApiFunction.PyList_GetItem if argument == _OUTPUTS else ApiFunction.PyTuple_GetItem
            array = _call_api(builder, api, get_item, arrays, item.index)
            builder.emit_return_if(builder.emit_equal(array, NULL), _PYTHON_ERROR)
            builder.emit_return_if(
                builder.emit_equal(builder.emit_call(bind_array, api, array, spec), _REJECTED), _REJECTED
            )
        first_spec = builder.emit_offset(first_spec, expected_count, WORD_BYTES * TENSOR_SPEC_WORDS)
    builder.emit_return(_ACCEPTED)


@define_function("bind_and_run", api="ptr", closure="ptr", arguments="ptr")
def bind_and_run(builder: ScalarBuilder, api: IRValue, closure: IRValue, arguments: IRValue) -> None:
    """Run the frame to completion, calling `exit_handler(state, inputs, outputs)` at every other exit."""
    outcome = builder.emit_call(bind_arguments, api, closure, arguments)
    frame = builder.emit_load(closure, TrampolineField.FRAME, "ptr")
    builder.emit_return_if(builder.emit_not_equal(outcome, _ACCEPTED), outcome)
    builder.emit_store(frame, FrameField.PROGRAM_COUNTER, 0)
    builder.emit_store(frame, FrameField.ROLLBACK_TARGET, 0)
    with builder.emit_infinite_loop():
        thread_state = _call_api(builder, api, ApiFunction.PyEval_SaveThread)
        builder.emit_store(frame, FrameField.STATUS, builder.emit_call(run_frame, frame))
        _call_void_api(builder, api, ApiFunction.PyEval_RestoreThread, thread_state)
        is_done = builder.emit_equal(builder.emit_load(frame, FrameField.STATUS), ExitStatus.DONE.value)
        builder.emit_return_if(is_done, _ACCEPTED)
        handler = builder.emit_load(closure, TrampolineField.EXIT_HANDLER, "ptr")
        result = _call_api(
            builder, api, ApiFunction.PyObject_Vectorcall, handler, arguments, len(_PYTHON_ARGUMENTS), NULL
        )
        with builder.emit_if(builder.emit_equal(result, NULL)):
            builder.emit_call(roll_back, frame)
            builder.emit_return(_PYTHON_ERROR)
        _call_void_api(builder, api, ApiFunction.Py_DecRef, result)


@define_function(TRAMPOLINE_SYMBOL, closure_array="ptr", arguments="ptr", argument_count="i64")
def enter_from_python(
    builder: ScalarBuilder, closure_array: IRValue, arguments: IRValue, argument_count: IRValue
) -> None:
    """A METH_FASTCALL function. It returns False, having run nothing, for a mismatch or a busy frame."""
    closure = builder.emit_load(_skip_object_header(builder, closure_array), ArrayObjectField.DATA, "ptr")
    api, outcome = builder.emit_load(closure, TrampolineField.API_TABLE, "ptr"), builder.emit_alloca(1)
    builder.emit_store(outcome, 0, _REJECTED)
    lock = builder.emit_load(closure, TrampolineField.LOCK, "ptr")
    with (
        builder.emit_if(builder.emit_equal(argument_count, len(_PYTHON_ARGUMENTS))),
        builder.emit_if(builder.emit_equal(builder.emit_atomic_rmw("xchg", lock, 0, 1), 0)),
    ):
        builder.emit_store(outcome, 0, builder.emit_call(bind_and_run, api, closure, arguments))
        builder.emit_store(lock, 0, 0, "release")
    builder.emit_return_if(builder.emit_equal(builder.emit_load(outcome, 0), _PYTHON_ERROR), 0)  # NULL
    builder.emit_return(
        _call_api(builder, api, ApiFunction.PyBool_FromLong, builder.emit_load(outcome, 0), result_type="i64")
    )


def emit_trampoline(target: Target) -> Iterator[FunctionDefinition]:
    return emit_functions((bind_array, bind_arguments, bind_and_run, enter_from_python), target)
