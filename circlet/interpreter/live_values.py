"""The values that a segment passes to the next one at compile time: constants, and tensors of sizes."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from circlet.interpreter.runtime_graph import Slot
from circlet.ir import Array, DType, Shape, Value, make_size_vector
from circlet.ir.symbolic import is_symbolic

# A pseudo-input of a segment. Its shape lists the live sizes, so that they get symbols as dimensions do.
LIVE_SIZES_SLOT = -1

_MAX_KEYED_ELEMENTS = 64  # a constant of up to this size is keyed by its contents, a larger one by identity


def make_contents_key(array: Array) -> Hashable:
    """Return a cache key for the shape and the elements of `array`."""
    return array.shape, tuple(array.flat) if array.dtype.kind == "O" else array.tobytes()


class _LiveSize(NamedTuple):
    axis: int  # in the shape of `LIVE_SIZES_SLOT`


class _SizeTensor(NamedTuple):
    shape: Shape
    dtype: DType
    elements: tuple[int | _LiveSize, ...]


class LiveConstants:
    """The values that are read after a graph break, and that depend only on constants and shapes."""

    def __init__(
        self,
        values: dict[Slot, Value],
        folded_bytes: int = 0,
        size_tensors: Mapping[Slot, tuple[Array, DType]] | None = None,
    ) -> None:
        """`size_tensors` has the result of `evaluate_sizes`, and the dtype, of each tensor of sizes."""
        self._values = values
        self.folded_bytes = folded_bytes  # of all constants that the earlier segments folded
        axes: dict[int, _LiveSize] = {}

        def encode_size(size: int) -> int | _LiveSize:
            return axes.setdefault(size, _LiveSize(len(axes))) if is_symbolic(size) else size

        self._size_tensors = {
            slot: _SizeTensor(sizes.shape, dtype, tuple(map(encode_size, sizes.flat)))
            for slot, (sizes, dtype) in (size_tensors or {}).items()
        }
        self.sizes = tuple(axes)  # in the symbols of the segment before the graph break
        value_keys = (
            (
                slot,
                value
                if value.data is None or value.size > _MAX_KEYED_ELEMENTS
                else make_contents_key(value.data),
            )
            for slot, value in values.items()
        )
        self.cache_key = frozenset((*value_keys, *self._size_tensors.items()))

    def make_bindings(self, sizes: Sequence[int]) -> dict[Slot, Value]:
        """Return the value of each slot. `sizes` stands for `self.sizes` in the segment being lowered."""
        bindings = dict(self._values)
        for slot, (shape, dtype, elements) in self._size_tensors.items():
            resolved = [sizes[item.axis] if isinstance(item, _LiveSize) else item for item in elements]
            bindings[slot] = make_size_vector(resolved, dtype).reshape(*shape)
        return bindings


NO_CONSTANTS = LiveConstants({})
