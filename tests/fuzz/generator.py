"""Generates random graphs of float and quantized operators, to test fusion, layouts and buffer reuse.

Each operator is evaluated when it is added, so that the generator can reject one whose output is constant or
which amplifies rounding errors.
"""

import math
from dataclasses import replace

import numpy as np

import circlet
from tests.fuzz.graphs import EvaluatedTensor, GraphOperator, RandomGraph
from tests.support import Q, constant_tensor, make_random_array, output_tensor

MAX_ELEMENTS = 60_000  # in one tensor
# Large graphs reach the planner's thresholds for batch tiling, prefetching and separate constant buffers.
LARGE_MAX_ELEMENTS = 1_500_000
MAX_MACS = 300_000_000  # in one operator, to bound the reference's run time
RELATIVE_NOISE = 1e-6  # models a few float32 roundings
MAX_PROPAGATED_NOISE = 2e-5  # a tenth of the tolerance
CHANNEL_COUNTS = (1, 2, 3, 4, 5, 7, 8, 12, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 80, 96, 130)
SPATIAL_SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 13, 14, 16, 17, 23, 32)
LARGE_SIZES = (64, 100, 129, 256, 513, 1024, 2050, 4096)


class RejectedCandidate(Exception):
    """The random choices do not make a useful operator. The generator discards them and retries."""


