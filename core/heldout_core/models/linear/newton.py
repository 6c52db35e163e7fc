"""Proximal Newton steps for the L1 solver. Their convergence is insensitive to collinearity.

Each step minimizes a quadratic model over a working set of weights, on standardized features. The
Hessian is estimated from a row sample, then maintained by BFGS updates while convergence is fast.
"""

from itertools import pairwise

import numpy as np
from scipy.linalg import blas

from heldout_core.arrays import Floats, Ints, find_unique
from heldout_core.models.linear.orthant import Orthant, compute_exact_step, compute_iterative_step
from heldout_core.models.linear.problem import LogisticProblem, Penalty, Point
from heldout_core.models.linear.sketch import compute_sampled_gram, sample_class_pairs
from heldout_core.models.linear.working_set import (
    MAX_FACTORED_SET_SIZE,
    NEAR_ACTIVE_FRACTION,
    choose_working_signs,
)

INITIAL_DAMPING, MIN_DAMPING, MAX_DAMPING = 1e-4, 1e-11, 1e6
# The Hessian is reused while each step reduces the gradient norm to at most this fraction.
HESSIAN_REUSE_RATIO = 0.4
ROWS_PER_WEIGHT = 60


class ProximalNewton:
    def __init__(self, problem: LogisticProblem) -> None:
        self._problem, self._scales = problem, np.append(1, problem.scales)
        self._flat_indices: Ints = np.empty(0, dtype=np.intp)
        self._hessian: Floats = np.empty((0, 0))
        self.reset_state()

    def reset_state(self) -> None:
        """Reset the damping and the sample size for the next penalty of the path."""
        self._damping = INITIAL_DAMPING
        self._last_gradient_norm = np.inf
        self._sample_multiplier = 1.0

    @property
    def has_stalled(self) -> bool:
        return self._damping > MAX_DAMPING

    def take_step(self, penalty: Penalty, point: Point, parameters: Floats, signs: Floats) -> Point:
        """Update `parameters` (K, 1 + p) in place, and return the new point."""
        problem, flat_indices = self._problem, _find_flat_indices(signs)
        rows, columns = np.divmod(flat_indices, parameters.shape[1])
        is_weight = columns > 0
        scales = self._scales[columns]
        initial_values = parameters.take(flat_indices)
        l2, signs = penalty.l2 * is_weight, signs[rows, columns - 1] * is_weight
        pseudo_gradient = (
            point.gradient.take(flat_indices) + l2 * initial_values + penalty.l1 * signs
        ) / scales
        orthant = Orthant(signs, initial_values * scales, pseudo_gradient, l2 / scales**2)
        if len(flat_indices) > MAX_FACTORED_SET_SIZE:
            coordinates = rows + problem.class_count - len(parameters), columns - 1
            step = compute_iterative_step(problem, point, orthant, coordinates, self._damping)
        else:
            hessian = self._get_hessian(
                flat_indices, penalty, point, parameters, float(np.linalg.norm(pseudo_gradient))
            )
            step = compute_exact_step(hessian, orthant, self._damping)
        slope, new_parameters = float(pseudo_gradient @ step), parameters.copy()
        objective = point.loss + penalty.compute_value(parameters[:, 1:])
        for length in 0.5 ** np.arange(20 if slope < 0 else 0):
            new_parameters.put(flat_indices, (orthant.parameters + length * step) / scales)
            new_point = problem.evaluate(new_parameters)
            if (
                new_point.loss + penalty.compute_value(new_parameters[:, 1:]) - objective
                <= 1e-4 * length * slope + 1e-14
            ):
                self._apply_bfgs_update(
                    new_parameters - parameters, new_point.gradient - point.gradient
                )
                # Levenberg-Marquardt: decrease the damping after a full step, else increase it.
                self._damping = max(self._damping * (0.1 if length == 1 else 4), MIN_DAMPING)
                parameters[:] = new_parameters
                return new_point
        self._damping *= 1e3
        return point

    def _get_hessian(
        self,
        flat_indices: Ints,
        penalty: Penalty,
        point: Point,
        parameters: Floats,
        gradient_norm: float,
    ) -> Floats:
        has_progressed = gradient_norm < HESSIAN_REUSE_RATIO * self._last_gradient_norm
        self._last_gradient_norm = gradient_norm
        if (
            not has_progressed
            or not np.isin(flat_indices, self._flat_indices, assume_unique=True).all()
        ):
            weights = parameters[:, 1:]
            smooth_gradient = point.gradient[:, 1:] + penalty.l2 * parameters[:, 1:]
            near_active_signs = choose_working_signs(
                weights, smooth_gradient, NEAR_ACTIVE_FRACTION * penalty.l1, self._problem.scales
            )
            self._flat_indices = find_unique(
                np.append(flat_indices, _find_flat_indices(near_active_signs))
            )
            self._hessian = self._sample_hessian(point, len(parameters))
            self._sample_multiplier *= 1.5
        indices = self._flat_indices.searchsorted(flat_indices)
        return self._hessian.take(indices, axis=0).take(indices, axis=1)

    def _sample_hessian(self, point: Point, logit_count: int) -> Floats:
        problem = self._problem
        rows, columns = np.divmod(self._flat_indices, len(self._scales))
        starts = np.searchsorted(
            rows + problem.class_count - logit_count, np.arange(problem.class_count + 1)
        )
        class_slices = [slice(*bounds) for bounds in pairwise(starts)]
        hessian = np.zeros((len(rows), len(rows)))
        rows_per_class = ROWS_PER_WEIGHT * self._sample_multiplier * np.diff(starts).max()
        pairs = sample_class_pairs(
            problem.compute_curvature(point.probabilities), problem.leverage, rows_per_class
        )
        for a, b, sampled_rows, root_weights in pairs:
            first, second, first_size = class_slices[a], class_slices[b], starts[a + 1] - starts[a]
            # Two classes with many weights share most of their features.
            active = find_unique(pair_columns := np.concatenate([columns[first], columns[second]]))
            block = compute_sampled_gram(problem.features, active - 1, sampled_rows, root_weights)
            indices = active.searchsorted(pair_columns)
            block = block.take(indices, axis=0).take(indices, axis=1)
            hessian[first, first] += block[:first_size, :first_size]
            hessian[second, second] += block[first_size:, first_size:]
            hessian[first, second] = -block[:first_size, first_size:]
            hessian[second, first] = -block[first_size:, :first_size]
        hessian /= self._scales[columns]
        hessian /= self._scales[columns, None]
        return hessian

    def _apply_bfgs_update(self, displacement: Floats, gradient_change: Floats) -> None:
        step = (displacement * self._scales).take(self._flat_indices)
        gradient_change = (gradient_change / self._scales).take(self._flat_indices)
        predicted_change = self._hessian @ step
        if step @ gradient_change > 0.1 * (step @ predicted_change) > 1e-13 * (step @ step):
            for vector, sign in (gradient_change, 1), (predicted_change, -1):
                blas.dger(
                    sign / (step @ vector), vector, vector, a=self._hessian.T, overwrite_a=True
                )


def _find_flat_indices(signs: Floats) -> Ints:
    """Return the flat indices in (K, 1 + p) of the intercepts and the weights with nonzero sign."""
    return np.flatnonzero(np.hstack([np.ones((len(signs), 1)), signs]))
