"""Operators that read a tensor at the indices that another tensor holds."""

import math
from collections.abc import Sequence

import numpy as np

from circlet.ir import Array, Value, call_host, check_all, constant, where
from circlet.ir.ops.data_movement import INDEX_OUT_OF_RANGE
from circlet.kernels.common.array_ops import make_index_vector, reshape_for_axis
from circlet.kernels.common.checks import require_integers, require_rank, require_shape
from circlet.kernels.common.operands import get_output_zero
from circlet.kernels.node import Node
from circlet.kernels.quantization.affine import dequantize, expand_blocks, get_quantization
from circlet.kernels.quantization.dynamic_range import reinterpret_as_signed
from circlet.kernels.registry import kernel
from circlet.kernels.type_groups import ALL_TYPES
from circlet.schema.model import Tensor
from circlet.schema.tensor_encoding import GGML_BLOCK_BYTES

_TABLE_TYPES = ALL_TYPES | GGML_BLOCK_BYTES.keys()


def ravel_coordinates(coordinates: Sequence[Value], shape: Sequence[int]) -> Value:
    """Convert per-axis coordinates to row-major flat indices, with a bounds check on each axis."""
    dtype = np.int32 if math.prod(shape) < 1 << 31 else np.int64
    flat_indices = constant(0, dtype)
    for coordinate, size in zip(coordinates, shape, strict=True):
        if coordinate.dtype != dtype:
            coordinate = coordinate.cast(np.int64)
        offsets = flat_indices * size
        in_bounds = (coordinate >= 0) & (coordinate < size)
        flat_indices = offsets + check_all(coordinate, in_bounds, INDEX_OUT_OF_RANGE).cast(dtype)
    return flat_indices


def ravel_index_vectors(op: Node, indices: Value, shape: Sequence[int]) -> Value:
    """Apply `ravel_coordinates` to the vectors along the last axis, which index leading axes of `shape`."""
    require_integers(op, indices)
    index_depth = indices.shape[indices.normalize_axis(-1)]
    op.require(
        index_depth <= len(shape),
        f"index vectors have {index_depth} coordinates: expected at most {len(shape)}",
    )
    flat_indices = ravel_coordinates([indices[..., axis] for axis in range(index_depth)], shape[:index_depth])
    return flat_indices.broadcast(indices.shape[:-1])


def _gather_dequantized_rows(table: Value, tensor: Tensor, indices: Value) -> Value:
    """Gather rows of a quantized table as float32. Only the gathered rows are dequantized, if possible."""
    quantization, rows = get_quantization(tensor), table.take(indices)
    if quantization.block_shape:
        block_indices = indices / quantization.block_shape[0] if len(quantization.scales) > 1 else indices * 0
        inner_axes = range(1, table.rank)
        scale, zero_point = (
            expand_blocks(
                constant(parameters, np.float32).take(block_indices), quantization, table.shape, inner_axes
            )
            for parameters in (quantization.scales, quantization.zero_points)
        )
        return (rows.cast(np.float32) - zero_point) * scale
    if quantization.scales.size == 1 and not quantization.block_size:
        return dequantize(rows, tensor)
    if quantization.block_size:
        blocks = rows.reshape(*indices.shape, *quantization.scales.shape[1:], quantization.block_size)
    elif quantization.axis == 0:
        blocks = rows.reshape(*indices.shape, math.prod(table.shape[1:]))
    else:
        return dequantize(table, tensor).take(indices)
    steps = blocks.cast(np.float32)
    if quantization.zero_points.any():
        steps = steps - constant(quantization.zero_points, np.float32).take(indices)[..., None]
    return (steps * constant(quantization.scales).take(indices)[..., None]).reshape(*rows.shape)


def _needs_dequantization(op: Node, table: Value) -> bool:
    return table.dtype.kind in "iu" and op.output.dtype.kind == "f"


