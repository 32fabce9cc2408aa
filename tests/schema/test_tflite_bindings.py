"""Cross-checks the reader and the writer against the generated bindings of the `tflite` package.

Those bindings come from TensorFlow's schema, independently of `layouts.json`. That schema is older than
LiteRT's: it lacks blockwise quantization and the newest types, operators and options.
"""

import inspect
import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import tflite
from flatbuffers.number_types import Int32Flags

from circlet.errors import ModelError
from circlet.schema import CompressedLevel, Quantization, Sparsity, read_model, write_model
from circlet.schema.options import get_options_table_names
from circlet.schema.table_layouts import get_table_layouts
from tests.support import (
    MODELS,
    GraphBuilder,
    constant_tensor,
    list_zoo_files,
    make_random_array,
    output_tensor,
)

# The bindings return enums as plain integers. Keys are "field" or "Table.field".
ENUM_CLASSES = {
    "padding": tflite.Padding,
    "fused_activation_function": tflite.ActivationFunctionType,
    "weights_format": tflite.FullyConnectedOptionsWeightsFormat,
    "kernel_type": tflite.LSTMKernelType,
    "combiner": tflite.CombinerType,
    "algorithm": tflite.RngAlgorithm,
    "reduce_function": tflite.ReduceWindowFunction,
    "comparison_direction": tflite.StablehloComparisonDirection,
    "compare_type": tflite.StablehloComparisonType,
    "composite_attributes_format": tflite.CustomOptionsFormat,
    "LSHProjectionOptions.type": tflite.LSHProjectionType,
    "MirrorPadOptions.mode": tflite.MirrorPadMode,
    **dict.fromkeys(
        ("quantized_bias_type", "in_data_type", "out_data_type", "output_type"), tflite.TensorType
    ),
    **dict.fromkeys(("out_type", "idx_out_type", "key_dtype", "value_dtype"), tflite.TensorType),
}


@cache
def get_member_names(enum_class):
    return {
        value: name.lower() if enum_class is tflite.TensorType else name
        for name, value in vars(enum_class).items()
        if not name.startswith("_")
    }


def get_enum_class(table_name, field):
    return ENUM_CLASSES.get(field) or ENUM_CLASSES.get(f"{table_name}.{field}")


def assert_enum_matches(enum_class, value, name):
    names = get_member_names(enum_class)
    if value in names:
        assert name == names[value]
    else:  # a member of a newer schema
        assert name not in names.values()


def read_vector(table, accessor):
    return tuple(map(getattr(table, accessor), range(getattr(table, f"{accessor}Length")())))


def read_bytes(table, accessor):
    return b"" if getattr(table, f"{accessor}IsNone")() else getattr(table, f"{accessor}AsNumpy")().tobytes()


def decode_string(data):
    return (data or b"").decode(errors="replace")


def read_union(table, accessor, union_class):
    """Return the table that a union field holds, or None if it is absent or newer than the bindings."""
    member_name = get_member_names(union_class).get(getattr(table, f"{accessor}Type")(), "NONE")
    untyped_table = getattr(table, accessor)()
    if member_name == "NONE" or untyped_table is None:
        return None
    member = getattr(tflite, member_name)()
    member.Init(untyped_table.Bytes, untyped_table.Pos)
    return member


def read_buffer(root, index, data):
    buffer = root.Buffers(index)
    if buffer.Offset() > 1:
        return data[buffer.Offset() : buffer.Offset() + buffer.Size()]
    return read_bytes(buffer, "Data")


def read_builtin_code(opcode):
    """Return the operator code from whichever of the two code fields is set.

    The package patches `BuiltinCode` to return the deprecated field for codes below 127, but some converters
    leave that field unset. In that case the int32 field is read directly, at vtable offset 10.
    """
    return opcode.BuiltinCode() or opcode._tab.GetSlot(10, 0, Int32Flags)


def read_options(table):
    """Return every field of an options table, in the representation of `Operator.options`."""
    options = {}
    for accessor, method in vars(type(table)).items():
        if not inspect.isfunction(method) or accessor.endswith(("Init", "AsNumpy", "Length", "IsNone")):
            continue
        field = re.sub(r"(?<!^)(?=[A-Z])", "_", accessor).lower()
        if hasattr(table, f"{accessor}Length"):
            options[field] = read_vector(table, accessor)
        elif enum_class := get_enum_class(type(table).__name__, field):
            options[field] = get_member_names(enum_class).get(method(table))
        else:
            value = method(table)
            options[field] = decode_string(value) if isinstance(value, bytes | None) else value
    return options


