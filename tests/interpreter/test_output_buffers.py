"""`output_buffers`, and in-place updates of arguments and variables."""

import mmap

import numpy as np
import pytest

import circlet
from tests.codegen.support import read_stdout, start_python
from tests.interpreter.graphs import add_assign_variable, add_read_variable, add_variable_initializer
from tests.interpreter.transformer import build_decoder_model, create_caches, make_decoder_inputs
from tests.support import (
    MODELS,
    GraphBuilder,
    assert_arrays_match,
    constant_tensor,
    make_random_array,
    make_random_inputs,
    output_tensor,
    run_reference,
)

CACHE_LENGTH = 512


def run_in_place(net, inputs):
    return net.run(*inputs, output_buffers={"keys_out": inputs[3], "values_out": inputs[4]})


@pytest.mark.parametrize("stride", [1, 2])
def test_output_is_written_into_buffer(engine, stride):
    net = circlet.load(MODELS / "digits_f32.tflite", engine)
    inputs = make_random_inputs(net.model)
    [expected] = net.run(*inputs)
    buffer = np.zeros((1, 10 * stride), np.float32)[:, ::stride]
    [actual] = net.run(*inputs, output_buffers={net.outputs[0].name: buffer})
    assert actual is buffer
    np.testing.assert_array_equal(buffer, expected)


@pytest.mark.parametrize(
    ("buffers", "message"),
    [
        ({"missing": np.zeros((1, 10), np.float32)}, "has no output 'missing'"),
        ({0: np.zeros((1, 9), np.float32)}, r"float32\[1, 9\]: expected float32\[1, 10\]"),
        ({0: np.zeros((1, 10))}, r"float64\[1, 10\]: expected float32"),
        ({0: [0] * 10}, "writable NumPy array"),
        ({0: np.broadcast_to(np.float32(0), (1, 10))}, "writable NumPy array"),
        ([np.zeros((1, 10), np.float32)], "expected a dict"),
    ],
)
def test_invalid_buffer_is_rejected(engine, buffers, message):
    net = circlet.load(MODELS / "digits_f32.tflite", engine)
    with pytest.raises(circlet.InputError, match=message):
        net.run(*make_random_inputs(net.model), output_buffers=buffers)


def test_overlapping_buffers_are_rejected(engine):
    net = circlet.load(build_decoder_model(1, CACHE_LENGTH), engine)
    inputs = make_decoder_inputs(0, 1, *create_caches(CACHE_LENGTH))
    with pytest.raises(circlet.InputError, match="shares memory"):
        net.run(*inputs, output_buffers={"keys_out": inputs[3], "values_out": inputs[3][:]})


def test_buffer_may_be_an_input_of_any_operator(engine):
    graph = GraphBuilder()
    y = graph.op(
        "TRANSPOSE", [graph.input((64, 64)), constant_tensor([1, 0])], output_tensor("float32", name="y")
    )
    array = make_random_array((64, 64))
    expected = array.T.copy()
    circlet.load(graph.build([y]), engine).run(array, output_buffers={"y": array})
    np.testing.assert_array_equal(array, expected)


@pytest.mark.parametrize("token_count", [1, 20])
def test_in_place_decoding_matches_reference(engine, token_count):
    model = build_decoder_model(token_count, CACHE_LENGTH)
    net, caches = circlet.load(model, engine), create_caches(CACHE_LENGTH)
    for position in (0, token_count, 100, 300, CACHE_LENGTH - token_count, CACHE_LENGTH + 9):
        inputs = make_decoder_inputs(position, token_count, *caches)
        expected = run_reference(model, inputs)
        assert_arrays_match(list(run_in_place(net, inputs)), expected, tolerance=1e-5)
        assert_arrays_match(caches, expected[1:], tolerance=1e-5)


def test_input_is_unchanged_without_buffer(engine):
    caches = create_caches(CACHE_LENGTH)
    outputs = circlet.load(build_decoder_model(1, CACHE_LENGTH), engine).run(
        *make_decoder_inputs(3, 1, *caches)
    )
    assert outputs["keys_out"].any() and not caches[0].any()


def test_swapped_caches_are_not_updated_in_place(engine):
    net = circlet.load(build_decoder_model(1, CACHE_LENGTH), engine)
    keys, values = (
        make_random_array(cache.shape, seed=i) for i, cache in enumerate(create_caches(CACHE_LENGTH))
    )
    inputs = make_decoder_inputs(3, 1, keys, values)
    expected = list(net.run(*inputs))
    actual = net.run(*inputs, output_buffers={"keys_out": values, "values_out": keys})
    assert_arrays_match(list(actual), expected, tolerance=0)


@pytest.mark.parametrize("token_count", [1, 20])
def test_failed_call_leaves_cache_unchanged(engine, token_count):
    net = circlet.load(build_decoder_model(token_count, CACHE_LENGTH), engine)
    caches = [make_random_array(cache.shape) for cache in create_caches(CACHE_LENGTH)]
    expected = [cache.copy() for cache in caches]
    inputs = make_decoder_inputs(7, token_count, *caches)
    inputs[-1] = np.int32([5])
    with pytest.raises(circlet.RunError, match="GATHER"):
        run_in_place(net, inputs)
    np.testing.assert_array_equal(caches, expected)


def test_failed_call_leaves_variable_unchanged(engine):
    graph, initial = GraphBuilder(), make_random_array((256, 64))
    add_variable_initializer(graph, initial)
    operands = [add_read_variable(graph), graph.input((1, 64)), graph.input((2,), "int32")]
    updated = graph.op("DYNAMIC_UPDATE_SLICE", operands)
    add_assign_variable(graph, updated)
    net = circlet.load(graph.build([graph.op("GATHER", [updated, graph.input((1,), "int32")])]), engine)
    row, start = np.ones((1, 64), np.float32), np.int32([9, 0])
    with pytest.raises(circlet.RunError):
        net.run(row, start, np.int32([256]))
    np.testing.assert_array_equal(*net.get_state().values(), initial)
    np.testing.assert_array_equal(net.run(row, start, np.int32([9]))[0], row)


PROTECTED_CACHE_SCRIPT = """
import ctypes, mmap, numpy as np, circlet
from tests.interpreter.transformer import build_decoder_model, create_caches, make_decoder_inputs

length = 4096
net = circlet.load(build_decoder_model(1, length))
caches = [np.ndarray(c.shape, c.dtype, mmap.mmap(-1, c.nbytes)) for c in create_caches(length)]
buffers = dict(keys_out=caches[0], values_out=caches[1])
net.run(*make_decoder_inputs(0, 1, *caches), output_buffers=buffers)
for cache in caches:
    for head in cache[0]:
        unused = head[1024:]
        address = ctypes.c_void_p(unused.ctypes.data)
        assert ctypes.CDLL(None).mprotect(address, unused.nbytes, mmap.PROT_READ) == 0
for position in range(1, 200):
    net.run(*make_decoder_inputs(position, 1, *caches), output_buffers=buffers)
print(all(cache[0, :, 199].any() for cache in caches))
"""


@pytest.mark.skipif(not hasattr(mmap, "PROT_READ"), reason="requires mprotect")
def test_decoding_does_not_write_unused_part_of_cache():
    assert read_stdout(start_python(PROTECTED_CACHE_SCRIPT)) == "True"
