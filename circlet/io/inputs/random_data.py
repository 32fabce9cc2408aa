"""Generates random model inputs."""

from collections.abc import Iterator

import numpy as np

from circlet.io.inputs.model_ports import AnnotatedPort, ModelPorts
from circlet.io.inputs.sample import Sample, Samples
from circlet.ir import Array
from circlet.kernels.quantization.affine import get_quantized_range


def make_random_array(port: AnnotatedPort, generator: np.random.Generator) -> Array:
    """Return standard normal floats, or uniform integers over the type's range.

    Unquantized integers of more than 16 bits are usually indices, so they are limited to 0 and 1.
    """
    tensor = port.tensor
    if tensor.dtype.kind == "O":
        return np.asarray(generator.choice(np.array([b"a", b"b", b"c"], object), tensor.shape), object)
    if tensor.dtype.kind not in "biu":
        return np.asarray(generator.standard_normal(tensor.shape, np.float32), tensor.dtype)
    is_binary = tensor.dtype.kind == "b" or (tensor.dtype.itemsize > 2 and not port.quantization)
    low, high = (0, 1) if is_binary else get_quantized_range(tensor)
    return np.asarray(generator.integers(low, high, tensor.shape, tensor.dtype, endpoint=True))


def make_random_samples(ports: ModelPorts, seed: int, count: int = 1) -> Samples:
    def generate_samples() -> Iterator[Sample]:
        generator = np.random.default_rng(seed)
        for index in range(count):
            name = "random" if count == 1 else f"random[{index}]"
            yield Sample(name, [make_random_array(port, generator) for port in ports.inputs])

    notes = [f"no input given: using random data (--seed {seed})"] if ports.inputs else []
    return Samples(count, generate_samples, notes=notes)
