"""Every schema field is interpreted or ignorable. Setting any other makes the model unsupported."""

from dataclasses import replace

import numpy as np
import pytest

import circlet
from circlet.kernels.builtin import REGISTRY
from circlet.schema import list_operator_names, read_model, write_model
from circlet.schema.flatbuffer import serialize_flatbuffer
from circlet.schema.options import get_options_table_names
from circlet.schema.table_layouts import get_table_layouts
from circlet.schema.versions import get_latest_version
from tests.fuzz.mutator import parse_model_tree
from tests.support import GraphBuilder, OracleError, Q, build_operator_model, constant_tensor, run_reference

ACTIVATION = "fused_activation_function"
WINDOW = f"padding stride_w stride_h {ACTIVATION}"
DILATION = "dilation_w_factor dilation_h_factor"
LSTM = f"{ACTIVATION} cell_clip proj_clip asymmetric_quantize_inputs"

# The reader or a kernel interprets these fields.
INTERPRETED_FIELDS = {
    "Model": "version operator_codes subgraphs buffers metadata signature_defs",
    "OperatorCode": "deprecated_builtin_code builtin_code custom_code version",
    "SubGraph": "tensors inputs outputs operators",
    "Operator": "opcode_index inputs outputs intermediates builtin_options_type builtin_options "
    "builtin_options2_type builtin_options2 custom_options "
    "large_custom_options_offset large_custom_options_size",
    "Tensor": "shape type buffer name quantization is_variable sparsity shape_signature has_rank",
    "Buffer": "data offset size",
    "Metadata": "name buffer",
    "SignatureDef": "inputs outputs signature_key subgraph_index",
    "TensorMap": "name tensor_index",
    "QuantizationParameters": "scale zero_point details_type details quantized_dimension",
    "BlockwiseQuantization": "scales zero_points block_size block_shape",
    "SparsityParameters": "traversal_order block_map dim_metadata",
    "DimensionMetadata": "format dense_size array_segments_type array_segments "
    "array_indices_type array_indices",
    "Int32Vector Uint16Vector Uint8Vector": "values",
    "AddOptions SubOptions": f"{ACTIVATION} pot_scale_int16",
    "DivOptions MulOptions L2NormOptions": ACTIVATION,
    "BatchMatMulOptions": "adj_x adj_y asymmetric_quantize_inputs",
    "BidirectionalSequenceLSTMOptions": f"{LSTM} merge_outputs time_major",
    "BidirectionalSequenceRNNOptions": f"{ACTIVATION} merge_outputs time_major asymmetric_quantize_inputs",
    "BucketizeOptions": "boundaries",
    "CallOnceOptions": "init_subgraph_index",
    "ConcatenationOptions": f"axis {ACTIVATION}",
    "Conv2DOptions": f"{WINDOW} {DILATION} quantized_bias_type",
    "Conv3DOptions": f"{WINDOW} {DILATION} stride_d dilation_d_factor",
    "CumsumOptions": "exclusive reverse",
    "DepthToSpaceOptions SpaceToDepthOptions": "block_size",
    "DepthwiseConv2DOptions": f"{WINDOW} {DILATION}",
    "EmbeddingLookupSparseOptions": "combiner",
    "FakeQuantOptions": "min max num_bits narrow_range",
    "FullyConnectedOptions": f"{ACTIVATION} weights_format keep_num_dims asymmetric_quantize_inputs "
    "quantized_bias_type quant_spec",
    "GatherOptions": "axis batch_dims",
    "GeluOptions": "approximate",
    "HashtableOptions": "table_id key_dtype value_dtype",
    "IfOptions": "then_subgraph_index else_subgraph_index",
    "InstanceNormOptions": f"epsilon {ACTIVATION}",
    "LSHProjectionOptions": "type",
    "LSTMOptions": f"{LSTM} kernel_type",
    "LeakyReluOptions": "alpha",
    "LocalResponseNormalizationOptions": "radius bias alpha beta",
    "MirrorPadOptions RoPEOptions": "mode",
    "OneHotOptions UnpackOptions": "axis",
    "PackOptions": "values_count axis",
    "Pool2DOptions": f"{WINDOW} filter_width filter_height",
    "RNNOptions": f"{ACTIVATION} asymmetric_quantize_inputs",
    "RandomOptions": "seed seed2",
    "ReduceWindowOptions": "reduce_function",
    "ReducerOptions": "keep_dims",
    "ReshapeOptions": "new_shape",
    "ResizeBilinearOptions ResizeNearestNeighborOptions": "align_corners half_pixel_centers",
    "ReverseSequenceOptions": "seq_dim batch_dim",
    "RmsNormOptions": "epsilon",
    "SVDFOptions": f"rank {ACTIVATION} asymmetric_quantize_inputs",
    "SequenceRNNOptions": f"time_major {ACTIVATION} asymmetric_quantize_inputs",
    "SkipGramOptions": "ngram_size max_skip_size include_all_ngrams",
    "SoftmaxOptions": "beta",
    "SplitOptions SplitVOptions": "num_splits",
    "SqueezeOptions": "squeeze_dims",
    "StableHLOCompositeOptions": "decomposition_subgraph_index",
    "StablehloCaseOptions": "branch_subgraph_indices",
    "StablehloGatherOptions": "offset_dims collapsed_slice_dims start_index_map index_vector_dim slice_sizes",
    "StablehloPadOptions": "edge_padding_low edge_padding_high interior_padding",
    "StablehloReduceWindowOptions": "window_dimensions window_strides base_dilations window_dilations "
    "padding body_subgraph_index",
    "StablehloRngBitGeneratorOptions": "algorithm",
    "StablehloScatterOptions": "update_window_dims inserted_window_dims scatter_dims_to_operand_dims "
    "index_vector_dim update_computation_subgraph_index",
    "StridedSliceOptions": "begin_mask end_mask ellipsis_mask new_axis_mask shrink_axis_mask offset",
    "TransposeConvOptions": f"{WINDOW} quantized_bias_type",
    "UnidirectionalSequenceLSTMOptions": f"{LSTM} time_major",
    "VarHandleOptions": "container shared_name",
    "WhileOptions StablehloWhileOptions": "cond_subgraph_index body_subgraph_index",
}

