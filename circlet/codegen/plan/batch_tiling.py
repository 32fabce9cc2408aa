"""Runs a sequence of kernels on a few batch items at a time, so that intermediates stay in the cache."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from circlet.codegen.plan.buffers import Buffer, create_loop_index
from circlet.codegen.plan.schedule import (
    Argument,
    KernelCall,
    ParallelFor,
    Schedule,
    SequentialLoop,
    Statement,
    iterate_nested_buffers,
)
from circlet.codegen.size_estimates import estimate_size
from circlet.ir.symbolic import is_same_size

_TARGET_CHUNK_BYTES = 320 << 10  # of the largest intermediate


def _is_partitioned_by_item(argument: Argument, batch_count: int) -> bool:
    """Return whether each batch item accesses only its own slice of the buffer."""
    return is_same_size(argument.batch_stride * batch_count, argument.buffer.nbytes)


def _split_into_regions(body: Sequence[Statement]) -> Iterator[tuple[int, list[Statement]]]:
    """Yield maximal sequences of calls with one batch count and no dependence between different items."""
    region: list[Statement] = []
    region_batch_count = 1
    written: set[Buffer] = set()
    accessed_across_items: set[Buffer] = set()
    for statement in body:
        batch_count, results, unpartitioned = 1, set[Buffer](), set[Buffer]()
        if (
            isinstance(statement, KernelCall)
            and statement.batch_count != 1
            and not statement.is_skipped_if_aliased
        ):
            batch_count, results = statement.batch_count or 1, {statement.result_buffer}
            unpartitioned = {
                item.buffer for item in statement.arguments if not _is_partitioned_by_item(item, batch_count)
            }
        writes_across_items = bool(unpartitioned & results)
        has_dependence = bool(unpartitioned & written or accessed_across_items & results)
        if not is_same_size(batch_count, region_batch_count) or has_dependence or writes_across_items:
            yield region_batch_count, region
            region, written, accessed_across_items = [], set(), set()
            region_batch_count = 1 if writes_across_items else batch_count
        region.append(statement)
        written |= results
        accessed_across_items |= unpartitioned
    yield region_batch_count, region


def _find_local_buffers(
    calls: Sequence[KernelCall], batch_count: int, use_counts: Counter[Buffer]
) -> dict[Buffer, int]:
    """Return the arena buffers that only `calls` use, and only item by item, with their bytes per item."""
    local_counts, arguments = Counter(iterate_nested_buffers(calls)), [a for c in calls for a in c.arguments]
    shared = {argument.buffer for argument in arguments if not _is_partitioned_by_item(argument, batch_count)}
    return {
        buffer: argument.batch_stride
        for argument in arguments
        if (buffer := argument.buffer).kind == "arena"
        and local_counts[buffer] == use_counts[buffer]
        and buffer not in shared
    }


def _restrict_to_chunk(call: KernelCall, chunk_buffers: dict[Buffer, Buffer]) -> KernelCall:
    arguments = tuple(
        replace(argument, buffer=chunk_buffers[argument.buffer])
        if argument.buffer in chunk_buffers
        else replace(argument, loop_stride=argument.batch_stride)
        for argument in call.arguments
    )
    fallback = call.fallback and _restrict_to_chunk(call.fallback, chunk_buffers)
    return replace(call, arguments=arguments, batch_count=None, fallback=fallback)


def _tile_body(body: Sequence[Statement], use_counts: Counter[Buffer]) -> Iterator[Statement]:
    for batch_count, region in _split_into_regions(body):
        calls = [statement for statement in region if isinstance(statement, KernelCall)]
        item_bytes = {} if batch_count == 1 else _find_local_buffers(calls, batch_count, use_counts)
        largest_item_bytes = max(map(estimate_size, item_bytes.values()), default=0)
        if len(calls) > 1 and largest_item_bytes * estimate_size(batch_count) > 2 * _TARGET_CHUNK_BYTES:
            chunk_size = max(_TARGET_CHUNK_BYTES // largest_item_bytes, 1)
            chunk_buffers = {
                buffer: Buffer("arena", size * chunk_size) for buffer, size in item_bytes.items()
            }
            chunk_calls = tuple(_restrict_to_chunk(call, chunk_buffers) for call in calls)
            yield ParallelFor(chunk_calls, batch_count, chunk_size, create_loop_index())
            continue
        for statement in region:
            if isinstance(statement, SequentialLoop):
                statement = replace(statement, body=tuple(_tile_body(statement.body, use_counts)))
            yield statement


def tile_batch_axis(schedule: Schedule) -> Schedule:
    """Wrap each region whose intermediates exceed the cache in a `ParallelFor` over its batch items."""
    use_counts = Counter(iterate_nested_buffers([*schedule.body, *schedule.rollback]))
    return replace(schedule, body=tuple(_tile_body(schedule.body, use_counts)))
