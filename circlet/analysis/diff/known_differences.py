"""Recognizes the deliberate differences from other runtimes that docs/operators.md lists."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from circlet.analysis.diff.tensor_values import TensorValues
from circlet.errors import ModelError
from circlet.ir import Array
from circlet.schema import Operator, Subgraph, Tensor

_LITERT_RUNTIMES = ("reference", "optimized", "xnnpack")  # each falls back to the previous one's kernels
_PACKED_TYPES = ("int4", "uint4", "int2")
_COMPARISON_OPERATORS = "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL"


@dataclass(frozen=True)
class Divergence:
    """An operator, and the tensors of one sample in which its result differs or the other runtime crashed."""

    graph: Subgraph
    operator: Operator
    # The traced arrays, by tensor index.
    inputs: Mapping[int, Array]
    our_outputs: Mapping[int, Array]
    their_outputs: Mapping[int, Array]  # empty after a crash

    def get_input_tensor(self, input_index: int) -> Tensor:
        return self.graph.tensors[self.operator.inputs[input_index]]

    def get_input(self, input_index: int) -> Array:
        """Return the values of an input. Raise a KeyError if it is neither constant nor traced."""
        data = self.get_input_tensor(input_index).data
        return self.inputs[self.operator.inputs[input_index]] if data is None else data

    def get_outputs(self, output_index: int = 0) -> tuple[Array, Array]:
        """Return our output and theirs. Raise a KeyError if either was not traced."""
        tensor_index = self.operator.outputs[output_index]
        return self.our_outputs[tensor_index], self.their_outputs[tensor_index]

    def list_input_tensors(self) -> list[Tensor]:
        return [self.graph.tensors[index] for index in self.operator.inputs if index >= 0]

    def differs_only_at(self, mask: Array, output_index: int = 0) -> bool:
        """Return whether the outputs are equal wherever `mask` is false."""
        ours, theirs = self.get_outputs(output_index)
        return ours.shape == theirs.shape and bool(np.all((ours == theirs) | mask))


def _returns_zeros(divergence: Divergence) -> bool:
    index = divergence.operator.outputs[0]
    theirs = divergence.their_outputs.get(index, np.zeros(0))
    return not theirs.any() or not TensorValues(theirs, divergence.graph.tensors[index]).dequantize().any()


def _differs_in_rows_with_nan(divergence: Divergence) -> bool:
    return divergence.differs_only_at(
        np.isnan(divergence.get_input(0)).any(axis=divergence.get_input(1).item())
    )


def _returns_zeros_for_column_scales(divergence: Divergence) -> bool:
    quantization = divergence.get_input_tensor(1).quantization
    return quantization is not None and quantization.scales.size > 1 and _returns_zeros(divergence)


def _returns_zeros_for_unscaled_integers(divergence: Divergence) -> bool:
    tensor = divergence.get_input_tensor(0)
    return (
        tensor.type in ("int8", "uint8", "int16")
        and tensor.quantization is None
        and _returns_zeros(divergence)
    )


def _has_large_comparison_scale(divergence: Divergence) -> bool:
    return any(
        tensor.type in ("int8", "uint8") and (tensor.quantization is None or tensor.scale >= 1)
        for tensor in divergence.list_input_tensors()
    )


def _merges_batch_major_outputs(divergence: Divergence) -> bool:
    options = divergence.operator.options
    return options.merge_outputs and not options.time_major and len(divergence.get_input(0)) > 1


def _is_affected_bidirectional_rnn(divergence: Divergence) -> bool:
    if divergence.operator.options.time_major:
        return divergence.get_input_tensor(1).dtype.kind in "iu"
    return divergence.operator.inputs[9] >= 0 and divergence.operator.inputs[10] < 0


def _exceeds_int32(unclamped_output: Array, divergence: Divergence) -> bool:
    zero_point = abs(divergence.graph.tensors[divergence.operator.outputs[0]].zero_point)
    return divergence.differs_only_at(~(np.abs(unclamped_output) < 2**31 - zero_point))


def _compute_unclamped_output(
    divergence: Divergence, function: Callable[[Array], Array] = np.asarray
) -> Array:
    """Return `function` of the first input, divided by the output's scale."""
    real = TensorValues(divergence.get_input(0), divergence.get_input_tensor(0)).dequantize()
    return function(real) / divergence.graph.tensors[divergence.operator.outputs[0]].scale


