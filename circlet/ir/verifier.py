"""Checks the invariants that every pass must preserve."""

from circlet.errors import ModelError
from circlet.ir.ops.control_flow import GetResult, Loop, ParallelLoop
from circlet.ir.primitive import TUPLE_DTYPE, TensorType, TuplePrimitive
from circlet.ir.program import Program
from circlet.ir.value import Value


class VerificationError(Exception):
    """An invariant of the compiler's data structures is violated, which is a bug in circlet."""


def _get_types(values: tuple[Value, ...]) -> list[TensorType]:
    return [(value.shape, value.dtype) for value in values]


def _require_equal(subject: object, attribute: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise VerificationError(f"{subject}: {attribute} is {actual}, expected {expected}")


def _verify_loop(value: Value, loop: Loop) -> None:
    verify_program(loop.body)
    carried_count = loop.carried_count
    _require_equal(value, "the operand types", _get_types(value.operands), _get_types(loop.body.inputs[1:]))
    carried_results = _get_types(loop.body.outputs[:carried_count])
    _require_equal(value, "the carried types", carried_results, _get_types(value.operands[:carried_count]))


def _verify_operation(value: Value) -> None:
    assert value.primitive is not None
    if any(operand.creation_index >= value.creation_index for operand in value.operands):
        raise VerificationError(f"{value}: an operand was created after its user")
    try:
        inferred_type = value.primitive.infer_type(*value.operands)
    except ModelError as error:
        raise VerificationError(f"{value}: {error}") from error
    _require_equal(value, "the type", (value.shape, value.dtype), inferred_type)
    if isinstance(value.primitive, GetResult):
        producer = value.operands[0].primitive
        if not isinstance(producer, TuplePrimitive):
            raise VerificationError(f"{value}: the operand is {producer}, expected a loop or a host callback")
        _require_equal(value, "the type", inferred_type, producer.result_types[value.primitive.index])
    elif any(operand.dtype == TUPLE_DTYPE for operand in value.operands):
        raise VerificationError(f"{value}: only GetResult can take a tuple operand")
    if isinstance(value.primitive, Loop):
        _verify_loop(value, value.primitive)
    elif isinstance(value.primitive, ParallelLoop):
        verify_program(body := value.primitive.body)
        _require_equal(value, "the operand types", _get_types(value.operands), _get_types(body.inputs[1:]))


def verify_program(program: Program, original: Program | None = None) -> None:
    """Raise `VerificationError` unless `program` is well typed, acyclic and closed over its parameters.

    If it was rewritten from `original`, its results must also have the original types.
    """
    parameters = set(program.parameters)
    for value in program.values:
        if value.primitive is not None:
            _verify_operation(value)
        elif value.data is not None:
            _require_equal(
                value, "the data type", (value.data.shape, value.data.dtype), (value.shape, value.dtype)
            )
        elif value not in parameters:
            raise VerificationError(f"{value}: the placeholder is not a parameter of the program")
    for before, after in program.state:
        _require_equal(before, "the updated type", (after.shape, after.dtype), (before.shape, before.dtype))
    if original is not None:
        _require_equal(
            "program", "the output types", _get_types(program.outputs), _get_types(original.outputs)
        )
