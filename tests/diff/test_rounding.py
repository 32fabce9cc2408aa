"""Rounding errors are not blamed on an operator, but a fault injected into the same operator is."""

import struct

import numpy as np
import pytest
from flatbuffers import flexbuffers

import circlet
from circlet.schema import read_model
from tests.diff.support import create_dump, create_float_output, list_blamed_operators, run_cli
from tests.support import (
    GraphBuilder,
    Q,
    build_operator_model,
    constant_tensor,
    make_random_array,
    output_tensor,
)

RUNTIMES = ["reference", "optimized", "xnnpack"]
WINDOW_OPTIONS = {"padding": "VALID", "stride_h": 1, "stride_w": 1}


def create_zero_mean_array(shape, axes, seed=0):
    values = make_random_array(shape, seed=seed)
    return values - values.mean(axes, keepdims=True)


def create_uniform_weights(*shape):
    return constant_tensor(np.full(shape, 0.3, np.float32))


def diff_with_fault(model, inputs, element_index, error):
    """Return the report against a dump in which one element of the first output is off by `error`."""
    dump = create_dump(model, *inputs)
    index = read_model(model).subgraphs[0].outputs[0]
    dump[index] = dump[index].copy()
    dump[index].flat[element_index] += error
    return circlet.diff(model, against=dump)


ROWS, IMAGES = create_zero_mean_array((16, 384), 1), create_zero_mean_array((2, 12, 12, 8), (1, 2))
AXIS = constant_tensor([1])
UNIFORM_IMAGE = np.full((1, 150, 150, 2), 0.1, np.float32)
UNIFORM_ROWS = np.repeat(np.float32([[0.1, -0.3]]), [30_000, 10_000], axis=1)
# case name -> (operator, operands, output shape, options, size of a fault that must be detected)
CANCELLATION_CASES = {
    "sum": ("SUM", [ROWS, AXIS], (16,), {}, 5e-3),
    "sum_of_equal_terms": ("SUM", [UNIFORM_ROWS, AXIS], (1,), {}, 10),
    "mean": ("MEAN", [ROWS, AXIS], (16,), {}, 1e-5),
    "mean_of_image": ("MEAN", [IMAGES, constant_tensor([1, 2])], (2, 8), {}, 1e-5),
    "mean_of_uniform_image": ("MEAN", [UNIFORM_IMAGE, constant_tensor([1, 2])], (1, 2), {}, 1e-4),
    "cumsum": ("CUMSUM", [ROWS, constant_tensor(1)], (16, 384), {"reverse": True}, 2e-2),
    "add_n": ("ADD_N", [*ROWS[:7], -ROWS[:7].sum(0)], (384,), {}, 1e-4),
    "segment_sum": ("SEGMENT_SUM", [ROWS.T.copy(), np.zeros(384, np.int32)], (1, 16), {}, 2e-2),
    "average_pool": (
        "AVERAGE_POOL_2D",
        [IMAGES],
        (2, 1, 1, 8),
        {"filter_height": 12, "filter_width": 12, **WINDOW_OPTIONS},
        1e-5,
    ),
    "average_pool_of_uniform_image": (
        "AVERAGE_POOL_2D",
        [UNIFORM_IMAGE],
        (1, 2, 2, 2),
        {"filter_height": 149, "filter_width": 149, **WINDOW_OPTIONS},
        3e-4,
    ),
    "fully_connected": ("FULLY_CONNECTED", [ROWS, create_uniform_weights(4, 384), None], (16, 4), {}, 1e-3),
    "batch_matmul": ("BATCH_MATMUL", [ROWS, np.full((384, 4), 0.3, np.float32)], (16, 4), {}, 1e-3),
    "convolution": (
        "CONV_2D",
        [
            create_zero_mean_array((1, 16, 16, 64), 3),
            create_uniform_weights(64, 3, 3, 64),
            constant_tensor(np.zeros(64, np.float32)),
        ],
        (1, 14, 14, 64),
        WINDOW_OPTIONS,
        2e-3,
    ),
    "depthwise": (
        "DEPTHWISE_CONV_2D",
        [IMAGES, create_uniform_weights(1, 12, 12, 8), constant_tensor(np.zeros(8, np.float32))],
        (2, 1, 1, 8),
        {"depth_multiplier": 1, **WINDOW_OPTIONS},
        1e-3,
    ),
    "transposed_convolution": (
        "TRANSPOSE_CONV",
        [
            constant_tensor([1, 6, 6, 4]),
            create_uniform_weights(4, 3, 3, 64),
            create_zero_mean_array((1, 4, 4, 64), 3),
        ],
        (1, 6, 6, 4),
        WINDOW_OPTIONS,
        1e-3,
    ),
    "log_softmax": ("LOG_SOFTMAX", [ROWS[:, :10] + np.float32([18] + [0] * 9)], (16, 10), {}, 1e-4),
    "softmax": ("SOFTMAX", [ROWS * 30 + 1000], (16, 384), {"beta": 0.7}, 1e-4),
    "l2_normalization": ("L2_NORMALIZATION", [ROWS], (16, 384), {}, 1e-5),
    "subtraction": ("SUB", [ROWS + np.float32(1e-6), ROWS], (16, 384), {}, 1e-5),
    "resize_bilinear": (
        "RESIZE_BILINEAR",
        [make_random_array((1, 3, 700, 4)), constant_tensor([5, 1111])],
        (1, 5, 1111, 4),
        {"half_pixel_centers": True},
        1e-2,
    ),
}


