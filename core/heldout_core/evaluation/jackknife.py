"""The delete-one-batch jackknife for metrics that need no decision threshold.

A batch's delta is the score on all rows minus the score without that batch.
"""

import numpy as np
from scipy.special import stdtrit

from heldout_core.arrays import Floats, Labels, Mask
from heldout_core.evaluation.batches import ResamplingBatches
from heldout_core.evaluation.metrics import compute_row_losses
from heldout_core.evaluation.row_statistics import compute_row_statistics


def _jackknife_mean(values: Floats, batches: ResamplingBatches) -> Floats:
    # Rounding error must not be reported as variance.
    if np.ptp(values) <= 1e-12 * np.abs(values).max():
        return np.zeros(len(batches))
    deviations = values - np.average(values, weights=batches.weights)
    return batches.sum_by_batch(deviations) / (batches.sizes.sum() - batches.sizes)


def jackknife_losses(
    outputs: Floats, labels: Labels, batches: ResamplingBatches
) -> dict[str, Floats]:
    """Return deltas (batches,): exact for means over rows, by the delta method for RMSE and R²."""
    losses = compute_row_losses(outputs, labels)
    loss_deltas = _jackknife_mean(losses, batches)
    if outputs.ndim == 2:
        return {
            "loss": loss_deltas,
            "brier": _jackknife_mean(compute_row_statistics(outputs, labels).brier_scores, batches),
        }
    squared_deviations = np.square(labels - np.average(labels, weights=batches.weights))
    mse = np.average(losses, weights=batches.weights)
    variance = np.average(squared_deviations, weights=batches.weights) or 1.0
    variance_deltas = _jackknife_mean(squared_deviations, batches)
    return {
        "loss": loss_deltas,
        "rmse": loss_deltas / (2 * np.sqrt(mse) or 1.0),
        "mae": _jackknife_mean(np.abs(outputs - labels), batches),
        "r2": (variance_deltas * (mse / variance) - loss_deltas) / variance,
    }


def jackknife_ranking(
    scores: Floats, is_positive: Mask, batches: ResamplingBatches
) -> dict[str, Floats]:
    """Return deltas (batches,) for ROC AUC and average precision. Requires a positive row.

    They are exact for batches of one row. A larger batch sums the effects of its rows. With
    weights that vary within a class, those of average precision are approximate.
    """
    # Tied rows have the same rank, and rank 0 has the highest score.
    ranks = np.unique(-scores, return_inverse=True)[1]
    weights = np.ones(len(scores)) if batches.weights is None else batches.weights
    positives = np.bincount(ranks, weights * is_positive)
    negatives = np.bincount(ranks, weights * ~is_positive)
    predicted_counts = (positives + negatives).cumsum()
    true_positives = positives.cumsum()
    positive_count, negative_count = true_positives[-1], negatives.sum()
    remaining_positives, remaining_negatives = (
        _sum_other_batches(batches.sum_by_batch(is_in_class))
        for is_in_class in (is_positive, ~is_positive)
    )

    def sum_over_positives(values_by_rank: Floats) -> Floats:
        return batches.sum_by_batch(values_by_rank[ranks] * is_positive)

    def sum_over_negatives(values_by_rank: Floats) -> Floats:
        return batches.sum_by_batch(values_by_rank[ranks] * ~is_positive)

    # DeLong's placements: the fraction of the other class against which a row is ordered correctly.
    positive_placements = 1 - (negatives.cumsum() - negatives / 2) / (negative_count or 1)
    negative_placements = (true_positives - positives / 2) / positive_count
    auc = positives @ positive_placements / positive_count

    # A row changes the precision at every other positive with an equal or lower score. A positive
    # row also contributes a precision term.
    def compute_other_counts(is_in_class: Mask, class_totals: Floats) -> Floats:
        """Subtract from each count the mean weight of the class's rows that it includes."""
        row_counts = np.maximum(np.bincount(ranks, is_in_class).cumsum(), 1)
        other_counts = predicted_counts - class_totals.cumsum() / row_counts
        return np.where(other_counts > 0, other_counts, 1)

    precision = true_positives / predicted_counts
    positive_effect = (1 - precision) / compute_other_counts(is_positive, positives)
    negative_effect = precision / compute_other_counts(~is_positive, negatives)
    total_positive_effects, total_negative_effects = (
        (positives * effect)[::-1].cumsum()[::-1] for effect in (positive_effect, negative_effect)
    )
    rank_influence = precision - positives @ precision / positive_count + total_positive_effects
    positive_influence = rank_influence[ranks] - positive_effect[ranks] * weights
    return {
        "roc_auc": sum_over_positives(positive_placements - auc) / remaining_positives
        + sum_over_negatives(negative_placements - auc) / remaining_negatives,
        "average_precision": batches.sum_by_batch(positive_influence * is_positive)
        / remaining_positives
        - sum_over_negatives(total_negative_effects) / positive_count,
    }


def _sum_other_batches(totals: Floats) -> Floats:
    """Return the total of all other batches, with 1 in place of 0 to allow division."""
    other_totals = totals.sum() - totals
    return np.where(other_totals > 0, other_totals, 1)


def compute_standard_error(deltas: Floats) -> float:
    return float(np.sqrt((len(deltas) - 1) * deltas.var()))


def compute_half_width(deltas: Floats, allowed_kurtosis: float = 3) -> float:
    """Return the standard error times a t quantile, with fewer degrees of freedom for heavy tails.

    G deltas have up to G - 1 degrees of freedom. Kurtosis above `allowed_kurtosis` reduces them in
    proportion, as in Satterthwaite's approximation, because a few batches then dominate the
    variance.
    """
    with np.errstate(all="ignore"):
        standard_error = compute_standard_error(deltas)
        kurtosis = np.mean(np.square(np.square(deltas - deltas.mean()) / deltas.var()))
    degrees_of_freedom = np.fmin(len(deltas) * allowed_kurtosis / kurtosis, len(deltas) - 1)
    return standard_error * float(stdtrit(degrees_of_freedom, 0.975))