class GraphGenerator:
    """A random graph under construction, and the source of the random choices in recipes.py."""

    def __init__(self, seed, large=False):
        self.rng, self.large = np.random.default_rng(seed), large
        self.max_elements = LARGE_MAX_ELEMENTS if large else MAX_ELEMENTS
        self.operators, self.tensors = [], []

    def choose(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def choose_bool(self, probability):
        return self.rng.random() < probability

    def choose_int(self, low, high):
        """Both bounds are inclusive."""
        return int(self.rng.integers(low, high, endpoint=True))

    def choose_channel_count(self):
        return self.choose(*(LARGE_SIZES if self.large and self.choose_bool(0.4) else CHANNEL_COUNTS))

    def choose_quantization(self, dtype, rms):
        """Return a quantization for values of magnitude `rms`. Occasionally its scale is a poor match."""
        if dtype == "float32":
            return None
        limits, max_exponent = np.iinfo(dtype), 9 if self.choose_bool(0.08) else 1.5
        scale = 6 * rms / (limits.max - limits.min) * 2 ** self.rng.uniform(-max_exponent, max_exponent)
        if not 1e-12 < scale < 1e12:
            raise RejectedCandidate
        if self.choose_bool(0.15):  # powers of two put results on rounding ties
            scale = 2.0 ** round(math.log2(scale))
        midpoint = (limits.min + limits.max + 1) // 2
        zero_point = self.choose(
            limits.min, midpoint, midpoint + self.choose_int(-20, 20), self.choose_int(limits.min, limits.max)
        )
        return Q(scale, 0 if dtype == "int16" else zero_point)

    def make_values(self, shape, dtype):
        if math.prod(shape) > 4 * self.max_elements:
            raise RejectedCandidate
        return make_random_array(tuple(shape), dtype, self.rng)

    def make_input(self, shape, dtype, quantization=None):
        tensor = output_tensor(dtype, quantization or self.choose_quantization(dtype, 1), shape)
        return EvaluatedTensor(tensor, self.make_values(shape, dtype))

    def make_constant(self, shape, dtype, rms=1):
        values = self.make_values(shape, dtype)
        if dtype == "float32":
            values = values * np.float32(rms)
        return constant_tensor(values, self.choose_quantization(dtype, rms))

    def make_output(self, x, rms=None):
        """Return an output with the dtype of `x`, and its quantization unless `rms` requests a new one."""
        return output_tensor(
            x.dtype, x.quantization if rms is None else self.choose_quantization(x.dtype, rms)
        )

    def add_operator(self, name, operands, output_tensors, is_exact=True, **options):
        """Evaluate and append an operator. Return its output, or a list if `output_tensors` is a list.

        `is_exact` states that its float results are identical in every runtime, as those of one addition are.
        """
        is_list = isinstance(output_tensors, list)
        outputs = [
            EvaluatedTensor(tensor, None) for tensor in (output_tensors if is_list else [output_tensors])
        ]
        operator = GraphOperator(name, operands, outputs, options)
        builder, inputs = RandomGraph([operator], outputs).create_builder()
        limits = circlet.Limits(tensor_bytes=256 * self.max_elements)
        try:
            interpreter = circlet.load(builder.model(), "numpy", limits=limits)
        except circlet.ModelError, circlet.LimitError:
            raise RejectedCandidate from None
        for output, array in zip(outputs, interpreter.run(*(x.array for x in inputs)), strict=True):
            if not self._is_useful_output(array):
                raise RejectedCandidate
            output.tensor, output.array = replace(output.tensor, shape=array.shape), array
        is_exact = is_exact or outputs[0].dtype != "float32"
        if not is_exact or any(x.perturbed_array is not None for x in inputs):
            self._propagate_noise(interpreter, inputs, outputs, is_exact)
        self.operators.append(operator)
        self.tensors += outputs
        return outputs if is_list else outputs[0]

    def _is_useful_output(self, array):
        if not 0 < array.size <= self.max_elements:
            return False
        values = array.astype(np.float64)
        is_constant = array.size > 8 and np.ptp(values) == 0
        return not is_constant and np.abs(values).max() < 1e9

    def _propagate_noise(self, interpreter, inputs, outputs, is_exact):
        """Set each output's `perturbed_array`, and reject the operator if it amplifies rounding errors."""

        def perturb(array):
            return array * np.float32(1 + RELATIVE_NOISE * self.rng.standard_normal(array.shape))

        arrays = [x.array if x.perturbed_array is None else x.perturbed_array for x in inputs]
        is_quantized = any(tensor.quantization for tensor in interpreter.model.subgraphs[0].tensors)
        if not is_exact and not is_quantized:
            arrays = [perturb(array) if array.dtype == np.float32 else array for array in arrays]
        for output, array in zip(outputs, interpreter.run(*arrays), strict=True):
            if output.dtype != "float32":
                raise RejectedCandidate  # one ulp could change a rounding
            output.perturbed_array = array if is_exact else perturb(array)
            max_magnitude = np.abs(output.array).max()
            max_noise = np.abs(output.perturbed_array - output.array).max()
            if max_magnitude < 1e-4 or not max_noise <= MAX_PROPAGATED_NOISE * max_magnitude:
                raise RejectedCandidate

    def generate(self, recipes, operator_count):
        """Apply random recipes until the graph has `operator_count` operators, or the attempts run out."""
        self.tensors.append(self._make_first_input())
        for _ in range(10 * operator_count):
            if len(self.operators) >= operator_count:
                break
            previous_operator_count, previous_tensor_count = len(self.operators), len(self.tensors)
            recipe = self.choose(*recipes)
            try:
                recipe(self, self.tensors[-1] if self.choose_bool(0.7) else self.choose(*self.tensors))
            except RejectedCandidate:
                del self.operators[previous_operator_count:], self.tensors[previous_tensor_count:]
        consumed = {operand for operator in self.operators for operand in operator.operands}
        outputs = [x for x in self.tensors if x not in consumed or self.choose_bool(0.12)]
        return RandomGraph(self.operators, [outputs[index] for index in self.rng.permutation(len(outputs))])

    def _make_first_input(self):
        dtype = self.choose("float32", "float32", "int8", "int8", "int8", "uint8", "int16")
        batch_size = self.choose(1, 1, 1, 2, 3)
        shape = [
            batch_size,
            self.choose(*SPATIAL_SIZES),
            self.choose(*SPATIAL_SIZES),
            self.choose(*CHANNEL_COUNTS),
        ]
        if self.large:
            shape[0] = self.choose(1, 1, 1, 2, 5, 16)
            while math.prod(shape) < self.max_elements // 16:
                shape[self.choose_int(1, 3)] = self.choose(*LARGE_SIZES)
        while math.prod(shape) > self.max_elements // 3:
            shape[int(np.argmax(shape))] //= 2
        return self.make_input(shape, dtype)
