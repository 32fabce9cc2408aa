import h5py
import numpy as np
import pytest

from circlet import InputError
from tests.io.support import (
    FLOAT_INPUT,
    FLOATS,
    INTEGERS,
    TWO_INPUTS,
    assert_samples_equal,
    read_inputs,
    write_test_file,
)


@pytest.mark.parametrize("is_raw", [False, True])
def test_hdf5_sample_groups_are_read_in_numeric_order(is_raw):
    with h5py.File("x.h5", "w") as file:
        for sample in range(12):  # "10" sorts before "2"
            for index, array in enumerate([FLOATS * sample, INTEGERS]):
                file[f"value/{sample}/{index}"] = array.reshape(-1).view(np.uint8) if is_raw else array
        if is_raw:
            file["value"].attrs["rawData"] = "1"
    assert_samples_equal(
        read_inputs(TWO_INPUTS, "x.h5"), [[FLOATS * sample, INTEGERS] for sample in range(12)]
    )


def test_onert_hdf5_layout_is_one_sample():
    with h5py.File("x.h5", "w") as file:
        file["value/0"], file["value/1"] = FLOATS.astype(">f4"), INTEGERS
    assert_samples_equal(read_inputs(TWO_INPUTS, "x.h5"), [[FLOATS, INTEGERS]])


def test_hdf5_external_dataset_is_rejected():
    write_test_file("other.bin", FLOATS.tobytes())
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("a", FLOATS.shape, FLOATS.dtype, external=[("other.bin", 0, FLOATS.nbytes)])
    with pytest.raises(InputError, match="link"):
        read_inputs(FLOAT_INPUT, "x.h5")
