"""Seeded random data, and the locations of model files."""

import os
import zlib
from pathlib import Path

import numpy as np
import pytest

from circlet.schema import Model, get_numpy_dtype, read_model
from circlet.schema.tensor_encoding import PACKED_BITS

MODELS = Path(__file__).parents[2] / "models"


def make_random_array(shape, type="float32", seed=None, low=None, high=None):
    """Return standard normal floats, or uniform integers over the type's range (±1000 above 16 bits).

    `low` and `high` (inclusive) select a uniform distribution. `seed` may be a Generator. Without a seed the
    values depend only on `shape` and `type`, so arrays that must differ need different seeds.
    """
    dtype = get_numpy_dtype(type) if isinstance(type, str) else np.dtype(type)
    rng = np.random.default_rng(zlib.crc32(repr((shape, dtype.name)).encode()) if seed is None else seed)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind == "O":
        strings = np.array([b"", b"a", b"two words", "\u00e9t\u00e9".encode(), b"zebra"], object)
        return np.asarray(rng.choice(strings, shape), object)
    if dtype.kind in "iu":
        bit_width = PACKED_BITS.get(type, 8 * dtype.itemsize)
        minimum = -(1 << bit_width - 1) if dtype.kind == "i" else 0
        maximum = minimum + (1 << bit_width) - 1
        if bit_width > 16:
            minimum, maximum = max(minimum, -1000), 1000
        low, high = minimum if low is None else low, maximum if high is None else high
        return np.asarray(rng.integers(low, high, shape, dtype, endpoint=True))
    if dtype.kind == "c":
        return np.asarray(rng.standard_normal(shape) + 1j * rng.standard_normal(shape), dtype)
    if low is None and high is None:
        return np.asarray(rng.standard_normal(shape)).astype(dtype)
    low, high = -1 if low is None else low, 1 if high is None else high
    return np.asarray(rng.uniform(low, high, shape)).astype(dtype)


def make_random_inputs(model, seed=0, subgraph=0):
    """Return one array for each input. int32 and int64 values are 0 or 1, since most are indices."""
    graph = (model if isinstance(model, Model) else read_model(model)).subgraphs[subgraph]
    rng = np.random.default_rng(seed)
    tensors = [graph.tensors[index] for index in graph.inputs]
    bounds = {"int32": (0, 1), "int64": (0, 1)}
    return [
        make_random_array(tensor.shape, tensor.type, rng, *bounds.get(tensor.type, ())) for tensor in tensors
    ]


def list_zoo_files(*patterns):
    """Return the matching zoo files as pytest parameters. Without a zoo there are none, so the test skips."""
    zoo = os.environ.get("CIRCLET_ZOO")
    paths = sorted(path for pattern in patterns for path in Path(zoo).glob(pattern)) if zoo else []
    return [pytest.param(path, id=str(path.relative_to(zoo))) for path in paths]
