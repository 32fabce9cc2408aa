"""One small model for each operator, parameterized by dtype. The reference may reject some of them."""

import numpy as np

from tests.kernels.operands import add_reducer_subgraph
from tests.support import GraphBuilder, Q, constant_tensor, make_random_array, output_tensor

# LiteRT's Python interface cannot pass these types, so a model casts them from and to float32.
CAST_TYPES = ("bfloat16", "int4", "uint4", "int2")
TYPES = (
    *("float16", "float32", "float64", "int8", "int16", "int32", "int64"),
    *("uint8", "uint16", "uint32", "uint64", "bool", "complex64", "complex128", "string"),
    *CAST_TYPES,
)
QUANTIZATION = {"int8": Q(1 / 32, -3), "uint8": Q(1 / 32, 125), "int16": Q(1 / 8192), "int4": Q(0.5)}
UNIT_STRIDES = {"stride_w": 1, "stride_h": 1}


class ExampleBuilder:
    """Builds a model of one operator whose data operands have type `dtype`."""

    def __init__(self, operator_name, dtype):
        self.operator_name, self.dtype = operator_name, dtype
        self.graph, self.inputs = GraphBuilder(), []
        self.data_tensor = output_tensor(dtype, QUANTIZATION.get(dtype))

    def input(self, values, quantization=None):
        self.inputs.append(np.asarray(values))
        return self.graph.input(np.shape(values), self.inputs[-1].dtype, quantization)

    def data(self, *shape, low=None, high=None):
        """Add a random input of the example's dtype."""
        values = make_random_array(shape, self.dtype, len(self.inputs), low, high)
        if self.dtype in CAST_TYPES:
            return self.graph.op("CAST", [self.input(values.astype(np.float32))], self.data_tensor)
        return self.input(values, self.data_tensor.quantization)

    def positive(self, *shape):
        return self.data(*shape, low=1, high=1 if self.dtype == "int2" else 7)

    def indices(self, values):
        return self.input(np.int32(values))

    def reducer(self, operator_name):
        return add_reducer_subgraph(self.graph, operator_name, self.dtype)

    def build(self, *operands, outputs=(None,), **options):
        """Add the operator, and return the model and its inputs.

        A list or tuple among `operands` becomes an int32 constant. None in `outputs` is the example's dtype.
        """
        operands = [constant_tensor(np.int32(x)) if isinstance(x, list | tuple) else x for x in operands]
        output_tensors = [output or self.data_tensor for output in outputs]
        output_indices = [
            self.graph.op("CAST", [index], "float32")
            if self.graph.tensors[index].type in CAST_TYPES
            else index
            for index in self.graph.op(self.operator_name, operands, output_tensors, **options)
        ]
        return self.graph.build(output_indices), self.inputs


def int64_constant(*values):
    return constant_tensor(np.int64(values))


def index_by_operator(builders):
    """Expand each key, a space-separated list of operator names, into one entry for each operator."""
    return {name: build for names, build in builders.items() for name in names.split()}


def build_complex_part(b):
    return b.build(b.data(2, 5), outputs=["float64" if b.dtype == "complex128" else "float32"])


def build_embedding_lookup_sparse(b):
    ids, indices = b.indices([1, 3, 0]), b.indices([[0, 0], [2, 0], [2, 1]])
    return b.build(ids, indices, [3, 2], b.input(np.float32([1, 2, 4])), b.data(4, 3), outputs=["float32"])


def build_stablehlo_gather(b):
    options = {
        "offset_dims": (1,),
        "collapsed_slice_dims": (0,),
        "start_index_map": (0,),
        "slice_sizes": (1, 3),
    }
    outputs = [output_tensor(b.dtype, shape=(2, 3))]
    return b.build(b.data(4, 3), b.indices([[2], [0]]), outputs=outputs, index_vector_dim=1, **options)


def build_stablehlo_scatter(b):
    options = {"update_window_dims": (1,), "inserted_window_dims": (0,), "scatter_dims_to_operand_dims": (0,)}
    operands = b.data(4, 3), b.indices([[2], [0], [2]]), b.data(3, 3)
    return b.build(
        *operands, index_vector_dim=1, update_computation_subgraph_index=b.reducer("STABLEHLO_ADD"), **options
    )


