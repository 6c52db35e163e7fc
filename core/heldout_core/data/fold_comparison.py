"""Comparing the quick model's error on shuffled folds and on folds of whole units.

Errors are mean squared errors of targets with a total variance of 1, so a trivial model has 1.
"""

from dataclasses import dataclass

import numpy as np

from heldout_core.arrays import Floats, Ints, Labels
from heldout_core.data.quick_model import (
    REPEAT_COUNT,
    CrossValidation,
    encode_targets,
    sum_by_group,
)

# An increase matters from this amount plus this fraction of the shuffled error.
MIN_INCREASE, MIN_RELATIVE_INCREASE = 0.028, 0.06
# A few misclassified rows move a small error of classes much.
MIN_CLASS_INCREASE = 0.07
MIN_Z_SCORE = 2.5
# A large increase comes from a few units, which inflates its standard error.
LARGE_INCREASE_TOLERANCES, LARGE_INCREASE_MIN_Z_SCORE = 3, 1.7
PILOT_REPEAT_COUNT = 2
# Twice the shift from the cross term, and about once more from the variance of the shifted mean.
MEAN_SHIFT_FACTOR = 3


@dataclass(frozen=True)
class Comparison:
    increase: float
    """The error with units kept apart, minus the error on shuffled folds."""
    standard_error: float
    tolerance: float
    """The smallest increase that matters."""

    @property
    def is_optimistic(self) -> bool:
        is_large = self.increase >= max(
            LARGE_INCREASE_TOLERANCES * self.tolerance,
            LARGE_INCREASE_MIN_Z_SCORE * self.standard_error,
        )
        return is_large or self.is_clearly_optimistic

    @property
    def is_clearly_optimistic(self) -> bool:
        return self.increase >= max(self.tolerance, MIN_Z_SCORE * self.standard_error)

    @property
    def is_negligible(self) -> bool:
        """A noisy comparison is neither optimistic nor negligible."""
        return self.increase + MIN_Z_SCORE * self.standard_error < self.tolerance


INCONCLUSIVE = Comparison(0, np.inf, MIN_INCREASE)


def compare_folds(
    features: Floats, labels: Labels, units: Ints, adds_unit_intercepts: bool
) -> Comparison:
    """Run the experiment. The standard error is over `units`.

    With `adds_unit_intercepts`, the increase includes the gain from an intercept per unit.
    """
    _, units, sizes = np.unique(units, return_inverse=True, return_counts=True)
    targets, row_count = encode_targets(labels), len(labels)
    min_tolerance = 0 if labels.dtype.kind == "f" else MIN_CLASS_INCREASE
    shuffled = CrossValidation(features, targets, np.arange(row_count))
    blocked = CrossValidation(features, targets, units)
    for repeat_count in PILOT_REPEAT_COUNT, REPEAT_COUNT:
        residuals = targets - shuffled.predict(repeat_count)
        # These are sums over each unit's rows.
        shuffled_errors, blocked_errors = (
            np.bincount(units, (errors**2).sum(axis=1))
            for errors in (residuals, targets - blocked.predict(repeat_count))
        )
        squared_sums = (sum_by_group(units, residuals) ** 2).sum(axis=1)
        # Withholding a unit shifts the training mean away from it, even if nothing leaks.
        increases = blocked_errors - shuffled_errors - MEAN_SHIFT_FACTOR * squared_sums / row_count
        if adds_unit_intercepts:
            increases += (squared_sums - shuffled_errors) / np.maximum(sizes - 1, 1)
        increase = increases.sum() / row_count
        comparison = Comparison(
            increase,
            np.sqrt(len(sizes)) * (increases - sizes * increase).std(ddof=1) / row_count,
            max(
                min_tolerance,
                MIN_INCREASE + MIN_RELATIVE_INCREASE * shuffled_errors.sum() / row_count,
            ),
        )
        if comparison.is_negligible:
            break
    return comparison
