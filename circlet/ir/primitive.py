"""The base class of primitives, and shared type inference rules."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from circlet.errors import ModelError
from circlet.ir.symbolic import is_same_size

Array = NDArray[Any]
DType = np.dtype[Any]
type Shape = tuple[int, ...]
type TensorType = tuple[Shape, DType]

# The dtype of a primitive with several results, which `GetResult` extracts.
TUPLE_DTYPE = np.dtype([("results", object)])


class HasType(Protocol):
    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> DType: ...


class Primitive:  # not an ABC, for which `isinstance` is several times slower
    """A pure function of arrays. `infer_type` proves every bound that generated code relies on."""

    @abstractmethod
    def infer_type(self, *operands: Any) -> TensorType:
        """Return the result's shape and dtype. Raise a ModelError if the operand types are invalid."""

    @abstractmethod
    def evaluate(self, *operands: Any) -> Any:
        """Compute the result with NumPy, which defines the semantics.

        The result may be a view of an operand. Operands are never modified.
        """


class TuplePrimitive(Primitive):
    """A primitive with several results, which `GetResult` extracts."""

    if TYPE_CHECKING:

        @property
        def result_types(self) -> tuple[TensorType, ...]: ...

    def infer_type(self, *operands: HasType) -> TensorType:
        return (), TUPLE_DTYPE


def require_axis(axis: int, rank: int) -> None:
    if not 0 <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for rank {rank}")


def infer_broadcast_shape(*operands: HasType) -> Shape:
    shapes = {operand.shape for operand in operands if operand.shape}
    if len(shapes) <= 1:
        return shapes.pop() if shapes else ()
    result = [1] * max(len(operand.shape) for operand in operands)
    for operand in operands:
        for axis, size in enumerate(operand.shape, len(result) - len(operand.shape)):
            if is_same_size(size, 1) or is_same_size(size, result[axis]):
                continue
            if result[axis] == 1:
                result[axis] = size
            elif size not in (result[axis], 1):
                shape_list = " and ".join(str(list(operand.shape)) for operand in operands)
                raise ModelError(f"shapes {shape_list} do not broadcast")
    return tuple(result)


def infer_common_dtype(*operands: HasType) -> DType:
    dtype = operands[0].dtype
    for operand in operands[1:]:
        if operand.dtype != dtype:
            raise ModelError(f"operand types differ: {dtype} and {operand.dtype}")
    return dtype
