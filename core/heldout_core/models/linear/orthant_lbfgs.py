"""Orthant-wise L-BFGS (OWL-QN), the faster L1 solver when features are not collinear.

It needs no Hessian. Within a step, each weight keeps its sign or becomes zero.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from heldout_core.arrays import Floats, Ints, Mask
from heldout_core.compiled import jit_compile
from heldout_core.models.linear.lbfgs import MAX_GRADIENT_REDUCTION, Descent, LbfgsHistory
from heldout_core.models.linear.problem import (
    GRADIENT_TOLERANCE,
    RELATIVE_GAP,
    LogisticProblem,
    Penalty,
    Point,
)
from heldout_core.models.linear.sketch import compute_class_curvatures

HISTORY_SIZE = 20
MIN_STEPS_FOR_RATE_ESTIMATE = 12


@dataclass
class OrthantWiseLbfgs:
    problem: LogisticProblem
    raise_if_cancelled: Callable[[], None]
    steps_per_digit: float = 3.0
    """The number of steps per tenfold reduction of the gradient norm in the last descent."""
    _cached_history: tuple[Ints, LbfgsHistory] | None = None

    def run_descent(
        self,
        penalty: Penalty,
        point: Point,
        parameters: Floats,
        active: Ints,
        max_steps_per_digit: float,
    ) -> None:
        """Update the intercepts and the `active` weights in `parameters` (K, 1 + p) in place.

        Stops early if `steps_per_digit` exceeds `max_steps_per_digit`.
        """
        problem, columns = self.problem, np.append(0, active + 1)
        descent = Descent(problem, point, problem.standardized, active)
        scales = np.append(1, problem.scales[active])
        l1, l2 = penalty.l1 / scales, penalty.l2 / scales**2
        l1[0] = l2[0] = 0
        weights = parameters.take(columns, axis=1) * scales
        smooth_gradient = point.gradient.take(columns, axis=1) / scales + l2 * weights
        curvatures = compute_class_curvatures(problem.compute_curvature(point.probabilities))
        curvatures = curvatures[-len(parameters) :] + 1e-12
        tolerance = RELATIVE_GAP * (point.loss + penalty.compute_value(parameters[:, 1:]))
        if (
            self._cached_history is None
            or not np.array_equal(self._cached_history[0], active)
            or penalty.l2
        ):
            self._cached_history = active, LbfgsHistory(weights.shape, HISTORY_SIZE)
        history = self._cached_history[1]
        squared_norms: list[float] = []
        while True:
            self.raise_if_cancelled()
            signs, pseudo_gradient, max_violation, l1_norm = _choose_orthant(
                weights, smooth_gradient, l1
            )
            squared_norms.append(float(np.vdot(pseudo_gradient, pseudo_gradient)) + 1e-300)
            digit_count = math.log10(squared_norms[0] / min(squared_norms)) / 2
            steps_per_digit = len(squared_norms) / max(digit_count, 1e-3)
            if len(squared_norms) <= MIN_STEPS_FOR_RATE_ESTIMATE:
                steps_per_digit = min(steps_per_digit, self.steps_per_digit)
            self.steps_per_digit = steps_per_digit
            # An estimate of the duality gap in `LogisticProblem.is_optimal`.
            gap = 3 * max_violation * l1_norm + (
                0 if penalty.l2 else 4 * problem.class_count * (max_violation / (l1[-1] or 1)) ** 2
            )
            has_converged = max_violation <= GRADIENT_TOLERANCE / 2 or gap <= tolerance
            if (
                has_converged
                or squared_norms[-1] <= MAX_GRADIENT_REDUCTION * squared_norms[0]
                or self.steps_per_digit > max_steps_per_digit
            ):
                break
            free = signs != 0
            free[:, 0] = True
            precondition = partial(_apply_preconditioner, curvatures=curvatures, l2=l2, free=free)
            direction = -history.apply_inverse_hessian(pseudo_gradient, precondition, free)
            slope = np.vdot(pseudo_gradient, direction)
            projected_slope, max_length = _project_direction(
                direction, weights, signs, pseudo_gradient
            )
            # Projection can make the direction ascend. The projected gradient always descends.
            if projected_slope >= 0.1 * slope:
                direction = -pseudo_gradient / (curvatures + l2)
                projected_slope, max_length = _project_direction(
                    direction, weights, signs, pseudo_gradient
                )
            penalty_change = l2 * direction
            length, gradient_change = descent.search_line(
                direction, projected_slope, float(np.vdot(penalty_change, direction)), max_length
            )
            if length == 0:
                self.steps_per_digit = np.inf
                break
            step = length * direction
            gradient_change = gradient_change + length * penalty_change
            history.add_pair(step, gradient_change)
            weights += step
            smooth_gradient += gradient_change
            if length >= 0.999 * max_length:
                weights[(signs != 0) & (np.abs(weights) <= 1e-12 * np.abs(step))] = 0
            if len(weights) > 1 and len(
                dense_columns := np.flatnonzero(weights[:, 1:].all(axis=0)) + 1
            ):
                shift = _compute_optimal_shift(
                    weights[:, dense_columns], l1[dense_columns], l2[dense_columns]
                )
                weights[:, dense_columns] -= shift
                smooth_gradient[:, dense_columns] -= l2[dense_columns] * shift
        parameters[:, columns] = weights / scales


@jit_compile
def _choose_orthant(
    weights: Floats, smooth_gradient: Floats, l1: Floats
) -> tuple[Floats, Floats, float, float]:
    """Return the orthant's signs, the pseudo-gradient, its max norm and the weights' L1 norm.

    A zero weight gets the sign that decreases the objective. An intercept is free and has sign 0.
    """
    signs = np.empty_like(weights)
    pseudo_gradient = np.empty_like(weights)
    max_violation = 0.0
    l1_norm = 0.0
    for k in range(len(weights)):
        for j in range(len(l1)):
            weight, derivative = weights[k, j], smooth_gradient[k, j]
            sign = np.sign(weight) if weight else -np.sign(derivative) * (abs(derivative) > l1[j])
            signs[k, j] = sign if j else 0
            pseudo_gradient[k, j] = derivative + l1[j] * sign if sign else 0
            max_violation = max(max_violation, abs(pseudo_gradient[k, j]))
            l1_norm = l1_norm + abs(weight)
    return signs, pseudo_gradient, max_violation, l1_norm


@jit_compile
def _project_direction(
    direction: Floats, weights: Floats, signs: Floats, pseudo_gradient: Floats
) -> tuple[float, float]:
    """Project `direction` onto the orthant in place. Return its slope and maximum step length."""
    slope, max_length = 0.0, np.inf
    for k in range(len(weights)):
        for j in range(weights.shape[1]):
            if signs[k, j] * (weights[k, j] + direction[k, j]) < 0:
                direction[k, j] = -weights[k, j]
            if signs[k, j] * direction[k, j] < 0:
                max_length = min(max_length, -weights[k, j] / direction[k, j])
            slope += pseudo_gradient[k, j] * direction[k, j]
    return slope, max_length


def _compute_optimal_shift(weights: Floats, l1: Floats, l2: Floats) -> Floats:
    """Return the shift of each feature's weights, common to all classes, with the least penalty.

    The loss is invariant under such a shift, and the minimizer of the penalty is a median.
    """
    class_count = len(weights)
    offsets = np.linspace(-1, 1, class_count + 1)[:, None] * l1 / (l2 + 1e-100)
    candidates = np.vstack([weights, weights.mean(axis=0) + offsets])
    return np.asarray(np.partition(candidates, class_count, axis=0)[class_count])


def _apply_preconditioner(
    pseudo_gradient: Floats, curvatures: Floats, l2: Floats, free: Mask
) -> Floats:
    """Apply the inverse Hessian for uncorrelated features to the `free` weights.

    For a common shift of a feature's free weights, only classes fixed at zero add curvature.
    """
    if len(pseudo_gradient) == 1:
        return np.asarray(pseudo_gradient * free / (curvatures + l2))
    curvatures = curvatures * len(pseudo_gradient) / (len(pseudo_gradient) - 1)
    loss_fractions = free * curvatures / (curvatures + l2)
    fixed_curvature = curvatures.sum() - (loss_fractions * curvatures).sum(axis=0)
    common_step = (loss_fractions * pseudo_gradient).sum(axis=0) / np.maximum(
        fixed_curvature, curvatures.min()
    )
    return np.asarray(loss_fractions * (pseudo_gradient / curvatures + common_step))