@pytest.mark.parametrize("case_name", CANCELLATION_CASES)
def test_cancelling_terms_are_not_blamed_but_fault_is(case_name):
    name, operands, shape, options, fault = CANCELLATION_CASES[case_name]
    model, inputs = build_operator_model(name, operands, create_float_output(*shape), **options)
    for against in (*RUNTIMES, "numpy"):
        report = circlet.diff(model, *inputs, against=against)
        assert report.same, (against, report.verdict)
    assert list_blamed_operators(diff_with_fault(model, inputs, 0, fault)) == [0]


def test_only_gather_in_bilinear_resize_gets_coordinate_tolerance():
    graph, image = GraphBuilder(), make_random_array((1, 3, 700, 4))
    source, body, result = graph.input(image.shape), graph.subgraph(), create_float_output(1, 5, 1111, 4)
    operands = [body.input(image.shape), constant_tensor([5, 1111])]
    body.returns(body.op("RESIZE_BILINEAR", operands, result, half_pixel_centers=True))
    indices = {"then_subgraph_index": body.index, "else_subgraph_index": body.index}
    nested_resize = graph.build([graph.op("IF", [constant_tensor([True]), source], result, **indices)])
    assert diff_with_fault(nested_resize, [image], 0, 1e-4).same

    operands = [image, constant_tensor([0, 699])]
    gather, inputs = build_operator_model("GATHER", operands, create_float_output(1, 3, 2, 4), axis=2)
    assert list_blamed_operators(diff_with_fault(gather, inputs, 0, 1e-4)) == [0]


def test_fft_bins_that_cancel_are_not_blamed_but_fault_is():
    tone = np.sin(np.arange(256) * np.pi / 8, dtype=np.float32)[None]
    model, inputs = build_operator_model(
        "RFFT2D", [tone, constant_tensor([1, 256])], output_tensor("complex64", shape=(1, 129))
    )
    assert circlet.diff(model, *inputs).same
    dump = create_dump(model, *inputs)
    single_precision = np.fft.rfft(tone)
    assert circlet.diff(model, against=dump | {2: single_precision}).same
    assert list_blamed_operators(diff_with_fault(model, inputs, 3, 0.01)) == [0]


def test_instance_norm_of_nearly_constant_channel_is_not_blamed_but_fault_is():
    operands = [
        IMAGES * np.float32(0.1) + 100,
        constant_tensor(np.ones(8, np.float32)),
        constant_tensor(np.zeros(8, np.float32)),
    ]
    model, inputs = build_operator_model(
        "INSTANCE_NORM", operands, create_float_output(*IMAGES.shape), format="circle", epsilon=1e-5
    )
    assert circlet.diff(model, *inputs, against="numpy").same
    assert list_blamed_operators(diff_with_fault(model, inputs, 0, 0.05)) == [0]


