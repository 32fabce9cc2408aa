"""Formats counts and error metrics, for both the terminal and the HTML report."""

import math
from collections.abc import Sequence

from circlet.analysis.diff.metrics import ErrorMetrics

_MAX_LISTED_INDICES = 8


def format_count(count: float, noun: str) -> str:
    """Return, for example, "1 sample" or "1,024 samples"."""
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"


def format_indices(indices: Sequence[int]) -> str:
    text = ", ".join(map(str, indices[:_MAX_LISTED_INDICES]))
    omitted_count = len(indices) - _MAX_LISTED_INDICES
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text


def format_number(value: float) -> str:
    """Use three significant digits, but no exponent for magnitudes from 999 to 1e7."""
    return f"{value:.3g}" if abs(value) < 999 or abs(value) > 1e7 else f"{value:,.0f}"


def format_percent(fraction: float) -> str:
    if 0 < fraction < 1e-4:
        return "<0.01%"
    return f"{100 * fraction:.3g}%" if fraction >= 0.01 else f"{100 * fraction:.2g}%"


def format_sqnr(decibels: float) -> str:
    return "exact" if decibels == math.inf else f"{decibels:.1f} dB"


def format_max_error(errors: ErrorMetrics) -> str:
    """Format the maximum error: in quantization steps for an integer tensor, else in real units."""
    if errors.max_steps is None:
        return format_number(errors.max_abs)
    return f"{format_number(errors.max_steps)} step{'' if errors.max_steps == 1 else 's'}"


def describe_difference(errors: ErrorMetrics) -> str:
    """Return a clause that states how many elements differ, and by how much."""
    if errors.shapes:
        return f"our shape is {list(errors.shapes[0])} but theirs is {list(errors.shapes[1])}"
    verb = "differs" if errors.differing == 1 else "differ"
    text = f"{errors.differing:,} of {format_count(errors.elements, 'element')} {verb}"
    if errors.max_abs:
        text += f", by up to {format_max_error(errors)}"
    if errors.nonfinite_unequal:
        text += f"; {errors.nonfinite_unequal:,} because of NaN or infinity"
    if errors.samples > 1:
        text += f", in {errors.differing_samples:,} of {errors.samples:,} samples"
    return text
