"""Common subexpression elimination and exact algebraic simplification.

Integer constants are reassociated until they merge, and transposes sink until they cancel.
"""

from collections.abc import Sequence

import numpy as np

from circlet.codegen.analysis.value_range import compute_value_range, fits_dtype
from circlet.codegen.lowered_ops import ELEMENTWISE, FlipSignBit
from circlet.codegen.passes.pattern_matching import match_constant_operand
from circlet.codegen.targets import Target
from circlet.ir import (
    Array,
    Bitcast,
    Broadcast,
    Cast,
    Concat,
    Gather,
    Map,
    Pad,
    Primitive,
    Reshape,
    Transpose,
    Value,
    apply,
    check_all,
    constant,
    reapply,
    rewrite_graph,
)
from circlet.ir.ops.data_movement import INDEX_OUT_OF_RANGE
from circlet.ir.primitive import TUPLE_DTYPE

_MAX_SCANNED_ELEMENTS = 1 << 14  # a larger constant is a weight, which is not checked for being a splat
_COMMUTATIVE_FUNCTIONS = ("add", "mul", "and", "or", "xor", "eq")
_INTEGER_IDENTITIES = (("add", 0), ("mul", 1), ("div", 1), ("shl", 0), ("shr", 0))
_FLOAT_IDENTITIES = (("mul", 1), ("div", 1), ("max", -np.inf), ("min", np.inf))


def _is_lossless_widening(cast: Value) -> bool:
    source = cast.operands[0]
    return (
        source.dtype.kind in "biu"
        and cast.dtype.kind in "iu"
        and cast.dtype.itemsize > source.dtype.itemsize
        and fits_dtype(compute_value_range(source), cast.dtype)
    )


def _broadcast_only_row(gather: Gather, table: Value, indices: Value) -> Value:
    """Replace a gather from an axis of size 1 with a broadcast and a check of the indices."""
    leading, trailing = table.shape[: gather.axis], table.shape[gather.axis + 1 :]
    row = table.reshape(*leading, *[1] * indices.rank, *trailing).broadcast(
        gather.infer_type(table, indices)[0]
    )
    return check_all(row, indices.equal(0).reshape(*indices.shape, *[1] * len(trailing)), INDEX_OUT_OF_RANGE)


