"""Builds the calls of the transformer benchmarks from a model's signatures."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

import circlet
from benchmarks.sessions import Request, Workload
from circlet.interpreter.signatures import find_main_signature
from circlet.schema.tensor_encoding import PACKED_BITS

PREFILL_LENGTH = 128


class TransformerModel:
    """A decoder has litert-torch's signatures `prefill_128` and `decode`. Any other model is an encoder."""

    def __init__(self, path: Path) -> None:
        self.path, self.name = path, path.stem
        self._net = circlet.load(path, prepare=False)
        self.is_decoder = "decode" in self._net.signatures
        self.has_dynamic_length = any(-1 in port.shape_signature[1:] for port in self._net.inputs)
        self.has_quantized_weights = any(item.quantization for item in self._net.model.subgraphs[0].tensors)

    @property
    def cache_length(self) -> int:
        return next(port for port in self._net.signatures["decode"].inputs if port.name == "mask").shape[-1]

    def make_encoder_workload(self, lengths: Iterable[int] = (1,)) -> Workload:
        """Make one request for each length. Integer inputs are 1, which is valid for tokens and for masks."""
        signature, rng = find_main_signature(self._net.model), np.random.default_rng(0)
        key = signature and signature.key

        def make_input(port: circlet.Port, length: int) -> np.ndarray:
            sizes = (length if size < 0 else size for size in port.shape_signature[1:])
            shape = (*port.shape[:1], *sizes)
            return (rng.standard_normal(shape) if port.dtype.kind == "f" else np.ones(shape)).astype(
                port.dtype
            )

        ports = self._net.get_entry_point(key).inputs
        requests = [Request(key, {port.name: make_input(port, n) for port in ports}) for n in lengths]
        return Workload(str(self.path), requests)

    def make_decoder_workload(self, context_length: int = PREFILL_LENGTH) -> Workload:
        """Make a prefill that ends with `context_length` tokens in the cache, and the next decode step."""
        requests = [
            self._make_decoder_request("prefill_128", range(context_length - PREFILL_LENGTH, context_length)),
            self._make_decoder_request("decode", [context_length]),
        ]
        inputs = self._net.signatures["decode"].inputs
        cache_shapes = {port.name: port.shape for port in inputs if port.name.startswith("kv_cache")}
        return Workload(str(self.path), requests, cache_shapes)

    def _make_decoder_request(self, signature: str, token_positions: Iterable[int]) -> Request:
        positions = np.fromiter(token_positions, np.int32)
        mask = np.where(np.arange(self.cache_length) <= positions[:, None], np.float32(0), -np.inf)
        tokens = positions[None] * 37 % 1000
        return Request(signature, {"tokens": tokens, "input_pos": positions, "mask": mask[None, None]})

    def count_decode_bytes(self, context_length: int) -> int:
        """Count the bytes that a decode step must read: its weights as stored, and the used cache entries."""
        decode = self._net.signatures["decode"]
        graph = self._net.model.subgraphs[decode.subgraph]
        products = [item for item in graph.operators if item.name in ("FULLY_CONNECTED", "BATCH_MATMUL")]
        byte_count = 0
        for weights in (graph.tensors[product.inputs[1]] for product in products):
            if weights.is_constant:
                byte_count += weights.size * PACKED_BITS.get(weights.type, 8 * weights.dtype.itemsize) // 8
                if weights.quantization and weights.quantization.block_size:
                    byte_count += 2 * weights.quantization.scales.size  # float16
        cache_bytes = sum(4 * port.tensor.size for port in decode.inputs if port.name.startswith("kv_cache"))
        return byte_count + cache_bytes * context_length // self.cache_length
