"""Measures how real values are distributed over the representable range of a quantized tensor."""

from dataclasses import dataclass, replace

import numpy as np

from circlet.analysis.diff.measurement import compute_dot_product
from circlet.analysis.diff.tensor_values import TensorValues
from circlet.ir import Array
from circlet.kernels.quantization.affine import get_quantized_range

_BIN_COUNT = 32


@dataclass(frozen=True)
class RangeCoverage:
    """A histogram of real values over a quantized range, which merges over any number of samples."""

    range_min: float
    range_max: float
    scale: float
    counts: Array  # values below the range, in each of _BIN_COUNT equal bins, and above the range
    observed_min: float
    observed_max: float
    squared_clipping_error: float  # the sum of the values' squared distances from the range

    def __add__(self, other: RangeCoverage) -> RangeCoverage:
        return replace(
            self,
            counts=self.counts + other.counts,
            observed_min=min(self.observed_min, other.observed_min),
            observed_max=max(self.observed_max, other.observed_max),
            squared_clipping_error=self.squared_clipping_error + other.squared_clipping_error,
        )

    @property
    def saturated_fraction(self) -> float:
        """The fraction of the values that are outside the range."""
        return float(self.counts[0] + self.counts[-1]) / max(int(self.counts.sum()), 1)


def measure_range_coverage(values: TensorValues, quantized: TensorValues) -> RangeCoverage | None:
    """Bin the finite `values` over the range of `quantized`. Return None unless it has a single scale."""
    parameters = quantized.scale_and_zero_point
    if parameters is None or np.ndim(parameters[0]):
        return None
    scale, zero_point = parameters
    quantized_min, quantized_max = get_quantized_range(quantized.tensor)
    range_min, range_max = (quantized_min - zero_point) * scale, (quantized_max - zero_point) * scale
    reals = values.dequantize()
    reals = reals[np.isfinite(reals)]

    step_count = quantized_max - quantized_min
    normalized = (reals / scale + (zero_point - quantized_min)) / step_count  # the range maps to [0, 1]
    # A value within one step of the range counts as rounded, not clipped: a softmax stores 1.0 as 255/256.
    margin = 1.001 / step_count
    bin_indices = np.clip(normalized * _BIN_COUNT, 0, _BIN_COUNT - 1).astype(np.intp) + 1
    bin_indices += (normalized > 1 + margin).astype(np.intp) - (normalized < -margin)
    clipping_error = reals - np.clip(reals, range_min - scale, range_max + scale)
    return RangeCoverage(
        range_min,
        range_max,
        scale,
        counts=np.bincount(bin_indices, minlength=_BIN_COUNT + 2),
        observed_min=float(reals.min(initial=np.inf)),
        observed_max=float(reals.max(initial=-np.inf)),
        squared_clipping_error=compute_dot_product(clipping_error, clipping_error),
    )
