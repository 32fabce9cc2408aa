"""REDUCE_WINDOW and STABLEHLO_REDUCE_WINDOW."""

from collections.abc import Sequence

import numpy as np

from circlet.diagnostics import quote_name
from circlet.errors import UnsupportedError
from circlet.ir import Value, apply_map
from circlet.ir.ops.reduction import ReductionKind
from circlet.kernels.common.array_ops import make_indices, select_axis_range
from circlet.kernels.common.checks import check_tensor_size, require_same_type
from circlet.kernels.common.operands import read_sizes
from circlet.kernels.node import Node
from circlet.kernels.registry import ConstantOperand, kernel
from circlet.kernels.stablehlo import dilate_and_pad, identify_body_function
from circlet.kernels.type_groups import FLOAT32, INTEGER_TYPES

_WINDOW_TYPES = INTEGER_TYPES | FLOAT32 | {"float64", "bool"}

# The reduction over a window, and the elementwise function that combines it with the initial value.
_WINDOW_FUNCTIONS: dict[str, tuple[ReductionKind, str]] = {
    "ADD": ("sum", "add"),
    "MUL": ("prod", "mul"),
    "MAXIMUM": ("max", "max"),
    "MINIMUM": ("min", "min"),
    "ANY": ("max", "max"),
    "ALL": ("min", "min"),
}


def _reduce_windows(
    op: Node,
    x: Value,
    initial: Value,
    function: str,
    window: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
) -> Value:
    """Reduce one axis at a time, which is valid because every function is associative and commutative."""
    if function not in _WINDOW_FUNCTIONS:
        raise UnsupportedError(
            f"reduce function {quote_name(function)}: expected one of {', '.join(_WINDOW_FUNCTIONS)}"
        )
    require_same_type(op, x, initial)
    for name, values in (("window sizes", window), ("strides", strides), ("dilations", dilations)):
        op.require(
            len(values) == x.rank and min(values, default=1) > 0,
            f"{name} {list(values)}: expected {x.rank} positive values",
        )
    dtype, initial = x.dtype, initial.reshape()
    if function in ("ANY", "ALL") or dtype.kind == "b":
        function = "ALL" if function in ("ALL", "MUL", "MINIMUM") else "ANY"
        x, initial = x.cast(bool), initial.cast(bool)
    reduction_kind, combine_function = _WINDOW_FUNCTIONS[function]
    for axis, (size, stride, dilation) in enumerate(zip(window, strides, dilations, strict=True)):
        starts = range(0, x.shape[axis] - (size - 1) * dilation, stride)
        if size == 1 or not starts:
            x = select_axis_range(x, axis, starts)
        else:
            check_tensor_size((len(starts), size), np.int64)
            indices = np.arange(0, starts.stop, stride)[:, None] + make_indices(size, np.int64) * dilation
            x = x.take(indices, axis).reduce(reduction_kind, axis + 1)
    return apply_map(combine_function, initial, x).cast(dtype)


@kernel("REDUCE_WINDOW", dtypes=_WINDOW_TYPES)
def reduce_window(
    op: Node,
    x: Value,
    initial: Value,
    window: ConstantOperand,
    strides: ConstantOperand,
    dilations: ConstantOperand,
) -> Value:
    return _reduce_windows(
        op,
        x,
        initial,
        op.options.reduce_function,
        read_sizes(op, window, "window_shape"),
        read_sizes(op, strides, "window_strides"),
        read_sizes(op, dilations, "window_dilations"),
    )


@kernel("STABLEHLO_REDUCE_WINDOW", dtypes=_WINDOW_TYPES)
def stablehlo_reduce_window(op: Node, x: Value, initial: Value) -> Value:
    options, ones = op.options, (1,) * x.rank
    padding = options.padding or (0,) * 2 * x.rank
    x = dilate_and_pad(op, x, initial, padding[::2], padding[1::2], options.base_dilations or ones)
    function = identify_body_function(op, options.body_subgraph_index)
    strides, dilations = options.window_strides or ones, options.window_dilations or ones
    return _reduce_windows(op, x, initial, function, options.window_dimensions, strides, dilations)
