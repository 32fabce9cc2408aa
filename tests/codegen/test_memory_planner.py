"""The arena planner, on live ranges alone."""

import itertools

import numpy as np
import pytest

from circlet.codegen.abi import ALIGNMENT
from circlet.codegen.plan.buffers import Buffer
from circlet.codegen.plan.memory_planner import LiveRange, plan_arena
from circlet.errors import LimitError


@pytest.mark.parametrize("seed", range(20))
def test_simultaneously_live_buffers_do_not_overlap(seed):
    rng = np.random.default_rng(seed)
    live_ranges = {
        Buffer("arena", int(rng.integers(1, 5000))): LiveRange(
            start, start + int(rng.choice([0, 1, 2, 5, 150]))
        )
        for start in rng.integers(0, 300, 150).tolist()
    }
    offsets, arena_bytes = plan_arena(live_ranges)
    for a, b in itertools.permutations(live_ranges, 2):
        if live_ranges[a].first_use <= live_ranges[b].first_use <= live_ranges[a].last_use:
            assert offsets[a] + a.nbytes <= offsets[b] or offsets[b] + b.nbytes <= offsets[a]
    assert all(offset % ALIGNMENT == 0 for offset in offsets.values())
    assert max(offset + buffer.nbytes for buffer, offset in offsets.items()) <= arena_bytes


def test_arena_for_linear_chain_holds_two_buffers():
    _, arena_bytes = plan_arena({Buffer("arena", 1024): LiveRange(i, i + 1) for i in range(500)})
    assert arena_bytes == 2048


def test_arena_above_the_limit_is_rejected():
    with pytest.raises(LimitError, match="intermediate tensors"):
        plan_arena({Buffer("arena", 1 << 50): LiveRange(0, 1)})
