"""Each remedy's decrease in the diagnosed model's error, and the diagnosis that follows."""

import math
from dataclasses import dataclass, replace

import numpy as np

from heldout_core.evaluation.metrics import convert_score_or_error
from heldout_core.schema import Row
from heldout_core.studies.averaging import estimate_mean_over_units
from heldout_core.studies.diagnosis.objective import ErrorEstimate, HeldOutScores, Objective
from heldout_core.studies.diagnosis.remedies import FEWER_ROWS, MORE_DATA
from heldout_core.studies.diagnosis.schema import DiagnosisCode, ErrorSource

# Bounds on the decrease in log error from the next doubling of rows, relative to the previous one.
MIN_DECAY_RATIO, MAX_DECAY_RATIO = 0.25, 0.9
DEFAULT_DECAY_RATIO = 0.5
# Replaces an error of zero in a logarithm.
MIN_ERROR = 1e-180
# The test against the baseline is one-sided.
SIGNAL_TAIL_PROBABILITY = 0.05
# Folds train on each other's rows, which makes a covariance about this much noisier than it seems.
MIN_COVARIANCE_HALF_WIDTHS = 1.4
# A model without signal can beat the baseline in these, just by predicting other classes.
CLASS_PREFERENCE_METRICS = ("precision", "recall", "f1", "macro_f1")


@dataclass(frozen=True)
class Variant:
    """A change that was tried."""

    remedy: str
    action: str
    error_source: ErrorSource
    spec: Row
    """The run spec that applies the change."""
    held_out: HeldOutScores
    reference: HeldOutScores
    """The diagnosed model, or the part of it that was changed, on the same rows."""
    group: str = ""
    """Of the variants with an equal `remedy` and `group`, only the best is reported."""


@dataclass(frozen=True)
class Gain:
    variant: Variant
    base_error: float
    """The diagnosed model's error."""
    error: ErrorEstimate
    """Its error with the remedy."""
    exponent: float = 1.0
    """The power of the measured ratio of errors. It is negative in an extrapolation."""

    @property
    def is_extrapolated(self) -> bool:
        return self.exponent < 0

    @property
    def mean(self) -> float:
        return self.base_error - self.error.value

    @property
    def low(self) -> float:
        return self.base_error - self.error.high

    @property
    def high(self) -> float:
        return self.base_error - self.error.low

    def is_proven(self, threshold: float) -> bool:
        return self.mean > threshold and self.low > 0

    def predict_score(self, base: HeldOutScores, metric: str) -> float | None:
        """Return the diagnosed model's validation score with the remedy, in any metric."""
        models = base, self.variant.reference, self.variant.held_out
        scores = [model.scores[f"validation_{metric}"] for model in models]
        if None in scores:
            return None
        error, reference_error, variant_error = (
            convert_score_or_error(metric, score) for score in scores
        )
        if not self.is_extrapolated:
            error = variant_error * _compute_scale(error, reference_error)
        elif self.base_error and reference_error and variant_error:
            # A second metric is noisier, so it gains at most the same fraction as the judged one.
            ratio = (variant_error / reference_error) ** self.exponent
            error *= max(ratio, self.error.value / self.base_error)
        return float(convert_score_or_error(metric, error))


def compute_gains(base: HeldOutScores, variants: list[Variant], objective: Objective) -> list[Gain]:
    """Return the best variant of each remedy, with the largest gain first.

    A variant's error relative to its reference is applied to the diagnosed model's error. The
    intervals hold at 95% for all `variants` simultaneously (Bonferroni).
    """
    base_error = objective.get_error(base)
    best_gains: dict[tuple[str, str], Gain] = {}
    subset_gains = []
    for variant in variants:
        error = objective.compare(variant.reference, variant.held_out, 0.025 / len(variants))
        scale = _compute_scale(base_error, objective.get_error(variant.reference))
        error = ErrorEstimate(scale * error.value, scale * error.low, scale * error.high)
        gain = Gain(variant, base_error, error)
        if variant.remedy == FEWER_ROWS:
            subset_gains.append(gain)
            continue
        key = variant.remedy, variant.group
        previous = best_gains.get(key, gain)
        best = gain if gain.mean > previous.mean else previous
        # The gain's upper bound must cover the remedy's other variants too.
        lowest_error = min(error.low, previous.error.low)
        best_gains[key] = replace(best, error=replace(best.error, low=lowest_error))
    extrapolated = [_extrapolate_doubling(*subset_gains)] if subset_gains else []
    return sorted([*best_gains.values(), *extrapolated], key=lambda gain: -gain.mean)


