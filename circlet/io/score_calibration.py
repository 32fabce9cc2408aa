"""Per-class sigmoid score calibration, as specified by TFLite metadata's ScoreCalibrationOptions."""

from dataclasses import dataclass

import numpy as np

from circlet.errors import ModelError
from circlet.ir import Array

_IDENTITY, _LOG, _INVERSE_LOGISTIC = range(3)  # ScoreTransformationType
_MIN_LOG_ARGUMENT = 1e-16


@dataclass(frozen=True, eq=False)
class Calibration:
    """score -> scale * sigmoid(slope * transform(score) + offset), or `default_score` below min_score."""

    parameters: Array  # float32 [classes, (scale, slope, offset, min_score)]; NaN where omitted
    transformation: int
    default_score: float

    @classmethod
    def parse(cls, data: bytes, transformation: int, default_score: float) -> Calibration:
        """Parse a calibration file, which has one line of 0, 3 or 4 numbers for each class."""
        if transformation not in (_IDENTITY, _LOG, _INVERSE_LOGISTIC):
            raise ModelError(f"unknown score_transformation={transformation}")
        lines = data.split(b"\n")
        parameters = np.full((len(lines), 4), np.nan, np.float32)
        for index, line in enumerate(lines):
            if not line.strip():
                continue
            try:
                numbers = [float(cell) for cell in line.split(b",")]
            except ValueError:
                numbers = []
            if len(numbers) not in (3, 4) or not numbers[0] >= 0:
                raise ModelError(
                    f"line {index + 1}: expected scale >= 0, slope, offset and an optional min_score"
                )
            with np.errstate(over="ignore"):
                parameters[index, : len(numbers)] = numbers
        return cls(parameters, transformation, default_score)

    def calibrate_vectors(self, scores: Array) -> Array:
        """Calibrate `scores`, whose last axis is the class."""
        class_count, line_count = scores.shape[-1], len(self.parameters)
        if line_count < class_count or not np.isnan(self.parameters[class_count:]).all():
            raise ModelError(
                f"the score calibration has {line_count:,} lines for {class_count:,} classes; "
                "pass --no-calibration to use the raw scores"
            )
        return self.calibrate_scores(scores, np.arange(class_count))

    def calibrate_scores(self, scores: Array, class_indices: Array) -> Array:
        """Calibrate each score with the parameters of its class. An unlisted class gets `default_score`."""
        is_listed = (class_indices >= 0) & (class_indices < len(self.parameters))
        rows = self.parameters[np.where(is_listed, class_indices, 0).astype(np.intp)]
        scale, slope, offset, min_score = np.moveaxis(rows, -1, 0)
        transformed = scores.astype(np.float64)
        with np.errstate(all="ignore"):
            if self.transformation == _LOG:
                transformed = _compute_log(transformed)
            elif self.transformation == _INVERSE_LOGISTIC:
                transformed = _compute_log(transformed) - _compute_log(1 - transformed)
            calibrated = scale / (1 + np.exp(-(slope * transformed + offset)))
        uses_default = (~is_listed | np.isnan(scale) | (scores < min_score)) & ~np.isnan(scores)
        return np.where(uses_default, self.default_score, calibrated)


def _compute_log(values: Array) -> Array:
    """Return log(values), point-reflected below _MIN_LOG_ARGUMENT so that it stays finite and monotonic."""
    reflected = 2 * np.log(_MIN_LOG_ARGUMENT) - np.log(2 * _MIN_LOG_ARGUMENT - values)
    return np.where(values < _MIN_LOG_ARGUMENT, reflected, np.log(values))
