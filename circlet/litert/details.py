"""Describes tensors and operators with the dicts of LiteRT's `get_*_details` methods."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from circlet.interpreter.dispatch import CUSTOM_PREFIX
from circlet.ir import Array
from circlet.schema import Sparsity, Subgraph, Tensor

type Details = dict[str, Any]

_SCALAR_TYPES = {"string": np.bytes_, "resource": np.object_}
_DENSE, _SPARSE_CSR = 0, 1  # the schema's DimensionType


def _get_scalar_type(tensor: Tensor) -> type:
    return _SCALAR_TYPES.get(tensor.type, tensor.dtype.type)


def _make_int32_array(values: Any) -> Array:
    return np.array(values, np.int32)


def make_tensor_details(index: int, tensor: Tensor, shape: Sequence[int]) -> Details:
    """Describe `tensor`, whose current `shape` may differ from the stored one."""
    quantization = tensor.quantization
    if quantization and quantization.block_shape:  # LiteRT's details have no field for it
        quantization = None
    scales = quantization.scales.flatten() if quantization else np.empty(0, np.float32)
    zero_points = _make_int32_array(quantization.zero_points.reshape(-1) if quantization else ())
    block_size = quantization.block_size if quantization else 0
    is_per_tensor = scales.size == 1 and not block_size
    if block_size and not zero_points.any():
        zero_points = _make_int32_array(())
    return {
        "name": tensor.name,
        "index": index,
        "shape": _make_int32_array(shape),
        "shape_signature": _make_int32_array(tensor.shape_signature or shape),
        "dtype": _get_scalar_type(tensor),
        "quantization": (scales.item(), zero_points.item()) if is_per_tensor else (0.0, 0),
        "quantization_parameters": {
            "scales": scales,
            "zero_points": zero_points,
            "quantized_dimension": quantization.axis if quantization and not block_size else 0,
            "block_size": block_size,
        },
        "sparsity_parameters": _make_sparsity_details(tensor.sparsity) if tensor.sparsity else {},
    }


def _make_sparsity_details(sparsity: Sparsity) -> Details:
    dimensions = [
        {"format": _DENSE, "dense_size": level}
        if isinstance(level, int)
        else {
            "format": _SPARSE_CSR,
            "array_segments": _make_int32_array(level.segments),
            "array_indices": _make_int32_array(level.indices),
        }
        for level in sparsity.levels
    ]
    details: Details = {"traversal_order": _make_int32_array(sparsity.traversal_order)}
    if sparsity.block_map:
        details["block_map"] = _make_int32_array(sparsity.block_map)
    return details | {"dim_metadata": dimensions}


def make_operator_details(operator_index: int, graph: Subgraph) -> Details:
    operator = graph.operators[operator_index]
    return {
        "index": operator_index,
        "op_name": operator.name.removeprefix(CUSTOM_PREFIX),
        "inputs": _make_int32_array(operator.inputs),
        "outputs": _make_int32_array(operator.outputs),
        "operand_types": [_get_scalar_type(graph.tensors[index]) for index in operator.inputs if index >= 0],
        "result_types": [_get_scalar_type(graph.tensors[index]) for index in operator.outputs if index >= 0],
    }
