import numpy as np
import pytest

import circlet
from tests.support import MODELS, GraphBuilder, Q, assert_arrays_match, output_tensor, run_reference

DIGIT = np.load(MODELS / "digit.npy")
FLOAT_MODEL = MODELS / "digits_f32.tflite"


def build_identity_model(shape, tensor_type, quantization=None, **fields):
    graph = GraphBuilder()
    return graph.build(graph.input(shape, tensor_type, quantization, "x", **fields))


@pytest.mark.parametrize(
    ("tensor_type", "quantization", "value"),
    [
        ("int8", Q(0.5), np.uint8([200])),
        ("int8", Q(0.5), [1]),
        ("int8", Q(0.5), np.float32([np.nan])),
        ("int8", None, np.float32([1])),
        ("int8", None, [128]),
        ("int4", None, np.int8([8])),
        ("int32", None, np.int64([1])),
        ("int32", None, [1.5]),
        ("bool", None, [2]),
        ("string", None, np.array([1], object)),
    ],
)
def test_lossy_input_conversion_is_rejected(tensor_type, quantization, value):
    with pytest.raises(circlet.InputError, match="'x'"):
        circlet.load(build_identity_model((1,), tensor_type, quantization), "numpy").run(value)


def test_float_inputs_are_quantized_like_quantize_operator_and_saturate():
    real, quantization = np.float32([0.25, -0.25, 0.74, 1.3, -40, 1e4, -1e4]), Q(0.5, -3)
    graph = GraphBuilder()
    (expected,) = run_reference(
        graph.build(graph.op("QUANTIZE", [graph.input((7,))], output_tensor("int8", quantization))), [real]
    )
    interpreter = circlet.load(build_identity_model((7,), "int8", quantization), "numpy")
    assert_arrays_match(interpreter.run(real)[0], expected)
    assert_arrays_match(
        interpreter.run(real.astype(np.float64), dequantize=True)[0], (expected.astype(np.float32) + 3) / 2
    )
    assert interpreter.run([np.inf, -np.inf, 1e300, 0, 0, 0, 0])[0][:3].tolist() == [127, -128, 127]


@pytest.mark.parametrize("tensor_type", ["int8", "uint8", "int16", "int32"])
def test_compiled_conversion_matches_numpy_conversion(engine, tensor_type):
    real = np.float32([*np.arange(-300, 300) * 0.15, np.inf, -np.inf, 3e38, -1e12])
    interpreter = circlet.load(build_identity_model(real.shape, tensor_type, Q(0.3, 3)), engine)
    calls = [[interpreter.run(real)[0], interpreter.run(real, dequantize=True)[0]] for _ in range(12)]
    assert_arrays_match(calls[-1], calls[0], tolerance=0)
    assert calls[0][0][-4:].tolist() == [np.iinfo(tensor_type).max, np.iinfo(tensor_type).min] * 2


def test_string_inputs_are_encoded_without_losing_trailing_zeros(engine):
    interpreter = circlet.load(build_identity_model((2,), "string"), engine)
    for _ in range(2):
        assert interpreter.run(["é", b"a\0"])[0].tolist() == [b"\xc3\xa9", b"a\0"]
        assert interpreter.run(np.array(["a", "b"], object))[0].tolist() == [b"a", b"b"]


def test_input_memory_layout_does_not_affect_result(engine):
    interpreter = circlet.load(FLOAT_MODEL, engine)
    expected = interpreter.run(DIGIT)[0]
    layouts = [
        np.repeat(DIGIT, 2, axis=2)[:, :, ::2],
        DIGIT[:, ::-1].copy()[:, ::-1],
        np.asfortranarray(DIGIT),
        DIGIT.astype(DIGIT.dtype.newbyteorder()),
        np.frombuffer(b"\0" + DIGIT.tobytes(), np.float32, offset=1).reshape(
            DIGIT.shape
        ),  # read-only, unaligned
        DIGIT.tolist(),
    ]
    for layout in layouts:
        assert_arrays_match(interpreter.run(layout)[0], expected, tolerance=0)


def test_only_dynamic_dimensions_vary_without_resize(engine):
    interpreter = circlet.load(build_identity_model((1, 2), "float32", shape_signature=(-1, 2)), engine)
    assert interpreter.run(np.ones((5, 2), np.float32))[0].shape == (5, 2)
    assert interpreter.run(np.ones((5, 3), np.float32), resize=True)[0].shape == (5, 3)
    with pytest.raises(circlet.InputError, match=r"float32\[\?, 2\]"):
        interpreter.run(np.ones((5, 3), np.float32))
