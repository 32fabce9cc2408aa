"""CONV_3D and CONV_3D_TRANSPOSE."""

import pytest

import circlet
from circlet.errors import ModelError
from tests.support import build_operator_model, check_operator, constant_tensor, make_random_array

INPUT_SHAPE = (2, 7, 6, 8, 3)


def make_window_options(strides, dilations):
    options = {f"stride_{axis}": stride for axis, stride in zip("dhw", strides, strict=True)}
    return options | {
        f"dilation_{axis}_factor": dilation for axis, dilation in zip("dhw", dilations, strict=True)
    }


@pytest.mark.parametrize(
    ("kernel_size", "strides", "dilations"),
    [((1, 2, 2), (1, 1, 1), (1, 1, 1)), ((3, 2, 3), (2, 1, 3), (1, 1, 1)), ((2, 3, 2), (3, 2, 1), (2, 2, 3))],
)
@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_conv_3d_and_its_transpose_match_reference(kernel_size, strides, dilations, padding):
    options = {"padding": padding, **make_window_options(strides, dilations)}
    weights = constant_tensor(make_random_array((*kernel_size, 3, 4)))
    operands = [make_random_array(INPUT_SHAPE), weights, constant_tensor(make_random_array((4,)))]
    [y] = check_operator("CONV_3D", operands, fused_activation_function="RELU", **options)
    check_operator(
        "CONV_3D_TRANSPOSE",
        [constant_tensor(INPUT_SHAPE), weights, y, constant_tensor(make_random_array((3,)))],
        **options,
    )


def test_conv_3d_transpose_rejects_inconsistent_output_shape():
    operands = [
        constant_tensor((2, 7, 6, 9, 3)),
        constant_tensor(make_random_array((1, 1, 1, 3, 3))),
        make_random_array(INPUT_SHAPE),
    ]
    model, inputs = build_operator_model(
        "CONV_3D_TRANSPOSE", operands, **make_window_options((1, 1, 1), (1, 1, 1))
    )
    with pytest.raises(ModelError, match="output_shape"):
        circlet.load(model, engine="numpy").run(*inputs)
