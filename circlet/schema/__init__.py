"""Reads `.tflite` and `.circle` files into an immutable, validated `Model`, and writes them back."""

from circlet.schema.model import (
    Model,
    Operator,
    Options,
    Quantization,
    Signature,
    Subgraph,
    Tensor,
)
from circlet.schema.model_source import ModelSource
from circlet.schema.options import complete_options, list_called_subgraphs, list_subgraph_options
from circlet.schema.reader import read_model
from circlet.schema.sparsity import CompressedLevel, Sparsity
from circlet.schema.table_layouts import Format, list_operator_names
from circlet.schema.tensor_encoding import decode_tensor, encode_tensor, get_numpy_dtype, get_tensor_type
from circlet.schema.validation import validate_model
from circlet.schema.writer import write_model

__all__ = [
    "CompressedLevel",
    "Format",
    "Model",
    "ModelSource",
    "Operator",
    "Options",
    "Quantization",
    "Signature",
    "Sparsity",
    "Subgraph",
    "Tensor",
    "complete_options",
    "decode_tensor",
    "encode_tensor",
    "get_numpy_dtype",
    "get_tensor_type",
    "list_called_subgraphs",
    "list_operator_names",
    "list_subgraph_options",
    "read_model",
    "validate_model",
    "write_model",
]
