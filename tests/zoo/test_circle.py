"""Every `.circle` model of the zoo, against the expected outputs that it comes with, on both engines."""

import numpy as np
import pytest

import circlet
from tests.support import ENGINES, assert_arrays_match
from tests.zoo import rules
from tests.zoo.catalogue import list_circle_entries, parametrize_entry
from tests.zoo.comparison import load_on_engine

ENTRIES = list_circle_entries()
UNSUPPORTED_MODELS = {"circle/q_mx_linear": "MXINT8"}  # with a term that the error must contain
DATA_MOVEMENT_OPERATORS = ("TRANSPOSE", "RESHAPE")


def load_arrays(path):
    with np.load(path) as archive:
        return list(archive.values())


@parametrize_entry(entry for entry in ENTRIES if entry.name not in UNSUPPORTED_MODELS)
def test_model_matches_expected_outputs(entry):
    inputs = load_arrays(entry.path / "inputs.npz")
    expected_outputs = load_arrays(entry.path / "expected.npz")
    for engine in ENGINES:
        interpreter = load_on_engine(entry.path / "model.circle", engine)
        operators = interpreter.model.subgraphs[0].operators
        layer_count = sum(operator.name not in DATA_MOVEMENT_OPERATORS for operator in operators)
        outputs = interpreter.run(*inputs)
        for port, actual, expected in zip(interpreter.outputs, outputs, expected_outputs, strict=True):
            if port.quantization is None:
                tolerance = rules.FLOAT_MODEL_TOLERANCE if layer_count > 1 else rules.OPERATOR_TOLERANCE
                assert_arrays_match(actual, expected, engine, tolerance)
            else:  # computed with fake quantization, which may differ by one quantization step in each layer
                assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
                assert np.abs(actual.astype(np.int64) - expected).max() <= layer_count, engine


@parametrize_entry(entry for entry in ENTRIES if entry.name in UNSUPPORTED_MODELS)
def test_unsupported_model_error_names_the_cause(entry):
    with pytest.raises(circlet.UnsupportedError, match=UNSUPPORTED_MODELS[entry.name]):
        circlet.load(entry.path / "model.circle")