@kernel("GATHER", dtypes=_TABLE_TYPES)
def gather(op: Node, x: Value, indices: Value) -> Value:
    require_integers(op, indices)
    axis, batch_dims = x.normalize_axis(op.options.axis), op.options.batch_dims
    if batch_dims < 0:
        batch_dims += indices.rank
    if _needs_dequantization(op, x):  # circle's GGML tables
        op.require(axis == batch_dims == 0, f"{axis=}, {batch_dims=}: expected 0 for a quantized table")
        return _gather_dequantized_rows(x, op.get_input(0), indices).cast(op.output.dtype)
    if batch_dims == 0:
        return x.take(indices, axis)
    op.require(
        0 < batch_dims <= axis and x.shape[:batch_dims] == indices.shape[:batch_dims],
        f"{batch_dims=}: expected at most {axis=} leading dimensions that are equal in "
        f"input.shape={list(x.shape)} and indices.shape={list(indices.shape)}",
    )
    outer, size, inner = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    batch_size, outer_size = math.prod(x.shape[:batch_dims]), math.prod(outer)
    index_shape = indices.shape[batch_dims:]
    outer_indices = make_index_vector(outer_size).reshape(batch_size, math.prod(outer[batch_dims:]), 1)
    axis_indices = indices.reshape(batch_size, 1, math.prod(index_shape))
    flat_indices = ravel_coordinates([outer_indices, axis_indices], (outer_size, size))
    return x.reshape(outer_size * size, *inner).take(flat_indices).reshape(*outer, *index_shape, *inner)


@kernel("GATHER_ND", dtypes=ALL_TYPES)
def gather_nd(op: Node, x: Value, indices: Value) -> Value:
    flat_indices, index_depth = ravel_index_vectors(op, indices, x.shape), indices.shape[-1]
    return x.reshape(math.prod(x.shape[:index_depth]), *x.shape[index_depth:]).take(flat_indices)


@kernel("EMBEDDING_LOOKUP", dtypes=_TABLE_TYPES, keyed_on=1)
def embedding_lookup(op: Node, indices: Value, table: Value) -> Value:
    if not _needs_dequantization(op, table):
        return table.take(indices)
    tensor = op.get_input(1)
    quantization = get_quantization(tensor)
    if tensor.type == "uint8" and not (quantization.block_shape or quantization.zero_points.any()):
        table = reinterpret_as_signed(table)
    return _gather_dequantized_rows(table, tensor, indices).cast(op.output.dtype)


@kernel("HASHTABLE_LOOKUP", dtypes=ALL_TYPES, keyed_on=2, host=True)
def hashtable_lookup(op: Node, lookups: Value, keys: Value, values: Value) -> list[Value]:
    """Return the row of `values` for each lookup key, or zeros for a miss, and the uint8 hit flags."""
    require_integers(op, lookups, "lookups")
    require_rank(op, lookups, 1, "lookups")
    require_shape(op, keys, [values.shape[values.normalize_axis(0)]], "keys")
    op.require(keys.size, "keys is empty: expected at least one key")

    def search_keys(lookups: Array, keys: Array) -> Array:
        order = np.argsort(keys, kind="stable")
        return order[np.searchsorted(keys, lookups, sorter=order).clip(max=keys.size - 1)]

    [row_indices] = call_host(
        search_keys, [lookups, keys], [(lookups.shape, np.int32)], accepts_any_shape=True
    )
    hits = keys.take(row_indices).equal(lookups)
    miss_value = get_output_zero(op) if values.dtype.kind == "O" else 0
    rows = where(reshape_for_axis(hits, 0, values.rank), values.take(row_indices), miss_value)
    return [rows, hits.cast(np.uint8)]


@kernel("REVERSE_SEQUENCE", dtypes=ALL_TYPES)
def reverse_sequence(op: Node, x: Value, lengths: Value) -> Value:
    batch_axis, time_axis = x.normalize_axis(op.options.batch_dim), x.normalize_axis(op.options.seq_dim)
    op.require(
        batch_axis != time_axis, f"batch_dim and seq_dim are both {batch_axis}: expected different axes"
    )
    require_integers(op, lengths, "seq_lengths")
    require_shape(op, lengths, [x.shape[batch_axis]], "seq_lengths")
    other_axes = [axis for axis in range(x.rank) if axis not in (batch_axis, time_axis)]
    permutation = [batch_axis, time_axis, *other_axes]
    x = x.transpose(*permutation)
    batch_size, max_length, *inner = x.shape
    lengths = lengths.cast(np.int64)[:, None]
    in_bounds = (lengths >= 0) & (lengths <= max_length)
    lengths = check_all(lengths, in_bounds, "seq_lengths is negative or exceeds the sequence dimension")
    time_indices = make_index_vector(max_length, np.int64)
    source_indices = where(lengths > time_indices, lengths - 1 - time_indices, time_indices)
    flat_indices = source_indices + make_index_vector(batch_size, np.int64)[:, None] * max_length
    return x.reshape(batch_size * max_length, *inner).take(flat_indices).transpose(*np.argsort(permutation))