def test_rounding_noise_that_reaches_output_is_not_a_difference():
    graph = GraphBuilder()
    values = graph.input(ROWS.shape)
    mean = graph.op("MEAN", [values, AXIS], create_float_output(16, 1), keep_dims=True)
    centered = graph.op("SUB", [values, mean], create_float_output(*ROWS.shape))
    model = graph.build(
        [
            graph.op(
                "TANH", [graph.op("SUM", [centered, AXIS], create_float_output(16))], create_float_output(16)
            )
        ]
    )
    for against in (*RUNTIMES, "numpy"):
        assert circlet.diff(model, ROWS + 3, against=against).same
    assert circlet.diff(model, ROWS + 3, atol=0).verdict.kind == "operator"


def test_fault_in_small_row_is_detected_beside_large_row():
    values = make_random_array((2, 64)) * np.float32([[1e6], [1e-3]])
    model, inputs = build_operator_model(
        "FULLY_CONNECTED",
        [values, constant_tensor(make_random_array((4, 64))), None],
        create_float_output(2, 4),
    )
    assert circlet.diff(model, *inputs).same
    assert list_blamed_operators(diff_with_fault(model, inputs, 5, 1e-5)) == [0]


MAGNITUDES = np.geomspace(1e-30, 80, 2000)
SWEEP = np.concatenate([MAGNITUDES, -MAGNITUDES, np.linspace(-110, 110, 20_001), 1 + MAGNITUDES]).astype(
    np.float32
)


@pytest.mark.parametrize(
    ("name", "options", "argument"),
    [
        ("LOGISTIC", {}, -10),
        ("TANH", {}, 1e-4),
        ("ELU", {}, -0.01),
        ("GELU", {}, -3),
        ("GELU", {"approximate": True}, -3),
        ("HARD_SWISH", {}, -2.99),
        ("EXP", {}, -50),
        ("LOG", {}, 1.01),
        ("SIN", {}, 3.14),
        ("COS", {}, 1.57),
        ("SQRT", {}, 1e-12),
        ("RSQRT", {}, 1e12),
    ],
)
def test_approximated_function_is_not_blamed_but_one_percent_fault_is(name, options, argument):
    values = np.append(np.float32(argument), SWEEP[SWEEP > 0] if name in ("LOG", "SQRT", "RSQRT") else SWEEP)
    model, inputs = build_operator_model(name, [values], create_float_output(*values.shape), **options)
    for against in (*RUNTIMES, "numpy"):
        report = circlet.diff(model, values, against=against)
        assert report.same, (against, report.verdict)
    value = circlet.load(model).run(values)[0][0]
    assert list_blamed_operators(diff_with_fault(model, inputs, 0, value / 100)) == [0]


def test_flushed_subnormals_are_not_blamed():
    operands = [np.float32([1e-40, 1e-30, 2]), np.float32([1e30, 1e-10, 3])]
    model, inputs = build_operator_model("MUL", operands, create_float_output(3))
    assert circlet.diff(model, *inputs, against="xnnpack").same


def build_attention_model(mask, name="ADD"):
    graph = GraphBuilder()
    masked = graph.op(
        name, [graph.input((4, 4)), constant_tensor(mask.astype(np.float32))], create_float_output(4, 4)
    )
    scaled = graph.op("MUL", [masked, constant_tensor([0.125])], create_float_output(4, 4))
    return graph.build([graph.op("SOFTMAX", [scaled], create_float_output(4, 4), beta=1.0)]), masked


CAUSAL_MASK = np.triu(np.full((4, 4), -np.inf), 1)


@pytest.mark.parametrize(
    ("name", "mask"), [("ADD", CAUSAL_MASK), ("SUB", -CAUSAL_MASK), ("ADD", CAUSAL_MASK.clip(-1e9))]
)
def test_attention_mask_is_not_blamed_but_fault_is(name, mask):
    model, masked = build_attention_model(mask, name)
    assert circlet.diff(model, against="xnnpack").same
    dump = create_dump(model, make_random_array((4, 4)))
    for fault in (1e-3, -np.inf, np.nan):
        faulty = dump[masked].copy()
        faulty[3, 0] += fault
        assert list_blamed_operators(circlet.diff(model, against=dump | {masked: faulty}))[0] == 0


def test_fully_masked_row_reports_clamp_that_changes_outputs():
    report = circlet.diff(build_attention_model(np.full((4, 4), -np.inf))[0], against="xnnpack")
    assert (report.verdict.kind, report.verdict.operator, report.blamed) == ("overflow", 0, [])
    assert not report.passed and "docs/operators.md" in report.verdict.details[0]