def has_signal(base: HeldOutScores, variants: list[Variant], objective: Objective) -> bool:
    """Whether the diagnosed model or a variant of it clearly beats the trivial baseline."""
    objectives = [] if objective.metric in CLASS_PREFERENCE_METRICS else [objective]
    if objective.metric not in ("loss", "rmse", "r2"):
        objectives.insert(0, Objective("loss", objective.inputs, objective.class_weights))
    for model in base, *(variant.held_out for variant in variants):
        for criterion in objectives:
            scored = (
                model if criterion is objective else criterion.score_predictions(model.predictions)
            )
            baseline = criterion.score_baseline(model.predictions.indices)
            error = criterion.compare(baseline, scored, SIGNAL_TAIL_PROBABILITY)
            if error.high < criterion.get_error(baseline):
                return True
    return _covaries_with_labels(base, objective)


def _covaries_with_labels(model: HeldOutScores, objective: Objective) -> bool:
    """If so, the predictions would beat the baseline once they are shrunk towards it."""
    predictions, targets = model.predictions, model.predictions.labels
    if predictions.outputs.ndim == 2:
        targets = targets[:, None] == np.arange(predictions.outputs.shape[1])
    outputs = predictions.outputs - predictions.outputs.mean(axis=0)
    products = (outputs * (targets - targets.mean(axis=0))).reshape(len(outputs), -1).sum(axis=1)
    units = objective.inputs.rows.get_units(predictions.indices)
    estimate = estimate_mean_over_units(products, units, predictions.weights)
    return estimate.mean > MIN_COVARIANCE_HALF_WIDTHS * (estimate.half_width or 0)


def choose_diagnosis(gains: list[Gain], threshold: float) -> DiagnosisCode:
    """`gains` is sorted, with the largest first."""
    proven = next((gain for gain in gains if gain.is_proven(threshold)), None)
    if proven is None:
        # Without a trial of a more flexible model, small gains from more rows prove no limit.
        is_bias_tested = any(gain.variant.error_source == "high_bias" for gain in gains)
        is_near_limit = is_bias_tested and all(gain.high < threshold for gain in gains)
        return "near_limit" if is_near_limit else "inconclusive"
    # A much larger gain for the other error source is conflicting evidence, significant or not.
    error_source = proven.variant.error_source
    if any(
        gain.variant.error_source != error_source and gain.mean > 2 * proven.mean for gain in gains
    ):
        return "inconclusive"
    return error_source


def _compute_scale(base_error: float, reference_error: float) -> float:
    return base_error / reference_error if base_error and reference_error else 1.0


def _extrapolate_doubling(half: Gain, quarter: Gain | None = None) -> Gain:
    """Extrapolate the log error to twice the rows, from fits on a half and a quarter of them."""
    base_error = half.base_error
    last_decrease = _compute_log_ratio(half.error.value, base_error)
    previous_decrease = _compute_log_ratio(quarter.error.value, half.error.value) if quarter else 0
    decay_ratio = DEFAULT_DECAY_RATIO
    if previous_decrease > 0:
        decay_ratio = float(np.clip(last_decrease / previous_decrease, 0.4, 0.8))
    last_low = _compute_log_ratio(half.error.low, base_error)
    last_high = _compute_log_ratio(half.error.high, base_error)
    next_low = min(MIN_DECAY_RATIO * last_low, MAX_DECAY_RATIO * last_low)
    next_high = max(MIN_DECAY_RATIO * last_high, MAX_DECAY_RATIO * last_high)
    error = ErrorEstimate(
        base_error * math.exp(-decay_ratio * last_decrease),
        base_error * math.exp(-next_high),
        base_error * math.exp(-next_low) if math.isfinite(half.error.high) else math.inf,
    )
    return Gain(replace(half.variant, remedy=MORE_DATA), base_error, error, -decay_ratio)


def _compute_log_ratio(numerator: float, denominator: float) -> float:
    return math.log(max(numerator, MIN_ERROR)) - math.log(max(denominator, MIN_ERROR))
