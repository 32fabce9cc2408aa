"""Assigns an address to each buffer.

Arena and scratch buffers share memory according to their live ranges.
"""

from bisect import insort
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import accumulate
from typing import NamedTuple

from circlet.codegen.abi import ALIGNMENT, ARENA_SLOT, FIRST_SEPARATE_SLOT, SCRATCH_SLOT, align_size
from circlet.codegen.plan.buffers import Buffer
from circlet.codegen.plan.schedule import (
    KernelCall,
    ParallelFor,
    Schedule,
    SequentialLoop,
    Statement,
    iterate_buffers,
    iterate_nested_buffers,
    walk_statements,
)
from circlet.codegen.size_estimates import estimate_size
from circlet.ir.symbolic import get_maximum, is_symbolic
from circlet.limits import get_current_limits
from circlet.records import record

_BUCKET_SIZE = 64  # statements; a buffer is compared only with those that are live in the same buckets


class LiveRange(NamedTuple):
    """Inclusive indices of statements in preorder."""

    first_use: int
    last_use: int


class BufferAddress(NamedTuple):
    slot: int
    offset: int


@record()
class MemoryLayout:
    addresses: dict[Buffer, BufferAddress]
    separate_buffers: list[Buffer]  # those with a slot of their own, from FIRST_SEPARATE_SLOT on
    arena_bytes: int
    scratch_bytes: int  # for each thread


def compute_live_ranges(body: Sequence[Statement]) -> dict[Buffer, LiveRange]:
    """Return the live range of each arena buffer. One that enters or leaves a loop is live throughout it."""
    statements = list(walk_statements(body))
    ranges: dict[Buffer, LiveRange] = {}
    for index, statement in enumerate(statements):
        for buffer in iterate_buffers(statement):
            if buffer.kind == "arena":
                ranges[buffer] = LiveRange(ranges[buffer].first_use if buffer in ranges else index, index)
    for loop_start, loop in enumerate(statements):
        if isinstance(loop, SequentialLoop | ParallelFor):
            loop_end = loop_start + len(list(walk_statements(loop.body)))
            for buffer in ranges.keys() & set(iterate_nested_buffers([loop])):
                first_use, last_use = ranges[buffer]
                if first_use <= loop_start or last_use > loop_end:
                    ranges[buffer] = LiveRange(min(first_use, loop_start), max(last_use, loop_end))
    return ranges


