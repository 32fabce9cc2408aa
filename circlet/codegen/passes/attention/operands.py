"""Traces keys and values back to the tensors that store them, so that a tile reads only its own part."""

import math
from typing import NamedTuple

from circlet.codegen.analysis.affine_index import AffineIndex
from circlet.codegen.plan.fusion import get_view_base
from circlet.ir import Broadcast, Map, UpdateSlice, Value, reapply
from circlet.ir.ops.data_movement import VIEWS

_MONOTONIC_FUNCTIONS = tuple(map(Map, ("mul", "div", "max", "min")))  # with a scalar as the second operand


def is_cache(value: Value) -> bool:
    return value.primitive is None or isinstance(value.primitive, UpdateSlice)


def _is_scaling(value: Value) -> bool:
    return (
        value.primitive in _MONOTONIC_FUNCTIONS
        and value.operands[1].data is not None
        and not value.operands[1].shape
    )


class StoredOperand(NamedTuple):
    """An operand as views of `base`, and the scalings that commute with them. Both are in order."""

    base: Value
    views: list[Value]
    scalings: list[Value]

    @staticmethod
    def trace(value: Value) -> StoredOperand:
        """Scalings are included only for a cache, of which most may be masked."""
        chain, base = [], value
        while isinstance(base.primitive, VIEWS) or _is_scaling(base):
            chain.append(base)
            base = base.operands[0]
        if not is_cache(base):
            base = get_view_base(value)
            chain = chain[: chain.index(base)] if base in chain else chain
        views = [item for item in reversed(chain) if isinstance(item.primitive, VIEWS)]
        return StoredOperand(base, views, [item for item in reversed(chain) if item not in views])

    def apply_views(self, x: Value) -> Value:
        for view in self.views:
            x = reapply(view, (x,))
        return x

    def apply_scalings(self, x: Value) -> Value:
        for scaling in self.scalings:
            x = reapply(scaling, (x, scaling.operands[1]))
        return x

    def count_repetitions(self, shape: tuple[int, ...]) -> int:
        """Return how many consecutive items of the first axis are equal, as with grouped-query attention."""
        count = math.prod(
            view.size // view.operands[0].size for view in self.views if isinstance(view.primitive, Broadcast)
        )
        if count == 1 or shape[0] % count:
            return 1
        index: AffineIndex | None = AffineIndex.from_shape((shape[0] // count, count, *shape[1:]))
        for view in reversed(self.views):
            index = index and index.map_through_view(view)
        return count if index and index.get_loop_strides(2)[1] == 0 else 1
