"""Random weights for the RNN and SVDF tests."""

from tests.support import (
    Q,
    constant_tensor,
    make_random_array,
)

# (weight dtype, asymmetric_quantize_inputs)
WEIGHT_MODES = [("float32", False), ("int8", False), ("int8", True), ("uint8", False)]


def make_weights(shape, dtype, seed):
    if dtype == "float32":
        return constant_tensor(make_random_array(shape, dtype, seed, -0.5, 0.5))
    return constant_tensor(
        make_random_array(shape, "int8", seed, -127, 127).view(dtype), Q(0.003 + seed / 9000)
    )
