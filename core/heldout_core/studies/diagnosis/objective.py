"""What a diagnosis judges by: the run's metric, with the diagnosed model's class weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import numpy as np
from scipy.special import stdtrit

from heldout_core.arrays import Floats, Ints, get_output_shape
from heldout_core.evaluation.intervals import IntervalEstimator, Z
from heldout_core.evaluation.metrics import (
    Scorer,
    compute_row_scores,
    convert_score_or_error,
    list_metrics,
)
from heldout_core.evaluation.thresholds import ThresholdRule
from heldout_core.fitting.fit import Fit
from heldout_core.fitting.predictions import Predictions
from heldout_core.schema import Row
from heldout_core.studies.averaging import estimate_mean_over_units
from heldout_core.studies.study import StudyInputs

CLASS_WEIGHTED_LOSS = "class_weighted_loss"
# Each of these metrics has an error that is proportional to this power of a mean over rows.
ROW_MEAN_POWERS = {"loss": 1, "rmse": 0.5, "r2": 1, "mae": 1}
# An interval wider than a factor of a million each way is reported as unbounded.
MAX_LOG_HALF_WIDTH = math.log(1e6)


@dataclass(frozen=True)
class HeldOutScores:
    """One model's results on the scored rows. Repeated fits are averaged."""

    predictions: Predictions
    row_errors: Floats
    """(scored rows,): the absolute errors if the metric is `mae`, and otherwise the losses."""
    scores: Row
    """By column name, such as `validation_loss`."""
    threshold: float | None = None


