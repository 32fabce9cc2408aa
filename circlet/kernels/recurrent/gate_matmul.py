"""Products with the weights of a recurrent cell. The gates are stacked so that one product computes all."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from circlet.ir import Array, Value, concat, dense
from circlet.kernels.node import Node
from circlet.kernels.quantization.affine import get_channel_quantization
from circlet.kernels.quantization.dynamic_range import (
    multiply_dynamic_range,
    quantize_dynamically,
    reinterpret_as_signed,
)
from circlet.kernels.type_groups import BYTE_TYPES
from circlet.schema.model import Quantization, Tensor


@dataclass(frozen=True)
class Weights:
    """A weight operand with its tensor metadata."""

    value: Value
    tensor: Tensor

    @property
    def scales(self) -> Array:
        """The float32 scale of each row."""
        row_count = self.value.shape[0]
        return np.broadcast_to(get_channel_quantization(self.tensor, 0, row_count)[0], row_count)

    @property
    def dequantized(self) -> Value:
        """The weights in float32. Dynamic-range cells use this for elementwise weights, such as peepholes."""
        if self.value.dtype == np.float32:
            return self.value
        values = reinterpret_as_signed(self.value).cast(np.float32)
        return values * self.scales.reshape(-1, *[1] * (self.value.rank - 1))


def stack_weights(gate_weights: Sequence[Weights]) -> Value:
    return concat([weights.value for weights in gate_weights], 0)


def multiply_float_input(op: Node, x: Value, gate_weights: Sequence[Weights]) -> Value:
    """Multiply x[..., depth] by each of `gate_weights`, and concatenate the results along the last axis.

    8-bit weights select dynamic-range quantization. Rank-1 weights represent a diagonal matrix.
    """
    op.require(x.dtype == np.float32, f"an input or state has type {x.dtype}: expected float32")
    if any(weights.value.rank == 1 for weights in gate_weights):
        products = [
            x * weights.dequantized if weights.value.rank == 1 else multiply_float_input(op, x, [weights])
            for weights in gate_weights
        ]
        return concat(products, -1)
    if gate_weights[0].tensor.type not in BYTE_TYPES:
        return dense(x, stack_weights(gate_weights))
    quantization = Quantization.from_scales(np.concatenate([weights.scales for weights in gate_weights]))
    stacked_tensor = replace(gate_weights[0].tensor, quantization=quantization)
    quantized_input = quantize_dynamically(x, asymmetric=op.options.asymmetric_quantize_inputs)
    return multiply_dynamic_range(quantized_input, stack_weights(gate_weights), stacked_tensor)