@pytest.mark.parametrize(
    ("name", "operands", "against"),
    [
        ("MUL", [np.float32([[3e38, -3e38]]), np.float32([[2, 2]])], "xnnpack"),
        ("DIV", [np.float32([[1, -1]]), np.float32([[0, 0]])], "xnnpack"),
        ("FULLY_CONNECTED", [np.float32([[3e38]]), constant_tensor([[2.0], [-2.0]]), None], "reference"),
    ],
)
def test_overflow_equals_infinity_unless_exact_floats_are_requested(name, operands, against):
    model, inputs = build_operator_model(name, operands, create_float_output(1, 2))
    report = circlet.diff(model, *inputs, against=against)
    assert report.same and "docs/operators.md" in report.verdict.details[-1]
    assert not circlet.diff(model, *inputs, against=against, atol=0).passed


def add_rounded_sums(graph, values, rounding):
    """Add sums that are zero except for rounding error, followed by a function that is discontinuous at 0."""
    sums = graph.op("SUM", [values, AXIS], create_float_output(16))
    if rounding == "FLOOR":
        return graph.op("FLOOR", [sums], create_float_output(16))
    signs = graph.op("LESS", [sums, constant_tensor([0.0])], output_tensor("bool", shape=(16,)))
    return graph.op("CAST", [signs], output_tensor(rounding, shape=(16,)))


def build_control_flow_model(caller, rounding):
    graph = GraphBuilder()
    values, body = graph.input(ROWS.shape), graph.subgraph()
    result = output_tensor("float32" if rounding == "FLOOR" else rounding, shape=(16,))
    if caller == "WHILE":
        condition, initial_sum = graph.subgraph(), constant_tensor(np.zeros(16, result.dtype))
        for subgraph in (condition, body):
            subgraph.input((1,))  # the loop counter
            subgraph.input(ROWS.shape)
            subgraph.input((16,), result.type)  # the accumulator
        condition.returns(
            condition.op("LESS", [0, constant_tensor([2.0])], output_tensor("bool", shape=(1,)))
        )
        total = body.op("ADD", [2, add_rounded_sums(body, 1, rounding)], result)
        body.returns(body.op("ADD", [0, constant_tensor([1.0])], create_float_output(1)), 1, total)
        outputs = [create_float_output(1), create_float_output(*ROWS.shape), result]
        indices = {"cond_subgraph_index": condition.index, "body_subgraph_index": body.index}
        return graph.build(
            [graph.op("WHILE", [constant_tensor([0.0]), values, initial_sum], outputs, **indices)[2]]
        )
    body.returns(add_rounded_sums(body, body.input(ROWS.shape), rounding))
    if caller == "IF":
        indices = {"then_subgraph_index": body.index, "else_subgraph_index": body.index}
        return graph.build([graph.op("IF", [constant_tensor([True]), values], result, **indices)])
    options = {"name": "step", "composite_attributes": bytes(flexbuffers.Dumps({}))}
    return graph.build(
        [graph.op(caller, [values], result, decomposition_subgraph_index=body.index, **options)]
    )


@pytest.mark.parametrize("rounding", ["FLOOR", "float32", "int32"])
@pytest.mark.parametrize("caller", ["WHILE", "IF", "STABLEHLO_COMPOSITE"])
def test_rounding_boundary_in_subgraph_is_a_flip_but_fault_is_blamed(caller, rounding):
    model = build_control_flow_model(caller, rounding)
    report = circlet.diff(model, ROWS)
    assert (report.verdict.kind, report.verdict.operator, report.passed) == ("flip", 0, True)
    assert list_blamed_operators(diff_with_fault(model, [ROWS], 0, 5 if caller == "WHILE" else 3)) == [0]
    far_from_boundary = ROWS + np.float32(0.5 / 384)
    assert list_blamed_operators(diff_with_fault(model, [far_from_boundary], 0, 1)) == [0]


def test_flip_exits_zero_unless_it_exceeds_explicit_tolerance(tmp_path):
    graph = GraphBuilder()
    (tmp_path / "m.tflite").write_bytes(
        graph.build([add_rounded_sums(graph, graph.input(ROWS.shape), "FLOOR")])
    )
    np.save(tmp_path / "x.npy", ROWS)
    arguments = "diff", tmp_path / "m.tflite", tmp_path / "x.npy"
    assert "crosses a rounding boundary" in run_cli(*arguments).stdout
    assert "crosses a rounding boundary" in run_cli(*arguments, "--atol", 0.01, exit_code=1).stdout


