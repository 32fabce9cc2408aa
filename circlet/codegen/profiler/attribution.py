"""Attributes each statement of a schedule to the operators that it computes, by their source locations."""

from collections.abc import Iterable

from circlet.codegen.loop_ir import Access, Accumulator, Immediate
from circlet.codegen.plan.buffers import Buffer
from circlet.codegen.plan.schedule import (
    Checkpoint,
    HostCall,
    KernelCall,
    Schedule,
    Statement,
    iterate_buffers,
    walk_statements,
)


def _list_own_operators(statement: Statement) -> tuple[str, ...]:
    """Return the operators that `statement` computes, omitting those whose results it only loads.

    The first is the main operator: that of the reduction, or else of the last operation. A loop has the
    first main operator of its body.
    """
    match statement:
        case HostCall():
            locations = [statement.source_location]
        case KernelCall():
            nodes = [
                (node.operation, location)
                for node, location in zip(statement.kernel.nodes, statement.source_locations, strict=False)
                if location and not isinstance(node.operation, Access | Immediate)
            ]
            computed = [location for _, location in nodes]
            reductions = [location for operation, location in nodes if isinstance(operation, Accumulator)]
            locations = [*(reductions or computed[-1:]), *computed, statement.source_locations[-1]]
        case Checkpoint():
            locations = []
        case _:
            locations = [*next(filter(None, map(_list_own_operators, statement.body)), ())[:1]]
    return tuple(dict.fromkeys(filter(None, locations)))


def _propagate_operators(statements: Iterable[Statement], operators: dict[int, tuple[str, ...]]) -> None:
    """Give each statement without operators the main one of the latest statement that shares a buffer."""
    latest: dict[Buffer, tuple[str, ...]] = {}
    for statement in statements:
        buffers = [buffer for buffer in iterate_buffers(statement) if buffer.kind != "weights"]
        if not operators[id(statement)]:
            result = [statement.result_buffer] if isinstance(statement, KernelCall) else []
            operators[id(statement)] = next((latest[item] for item in result + buffers if item in latest), ())
        if operators[id(statement)]:
            latest |= dict.fromkeys(buffers, operators[id(statement)][:1])


def attribute_statements(schedule: Schedule) -> dict[int, tuple[str, ...]]:
    """Return the operators of each statement of `schedule` by its `id`, with the main operator first.

    A statement that only moves data, such as a copy of an input, belongs to the next operator that accesses
    one of its buffers, or else to the previous one. It has no operator if neither exists.
    """
    statements = [
        item.save if isinstance(item, Checkpoint) else item for item in walk_statements(schedule.body)
    ]
    operators = {id(statement): _list_own_operators(statement) for statement in statements}
    _propagate_operators(reversed(statements), operators)
    _propagate_operators(statements, operators)
    fallbacks = {
        id(call.fallback): operators[id(call)]
        for call in statements
        if isinstance(call, KernelCall) and call.fallback
    }
    return operators | fallbacks
