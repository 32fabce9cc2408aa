"""Records how constants are folded, so that a cached plan can recompute its weights and not store them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from circlet.ir.primitive import Array, DType, HasType, Primitive, TensorType
from circlet.records import record

type ConstantSource = Derivation | Array

MAX_PARAMETER_ELEMENTS = 16  # a constant of up to this size counts as a parameter of an operator, not weights
_MAX_NODE_COUNT = 128  # bounds the recursion depth and the work of evaluating a derivation

_is_recording = ContextVar("is_recording_derivations", default=False)


@record(eq=False)
class Derivation:
    """The constant `primitive(*operands)`."""

    primitive: Primitive
    operands: tuple[ConstantSource, ...]
    dtype: DType
    node_count: int = 1


class Untraced(Primitive):
    """The identity, on an array that may have been computed from weights in an unrecorded way.

    It cannot be pickled, which keeps the array out of the cache.
    """

    def infer_type(self, array: HasType) -> TensorType:
        return array.shape, array.dtype

    def evaluate(self, array: Array) -> Array:
        return array

    def __repr__(self) -> str:
        return "Untraced()"

    def __reduce__(self) -> str:
        raise TypeError("an untraced constant cannot be pickled")


def _may_hold_weights(source: ConstantSource) -> bool:
    """A model's own arrays are read-only, unlike those that kernels compute."""
    if not isinstance(source, Derivation):
        return not source.flags.writeable and source.size > MAX_PARAMETER_ELEMENTS
    return isinstance(source.primitive, Untraced) or any(map(_may_hold_weights, source.operands))


def mark_untraced(data: Array, operands: Iterable[ConstantSource]) -> Derivation | None:
    """Return the derivation of `data`, which unrecorded code has computed from `operands`."""
    if data.size > MAX_PARAMETER_ELEMENTS and any(map(_may_hold_weights, operands)):
        return Derivation(Untraced(), (data,), data.dtype)
    return None


def make_derivation(
    primitive: Primitive, operands: tuple[ConstantSource, ...], data: Array
) -> Derivation | None:
    """Return the derivation of `data`, which is `primitive(*operands)`."""
    node_count = 1 + sum(operand.node_count for operand in operands if isinstance(operand, Derivation))
    if node_count > _MAX_NODE_COUNT and isinstance(data, np.ndarray):  # a `VaryingArray` has no contents
        return mark_untraced(data, operands)
    return Derivation(primitive, operands, data.dtype, node_count)


def get_memory_owner(array: Array) -> Array:
    """Return the outermost array that `array` is a view of."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def evaluate_constant(source: ConstantSource) -> Array:
    def evaluate(item: ConstantSource) -> Array:
        if not isinstance(item, Derivation):
            return item
        return np.asarray(item.primitive.evaluate(*map(evaluate, item.operands)), item.dtype)

    with np.errstate(all="ignore"):
        return evaluate(source)


@contextmanager
def record_derivations(is_enabled: bool = True) -> Iterator[None]:
    """Give each constant that is folded in the block a `Value.derivation`."""
    with _is_recording.set(is_enabled):
        yield


is_recording_derivations = _is_recording.get
