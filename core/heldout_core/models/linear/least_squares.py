"""Least squares with an L2, L1 or elastic-net penalty, or none.

    minimize  ‖y - Xᵀw - b‖² / 2n + l1 ‖w‖₁ + (l2 / 2) ‖w‖²

The features X (p, n) are centred, so the intercept b is the mean of y. With row weights, those
means are weighted, and each row is multiplied by the square root of its weight.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_solve, lapack, svd

from heldout_core.arrays import EPSILON, Floats
from heldout_core.models.linear import coordinate_descent
from heldout_core.models.linear.krylov import solve_shifted_systems
from heldout_core.models.linear.lasso import MAX_STEPS
from heldout_core.models.linear.orthant import Orthant, compute_exact_step
from heldout_core.models.linear.problem import GRADIENT_TOLERANCE, RELATIVE_GAP, Penalty, Solution
from heldout_core.models.linear.products import (
    compute_gram,
    compute_scales,
    multiply_features,
    multiply_transposed,
    standardize_features,
)
from heldout_core.models.linear.working_set import (
    MAX_FACTORED_SET_SIZE,
    choose_working_features,
    choose_working_signs,
)

# Below this reciprocal condition number, the normal equations lose too many digits.
MIN_RCOND = 1e-11
MIN_RCOND_WITHOUT_REFINEMENT = 1e-7
MAX_GRAM_SIZE = 1500
MAX_TRIAL_SWEEPS, MAX_SWEEPS = 300, 5000
POINTS_PER_BATCH = 16
# With fewer features or rows than this, the cost of a factorization is negligible.
MIN_KRYLOV_SIZE = 400


def solve_least_squares_path(
    features: Floats,
    target: Floats,
    penalties: Sequence[Penalty],
    raise_if_cancelled: Callable[[], None],
    row_weights: Floats | None = None,
) -> Iterator[Solution]:
    """Yield the solution for each penalty, warm-started from the previous solution.

    `row_weights` (n,) have a mean of 1.
    """
    target_mean = np.average(target, weights=row_weights, keepdims=True)
    solver = _LeastSquaresSolver(features, target - target_mean, raise_if_cancelled, row_weights)
    points = [_Point(np.zeros(len(features)), solver.variance / 2, -solver.correlations)]
    for start in range(0, len(penalties), POINTS_PER_BATCH):
        batch = penalties[start : start + POINTS_PER_BATCH]
        points = (
            solver.solve_lasso_batch(batch, points[-1])
            if batch[0].l1
            else solver.evaluate(solver.solve_ridge_batch(batch))
        )
        outputs = multiply_features(np.array([point.weights for point in points]), features)
        outputs += target_mean
        for point, penalty, fitted_values in zip(points, batch, outputs, strict=True):
            objective = point.loss + penalty.compute_value(point.weights)
            converged = solver.is_optimal(point, penalty)
            yield Solution(
                point.weights[None], target_mean, objective, converged, fitted_values[None]
            )


class _Point(NamedTuple):
    weights: Floats
    loss: float
    gradient: Floats


class _LeastSquaresSolver:
    def __init__(
        self,
        features: Floats,
        target: Floats,
        raise_if_cancelled: Callable[[], None],
        row_weights: Floats | None,
    ) -> None:
        self.row_scales = None if row_weights is None else np.sqrt(row_weights)
        if self.row_scales is not None:
            features, target = features * self.row_scales, target * self.row_scales
        self.features, self.target, self.n = features, target, len(target)
        self.correlations = multiply_transposed(target[None], features)[0] / self.n
        self.raise_if_cancelled = raise_if_cancelled
        self.variance = float(target @ target) / self.n
        self.has_gram = len(features) <= min(MAX_GRAM_SIZE, self.n)
        if self.has_gram:
            self.scales = np.sqrt(np.where(self.gram.diagonal() > 0, self.gram.diagonal(), 1))
        else:
            self.scales = compute_scales(features)
        self._prefers_iterative = not self.has_gram

    @cached_property
    def gram(self) -> Floats:
        return compute_gram(self.features) / self.n

    @cached_property
    def kernel(self) -> Floats:
        kernel = compute_gram(self.features.T) / self.n
        # After centring, the vector of row scales is in the null space of XᵀX. Adding its outer
        # product removes that singularity and changes no solution.
        outer_product = 1 if self.row_scales is None else np.outer(self.row_scales, self.row_scales)
        return np.asarray(kernel + kernel.trace() / self.n**2 * outer_product)

    @cached_property
    def standardized(self) -> Floats:
        return standardize_features(self.features, self.scales)

    @cached_property
    def truncated_svd(self) -> tuple[Floats, Floats, Floats]:
        """Left singular vectors (p, r), singular values (r,) and target coordinates, for rank r."""
        left_vectors, singular_values, right_vectors = svd(
            self.features, full_matrices=False, check_finite=False
        )
        rank = np.count_nonzero(
            singular_values > max(self.features.shape) * EPSILON * singular_values[0]
        )
        return left_vectors[:, :rank], singular_values[:rank], right_vectors[:rank] @ self.target

    def solve_ridge_batch(self, penalties: Sequence[Penalty]) -> Floats:
        """Return the weights for each penalty: by Lanczos on large problems, else by Cholesky."""
        strengths = np.array([penalty.l2 for penalty in penalties])
        max_rank = min(self.features.shape)

        def multiply_gram(vector: Floats) -> Floats:
            self.raise_if_cancelled()
            fitted_values = multiply_features(vector[None], self.features)
            return multiply_transposed(fitted_values, self.features).ravel() / self.n

        if self._prefers_iterative and max_rank >= MIN_KRYLOV_SIZE and strengths.all():
            tolerance = GRADIENT_TOLERANCE * np.sqrt(self.variance) * self.scales.min()
            solutions = solve_shifted_systems(
                multiply_gram, self.correlations, strengths, tolerance, max_rank // 12
            )
            if solutions is not None:
                return solutions
            self._prefers_iterative = False
        return np.array([self._solve_ridge(l2) for l2 in strengths])

    def _solve_ridge(self, l2: float) -> Floats:
        """Solve by Cholesky on the smaller of XXᵀ and XᵀX, or by SVD if it is ill-conditioned.

        With `l2` = 0, the result is the minimum-norm solution.
        """
        self.raise_if_cancelled()
        is_tall = len(self.features) < self.n
        matrix = (self.gram if is_tall else self.kernel).T.copy(order="F")
        norm = lapack.dlange("1", matrix) + l2
        np.fill_diagonal(matrix, matrix.diagonal() + l2)
        factor, failed = lapack.dpotrf(matrix, lower=True, clean=False, overwrite_a=True)
        rcond = 0 if failed else l2 / norm
        if not failed and rcond < MIN_RCOND_WITHOUT_REFINEMENT:
            rcond = lapack.dpocon(factor, norm, "L")[0]
        if rcond < (MIN_RCOND if is_tall else MIN_RCOND_WITHOUT_REFINEMENT):
            axes, singular_values, target_coordinates = self.truncated_svd
            return np.asarray(
                axes @ (target_coordinates * singular_values / (singular_values**2 + self.n * l2))
            )
        solve = partial(cho_solve, (factor, True), check_finite=False)
        if not is_tall:
            return np.asarray(self.features @ solve(self.target) / self.n)
        weights = solve(self.correlations)
        if rcond >= MIN_RCOND_WITHOUT_REFINEMENT:
            return np.asarray(weights)
        # One step of iterative refinement on X recovers the digits lost in forming XXᵀ.
        gradient = self.features @ (weights @ self.features - self.target) / self.n + l2 * weights
        return np.asarray(weights - solve(gradient))

    def solve_lasso_batch(self, penalties: Sequence[Penalty], point: _Point) -> list[_Point]:
        return [point := self._solve_lasso(penalty, point) for penalty in penalties]

    def _solve_lasso(self, penalty: Penalty, point: _Point) -> _Point:
        """Minimize on a growing working set: by coordinate descent while fast, else exactly."""
        for _ in range(MAX_STEPS):
            self.raise_if_cancelled()
            if self.is_optimal(point, penalty):
                break
            if self._prefers_iterative:
                point, self._prefers_iterative = self._run_descent(penalty, point, MAX_TRIAL_SWEEPS)
                continue
            smooth_gradient = point.gradient + penalty.l2 * point.weights
            signs = choose_working_signs(point.weights, smooth_gradient, penalty.l1, self.scales)
            if np.count_nonzero(signs) <= MAX_FACTORED_SET_SIZE:
                point = self._take_exact_step(penalty, point, signs)
            else:
                point, has_converged = self._run_descent(penalty, point, MAX_SWEEPS)
                if not has_converged:
                    break
        return point

    def _take_exact_step(self, penalty: Penalty, point: _Point, signs: Floats) -> _Point:
        active, weights = np.flatnonzero(signs), point.weights.copy()
        hessian = (
            self.gram[np.ix_(active, active)]
            if self.has_gram
            else compute_gram(self.features[active]) / self.n
        )
        # The damping keeps duplicate columns factorizable. The next step corrects its bias.
        np.fill_diagonal(hessian, hessian.diagonal() * (1 + 1e-11))
        pseudo_gradient = point.gradient + penalty.l2 * weights + penalty.l1 * signs
        orthant = Orthant(
            signs[active],
            weights[active],
            pseudo_gradient[active],
            np.full(len(active), penalty.l2),
        )
        weights[active] += compute_exact_step(hessian, orthant, 0)
        return self.evaluate(weights[None])[0]

    def _run_descent(self, penalty: Penalty, point: _Point, max_sweeps: int) -> tuple[_Point, bool]:
        """Run coordinate descent. Return the new point, and whether it converged."""
        weights, loss, gradient = point.weights.copy(), point.loss, point.gradient
        active = choose_working_features(weights[None], gradient[None], penalty.l1)
        scales, violations = self.scales[active], penalty.compute_violations(weights, gradient)
        # A loose tolerance suffices while features are still entering the working set.
        max_inactive_violation = (violations / self.scales)[weights == 0].max(initial=0)
        min_tolerance = (
            RELATIVE_GAP
            * (loss + penalty.compute_value(weights))
            / 4
            / (np.abs(weights) @ self.scales + 1)
        )
        tolerance = max(
            1e-2 * max_inactive_violation, 1e-5 * (violations / self.scales).max(), min_tolerance
        )
        scaled_weights, has_converged = coordinate_descent.run_coordinate_descent(
            self.standardized,
            self.n,
            active,
            weights[active] * scales,
            gradient[active] / scales,
            (penalty.l1 / scales, penalty.l2 / scales**2),
            tolerance,
            max_sweeps,
        )
        weights[active] = scaled_weights / scales
        return self.evaluate(weights[None])[0], has_converged

    def evaluate(self, weights: Floats) -> list[_Point]:
        """Return the loss and gradient for each row of `weights`, from XXᵀ if that is accurate."""
        if self.has_gram:
            gradients = weights @ self.gram - self.correlations
            losses = (self.variance + np.vecdot(weights, gradients - self.correlations)) / 2
            rounding_error = EPSILON * (self.variance + (np.abs(weights) @ self.scales) ** 2)
        if not self.has_gram or np.any(rounding_error > 1e-10 * losses):
            residuals = multiply_features(weights, self.features) - self.target
            losses = np.vecdot(residuals, residuals) / (2 * self.n)
            gradients = multiply_transposed(residuals, self.features) / self.n
        return list(map(_Point, weights, losses.tolist(), gradients))

    def is_optimal(self, point: _Point, penalty: Penalty) -> bool:
        """Whether the optimality conditions hold or the duality gap is closed."""
        weights, loss, gradient = point
        scale = np.hypot(self.scales, np.sqrt(penalty.l2)) * np.sqrt(self.variance)
        if np.all(penalty.compute_violations(weights, gradient) <= GRADIENT_TOLERANCE * scale):
            return True
        # The dual point is the residual vector, scaled to be feasible.
        dual_scale, conjugate = penalty.compute_conjugate(np.abs(gradient))
        dual_objective = (
            dual_scale * (self.variance - weights @ self.correlations)
            - dual_scale**2 * loss
            - conjugate
        )
        objective = loss + penalty.compute_value(weights)
        return bool(objective - dual_objective <= RELATIVE_GAP * objective)
