"""Importance sampling of rows to estimate the Hessian of the logistic loss."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import combinations

import numpy as np

from heldout_core import parallel
from heldout_core.arrays import Floats, Ints
from heldout_core.compiled import jit_compile

CURVATURE_SAMPLE_SIZE = 4096


def compute_class_curvatures(probabilities: Floats) -> Floats:
    """Return the mean one-versus-rest curvature of each class, (K, 1)."""
    sample = probabilities[:, :: probabilities.shape[1] // CURVATURE_SAMPLE_SIZE + 1]
    return np.asarray(np.vecdot(sample, sample.sum(axis=0) - sample)[:, None] / sample.shape[1])


def compute_leverage(scaled: Floats) -> Floats:
    """Return 1 + ‖x‖² for each row, (n,). `scaled` (p, n) has unit variance."""
    return np.asarray(1 + np.einsum("pn,pn->n", scaled, scaled))


def sample_class_pairs(
    probabilities: Floats, leverage: Floats, rows_per_class: float
) -> Iterator[tuple[int, int, Ints, Floats]]:
    """Yield each pair of classes, a sample of row indices, and the square roots of their weights.

    The Hessian is the sum over rows and pairs a < b of p_a p_b (e_a - e_b)(e_a - e_b)ᵀ ⊗ x xᵀ / n,
    and p_a p_b is large in few rows. A row whose weight is below its cutoff is drawn with
    probability weight / cutoff and then has the cutoff as its weight, which keeps the sum unbiased.
    The cutoff is per class, since all rows of a well-separated class have small weights.
    """
    class_count, n = probabilities.shape
    row_curvatures = probabilities.sum(axis=0) - probabilities
    row_curvatures *= probabilities
    cutoffs = np.maximum(row_curvatures @ leverage / rows_per_class, 1e-14)
    acceptance_levels = _draw_uniform(n) / leverage
    # A pair's weight is at most the one-versus-rest weight of either class.
    candidates = np.flatnonzero(row_curvatures.max(axis=0) > cutoffs.min() * acceptance_levels)
    probabilities = probabilities.take(candidates, axis=1)
    acceptance_levels = acceptance_levels[candidates]
    leverage = leverage[candidates]
    for a, b in combinations(range(class_count), 2):
        cutoff = min(cutoffs[a], cutoffs[b])
        weights = probabilities[a] * probabilities[b]
        rows = np.flatnonzero(weights > cutoff * acceptance_levels)
        if len(rows):
            sample_weights = np.maximum(weights[rows], cutoff / leverage[rows])
            yield a, b, candidates[rows], np.sqrt(sample_weights / n)


def compute_sampled_gram(
    features: Floats, active: Ints, rows: Ints, root_weights: Floats
) -> Floats:
    """Return the `active` features' weighted Gram matrix on `rows`. Feature -1 is the intercept."""

    def compute_block_gram(block: slice) -> Floats:
        sample = _gather_weighted_rows(features, active, rows[block], root_weights[block])
        return np.asarray(sample @ sample.T)

    block_grams = parallel.map_slices(
        compute_block_gram, len(rows), len(rows) * len(active) * (2 + len(active) / 30)
    )
    return sum(block_grams[1:], block_grams[0])


@jit_compile
def _gather_weighted_rows(
    features: Floats, active: Ints, rows: Ints, root_weights: Floats
) -> Floats:
    sample = np.empty((len(active), len(rows)), features.dtype)
    for j in range(len(active)):
        if active[j] < 0:
            for i in range(len(rows)):
                sample[j, i] = root_weights[i]
            continue
        feature = features[active[j]]
        for i in range(len(rows)):
            sample[j, i] = root_weights[i] * feature[np.uintp(rows[i])]
    return sample


@lru_cache(maxsize=1)
def _draw_uniform(n: int) -> Floats:
    return np.random.default_rng(0).random(n)
