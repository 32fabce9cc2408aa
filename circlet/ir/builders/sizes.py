"""Tensors of sizes, such as the result of SHAPE, which stay symbolic through integer arithmetic."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from circlet.ir.builders.math import concat
from circlet.ir.ops.data_movement import VIEWS, Concat, Gather, Reshape
from circlet.ir.ops.dynamic import SizeValue
from circlet.ir.ops.elementwise import Cast, Map, Select
from circlet.ir.ops.reduction import Reduce
from circlet.ir.primitive import Array
from circlet.ir.symbolic import assume_non_negative, get_size_environment, is_symbolic, to_size
from circlet.ir.value import Value, as_value, constant

_MAX_ELEMENTS = 64  # of a tensor of sizes
_MAX_EXACT_FLOAT32 = 1 << 24


def _divide_truncating(a: int, b: int) -> int:
    return a // b if (a >= 0) == (b >= 0) else -(-a // b)


_SCALAR_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": _divide_truncating,
    "rem": lambda a, b: a - b * _divide_truncating(a, b),
    "neg": lambda a: -a,
    "floor": lambda a: a,
    "ceil": lambda a: a,
    "max": max,
    "min": min,
    "eq": lambda a, b: a == b,
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
    "and": lambda a, b: a & b,
    "or": lambda a, b: a | b,
    "xor": lambda a, b: a ^ b,
}


def make_size_vector(sizes: Sequence[int], dtype: DTypeLike) -> Value:
    if not is_symbolic(*sizes):
        return constant(sizes, dtype)
    return concat([as_value(size, np.dtype(dtype)).reshape(1) for size in sizes], 0)


def split_vector(vector: Value) -> list[Value]:
    """Return the elements as scalars. If `vector` is a concatenation, its constant parts stay constant."""
    source = vector.operands[0] if isinstance(vector.primitive, Reshape) else vector
    if isinstance(source.primitive, Concat) and source.rank == 1:
        return [scalar for part in source.operands for scalar in split_vector(part)]
    return [vector.reshape(vector.size)[index] for index in range(vector.size)]


def _to_object_array(item: Any) -> Array:
    if isinstance(item, np.ndarray):
        return item.astype(object)
    array = np.empty((), object)
    array[()] = item
    return array


def _apply_to_sizes(value: Value, operands: list[Array]) -> Any:
    match value.primitive:
        case SizeValue(size):
            return size
        case Map(function) if function in _SCALAR_FUNCTIONS:
            if function in ("div", "rem") and (value.dtype.kind == "f" or not all(operands[1].flat)):
                return None
            return np.frompyfunc(_SCALAR_FUNCTIONS[function], len(operands), 1)(*operands)
        case Cast() if value.dtype.kind != "b":
            return np.frompyfunc(to_size, 1, 1)(operands[0])
        case Select():
            return np.where(operands[0].astype(bool), *operands[1:])
        case Reduce("sum" | "prod" as kind, axes) if value.dtype.kind != "f":
            return (np.add if kind == "sum" else np.multiply).reduce(operands[0], axes, keepdims=True)
        case Gather(axis) if not is_symbolic(*operands[1].flat):
            indices = operands[1].astype(np.int64)
            is_in_range = ((indices >= 0) & (indices < operands[0].shape[axis])).all()
            return operands[0].take(indices, axis) if is_in_range else None
        case primitive if isinstance(primitive, (*VIEWS, Concat)):
            return primitive.evaluate(*operands)
    return None


def _is_representable(size: int, value: Value) -> bool:
    """Return whether `size` fits the dtype of `value`, so that the arithmetic on it was exact."""
    if value.dtype.kind == "b":
        return True
    limit = _MAX_EXACT_FLOAT32 if value.dtype.kind == "f" else min(int(np.iinfo(value.dtype).max), 1 << 60)
    return assume_non_negative(limit - size) and assume_non_negative(size + limit * (value.dtype.kind != "u"))


def _evaluate_sizes(value: Value, memo: dict[Value, Array | None]) -> Array | None:
    """As `evaluate_sizes`, but also for float32 whole numbers: converters scale image sizes in that type."""
    is_float = value.dtype == np.float32
    if not (is_float or value.dtype.kind in "biu") or is_symbolic(*value.shape) or value.size > _MAX_ELEMENTS:
        return None
    if value.data is not None:
        if not is_float:
            return value.data.astype(object)
        is_whole = all(number.is_integer() for number in value.data.ravel().tolist())
        return _to_object_array(np.frompyfunc(int, 1, 1)(value.data)) if is_whole else None
    if value not in memo:
        memo[value], operands = None, list[Array]()
        for operand in value.operands:
            if (
                isinstance(value.primitive, Select)
                and len(operands) == 2
                and all(operands[0].flat)
                and not operand.shape
            ):
                sizes = np.zeros(operand.shape, object)  # the unselected branch may be anything, such as inf
            elif (evaluated := _evaluate_sizes(operand, memo)) is not None:
                sizes = evaluated
            else:
                return None
            operands.append(sizes)
        if (result := _apply_to_sizes(value, operands)) is not None:
            array = _to_object_array(result)
            memo[value] = array if all(_is_representable(size, value) for size in array.flat) else None
    return memo[value]


def evaluate_sizes(value: Value) -> Array | None:
    """Return `value` as an object array of sizes, or None unless it depends only on sizes and constants."""
    is_candidate = value.dtype.kind in "biu" and (value.data is not None or get_size_environment().samples)
    return _evaluate_sizes(value, {}) if is_candidate else None
