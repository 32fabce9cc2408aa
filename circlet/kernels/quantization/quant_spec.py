"""The quantization schemes that `FullyConnectedOptions.quant_spec` can name."""

import math
from dataclasses import dataclass

import numpy as np

from circlet.diagnostics import quote_name
from circlet.errors import UnsupportedError
from circlet.ir import Value, ceil, constant, log, round_even, where
from circlet.kernels.quantization.dynamic_range import DynamicQuantizedTensor

ACTIVATION_BLOCK_SIZE = 32

_WEIGHT_ZERO_POINTS = {"cint2_fp32_int4_e8m0_drq": -0.5, "int2_fp32_int4_e8m0_drq": 0.0}
_MIN_EXPONENT = -149
_POWERS_OF_TWO = np.array([*(2.0**exponent for exponent in range(_MIN_EXPONENT, 128)), math.inf], np.float32)


@dataclass(frozen=True)
class QuantSpec:
    """int2 weights with a scale per channel; int4 activations with a power-of-two scale per block."""

    weight_zero_point: float
    activation_dilation: float  # a block's scale is at least max(abs(x)) / (7 + activation_dilation)


def parse_quant_spec(encoded: bytes) -> QuantSpec:
    """Decode the flexbuffer. The message of an UnsupportedError names the unsupported scheme."""
    from flatbuffers import flexbuffers

    try:
        entries = flexbuffers.GetRoot(encoded).AsMap
        name = entries["spec"].AsString
        if name in _WEIGHT_ZERO_POINTS:
            entry = entries["act_dilation"]
            dilation = entry.AsFloat if entry.IsNumeric else math.nan
    except Exception:  # a corrupt offset can make the decoder raise any exception type
        raise UnsupportedError(
            "FULLY_CONNECTED with a quant_spec that has no spec or act_dilation entry"
        ) from None
    if name not in _WEIGHT_ZERO_POINTS:
        raise UnsupportedError(f"FULLY_CONNECTED with the quant_spec {quote_name(name)}")
    if not 0 <= dilation <= float(np.finfo(np.float32).max):
        raise UnsupportedError(f"FULLY_CONNECTED with quant_spec.act_dilation={dilation}")
    return QuantSpec(_WEIGHT_ZERO_POINTS[name], dilation)


def quantize_activations(x: Value, spec: QuantSpec) -> DynamicQuantizedTensor:
    """Quantize x[rows, depth] to the int4 range, with one power-of-two scale per block of each row."""
    blocks = x.reshape(x.shape[0], x.shape[1] // ACTIVATION_BLOCK_SIZE, ACTIVATION_BLOCK_SIZE)
    min_scale = abs(blocks).max(2) / (np.float32(7) + np.float32(spec.activation_dilation))
    # The reference rounds log2 to float32 before the ceiling, so a value just above 2^k can yield k.
    log2 = (log(where(min_scale > 0, min_scale, 1).cast(np.float64)) / math.log(2)).cast(np.float32)
    exponent = ceil(log2).clamp(_MIN_EXPONENT, 128).cast(np.int32)
    scale = constant(_POWERS_OF_TWO).take(exponent - _MIN_EXPONENT)
    values = round_even(blocks / scale[..., None])
    values = where(values.equal(values), values, 0)  # NaN becomes 0
    return DynamicQuantizedTensor(values.clamp(-8, 7).cast(np.int8).reshape(*x.shape), scale, 0)
