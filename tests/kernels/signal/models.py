"""Builds and checks single-operator models for tflite-micro's signal library."""

from flatbuffers import flexbuffers

from tests.support import (
    assert_matches_reference,
    build_operator_model,
    output_tensor,
)

TFLITE_TYPE_CODES = {"float32": 0, "int32": 2, "int16": 7}  # the values of the option "T"


def build_signal_model(name, operands, output_types, **options):
    """Return the model and its inputs. `output_types` holds a (dtype, shape) pair for each output."""
    outputs = [output_tensor(dtype, shape=shape) for dtype, shape in output_types]
    return build_operator_model(
        f"CUSTOM:Signal{name}", operands, outputs, custom_options=flexbuffers.Dumps(options)
    )


def check_signal_operator(name, operands, output_types, **options):
    model, inputs = build_signal_model(name, operands, output_types, **options)
    assert_matches_reference(model, inputs, "tflm")
