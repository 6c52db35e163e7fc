"""Principal axes of the features. An L2 penalty is invariant under an orthonormal basis change."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import lapack

from heldout_core import parallel
from heldout_core.arrays import EPSILON, Floats
from heldout_core.models.linear.problem import LogisticProblem
from heldout_core.models.linear.products import (
    allocate_float32_rows,
    compute_gram,
    compute_scales,
    standardize_features,
)

MAX_EIGENPROBLEM_SIZE = 2000
LEADING_AXIS_COUNT = 256
MIN_PIVOTING_SIZE = 100
ROWS_PER_BLOCK = 2048
# An axis whose variance is below this multiple of `l2` adds negligible curvature to the loss.
NEGLIGIBLE_VARIANCE_RATIO = 1e-2
# float32 resolves the axes whose variance is at least this fraction of the largest variance.
MIN_FLOAT32_VARIANCE_RATIO = 1e-6


@dataclass(frozen=True)
class Axes:
    """r axes. `project` maps (·, p) to (·, r), and `expand` is its transpose."""

    scores: Floats  # (r, n) with unit variance, laid out by `allocate_float32_rows`
    scales: Floats
    project: Callable[[Floats], Floats]
    expand: Callable[[Floats], Floats]

    @classmethod
    def from_features(
        cls, scores: Floats, project: Callable[[Floats], Floats], expand: Callable[[Floats], Floats]
    ) -> Self:
        scales = compute_scales(scores)
        return cls(standardize_features(scores, scales), scales, project, expand)


def compute_principal_axes(problem: LogisticProblem, l2: float) -> Axes:
    """Return the axes whose variance is not negligible relative to `l2`, largest variance first."""
    features = problem.features
    p, n = features.shape
    if _are_nearly_uncorrelated(problem):
        return Axes(problem.standardized, problem.scales, lambda w: w, lambda w: w)
    if min(p, n) > MAX_EIGENPROBLEM_SIZE:
        return _compute_randomized_axes(features)
    if p > n:
        return _compute_row_space_axes(features, l2)
    covariance = compute_gram(features) / n
    variances, eigenvectors = _compute_eigenpairs(covariance, NEGLIGIBLE_VARIANCE_RATIO * l2)
    # Eigenvalues are accurate to about ε times the largest, so the test allows for that error.
    retained = variances + 10 * EPSILON * variances.max(initial=0) > NEGLIGIBLE_VARIANCE_RATIO * l2
    basis, variances = eigenvectors.T[retained][::-1].copy(), variances[retained][::-1]
    if len(basis) and 1e30 > variances[-1] > max(MIN_FLOAT32_VARIANCE_RATIO * variances[0], 1e-30):
        scales, scores = np.sqrt(variances), allocate_float32_rows(len(basis), n)
        whitening = (basis / scales[:, None]).astype(np.float32)

        def whiten_block(block: slice) -> None:
            np.matmul(whitening, features[:, block].astype(np.float32), out=scores[:, block])

        parallel.parallel_map(
            whiten_block, parallel.split_into_blocks(n, ROWS_PER_BLOCK), features.size
        )
        return Axes(scores, scales, *_build_basis_maps(basis))
    coordinates = basis @ features
    # The difference of two duplicate columns is an axis that contains only rounding error.
    is_significant = np.vecdot(coordinates, coordinates) > 1e-22 * n * (
        np.square(basis) @ covariance.diagonal()
    )
    return Axes.from_features(
        coordinates if is_significant.all() else coordinates[is_significant],
        *_build_basis_maps(basis[is_significant]),
    )


def _compute_eigenpairs(covariance: Floats, min_eigenvalue: float) -> tuple[Floats, Floats]:
    """Return the eigenpairs of `covariance`, including all those above `min_eigenvalue`.

    Polynomial features have a low numerical rank, which pivoted Cholesky finds quickly.
    """
    p, pivot_tolerance = len(covariance), min_eigenvalue / 100
    if p >= MIN_PIVOTING_SIZE and pivot_tolerance > EPSILON * covariance.trace():
        factor, pivots, rank, _ = lapack.dpstrf(covariance, pivot_tolerance, lower=True)
        if rank < p / 2:
            range_basis = np.linalg.qr(np.tril(factor[:, :rank])[pivots.argsort()])[0]
            variances, eigenvectors = np.linalg.eigh(range_basis.T @ covariance @ range_basis)
            return variances, range_basis @ eigenvectors
    return np.linalg.eigh(covariance)


def _are_nearly_uncorrelated(problem: LogisticProblem) -> bool:
    """Whether a row sample shows similar scales and weak correlation, so no rotation is needed."""
    p, n = problem.features.shape
    is_scaled = p and problem.scales.max() < 2 * problem.scales.min()
    if not is_scaled or p > MAX_EIGENPROBLEM_SIZE or not (stride := n // (10 * p + 100)):
        return False
    sample = problem.features[:, ::stride] / problem.scales[:, None]
    return not lapack.dpotrf(compute_gram(sample) / sample.shape[1] - 0.2 * np.eye(p))[1]


def _build_basis_maps(
    basis: Floats,
) -> tuple[Callable[[Floats], Floats], Callable[[Floats], Floats]]:
    """Return the `project` and `expand` functions of an orthonormal `basis` (r, p)."""
    return lambda weights: weights @ basis.T, lambda weights: weights @ basis


def _compute_row_space_axes(features: Floats, l2: float) -> Axes:
    """Return the axes for p > n: from the (n, n) Gram matrix if it is accurate, else by SVD."""
    n = features.shape[1]
    eigenvalues, eigenvectors = np.linalg.eigh(compute_gram(features.T))
    if 1e3 * EPSILON * eigenvalues[-1] < NEGLIGIBLE_VARIANCE_RATIO * l2 * n:
        retained = np.flatnonzero(eigenvalues > NEGLIGIBLE_VARIANCE_RATIO * l2 * n)[::-1]
        singular_values = np.sqrt(eigenvalues[retained])[:, None]
        right_vectors = eigenvectors.T[retained]
        dual_basis = right_vectors / singular_values
        return Axes.from_features(
            right_vectors * singular_values,
            lambda weights: weights @ features @ dual_basis.T,
            lambda weights: weights @ dual_basis @ features.T,
        )
    left_vectors, singular_values, right_vectors = np.linalg.svd(features, full_matrices=False)
    rank = np.count_nonzero(singular_values > n * EPSILON * singular_values[0])
    return Axes.from_features(
        right_vectors[:rank] * singular_values[:rank, None],
        *_build_basis_maps(left_vectors.T[:rank]),
    )


def _compute_randomized_axes(features: Floats) -> Axes:
    """Return the leading axes of a randomized range finder, then each feature's remainder.

    The result has more than p axes, but they form a tight frame: expand(project(w)) equals w and
    norms are preserved, which is all that the solver requires.
    """
    p, n = features.shape
    sketch = features @ np.random.default_rng(0).standard_normal((n, LEADING_AXIS_COUNT))
    basis = np.linalg.qr(sketch)[0].T
    leading_scores = basis @ features
    rotation = np.linalg.eigh(leading_scores @ leading_scores.T)[1].T[::-1]
    basis = rotation @ basis
    scores = np.empty((LEADING_AXIS_COUNT + p, n), dtype=np.float32)
    scores[:LEADING_AXIS_COUNT] = leading_scores = rotation @ leading_scores
    for block in parallel.split_into_blocks(n, ROWS_PER_BLOCK):
        scores[LEADING_AXIS_COUNT:, block] = features[:, block] - basis.T @ leading_scores[:, block]

    def project(weights: Floats) -> Floats:
        coordinates = weights @ basis.T
        return np.hstack([coordinates, weights - coordinates @ basis])

    def expand(weights: Floats) -> Floats:
        coordinates, remainder = weights[:, :LEADING_AXIS_COUNT], weights[:, LEADING_AXIS_COUNT:]
        return np.asarray(remainder + (coordinates - remainder @ basis.T) @ basis)

    return Axes.from_features(scores, project, expand)
