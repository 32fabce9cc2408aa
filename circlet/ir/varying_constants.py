"""Constants that differ among the instances of a repeated layer, which is compiled once for all of them."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NoReturn

from numpy.lib.mixins import NDArrayOperatorsMixin

from circlet.ir.derivation import ConstantSource, Derivation, evaluate_constant
from circlet.ir.primitive import Array, DType, Shape
from circlet.records import record


class ConstantContentsRequired(Exception):
    """The compiler has read a varying constant, so the layer's instances need separate code."""


@record(eq=False)
class VaryingArray(NDArrayOperatorsMixin):
    """Stands in for `Value.data`. It has a type, and any use of its elements raises an exception."""

    shape: Shape
    dtype: DType
    instances: tuple[ConstantSource, ...] = ()  # empty for the result of folding, which has a derivation

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def _require_contents(self, *arguments: object, **options: object) -> NoReturn:
        raise ConstantContentsRequired

    __array__ = __array_ufunc__ = __getattr__ = __getitem__ = __len__ = _require_contents
    __bool__ = __index__ = __float__ = _require_contents


def _count_instances(source: Any) -> int:
    if isinstance(source, Derivation):
        return max(map(_count_instances, source.operands), default=0)
    return len(source.instances) if isinstance(source, VaryingArray) else 0


def is_varying(source: ConstantSource | None) -> bool:
    return _count_instances(source) > 0


def select_instance(source: Any, instance: int) -> ConstantSource:
    if isinstance(source, Derivation) and is_varying(source):
        return replace(source, operands=tuple(select_instance(item, instance) for item in source.operands))
    return source.instances[instance] if isinstance(source, VaryingArray) else source


def iterate_instances(source: ConstantSource) -> Iterator[Array]:
    for instance in range(_count_instances(source)):
        yield evaluate_constant(select_instance(source, instance))
