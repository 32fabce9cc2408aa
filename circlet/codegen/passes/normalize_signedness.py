"""Stores every 8-bit activation with the signedness that the target's dot product takes.

A value of the other signedness becomes the `FlipSignBit` of a normalized one. Flips sink past data movement
and comparisons until they cancel or become an offset, so only the model's inputs and outputs are converted.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from circlet.codegen.lowered_ops import FlipSignBit, Lookup
from circlet.codegen.targets import Target
from circlet.ir import (
    Array,
    Bitcast,
    Cast,
    Concat,
    DType,
    Gather,
    Map,
    Pad,
    Reduce,
    ReduceWindow,
    Select,
    Value,
    apply,
    reapply,
    rewrite_graph,
)
from circlet.ir.ops.data_movement import VIEWS

_MAX_FLIPPED_TABLE_ELEMENTS = 1 << 16  # a larger constant is not worth a flipped copy


def _flip_sign_bit(x: Value) -> Value:
    return x.operands[0] if isinstance(x.primitive, FlipSignBit) else apply(FlipSignBit(), x)


def _commutes_with_flip(value: Value) -> bool:
    """Return whether `value` only moves or compares its operands."""
    match value.primitive:
        case Map("max" | "min" | "eq" | "lt" | "le") | ReduceWindow("max") | Reduce("max" | "min"):
            return True
        case Gather():
            table, indices = value.operands
            return table.dtype != indices.dtype and (
                table.data is None or table.size < _MAX_FLIPPED_TABLE_ELEMENTS
            )
    return isinstance(value.primitive, (*VIEWS, Concat, Pad, Select))


def _fold_flips_into_table(table: Array, index: Value, opposite_dtype: DType) -> Value:
    """Absorb a flip of the index, and produce entries of the normalized signedness."""
    source = index.operands[0] if isinstance(index.primitive, Bitcast) else index
    if isinstance(source.primitive, FlipSignBit) and table.size == 256:
        table, index = np.roll(table, 128), _flip_sign_bit(source).bitcast(np.uint8)
    if table.dtype == opposite_dtype:
        return _flip_sign_bit(apply(Lookup(FlipSignBit().evaluate(table)), index))
    return apply(Lookup(table), index)


def normalize_int8_signedness(roots: Sequence[Value], target: Target) -> list[Value]:
    normalized_dtype = target.activation_dtype
    opposite_dtype = np.dtype(np.int8 if normalized_dtype == np.uint8 else np.uint8)
    offset = 128 if opposite_dtype == np.int8 else -128  # normalized = opposite + offset

    def rewrite_value(original: Value, operands: tuple[Value, ...]) -> Value:
        value = reapply(original, operands)
        primitive = value.primitive
        if primitive is None or not operands:
            return value
        x = operands[0]
        if isinstance(primitive, FlipSignBit):
            return _flip_sign_bit(x)
        if _commutes_with_flip(value) and any(operand.dtype == opposite_dtype for operand in operands):
            if isinstance(primitive, ReduceWindow):
                primitive = replace(primitive, dtype=normalized_dtype)
            flipped = (_flip_sign_bit(item) if item.dtype == opposite_dtype else item for item in operands)
            result = apply(primitive, *flipped)
            return _flip_sign_bit(result) if value.dtype == opposite_dtype else result
        if isinstance(primitive, Lookup):
            return _fold_flips_into_table(primitive.table, x, opposite_dtype)
        if isinstance(primitive, Cast):
            if (
                isinstance(x.primitive, FlipSignBit)
                and x.dtype == opposite_dtype
                and value.dtype.itemsize > 1
            ):
                return (_flip_sign_bit(x).cast(np.int32) - offset).cast(value.dtype)
            if value.dtype == opposite_dtype and x.dtype.kind == "i" and x.dtype.itemsize > 1:
                return _flip_sign_bit((x + offset).cast(normalized_dtype))
        return value

    return rewrite_graph(roots, rewrite_value)
