"""The operators of random graphs. A recipe adds one or more operators that read the tensor `x`."""

import math

import numpy as np

from tests.fuzz.generator import CHANNEL_COUNTS, MAX_MACS, GraphGenerator, RejectedCandidate
from tests.fuzz.graphs import EvaluatedTensor
from tests.support import Q, constant_tensor, output_tensor

_UNIFORM_INT8_RMS = 74  # 256 / sqrt(12)


def choose_activation(generator):
    return {"fused_activation_function": generator.choose("NONE", "NONE", "RELU", "RELU6", "RELU_N1_TO_1")}


def choose_strides(generator, unit_stride=False):
    if unit_stride:
        return {"padding": "SAME", "stride_h": 1, "stride_w": 1}
    stride_h = generator.choose(1, 1, 1, 2, 2, 3)
    stride_w = stride_h if generator.choose_bool(0.7) else generator.choose_int(1, 4)
    return {"padding": generator.choose("SAME", "SAME", "VALID"), "stride_h": stride_h, "stride_w": stride_w}


def choose_dilations(generator):
    if not generator.choose_bool(0.2):
        return {}
    return {f"dilation_{axis}_factor": generator.choose_int(1, 3) for axis in "hw"}


def choose_window_size(generator):
    return generator.choose(
        (1, 1), (3, 3), (3, 3), (5, 5), (generator.choose_int(1, 5), generator.choose_int(1, 7))
    )


def choose_broadcast_shape(generator, x):
    return generator.choose(
        x.shape[-1:], x.shape[-1:], (), x.shape, tuple(generator.choose(1, size) for size in x.shape)
    )


def reshape_to(generator, x, shape):
    return generator.add_operator(
        "RESHAPE", [x, constant_tensor(list(map(int, shape)))], generator.make_output(x)
    )


def reshape_to_rank_4(generator, x):
    rank = len(x.shape)
    if rank == 4:
        return x
    return reshape_to(generator, x, (1, 1, 1, *x.shape)[-4:] if rank < 4 else (-1, *x.shape[-3:]))


def make_weights_and_bias(generator, x, shape, channel_axis, is_dynamic_range=False):
    """Return weights and a bias that roughly preserve the magnitude of `x`."""
    channel_count = shape[channel_axis]
    if x.array.size // x.shape[-1] * math.prod(shape) > MAX_MACS:
        raise RejectedCandidate
    gain = math.sqrt(channel_count / math.prod(shape))
    if x.dtype == "float32" and not is_dynamic_range:
        return [
            generator.make_constant(shape, "float32", gain),
            generator.make_constant((channel_count,), "float32", x.rms / 2),
        ]
    dtype = "uint8" if x.dtype == "uint8" else "int8"
    values = generator.make_values(shape, dtype)
    scale_count = channel_count if dtype == "int8" and generator.choose_bool(0.7) else 1
    scales = np.float32(gain / _UNIFORM_INT8_RMS * 2 ** generator.rng.uniform(-1, 1, scale_count))
    if generator.choose_bool(0.15):
        scales = 2 ** np.round(np.log2(scales))
    if dtype == "int8":
        values = np.maximum(values, -127)
        if generator.choose_bool(0.1):
            values = values * (generator.rng.random(shape) < 0.2)
    weights = constant_tensor(
        values, Q(scales, generator.choose_int(100, 156) if dtype == "uint8" else 0, channel_axis)
    )
    if is_dynamic_range:
        return [weights, generator.make_constant((channel_count,), "float32", x.rms / 2)]
    unrounded_bias = generator.rng.standard_normal(channel_count) * x.rms / 2 / (x.tensor.scale * scales)
    bias = unrounded_bias.clip(-(2**28), 2**28).astype(np.int64 if x.dtype == "int16" else np.int32)
    return [weights, constant_tensor(bias, Q(x.tensor.scale * scales))]