def _differs_past_last_pixel(divergence: Divergence) -> bool:
    """Return whether only the outputs differ whose source coordinate is past the last input pixel.

    The reference's integer kernels round the coordinate stride to 10 fraction bits, so it can overrun.
    """
    image, (ours, _), options = divergence.get_input(0), divergence.get_outputs(), divergence.operator.options
    overrun_masks = []
    for input_size, output_size in zip(image.shape[1:3], ours.shape[1:3], strict=True):
        corner_count = int(options.align_corners and output_size > 1)
        stride = round(1024 * (input_size - corner_count) / (output_size - corner_count))
        offset = stride // 2 - 512 if options.half_pixel_centers else 0
        overrun_masks.append(np.arange(output_size) * stride + offset >= 1024 * input_size)
    row_mask, column_mask = overrun_masks
    return image.dtype.kind == "i" and divergence.differs_only_at(
        row_mask[:, None, None] | column_mask[:, None]
    )


def _has_invalid_shift(divergence: Divergence) -> bool:
    amount = divergence.get_input(1)
    return divergence.differs_only_at((amount < 0) | (amount >= 8 * amount.itemsize))


def _has_empty_ellipsis(divergence: Divergence) -> bool:
    options = divergence.operator.options
    consumed_axes = divergence.get_input(1).size - 1 - options.new_axis_mask.bit_count()
    return bool(options.ellipsis_mask) and consumed_axes == divergence.get_input(0).ndim


def _differs_past_last_detection(divergence: Divergence) -> bool:
    our_count, their_count = divergence.get_outputs(3)
    count = int(our_count.flat[0])
    return np.array_equal(our_count, their_count) and all(
        np.allclose(ours[:, :count], theirs[:, :count], atol=1e-6)
        for ours, theirs in map(divergence.get_outputs, range(3))
    )


def _has_tied_classes(divergence: Divergence) -> bool:
    scores, their_scores = divergence.get_outputs(2)
    boxes, their_boxes = divergence.get_outputs(0)
    is_tied = (scores[..., None] == scores[:, None]).sum(-1) > 1
    same_detections = np.array_equal(scores, their_scores) and np.allclose(boxes, their_boxes, atol=1e-6)
    return same_detections and divergence.differs_only_at(is_tied, 1)


class _KnownDifference(NamedTuple):
    operator_names: str  # separated by spaces
    description: str
    applies: Callable[[Divergence], object]
    runtimes: tuple[str, ...] = _LITERT_RUNTIMES


