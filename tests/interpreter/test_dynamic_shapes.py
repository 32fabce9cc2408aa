"""One compiled program, one copy of the weights and one thread pool serve all input shapes."""

import gc
import threading
import tracemalloc

import pytest

import circlet
from circlet.schema import read_model
from tests.fuzz.dynamic_shapes import store_unit_sizes
from tests.interpreter.transformer import HEAD_COUNT, HEAD_SIZE, WIDTH, add_attention, add_projection
from tests.support import MODELS, GraphBuilder, assert_arrays_match, constant_tensor, make_random_array


def build_encoder_model():
    """Self-attention whose reshapes are computed from the input's shape, as converters export them."""
    graph = GraphBuilder()
    x = graph.input((1, 1, WIDTH), shape_signature=(-1, -1, WIDTH))
    shape = graph.op("SHAPE", [x], "int32")
    leading = graph.op("STRIDED_SLICE", [shape, *(constant_tensor([i]) for i in (0, 2, 1))], "int32")
    split_shape = graph.op("CONCATENATION", [leading, constant_tensor([HEAD_COUNT, HEAD_SIZE])], "int32")
    permutation = constant_tensor([0, 2, 1, 3])
    heads = [
        graph.op(
            "TRANSPOSE", [graph.op("RESHAPE", [add_projection(graph, x, seed), split_shape]), permutation]
        )
        for seed in range(3)
    ]
    merged = graph.op("TRANSPOSE", [add_attention(graph, *heads), permutation])
    return graph.build([graph.op("ADD", [graph.op("RESHAPE", [merged, shape]), x])])


def assert_shapes_share_programs(model, shapes, dtype, compile_spy):
    """The first shape may compile. No later one does."""
    net, numpy_net = circlet.load(model), circlet.load(model, "numpy")
    for index, shape in enumerate(shapes):
        x = make_random_array(shape, dtype)
        assert_arrays_match(list(net.run(x)), list(numpy_net.run(x)), tolerance=2e-5)
        assert index == 0 or not compile_spy.called, f"{shape} was compiled"
        compile_spy.reset_mock()


def test_sequence_length_and_batch_need_no_recompilation(compile_spy):
    shapes = [(2, 40, WIDTH), (3, 41, WIDTH), (2, 2, WIDTH), (5, 7, WIDTH), (2, 333, WIDTH), (16, 16, WIDTH)]
    assert_shapes_share_programs(build_encoder_model(), shapes, "float32", compile_spy)


@pytest.mark.parametrize(("name", "dtype"), [("digits_i8", "int8"), ("digits_f32", "float32")])
def test_batch_size_needs_no_recompilation(name, dtype, compile_spy):
    shapes = [(batch_size, 8, 8, 1) for batch_size in (5, 2, 3, 64, 1000)]
    model = store_unit_sizes(read_model(MODELS / f"{name}.tflite"), axes={0})
    assert_shapes_share_programs(model, shapes, dtype, compile_spy)


def test_image_size_needs_no_recompilation(compile_spy):
    graph, window = GraphBuilder(), {"padding": "SAME", "stride_h": 2, "stride_w": 2}
    x = graph.input((1, 8, 8, 3), shape_signature=(1, -1, -1, 3))
    x = graph.op("CONV_2D", [x, make_random_array((16, 3, 3, 3)), make_random_array((16,))], **window)
    x = graph.op(
        "DEPTHWISE_CONV_2D", [x, make_random_array((1, 3, 3, 16)), None], depth_multiplier=1, **window
    )
    shapes = [(1, 40, 56, 3), (1, 41, 57, 3), (1, 99, 18, 3), (1, 64, 64, 3), (1, 201, 302, 3)]
    assert_shapes_share_programs(graph.build([x]), shapes, "float32", compile_spy)


def test_result_does_not_depend_on_earlier_shapes():
    model, x = build_encoder_model(), make_random_array((2, 50, WIDTH))
    results = []
    for earlier_length in (3, 50, 300):
        net = circlet.load(model)
        net.run(make_random_array((4, earlier_length, WIDTH)))
        results.append(net.run(x)[0].tobytes())
    assert len(set(results)) == 1


def test_invalid_shape_is_reported_with_its_sizes():
    graph = GraphBuilder()
    x, y = (graph.input((1, 4), shape_signature=(-1, 4)) for _ in range(2))
    net = circlet.load(graph.build([graph.op("ADD", [x, y])]))
    net.run(make_random_array((5, 4)), make_random_array((5, 4)))
    with pytest.raises(circlet.CircletError, match=r"6, 4.*7, 4"):
        net.run(make_random_array((6, 4)), make_random_array((7, 4)))


def test_batch_sizes_share_weights_and_threads():
    graph, weights = GraphBuilder(), make_random_array((1024, 1024))
    y = graph.op("FULLY_CONNECTED", [graph.input((1, 1024), shape_signature=(-1, 1024)), weights, None])
    net = circlet.load(graph.build([y]), threads=2)
    net.run(make_random_array((40, 1024)))
    gc.collect()
    thread_count = threading.active_count()
    tracemalloc.start()
    try:
        for batch_size in range(1, 40):
            net.run(make_random_array((batch_size, 1024)))
        allocated_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert allocated_bytes < weights.nbytes / 2
    assert threading.active_count() <= thread_count
