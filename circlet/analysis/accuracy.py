"""Accumulates top-k accuracy and a confusion matrix from class scores."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from circlet.analysis.executor import SampleResult
from circlet.errors import InputError
from circlet.io.labels import Labels
from circlet.ir import Array

_MAX_RECORDED_FAILURES = 100
_MAX_FULL_MATRIX_CLASSES = 2048
_NAME_SUFFIX_LENGTH = 30  # error messages may truncate a sample's name on the left


@dataclass(frozen=True)
class SampleFailure:
    sample: str
    error: str


@dataclass(frozen=True)
class Evaluation:
    samples: int  # the number that were scored
    top1: float
    top5: float
    top1_count: int
    top5_count: int
    classes: list[int]  # the axes of `confusion`; above 2,048 classes, only those that occurred
    labels: list[str]
    confusion: Array  # [true, predicted]
    failed: int
    failures: list[SampleFailure]  # the first 100
    notes: list[str]


class AccuracyAccumulator:
    def __init__(self) -> None:
        self._confusion_counts: Counter[tuple[int, int]] = Counter()  # keyed by (true, predicted)
        self._top5_count = 0
        self._failure_count = 0
        self._failures: list[SampleFailure] = []

    def add_batch(self, batch: Sequence[SampleResult[Array]]) -> None:
        """Add samples whose result is a score vector. A sample with an error or a NaN counts as failed."""
        scored = []
        for sample in batch:
            if sample.error is None:
                scored.append(sample)
            else:
                self._add_failure(sample.name, sample.error)
        if not scored:
            return
        scores = np.array([sample.result for sample in scored], np.float64)
        true_classes = np.array([sample.label for sample in scored])
        has_nan = np.isnan(scores).any(axis=1)
        for row in np.flatnonzero(has_nan):
            self._add_failure(scored[row].name, "the scores contain a NaN")
        scores, true_classes = scores[~has_nan], true_classes[~has_nan, None]
        # Ties rank the lower class index first, as argmax does.
        true_scores = np.take_along_axis(scores, true_classes, axis=1)
        has_lower_index = np.arange(scores.shape[1]) < true_classes
        ranks = ((scores > true_scores) | ((scores == true_scores) & has_lower_index)).sum(axis=1)
        self._top5_count += int((ranks < 5).sum())
        predicted_classes = scores.argmax(axis=1)
        self._confusion_counts.update(
            zip(true_classes[:, 0].tolist(), predicted_classes.tolist(), strict=True)
        )

    def _add_failure(self, name: str, error: str) -> None:
        self._failure_count += 1
        if len(self._failures) < _MAX_RECORDED_FAILURES:
            mentions_sample = name[-_NAME_SUFFIX_LENGTH:] in error
            self._failures.append(SampleFailure(name, error if mentions_sample else f"{name}: {error}"))

    def build_evaluation(self, class_count: int, labels: Labels, notes: list[str]) -> Evaluation:
        sample_count = self._confusion_counts.total()
        if not sample_count:
            raise InputError(
                f"none of the {self._failure_count:,} samples could be scored; {self._failures[0].error}"
            )
        if class_count <= _MAX_FULL_MATRIX_CLASSES:
            classes = list(range(class_count))
        else:
            classes = sorted({class_index for pair in self._confusion_counts for class_index in pair})
        matrix_indices = {class_index: matrix_index for matrix_index, class_index in enumerate(classes)}
        confusion = np.zeros((len(classes), len(classes)), np.int64)
        for (true, predicted), count in self._confusion_counts.items():
            confusion[matrix_indices[true], matrix_indices[predicted]] = count
        top1_count = int(confusion.trace())
        return Evaluation(
            samples=sample_count,
            top1=top1_count / sample_count,
            top5=self._top5_count / sample_count,
            top1_count=top1_count,
            top5_count=self._top5_count,
            classes=classes,
            labels=[labels[class_index] if labels else "" for class_index in classes],
            confusion=confusion,
            failed=self._failure_count,
            failures=self._failures,
            notes=notes,
        )
