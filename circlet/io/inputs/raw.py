"""Decodes raw bytes as model inputs."""

import math
from collections.abc import Sequence
from itertools import accumulate

from circlet.errors import InputError
from circlet.io.inputs.model_ports import DYNAMIC_SIZE, AnnotatedPort
from circlet.ir import Array, Shape
from circlet.schema import decode_tensor
from circlet.schema.tensor_encoding import compute_encoded_size


def parse_raw_inputs(data: bytes, ports: Sequence[AnnotatedPort]) -> list[Array]:
    """Split `data` into one array per port. The tensors are concatenated in their in-memory encoding."""
    if any(port.tensor.type == "string" for port in ports):
        raise InputError("a string input cannot be read from raw bytes; use .json or .npy")
    if len(ports) == 1 and (shape := _infer_dynamic_shape(ports[0], len(data))):
        return [decode_tensor(memoryview(data), ports[0].tensor.type, shape)]
    sizes = [compute_encoded_size(port.tensor.type, port.tensor.size) for port in ports]
    if len(data) != sum(sizes):
        destination = str(ports[0]) if len(ports) == 1 else f"the {len(ports)} inputs"
        raise InputError(f"got {len(data):,} raw bytes, expected {sum(sizes):,} for {destination}")
    return [
        decode_tensor(memoryview(data)[offset:], port.tensor.type, port.tensor.shape)
        for port, offset in zip(ports, accumulate(sizes, initial=0), strict=False)
    ]


def _infer_dynamic_shape(port: AnnotatedPort, byte_count: int) -> Shape | None:
    """Solve for the port's only dynamic dimension, or return None.

    A batch dimension is never inferred: raw bytes have no dtype, so a multiple of the sample size may be
    one sample of a wider type.
    """
    signature = port.shape_signature
    if signature.count(DYNAMIC_SIZE) != 1 or (signature[0] == DYNAMIC_SIZE and len(signature) > 1):
        return None
    static_size = math.prod(size for size in signature if size != DYNAMIC_SIZE)
    slice_bytes = compute_encoded_size(port.tensor.type, static_size)
    if not slice_bytes or byte_count % slice_bytes:
        return None
    return tuple(byte_count // slice_bytes if size == DYNAMIC_SIZE else size for size in signature)
