"""The bootstrap for decision metrics, which depend only on counts by class."""

import math

import numpy as np
from scipy.special import ndtri, stdtrit

from heldout_core.arrays import Counts, Floats, Ints
from heldout_core.evaluation.batches import ResamplingBatches
from heldout_core.evaluation.metrics import Scorer, divide_or_nan

# The variances of a pair's two priors add. At full strength, the interval for a difference in rare
# true positives is too wide.
PRIOR_STRENGTHS = np.array([1, 0.75, 0.75])
COUNTS_PER_CHUNK = 100_000


def _compute_inflation_factor(sizes: Counts) -> float:
    """Return the small-sample correction of the bootstrap errors for G batches.

    G batches underestimate the variance by (G - 1) / (G + 1), and require Student's t quantile.
    Large batches dominate the variance, so 1 / G is the mean row fraction, weighted by its square.
    """
    fractions = sizes / sizes.sum()
    degrees_of_freedom = max(np.sum(fractions**2) / np.sum(fractions**3) - 1, 1)
    return float(
        math.sqrt(1 + 2 / degrees_of_freedom) * stdtrit(degrees_of_freedom, 0.975) / ndtri(0.975)
    )


def _compute_typical_weights(labels: Ints, weights: Floats | None, class_count: int) -> Floats:
    """Return the weight of one further true positive, false negative and false positive.

    The shape is (3, classes). Each is the size-biased mean weight of the rows that it can come
    from: those of the class, or for a false positive those of the other classes.
    """
    if weights is None:
        return np.ones((3, class_count))
    sums, squares = (np.bincount(labels, weights**power, class_count) for power in (1, 2))
    own_weights = divide_or_nan(squares, sums)
    other_weights = divide_or_nan(squares.sum() - squares, sums.sum() - sums)
    typical_weights = np.array([own_weights, own_weights, other_weights])
    return np.where(typical_weights > 0, typical_weights, 1)


def bootstrap_decision_errors(
    outputs: Floats, labels: Ints, scorer: Scorer, batches: ResamplingBatches, rows_per_unit: Floats
) -> dict[str, Floats]:
    """Return each metric's deviation in each resample, (3, resamples).

    An error type that is absent from the test rows can still occur, so every count gets a random
    pseudo-count. For two classes that is the Jeffreys prior, and more classes divide the same
    total. Row 0 is for one model. Rows 1 and 2 have independent prior draws, for a pair of models.
    `rows_per_unit` (classes,) is the effective number of a class's rows in one resampling unit.
    """
    predicted = scorer.predict_classes(outputs)
    class_count = max(outputs.shape[1], len(rows_per_unit))
    counts_by_label = batches.count_by_batch(
        labels + class_count * (predicted != labels), 2 * class_count
    )
    false_positive_counts = (
        batches.count_by_batch(predicted, class_count) - counts_by_label[:, :class_count]
    )
    # True positives, false negatives and false positives: (batches, 3 * classes).
    counts = np.hstack([counts_by_label, false_positive_counts])
    observed = counts.sum(axis=0).reshape(3, class_count)
    is_present, is_predicted = observed[0] + observed[1:] > 0

    def compute_scores(totals: Floats) -> dict[str, Floats]:
        true_positives, false_negatives, false_positives = np.moveaxis(totals, -2, 0)
        # The prior must not add a class to a macro average that excludes it.
        return scorer.compute_decision_scores(
            true_positives,
            (true_positives + false_negatives) * is_present,
            (true_positives + false_positives) * is_predicted,
        )

    is_observed = is_present | is_predicted
    prior_shape = is_observed / max(is_observed.sum(), 2)
    if scorer.positive is not None:
        prior_shape[scorer.positive] = 0.5
    # An unobserved error may affect a whole group. The scale tends to 1 as the count increases.
    padded_rows_per_unit = np.pad(
        rows_per_unit, (0, class_count - len(rows_per_unit)), constant_values=1
    )
    row_weights = _compute_typical_weights(labels, batches.weights, class_count)
    prior_scale = row_weights * (1 + (padded_rows_per_unit - 1) / (1 + observed / row_weights) ** 2)
    prior_shapes = PRIOR_STRENGTHS[:, None, None, None] * prior_shape
    generator = np.random.default_rng(1)
    raw_chunks = []
    smoothed_chunks = []
    for flat_totals in batches.resample(counts, chunk_size=1 + COUNTS_PER_CHUNK // observed.size):
        totals = flat_totals.reshape(-1, 3, class_count)
        raw_chunks.append(compute_scores(totals))
        smoothed_chunks.append(
            compute_scores(
                totals + prior_scale * generator.standard_gamma(prior_shapes, (3, *totals.shape))
            )
        )
    inflation = _compute_inflation_factor(batches.sizes)
    errors: dict[str, Floats] = {}
    for metric in raw_chunks[0]:
        values, smoothed = (
            np.hstack([chunk[metric] for chunk in chunks])
            for chunks in (raw_chunks, smoothed_chunks)
        )
        errors[metric] = inflation * (values - values.mean()) + smoothed - values
    return errors
