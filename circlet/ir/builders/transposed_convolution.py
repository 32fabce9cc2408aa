"""Transposed convolution by phase decomposition.

The outputs at one offset within the stride, a phase, are an ordinary convolution with a subset of the taps.
No zeros are inserted between inputs or weights, so an output depends only on the inputs that reach it.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from circlet.errors import ModelError
from circlet.ir.builders.convolution import NO_PADDING, Padding, convolve
from circlet.ir.builders.math import concat
from circlet.ir.ops.reduction import Pair
from circlet.ir.symbolic import get_maximum
from circlet.ir.value import Operand, Value, as_value, constant

type PhaseConvolution = Callable[[Value, Value, Padding, Pair], Value]


@dataclass
class _PhaseGroup:
    """Consecutive phases of one axis that read the same input window."""

    phase_count: int
    tap_count: int = 0  # per phase; 0 for phases that no input reaches
    delay: int = 0  # output block q reads inputs up to index q - delay
    taps: list[int] = field(default_factory=list)  # kernel indices, phase-major, in input order


def _group_phases(kernel_size: int, stride: int, dilation: int) -> list[_PhaseGroup]:
    """Partition the phases 0..stride-1 of one axis. Tap k belongs to phase k * dilation % stride."""
    taps_by_phase = defaultdict(list)
    for tap in range(kernel_size):
        taps_by_phase[tap * dilation % stride].append(tap)
    groups: list[_PhaseGroup] = []
    next_phase = 0
    for phase, taps in sorted(taps_by_phase.items()):
        if phase > next_phase:
            groups.append(_PhaseGroup(phase - next_phase))
        window = len(taps), taps[0] * dilation // stride
        if not groups or (groups[-1].tap_count, groups[-1].delay) != window:
            groups.append(_PhaseGroup(0, *window))
        groups[-1].phase_count += 1
        groups[-1].taps += reversed(taps)
        next_phase = phase + 1
    return [*groups, _PhaseGroup(stride - next_phase)] if next_phase < stride else groups


def _select_filters(weights: Value, rows: _PhaseGroup, columns: _PhaseGroup) -> Value:
    """Return the filters of two groups, as [row phase * column phase * O, row taps, column taps, C]."""
    output_count, _, _, depth = weights.shape
    selected = weights.take(np.array(rows.taps, np.int32), 1).take(np.array(columns.taps, np.int32), 2)
    by_phase = selected.reshape(
        output_count, rows.phase_count, rows.tap_count, columns.phase_count, columns.tap_count, depth
    )
    filter_count = rows.phase_count * columns.phase_count * output_count
    return by_phase.transpose(1, 3, 0, 2, 4, 5).reshape(
        filter_count, rows.tap_count, columns.tap_count, depth
    )


def _convolve_without_bias(x: Value, filters: Value, padding: Padding, dilation: Pair) -> Value:
    return convolve(x, filters, padding=padding, dilation=dilation)


def convolve_transposed(
    x: Value,
    weights: Value,
    size: Pair,
    stride: Pair,
    crop: Pair,
    *,
    dilation: Pair = (1, 1),
    convolve_phases: PhaseConvolution = _convolve_without_bias,
    weight_zero_point: Operand = 0,
) -> Value:
    """Scatter x[N,H,W,C] through weights[O,kh,kw,C], and crop the result to `size` at offset `crop`.

    `layer(x, filters, padding, dilation)` computes several phases at once: its channel p*O + o is output
    channel o of the p-th of them. It may also add a bias and requantize, with per-channel arrays tiled.
    """
    if (
        x.rank != 4
        or weights.rank != 4
        or min(*stride, *dilation, *weights.shape[1:3]) < 1
        or any(item < 0 for item in (*size, *crop))
    ):
        raise ModelError(
            f"invalid transposed convolution: input shape {list(x.shape)}, output size {list(size)}, "
            f"weights shape {list(weights.shape)}, stride {list(stride)}, dilation {list(dilation)}"
        )
    batch, output_count = x.shape[0], weights.shape[0]
    # A block is `stride` consecutive outputs, one of each phase.
    block_starts = [crop[axis] // stride[axis] for axis in (0, 1)]
    block_stops = [-(-(crop[axis] + size[axis]) // stride[axis]) for axis in (0, 1)]
    row_count, column_count = (stop - start for start, stop in zip(block_starts, block_stops, strict=True))
    phase_dilations = [dilation[axis] // math.gcd(stride[axis], dilation[axis]) for axis in (0, 1)]

    def compute_phases(rows: _PhaseGroup, columns: _PhaseGroup) -> Value:
        shape = (batch, row_count, column_count, rows.phase_count, columns.phase_count, output_count)
        if not rows.taps or not columns.taps:  # only the bias reaches these outputs
            zero_filters = as_value(weight_zero_point, weights.dtype).broadcast(
                (output_count, 1, 1, weights.shape[3])
            )
            zero_pixel = constant(np.zeros((1, 1, 1, x.shape[3]), x.dtype))
            return convolve_phases(zero_pixel, zero_filters, NO_PADDING, (1, 1)).broadcast(shape)
        starts, padding = [], []
        for axis, group in enumerate((rows, columns)):
            start = block_starts[axis] - group.delay - (group.tap_count - 1) * phase_dilations[axis]
            starts.append(max(start, 0))
            padding.append(
                (max(-start, 0), get_maximum(block_stops[axis] - group.delay - x.shape[1 + axis], 0))
            )
        filters = _select_filters(weights, rows, columns)
        phases = convolve_phases(
            x, filters, (padding[0], padding[1]), (phase_dilations[0], phase_dilations[1])
        )
        return phases.slice(1, starts[0], row_count).slice(2, starts[1], column_count).reshape(*shape)

    row_groups, column_groups = (
        _group_phases(weights.shape[1 + axis], stride[axis], dilation[axis]) for axis in (0, 1)
    )
    by_phase = concat(
        [concat([compute_phases(rows, columns) for columns in column_groups], 4) for rows in row_groups], 3
    )
    interleaved = by_phase.transpose(0, 1, 3, 2, 4, 5).reshape(
        batch, row_count * stride[0], column_count * stride[1], output_count
    )
    return interleaved.slice(1, crop[0] % stride[0], size[0]).slice(2, crop[1] % stride[1], size[1])
