"""The line search and the L-BFGS history that the logistic solvers share.

A descent uses float32 features and accumulates only changes from its start, so its rounding errors
are relative to those changes. Between descents, the solvers recompute the gradient in float64
(iterative refinement).
"""

from collections.abc import Callable

import numpy as np

from heldout_core.arrays import Floats, Ints, Mask
from heldout_core.compiled import jit_compile
from heldout_core.models.linear.passes import compute_loss_and_gradient
from heldout_core.models.linear.problem import LogisticProblem, Point

# In float32, one descent can reduce the squared gradient norm by about this factor.
MAX_GRADIENT_REDUCTION = 1e-11
# The float32 rounding error of the loss, per unit of displacement.
LOSS_NOISE = 1e-8
# The loss along a line is treated as quadratic if the trapezoid rule has a smaller relative error.
QUADRATIC_TOLERANCE = 0.01
MAX_INTERPOLATION_RATIO = 5
MAX_LINE_SEARCH_STEPS = 40
# The loss can increase steeply just beyond a trial point, so extrapolation is limited.
MAX_EXTRAPOLATION_DISTANCE = 0.02


class Descent:
    """A displacement from `start` in the intercepts and the weights of the `active` features."""

    def __init__(
        self, problem: LogisticProblem, start: Point, features: Floats, active: Ints
    ) -> None:
        self._problem, self._start, self._features, self._active = problem, start, features, active
        self.displacement = np.zeros((len(start.logits), 1 + len(active)))
        # With the start's probabilities as targets, the loss changes only by a linear term, and its
        # gradient at the start is zero.
        self._gradient, self._loss = np.zeros_like(self.displacement), start.entropy

    def _evaluate_loss(
        self, displacement: Floats, outputs: tuple[Floats, Floats] | None = None
    ) -> tuple[float, Floats]:
        return compute_loss_and_gradient(
            self._features,
            self._active,
            displacement,
            self._active,
            self._start.probabilities,
            self._problem.row_weights,
            self._start.logits,
            outputs,
        )

    def compute_probabilities(self) -> Floats:
        if not self.displacement.any():
            return self._start.probabilities
        outputs = np.empty((len(self.displacement), 0)), np.empty_like(self._start.probabilities)
        self._evaluate_loss(self.displacement, outputs)
        return outputs[1]

    def search_line(
        self, direction: Floats, slope: float, l2_curvature: float, max_length: float = np.inf
    ) -> tuple[float, Floats]:
        """Search along `direction` for a point that meets approximate strong Wolfe conditions.

        `slope` is the directional derivative of the objective, and `l2_curvature` is the second
        derivative of the penalty. Returns the step length, which is 0 if the search fails, and the
        change in the gradient of the loss.
        """
        length, low, low_slope, high, high_slope = 1.0, 0.0, slope, np.inf, np.inf
        best_step: tuple[float, float, Floats] = 0.0, 0.0, np.zeros_like(direction)
        loss_slope = float(np.vdot(self._gradient, direction))
        direction_norm = float(np.sqrt(np.vdot(direction, direction)))
        for _ in range(MAX_LINE_SEARCH_STEPS if slope < 0 else 0):
            displacement = self.displacement + length * direction
            loss, gradient = self._evaluate_loss(displacement)
            gradient_change: Floats = gradient - self._gradient
            noise = LOSS_NOISE * np.sqrt(np.vdot(displacement, displacement))
            slope_change = float(np.vdot(gradient_change, direction))
            loss_remainder = loss - self._loss - length * loss_slope
            new_slope = slope + slope_change + length * l2_curvature
            secant_ratio = slope / (slope - new_slope) if new_slope > slope else np.inf
            is_quadratic = (
                abs(loss_remainder - length * slope_change / 2)
                <= QUADRATIC_TOLERANCE * length * slope_change + noise + 1e-14
            )
            # Step to a nearby bound, since weights must become exactly zero.
            step_ratio = (
                max_length / length if max_length < 1.7 * secant_ratio * length else secant_ratio
            )
            is_trusted = (
                step_ratio <= 1
                or (step_ratio - 1) * length * direction_norm <= MAX_EXTRAPOLATION_DISTANCE
            )
            if (
                is_quadratic
                and is_trusted
                and 1 / MAX_INTERPOLATION_RATIO < step_ratio < MAX_INTERPOLATION_RATIO
            ):
                # Interpolation gives the minimizer and its gradient without another pass.
                best_step = (
                    step_ratio * length,
                    step_ratio**2 * loss_remainder,
                    step_ratio * gradient_change,
                )
                break
            has_decreased = loss_remainder + length * (slope + length * l2_curvature / 2) <= 1e-14
            if new_slope <= 0 or (new_slope <= -0.3 * slope and has_decreased):
                best_step = (length, loss_remainder, gradient_change)
                low = length
                low_slope = new_slope
                if new_slope >= 0.3 * slope or length >= max_length:
                    break
            else:
                high, high_slope = length, new_slope
            if high == np.inf:
                length = min(length * min(max(secant_ratio, 1.5), 8), max_length)
            else:
                length = low + (high - low) * np.clip(
                    low_slope / (low_slope - high_slope), 0.1, 0.9
                )
        length, loss_remainder, gradient_change = best_step
        self.displacement += length * direction
        self._gradient += gradient_change
        self._loss += length * loss_slope + loss_remainder
        return length, gradient_change


