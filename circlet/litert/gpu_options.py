"""The counterpart of `ai_edge_litert.gpu_options`."""

from dataclasses import dataclass


@dataclass
class GpuOptions:
    """Accepted without effect, for scripts that request the GPU with the CPU as a fallback."""

    enforce_f32: bool = False
    constant_tensor_sharing: bool = False
    infinite_float_capping: bool = False
    benchmark_mode: bool = False
    allow_src_quantized_fc_conv_ops: bool = False
    hint_waiting_for_completion: bool = False
