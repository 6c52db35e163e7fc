"""Ranking models on the same test rows, with ties where a paired difference may be noise."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations

from scipy.special import ndtri

from heldout_core.arrays import Floats, Labels
from heldout_core.evaluation.intervals import NO_INTERVAL, Interval, IntervalEstimator, Z
from heldout_core.evaluation.metrics import Scorer, convert_to_loss

ONE_SIDED_ERROR_RATE = 0.025


@dataclass
class Standing:
    score: float
    score_low: float | None
    score_high: float | None
    tied_with: list[str]
    rank: int = 1
    """1 plus the number of models that are better by more than noise."""
    difference: float = 0.0
    """From the best score."""
    difference_low: float | None = None
    difference_high: float | None = None


def rank_models(
    models: Mapping[str, tuple[Floats, Scorer]],
    labels: Labels,
    metric: str,
    estimator: IntervalEstimator,
) -> dict[str, Standing]:
    """Return the standing of each model whose score is defined, by name, the best first.

    Among many equal models, some pair always differs at the 95% level. So the paired intervals are
    widened to hold for all of one model's comparisons at once (Bonferroni).
    """
    scores = {
        name: scorer.compute_scores(outputs, labels, "test")[f"test_{metric}"]
        for name, (outputs, scorer) in models.items()
    }
    names = [name for name, score in scores.items() if score is not None]
    names.sort(key=lambda name: (convert_to_loss(metric, scores[name]), name))
    standings = {
        name: Standing(scores[name], *estimator.estimate_intervals(*models[name])[metric], [])
        for name in names
    }
    factor = float(ndtri(1 - ONE_SIDED_ERROR_RATE / max(len(names) - 1, 1))) / Z
    for better, worse in combinations(names, 2):
        difference, standing = scores[worse] - scores[better], standings[worse]
        interval = estimator.estimate_difference_intervals(models[worse], models[better])[metric]
        low, high = _widen_interval(interval, difference, factor)
        if better == names[0]:
            standing.difference = difference
            standing.difference_low = low
            standing.difference_high = high
        if low is None or high is None or low <= 0 <= high:
            standing.tied_with.append(better)
            standings[better].tied_with.append(worse)
        else:
            standing.rank += 1
    return standings


def _widen_interval(interval: Interval, value: float, factor: float) -> Interval:
    low, high = interval
    if low is None or high is None:
        return NO_INTERVAL
    return value - factor * (value - low), value + factor * (high - value)