_KNOWN_DIFFERENCES = (
    _KnownDifference(
        "ARG_MAX ARG_MIN",
        "the reference can return a wrong index for a row with a NaN, and circlet skips every NaN",
        _differs_in_rows_with_nan,
    ),
    _KnownDifference(
        "ATAN2 STABLEHLO_SHIFT_LEFT",
        "the reference assumes equal shapes, and circlet broadcasts",
        lambda divergence: divergence.get_input(0).shape != divergence.get_input(1).shape,
    ),
    _KnownDifference(
        "BATCH_MATMUL",
        "the reference returns zeros for integer weights with a scale for each column",
        _returns_zeros_for_column_scales,
    ),
    _KnownDifference(
        "BIDIRECTIONAL_SEQUENCE_LSTM",
        "the reference misreads its state when it merges batch-major outputs",
        _merges_batch_major_outputs,
    ),
    _KnownDifference(
        "BIDIRECTIONAL_SEQUENCE_RNN",
        "the reference repeats a hybrid time-major sequence, and ignores a batch-major backward input",
        _is_affected_bidirectional_rnn,
    ),
    _KnownDifference(
        "BROADCAST_TO DILATE HASHTABLE_LOOKUP STABLEHLO_PAD MATRIX_DIAG MATRIX_SET_DIAG",
        "the reference reads a 4-bit or 2-bit value as a byte",
        lambda divergence: any(tensor.type in _PACKED_TYPES for tensor in divergence.list_input_tensors()),
    ),
    _KnownDifference(
        "CONV_2D DEPTHWISE_CONV_2D",
        "the reference reads float16 weights as float32, and int16 weights as int8",
        lambda divergence: (
            divergence.get_input_tensor(1).type == "int16"
            or (divergence.get_input_tensor(0).type, divergence.get_input_tensor(1).type)
            == ("float32", "float16")
        ),
    ),
    _KnownDifference(
        "EMBEDDING_LOOKUP_SPARSE",
        "the reference requires sorted indices",
        lambda divergence: divergence.get_input(1).tolist() != sorted(divergence.get_input(1).tolist()),
    ),
    _KnownDifference(
        _COMPARISON_OPERATORS,
        "the reference cannot compare 8-bit values with no scale, or a scale of 1 or more",
        _has_large_comparison_scale,
    ),
    _KnownDifference(
        "CONV_2D DEPTHWISE_CONV_2D CONV_3D CONV_3D_TRANSPOSE TRANSPOSE_CONV FULLY_CONNECTED "
        "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D ADD SUB MUL DIV",
        "the reference ignores a fused TANH or SIGN_BIT, and circlet applies it",
        lambda divergence: (
            divergence.operator.options.get("fused_activation_function") in ("TANH", "SIGN_BIT")
        ),
    ),
    _KnownDifference(
        "GATHER",
        "the reference copies int4 rows as whole bytes, which is wrong for odd lengths",
        lambda divergence: (
            divergence.get_input_tensor(0).type in _PACKED_TYPES
            and np.prod(divergence.get_input_tensor(0).shape[divergence.operator.options.axis :][1:]) % 2
        ),
    ),
    _KnownDifference(
        "LSTM UNIDIRECTIONAL_SEQUENCE_LSTM",
        "the reference leaves stale scratch values when there is no activation",
        lambda divergence: divergence.operator.options.fused_activation_function == "NONE",
    ),
    _KnownDifference(
        "LSTM UNIDIRECTIONAL_SEQUENCE_LSTM",
        "with sparse hybrid weights, the reference scales the state by the input's scale",
        lambda divergence: any(
            tensor.sparsity and tensor.quantization for tensor in divergence.list_input_tensors()
        ),
    ),
    _KnownDifference(
        "MATRIX_DIAG MATRIX_SET_DIAG",
        "the reference reads this type as float32",
        lambda divergence: (
            divergence.get_input_tensor(0).type not in ("float32", "int8", "int16", "int32", "int64", "uint8")
        ),
    ),
    _KnownDifference(
        "MUL DIV MEAN SUM",
        "the reference returns zeros for narrow integers with no scale",
        _returns_zeros_for_unscaled_integers,
    ),
    _KnownDifference(
        "POW",
        "int32 overflow is undefined in the reference, and wraps in circlet",
        lambda divergence: (
            divergence.get_input_tensor(0).type == "int32"
            and divergence.differs_only_at(
                np.abs(divergence.get_input(0) * 1.0) ** divergence.get_input(1) >= 2**31
            )
        ),
    ),
    _KnownDifference(
        "PRELU",
        "the reference reads int16 slopes as int8",
        lambda divergence: divergence.get_input_tensor(1).type == "int16",
    ),
    _KnownDifference(
        "QUANTIZE",
        "the reference maps infinities and floats beyond int32 to the minimum value, and circlet saturates",
        lambda divergence: _exceeds_int32(_compute_unclamped_output(divergence), divergence),
    ),
    _KnownDifference(
        "RESIZE_BILINEAR",
        "the reference's rounded stride overruns the last row or column, and circlet clamps to the edge",
        _differs_past_last_pixel,
    ),
    _KnownDifference(
        "SOFTMAX",
        "the reference aborts on an 8-bit row whose exponentials sum to 512 or more",
        lambda divergence: (
            not divergence.their_outputs
            and divergence.get_input(0).itemsize == 1
            and divergence.get_input(0).shape[-1] >= 512
        ),
    ),
    _KnownDifference(
        "SQRT",
        "the reference converts a result beyond 2^31 steps to the minimum value, and circlet saturates",
        lambda divergence: _exceeds_int32(_compute_unclamped_output(divergence, np.sqrt), divergence),
    ),
    _KnownDifference(
        "STABLEHLO_SHIFT_LEFT",
        "the reference is CPU-dependent for a negative or oversized shift, and circlet returns 0",
        _has_invalid_shift,
    ),
    _KnownDifference(
        "STRIDED_SLICE", "the reference makes an ellipsis cover at least one axis", _has_empty_ellipsis
    ),
    _KnownDifference(
        "SVDF",
        "the reference mishandles int8 state, and circlet follows tflite-micro",
        lambda divergence: divergence.get_input_tensor(4).type == "int8",
    ),
    _KnownDifference(
        "CUSTOM:TFLite_Detection_PostProcess",
        "the reference leaves the slots past the last detection unwritten, and circlet zeroes them",
        _differs_past_last_detection,
        (*_LITERT_RUNTIMES, "tflm"),
    ),
    _KnownDifference(
        "CUSTOM:TFLite_Detection_PostProcess",
        "circlet orders a detection's classes with equal scores by ascending class index",
        _has_tied_classes,
        (*_LITERT_RUNTIMES, "tflm"),
    ),
    _KnownDifference(
        "CUSTOM:SignalEnergy",
        "tflite-micro leaves the bins outside its range unwritten, and circlet zeroes them",
        lambda divergence: divergence.differs_only_at(divergence.get_outputs()[0] == 0),
        ("tflm",),
    ),
)