# These fields cannot change a value that the reference computes.
IGNORABLE_FIELDS = {
    # Descriptions, and records for other tools.
    "Model": "description metadata_buffer external_buffer_groups external_buffers",
    "SubGraph": "name debug_metadata_index",
    "Operator": "debug_metadata_index mutating_variable_inputs",
    "QuantizationParameters": "min max",
    "Tensor": "variant_tensors",
    "VariantSubType": "shape type has_rank",
    # Reached only through Tensor.external_buffer, which is unsupported.
    "ExternalBuffer": "id group offset length packing",
    "ExternalBufferGroup": "name",
    # Redundant with the tensors' types, shapes and count.
    "ArgMaxOptions ArgMinOptions": "output_type",
    "CastOptions": "in_data_type out_data_type",
    "ShapeOptions": "out_type",
    "UniqueOptions": "idx_out_type",
    "UnpackOptions": "num",
    "DepthwiseConv2DOptions": "depth_multiplier",
    "UnidirectionalSequenceLSTMOptions": "diagonal_recurrent_tensors",
    # Hints about the indices.
    "SparseToDenseOptions": "validate_indices",
    "StablehloGatherOptions": "indices_are_sorted",
    "StablehloScatterOptions": "indices_are_sorted unique_indices",
    # The decomposition subgraph defines the result.
    "StableHLOCompositeOptions": "name composite_attributes composite_attributes_format version",
}

INPUT = np.ones((1, 4), np.float32)
parametrize_format = pytest.mark.parametrize("format", ["tflite", "circle"])


def expand_field_listing(listing):
    return {
        (table, field)
        for tables, fields in listing.items()
        for table in tables.split()
        for field in fields.split()
    }


def build_model_with_field(format, table, field):
    """Return a model in which `field` of `table` does not have its default value."""
    operator_name = next(
        (name for name, options in get_options_table_names().items() if options == table), "RELU"
    )
    graph = GraphBuilder()
    graph.subgraph()  # for the options that name one
    subgraph_options = {
        name: 1
        for name, (_, kind, _) in get_table_layouts(format).tables[table].items()
        if "subgraph" in name and kind in "iI"
    }
    result = graph.op(
        operator_name,
        [graph.input((1, 4), "int8", Q(1))],
        **subgraph_options if table.endswith("Options") else {},
    )
    root, layouts = parse_model_tree(graph.build(result, format))
    subgraph = root["subgraphs"][0]
    operator, tensor = subgraph["operators"][0], subgraph["tensors"][0]
    kind = layouts.tables[table][field][1]
    value = "a" if kind == "string" else [1] if kind[0] == "[" else 1
    if table.endswith("Quantization"):
        tensor["quantization"].update(
            details_type=layouts.get_union_tag("details", table), details={field: value}
        )
    elif table.endswith("Options"):
        union = "builtin_options" if layouts.get_union_tag("builtin_options", table) else "builtin_options2"
        operator[union][field] = value
    else:
        {"SubGraph": subgraph, "Operator": operator, "Tensor": tensor}[table][field] = value
    return serialize_flatbuffer(root, layouts), operator_name


@parametrize_format
def test_every_field_is_interpreted_or_ignorable_or_unsupported(format, subtests):
    fields = {
        (table, field) for table, fields in get_table_layouts(format).tables.items() for field in fields
    }
    remaining_fields = (
        fields - expand_field_listing(INTERPRETED_FIELDS) - expand_field_listing(IGNORABLE_FIELDS)
    )
    for table, field in sorted(remaining_fields):
        if table == "MultiAxisQuantization" and format == "circle":
            continue  # no union of circle has this table
        with subtests.test(table=table, field=field):
            model, operator_name = build_model_with_field(format, table, field)
            reasons = circlet.unsupported(model)
            assert reasons
            # A new option of a supported operator must be listed above, or be named in the error.
            assert not table.endswith("Options") or operator_name not in REGISTRY or field in reasons[0]
            with pytest.raises(circlet.UnsupportedError):
                circlet.load(model)


