"""Serializes a `Model` as a `.tflite` or `.circle` file."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from circlet.diagnostics import ErrorLocation, error_context, quote_name
from circlet.errors import UnsupportedError
from circlet.schema.flatbuffer import BUFFER_ALIGNMENT, serialize_flatbuffer
from circlet.schema.model import Model, Operator, Quantization, Signature, Subgraph, Tensor
from circlet.schema.options import encode_options
from circlet.schema.sparsity import CompressedLevel, Sparsity
from circlet.schema.table_layouts import PLACEHOLDER_FOR_GREATER_OP_CODES, Format, get_table_layouts
from circlet.schema.tensor_encoding import GGML_BLOCK_BYTES, get_numpy_dtype
from circlet.schema.trailer import append_trailer
from circlet.schema.versions import get_latest_version

type Fields = dict[str, Any]

# A flatbuffer cannot exceed 2 GB, so buffers whose total size exceeds this are stored after it.
MAX_INLINE_BYTES = 1 << 30

_SCHEMA_VERSIONS = {"tflite": 3, "circle": 0}
_MIN_OPERATOR_VERSIONS = {"BROADCAST_TO": 2}  # LiteRT rejects a lower version


def write_model(model: Model, format: Format | None = None) -> bytes:
    """Serialize `model` in `format`, which defaults to `model.format`. The model is not validated."""
    if model.unknown_fields:
        raise UnsupportedError(f"writing the model would lose {', '.join(model.unknown_fields)}")
    return append_trailer(_serialize_model(model, format or model.format), model)


def _serialize_model(model: Model, format: Format) -> bytes:
    encoder = _ModelEncoder(model, format)
    root = encoder.encode_model()
    buffer_bytes = sum(map(len, encoder.buffers))
    if buffer_bytes <= MAX_INLINE_BYTES:
        root["buffers"] = [{"data": data or None} for data in encoder.buffers]
        return serialize_flatbuffer(root, encoder.layouts, capacity=buffer_bytes + (1 << 16))

    def serialize_with_buffers_at(offset: int) -> bytes:
        root["buffers"] = []
        for data in encoder.buffers:
            root["buffers"].append({"offset": offset, "size": len(data)} if data else {})
            offset += len(data) + len(_make_padding(data))
        return serialize_flatbuffer(root, encoder.layouts)

    # The first pass measures the flatbuffer, whose size is the same for any nonzero offset.
    first_pass = serialize_with_buffers_at(1)
    sections = [serialize_with_buffers_at(len(first_pass) + len(_make_padding(first_pass))), *encoder.buffers]
    return b"".join(chunk for section in sections for chunk in (section, _make_padding(section)))


def _make_padding(data: bytes | memoryview) -> bytes:
    return bytes(-len(data) % BUFFER_ALIGNMENT)


class _ModelEncoder:
    """Converts a model to the nested dicts that `serialize_flatbuffer` takes, and collects its buffers."""

    def __init__(self, model: Model, format: Format) -> None:
        self.model = model
        self.layouts = get_table_layouts(format)
        self.buffers: list[bytes | memoryview] = [b""]
        self.buffer_indices: dict[int, int] = {}  # by identity, so that shared weights stay shared
        self.opcode_indices: dict[tuple[str, int], int] = {}

    def encode_model(self) -> Fields:
        self._check_representable()
        subgraphs = []
        for index, graph in enumerate(self.model.subgraphs):
            with error_context(ErrorLocation("subgraph", index)):
                subgraphs.append(self._encode_subgraph(graph))
        metadata = [
            {"name": key, "buffer": self._add_buffer(data)} for key, data in self.model.metadata.items()
        ]
        return {
            "version": _SCHEMA_VERSIONS[self.layouts.format],
            "subgraphs": subgraphs,
            "operator_codes": [self._encode_opcode(*key) for key in self.opcode_indices],
            "description": self.model.description or None,
            "metadata": metadata or None,
            "metadata_buffer": [self._add_buffer(data) for data in self.model.unnamed_metadata] or None,
            "signature_defs": [_encode_signature(signature) for signature in self.model.signatures] or None,
        }

    def _check_representable(self) -> None:
        """Raise one error that lists every operator and type that the target format lacks."""
        graphs, enum_values = self.model.subgraphs, self.layouts.enum_values
        operators = {op.name.partition(":")[0] for graph in graphs for op in graph.operators}
        types = {tensor.type.upper() for graph in graphs for tensor in graph.tensors}
        missing = [f"operator {name}" for name in sorted(operators - enum_values["BuiltinOperator"].keys())]
        missing += [f"type {name}" for name in sorted(types - enum_values["TensorType"].keys())]
        if missing:
            raise UnsupportedError(f"cannot be represented in .{self.layouts.format}: {', '.join(missing)}")

    def _add_buffer(self, data: memoryview | None) -> int:
        """Return the buffer index of `data`. Index 0 is the empty buffer."""
        if not data:
            return 0
        if id(data) not in self.buffer_indices:
            self.buffer_indices[id(data)] = len(self.buffers)
            self.buffers.append(data)
        return self.buffer_indices[id(data)]

    def _encode_subgraph(self, graph: Subgraph) -> Fields:
        tensors = _TensorList(graph.tensors)
        tensor_tables = [self._encode_tensor(tensor, tensors) for tensor in graph.tensors]
        tensor_tables += [self._encode_tensor(tensor, tensors) for tensor in tensors.added_tensors]
        operators = []
        for index, operator in enumerate(graph.operators):
            with error_context(ErrorLocation("operator", index, operator.name)):
                operators.append(self._encode_operator(operator))
        return {
            "tensors": tensor_tables,
            "operators": operators,
            "inputs": graph.inputs,
            "outputs": graph.outputs,
            "name": graph.name or None,
            **graph.passthrough_fields,
        }

    def _encode_tensor(self, tensor: Tensor, tensors: _TensorList) -> Fields:
        # The GGML types keep their scales in their buffer.
        quantization = None if tensor.type in GGML_BLOCK_BYTES else tensor.quantization
        parameters = {key: value for key, value in tensor.passthrough_fields.items() if key in ("min", "max")}
        if quantization:
            parameters |= self._encode_quantization(quantization, tensor.name, tensors)
        return {
            "name": tensor.name,
            "shape": tensor.shape,
            "type": self.layouts.enum_values["TensorType"][tensor.type.upper()],
            "buffer": self._add_buffer(tensor.buffer),
            "quantization": parameters or None,
            "is_variable": tensor.is_variable,
            "sparsity": tensor.sparsity and self._encode_sparsity(tensor.sparsity),
            "shape_signature": tensor.shape_signature,
            "has_rank": tensor.has_rank,
            "variant_tensors": tensor.passthrough_fields.get("variant_tensors"),
        }

    def _encode_quantization(self, quantization: Quantization, name: str, tensors: _TensorList) -> Fields:
        scales, zero_points = quantization.scales, quantization.zero_points
        if not quantization.block_size:
            return {"scale": scales, "zero_point": zero_points, "quantized_dimension": quantization.axis}
        with np.errstate(over="ignore"):
            narrowed = scales.astype(get_numpy_dtype(quantization.scale_type))
        block_shape = quantization.block_shape
        stored_scales = narrowed if (narrowed == scales).all() else scales
        details: Fields = {
            "scales": tensors.find_or_add_constant(
                f"{name}_scales", stored_scales, match_shape=bool(block_shape)
            ),
            "zero_points": -1,
        }
        if zero_points.any():
            stored_zero_points = (
                zero_points if zero_points.dtype.kind == "f" else zero_points.astype(np.int32)
            )
            details["zero_points"] = tensors.find_or_add_constant(
                f"{name}_zero_points", stored_zero_points, match_shape=bool(block_shape)
            )
        if not block_shape:
            details["block_size"] = quantization.block_size
        elif "block_shape" in self.layouts.tables["BlockwiseQuantization"]:
            details["block_shape"] = block_shape
        else:
            raise UnsupportedError(
                f"tensor {quote_name(name)}: block_shape cannot be represented in .{self.layouts.format}"
            )
        return {
            "details": details,
            "details_type": self.layouts.get_union_tag("details", "BlockwiseQuantization"),
        }

    def _encode_sparsity(self, sparsity: Sparsity) -> Fields:
        def encode_level(level: int | CompressedLevel) -> Fields:
            if isinstance(level, int):
                return {"dense_size": level}
            tag = self.layouts.get_union_tag("array_indices", "Int32Vector")
            return {
                "format": self.layouts.enum_values["DimensionType"]["SPARSE_CSR"],
                "array_segments_type": tag,
                "array_segments": {"values": level.segments},
                "array_indices_type": tag,
                "array_indices": {"values": level.indices},
            }

        return {
            "traversal_order": sparsity.traversal_order,
            "block_map": sparsity.block_map or None,
            "dim_metadata": [encode_level(level) for level in sparsity.levels],
        }

    def _encode_operator(self, operator: Operator) -> Fields:
        # circle's tools do not follow TFLite's version numbers, and LiteRT rejects unknown versions.
        is_circle_to_tflite = self.model.format == "circle" and self.layouts.format == "tflite"
        is_known_version = operator.version <= get_latest_version(operator.name)
        version = max(
            1 if is_circle_to_tflite and is_known_version else operator.version,
            _MIN_OPERATOR_VERSIONS.get(operator.name, 1),
        )
        return {
            "opcode_index": self.opcode_indices.setdefault(
                (operator.name, version), len(self.opcode_indices)
            ),
            "inputs": operator.inputs,
            "outputs": operator.outputs,
            "intermediates": operator.intermediates or None,
            "custom_options": operator.custom_options or None,
            **encode_options(self.layouts, operator),
            **operator.passthrough_fields,
        }

    def _encode_opcode(self, name: str, version: int) -> Fields:
        builtin, _, custom_code = name.partition(":")
        code = self.layouts.enum_values["BuiltinOperator"][builtin]
        return {
            "deprecated_builtin_code": min(code, PLACEHOLDER_FOR_GREATER_OP_CODES),
            "builtin_code": code,
            "custom_code": custom_code or None,
            "version": version,
        }


class _TensorList:
    """A subgraph's tensors, plus the constants that are added to store blockwise scales and zero points."""

    def __init__(self, tensors: tuple[Tensor, ...]) -> None:
        self.tensors = tensors
        self.added_tensors: list[Tensor] = []

    def find_or_add_constant(self, name: str, values: NDArray[Any], *, match_shape: bool) -> int:
        """Return the index of a constant with `values`. Without `match_shape`, only its size must match."""
        constant = Tensor.constant(name, values)
        for index, tensor in enumerate(self.tensors):
            is_compatible = tensor.shape == constant.shape if match_shape else tensor.size == constant.size
            if is_compatible and tensor.type == constant.type and tensor.buffer == constant.buffer:
                return index
        self.added_tensors.append(constant)
        return len(self.tensors) + len(self.added_tensors) - 1


def _encode_signature(signature: Signature) -> Fields:
    return {
        "signature_key": signature.key,
        "subgraph_index": signature.subgraph,
        "inputs": [{"name": name, "tensor_index": index} for name, index in signature.inputs.items()],
        "outputs": [{"name": name, "tensor_index": index} for name, index in signature.outputs.items()],
    }
