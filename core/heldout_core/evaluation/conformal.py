"""Split conformal prediction: the quantiles of nonconformity scores on held-out rows."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from heldout_core.arrays import Floats, Ints
from heldout_core.errors import InvalidInput

# The largest scores are all stored, and this many of the others.
STORED_SCORE_COUNT = 500
# A level such as 9 / 10 must reach coverage=0.9 despite rounding.
LEVEL_TOLERANCE = 1e-12


@dataclass(frozen=True, eq=False)
class ScoreQuantiles:
    """A new row's score is at most `scores[i]` with a probability of at least `levels[i]`."""

    scores: Floats
    levels: Floats

    @classmethod
    def fit(cls, scores: Floats, weights: Floats | None) -> Self:
        """The level of the k-th smallest of n scores is k / (n + 1).

        With `weights`, k and n are sums of weights. The new row's weight is unknown, so it counts
        as the expected weight of a row that is drawn in proportion to its weight.
        """
        order = np.argsort(scores, kind="stable")
        weights = np.ones(len(scores)) if weights is None else weights[order] / weights.max()
        new_row_weight = np.average(weights, weights=weights)
        levels = weights.cumsum() / (weights.sum() + new_row_weight)
        # Omitting a score only rounds a quantile up.
        grid_indices = np.searchsorted(levels, np.linspace(0, levels[-1], STORED_SCORE_COUNT))
        kept = np.union1d(grid_indices, np.arange(len(scores))[-STORED_SCORE_COUNT:])
        return cls(scores[order][kept], levels[kept])

    def get_quantile(self, coverage: float) -> float:
        index = np.searchsorted(self.levels, coverage - LEVEL_TOLERANCE)
        if index == len(self.levels):
            required_count = math.ceil(round(coverage / (1 - coverage), 6))
            max_coverage = math.floor(self.levels[-1] * 1e6) / 1e6
            raise InvalidInput(
                f"coverage={coverage} requires at least {required_count:,} held-out rows of equal "
                f"weight. This model's held-out rows support at most coverage={max_coverage:g}. "
                "Lower coverage, or run with more validation rows.",
                "coverage",
            )
        return float(self.scores[index])


def compute_class_nonconformity(probabilities: Floats, predicted_classes: Ints) -> Floats:
    """Return the scores (rows, classes): one minus the probability, which gives the smallest sets.

    The predicted and the likeliest class score 0, so they are in every set and no set is empty.
    """
    scores, row_indices = 1 - probabilities, np.arange(len(probabilities))
    scores[row_indices, predicted_classes] = 0
    scores[row_indices, probabilities.argmax(axis=1)] = 0
    return scores