class LbfgsHistory:
    """The most recent steps and gradient changes, which define the L-BFGS inverse Hessian."""

    def __init__(self, shape: tuple[int, ...], history_size: int) -> None:
        self.steps, self.gradient_changes = np.zeros((2, history_size, *shape))
        self._all_free, self.pair_count = np.ones(shape, dtype=bool), 0

    def add_pair(self, step: Floats, gradient_change: Floats) -> None:
        index = self.pair_count % len(self.steps)
        self.steps[index] = step
        self.gradient_changes[index] = gradient_change
        self.pair_count += 1

    def apply_inverse_hessian(
        self, gradient: Floats, precondition: Callable[[Floats], Floats], free: Mask | None = None
    ) -> Floats:
        """Run the two-loop recursion on the `free` variables. `precondition` applies H₀."""
        history_size, vector = len(self.steps), gradient.copy()
        order = np.arange(max(self.pair_count - history_size, 0), self.pair_count) % history_size
        steps = self.steps.reshape(history_size, -1)
        gradient_changes = self.gradient_changes.reshape(history_size, -1)
        mask = (self._all_free if free is None else free).ravel()
        coefficients = _run_recursion_loop(
            vector.ravel(),
            steps,
            gradient_changes,
            mask,
            order[::-1].copy(),
            np.zeros(history_size),
        )
        vector = np.ascontiguousarray(precondition(vector))
        _run_recursion_loop(vector.ravel(), gradient_changes, steps, mask, order, coefficients)
        return vector


@jit_compile
def _run_recursion_loop(
    vector: Floats,
    inner_vectors: Floats,
    update_vectors: Floats,
    free: Mask,
    order: Ints,
    target_coefficients: Floats,
) -> Floats:
    """Run one loop of the two-loop recursion on `vector` in place, and return the coefficients.

    For each pair (u, v) of inner and update vectors, the coefficient is c = uᵀvector / uᵀv, and
    (target - c) v is added to `vector`. Pairs without positive curvature are skipped.
    """
    coefficients = np.zeros(len(target_coefficients))
    for pair in order:
        inner_vector = inner_vectors[pair]
        update_vector = update_vectors[pair]
        curvature = 0.0
        product = 0.0
        for i in range(len(vector)):
            curvature += inner_vector[i] * update_vector[i] * free[i]
            product += inner_vector[i] * vector[i] * free[i]
        if curvature > 0:
            coefficients[pair] = product / curvature
            factor = target_coefficients[pair] - coefficients[pair]
            for i in range(len(vector)):
                vector[i] += factor * update_vector[i] * free[i]
    return coefficients
