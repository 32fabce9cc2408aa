"""Compiles a segment with symbolic dimensions, so that it serves later input shapes without recompiling.

A dimension is symbolic if it differs from the one that the model stores, and is at least 2. Where lowering or
compilation needs its value, it is static after all. That is decided from the shapes alone, and so results do
not depend on the order in which shapes arrive.
"""

from collections.abc import Callable, Hashable, Iterator

from circlet.codegen.compiled_program import SizeEvaluator
from circlet.errors import CircletError
from circlet.interpreter.live_values import LIVE_SIZES_SLOT
from circlet.interpreter.runtime_graph import RuntimeGraph, Slot, SlotTypes
from circlet.ir.symbolic import Guards, SizeEnvironment, SpecializationRequired, Symbol, make_evaluator
from circlet.ir.verifier import VerificationError
from circlet.records import record

type Dimension = tuple[Slot, int]  # an input, and one of its axes
type Binder[Bound] = Callable[[SizeEvaluator], Bound]  # binds the symbols of something compiled

MIN_SYMBOLIC_SIZE = 2  # sizes 0 and 1 change what operators do
_MAX_VARIANTS = 16


def _iterate_sizes(input_types: SlotTypes) -> Iterator[tuple[Dimension, int]]:
    return (
        ((slot, axis), size) for slot, (shape, _) in input_types.items() for axis, size in enumerate(shape)
    )


def find_dynamic_dimensions(graph: RuntimeGraph, input_types: SlotTypes) -> frozenset[Dimension]:
    def is_stored_size(slot: Slot, axis: int, size: int) -> bool:
        if slot == LIVE_SIZES_SLOT:
            return False
        stored_shape = graph.tensors[slot if isinstance(slot, int) else slot[1]].shape
        return len(stored_shape) == len(input_types[slot][0]) and stored_shape[axis] == size

    return frozenset(
        dimension
        for dimension, size in _iterate_sizes(input_types)
        if size >= MIN_SYMBOLIC_SIZE and not is_stored_size(*dimension, size)
    )


def make_family_key(input_types: SlotTypes, dynamic_dimensions: frozenset[Dimension]) -> Hashable:
    """Return what all input types of one `SegmentFamily` have in common."""
    sizes = tuple(
        (key, None if key in dynamic_dimensions else size) for key, size in _iterate_sizes(input_types)
    )
    return sizes, tuple((slot, dtype) for slot, (_, dtype) in input_types.items())


def _assign_symbols(sizes: dict[Dimension, int]) -> dict[Dimension, Symbol]:
    """Give each dimension a symbol. Equal dimensions of different inputs, such as a batch size, share one."""
    symbols: dict[Dimension, Symbol] = {}
    for (slot, axis), size in sizes.items():
        taken = {symbol for (other_slot, _), symbol in symbols.items() if other_slot == slot}
        equal_symbols = (
            symbol for other, symbol in symbols.items() if sizes[other] == size and symbol not in taken
        )
        symbols[slot, axis] = next(equal_symbols, Symbol(f"n{len(set(symbols.values()))}", MIN_SYMBOLIC_SIZE))
    return symbols


@record()
class _Variant[Bound]:
    bind: Binder[Bound]
    symbols: dict[Dimension, Symbol]
    static_sizes: dict[Dimension, int]  # of the dynamic dimensions that it is specialized for
    guards: Guards

    def try_bind(self, sizes: dict[Dimension, int]) -> Bound | None:
        values: dict[Symbol, int] = {}
        is_consistent = all(
            values.setdefault(item, sizes[key]) == sizes[key] for key, item in self.symbols.items()
        )
        if not (is_consistent and self.static_sizes.items() <= sizes.items()):
            return None
        evaluate = make_evaluator(values)
        return self.bind(evaluate) if self.guards.accepts(evaluate) else None


class SegmentFamily[Bound]:
    """The compiled variants of a segment, for inputs that differ only in their dynamic dimensions."""

    def __init__(self) -> None:
        self._variants: list[_Variant[Bound]] = []  # the most recently used first

    def get_segment(
        self,
        input_types: SlotTypes,
        dynamic_dimensions: frozenset[Dimension],
        build_template: Callable[[SlotTypes], Binder[Bound]],
    ) -> Bound:
        sizes = {key: size for key, size in _iterate_sizes(input_types) if key in dynamic_dimensions}
        for index, variant in enumerate(self._variants):
            if segment := variant.try_bind(sizes):
                self._variants.insert(0, self._variants.pop(index))
                return segment
        variant = _compile_variant(input_types, sizes, build_template)
        self._variants = [variant, *self._variants[: _MAX_VARIANTS - 1]]
        segment = variant.try_bind(sizes)
        assert segment, "the guards of a variant hold for the shapes that it was traced with"
        return segment


def _compile_variant[Bound](
    input_types: SlotTypes,
    sizes: dict[Dimension, int],
    build_template: Callable[[SlotTypes], Binder[Bound]],
) -> _Variant[Bound]:
    symbols = _assign_symbols(sizes)
    while True:
        symbolic_types = {
            slot: (
                tuple(symbols[slot, i].to_size() if (slot, i) in symbols else n for i, n in enumerate(shape)),
                dtype,
            )
            for slot, (shape, dtype) in input_types.items()
        }
        environment = SizeEnvironment({symbol: sizes[dimension] for dimension, symbol in symbols.items()})
        try:
            with environment.activate():
                bind = build_template(symbolic_types)
        except SpecializationRequired as request:
            remaining = {key: symbol for key, symbol in symbols.items() if symbol not in request.symbols}
            assert symbols, "a static program has no symbol to specialize"
            symbols = remaining if len(remaining) < len(symbols) else {}
        except CircletError as error:
            # With static shapes the same error recurs, with numbers in its message, or it does not arise.
            if not symbols or isinstance(error.__cause__, VerificationError):
                raise
            symbols = {}
        else:
            static_sizes = {key: size for key, size in sizes.items() if key not in symbols}
            return _Variant(bind, symbols, static_sizes, environment.guards)
