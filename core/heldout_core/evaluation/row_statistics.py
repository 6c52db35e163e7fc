"""Compiled loops over rows for the classification metrics."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from heldout_core.arrays import Counts, Floats, Ints, Labels, Mask
from heldout_core.compiled import jit_compile

ROWS_PER_BLOCK = 1024


class RowStatistics(NamedTuple):
    true_probabilities: Floats  # 0 for a class that the model was not trained on
    brier_scores: Floats  # halved for two classes, as in scikit-learn
    predicted_classes: Ints


def compute_row_statistics(probabilities: Floats, labels: Labels) -> RowStatistics:
    by_class = np.ascontiguousarray(probabilities.T, dtype=float)
    row_count = len(labels)
    statistics = RowStatistics(
        np.zeros(row_count), np.zeros(row_count), np.zeros(row_count, dtype=np.intp)
    )
    _fill_row_statistics(by_class, labels, *statistics)
    return statistics


@jit_compile
def _fill_row_statistics(
    by_class: Floats,
    labels: Labels,
    true_probabilities: Floats,
    brier_scores: Floats,
    predicted_classes: Ints,
) -> None:
    max_probabilities = np.empty(ROWS_PER_BLOCK)
    brier_scale = 0.5 if len(by_class) == 2 else 1.0
    for start in range(0, len(labels), ROWS_PER_BLOCK):
        block = slice(start, start + ROWS_PER_BLOCK)
        block_labels = labels[block]
        block_true = true_probabilities[block]
        block_brier = brier_scores[block]
        block_predicted = predicted_classes[block]
        for k in range(len(by_class)):
            probabilities = by_class[k, block]
            for i in range(len(block_labels)):
                block_brier[i] += probabilities[i] ** 2
                block_true[i] += probabilities[i] if block_labels[i] == k else 0
                is_higher = k == 0 or probabilities[i] > max_probabilities[i]
                max_probabilities[i] = probabilities[i] if is_higher else max_probabilities[i]
                block_predicted[i] = k if is_higher else block_predicted[i]
        for i in range(len(block_labels)):
            block_brier[i] = brier_scale * abs(block_brier[i] - 2 * block_true[i] + 1)


def compute_confusion_matrix(
    labels: Labels, predicted: Ints, class_count: int, weights: Floats | None = None
) -> Counts:
    """Return the counts or the sums of `weights`, indexed by (true class, predicted class)."""
    cell_indices = labels * class_count
    cell_indices += predicted
    return np.bincount(cell_indices, weights, class_count**2).reshape(class_count, class_count)


def compute_ranking_scores(
    probabilities: Floats, is_positive: Mask, weights: Floats | None = None
) -> tuple[float, float]:
    """Return ROC AUC and average precision.

    A tied pair counts half in ROC AUC. Tied rows share one threshold in average precision.
    """
    if weights is not None:
        return _score_weighted_ranking(probabilities, is_positive, weights)
    # Nonnegative floats sort like their bit patterns. Shifting out the sign bit frees the lowest
    # bit for the label.
    keys = np.asarray(probabilities, dtype=np.float64).view(np.uint64) << 1
    keys |= is_positive
    keys.sort()
    return _score_sorted_keys(keys.view(np.int64))


def _score_weighted_ranking(
    probabilities: Floats, is_positive: Mask, weights: Floats
) -> tuple[float, float]:
    if not is_positive.any():
        return math.nan, math.nan
    # Tied rows have the same rank, and rank 0 has the highest probability.
    ranks = np.unique(-probabilities, return_inverse=True)[1]
    positives = np.bincount(ranks, weights * is_positive)
    negatives = np.bincount(ranks, weights * ~is_positive)
    true_positives, false_positives = positives.cumsum(), negatives.cumsum()
    precisions = true_positives / (true_positives + false_positives)
    average_precision = float(np.average(precisions, weights=positives))
    if is_positive.all():
        return math.nan, average_precision
    inverted_fractions = (false_positives - negatives / 2) / false_positives[-1]
    return 1 - float(np.average(inverted_fractions, weights=positives)), average_precision


@jit_compile
def _score_sorted_keys(keys: NDArray[np.int64]) -> tuple[float, float]:
    row_count = len(keys)
    true_positives = 0
    positives_above = 0
    negatives_above = 0
    doubled_inversions = 0
    precision_sum = 0.0
    for predicted_count in range(1, row_count + 1):
        key = keys[np.uintp(row_count - predicted_count)]
        true_positives += key & 1
        if (
            predicted_count == row_count
            or keys[np.uintp(row_count - predicted_count - 1)] >> 1 != key >> 1
        ):
            doubled_inversions += (true_positives - positives_above) * (
                negatives_above + predicted_count - true_positives
            )
            precision_sum += (true_positives - positives_above) * true_positives / predicted_count
            positives_above = true_positives
            negatives_above = predicted_count - true_positives
    if true_positives == 0:
        return math.nan, math.nan
    return 1 - doubled_inversions / (
        2 * true_positives * negatives_above
    ) if negatives_above else math.nan, precision_sum / true_positives
