"""CUMSUM."""

import numpy as np
import pytest

from tests.kernels.operands import ARRAY_4D
from tests.support import (
    Q,
    check_operator,
    constant_tensor,
    input_tensor,
    make_random_array,
    output_tensor,
)


@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
def test_cumsum_matches_reference(exclusive, reverse):
    options = {"exclusive": exclusive, "reverse": reverse}
    check_operator("CUMSUM", [ARRAY_4D, np.int32(-2)], **options)
    x = input_tensor(make_random_array((9, 6), "int8"), Q(0.1, 5))
    output = output_tensor("int8", Q(0.4, -7), (9, 6))
    check_operator("CUMSUM", [x, constant_tensor(1)], output, arithmetic="tflm", **options)
