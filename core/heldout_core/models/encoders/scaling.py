"""Centering and scaling the columns of a dense matrix."""

import numpy as np

from heldout_core.arrays import EPSILON, Floats, Mask
from heldout_core.models.preprocessing import PreprocessingConfig

# Squares underflow in a column with a smaller deviation, so it is measured again in TINY_UNIT.
TINY_DEVIATION, TINY_UNIT = 1e-150, 1e-230
NORMAL_INTERQUARTILE_RANGE = 1.349
MAX_QUANTILE_ROW_COUNT = 20_000
# An interquartile range below this fraction of the standard deviation counts as 0.
MIN_QUARTILE_RANGE_FRACTION = 1e-9
OVERFLOW_MESSAGE = "the features overflow; rescale the largest columns"


def fit_scaling(
    config: PreprocessingConfig,
    features: Floats,
    columns: slice,
    means: Floats,
    factors: Floats,
    weights: Floats | None,
) -> None:
    """Scale these columns in place, and write their entries of `means` and `factors`."""
    block, row_count = features[:, columns], len(features)
    if config.scaling == "robust":
        means[columns], factors[columns] = _compute_robust_scaling(block)
        block -= means[columns].astype(block.dtype)
        block *= factors[columns].astype(block.dtype)
        return
    sums = block.sum(axis=0, dtype=np.float64) if weights is None else weights @ block
    means[columns] = sums / row_count
    block -= means[columns].astype(block.dtype)
    if config.scaling != "standard":
        return
    weighted_block = block if weights is None else block * weights[:, None]
    deviations = np.sqrt(np.einsum("np,np->p", weighted_block, block, dtype=np.float64) / row_count)
    if not np.isfinite(deviations).all():
        raise OverflowError(OVERFLOW_MESSAGE)
    if (is_tiny := deviations < TINY_DEVIATION).any():
        rescaled = np.divide(block[:, is_tiny], TINY_UNIT, dtype=np.float64)
        variances = np.average(np.square(rescaled), axis=0, weights=weights)
        deviations[is_tiny] = np.sqrt(variances) * TINY_UNIT
    # A deviation within the rounding error of the mean is noise, which must not be amplified.
    min_deviation = np.maximum(row_count * EPSILON * np.abs(means[columns]), np.finfo(float).tiny)
    factors[columns] = 1 / np.where(deviations > min_deviation, deviations, np.inf)
    block *= factors[columns].astype(block.dtype)


def find_non_binary_columns(features: Floats) -> Mask:
    """Return whether each column has over two distinct values, which an indicator never has."""
    is_interior = (features > features.min(axis=0)) & (features < features.max(axis=0))
    return np.asarray(is_interior.any(axis=0))


def _compute_robust_scaling(block: Floats) -> tuple[Floats, Floats]:
    """Return each column's center and factor: its median and 1.349 / its interquartile range.

    The standard deviation replaces a range of 0. A column with two values gets its mean and the
    distance between them, so that a rare category is not amplified.
    """
    is_number = find_non_binary_columns(block)
    centers = block.mean(axis=0, dtype=np.float64)
    spreads = np.ptp(block, axis=0).astype(np.float64)
    if not np.isfinite(centers + spreads).all():
        raise OverflowError(OVERFLOW_MESSAGE)
    numbers, ranges = block[:, is_number], spreads[is_number]
    sample = numbers[:: len(numbers) // MAX_QUANTILE_ROW_COUNT + 1]
    lower, medians, upper = np.quantile(sample, [0.25, 0.5, 0.75], axis=0)
    # In units of the range, squares neither overflow nor underflow.
    deviations = ((numbers - medians) / ranges).std(axis=0) * ranges
    has_spread = upper - lower > MIN_QUARTILE_RANGE_FRACTION * deviations
    spreads[is_number] = np.where(
        has_spread, (upper - lower) / NORMAL_INTERQUARTILE_RANGE, deviations
    )
    centers[is_number] = medians
    # A spread within the rounding error of the center is noise, which must not be amplified.
    min_spread = np.maximum(len(block) * EPSILON * np.abs(centers), np.finfo(float).tiny)
    return centers, 1 / np.where(spreads > min_spread, spreads, np.inf)
