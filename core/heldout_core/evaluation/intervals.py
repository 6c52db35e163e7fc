"""95% intervals for test scores and for paired differences between models.

Decision metrics use a bootstrap of the counts, and the others use the jackknife with Student's t
quantiles. Both resample whole batches: rows, groups or time blocks.
"""

import hashlib
import math
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit, ndtri

from heldout_core.arrays import Floats, Ints, Labels, normalize_weights
from heldout_core.evaluation import jackknife
from heldout_core.evaluation.batches import MIN_BATCHES, ResamplingBatches, compute_effective_counts
from heldout_core.evaluation.bootstrap import bootstrap_decision_errors
from heldout_core.evaluation.caveats import list_caveats
from heldout_core.evaluation.metrics import (
    CLASS_METRICS,
    DECISION_METRICS,
    LOSSES,
    REGRESSION_METRICS,
    Scorer,
    get_metric_bounds,
)

Interval = tuple[float | None, float | None]
NO_INTERVAL: Interval = None, None
Z = float(ndtri(0.975))
RANKING_METRICS = {"roc_auc", "average_precision"}


def compute_wilson_interval(proportion: float, trial_count: float) -> tuple[float, float]:
    centre = proportion + Z**2 / (2 * trial_count)
    half_width = Z * math.sqrt(
        proportion * (1 - proportion) / trial_count + Z**2 / (4 * trial_count**2)
    )
    scale = 1 + Z**2 / trial_count
    return max((centre - half_width) / scale, 0.0), min((centre + half_width) / scale, 1.0)


@dataclass(frozen=True)
class _ResampledScore:
    value: float
    errors: Floats
    """Bootstrap errors for a decision metric, or else jackknife deltas."""
    min_half_width: float = 0.0
    """Allows for errors that are too rare to occur in the test rows."""


class IntervalEstimator:
    """`units` is None for independent rows, or else each row's group or, if `ordered`, its time.

    A row is resampled with its weight. A heavy row is still one observation, so unequal `weights`
    widen the intervals, and their scale has no effect.
    """

    def __init__(
        self,
        labels: Labels,
        units: Ints | None,
        ordered: bool = False,
        weights: Floats | None = None,
    ) -> None:
        is_weighted = weights is not None and np.ptp(weights) > 0
        weights = normalize_weights(weights) if is_weighted else None
        self._labels, self._is_ordered = labels, ordered
        row_indices = np.arange(len(labels))
        self._units = row_indices if units is None else np.unique(units, return_inverse=True)[1]
        is_independent = not ordered and self._units.max(initial=-1) + 1 == len(labels)
        self._is_accuracy_binomial = is_independent and not is_weighted
        self._batches = ResamplingBatches(self._units, ordered, weights)
        self._cache: dict[tuple[bytes, Scorer], dict[str, _ResampledScore]] = {}

    @classmethod
    def for_split(
        cls, labels: Labels, groups: Ints | None, times: Ints | None, weights: Floats | None = None
    ) -> IntervalEstimator:
        """Resample the units of the split: groups, blocks of time, or else rows."""
        is_ordered = groups is None and times is not None
        return cls(labels, times if is_ordered else groups, is_ordered, weights)

    def estimate_intervals(self, outputs: Floats, scorer: Scorer) -> dict[str, Interval]:
        """Return an interval for each metric, which contains the score and respects its bounds."""
        intervals = _build_empty_intervals(outputs)
        for metric, score in self._get_resampled_scores(outputs, scorer).items():
            # A constant output has a ROC AUC of exactly 0.5 on any rows.
            if metric == "roc_auc" and (outputs == outputs[0]).all():
                intervals[metric] = score.value, score.value
                continue
            if metric == "accuracy" and self._is_accuracy_binomial:
                endpoints = compute_wilson_interval(score.value, len(self._labels))
            elif metric in DECISION_METRICS:
                endpoints = _compute_percentile_interval(score.value + score.errors[0])
            else:
                endpoints = _compute_transformed_interval(metric, score.value, score.errors)
            intervals[metric] = _finalize_interval(
                score.value, endpoints, score.min_half_width, get_metric_bounds(metric)
            )
        return intervals

    def estimate_difference_intervals(
        self, first: tuple[Floats, Scorer], second: tuple[Floats, Scorer]
    ) -> dict[str, Interval]:
        """Return paired intervals for the first model's scores minus the second model's."""
        intervals = _build_empty_intervals(first[0])
        first_scores = self._get_resampled_scores(*first)
        second_scores = self._get_resampled_scores(*second)
        for metric in first_scores.keys() & second_scores.keys():
            first_score, second_score = first_scores[metric], second_scores[metric]
            difference = first_score.value - second_score.value
            if metric in DECISION_METRICS:
                endpoints = _compute_percentile_interval(
                    difference + first_score.errors[1] - second_score.errors[2]
                )
            else:
                half_width = jackknife.compute_half_width(first_score.errors - second_score.errors)
                endpoints = difference - half_width, difference + half_width
            lower_bound, upper_bound = get_metric_bounds(metric)
            bounds = lower_bound - upper_bound, upper_bound - lower_bound
            intervals[metric] = _finalize_interval(
                difference,
                endpoints,
                max(first_score.min_half_width, second_score.min_half_width),
                bounds,
            )
        return intervals

    def list_notes(self, positive: int | None) -> list[str]:
        """Return notes on the resampling unit, and on sample sizes that are too small."""
        return list_caveats(self._labels, self._units, self._batches, self._is_ordered, positive)

    def _get_resampled_scores(self, outputs: Floats, scorer: Scorer) -> dict[str, _ResampledScore]:
        """Return the scores that can have an interval. Cached, because a model is in many pairs."""
        outputs = np.ascontiguousarray(outputs)
        key = hashlib.sha256(outputs.data).digest(), scorer
        if key not in self._cache:
            # Extreme outputs overflow, and `_finalize_interval` drops non-finite intervals.
            with np.errstate(all="ignore"):
                self._cache[key] = self._resample_scores(outputs, scorer)
        return self._cache[key]

    def _resample_scores(self, outputs: Floats, scorer: Scorer) -> dict[str, _ResampledScore]:
        labels, batches = self._labels, self._batches
        scores = scorer.compute_scores(outputs, labels, "test", batches.weights)
        values = {
            name.removeprefix("test_"): value for name, value in scores.items() if value is not None
        }
        if not values or len(batches) < MIN_BATCHES:
            has_wilson_interval = self._is_accuracy_binomial and "accuracy" in values
            # The Wilson interval needs no resamples. The NaN errors give differences no interval.
            return (
                {"accuracy": _ResampledScore(values["accuracy"], np.full((3, 1), np.nan))}
                if has_wilson_interval
                else {}
            )
        errors = jackknife.jackknife_losses(outputs, labels, batches)
        # Zero variance in the losses is uninformative, unless the model's output is constant.
        if np.ptp(labels) == 0 or (outputs != outputs[0]).any():
            errors = {metric: deltas for metric, deltas in errors.items() if deltas.any()}
        resampled = {
            metric: _ResampledScore(values[metric], deltas)
            for metric, deltas in errors.items()
            if metric in values
        }
        return (
            resampled
            if outputs.ndim == 1
            else resampled | self._resample_class_scores(outputs, scorer, values)
        )

    def _resample_class_scores(
        self, outputs: Floats, scorer: Scorer, values: dict[str, float]
    ) -> dict[str, _ResampledScore]:
        labels, batches = self._labels.astype(np.int64), self._batches
        row_counts, unit_counts = np.bincount(labels), compute_effective_counts(self._units, labels)
        rows_per_unit = np.maximum(row_counts / np.maximum(unit_counts, 1), 1)
        errors = bootstrap_decision_errors(outputs, labels, scorer, batches, rows_per_unit)
        resampled = {
            metric: _ResampledScore(values[metric], metric_errors)
            for metric, metric_errors in errors.items()
            if metric in values
        }
        present_classes = np.flatnonzero(row_counts[: outputs.shape[1]])
        ranked_classes = [k for k in present_classes if scorer.positive in (None, k)]
        deltas = [
            jackknife.jackknife_ranking(outputs[:, k], labels == k, batches) for k in ranked_classes
        ]
        # A perfect ranking gets the Wilson bound for `trial_count` correctly ordered pairs of a
        # positive and a negative. The bound decreases as misordered pairs make the variance
        # estimable.
        units_and_rows = self._units, np.arange(len(labels))
        effective_counts = (
            compute_effective_counts(units, labels, batches.weights) for units in units_and_rows
        )
        trial_count, pair_count = (
            np.minimum(counts, counts.sum() - counts)[ranked_classes].sum()
            for counts in effective_counts
        )
        for metric in values.keys() & RANKING_METRICS:
            value = values[metric]
            min_half_width = compute_wilson_interval(0, max(trial_count, 1))[1] / math.sqrt(
                1 + pair_count**2 * value * (1 - value)
            )
            resampled[metric] = _ResampledScore(
                value, np.mean([class_deltas[metric] for class_deltas in deltas], 0), min_half_width
            )
        return resampled


