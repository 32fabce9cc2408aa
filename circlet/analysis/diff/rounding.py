"""Decides which differing elements of an operator's output are explained by rounding."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from circlet.analysis.diff.error_model import get_epsilon, is_inexact
from circlet.analysis.diff.measurement import FindUnexplained
from circlet.analysis.diff.perturbation import UNPERTURBED, PerturbedExecutor
from circlet.analysis.diff.tensor_values import TensorValues
from circlet.analysis.extract import extract_operators
from circlet.errors import CircletError
from circlet.ir import Array
from circlet.schema import Model, Operator, Subgraph, Tensor, list_called_subgraphs

_TRIAL_COUNT = 8
_DISCONTINUOUS_TRIAL_COUNT = 32  # a value on a rounding boundary crosses it in half of the trials

_DISCONTINUOUS_OPERATORS = frozenset({
    "FLOOR", "CEIL", "ROUND", "FAKE_QUANT", "FLOOR_DIV", "FLOOR_MOD", "SIGN", "ATAN2",
    "CUSTOM:MaxPoolingWithArgmax2D", "CUSTOM:TFLite_Detection_PostProcess",
})  # fmt: skip


def iterate_operators(model: Model, operator_indices: Iterable[int]) -> Iterator[tuple[Subgraph, Operator]]:
    """Yield these operators of the main subgraph, then those of every subgraph that they call."""
    main_graph = model.subgraphs[0]
    queue = [(main_graph, main_graph.operators[index]) for index in operator_indices]
    visited_subgraphs: set[int] = set()
    for graph, operator in queue:
        yield graph, operator
        for subgraph_index in sorted(set(list_called_subgraphs(operator)) - visited_subgraphs):
            visited_subgraphs.add(subgraph_index)
            callee = model.subgraphs[subgraph_index]
            queue += [(callee, callee_operator) for callee_operator in callee.operators]


def has_rounding_boundary(model: Model, operator_indices: Iterable[int]) -> bool:
    """Return whether these operators, or those that they call, round, quantize or compare floats."""
    return any(
        _is_discontinuous(graph, operator) for graph, operator in iterate_operators(model, operator_indices)
    )


def _is_discontinuous(graph: Subgraph, operator: Operator) -> bool:
    inputs = [graph.tensors[index] for index in operator.inputs if index >= 0]
    float_inputs = [tensor for tensor in inputs if is_inexact(tensor.dtype)]
    if not float_inputs or list_called_subgraphs(operator) or operator.name in ("SHAPE", "RANK"):
        return False
    is_hybrid = any(tensor.quantization and tensor.dtype.kind in "iu" for tensor in inputs)
    input_epsilon = max(get_epsilon(tensor.dtype) for tensor in float_inputs)
    output_dtypes = (graph.tensors[index].dtype for index in operator.outputs)
    is_narrowing = any(not is_inexact(dtype) or get_epsilon(dtype) > input_epsilon for dtype in output_dtypes)
    return is_hybrid or is_narrowing or operator.name in _DISCONTINUOUS_OPERATORS


class RoundingAnalysis:
    """Creates, for each tensor of a model, the filter that separates rounding errors from faults."""

    def __init__(self, model: Model, arithmetic: str, carries_state: bool) -> None:
        self._model, self._graph = model, model.subgraphs[0]
        self._arithmetic, self._carries_state = arithmetic, carries_state
        self._trial_cache: dict[tuple[tuple[int, ...], bool], _PerturbationTrials] = {}
        self._active_trials: _PerturbationTrials | None = None  # only this one holds a sample's arrays

    def clear_sample(self) -> None:
        if self._active_trials:
            self._active_trials.clear_sample()
        self._active_trials = None

    def release_trials(self) -> None:
        """Free the programs of the trials, with their folded weights, except those that carry state."""
        self._trial_cache = {key: trials for key, trials in self._trial_cache.items() if key[1]}

    def prepare_segment(
        self, operator_indices: tuple[int, ...], inputs: Mapping[int, Array], tensor_index: int
    ) -> FindUnexplained | None:
        """Return the filter for a tensor computed from `inputs`, or None if the tensor must be exact."""
        if not self._may_have_rounding_error(operator_indices, tensor_index):
            return None
        carries_state = self._carries_state and any(
            tensor.is_variable for tensor in self._list_inputs(operator_indices)
        )
        if carries_state:  # the trials must see every sample, even if the filter is never called
            self._activate_trials(operator_indices, inputs, carries_state)
        return partial(self._find_unexplained, operator_indices, inputs, carries_state, tensor_index)

    def prepare_model(self, inputs: Mapping[int, Array], tensor_index: int) -> FindUnexplained | None:
        """Return the filter for an output tensor of the whole model, run from its initial state."""
        operator_indices = tuple(range(len(self._graph.operators)))
        if not self._may_have_rounding_error(operator_indices, tensor_index):
            return None
        return partial(self._find_unexplained, operator_indices, inputs, False, tensor_index)

    def reads_resource(self, operator_indices: tuple[int, ...]) -> bool:
        """Return whether the operators use a resource variable, whose current value the trials lack."""
        return any(tensor.type == "resource" for tensor in self._list_inputs(operator_indices))

    def _list_inputs(self, operator_indices: tuple[int, ...]) -> list[Tensor]:
        operators = iterate_operators(self._model, operator_indices)
        return [
            graph.tensors[index] for graph, operator in operators for index in operator.inputs if index >= 0
        ]

    def _may_have_rounding_error(self, operator_indices: tuple[int, ...], tensor_index: int) -> bool:
        """Return whether the tensor is a computed float, or is derived from an intermediate float."""
        if not operator_indices:
            return False
        if is_inexact(self._graph.tensors[tensor_index].dtype):
            return True
        operators = list(iterate_operators(self._model, operator_indices))
        return len(operators) > 1 and any(
            is_inexact(graph.tensors[index].dtype)
            for graph, operator in operators
            for index in operator.outputs
        )

    def _activate_trials(
        self, operator_indices: tuple[int, ...], inputs: Mapping[int, Array], carries_state: bool
    ) -> _PerturbationTrials:
        key = operator_indices, carries_state
        if key not in self._trial_cache:
            self._trial_cache[key] = _PerturbationTrials(
                self._model, operator_indices, self._arithmetic, carries_state
            )
        trials = self._trial_cache[key]
        if trials is not self._active_trials:
            self.clear_sample()
            self._active_trials = trials
            trials.start_sample(inputs)
        return trials

    def _find_unexplained(
        self,
        operator_indices: tuple[int, ...],
        inputs: Mapping[int, Array],
        carries_state: bool,
        tensor_index: int,
        element_indices: Array,
        excess: Array,
    ) -> Array:
        trials = self._activate_trials(operator_indices, inputs, carries_state)
        return trials.find_unexplained(tensor_index, element_indices, excess)


class _PerturbationTrials:
    """The perturbed runs of some operators of the main subgraph, each executed on first use.

    With `carries_state`, every trial runs on every sample, so that rounding errors accumulate in its state.
    """

    def __init__(
        self, model: Model, operator_indices: Sequence[int], arithmetic: str, carries_state: bool
    ) -> None:
        self._extracted = extract_operators(model, operator_indices)
        self._tensors = model.subgraphs[0].tensors
        self._executor = PerturbedExecutor(self._extracted.model, arithmetic)
        is_discontinuous = has_rounding_boundary(model, operator_indices)
        self._trial_count = _DISCONTINUOUS_TRIAL_COUNT if is_discontinuous else _TRIAL_COUNT
        self._carries_state = carries_state
        self._inputs: list[Array] = []
        self._states_by_trial: dict[int, dict[str, Array]] = {}
        self._outputs_by_trial: dict[int, dict[int, Array]] = {}

    def start_sample(self, arrays: Mapping[int, Array]) -> None:
        """Take the operators' inputs from `arrays`, by tensor index."""
        self._inputs = [arrays[index] for index in self._extracted.source_inputs]
        if self._carries_state:
            for trial in range(self._trial_count + 1):
                self._run_trial(trial)

    def clear_sample(self) -> None:
        self._inputs, self._outputs_by_trial = [], {}

    def _run_trial(self, trial: int) -> dict[int, Array]:
        """Return the outputs by tensor index, or {} if the trial fails, as on an index out of range."""
        if trial in self._outputs_by_trial:
            return self._outputs_by_trial[trial]
        results: dict[int, Array] = {}
        with suppress(CircletError):
            outputs, state = self._executor.run_trial(
                trial, self._inputs, self._states_by_trial.get(trial, {})
            )
            results = dict(zip(self._extracted.source_outputs, outputs, strict=True))
            if self._carries_state:
                self._states_by_trial[trial] = state
        if self._carries_state or len(results) != 1:  # a single output is requested only once
            self._outputs_by_trial[trial] = results
        return results

    def find_unexplained(self, tensor_index: int, element_indices: Array, excess: Array) -> Array:
        """Return the flat `element_indices` at which rounding cannot change the tensor by `excess`.

        An infinite `excess` represents a NaN or an infinity on one side only.
        """
        unperturbed_output = self._run_trial(UNPERTURBED).get(tensor_index)
        if unperturbed_output is None:
            return element_indices

        def select_elements(array: Array) -> Array:
            if array.dtype.kind == "f":  # avoids a float64 copy of the whole array
                return array.flat[element_indices].astype(np.float64)
            return TensorValues(array, self._tensors[tensor_index]).dequantize().ravel()[element_indices]

        baseline, shape = select_elements(unperturbed_output), unperturbed_output.shape
        del unperturbed_output
        deviations = np.zeros((1, element_indices.size))  # one row for each trial
        for trial in range(1, self._trial_count + 1):
            output = self._run_trial(trial).get(tensor_index)
            if output is None or output.shape != shape:
                continue
            values = select_elements(output)
            del output  # otherwise it would stay alive during the next trial
            deviation = np.nan_to_num(values - baseline, nan=0, posinf=0, neginf=0)
            deviations = np.vstack([deviations, deviation])
            # The spread needs a sort, so it is recomputed only when the trial number is a power of two.
            allowed_error = _estimate_spread(deviations) if trial.bit_count() == 1 else np.abs(deviation)
            explains_overflow = np.isinf(excess) & (np.isfinite(values) != np.isfinite(baseline))
            is_unexplained = (excess > allowed_error) & ~explains_overflow
            element_indices, excess = element_indices[is_unexplained], excess[is_unexplained]
            baseline, deviations = baseline[is_unexplained], deviations[:, is_unexplained]
            if not element_indices.size:
                break
        return element_indices


def _estimate_spread(deviations: Array) -> Array:
    """Return each column's largest deviation, plus a margin for the values that the trials missed.

    The margin excludes the widest gap, so it is 0 for an element that only alternates between two values.
    """
    gaps = np.diff(np.sort(deviations, axis=0), axis=0)
    return np.abs(deviations).max(axis=0) + 2 * (gaps.sum(axis=0) - gaps.max(axis=0))
