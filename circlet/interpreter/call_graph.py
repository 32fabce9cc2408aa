"""Traverses the calls between a model's subgraphs."""

from collections.abc import Iterable, Iterator
from graphlib import TopologicalSorter

from circlet.kernels.control_flow import SUBGRAPH_OPERATORS
from circlet.schema import Model, Operator, Subgraph, list_called_subgraphs


def _list_callees(graph: Subgraph) -> list[int]:
    """Return the index of the subgraph that each call site in `graph` runs."""
    callers = (operator for operator in graph.operators if operator.name in SUBGRAPH_OPERATORS)
    return [callee for operator in callers for callee in list_called_subgraphs(operator)]


def iterate_reachable_operators(
    model: Model, root_indices: Iterable[int] | None = None
) -> Iterator[tuple[Operator, Subgraph]]:
    """Yield each operator that the subgraphs `root_indices` can run, with its subgraph, breadth first.

    By default the roots are the first subgraph and those of the signatures.
    """
    if root_indices is None:
        root_indices = [0, *(signature.subgraph for signature in model.signatures)]
    worklist = list(dict.fromkeys(root_indices))
    visited = set(worklist)
    for subgraph_index in worklist:
        graph = model.subgraphs[subgraph_index]
        for operator in graph.operators:
            yield operator, graph
        for callee in _list_callees(graph):
            if callee not in visited:
                visited.add(callee)
                worklist.append(callee)


def count_inlined_operators(model: Model) -> int:
    """Return the largest operator count of any subgraph after every call site is inlined."""
    callees = {index: _list_callees(graph) for index, graph in enumerate(model.subgraphs)}
    counts: dict[int, int] = {}
    for index in TopologicalSorter(callees).static_order():
        counts[index] = len(model.subgraphs[index].operators) + sum(
            counts[callee] for callee in callees[index]
        )
    return max(counts.values())