def test_listed_fields_exist_and_are_listed_once():
    all_layouts = (get_table_layouts("tflite"), get_table_layouts("circle"))
    fields = {
        (table, field)
        for layouts in all_layouts
        for table, fields in layouts.tables.items()
        for field in fields
    }
    assert not (expand_field_listing(INTERPRETED_FIELDS) | expand_field_listing(IGNORABLE_FIELDS)) - fields
    assert not expand_field_listing(INTERPRETED_FIELDS) & expand_field_listing(IGNORABLE_FIELDS)


@parametrize_format
@pytest.mark.parametrize("slot_offset", [0, 40])
@pytest.mark.parametrize(
    "table",
    [
        "Model",
        "OperatorCode",
        "SubGraph",
        "Tensor",
        "Buffer",
        "QuantizationParameters",
        "Operator",
        "NegOptions",
    ],
)
def test_field_of_a_newer_schema_is_unsupported(format, table, slot_offset):
    root, layouts = parse_model_tree(
        build_operator_model("NEG", [constant_tensor(np.int8([1]), Q(1))], "int8", format=format)[0]
    )
    subgraph = root["subgraphs"][0]
    slot = layouts.slot_counts[table] + slot_offset
    {
        "Model": root,
        "OperatorCode": root["operator_codes"][0],
        "SubGraph": subgraph,
        "Tensor": subgraph["tensors"][0],
        "Buffer": root["buffers"][1],
        "QuantizationParameters": subgraph["tensors"][0]["quantization"],
        "Operator": subgraph["operators"][0],
        "NegOptions": subgraph["operators"][0]["builtin_options"],
    }[table]["future"] = 1
    newer_layouts = replace(
        layouts, tables=layouts.tables | {table: layouts.tables[table] | {"future": (slot, "i", 0)}}
    )
    model = serialize_flatbuffer(root, newer_layouts)
    assert circlet.unsupported(model) == [f"the unknown field {slot} of {table}"]
    with pytest.raises(circlet.UnsupportedError, match=table):
        circlet.load(model)
    with pytest.raises(circlet.UnsupportedError, match=table):
        write_model(read_model(model))


@pytest.mark.parametrize("field", ["builtin_options", "details"])
def test_union_member_of_a_newer_schema_is_unsupported(field):
    root, layouts = parse_model_tree(
        build_operator_model("NEG", [constant_tensor(np.int8([1]), Q(1))], "int8")[0]
    )
    subgraph = root["subgraphs"][0]
    owner = subgraph["tensors"][0]["quantization"] if field == "details" else subgraph["operators"][0]
    owner.update({field: {}, f"{field}_type": 200})
    names = {enum: members | {200: "NegOptions"} for enum, members in layouts.enum_names.items()}
    [reason] = circlet.unsupported(serialize_flatbuffer(root, replace(layouts, enum_names=names)))
    assert "unknown type 200" in reason


def test_newer_schema_version_and_compressed_tensors_are_unsupported():
    root, layouts = parse_model_tree(build_operator_model("NEG", [INPUT])[0])
    assert "version is 4" in circlet.unsupported(serialize_flatbuffer(root | {"version": 4}, layouts))[0]
    compressed = root | {"metadata": [{"name": "COMPRESSION_METADATA", "buffer": 0}]}
    assert "compressed" in circlet.unsupported(serialize_flatbuffer(compressed, layouts))[0]


def is_supported_by_reference(name, version):
    root, layouts = parse_model_tree(build_operator_model("NEG", [INPUT])[0])
    code = layouts.enum_values["BuiltinOperator"][name]
    root["operator_codes"].append(
        {"deprecated_builtin_code": min(code, 127), "builtin_code": code, "version": version}
    )
    try:
        run_reference(serialize_flatbuffer(root, layouts), [INPUT])
    except OracleError:
        return False
    return True


def test_latest_versions_match_reference():
    for name in REGISTRY.keys() & set(list_operator_names("tflite")) - {"STABLEHLO_WHILE"}:
        latest = get_latest_version(name)
        assert is_supported_by_reference(name, latest), name
        assert not is_supported_by_reference(name, latest + 1), name


@parametrize_format
@pytest.mark.parametrize("name", ["TANH", "NEG", "CUSTOM:Erf"])
def test_later_operator_version_is_unsupported(format, name):
    latest = get_latest_version(name)
    latest_model, _ = build_operator_model(name, [INPUT], format=format, operator_version=latest)
    assert circlet.unsupported(latest_model) == []
    model, _ = build_operator_model(name, [INPUT], format=format, operator_version=latest + 1)
    for data in (model, write_model(read_model(model), "tflite")):
        with pytest.raises(circlet.UnsupportedError, match=f"version {latest + 1} of {name}"):
            circlet.load(data)
