"""Helpers for matching and replacing values."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from circlet.ir import Array, Map, Value, reapply, rewrite_graph, topological_sort


def match_constant_operand(value: Value, function: str) -> tuple[Value, Array] | None:
    """Return (x, c) if `value` is `function(x, c)` for a constant c."""
    primitive = value.primitive
    if isinstance(primitive, Map) and primitive.function == function and value.operands[1].data is not None:
        return value.operands[0], value.operands[1].data
    return None


def build_user_map(values: Sequence[Value]) -> dict[Value, list[Value]]:
    """Map each operand to those of `values` that use it."""
    users = defaultdict(list)
    for value in values:
        for operand in value.operands:
            users[operand].append(value)
    return users


def replace_values(
    roots: Sequence[Value], predicate: Callable[[Value], object], make_replacement: Callable[[Value], Value]
) -> list[Value]:
    """Replace each value that satisfies `predicate`. Both callbacks see it with its rewritten operands."""
    if not any(map(predicate, topological_sort(roots))):
        return list(roots)

    def rewrite_value(original: Value, operands: tuple[Value, ...]) -> Value:
        value = reapply(original, operands)
        return make_replacement(value) if predicate(value) else value

    return rewrite_graph(roots, rewrite_value)