def _plan_static_arena(live_ranges: Mapping[Buffer, LiveRange]) -> tuple[dict[Buffer, int], int]:
    """Greedy by size: each buffer, largest first, takes the lowest gap among those that are live with it."""
    # Each bucket has sorted allocations, as (start, end, live range).
    buckets: dict[int, list[tuple[int, int, LiveRange]]] = {}
    offsets, arena_bytes = {}, 0
    for buffer in sorted(live_ranges, key=lambda buffer: -buffer.nbytes):
        live_range, size, offset = live_ranges[buffer], align_size(buffer.nbytes), 0
        first_use, last_use = live_range
        bucket_indices = range(first_use // _BUCKET_SIZE, last_use // _BUCKET_SIZE + 1)
        own_buckets = [buckets.setdefault(index, []) for index in bucket_indices]
        allocations = own_buckets[0] if len(own_buckets) == 1 else sorted(set().union(*own_buckets))
        for start, end, (other_first_use, other_last_use) in allocations:
            if other_first_use <= last_use and first_use <= other_last_use:
                if start - offset >= size:
                    break
                offset = max(offset, end)
        for bucket in own_buckets:
            insort(bucket, (offset, offset + size, live_range))
        offsets[buffer], arena_bytes = offset, max(arena_bytes, offset + size)
    return offsets, arena_bytes


def _plan_symbolic_arena(live_ranges: Mapping[Buffer, LiveRange]) -> tuple[dict[Buffer, int], int]:
    """Give buffers with disjoint live ranges the same offset, largest first. That is valid for any sizes."""
    estimates = {size: estimate_size(size) for size in {buffer.nbytes for buffer in live_ranges}}
    groups: list[list[Buffer]] = []
    occupied: list[int] = []  # of each group: a bit for each statement at which one of its buffers is live
    for buffer in sorted(live_ranges, key=lambda buffer: -estimates[buffer.nbytes]):
        first_use, last_use = live_ranges[buffer]
        live_bits = (2 << last_use) - (1 << first_use)
        index = next((index for index, bits in enumerate(occupied) if not bits & live_bits), len(groups))
        if index == len(groups):
            groups.append([])
            occupied.append(0)
        groups[index].append(buffer)
        occupied[index] |= live_bits
    sizes = (reduce(get_maximum, dict.fromkeys(buffer.nbytes for buffer in group)) for group in groups)
    *starts, arena_bytes = accumulate(map(align_size, sizes), initial=0)
    return {
        buffer: start for group, start in zip(groups, starts, strict=True) for buffer in group
    }, arena_bytes


def plan_arena(live_ranges: Mapping[Buffer, LiveRange]) -> tuple[dict[Buffer, int], int]:
    """Return each buffer's offset and the arena's size."""
    symbolic_ranges = {buffer: item for buffer, item in live_ranges.items() if is_symbolic(buffer.nbytes)}
    static_ranges = {buffer: item for buffer, item in live_ranges.items() if buffer not in symbolic_ranges}
    offsets, static_bytes = _plan_static_arena(static_ranges)
    symbolic_offsets, symbolic_bytes = _plan_symbolic_arena(symbolic_ranges)
    offsets |= {buffer: static_bytes + offset for buffer, offset in symbolic_offsets.items()}
    arena_bytes = static_bytes + symbolic_bytes
    get_current_limits().check("arena_bytes", arena_bytes, "the size of the intermediate tensors")
    return offsets, arena_bytes


def _plan_scratch(body: Sequence[Statement]) -> tuple[dict[Buffer, int], int]:
    """Lay out a thread's scratch memory.

    It has the index of a `ParallelFor`, the memory that a kernel uses internally, and then the buffers that
    are private to the loop.
    """
    calls = (item for item in walk_statements(body) if isinstance(item, KernelCall))
    kernel_sizes = (item.kernel.scratch_bytes for call in calls for item in (call, call.fallback) if item)
    scratch_bytes = loop_start = ALIGNMENT + align_size(max(kernel_sizes, default=0))
    use_counts, offsets = Counter(iterate_nested_buffers(body)), dict[Buffer, int]()
    for loop in walk_statements(body):
        if isinstance(loop, ParallelFor):
            local_counts = Counter(iterate_nested_buffers(loop.body))
            ranges = compute_live_ranges(loop.body)
            loop_offsets, loop_bytes = plan_arena(
                {
                    buffer: item
                    for buffer, item in ranges.items()
                    if local_counts[buffer] == use_counts[buffer]
                }
            )
            offsets |= {loop.index: 0} | {
                buffer: loop_start + start for buffer, start in loop_offsets.items()
            }
            scratch_bytes = get_maximum(scratch_bytes, loop_start + loop_bytes)
    return offsets, scratch_bytes


def plan_memory(schedule: Schedule, *, separate_buffers: bool) -> MemoryLayout:
    """Lay out every buffer of `schedule`.

    With `separate_buffers`, no two share the arena, for guard pages.
    """
    body = [*schedule.body, *schedule.rollback]
    scratch_offsets, scratch_bytes = _plan_scratch(body)
    live_ranges = {} if separate_buffers else compute_live_ranges(body)
    arena_offsets, arena_bytes = plan_arena(
        {buffer: live_range for buffer, live_range in live_ranges.items() if buffer not in scratch_offsets}
    )
    addresses = {buffer: BufferAddress(ARENA_SLOT, offset) for buffer, offset in arena_offsets.items()}
    addresses |= {buffer: BufferAddress(SCRATCH_SLOT, offset) for buffer, offset in scratch_offsets.items()}
    used = dict.fromkeys([*(item.view.buffer for item in schedule.io_tensors), *iterate_nested_buffers(body)])
    separate = [buffer for buffer in used if buffer not in addresses]
    addresses |= {buffer: BufferAddress(slot, 0) for slot, buffer in enumerate(separate, FIRST_SEPARATE_SLOT)}
    return MemoryLayout(addresses, separate, arena_bytes, scratch_bytes)
