"""The immutable in-memory model, common to `.tflite` and `.circle`."""

import hashlib
import math
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from circlet.diagnostics import quote_name
from circlet.errors import ModelError, UnsupportedError
from circlet.schema.private_copy import iterate_chunks
from circlet.schema.sparsity import Sparsity
from circlet.schema.table_layouts import Format
from circlet.schema.tensor_encoding import decode_tensor, encode_tensor, get_numpy_dtype, get_tensor_type

_MAX_RETAINED_BYTES = 64 << 10  # a tensor keeps a larger decoded copy only while it is in use elsewhere


@dataclass(frozen=True, eq=False)
class Quantization:
    """Affine quantization, real = scale * (quantized - zero_point): per tensor, per axis or blockwise.

    With `block_shape`, blocks extend along every axis, and the last block of an axis may be partial. Each
    dimension of `scales` is then the block count of that axis, or 1, and zero points may be fractional.
    """

    scales: NDArray[np.float32]  # 1-D; blockwise: the tensor's shape, with the last axis counted in blocks
    zero_points: NDArray[Any]  # the shape of `scales`; int64, or float32 with `block_shape`
    axis: int = 0
    block_size: int = 0  # blockwise: the number of consecutive elements of the last axis per scale
    block_shape: tuple[int, ...] = ()  # if not empty, its last entry is `block_size`
    scale_type: str = "float16"  # blockwise: the type in which the file stores `scales`

    @classmethod
    def from_scales(
        cls, scales: ArrayLike, zero_points: ArrayLike = 0, axis: int = 0, block_size: int = 0
    ) -> Quantization:
        """Create quantization from numbers or sequences. `zero_points` broadcasts to `scales`."""
        scales = np.array(scales, np.float32, ndmin=1)
        scales.flags.writeable = False
        return cls(scales, np.broadcast_to(np.array(zero_points, np.int64), scales.shape), axis, block_size)

    @classmethod
    def from_block_shape(
        cls, block_shape: tuple[int, ...], scales: ArrayLike, zero_points: ArrayLike = 0
    ) -> Quantization:
        """Create N-dimensional blockwise quantization; `scales` and `zero_points` broadcast together."""
        zero_points = np.asarray(zero_points)
        shape = np.broadcast_shapes(np.shape(scales), zero_points.shape)
        return cls(
            np.broadcast_to(np.array(scales, np.float32), shape),
            np.broadcast_to(
                zero_points.astype(np.float32 if zero_points.dtype.kind == "f" else np.int64), shape
            ),
            len(block_shape) - 1,
            block_shape[-1],
            block_shape,
        )


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    shape: tuple[int, ...]
    type: str  # the schema's name in lower case: "float32", "int4", "string", "resource", "ggml_q4_0"
    quantization: Quantization | None = None
    shape_signature: tuple[int, ...] | None = None  # -1 marks a dynamic dimension
    is_variable: bool = False
    buffer: memoryview | None = None  # the stored bytes of a constant
    sparsity: Sparsity | None = None
    has_rank: bool = False  # distinguishes a scalar from an unknown rank; some converters do not set it
    # Schema fields that circlet does not interpret, but writes back: the recorded `min`, for example.
    passthrough_fields: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def constant(
        cls, name: str, values: ArrayLike, type: str | None = None, quantization: Quantization | None = None
    ) -> Tensor:
        """Create a constant that stores `values` as `type`, which defaults to their dtype."""
        array = np.asarray(values)
        type = type or get_tensor_type(array.dtype)
        encoded = encode_tensor(array, type, quantization.scales if quantization else None)
        return cls(name, array.shape, type, quantization, buffer=memoryview(encoded), has_rank=True)

    @property
    def is_constant(self) -> bool:
        return self.buffer is not None and not self.is_variable

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def stored_count(self) -> int:
        """The number of values in a constant's buffer, which is less than `size` if it is sparse."""
        return self.sparsity.count_stored_values(self.shape) if self.sparsity else self.size

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of `data`: int4 widens to int8, strings are objects (bytes), resources int32."""
        return get_numpy_dtype(self.type)

    @property
    def cached_data(self) -> NDArray[Any] | None:
        """`data`, if it is available without decoding."""
        cached = self.__dict__.get("_data")
        if not isinstance(cached, weakref.ref):
            return cached
        return None if (memory := cached()) is None else np.ndarray(self.shape, self.dtype, memory)

    @property
    def data(self) -> NDArray[Any] | None:
        """A constant's values, dense and read-only: a view of the file where possible."""
        if self.buffer is None:
            return None
        if (values := self.cached_data) is not None:
            return values
        if self.sparsity:
            stored_values = decode_tensor(self.buffer, self.type, (self.stored_count,))
            values = self.sparsity.densify(stored_values, self.shape)
        else:
            values = decode_tensor(self.buffer, self.type, self.shape)
        values.flags.writeable = False
        self.__dict__["_data"] = values
        memory = values.base if isinstance(values.base, np.ndarray) else values
        is_copy = memory.flags.owndata and memory.flags.c_contiguous and values.flags.c_contiguous
        is_large = values.nbytes > _MAX_RETAINED_BYTES and not values.dtype.hasobject
        if is_large and is_copy and memory.ctypes.data == values.ctypes.data:
            memory.flags.writeable = False
            self.__dict__["_data"] = weakref.ref(memory)
        return values

    @property
    def scale(self) -> float:
        """The per-tensor scale. Raises a ModelError unless there is one positive, finite scale."""
        self._reject_block_shape()
        scales = self.quantization.scales if self.quantization else np.empty(0)
        if scales.size != 1:
            raise ModelError(f"tensor {quote_name(self.name)} has {scales.size} scales: expected one scale")
        scale = scales.item()
        if not 0 < scale < math.inf:
            raise ModelError(
                f"tensor {quote_name(self.name)} has scale {scale}: expected a positive, finite scale"
            )
        return scale

    @property
    def zero_point(self) -> int:
        """The per-tensor zero point, or 0 if the tensor is not quantized."""
        if self.quantization is None:
            return 0
        self._reject_block_shape()
        zero_points = self.quantization.zero_points
        if zero_points.size > 1 and zero_points.min() != zero_points.max():
            raise ModelError(
                f"tensor {quote_name(self.name)} has {zero_points.size} zero points: expected one zero point"
            )
        return int(zero_points.flat[0])

    def _reject_block_shape(self) -> None:
        if self.quantization and self.quantization.block_shape:
            raise UnsupportedError(
                f"tensor {quote_name(self.name)}: block_shape quantization is not supported for this operand"
            )