def build_weighted_layer(b, weight_shape, channel_count, *, transposed=False, **options):
    """Build a convolution or FULLY_CONNECTED, with the weight and bias types that its input requires."""
    quantization = QUANTIZATION.get(b.dtype)
    weight_dtype = "int8" if b.dtype == "int16" else b.dtype
    weights = constant_tensor(
        make_random_array(weight_shape, weight_dtype), quantization and Q(0.5), weight_dtype
    )
    bias_dtype = ("int64" if b.dtype == "int16" else "int32") if quantization else b.dtype
    bias = constant_tensor(
        make_random_array((channel_count,), bias_dtype),
        quantization and Q(quantization.scales / 2),
        bias_dtype,
    )
    x = b.data(1, 3, 3, 2)
    return b.build(*([[1, 3, 3, channel_count], weights, x] if transposed else [x, weights]), bias, **options)


def build_with_fixed_output_range(b, int8_scale, int8_zero_point, int16_scale=2**-15, **options):
    """Build an operator whose output quantization the TFLite specification prescribes."""
    quantization = {
        "int8": Q(int8_scale, int8_zero_point),
        "uint8": Q(int8_scale, int8_zero_point + 128),
        "int16": Q(int16_scale),
    }
    return b.build(b.data(2, 4), outputs=[output_tensor(b.dtype, quantization.get(b.dtype))], **options)


