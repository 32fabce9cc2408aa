import io
import json

import numpy as np
import pytest

from circlet import InputError
from tests.cli.support import build_identity_model, run_cli_expecting_error
from tests.io.support import (
    FLOAT_INPUT,
    FLOATS,
    INT8_INPUT,
    INTEGERS,
    TWO_INPUTS,
    assert_samples_equal,
    read_inputs,
    run_model,
    save_identity_model,
    save_model,
    write_test_file,
)
from tests.support import make_random_array


@pytest.mark.parametrize(
    "array", [FLOATS, FLOATS[0], FLOATS.astype(">f4"), FLOATS.astype(np.float64), FLOATS.T], ids=repr
)
def test_compatible_shapes_and_dtypes_are_converted(array):
    np.save("x.npy", array)
    assert_samples_equal(read_inputs(FLOAT_INPUT, "x.npy"), [[FLOATS]])


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("save_archive", [np.savez, np.savez_compressed])
def test_rows_are_samples(order, save_archive):
    rows = np.arange(4 * 20_000, dtype=np.float32).reshape(-1, 4)  # more than one block
    save_archive("x.npz", x=np.asarray(rows, order=order))
    np.testing.assert_array_equal(np.array(read_inputs(FLOAT_INPUT, "x.npz")).reshape(-1, 4), rows)


def test_array_with_dynamic_batch_is_one_sample():
    np.save("x.npy", np.tile(FLOATS, (3, 1)))
    assert_samples_equal(read_inputs([("a", (-1, 4), "float32")], "x.npy"), [[np.tile(FLOATS, (3, 1))]])


def test_transposed_array_is_rejected():
    np.save("x.npy", np.zeros((1, 3, 4, 5), np.float32))
    with pytest.raises(InputError, match=r"x.npy.*\[1, 3, 4, 5\].*float32\[1, 4, 5, 3\]"):
        read_inputs([("a", (1, 4, 5, 3), "float32")], "x.npy")


@pytest.mark.parametrize(
    ("inputs", "array", "message"),
    [
        (INT8_INPUT, np.uint8([[1, 2, 3, 200]]), "uint8.*--range"),
        (FLOAT_INPUT, np.uint8([[1, 2, 3, 200]]), "uint8.*--range"),
        (INT8_INPUT, np.float32([[1, 2, 3, np.nan]]), "NaN"),
        (FLOAT_INPUT, np.float64([[1, 2, 3, 1e300]]), "overflows"),
        (TWO_INPUTS[1:], np.int64([1, 1 << 31]), "2147483648"),
        (TWO_INPUTS[1:], np.float32([1, 2]), "float32"),
        (FLOAT_INPUT, np.array([[1, 2, 3, None]]), "pickled"),
    ],
)
def test_lossy_or_ambiguous_conversion_is_rejected(inputs, array, message):
    np.save("x.npy", array)
    with pytest.raises(InputError, match=message):
        read_inputs(inputs, "x.npy")


def test_floats_are_quantized_with_saturation():
    np.save("x.npy", FLOATS)
    assert_samples_equal(read_inputs(INT8_INPUT, "x.npy"), [[np.int8([[-97, -105, 127, -100]])]])


def test_range_option_normalizes_uint8_array():
    np.save("x.npy", np.uint8([[0, 51, 255, 255]]))
    np.testing.assert_allclose(
        read_inputs(FLOAT_INPUT, "x.npy", range=(-1, 1))[0][0], [[-1, -0.6, 1, 1]], rtol=1e-6
    )


def test_range_option_skips_non_pixel_inputs():
    np.save("a.npy", np.uint8([[0, 255, 0, 255]]))
    assert_samples_equal(
        read_inputs(TWO_INPUTS, "a.npy", write_test_file("b.csv", "7,8"), range=(0, 1)),
        [[np.float32([[0, 1, 0, 1]]), INTEGERS]],
    )


def test_npy_shape_exceeding_file_size_is_rejected():
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (1 << 40, 4)}
    )
    with pytest.raises(InputError, match="truncated"):
        read_inputs(FLOAT_INPUT, write_test_file("x.npy", header.getvalue()))


def test_integers_outside_real_range_require_numbers_option():
    write_test_file("x.csv", "-128,0,5,127")
    with pytest.raises(InputError, match="--numbers stored"):
        read_inputs(INT8_INPUT, "x.csv")
    assert_samples_equal(read_inputs(INT8_INPUT, "x.csv", numbers="stored"), [[np.int8([[-128, 0, 5, 127]])]])
    assert_samples_equal(
        read_inputs(INT8_INPUT, "x.csv", numbers="real"), [[np.int8([[-128, -100, -90, 127]])]]
    )


def test_json_preserves_strings_and_64_bit_integers():
    write_test_file("x.json", json.dumps({"s": ["\u00e9", ""], "n": [2**62 + 1]}))
    expected = [np.array(["\u00e9".encode(), b""], object), np.int64([2**62 + 1])]
    assert_samples_equal(read_inputs([("s", (2,), "string"), ("n", (1,), "int64")], "x.json"), [expected])


@pytest.mark.parametrize("tensor_type", ["uint8", "float32"])
@pytest.mark.parametrize(("shape", "axis"), [((1, 5, 5, 3), 3), ((1, 3, 5, 5), 1)])
def test_bgr_applies_to_arrays(tensor_type, shape, axis):
    values = make_random_array((2, *shape[1:]), tensor_type)
    np.save("x.npy", values)
    np.savetxt("x.csv", values.reshape(2, -1), delimiter=",")
    values[0].tofile("x.bin")
    for name, count in (("x.npy", 2), ("x.csv", 2), ("x.bin", 1)):
        np.testing.assert_array_equal(
            run_model(save_identity_model(shape, tensor_type), name, "--bgr"), np.flip(values, axis)[:count]
        )


def test_bgr_skips_other_inputs_and_requires_channel_axis():
    graph, outputs = build_identity_model(("image", (1, 5, 5, 3), "float32"), ("size", (1, 3), "float32"))
    np.savez("x.npz", image=np.zeros((1, 5, 5, 3)), size=[[1.0, 2, 3]])
    assert run_model(save_model(graph, outputs[1]), "x.npz", "--bgr").tolist() == [[1, 2, 3]]
    assert "--bgr" in run_cli_expecting_error("run", save_identity_model((1, 3)), "x.npz:size", "--bgr")