@dataclass(frozen=True)
class ErrorEstimate:
    """A loss, or 1 minus a score, with its interval. None of them is negative."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Objective:
    metric: str
    inputs: StudyInputs
    class_weights: Floats | None = None
    """(classes,). They apply to the loss, which is what the diagnosed model minimizes."""

    @property
    def is_class_weighted(self) -> bool:
        return self.metric == "loss" and self.class_weights is not None

    @property
    def column(self) -> str:
        return CLASS_WEIGHTED_LOSS if self.is_class_weighted else f"validation_{self.metric}"

    def convert_score(self, value: float) -> float:
        """Convert a score to an error, or an error to a score."""
        return convert_score_or_error(self.metric, value)

    def get_error(self, held_out: HeldOutScores) -> float:
        """An undefined score, such as the precision without a predicted positive, counts as 0."""
        score = held_out.scores[self.column]
        return 1.0 if score is None else self.convert_score(score)

    def score_fits(self, fits: Sequence[Fit]) -> HeldOutScores:
        """Pool the fits' held-out predictions. The scores are the means of the fits' own."""
        rows = self.inputs.rows
        counts, error_sums = np.zeros((2, len(rows.labels)))
        class_count = len(rows.feature_schema.classes)
        output_sums = np.zeros(get_output_shape(len(counts), class_count))
        for predictions in map(self.inputs.get_predictions, fits):
            counts[predictions.indices] += 1
            error_sums[predictions.indices] += self._compute_row_errors(predictions)
            output_sums[predictions.indices] += predictions.outputs
        indices = np.flatnonzero(counts)
        pooled = Predictions(rows, indices, (output_sums[indices].T / counts[indices]).T)
        all_metrics = [self.inputs.fit_results[fit.key].metrics for fit in fits]
        scores = {
            column: _average_defined([metrics[column] for metrics in all_metrics])
            for column in (f"validation_{metric}" for metric in list_metrics(class_count))
        }
        threshold = _average_defined([metrics.get("threshold") for metrics in all_metrics])
        return self._build_scores(pooled, error_sums[indices] / counts[indices], scores, threshold)

    def score_predictions(
        self, predictions: Predictions, rule: ThresholdRule | None = None
    ) -> HeldOutScores:
        positive_index = self.inputs.feature_schema.positive
        threshold = predictions.choose_threshold(rule, positive_index) if rule else None
        scores = predictions.compute_scores(Scorer(positive_index, threshold), "validation")
        row_errors = self._compute_row_errors(predictions)
        return self._build_scores(predictions, row_errors, scores, threshold)

    def score_baseline(self, indices: Ints) -> HeldOutScores:
        """Score the constant that has the lowest loss on the training rows."""
        rows = self.inputs.rows
        labels, weights = rows.labels[rows.train], self._get_weights(rows.train)
        if class_count := len(rows.feature_schema.classes):
            class_totals = np.bincount(labels, weights, class_count)
            outputs = np.tile(class_totals / class_totals.sum(), (len(indices), 1))
        else:
            outputs = np.full(len(indices), np.average(labels, weights=weights))
        return self.score_predictions(Predictions(rows, indices, outputs))

    def compare(
        self, reference: HeldOutScores, variant: HeldOutScores, tail_probability: float
    ) -> ErrorEstimate:
        """Return the variant's error. Its interval is that of the paired difference."""
        indices, error = reference.predictions.indices, self.get_error(variant)
        units = self.inputs.rows.get_units(indices)
        # With one unit the quantile is NaN, and the interval is unbounded.
        quantile = float(stdtrit(units.max(), 1 - tail_probability))
        if self.metric not in ROW_MEAN_POWERS:
            half_width = quantile * self._estimate_standard_error(reference, variant)
            if math.isfinite(half_width):
                return ErrorEstimate(error, max(error - half_width, 0), error + half_width)
            return ErrorEstimate(error, 0, math.inf)
        # Delta method: log(mean(b) / mean(a)) has the standard error of b / mean(b) - a / mean(a).
        weights = self._get_weights(indices)
        reference_errors, variant_errors = (
            errors / (float(np.average(errors, weights=weights)) or 1)
            for errors in (reference.row_errors, variant.row_errors)
        )
        estimate = estimate_mean_over_units(variant_errors - reference_errors, units, weights)
        half_width = quantile * (estimate.standard_error or 0) * ROW_MEAN_POWERS[self.metric]
        if half_width < MAX_LOG_HALF_WIDTH:
            return ErrorEstimate(error, error * math.exp(-half_width), error * math.exp(half_width))
        return ErrorEstimate(error, 0, math.inf)

    def _estimate_standard_error(self, reference: HeldOutScores, variant: HeldOutScores) -> float:
        """Derive it from the paired 95% interval that the test evaluation also uses."""
        predictions = reference.predictions
        positive_index = self.inputs.feature_schema.positive
        key = predictions.indices.tobytes()
        if key not in self._interval_estimators:
            units = self.inputs.rows.get_units(predictions.indices)
            self._interval_estimators[key] = IntervalEstimator(
                predictions.labels, units, weights=predictions.weights
            )
        low, high = self._interval_estimators[key].estimate_difference_intervals(
            (predictions.outputs, Scorer(positive_index, reference.threshold)),
            (variant.predictions.outputs, Scorer(positive_index, variant.threshold)),
        )[self.metric]
        return math.inf if low is None or high is None else (high - low) / (2 * Z)

    @cached_property
    def _interval_estimators(self) -> dict[bytes, IntervalEstimator]:
        """By scored rows. An estimator keeps the resamples of the reference model."""
        return {}

    def _get_weights(self, indices: Ints) -> Floats | None:
        weights = self.inputs.rows.get_weights(indices)
        if self.class_weights is None or not self.is_class_weighted:
            return weights
        class_weights = self.class_weights[self.inputs.rows.labels[indices]]
        return class_weights if weights is None else class_weights * weights

    def _compute_row_errors(self, predictions: Predictions) -> Floats:
        row_metric = "mae" if self.metric == "mae" else "loss"
        return compute_row_scores(predictions.outputs, predictions.labels, row_metric)

    def _build_scores(
        self, predictions: Predictions, row_errors: Floats, scores: Row, threshold: float | None
    ) -> HeldOutScores:
        if self.is_class_weighted:
            weights = self._get_weights(predictions.indices)
            scores = scores | {CLASS_WEIGHTED_LOSS: float(np.average(row_errors, weights=weights))}
        return HeldOutScores(predictions, row_errors, scores, threshold)


def _average_defined(values: Sequence[float | None]) -> float | None:
    defined_values = [value for value in values if value is not None]
    return fmean(defined_values) if defined_values else None