# Each entry takes an ExampleBuilder `b`. The results of these examples are compared with the reference.
_VALUE_EXAMPLES = {
    "ABS CEIL COS EXP FLOOR LOGICAL_NOT NEG ROUND SIGN SIN SQUARE ZEROS_LIKE": lambda b: b.build(
        b.data(3, 37)
    ),
    "LOG SQRT": lambda b: b.build(b.positive(3, 37)),
    "ATAN2 STABLEHLO_ADD STABLEHLO_AND STABLEHLO_MAXIMUM STABLEHLO_MINIMUM STABLEHLO_MULTIPLY": lambda b: (
        b.build(b.data(3, 37), b.data(3, 37))
    ),
    "BITWISE_XOR LOGICAL_AND LOGICAL_OR MAXIMUM MINIMUM": lambda b: b.build(b.data(3, 1, 19), b.data(2, 19)),
    "FLOOR_DIV FLOOR_MOD RIGHT_SHIFT": lambda b: b.build(b.data(3, 1, 19), b.positive(2, 19)),
    "POW STABLEHLO_SHIFT_LEFT": lambda b: b.build(b.positive(2, 19), b.positive(2, 19)),
    "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL": lambda b: b.build(
        b.positive(3, 1, 19), b.positive(2, 19), outputs=["bool"]
    ),
    "SELECT SELECT_V2": lambda b: b.build(
        b.input(make_random_array((3, 19), "bool")), b.data(3, 19), b.data(3, 19)
    ),
    "CAST": lambda b: b.build(b.data(3, 19), outputs=["float32"]),
    "BITCAST": lambda b: b.build(b.data(3, 4), outputs=["uint8"]),
    "REAL IMAG COMPLEX_ABS": build_complex_part,
    "RESHAPE": lambda b: b.build(b.data(2, 3, 4), [4, -1]),
    "SQUEEZE": lambda b: b.build(b.data(1, 3, 1, 4)),
    "EXPAND_DIMS": lambda b: b.build(b.data(3, 4), [-2]),
    "TRANSPOSE": lambda b: b.build(b.data(2, 3, 4), [2, 0, 1]),
    "BROADCAST_TO": lambda b: b.build(b.data(3, 1), [2, 3, 4]),
    "BROADCAST_ARGS": lambda b: b.build(b.data(2, low=1, high=1), b.positive(3)),
    "TILE": lambda b: b.build(b.data(2, 3, 2), [2, 1, 3]),
    "REVERSE_V2": lambda b: b.build(b.data(2, 3, 4), [1]),
    "REVERSE_SEQUENCE": lambda b: b.build(b.data(4, 3, 2), b.indices([2, 0, 4]), seq_dim=0, batch_dim=1),
    "SHAPE": lambda b: b.build(b.data(2, 3), outputs=["int32"], out_type="int32"),
    "RANK": lambda b: b.build(b.data(2, 3), outputs=["int32"]),
    "CONCATENATION": lambda b: b.build(b.data(2, 3), b.data(2, 4), axis=-1),
    "PACK": lambda b: b.build(b.data(2, 4), b.data(2, 4), axis=1, values_count=2),
    "UNPACK": lambda b: b.build(b.data(3, 2, 4), outputs=[None] * 2, axis=1, num=2),
    "SPLIT": lambda b: b.build(constant_tensor(1), b.data(3, 4), outputs=[None] * 2, num_splits=2),
    "SPLIT_V": lambda b: b.build(
        b.data(3, 6), [2, -1], constant_tensor(-1), outputs=[None] * 2, num_splits=2
    ),
    "PAD MIRROR_PAD": lambda b: b.build(b.data(3, 4), [[1, 2], [0, 2]]),
    "PADV2": lambda b: b.build(b.data(3, 4), [[1, 2], [0, 2]], b.data(1)),
    "SLICE": lambda b: b.build(b.data(4, 6), b.indices([1, 2]), [2, 4]),
    "STRIDED_SLICE": lambda b: b.build(b.data(4, 6), [3, 1], [0, 6], [-1, 2]),
    "DYNAMIC_UPDATE_SLICE": lambda b: b.build(b.data(4, 6), b.data(2, 2), b.indices([1, 3])),
    "SPACE_TO_DEPTH DEPTH_TO_SPACE": lambda b: b.build(b.data(2, 4, 6, 8), block_size=2),
    "SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND": lambda b: b.build(b.data(6, 5, 4, 2), [2, 3], [[1, 0], [0, 2]]),
    "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR": lambda b: b.build(b.data(2, 3, 4, 2), [7, 5]),
    "GATHER": lambda b: b.build(
        b.data(6) if b.dtype == "string" else b.data(6, 2), b.indices([[4, 0], [1, 1]])
    ),
    "GATHER_ND": lambda b: b.build(b.data(3, 4, 2), b.indices([[2, 3], [0, 1]])),
    "EMBEDDING_LOOKUP": lambda b: b.build(b.indices([2, 0, 2]), b.data(3, 4)),
    "EMBEDDING_LOOKUP_SPARSE": build_embedding_lookup_sparse,
    "HASHTABLE_LOOKUP": lambda b: b.build(
        b.indices([7, 5, -2, 99]), [-2, 3, 7], b.data(3), outputs=[None, "uint8"]
    ),
    "SCATTER_ND": lambda b: b.build(b.indices([[2], [0], [2]]), b.data(3, 2), [4, 2]),
    "SPARSE_TO_DENSE": lambda b: b.build(b.indices([[0, 1], [2, 0]]), [3, 2], b.data(2), b.data(1)),
    "SEGMENT_SUM": lambda b: b.build(b.data(4, 3), b.indices([0, 0, 1, 2])),
    "UNSORTED_SEGMENT_SUM UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN": lambda b: b.build(
        b.data(4, 3), b.indices([2, 0, -1, 2]), [4]
    ),
    "FILL": lambda b: b.build([2, 3], b.data()),
    "RANGE": lambda b: b.build(b.data(low=0, high=1), b.data(low=1, high=1), b.data(low=1, high=1)),
    "ONE_HOT": lambda b: b.build(b.indices([0, 2, -1, 3]), constant_tensor(3), b.data(1), b.data(1), axis=-1),
    "MATRIX_DIAG": lambda b: b.build(b.data(2, 3)),
    "MATRIX_SET_DIAG": lambda b: b.build(b.data(2, 3, 4), b.data(2, 3)),
    "ARG_MAX ARG_MIN": lambda b: b.build(b.data(3, 37), [1], outputs=["int32"], output_type="int32"),
    "TOPK_V2": lambda b: b.build(b.data(3, 37), constant_tensor(4), outputs=[None, "int32"]),
    "WHERE": lambda b: b.build(b.data(3, 5, low=0, high=1), outputs=["int64"]),
    "UNIQUE": lambda b: b.build(b.positive(19), outputs=[None, "int32"]),
    "BUCKETIZE": lambda b: b.build(b.positive(19), outputs=["int32"], boundaries=(2.0, 3.5, 6.0)),
    "CUMSUM": lambda b: b.build(b.data(3, 7), constant_tensor(1)),
    "LOCAL_RESPONSE_NORMALIZATION": lambda b: b.build(
        b.data(1, 2, 3, 9), radius=2, bias=1.0, alpha=0.5, beta=0.75
    ),
    "DILATE": lambda b: b.build(b.data(2, 3), [2, 3], b.data(1)),
    "STABLEHLO_PAD": lambda b: b.build(
        b.data(3, 4), b.data(1), edge_padding_low=(1, -1), edge_padding_high=(0, 2), interior_padding=(1, 0)
    ),
    "STABLEHLO_GATHER": build_stablehlo_gather,
    "STABLEHLO_SCATTER": build_stablehlo_scatter,
    "REDUCE_WINDOW": lambda b: b.build(
        b.data(4, 6),
        b.data(1),
        int64_constant(2, 3),
        int64_constant(1, 2),
        int64_constant(2, 1),
        reduce_function="MAXIMUM",
    ),
    "STABLEHLO_REDUCE_WINDOW": lambda b: b.build(
        b.data(4, 6), b.data(1), window_dimensions=(2, 3), body_subgraph_index=b.reducer("STABLEHLO_MINIMUM")
    ),
}
# These only probe which types the reference accepts. The tests of each operator family compare values.
_TYPE_PROBES = {
    "ADD SUB MUL SQUARED_DIFFERENCE ADD_N PRELU BATCH_MATMUL": lambda b: b.build(b.data(4, 4), b.data(4, 4)),
    "DIV": lambda b: b.build(b.data(2, 4), b.positive(2, 4)),
    "RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1 HARD_SWISH ELU GELU RSQRT": lambda b: b.build(b.positive(2, 4)),
    "LEAKY_RELU": lambda b: b.build(b.data(2, 4), alpha=0.25),
    "LOGISTIC": lambda b: build_with_fixed_output_range(b, 1 / 256, -128),
    "SOFTMAX": lambda b: build_with_fixed_output_range(b, 1 / 256, -128, beta=1.0),
    "LOG_SOFTMAX": lambda b: build_with_fixed_output_range(b, 1 / 16, 127),
    "TANH L2_NORMALIZATION": lambda b: build_with_fixed_output_range(b, 1 / 128, 0),
    "MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_PROD REDUCE_ANY REDUCE_ALL": lambda b: b.build(b.data(2, 4), [1]),
    "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D": lambda b: b.build(
        b.data(1, 3, 3, 2), filter_width=2, filter_height=2, **UNIT_STRIDES
    ),
    "QUANTIZE": lambda b: b.build(b.data(2, 4), outputs=[output_tensor("int8", Q(0.5))]),
    "DEQUANTIZE": lambda b: b.build(b.data(2, 4), outputs=["float32"]),
    "CONV_2D": lambda b: build_weighted_layer(b, (3, 2, 2, 2), 3, **UNIT_STRIDES),
    "TRANSPOSE_CONV": lambda b: build_weighted_layer(b, (3, 2, 2, 2), 3, transposed=True, **UNIT_STRIDES),
    "DEPTHWISE_CONV_2D": lambda b: build_weighted_layer(
        b, (1, 2, 2, 2), 2, depth_multiplier=1, **UNIT_STRIDES
    ),
    "FULLY_CONNECTED": lambda b: build_weighted_layer(b, (3, 2), 3),
    "CONV_3D": lambda b: b.build(b.data(1, 2, 2, 2, 2), b.data(1, 1, 1, 2, 3), stride_d=1, **UNIT_STRIDES),
    "RFFT2D": lambda b: b.build(b.data(2, 4), [2, 4], outputs=["complex64"]),
}

VALUE_EXAMPLES = index_by_operator(_VALUE_EXAMPLES)
TYPE_PROBES = index_by_operator(_TYPE_PROBES)


def build_example(operator_name, dtype):
    """Return the bytes of the model, and its inputs."""
    return (VALUE_EXAMPLES | TYPE_PROBES)[operator_name](ExampleBuilder(operator_name, dtype))
