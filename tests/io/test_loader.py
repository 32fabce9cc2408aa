import json

import numpy as np
import pytest

from circlet import InputError
from tests.io.support import (
    FLOAT_INPUT,
    FLOATS,
    INT8_INPUT,
    INTEGERS,
    TWO_INPUTS,
    assert_samples_equal,
    open_inputs,
    read_inputs,
    write_test_file,
)


def test_random_data_is_seeded_and_reported_in_notes():
    assert "random" in open_inputs(TWO_INPUTS).notes[0]
    assert_samples_equal(read_inputs(TWO_INPUTS, seed=3), read_inputs(TWO_INPUTS, seed=3))
    assert not np.array_equal(read_inputs(TWO_INPUTS, seed=3)[0][0], read_inputs(TWO_INPUTS, seed=4)[0][0])


def test_arguments_are_assigned_by_order_name_or_index():
    np.save("a.npy", FLOATS)
    np.save("b.npy", INTEGERS)
    for arguments in (["a.npy", "b.npy"], ["b=b.npy", "a=a.npy"], ["1=b.npy", "a.npy"]):
        assert_samples_equal(read_inputs(TWO_INPUTS, *arguments), [[FLOATS, INTEGERS]])
    with pytest.raises(InputError, match="takes 2 inputs"):
        read_inputs(TWO_INPUTS, "a.npy")
    with pytest.raises(InputError, match="no input 'c'"):
        read_inputs(TWO_INPUTS, "a.npy", "c=b.npy")


def test_single_sample_is_broadcast_across_other_inputs():
    np.save("a.npy", np.stack([FLOATS, 2 * FLOATS]))
    np.save("b.npy", INTEGERS)
    assert_samples_equal(
        read_inputs(TWO_INPUTS, "a.npy", "b.npy"), [[FLOATS, INTEGERS], [2 * FLOATS, INTEGERS]]
    )


def test_container_arrays_are_matched_by_name_or_index_only():
    np.savez("named.npz", b=INTEGERS, a=FLOATS)
    np.savez("numbered.npz", FLOATS, INTEGERS)
    np.savez("other.npz", p=FLOATS, q=INTEGERS)
    write_test_file("named.json", json.dumps({"b": INTEGERS.tolist(), "a": FLOATS.tolist()}))
    for arguments in (["named.npz"], ["numbered.npz"], ["named.json"], ["other.npz:p", "other.npz:q"]):
        assert_samples_equal(read_inputs(TWO_INPUTS, *arguments), [[FLOATS, INTEGERS]])
    with pytest.raises(InputError, match="FILE:KEY"):
        read_inputs(TWO_INPUTS, "other.npz")


@pytest.mark.parametrize("prefix", ["IN", "IN."])
def test_raw_files_are_read_by_prefix_separately_or_concatenated(prefix):
    write_test_file(f"{prefix}0", FLOATS.tobytes())
    write_test_file(f"{prefix}1", INTEGERS.tobytes())
    assert_samples_equal(read_inputs(TWO_INPUTS, "IN"), [[FLOATS, INTEGERS]])
    assert_samples_equal(read_inputs(TWO_INPUTS, f"{prefix}0", f"{prefix}1"), [[FLOATS, INTEGERS]])
    assert_samples_equal(
        read_inputs(TWO_INPUTS, write_test_file("both.bin", FLOATS.tobytes() + INTEGERS.tobytes())),
        [[FLOATS, INTEGERS]],
    )


def test_raw_file_size_multiple_is_not_a_batch():
    with pytest.raises(InputError, match="16 raw bytes"):
        read_inputs(INT8_INPUT, write_test_file("x.bin", FLOATS.tobytes()))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("x.csv", "p1,p10,p2,p3\n1,2,3,4", "line 1: column 'p10' comes before 'p2'"),
        ("x.csv", "1,2,,4", "line 1, column 3: the cell is empty"),
        ("x.csv", "#DIV/0!,2,3,4\n1,2,3,4", "line 1, column 1"),
        ("x.csv", "n/a\n1\n2\n3\n4", "line 1, column 1"),
        ("x.csv", "1\n\n2\n3\n4", "line 2 has no value"),
        ("x.csv", "1;2;3;1,234", "'1,234'.*--decimal"),
        ("x.csv", "1,2,3,4\n1,2,3", "line 2 has 3 values"),
        ("x.csv", "0,1,2,3\n0.5,0.5,0.5,0.5", "header"),
        ("x.csv", "1,2,3,4".encode("utf-16"), "UTF-8"),
        ("x.json", "[1, 2, null, 4]", "null"),
        ("x.json", "[[1, 2], [3]]", "differ in length"),
        ("x.json", '["1", "2", "3", "4"]', "strings"),
        ("x.json", '{"a": [1, 2, 3, 4], "a": [0, 0, 0, 0]}', "duplicate key"),
        ("x.json", "[" * 100_000, "invalid JSON"),
        ("x.npy", "hello", "not a NumPy array"),
        ("x.npz", "hello", "invalid .npz"),
        ("x.h5", "hello", "signature"),
        ("x.docx", "0123456789abcdef", "unsupported file type"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_file_error_names_file_and_cause(name, text, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_inputs(FLOAT_INPUT, write_test_file(name, text))
