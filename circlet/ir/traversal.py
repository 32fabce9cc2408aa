"""Traversal and rewriting of graphs of values."""

from collections.abc import Callable, Container, Iterable, Sequence
from itertools import groupby
from operator import attrgetter

from circlet.ir.primitive import TUPLE_DTYPE
from circlet.ir.value import Value, apply, use_source_location

type RewriteRule = Callable[[Value, tuple[Value, ...]], Value]  # (old value, new operands) -> new value


def topological_sort(roots: Iterable[Value], boundary: Container[Value] = ()) -> list[Value]:
    """Return `roots` and their transitive operands in creation order.

    Values in `boundary` are included, but their operands are not followed.
    """
    visited = set(roots)
    worklist = list(visited)
    while worklist:
        value = worklist.pop()
        if value not in boundary:
            for operand in value.operands:
                if operand not in visited:
                    visited.add(operand)
                    worklist.append(operand)
    return sorted(visited, key=attrgetter("creation_index"))


def reapply(value: Value, operands: tuple[Value, ...]) -> Value:
    """Apply the primitive of `value` to `operands`.

    A host callback may have side effects, so it is never folded, and is always recreated to keep its order.
    """
    if value.dtype != TUPLE_DTYPE and operands == value.operands:
        return value
    assert value.primitive is not None
    if any(item.dtype == TUPLE_DTYPE for item in (value, *operands)):
        return Value(value.shape, value.dtype, value.primitive, operands)
    return apply(value.primitive, *operands)


def rewrite_graph(
    roots: Sequence[Value], rule: RewriteRule = reapply, replacements: dict[Value, Value] | None = None
) -> list[Value]:
    """Rebuild the graph bottom-up: each value becomes `replacements[value]` or `rule(value, operands)`."""
    rewritten = dict(replacements or {})
    for location, values in groupby(topological_sort(roots, rewritten), attrgetter("source_location")):
        with use_source_location(location):
            for value in values:
                if value not in rewritten:
                    rewritten[value] = rule(value, tuple([rewritten[operand] for operand in value.operands]))
    return [rewritten[root] for root in roots]