class _Simplifier:
    def __init__(self) -> None:
        self._value_table: dict[object, Value] = {}  # for value numbering

    def rewrite_value(self, value: Value, operands: tuple[Value, ...]) -> Value:
        if value.primitive is None:
            return self._intern_scalar(value)
        if value.dtype == TUPLE_DTYPE or any(operand.dtype == TUPLE_DTYPE for operand in operands[:1]):
            return reapply(value, operands)
        result = self._build(value.primitive, *operands)
        return result if result.shape == value.shape else self._build(Broadcast(value.shape), result)

    def _intern_scalar(self, value: Value) -> Value:
        """Return the canonical instance of a one-element constant, and any other value unchanged."""
        if value.data is None or value.is_varying or value.data.size > 1 or value.dtype.kind == "O":
            return value
        return self._value_table.setdefault((value.dtype, value.shape, value.data.tobytes()), value)

    def _collapse_splat(self, value: Value) -> Value:
        """Return a scalar for a constant whose elements are all equal, and any other value unchanged."""
        data = value.data
        if data is None or value.is_varying or not value.shape or not 0 < data.size <= _MAX_SCANNED_ELEMENTS:
            return value
        contents = data.tobytes()
        if contents != contents[: data.itemsize] * data.size:
            return value
        return self._intern_scalar(constant(data.flat[0], data.dtype))

    def _build(self, primitive: Primitive, *operands: Value) -> Value:
        """Return the simplest form of `primitive(*operands)`. It may lack axes along which it is constant."""
        key = (primitive, *operands)
        if key not in self._value_table:
            is_foldable = all(operand.data is not None for operand in operands)
            simplified = None if is_foldable else self._simplify_operation(primitive, operands)
            if simplified is None:
                simplified = self._intern_scalar(apply(primitive, *operands))
            self._value_table[key] = simplified
        return self._value_table[key]

    def _build_binary(self, function: str, x: Value, y: Value | Array) -> Value:
        return self._build(
            Map(function), x, y if isinstance(y, Value) else self._intern_scalar(constant(y, x.dtype))
        )

    def _simplify_operation(self, primitive: Primitive, operands: tuple[Value, ...]) -> Value | None:
        x = operands[0]
        if isinstance(primitive, ELEMENTWISE):
            collapsed = tuple(map(self._collapse_splat, operands))
            if collapsed != operands:
                return self._build(primitive, *collapsed)
        if (transposed := self._sink_transpose(primitive, operands)) is not None:
            return transposed
        match primitive, x.primitive:
            case Map(function), _ if len(operands) == 2:
                return self._simplify_binary(function, *operands)
            case Cast(dtype), Cast() if _is_lossless_widening(x):
                return self._build(Cast(dtype), x.operands[0])
            case ((Cast(dtype) | Bitcast(dtype)), _) if dtype == x.dtype:
                return x
            case Gather(axis) as gather, _ if x.shape[axis] == 1:
                return _broadcast_only_row(gather, *operands)
            case FlipSignBit(), FlipSignBit():
                return x.operands[0]
            case Reshape(shape), _ if shape == x.shape:
                return x
            case Reshape(), Reshape():
                return self._build(primitive, x.operands[0])
            case Transpose(axes), Transpose(inner_axes):
                return self._build(Transpose(tuple(inner_axes[axis] for axis in axes)), x.operands[0])
            case Transpose(axes), _ if (non_unit := [a for a in axes if x.shape[a] != 1]) == sorted(non_unit):
                return self._build(Reshape(primitive.infer_type(x)[0]), x)
            case Pad(outer), Pad(inner) if x.operands[1] is operands[1] and not operands[1].shape:
                widths = tuple((a[0] + b[0], a[1] + b[1]) for a, b in zip(outer, inner, strict=True))
                return self._build(Pad(widths), *x.operands)
        return None

    def _sink_transpose(self, primitive: Primitive, operands: tuple[Value, ...]) -> Value | None:
        """Rewrite f(transpose(x), ...) as transpose(f(x, ...)), if all computed operands share it."""
        producers = {operand.primitive for operand in operands if operand.data is None}
        transpose = producers.pop()
        if (
            producers
            or not isinstance(transpose, Transpose)
            or any(x.rank > len(transpose.axes) for x in operands)
        ):
            return None
        inverse_axes = np.argsort(transpose.axes)
        if isinstance(primitive, Concat):
            primitive = Concat(transpose.axes[primitive.axis])
        elif isinstance(primitive, Pad):
            primitive = Pad(tuple(primitive.widths[axis] for axis in inverse_axes))
        elif not isinstance(primitive, ELEMENTWISE):
            return None

        def undo_transpose(x: Value) -> Value:
            if x.data is None:
                return x.operands[0]
            if not x.shape:
                return x
            return x.reshape(*[1] * (len(inverse_axes) - x.rank), *x.shape).transpose(*inverse_axes)

        return self._build(transpose, self._build(primitive, *map(undo_transpose, operands)))

    def _simplify_binary(self, function: str, x: Value, y: Value) -> Value | None:
        is_integer = x.dtype.kind in "iu"
        # Float max and min are not commutative, because they treat a NaN differently in each position.
        if x.data is not None and (
            function in _COMMUTATIVE_FUNCTIONS or (is_integer and function in ("max", "min"))
        ):
            return self._build_binary(function, y, x)
        if is_integer:
            if y.data is None:
                return self._reassociate_bias(function, x, y)
            return self._simplify_integer_by_constant(function, x, y)
        if y.data is None or y.is_varying or y.shape or x.dtype.kind != "f":
            return None
        scalar = float(y.data)
        if (function, scalar) in _FLOAT_IDENTITIES:
            return x
        has_exact_reciprocal = np.frexp(scalar)[0] == 0.5 and 2.0**-100 < scalar < 2.0**100
        if function == "div" and has_exact_reciprocal:
            return self._build_binary("mul", x, np.array(1 / scalar))
        return None

    def _reassociate_bias(self, function: str, x: Value, y: Value) -> Value | None:
        """Rewrite (a + c) +- y as (a +- y) + c, so that the constant c can merge with later ones."""
        if function in ("add", "sub") and (match := match_constant_operand(x, "add")) and match[1].shape:
            unbiased, bias = x.operands
            return self._build_binary("add", self._build_binary(function, unbiased, y), bias)
        return None

    def _simplify_integer_by_constant(self, function: str, x: Value, y: Value) -> Value | None:
        if function == "sub":
            return self._build_binary("add", x, self._intern_scalar(-y))
        scalar = None if y.data is None or y.shape or y.is_varying else int(y.data)
        if (function, scalar) in _INTEGER_IDENTITIES:
            return x
        if function in ("max", "min"):
            (x_low, x_high), (y_low, y_high) = compute_value_range(x), compute_value_range(y)
            is_redundant = x_low >= y_high if function == "max" else x_high <= y_low
            return x if is_redundant else None
        if function != "add":
            return None
        if match_constant_operand(x, "add"):
            return self._build_binary("add", x.operands[0], self._intern_scalar(x.operands[1] + y))
        for clamp in ("min", "max"):  # an offset moves inside a clamp, where it merges with the zero point
            if (match := match_constant_operand(x, clamp)) and scalar is not None:
                shifted = [end + scalar for operand in x.operands for end in compute_value_range(operand)]
                if fits_dtype((min(shifted), max(shifted)), x.dtype):
                    unclamped, limit = match
                    return self._build_binary(
                        clamp, self._build_binary("add", unclamped, y), np.add(limit, np.asarray(y.data))
                    )
        return None


def simplify(roots: Sequence[Value], target: Target) -> list[Value]:
    return rewrite_graph(roots, _Simplifier().rewrite_value)