def find_known_difference(divergence: Divergence, runtime: str) -> str | None:
    """Return the description of the listed difference from `runtime` that explains `divergence`, if any."""
    for rule in _KNOWN_DIFFERENCES:
        if runtime in rule.runtimes and divergence.operator.name in rule.operator_names.split():
            # A rule does not apply if it needs a tensor, an operand or a scale that is not available.
            with suppress(LookupError, ModelError), np.errstate(all="ignore"):
                if rule.applies(divergence):
                    return rule.description
    return None


_REJECTED_OPERANDS = {
    "CONCATENATION": "int8 inputs with different quantization parameters",
    "CONV_2D": "a missing bias, and a zero point on int8 weights",
    "EMBEDDING_LOOKUP": "a zero point on a table that it dequantizes to float32",
    "FLOOR_DIV": "a float divisor of 0",
    "FULLY_CONNECTED": "blockwise weights that have no block_shape",
    "RFFT2D": "lengths that are not powers of two",
    "SEGMENT_SUM": "non-consecutive segment IDs",
    "TFLite_Detection_PostProcess": "int8 inputs",
    **dict.fromkeys(
        ("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"), "int16 inputs, and int8 inputs without intermediates"
    ),
    **dict.fromkeys(
        ("SOFTMAX", "LOG_SOFTMAX", "LOGISTIC", "TANH", "L2_NORMALIZATION"),
        "most output quantization parameters",
    ),
}


def describe_known_rejection(message: str) -> str | None:
    """Describe what the reference rejects in the operator that LiteRT's error `message` names, if known."""
    match = re.search(r"Node number \d+ \((\w+)\) failed", message)
    if match is None or (name := match[1]) not in _REJECTED_OPERANDS:
        return None
    return f"as docs/operators.md lists, the reference's {name} rejects {_REJECTED_OPERANDS[name]}"
