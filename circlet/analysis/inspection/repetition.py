"""Finds the repeated operators, subgraphs and tensor names of a model, for a shorter listing."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from circlet.analysis.inspection.model import LayerInfo, SubgraphInfo
from circlet.ir import Array

_MAX_BLOCK_LENGTH = 1024  # operators; bounds the search time
_MIN_REPEATED_OPERATORS = 10  # fewer are listed in full
_MIN_NUMBERED_NAMES = 4
_NUMBER = re.compile(r"([0-9]{1,9})")


class Repetition(NamedTuple):
    """`block_count` consecutive copies of the block of `length` operators at `start`."""

    start: int
    length: int
    block_count: int

    @property
    def repeated_indices(self) -> range:
        """The operators of all copies but the first."""
        return range(self.start + self.length, self.start + self.length * self.block_count)


def _make_layer_key(layer: LayerInfo) -> Hashable:
    outputs = tuple((output.type, output.shape) for output in layer.outputs)
    return layer.operator, layer.version, outputs, layer.weights, layer.macs, layer.weight_bytes


def _iterate_true_runs(mask: Array, min_length: int) -> Iterator[tuple[int, int]]:
    """Yield the start and the length of each run of at least `min_length` true elements."""
    starts, stops = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).T
    is_long = stops - starts >= min_length
    return zip(starts[is_long].tolist(), (stops - starts)[is_long].tolist(), strict=True)


def find_repeated_blocks(layers: Sequence[LayerInfo]) -> list[Repetition]:
    """Return disjoint repetitions in operator order, preferring those that cover the most operators."""
    key_indices: dict[Hashable, int] = {}
    keys = np.array([key_indices.setdefault(_make_layer_key(layer), len(key_indices)) for layer in layers])
    candidates = [
        Repetition(start, length, 1 + match_count // length)
        for length in range(1, min(len(layers) // 2, _MAX_BLOCK_LENGTH) + 1)
        for start, match_count in _iterate_true_runs(
            keys[:-length] == keys[length:], max(length, _MIN_REPEATED_OPERATORS)
        )
    ]
    repetitions, is_free = [], np.ones(len(layers), bool)
    for candidate in sorted(candidates, key=lambda item: -len(item.repeated_indices)):
        first, length = candidate.start, candidate.length
        for offset, size in _iterate_true_runs(is_free[first : candidate.repeated_indices.stop], 2 * length):
            repetition = Repetition(first + offset, length, size // length)
            if len(repetition.repeated_indices) >= _MIN_REPEATED_OPERATORS:
                repetitions.append(repetition)
                is_free[repetition.start : repetition.repeated_indices.stop] = False
    return sorted(repetitions)


def group_equal_subgraphs(subgraphs: Iterable[SubgraphInfo]) -> list[list[SubgraphInfo]]:
    """Group the subgraphs whose operators, output types and costs are equal, in order of first occurrence."""
    groups = defaultdict(list)
    for graph in subgraphs:
        groups[tuple(map(_make_layer_key, graph.layers)), graph.peak_bytes].append(graph)
    return list(groups.values())


def merge_numbered_names[Details: Hashable](
    entries: Sequence[tuple[str, Details]],
) -> list[tuple[str, Details]]:
    """Merge the entries with equal details whose names differ in one consecutive number: "k_{0..29}"."""
    split_names = [_NUMBER.split(name) for name, _ in entries]  # the numbers have odd indices
    groups = defaultdict(list)
    for index, (parts, (_, details)) in enumerate(zip(split_names, entries, strict=True)):
        groups[tuple(parts[::2]), details].append(index)
    merged = dict(enumerate(entries))
    for (_, details), indices in groups.items():
        columns = [set(column) for column in zip(*(split_names[index] for index in indices), strict=True)]
        varying = [sorted(column, key=int) for column in columns if len(column) > 1]
        if len(indices) < _MIN_NUMBERED_NAMES or len(varying) != 1:
            continue
        [numbers] = varying
        if list(map(int, numbers)) == list(range(int(numbers[0]), int(numbers[0]) + len(indices))):
            name = "".join(
                min(column) if len(column) == 1 else f"{{{numbers[0]}..{numbers[-1]}}}" for column in columns
            )
            merged[indices[0]] = name, details
            for index in indices[1:]:
                del merged[index]
    return list(merged.values())