class Options(Mapping[str, Any]):
    """An operator's options, accessible as items or attributes under the schema's snake_case names.

    Enums are member names ("SAME", "RELU6"), tensor types are spelled as in `Tensor.type`, and vectors
    are tuples.
    """

    def __init__(self, **values: Any) -> None:
        self._values = values

    def __getattr__(self, name: str) -> Any:
        try:
            return self.__dict__["_values"][name]
        except KeyError:
            raise AttributeError(name) from None

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Options({', '.join(f'{name}={value!r}' for name, value in self._values.items())})"


@dataclass(frozen=True, eq=False)
class Operator:
    name: str  # "CONV_2D", or "CUSTOM:" and the custom code
    inputs: tuple[int, ...]  # -1 marks an absent operand
    outputs: tuple[int, ...]
    options: Options = field(default_factory=Options)
    custom_options: bytes = b""
    intermediates: tuple[int, ...] = ()
    version: int = 1
    passthrough_fields: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Subgraph:
    tensors: tuple[Tensor, ...]
    operators: tuple[Operator, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    name: str = ""
    passthrough_fields: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def initialized_tensors(self) -> frozenset[int]:
        """The indices of inputs, constants, variables and operator outputs."""
        preallocated = (
            index
            for index, tensor in enumerate(self.tensors)
            if tensor.buffer is not None or tensor.is_variable
        )
        written = (index for operator in self.operators for index in operator.outputs if index >= 0)
        return frozenset((*self.inputs, *preallocated, *written))

    def find_intermediate_outputs(self, signature: Signature) -> tuple[int, ...]:
        """Return the tensors that `signature` lists as outputs and this subgraph does not."""
        outputs = set(self.outputs)
        return tuple(index for index in dict.fromkeys(signature.outputs.values()) if index not in outputs)


@dataclass(frozen=True, eq=False)
class Signature:
    key: str
    subgraph: int
    inputs: Mapping[str, int]  # name -> tensor index
    outputs: Mapping[str, int]


@dataclass(frozen=True, eq=False)
class Trailer:
    """Bytes that follow the flatbuffer and its buffers: NPU bytecode, or a zip archive of labels."""

    offset: int  # in the file that was read
    data: memoryview


@dataclass(frozen=True, eq=False)
class Model:
    subgraphs: tuple[Subgraph, ...]
    format: Format = "tflite"
    signatures: tuple[Signature, ...] = ()
    metadata: Mapping[str, memoryview] = field(default_factory=dict)
    description: str = ""
    source: memoryview | None = None  # the whole file, if it was read from one
    trailer: Trailer | None = None
    unnamed_metadata: tuple[memoryview, ...] = ()  # the buffers that `Model.metadata_buffer` lists
    unknown_fields: tuple[str, ...] = ()  # fields that circlet cannot interpret; they prevent run and write
    # Whether the model is exactly what `source` encodes. `dataclasses.replace` resets it.
    is_unmodified: bool = field(default=False, init=False)

    @cached_property
    def digest(self) -> str | None:
        """The SHA-256 digest of the file that determines this model, or None if there is no such file."""
        if self.source is None or not self.is_unmodified:
            return None
        digest = hashlib.sha256()
        for chunk in iterate_chunks(self.source):
            digest.update(chunk)
        return digest.hexdigest()
