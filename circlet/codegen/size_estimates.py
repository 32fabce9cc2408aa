"""Representative values of symbolic sizes, for decisions that affect only speed and so need no guard."""

from circlet.ir.symbolic import get_bounds, get_size_environment, is_runtime, is_symbolic, make_evaluator

_TYPICAL_SIZE = 96


def get_nominal_size(size: int) -> int:
    """Evaluate `size` for typical symbols, whatever the traced shape is.

    A decision that changes the order of a float sum uses this, so that results do not depend on which shape
    was run first.
    """
    if not is_symbolic(size):
        return size
    return make_evaluator(dict.fromkeys(get_size_environment().samples, _TYPICAL_SIZE))(size)


def estimate_size(size: int) -> int:
    """Evaluate `size` for the traced shape, or for a typical one if that is larger."""
    if not is_symbolic(size):
        return size
    samples = get_size_environment().samples
    return make_evaluator({symbol: max(value, _TYPICAL_SIZE) for symbol, value in samples.items()})(size)


def get_min_extent(extent: int) -> int:
    """Return a lower bound on the extent of a loop that runs at all."""
    return max(get_bounds(extent)[0], 1)


def estimate_extent(extent: int) -> int:
    """Return the extent to select tiles for.

    A run-time extent has no fallback, so it counts as its minimum.
    """
    return get_min_extent(extent) if is_runtime(extent) else max(estimate_size(extent), 1)
