"""Describes which point of a tile each vector lane holds."""

import itertools
from collections.abc import Iterator, Sequence

from circlet.ir import Shape

type Point = tuple[int, ...]  # relative to the tile's origin
type LanePoints = Sequence[Point | None]  # None for an unused lane


def list_tile_points(tile: Shape) -> list[Point]:
    """Return the points of `tile` in row-major order."""
    return list(itertools.product(*map(range, tile)))


def split_into_vectors(points: LanePoints, lane_count: int) -> Iterator[list[Point | None]]:
    """Yield groups of `lane_count` points, padding the last with unused lanes."""
    for start in range(0, len(points), lane_count):
        vector_points = list(points[start : start + lane_count])
        yield vector_points + [None] * (lane_count - len(vector_points))