def assert_operator_matches(operator, table, opcode):
    name, _, custom_code = operator.name.partition(":")
    assert_enum_matches(tflite.BuiltinOperator, read_builtin_code(opcode), name)
    assert name != "CUSTOM" or custom_code == decode_string(opcode.CustomCode())
    assert operator.version == opcode.Version()
    assert operator.inputs == read_vector(table, "Inputs")
    assert operator.outputs == read_vector(table, "Outputs")
    assert operator.intermediates == read_vector(table, "Intermediates")
    assert table.LargeCustomOptionsOffset() > 1 or operator.custom_options == read_bytes(
        table, "CustomOptions"
    )
    options_table = read_union(table, "BuiltinOptions", tflite.BuiltinOptions) or read_union(
        table, "BuiltinOptions2", tflite.BuiltinOptions2
    )
    if options_table is None:
        return
    for field, expected in read_options(options_table).items():
        actual = operator.options[field]
        if expected is None:  # an enum member of a newer schema
            assert (
                actual not in get_member_names(get_enum_class(type(options_table).__name__, field)).values()
            )
        else:
            assert (tuple(actual) if isinstance(actual, bytes) else actual) == expected, (
                operator.name,
                field,
            )


def assert_quantization_matches(quantization, table, rank):
    if table is not None and table.DetailsType():
        assert quantization.block_size  # the bindings cannot decode BlockwiseQuantization
    elif table is None or not table.ScaleLength():
        assert quantization is None
    else:
        np.testing.assert_array_equal(quantization.scales, table.ScaleAsNumpy(), strict=True)
        zero_points = np.broadcast_to(read_vector(table, "ZeroPoint") or 0, table.ScaleLength())
        np.testing.assert_array_equal(quantization.zero_points, zero_points, strict=True)
        if rank > 1 and table.ScaleLength() > 1:  # otherwise quantized_dimension has no meaning
            assert quantization.axis == table.QuantizedDimension()


def assert_sparsity_matches(sparsity, table):
    assert sparsity.traversal_order == read_vector(table, "TraversalOrder")
    assert sparsity.block_map == read_vector(table, "BlockMap")
    for level, dimension in zip(sparsity.levels, read_vector(table, "DimMetadata"), strict=True):
        if dimension.Format() == tflite.DimensionType.DENSE:
            assert level == dimension.DenseSize()
            continue
        for array, accessor in ((level.segments, "ArraySegments"), (level.indices, "ArrayIndices")):
            vector_table = read_union(dimension, accessor, tflite.SparseIndexVector)
            assert tuple(array) == read_vector(vector_table, "Values")


def assert_tensor_matches(tensor, table):
    assert (tensor.name, tensor.shape) == (decode_string(table.Name()), read_vector(table, "Shape"))
    assert_enum_matches(tflite.TensorType, table.Type(), tensor.type)
    assert (tensor.is_variable, tensor.has_rank) == (table.IsVariable(), table.HasRank())
    if table.ShapeSignatureLength() == len(tensor.shape):
        assert (tensor.shape_signature or ()) == read_vector(table, "ShapeSignature")
    assert_quantization_matches(tensor.quantization, table.Quantization(), len(tensor.shape))
    assert (tensor.sparsity is None) == (table.Sparsity() is None)
    if tensor.sparsity:
        assert_sparsity_matches(tensor.sparsity, table.Sparsity())


def assert_signature_matches(signature, table):
    assert (signature.key, signature.subgraph) == (decode_string(table.SignatureKey()), table.SubgraphIndex())
    for tensor_indices, accessor in ((signature.inputs, "Inputs"), (signature.outputs, "Outputs")):
        entries = read_vector(table, accessor)
        assert tensor_indices == {decode_string(entry.Name()): entry.TensorIndex() for entry in entries}


def assert_model_matches(model, data):
    """Assert that the bindings read the contents of `model` from the file `data`."""
    assert tflite.Model.ModelBufferHasIdentifier(data, 0)
    root = tflite.Model.GetRootAs(data)
    assert model.description == decode_string(root.Description())
    assert model.metadata == {
        decode_string(entry.Name()): read_buffer(root, entry.Buffer(), data)
        for entry in read_vector(root, "Metadata")
    }
    for signature, table in zip(model.signatures, read_vector(root, "SignatureDefs"), strict=True):
        assert_signature_matches(signature, table)
    for subgraph, subgraph_table in zip(model.subgraphs, read_vector(root, "Subgraphs"), strict=True):
        assert subgraph.name == decode_string(subgraph_table.Name())
        assert subgraph.inputs == read_vector(subgraph_table, "Inputs")
        assert subgraph.outputs == read_vector(subgraph_table, "Outputs")
        tensor_pairs = zip(subgraph.tensors, read_vector(subgraph_table, "Tensors"), strict=True)
        for index, (tensor, table) in enumerate(tensor_pairs):
            assert_tensor_matches(tensor, table)
            if table.Buffer() == 0:  # the sentinel for a tensor without data
                assert not tensor.buffer or tensor.buffer == read_buffer(root, 0, data)
            elif index not in subgraph.inputs:  # the reader drops the buffer of an input
                assert bytes(tensor.buffer or b"") == read_buffer(root, table.Buffer(), data)
        for operator, table in zip(subgraph.operators, read_vector(subgraph_table, "Operators"), strict=True):
            assert_operator_matches(operator, table, root.OperatorCodes(table.OpcodeIndex()))