def add_conv_2d(generator, x, channel_count=None, kernel_size=None, unit_stride=False):
    x = reshape_to_rank_4(generator, x)
    input_channel_count, channel_count = x.shape[3], channel_count or generator.choose_channel_count()
    is_grouped = x.dtype != "uint8" and generator.choose_bool(0.1)
    group_count = math.gcd(input_channel_count, channel_count) if is_grouped else 1
    kernel_size = kernel_size or choose_window_size(generator)
    weight_shape = (channel_count, *kernel_size, input_channel_count // group_count)
    operands = make_weights_and_bias(generator, x, weight_shape, 0)
    options = (
        choose_strides(generator, unit_stride) | choose_dilations(generator) | choose_activation(generator)
    )
    return generator.add_operator(
        "CONV_2D", [x, *operands], generator.make_output(x, x.rms), is_exact=False, **options
    )


def add_pointwise_conv(generator, x):
    return add_conv_2d(generator, x, kernel_size=(1, 1), unit_stride=True)


def add_depthwise_conv(generator, x, unit_stride=False):
    x = reshape_to_rank_4(generator, x)
    multiplier = 1 if unit_stride else generator.choose(1, 1, 1, 1, 2, 3, 8)
    operands = make_weights_and_bias(
        generator, x, (1, *choose_window_size(generator), x.shape[3] * multiplier), 3
    )
    options = (
        choose_strides(generator, unit_stride)
        | choose_dilations(generator)
        | choose_activation(generator)
        | {"depth_multiplier": multiplier}
    )
    return generator.add_operator(
        "DEPTHWISE_CONV_2D", [x, *operands], generator.make_output(x, x.rms), is_exact=False, **options
    )


def add_transpose_conv(generator, x):
    x, options = reshape_to_rank_4(generator, x), choose_strides(generator)
    kernel_size, channel_count = choose_window_size(generator), generator.choose(*CHANNEL_COUNTS[:12])
    weights, bias = make_weights_and_bias(generator, x, (channel_count, *kernel_size, x.shape[3]), 0)
    strides = (options["stride_h"], options["stride_w"])
    output_size = [
        size * stride if options["padding"] == "SAME" else (size - 1) * stride + kernel_extent
        for size, stride, kernel_extent in zip(x.shape[1:3], strides, kernel_size, strict=True)
    ]
    operands = [constant_tensor([x.shape[0], *output_size, channel_count]), weights, x, bias]
    return generator.add_operator(
        "TRANSPOSE_CONV", operands, generator.make_output(x, x.rms), is_exact=False, **options
    )


def add_fully_connected(generator, x):
    keep_dims = generator.choose_bool(0.5)
    depth = x.shape[-1] if keep_dims or generator.choose_bool(0.5) else x.array.size // x.shape[0]
    is_dynamic_range = x.dtype == "float32" and x.perturbed_array is None and generator.choose_bool(0.3)
    weights, bias = make_weights_and_bias(
        generator, x, (generator.choose_channel_count(), depth), 0, is_dynamic_range
    )
    options = choose_activation(generator) | {
        "keep_num_dims": keep_dims,
        "asymmetric_quantize_inputs": is_dynamic_range and generator.choose_bool(0.5),
    }
    operands = [x, weights, bias if generator.choose_bool(0.8) else None]
    return generator.add_operator(
        "FULLY_CONNECTED", operands, generator.make_output(x, x.rms), is_exact=False, **options
    )


def add_batch_matmul(generator, x):
    if x.dtype == "uint8" or len(x.shape) < 2:
        raise RejectedCandidate
    if generator.choose_bool(0.5):
        other, options = x, {generator.choose("adj_x", "adj_y"): True}
    else:
        other, options = generator.make_input((x.shape[-1], generator.choose_channel_count()), x.dtype), {}
    if x.array.size * max(other.shape[-2:]) > MAX_MACS:
        raise RejectedCandidate
    rms = x.rms * other.rms * math.sqrt(x.shape[-1])
    return generator.add_operator(
        "BATCH_MATMUL", [x, other], generator.make_output(x, rms), is_exact=False, **options
    )


def add_pool(generator, x):
    x, name = reshape_to_rank_4(generator, x), generator.choose("MAX_POOL_2D", "AVERAGE_POOL_2D")
    height, width = generator.choose(
        choose_window_size(generator), choose_window_size(generator), (2, 2), x.shape[1:3]
    )
    options = (
        choose_strides(generator)
        | choose_activation(generator)
        | {"filter_height": height, "filter_width": width}
    )
    if options["padding"] == "SAME" and x.array.size * height * width > MAX_MACS:
        raise RejectedCandidate
    return generator.add_operator(
        name, [x], generator.make_output(x), is_exact=name == "MAX_POOL_2D", **options
    )


def choose_second_operand(generator, x):
    """Return an existing tensor that broadcasts with `x`, a constant, or a new input."""

    def is_broadcastable(y):
        return y.dtype == x.dtype and all(
            x_size == y_size or 1 in (x_size, y_size)
            for x_size, y_size in zip(x.shape[::-1], y.shape[::-1], strict=False)
        )

    if generator.choose_bool(0.55):
        return generator.choose(*filter(is_broadcastable, generator.tensors))
    shape = choose_broadcast_shape(generator, x)
    if generator.choose_bool(0.75):
        return generator.make_constant(shape, x.dtype, x.rms)
    return generator.make_input(shape, x.dtype)


def add_binary_arithmetic(generator, x, other=None, name=None):
    other = other or choose_second_operand(generator, x)
    name = name or generator.choose("ADD", "ADD", "SUB", "MUL", "MUL")
    other_rms = other.rms if isinstance(other, EvaluatedTensor) else x.rms
    rms = x.rms * other_rms if name == "MUL" else math.hypot(x.rms, other_rms)
    options = choose_activation(generator) | ({} if name == "MUL" else {"pot_scale_int16": False})
    return generator.add_operator(
        name, [x, other][:: generator.choose(1, -1)], generator.make_output(x, rms), **options
    )


def add_maximum_or_minimum(generator, x):
    other = generator.make_input(choose_broadcast_shape(generator, x), x.dtype, x.quantization)
    return generator.add_operator(
        generator.choose("MAXIMUM", "MINIMUM"), [x, other], generator.make_output(x)
    )


def add_prelu(generator, x):
    if x.dtype == "int16":
        raise RejectedCandidate
    return generator.add_operator(
        "PRELU", [x, generator.make_constant(x.shape[-1:], x.dtype, 0.3)], generator.make_output(x, x.rms)
    )


def add_relu_like(generator, x):
    name = generator.choose("RELU", "RELU6", "LEAKY_RELU", "HARD_SWISH", "ABS")
    if (name, x.dtype) in (("HARD_SWISH", "int16"), ("ABS", "uint8")):
        raise RejectedCandidate
    options = {"alpha": generator.choose(0.1, 0.25, 1.5)} if name == "LEAKY_RELU" else {}
    output = generator.make_output(x, generator.choose(None, x.rms))
    return generator.add_operator(name, [x], output, is_exact=name != "HARD_SWISH", **options)


def add_sigmoid_or_softmax(generator, x, name=None):
    name = name or generator.choose("LOGISTIC", "TANH", "SOFTMAX")
    if name == "SOFTMAX" and x.quantization and x.shape[-1] > 400:
        raise RejectedCandidate  # the reference aborts
    scale, zero_point = (1 / 128, 0) if name == "TANH" else (1 / 256, -128)
    quantizations = {"int8": Q(scale, zero_point), "uint8": Q(scale, zero_point + 128), "int16": Q(1 / 32768)}
    options = {"beta": generator.choose(1.0, 0.5)} if name == "SOFTMAX" else {}
    return generator.add_operator(
        name, [x], output_tensor(x.dtype, quantizations.get(x.dtype)), is_exact=False, **options
    )


def add_reduction(generator, x):
    rank, name = len(x.shape), generator.choose("MEAN", "MEAN", "SUM", "REDUCE_MAX")
    axes = (
        [1, 2]
        if rank == 4 and generator.choose_bool(0.6)
        else sorted({generator.choose_int(0, rank - 1) for _ in range(2)})
    )
    rms = {"MEAN": generator.choose(None, x.rms / 2), "SUM": 8 * x.rms}.get(name)
    keep_dims = len(axes) == rank or generator.choose_bool(0.6)
    return generator.add_operator(
        name,
        [x, constant_tensor(axes)],
        generator.make_output(x, rms),
        is_exact=name == "REDUCE_MAX",
        keep_dims=keep_dims,
    )


def add_quantize_or_dequantize(generator, x):
    if x.dtype != "float32" and generator.choose_bool(0.4):
        return generator.add_operator("DEQUANTIZE", [x], output_tensor("float32"))
    dtype = generator.choose("int8", "int8", "int16" if x.dtype == "int16" else "uint8")
    return generator.add_operator(
        "QUANTIZE", [x], output_tensor(dtype, generator.choose_quantization(dtype, x.rms))
    )


def add_pad(generator, x):
    is_spatial_only = len(x.shape) == 4 and generator.choose_bool(0.7)
    paddings = [
        [generator.choose_int(0, 3) * (axis in (1, 2) or not is_spatial_only) for _ in range(2)]
        for axis in range(len(x.shape))
    ]
    if generator.choose_bool(0.15):
        return generator.add_operator(
            "MIRROR_PAD",
            [x, constant_tensor(paddings)],
            generator.make_output(x),
            mode=generator.choose("REFLECT", "SYMMETRIC"),
        )
    if generator.choose_bool(0.2):
        return generator.add_operator(
            "PADV2",
            [
                x,
                constant_tensor(paddings),
                constant_tensor(generator.make_values((), x.dtype), x.quantization),
            ],
            generator.make_output(x),
        )
    return generator.add_operator("PAD", [x, constant_tensor(paddings)], generator.make_output(x))


def add_padded_window(generator, x):
    add_window_operator = generator.choose(add_conv_2d, add_depthwise_conv, add_pool)
    return add_window_operator(generator, add_pad(generator, reshape_to_rank_4(generator, x)))


def add_concatenation(generator, x):
    axis = len(x.shape) - 1 if generator.choose_bool(0.6) else generator.choose_int(0, len(x.shape) - 1)

    def get_other_dimensions(shape):
        return len(shape), shape[:axis], shape[axis + 1 :]

    def choose_operand():
        candidates = [
            y
            for y in generator.tensors
            if y.dtype == x.dtype and get_other_dimensions(y.shape) == get_other_dimensions(x.shape)
        ]
        y = generator.choose(*candidates)
        if generator.choose_bool(0.2) or (y.dtype == "int16" and y.quantization is not x.quantization):
            return generator.make_input(
                (*x.shape[:axis], generator.choose_int(1, 9), *x.shape[axis + 1 :]), x.dtype, x.quantization
            )
        # CONCATENATION requantizes only uint8 inputs.
        is_compatible = y.dtype == "uint8" or y.quantization is x.quantization
        return y if is_compatible else generator.add_operator("QUANTIZE", [y], generator.make_output(x))

    operands = [choose_operand() for _ in range(generator.choose_int(1, 3))]
    operands.insert(generator.choose_int(0, len(operands)), x)
    return generator.add_operator("CONCATENATION", operands, generator.make_output(x), axis=axis)


def add_split(generator, x):
    axis = len(x.shape) - 1 if generator.choose_bool(0.6) else generator.choose_int(0, len(x.shape) - 1)
    size, count = x.shape[axis], generator.choose_int(2, 3)
    if size % count == 0:
        return generator.add_operator(
            "SPLIT", [constant_tensor(axis), x], [generator.make_output(x)] * count, num_splits=count
        )
    first_size = generator.choose_int(1, size)
    return generator.add_operator(
        "SPLIT_V",
        [x, constant_tensor([first_size, size - first_size]), constant_tensor(axis)],
        [generator.make_output(x)] * 2,
        num_splits=2,
    )


def add_transpose(generator, x):
    return generator.add_operator(
        "TRANSPOSE",
        [x, constant_tensor(generator.rng.permutation(len(x.shape)).tolist())],
        generator.make_output(x),
    )


def add_reshape(generator, x):
    sizes, remaining_size = [], x.array.size
    for _ in range(generator.choose(0, 1, 2, 3, 3, 3)):
        divisors = [size for size in range(1, min(remaining_size, 64) + 1) if remaining_size % size == 0]
        sizes.append(generator.choose(*divisors))
        remaining_size //= sizes[-1]
    return reshape_to(generator, x, [remaining_size, *sizes][:: generator.choose(1, -1)])


def add_strided_slice(generator, x):
    ranges = []
    for size in x.shape:
        low, high = (
            sorted(generator.choose_int(0, size - 1) for _ in range(2))
            if generator.choose_bool(0.4)
            else (0, size - 1)
        )
        stride = generator.choose(1, 1, 1, 1, 2, 3, -1)
        ranges.append((low, high + 1, stride) if stride > 0 else (high, low - 1 - size, stride))
    return generator.add_operator(
        "STRIDED_SLICE",
        [x, *(constant_tensor(list(column)) for column in zip(*ranges, strict=True))],
        generator.make_output(x),
    )


def add_data_movement(generator, x):
    name = generator.choose("GATHER", "TILE", "DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
    if name == "GATHER":
        axis = generator.choose_int(0, len(x.shape) - 1)
        indices = generator.make_input((generator.choose_int(1, 9),), "float32")
        indices.array = generator.rng.integers(0, x.shape[axis], indices.shape, np.int32)
        indices.tensor = output_tensor("int32", shape=indices.shape)
        return generator.add_operator(
            name,
            [x, indices if generator.choose_bool(0.5) else constant_tensor(indices.array)],
            generator.make_output(x),
            axis=axis,
        )
    if x.dtype == "int16":
        raise RejectedCandidate
    if name == "TILE":
        return generator.add_operator(
            name,
            [x, constant_tensor([generator.choose(1, 1, 2, 3) for _ in x.shape])],
            generator.make_output(x),
        )
    return generator.add_operator(
        name, [reshape_to_rank_4(generator, x)], generator.make_output(x), block_size=2
    )


def add_resize(generator, x):
    x, name = reshape_to_rank_4(generator, x), generator.choose("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
    output_size = [generator.choose(2 * size, generator.choose_int(1, 2 * size + 1)) for size in x.shape[1:3]]
    options = generator.choose({}, {"align_corners": True}, {"half_pixel_centers": True})
    return generator.add_operator(
        name,
        [x, constant_tensor(output_size)],
        generator.make_output(x),
        is_exact=name != "RESIZE_BILINEAR",
        **options,
    )


def add_inverted_residual_block(generator, x):
    x = reshape_to_rank_4(generator, x)
    expanded = add_depthwise_conv(generator, add_pointwise_conv(generator, x), unit_stride=True)
    projected = add_conv_2d(generator, expanded, x.shape[3], (1, 1), unit_stride=True)
    return add_binary_arithmetic(generator, projected, x, "ADD")


def add_residual_block(generator, x):
    x = reshape_to_rank_4(generator, x)
    return add_binary_arithmetic(generator, add_conv_2d(generator, x, x.shape[3], unit_stride=True), x)


def add_gated_block(generator, x):
    """Add a swish activation or a squeeze-and-excitation block."""
    x = y = reshape_to_rank_4(generator, x)
    if generator.choose_bool(0.5):
        mean = generator.add_operator(
            "MEAN", [x, constant_tensor([1, 2])], generator.make_output(x), is_exact=False, keep_dims=True
        )
        y = add_conv_2d(generator, mean, x.shape[3], (1, 1), unit_stride=True)
    return add_binary_arithmetic(generator, x, add_sigmoid_or_softmax(generator, y, "LOGISTIC"), "MUL")


_COMMON_RECIPES = (
    *(add_pointwise_conv, add_fully_connected, add_pool, add_padded_window),
    *(add_concatenation, add_relu_like, add_quantize_or_dequantize),
)
# A repeated recipe is chosen more often.
RECIPES = (
    *[add_conv_2d, add_depthwise_conv, add_binary_arithmetic] * 3,
    *_COMMON_RECIPES * 2,
    *(add_transpose_conv, add_batch_matmul, add_maximum_or_minimum, add_prelu, add_sigmoid_or_softmax),
    *(add_reduction, add_resize, add_pad, add_split, add_transpose, add_reshape, add_strided_slice),
    *(add_data_movement, add_inverted_residual_block, add_residual_block, add_gated_block),
)


def generate_graph(seed, large=False):
    generator = GraphGenerator(seed, large)
    return generator.generate(RECIPES, operator_count=generator.choose(1, 2, 3, 4, 6, 8, 12))