def _build_empty_intervals(outputs: Floats) -> dict[str, Interval]:
    return dict.fromkeys(REGRESSION_METRICS if outputs.ndim == 1 else CLASS_METRICS, NO_INTERVAL)


def _compute_percentile_interval(replicates: Floats) -> tuple[float, float]:
    low, high = np.quantile(replicates, [0.025, 0.975])
    return low, high


def _compute_transformed_interval(metric: str, value: float, deltas: Floats) -> tuple[float, float]:
    """Return an interval that is symmetric in log(loss), log(1 - R²) or the logit.

    These transformations approximately stabilize the variance.
    """
    # A sample underestimates a loss's tail. Near 1, the logit already allows for a heavy tail.
    allowed_kurtosis = (
        2 if metric in LOSSES else 6 if metric in RANKING_METRICS and value > 0.95 else 3
    )
    half_width = jackknife.compute_half_width(deltas, allowed_kurtosis)
    offsets = np.array([-half_width, half_width])
    with np.errstate(all="ignore"):
        if half_width == 0:
            low, high = value, value
        elif metric in LOSSES:
            low, high = value * np.exp(offsets / value)
        elif metric == "r2":
            low, high = 1 - (1 - value) * np.exp(-offsets / (1 - value))
        elif 0 < value < 1:
            low, high = expit(logit(value) + offsets / (value * (1 - value)))
        else:
            low, high = value + offsets
    return low, high


def _finalize_interval(
    value: float, endpoints: tuple[float, float], min_half_width: float, bounds: tuple[float, float]
) -> Interval:
    if not np.isfinite(endpoints).all():
        return NO_INTERVAL
    low, high = min(endpoints[0], value - min_half_width), max(endpoints[1], value + min_half_width)
    return float(max(low, bounds[0])), float(min(high, bounds[1]))