def test_boundary_between_dumped_tensors_is_a_flip():
    graph = GraphBuilder()
    sums = graph.op("SUM", [graph.input(ROWS.shape), AXIS], create_float_output(16))
    shifted = graph.op("ADD", [sums, constant_tensor([0.5])], create_float_output(16))
    quantized = graph.op("QUANTIZE", [shifted], output_tensor("int8", Q(1), (16,)))
    model = graph.build([quantized])
    report = circlet.diff(model, ROWS, against={quantized: np.zeros(16, np.int8)})
    assert (report.verdict.kind, report.passed) == ("flip", True)
    assert not circlet.diff(model, ROWS, against={quantized: np.full(16, 3, np.int8)}).passed


def test_loop_that_runs_until_convergence_terminates_and_fault_is_detected():
    graph = GraphBuilder()
    condition, body = graph.subgraph(), graph.subgraph()
    for subgraph in (condition, body):
        subgraph.input((1,))  # the current value
        subgraph.input((1,))  # the previous value
    condition.returns(condition.op("NOT_EQUAL", [0, 1], output_tensor("bool", shape=(1,))))
    halved = body.op("MUL", [0, constant_tensor([0.5])], create_float_output(1))
    body.returns(body.op("ADD", [halved, constant_tensor([0.3])], create_float_output(1)), 0)
    indices = {"cond_subgraph_index": condition.index, "body_subgraph_index": body.index}
    results = graph.op(
        "WHILE", [graph.input((1,)), constant_tensor([0.0])], [create_float_output(1)] * 2, **indices
    )
    assert list_blamed_operators(diff_with_fault(graph.build(results[:1]), [np.float32([7])], 0, 1e-4)) == [0]


@pytest.mark.parametrize("keep_state", [False, True])
def test_long_recurrence_is_not_blamed_but_fault_is(keep_state):
    graph = GraphBuilder()
    weights = [
        constant_tensor(make_random_array(shape, seed=seed) / 6)
        for seed, shape in enumerate([(32, 8), (32, 32), (32,)])
    ]
    operands = [graph.input((1, 100, 8)), *weights, graph.variable((1, 32))]
    result = graph.op(
        "UNIDIRECTIONAL_SEQUENCE_RNN",
        operands,
        create_float_output(1, 100, 32),
        fused_activation_function="TANH",
    )
    model = graph.build([result])
    assert circlet.diff(model, samples=3, keep_state=keep_state).same
    assert list_blamed_operators(diff_with_fault(model, [make_random_array((1, 100, 8))], -1, 1e-3)) == [0]


@pytest.mark.parametrize(("height", "width"), [(2, 2), (2, 3)])
def test_xnnpack_argmax_indices_are_decoded(height, width):
    graph, options = GraphBuilder(), struct.pack("<6i", 1, width, height, width, height, 0) + bytes(16)
    pooled = [create_float_output(1, 6 // height, 6 // width, 4)] * 2
    pool_outputs = graph.op(
        "CUSTOM:MaxPoolingWithArgmax2D", [graph.input((1, 6, 6, 4))], pooled, custom_options=options
    )
    options = struct.pack("<i", 2) + options[4:]
    model = graph.build(
        [
            graph.op(
                "CUSTOM:MaxUnpooling2D", pool_outputs, create_float_output(1, 6, 6, 4), custom_options=options
            )
        ]
    )
    report = circlet.diff(model, against="xnnpack")
    assert report.verdict.headline == "Identical in 3 tensors"
    dump = create_dump(model, make_random_array((1, 6, 6, 4)))
    assert list_blamed_operators(
        circlet.diff(model, against=dump | {pool_outputs[1]: dump[pool_outputs[1]][..., ::-1]})
    ) == [0]


@pytest.mark.parametrize(
    ("name", "against"),
    [
        ("extra/captcha_ocr_dr", "reference"),
        ("real/mobilenet_v2_035_embedder_dr", "reference"),
        ("real/mp_hand_landmark_lite_f16", "reference"),
        ("real/mp_hair_seg_f32", "xnnpack"),
    ],
)
def test_healthy_zoo_model_passes(zoo, name, against):
    assert circlet.diff(zoo / f"{name}.tflite", against=against).passed
