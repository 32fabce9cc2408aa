"""Describes a tensor. The field names are keys of `circlet inspect --json`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from circlet.ir import Array, Shape
from circlet.schema import Quantization, Subgraph


@dataclass(frozen=True)
class QuantizationInfo:
    scales: Array
    zero_points: Array
    axis: int | None  # None unless the quantization is per channel
    block_size: int


@dataclass(frozen=True)
class TensorInfo:
    index: int
    name: str
    type: str
    shape: Shape  # -1 for a dynamic dimension
    quantization: QuantizationInfo | None
    is_constant: bool
    metadata: dict[str, Any] | None = None


def describe_tensor(graph: Subgraph, index: int, shapes: Sequence[Shape]) -> TensorInfo:
    tensor = graph.tensors[index]
    quantization = _describe_quantization(tensor.quantization)
    return TensorInfo(index, tensor.name, tensor.type, shapes[index], quantization, tensor.is_constant)


def _describe_quantization(quantization: Quantization | None) -> QuantizationInfo | None:
    if quantization is None or not quantization.scales.any():
        return None
    is_per_channel = quantization.scales.size > 1 and not quantization.block_size
    axis = quantization.axis if is_per_channel else None
    return QuantizationInfo(quantization.scales, quantization.zero_points, axis, quantization.block_size)
