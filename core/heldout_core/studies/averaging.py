"""Aggregation of one candidate's fits into a row of means, standard deviations and intervals."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev

import numpy as np
from scipy.special import stdtrit

from heldout_core.arrays import Floats, Ints, count_effective_rows, normalize_weights
from heldout_core.evaluation.metrics import CLASS_METRICS, REGRESSION_METRICS, get_metric_bounds
from heldout_core.fitting.fit import Fit, FitResult
from heldout_core.schema import Row

METRIC_BY_COLUMN = {
    f"{partition}_{metric}": metric
    for partition in ("train", "validation")
    for metric in CLASS_METRICS + REGRESSION_METRICS
}


@dataclass(frozen=True)
class Trial:
    """One fit of a candidate. `trial_index` has its `repeat`, `fold` and `seed`."""

    fit: Fit
    model_id: str
    trial_index: Row
    result: FitResult = field(default_factory=lambda: FitResult(state="failed", error="Not run."))

    def to_row(self) -> Row:
        return self.trial_index | build_result_row(self.fit, self.model_id, self.result)


def build_result_row(fit: Fit, model_id: str, result: FitResult) -> Row:
    defaults: Row = {"train_size": fit.sampling.size, "model_id": model_id, "parameters": None}
    status = {"state": result.state, "error": result.error}
    return fit.model.get_settings() | defaults | result.metrics | status


@dataclass(frozen=True)
class Estimate:
    mean: float
    standard_error: float | None = None
    half_width: float | None = None


def estimate_mean(
    values: Sequence[float], sample_keys: Sequence[Hashable], fold_count: int | None
) -> Estimate:
    """Estimate the mean of one value per fit, with its 95% Student interval.

    Values with equal `sample_keys` come from different seeds on the same rows, so they are averaged
    first. Folds overlap, so for J samples and K folds the variance is scaled by 1/J + 1/(K - 1)
    (Nadeau and Bengio 2003) instead of 1/J.
    """
    values_by_sample = defaultdict(list)
    for value, sample_key in zip(values, sample_keys, strict=True):
        values_by_sample[sample_key].append(value)
    means = values
    if len(values_by_sample) > 1:
        means = [fmean(group) for group in values_by_sample.values()]
    if len(means) < 2:
        return Estimate(means[0])
    overlap = 1 / (fold_count - 1) if fold_count else 0
    standard_error = stdev(means) * math.sqrt(1 / len(means) + overlap)
    half_width = standard_error * float(stdtrit(len(means) - 1, 0.975))
    return Estimate(fmean(means), standard_error, half_width)


def estimate_mean_over_units(
    values: Floats, units: Ints, weights: Floats | None = None
) -> Estimate:
    """Estimate the mean of `values` (rows,), with a standard error clustered by `units` (rows,)."""
    weights = normalize_weights(weights)
    mean = float(np.average(values, weights=weights))
    deviations = values - mean
    unit_sums = np.bincount(units, deviations if weights is None else deviations * weights)
    if (unit_count := len(unit_sums)) < 2:
        return Estimate(mean, math.inf, math.inf)
    # Uneven weights leave fewer degrees of freedom, since a few heavy rows dominate the variance.
    effective_count = max(count_effective_rows(unit_count, weights), 2)
    sum_variance = np.square(unit_sums).sum() * effective_count / (effective_count - 1)
    standard_error = math.sqrt(sum_variance) / len(values)
    quantile = float(stdtrit(effective_count - 1, 0.975))
    return Estimate(mean, standard_error, standard_error * quantile)


def estimate_metric(trials: Sequence[Trial], column: str) -> Estimate:
    values = [trial.result.metrics[column] for trial in trials]
    return estimate_mean(
        values, [trial.fit.sampling for trial in trials], trials[0].fit.sampling.folds
    )


def average_trials(trials: Sequence[Trial]) -> Row:
    """Average the successful trials into one row, with the `model_id` of the first."""
    failed = [trial for trial in trials if trial.result.state != "fitted"]
    fitted = [trial for trial in trials if trial.result.state == "fitted"]
    first = (fitted or trials)[0]
    row = build_result_row(first.fit, first.model_id, first.result)
    if len(trials) == 1:
        return row
    row["fits"] = len(fitted)
    if fitted:
        for column in first.result.metrics:
            row |= _average_column(fitted, column)
        row |= {name: round(row[name]) for name in ("train_size", "parameters") if row[name]}
    if failed:
        row["state"] = failed[0].result.state
        row["error"] = f"{len(failed)} of {len(trials)} fits: {failed[0].result.error}"
    return row


def _average_column(trials: Sequence[Trial], column: str) -> Row:
    """Return the aggregate of `column`, and for a metric also `_std`, `_low` and `_high`."""
    values = [trial.result.metrics[column] for trial in trials]
    if None in values:
        return {column: None}
    if isinstance(values[0], list):
        return {column: values[0]}
    if isinstance(values[0], bool):
        return {column: all(values)}
    if isinstance(values[0], str):
        return {column: ", ".join(sorted(set(values)))}
    # A constant keeps its type, so that integers stay integers.
    mean = fmean(values) if len(set(values)) > 1 else values[0]
    if column not in METRIC_BY_COLUMN or len(values) == 1:
        return {column: mean}
    half_width = estimate_metric(trials, column).half_width or 0
    lower_bound, upper_bound = get_metric_bounds(METRIC_BY_COLUMN[column])
    return {
        column: mean,
        f"{column}_std": stdev(values),
        f"{column}_low": max(mean - half_width, lower_bound),
        f"{column}_high": min(mean + half_width, upper_bound),
    }
