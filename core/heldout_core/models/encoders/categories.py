"""Target encoding of a column with too many categories for an indicator each.

A category with n rows gets (sum of its residuals) / (n + m). The residuals are the targets minus
a ridge regression on the numeric columns, whose effect would otherwise be noise in each category's
mean. Without numeric columns this is scikit-learn's `TargetEncoder(smooth=m)`, minus the mean.

Row weights have a mean of 1. They multiply the residuals in that sum, and n is their sum.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from sklearn.linear_model import ridge_regression

from heldout_core.arrays import Counts, Floats, Ints
from heldout_core.data.feature_schema import UNKNOWN

MIN_SMOOTHING, MAX_SMOOTHING = 0.01, 1000.0
MAX_COVARIATES, MIN_ROWS_PER_COVARIATE = 200, 10


@dataclass(frozen=True, eq=False)
class CategoryEncoder:
    effects: Floats  # (codes from UNKNOWN upwards, target columns); 0 for a code without rows

    @classmethod
    def fit(
        cls, codes: Floats, residuals: Floats, category_count: int, weights: Floats | None = None
    ) -> Self:
        indices, code_count = _convert_to_indices(codes), category_count - UNKNOWN
        row_weights = np.ones(len(codes)) if weights is None else weights
        counts = np.bincount(indices, row_weights, code_count)
        sums = np.column_stack(
            [np.bincount(indices, column * row_weights, code_count) for column in residuals.T]
        )
        total_squares = float((np.square(residuals) * row_weights[:, None]).sum())
        smoothing = estimate_smoothing(counts, sums, total_squares, len(codes))
        return cls(sums / (counts[:, None] + smoothing))

    def transform(self, codes: Floats) -> Floats:
        return self.effects[_convert_to_indices(codes)]


def compute_residuals(covariates: Floats, targets: Floats, weights: Floats | None = None) -> Floats:
    """Return centred (rows, target columns). `covariates` (rows, columns) may contain NaN."""
    centred_targets = targets - np.average(targets, axis=0, weights=weights)
    if not 0 < covariates.shape[1] <= min(MAX_COVARIATES, len(targets) // MIN_ROWS_PER_COVARIATE):
        return np.asarray(centred_targets)
    counts = np.maximum(np.count_nonzero(~np.isnan(covariates), axis=0), 1)
    scaled = np.nan_to_num(covariates - np.nansum(covariates, axis=0) / counts)
    if weights is not None:
        # The regression has no intercept, so the weighted means must be zero.
        scaled -= np.average(scaled, axis=0, weights=weights)
    deviations = scaled.std(axis=0)
    scaled /= np.where(deviations > 0, deviations, np.inf)
    coefficients = ridge_regression(scaled, centred_targets, alpha=1.0, sample_weight=weights)
    return np.asarray(centred_targets - scaled @ np.atleast_2d(coefficients).T)


def estimate_smoothing(counts: Counts, sums: Floats, total_squares: float, row_count: int) -> float:
    """Return m, the variance within categories over that between them, by one-way ANOVA."""
    is_present = counts > 0
    category_count = np.count_nonzero(is_present)
    if category_count in (1, row_count):
        return MAX_SMOOTHING
    between_squares = (np.square(sums[is_present]) / counts[is_present, None]).sum()
    within_variance = (total_squares - between_squares) / (row_count - category_count)
    between_variance = (between_squares - (category_count - 1) * within_variance) / (
        row_count - np.square(counts).sum() / row_count
    )
    if between_variance <= 0:
        return MAX_SMOOTHING
    return float(np.clip(within_variance / between_variance, MIN_SMOOTHING, MAX_SMOOTHING))


def _convert_to_indices(codes: Floats) -> Ints:
    return codes.astype(np.intp) - UNKNOWN