def assert_writer_and_reader_match(model):
    data = write_model(model, "tflite")
    assert_model_matches(model, data)
    assert_model_matches(read_model(data), data)


def make_random_option(table_name, field, kind, rng):
    if "subgraph" in field or field == "called_computations":
        return (1, 1) if kind.startswith("[") else 1
    if kind.startswith("["):
        values = tuple(make_random_option(table_name, "", kind[1:-1], rng) for _ in range(3))
        return bytes(values) if kind == "[B]" else values
    if enum_class := get_enum_class(table_name, field):
        return str(rng.choice(list(get_member_names(enum_class).values())))
    if kind == "string":
        return f"\u00e9{rng.integers(1000)}"
    if kind == "f":
        return float(np.float32(rng.standard_normal()))
    return bool(rng.integers(2)) if kind == "?" else int(rng.integers(1, np.iinfo(kind).max))


@pytest.mark.parametrize("path", sorted(MODELS.glob("*.tflite")), ids=lambda path: path.name)
def test_example_model_matches_bindings(path):
    model = read_model(path)
    assert_model_matches(model, path.read_bytes())
    assert_writer_and_reader_match(model)
    assert_writer_and_reader_match(read_model(path.with_suffix(".circle")))


@pytest.mark.parametrize("seed", range(8))
def test_random_options_of_every_operator_match_bindings(seed):
    rng, graph = np.random.default_rng(seed), GraphBuilder()
    graph.subgraph()  # the callee of the control flow operators
    for name in get_member_names(tflite.BuiltinOperator).values():
        table_name = get_options_table_names().get(name)
        fields = get_table_layouts("tflite").tables.get(table_name, {})
        options = {
            field: make_random_option(table_name, field, kind, rng) for field, (_, kind, _) in fields.items()
        }
        graph.op(f"{name}:Example" if name == "CUSTOM" else name, [], operator_version=2 + seed, **options)
    model = graph.model()
    assert_writer_and_reader_match(model)
    # Every options table of the bindings was written, and therefore compared.
    tables = read_vector(tflite.Model.GetRootAs(write_model(model)).Subgraphs(0), "Operators")
    assert {table.BuiltinOptionsType() for table in tables} == get_member_names(tflite.BuiltinOptions).keys()
    assert {table.BuiltinOptions2Type() for table in tables} == get_member_names(
        tflite.BuiltinOptions2
    ).keys()


@pytest.mark.parametrize("type", ["int4", "int8", "uint8", "int16", "int32", "int64"])
@pytest.mark.parametrize(
    "quantization",
    [
        None,
        Quantization.from_scales(0.1, 3),
        Quantization.from_scales([0.5, 1e-9], [1, 2], axis=0),
        Quantization.from_scales([1, 2, 3, 4], 0, axis=2),
    ],
    ids=["none", "per-tensor", "first axis", "last axis"],
)
def test_quantized_tensors_match_bindings(type, quantization):
    graph, shape = GraphBuilder(), (2, 3, 4)
    x = graph.input(shape, type, quantization, shape_signature=(2, -1, 4))
    weights = constant_tensor(make_random_array(shape, type), quantization, type)
    output = graph.op("ADD", [x, weights], output_tensor(type, quantization, shape))
    assert_writer_and_reader_match(graph.model(output))


def test_every_tensor_type_matches_bindings():
    graph = GraphBuilder()
    for type in get_member_names(tflite.TensorType).values():
        graph.input((2,), type)
    assert_writer_and_reader_match(graph.model())


def test_sparsity_variables_signatures_and_metadata_match_bindings():
    graph = GraphBuilder()
    rows = CompressedLevel(np.array([0, 1, 2]), np.array([1, 0]))
    sparsity = Sparsity((0, 1, 2), (1,), (2, rows, 2))
    weights = replace(constant_tensor([1.0, 2.0, 3.0, 4.0]), shape=(2, 4), sparsity=sparsity)
    x = graph.input((2,), name="\u00e9tat")
    operands = [x, None, weights, graph.variable((2,))]
    output = graph.op("CUSTOM:Example", operands, custom_options=b"\0abc", intermediates=["int16"])
    graph.signature("main", {"x": x}, {"y": output})
    assert_writer_and_reader_match(graph.model(description="text", metadata={"notes": memoryview(b"abc")}))


@pytest.mark.parametrize("path", list_zoo_files("**/*.tflite"))
def test_zoo_model_matches_bindings(path):
    try:
        model = read_model(path)
    except ModelError as error:  # test_writer.py checks that no other runtime runs such a model
        pytest.skip(str(error))
    assert_model_matches(model, path.read_bytes())
    assert_model_matches(model, write_model(model))
