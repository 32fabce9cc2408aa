"""Expresses the constants of a plan in terms of the model, so that its cache entry holds no weights."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from circlet.codegen.analysis.affine_index import compute_dense_strides
from circlet.codegen.compiled_program import CompiledProgram
from circlet.codegen.plan.weight_packing import PackBlockwiseWeights
from circlet.ir import Array, DType, HostCallback, Primitive, Reshape, Shape
from circlet.ir.derivation import ConstantSource, Derivation, Untraced, evaluate_constant, get_memory_owner
from circlet.ir.primitive import TensorType
from circlet.records import record
from circlet.schema import Model, Tensor

_MAX_PRECOMPUTED_BYTES = 64 << 10


@record()
class _ReadTensor(Primitive):
    """A strided view of a decoded part of `tensor`: its "data", "scales" or "zero_points"."""

    tensor: Tensor
    part: str
    shape: Shape
    dtype: DType
    offset: int
    strides: tuple[int, ...]

    def infer_type(self) -> TensorType:
        return self.shape, self.dtype

    def evaluate(self) -> Array:
        array = getattr(self.tensor if self.part == "data" else self.tensor.quantization, self.part)
        return np.ndarray(self.shape, self.dtype, get_memory_owner(array), self.offset, self.strides)


def _skip_int4_decoding(derivation: Derivation) -> Derivation:
    """If `derivation` packs a whole int4 tensor into 4 bits, make it read the tensor's encoded bytes."""
    packing = derivation.primitive
    if not isinstance(packing, PackBlockwiseWeights) or packing.blocks.weight_bits != 4:
        return derivation
    source, *scales = derivation.operands
    while isinstance(source, Derivation) and isinstance(source.primitive, Reshape):
        [source] = source.operands
    view = source.primitive if isinstance(source, Derivation) else None
    if not isinstance(view, _ReadTensor) or view.part != "data" or view.tensor.type != "int4":
        return derivation
    tensor, dense_strides = view.tensor, compute_dense_strides(view.shape)
    if (
        tensor.sparsity
        or tensor.buffer is None
        or (view.shape, view.strides) != (tensor.shape, dense_strides)
    ):
        return derivation
    encoded = np.frombuffer(tensor.buffer, np.uint8, tensor.size // 2).reshape(
        packing.panels.channel_count, -1
    )
    return replace(
        derivation, primitive=replace(packing, reads_packed_int4=True), operands=(encoded, *scales)
    )


class ModelReferences:
    """Refers to a model's tensors by index, and to views of its file by offset."""

    def __init__(self, model: Model) -> None:
        assert model.source is not None
        self._model = model
        self._file = np.frombuffer(model.source, np.uint8)
        self._file_address = self._file.ctypes.data

    @cached_property
    def _tensor_indices(self) -> dict[Tensor, tuple[int, int]]:
        return {
            tensor: (graph_index, index)
            for graph_index, graph in enumerate(self._model.subgraphs)
            for index, tensor in enumerate(graph.tensors)
        }

    def _find_file_offset(self, array: Array) -> int | None:
        offset = array.ctypes.data - self._file_address
        return offset if array.size and 0 <= offset < self._file.size else None

    def find_reference(self, item: object) -> tuple[Any, ...] | None:
        if isinstance(item, np.ndarray):
            if (offset := self._find_file_offset(item)) is not None:
                return "file", item.shape, item.dtype, offset, item.strides
            if item.size > 1 and not any(item.strides):  # such as the initial value of a variable
                return "fill", np.array(item.flat[0], item.dtype), item.shape
        elif isinstance(item, Tensor):
            return "tensor", *self._tensor_indices[item]
        elif isinstance(item, HostCallback):
            raise TypeError("the function of a host callback may contain weights")
        return None

    def resolve_reference(self, reference: tuple[Any, ...]) -> object:
        match reference:
            case "file", shape, dtype, offset, strides:
                return np.ndarray(shape, dtype, self._file, offset, strides)
            case "fill", value, shape:
                return np.broadcast_to(value, shape)
        return self._model.subgraphs[reference[1]].tensors[reference[2]]

    def _index_decoded_parts(self) -> dict[int, tuple[Tensor, str]]:
        """Return the tensor and the part for the id of each array that owns decoded values."""
        parts = {}
        for tensor in self._tensor_indices:
            arrays = {"data": tensor.cached_data}
            if quantization := tensor.quantization:
                arrays |= {"scales": quantization.scales, "zero_points": quantization.zero_points}
            for part, array in arrays.items():
                if array is not None:
                    parts[id(get_memory_owner(array))] = tensor, part
        return parts

    def rebase_constants(self, program: CompiledProgram) -> CompiledProgram:
        """Return `program` with constants that read the model's tensors when they are evaluated.

        That frees the decoded copies. A small constant that does not depend on a tensor is precomputed.
        """
        decoded_parts = self._index_decoded_parts()
        rebased: dict[int, ConstantSource] = {}

        def rebase_array(array: Array) -> ConstantSource:
            if self._find_file_offset(array) is not None:
                return array
            owner = get_memory_owner(array)
            if id(owner) in decoded_parts and array.size and not array.dtype.hasobject:
                offset = array.ctypes.data - owner.ctypes.data
                view = _ReadTensor(*decoded_parts[id(owner)], array.shape, array.dtype, offset, array.strides)
                return Derivation(view, (), array.dtype)
            if array.dtype.hasobject or _is_matrix(array):
                return Derivation(Untraced(), (array,), array.dtype)
            return array

        def rebase(source: ConstantSource) -> ConstantSource:
            if not isinstance(source, Derivation):
                return rebase_array(source)
            if id(source) not in rebased:
                operands = tuple(map(rebase, source.operands))
                rebased[id(source)] = derivation = _skip_int4_decoding(replace(source, operands=operands))
                if self._is_precomputable(derivation):
                    rebased[id(source)] = evaluate_constant(derivation)
            return rebased[id(source)]

        slots = {
            index: slot if slot.contents is None else slot._replace(contents=rebase(slot.contents))
            for index, slot in program.slots.items()
        }
        return replace(program, slots=slots)

    def _is_precomputable(self, derivation: Derivation) -> bool:
        operands = derivation.operands
        if isinstance(derivation.primitive, Untraced) or not all(
            isinstance(item, np.ndarray) and self._find_file_offset(item) is None for item in operands
        ):
            return False
        shape, dtype = derivation.primitive.infer_type(*operands)
        return math.prod(shape) * dtype.itemsize <= _MAX_PRECOMPUTED_BYTES


def _is_matrix(array: Array) -> bool:
    """Return whether `array` varies along several axes. Tables and per-channel parameters have one."""
    return (
        array.size > 256
        and sum(size > 1 and stride != 0 for size, stride in zip(array.shape, array.strides, strict=True)) > 1
    )
