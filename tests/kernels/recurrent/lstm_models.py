"""Builders of LSTM models with random weights.

A `variant` is a space-separated list of features: cifg, peephole, projection, norm (layer normalization),
diagonal (recurrent weights) and coarse (peephole weights with few levels, which cause rounding ties).
"""

import numpy as np

from tests.kernels.operands import variable_tensor
from tests.support import (
    Q,
    build_operator_model,
    constant_tensor,
    input_tensor,
    make_random_array,
    output_tensor,
)

SEQUENCE_LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
BATCH_SIZE, TIME_STEP_COUNT, FEATURE_COUNT, CELL_COUNT, PROJECTION_SIZE = 2, 5, 7, 20, 12
# precision: dtypes of (weight matrices, peephole weights, biases, layer normalization weights)
_WEIGHT_DTYPES = {
    "float": ("float32",) * 4,
    "dynamic_range": ("int8", "int8", "float32", "float32"),
    "int8": ("int8", "int16", "int32", "int16"),
    "int16": ("int8", "int16", "int64", "int16"),
}


class _OperandFactory:
    """Makes the operands of one LSTM direction. An operand that the variant omits is None."""

    def __init__(self, precision, variant, seed=0):
        self.rng, self.variant = np.random.default_rng(seed), variant
        self.matrix_dtype, self.peephole_dtype, self.bias_dtype, self.norm_dtype = _WEIGHT_DTYPES[precision]
        self.output_size = PROJECTION_SIZE if "projection" in variant else CELL_COUNT

    def make_weights(self):
        """Return operands 1 to 17: input, recurrent and peephole weights, biases, and the projection."""
        has_projection = "projection" in self.variant
        return [
            *self.make_input_weights(),
            *self._make_recurrent_weights(),
            *self._make_peephole_weights(),
            *self._make_gate_tensors((CELL_COUNT,), self.bias_dtype),
            self._make_tensor((self.output_size, CELL_COUNT), self.matrix_dtype) if has_projection else None,
            self._make_tensor((self.output_size,), self.bias_dtype) if has_projection else None,
        ]

    def make_input_weights(self, is_present=True):
        return self._make_gate_tensors((CELL_COUNT, FEATURE_COUNT), self.matrix_dtype, is_present=is_present)

    def make_norm_weights(self):
        return self._make_gate_tensors((CELL_COUNT,), self.norm_dtype, is_present="norm" in self.variant)

    def make_float_states(self):
        return [variable_tensor((BATCH_SIZE, self.output_size)), variable_tensor((BATCH_SIZE, CELL_COUNT))]

    def _make_recurrent_weights(self):
        if "diagonal" in self.variant:
            return self._make_gate_tensors((CELL_COUNT,), "float32")
        return self._make_gate_tensors((CELL_COUNT, self.output_size), self.matrix_dtype)

    def _make_peephole_weights(self):
        if "coarse" in self.variant:
            return [
                constant_tensor(make_random_array((CELL_COUNT,), "int16", self.rng, -9, 9), Q(0.07))
                for _ in range(3)
            ]
        return self._make_gate_tensors((CELL_COUNT,), self.peephole_dtype, 3, "peephole" in self.variant)

    def _make_gate_tensors(self, shape, dtype, gate_count=4, is_present=True):
        first_gate = 1 if "cifg" in self.variant else 0  # CIFG has no input gate
        return [
            self._make_tensor(shape, dtype) if is_present and gate >= first_gate else None
            for gate in range(gate_count)
        ]

    def _make_tensor(self, shape, dtype):
        if dtype == "float32":
            return constant_tensor(make_random_array(shape, dtype, self.rng, -0.5, 0.5))
        maximum = {"int8": 127, "int16": 32767}.get(dtype, 3000)
        scale = self.rng.uniform(0.3, 0.6) / maximum
        return constant_tensor(make_random_array(shape, dtype, self.rng, -maximum, maximum), Q(scale))


def _get_input_layout(name, time_major):
    """Return the input's shape, and the options that describe it."""
    if name == "LSTM":
        return (BATCH_SIZE, FEATURE_COUNT), {}
    leading_shape = (TIME_STEP_COUNT, BATCH_SIZE) if time_major else (BATCH_SIZE, TIME_STEP_COUNT)
    return (*leading_shape, FEATURE_COUNT), {"time_major": time_major}


def build_float_lstm(name, precision, variant, time_major=True, edit_operands=list, **options):
    """Return an LSTM with float inputs. `edit_operands` maps the valid operands to those of the model."""
    factory = _OperandFactory(precision, variant)
    shape, layout_options = _get_input_layout(name, time_major)
    operands = [
        make_random_array(shape),
        *factory.make_weights(),
        *factory.make_float_states(),
        *factory.make_norm_weights(),
    ]
    output = output_tensor("float32", shape=(*shape[:-1], factory.output_size))
    options = {"fused_activation_function": "TANH", **layout_options, **options}
    return build_operator_model(name, edit_operands(operands), output, **options)[0]


def build_integer_lstm(
    name, variant, time_major=True, dtype="int8", cell_scale=2.0**-11, intermediates=None, **options
):
    factory = _OperandFactory(dtype, variant)
    shape, layout_options = _get_input_layout(name, time_major)
    input_quantization = Q(0.021, -9) if dtype == "int8" else Q(0.00009)
    output_quantization = Q(0.0047, 5) if dtype == "int8" else Q(0.00003)
    operands = [
        input_tensor(make_random_array(shape, dtype), input_quantization),
        *factory.make_weights(),
        variable_tensor((BATCH_SIZE, factory.output_size), dtype, output_quantization),
        variable_tensor((BATCH_SIZE, CELL_COUNT), "int16", Q(cell_scale)),
        *factory.make_norm_weights(),
    ]
    if intermediates is None:
        gate_sums = [output_tensor("int16", Q(scale), [0]) for scale in (0.00021, 0.00017, 0.00031, 0.00025)]
        hidden_quantization = Q(0.0052, -7) if "projection" in variant else output_quantization
        intermediates = [*gate_sums, output_tensor(dtype, hidden_quantization, [0])]
    output = output_tensor(dtype, output_quantization, (*shape[:-1], factory.output_size))
    options = {"fused_activation_function": "TANH", **layout_options, **options}
    return build_operator_model(name, operands, output, intermediates=intermediates, **options)[0]


def build_bidirectional_lstm(precision, variant, auxiliary_input, merge_outputs, time_major):
    """`auxiliary_input` is None, "weighted", or "backward input" (unweighted, read by that direction)."""
    name = "BIDIRECTIONAL_SEQUENCE_LSTM"
    factories = [_OperandFactory(precision, variant, seed) for seed in (1, 2)]
    shape, layout_options = _get_input_layout(name, time_major)
    operands = [
        make_random_array(shape),
        *(tensor for factory in factories for tensor in factory.make_weights()),
        *(tensor for factory in factories for tensor in factory.make_float_states()),
        make_random_array(shape) if auxiliary_input else None,
        *(
            tensor
            for factory in factories
            for tensor in factory.make_input_weights(auxiliary_input == "weighted")
        ),
    ]
    options = {"merge_outputs": merge_outputs, "fused_activation_function": "TANH", **layout_options}
    return build_operator_model(name, operands, ["float32"] * (1 if merge_outputs else 2), **options)[0]
