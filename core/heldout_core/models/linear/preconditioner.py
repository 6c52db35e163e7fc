"""An approximate inverse Hessian for the L2 solver: dense on the leading axes, else diagonal."""

from functools import cached_property

import numpy as np
from scipy.linalg import blas, lapack

from heldout_core.arrays import Floats
from heldout_core.models.linear.sketch import (
    compute_class_curvatures,
    compute_leverage,
    compute_sampled_gram,
    sample_class_pairs,
)

MAX_BLOCK_SIZE = 1536
ROWS_PER_WEIGHT = 30
# On a unit-variance axis with a larger penalty, the curvature of the loss is negligible.
MAX_DENSE_PENALTY = 0.3


class Preconditioner:
    """Covers the intercept and unit-variance `scores` (r, n), with one penalty per axis."""

    def __init__(self, scores: Floats, n: int, min_penalties: Floats, coupling: Floats) -> None:
        """`min_penalties` are the penalties at the end of the path."""
        self._scores, self._coupling, self.penalties = scores, coupling, min_penalties
        self._n = n
        self._max_dense_count = self._dense_count = self._count_dense_axes(min_penalties)
        self._factor: Floats | None = None
        self.curvatures: Floats = np.ones((len(coupling) + 1, 1))
        self._sample_multiplier = 1.0

    def _count_dense_axes(self, penalties: Floats) -> int:
        axis_count = int(np.count_nonzero(penalties < MAX_DENSE_PENALTY))
        return max(1, min(axis_count, MAX_BLOCK_SIZE // len(self._coupling)))

    def set_penalties(self, penalties: Floats) -> None:
        """Set the next penalties of the path. The Cholesky factor is kept until it is rebuilt."""
        self.penalties = penalties
        self._sample_multiplier = 1.0
        self._dense_count = self._count_dense_axes(penalties)

    @property
    def _rows_per_class(self) -> float:
        return self._sample_multiplier * max(
            ROWS_PER_WEIGHT * self._dense_count, 1000, self._n / 20
        )

    @property
    def rebuild_cost(self) -> float:
        """The cost of `rebuild_factor` in L-BFGS steps, from approximate flop counts."""
        r, n = self._scores.shape
        logit_count = len(self._coupling)
        dense_count = self._dense_count
        matrix_size, row_count = dense_count * logit_count, min(self._rows_per_class, n)
        flop_count = (
            matrix_size**3 / 3
            + 300 * matrix_size**2
            + row_count * logit_count * dense_count * (dense_count + 200)
        )
        flop_count += logit_count**2 * (50 * row_count + 1e6) + 300 * logit_count * n
        return float(flop_count / (n * (r * (7 + logit_count) + 130 * logit_count) + 3e6))

    @cached_property
    def _leverage(self) -> Floats:
        return compute_leverage(self._scores[: self._max_dense_count - 1, : self._n])

    def rebuild_factor(self, probabilities: Floats) -> None:
        self.curvatures = compute_class_curvatures(probabilities)
        logit_count, dense_count = len(self._coupling), self._dense_count
        hessian = np.zeros((logit_count, dense_count, logit_count, dense_count), dtype=np.float32)
        for a, b, rows, root_weights in sample_class_pairs(
            probabilities, self._leverage, self._rows_per_class
        ):
            block = compute_sampled_gram(
                self._scores, np.arange(-1, dense_count - 1), rows, root_weights
            )
            hessian[b - 1, :, b - 1] += block
            if a > 0:
                hessian[a - 1, :, a - 1] += block
                hessian[a - 1, :, b - 1] -= block
        # Repeated rebuilds indicate that the row sample is too small.
        self._sample_multiplier *= 1.3
        axis_indices = np.arange(dense_count)
        hessian[:, axis_indices, :, axis_indices] += (
            self.penalties[:dense_count, None, None] * self._coupling
        )
        matrix = hessian.reshape(logit_count * dense_count, -1).T
        diagonal = matrix.diagonal().copy()
        # float32 rounding can make the matrix indefinite. Use the least damping that corrects it.
        for damping in (1e-6, 1e-4, 1e-2, 1.0):
            np.fill_diagonal(matrix, diagonal * (1 + damping) + damping * 1e-6 * diagonal.mean())
            factor, failed = lapack.spotrf(matrix, lower=True, clean=False)
            if not failed:
                self._factor = factor
                return

    def apply_inverse_hessian(self, gradient: Floats) -> Floats:
        """Multiply `gradient` (K - 1, r) by the approximate inverse Hessian."""
        diagonal = self.curvatures + self.penalties + 1e-14
        step: Floats = gradient / diagonal[1:]
        if len(gradient) > 1:
            step += gradient.sum(axis=0) / diagonal[0]
        if self._factor is not None:
            dense_count = len(self._factor) // len(gradient)
            dense_part = gradient[:, :dense_count].astype(np.float32).ravel()
            dense_part = blas.strsv(self._factor, dense_part, lower=True)
            dense_part = blas.strsv(self._factor, dense_part, lower=True, trans=1)
            step[:, :dense_count] = dense_part.reshape(len(gradient), -1)
        return step
