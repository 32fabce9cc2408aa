"""The custom operators of ONE's runtime, against their TensorFlow definitions."""

import math

import numpy as np
import pytest
from flatbuffers import flexbuffers

from tests.kernels.checks import assert_operator_returns
from tests.support import constant_tensor, make_random_array

X = make_random_array((2, 3, 4))
# custom code: (operands, expected output)
CASES = {
    "AddV2": ([X, X[0]], X + X[0]),
    "All": ([X > -0.5, constant_tensor([-1])], (X > -0.5).all(-1, keepdims=True)),
    "BroadcastTo": ([X[:, :1], constant_tensor([2, 2, 3, 4])], np.broadcast_to(X[:, :1], (2, 2, 3, 4))),
    "Erf": ([X], np.vectorize(math.erf)(X).astype(np.float32)),
    "MatrixBandPart": ([X, np.int64(1), constant_tensor(-1)], np.triu(X, -1)),
}


@pytest.mark.parametrize("custom_code", CASES)
def test_custom_operator_matches_its_definition(custom_code):
    operands, expected = CASES[custom_code]
    options = {"format": "circle", "custom_options": flexbuffers.Dumps({"keep_dims": True})}
    assert_operator_returns(expected, f"CUSTOM:{custom_code}", operands, expected.dtype, **options)
