"""Logistic regression with an L2 penalty or none: preconditioned L-BFGS on the principal axes.

Descents run on whitened scores, and the gradient between them is taken on the full features, so
the dropped axes do not limit the accuracy.

At the optimum the K rows of weights sum to zero, so the unknowns are the K - 1 differences U from
class 0, and ‖W‖² is tr(Uᵀ M U) with the coupling M = I - 1/K.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from heldout_core.arrays import Floats
from heldout_core.models.linear.axes import compute_principal_axes
from heldout_core.models.linear.lbfgs import MAX_GRADIENT_REDUCTION, Descent, LbfgsHistory
from heldout_core.models.linear.preconditioner import Preconditioner
from heldout_core.models.linear.problem import (
    GRADIENT_TOLERANCE,
    RELATIVE_GAP,
    LogisticProblem,
    Penalty,
    Solution,
)
from heldout_core.models.linear.sketch import compute_class_curvatures

MAX_REFINEMENTS = 10
MAX_STEPS = 300
HISTORY_SIZE = 20
PROXIMAL_STRENGTH = 1e-7


def solve_ridge_path(
    problem: LogisticProblem, strengths: Sequence[float], raise_if_cancelled: Callable[[], None]
) -> Iterator[Solution]:
    """Yield the solution for each L2 strength, warm-started from the previous solution."""
    solver = _RidgeSolver(problem, min(strengths), raise_if_cancelled)
    return (solver.solve_for_strength(strength) for strength in strengths)


class _RidgeSolver:
    def __init__(
        self, problem: LogisticProblem, min_strength: float, raise_if_cancelled: Callable[[], None]
    ) -> None:
        self.problem, self.raise_if_cancelled = problem, raise_if_cancelled
        self.axes, logit_count = (
            compute_principal_axes(problem, min_strength),
            problem.class_count - 1,
        )
        self.coupling = np.eye(logit_count) - (1 / problem.class_count if logit_count > 1 else 0)
        self.inverse_coupling = np.eye(logit_count) + (1 if logit_count > 1 else 0)
        self.l2_curvature, scores = self._whiten_penalty(min_strength), self.axes.scores
        self.preconditioner = Preconditioner(scores, problem.n, self.l2_curvature, self.coupling)
        self.history = LbfgsHistory((logit_count, 1 + len(scores)), HISTORY_SIZE)
        self.parameters = np.zeros((logit_count, 1 + len(problem.features)))
        self.parameters[:, 0] = np.log(problem.class_totals[1:] / problem.class_totals[0])
        self.point, self.slow_step_count = problem.evaluate(self.parameters), 0

    def _whiten_penalty(self, l2: float) -> Floats:
        return np.concatenate([[0], l2 / self.axes.scales**2])

    def solve_for_strength(self, l2: float) -> Solution:
        """Minimize the objective for `l2` by iterative refinement, updating `parameters`."""
        problem, axes, penalty = self.problem, self.axes, Penalty(0, l2)
        weights, penalties = self.parameters[:, 1:], self._whiten_penalty(l2)
        self.preconditioner.set_penalties(penalties)

        def compute_gradient() -> Floats:
            return np.asarray(self.point.gradient[:, 1:] + l2 * self.coupling @ weights)

        for refinement in range(MAX_REFINEMENTS + 1):
            parameters, gradient = _expand_differences(self.parameters, self.point.gradient)
            converged = problem.is_optimal(parameters[:, 1:], self.point, gradient, penalty)
            objective = self.point.loss + penalty.compute_value(parameters[:, 1:])
            if converged or refinement == MAX_REFINEMENTS:
                break
            projected_gradient = axes.project(gradient := compute_gradient())
            if l2 > 0 and refinement > 0:
                # In the axes' orthogonal complement the Hessian is the penalty's, which is easy to
                # invert.
                complement_step = (
                    self.inverse_coupling @ (axes.expand(projected_gradient) - gradient) / l2
                )
                if -np.vdot(complement_step, gradient) / 2 > RELATIVE_GAP * objective / 10:
                    weights += complement_step
                    self.point = problem.evaluate(self.parameters)
                    projected_gradient = axes.project(compute_gradient())
            whitened_gradient = np.hstack(
                [self.point.gradient[:, :1], projected_gradient / axes.scales]
            )
            displacement = self._run_lbfgs(whitened_gradient, penalties, objective)
            displacement = np.hstack(
                [displacement[:, :1], axes.expand(displacement[:, 1:] / axes.scales)]
            )
            self._apply_displacement(displacement, penalty, objective)
        outputs = self.point.probabilities
        return Solution(
            parameters[:, 1:].copy(), parameters[:, 0].copy(), objective, converged, outputs
        )

    def _apply_displacement(self, displacement: Floats, penalty: Penalty, objective: float) -> None:
        """Apply `displacement` with backtracking, since a descent's float32 loss is inexact."""
        for length in 0.5 ** np.arange(10):
            point = self.problem.evaluate(parameters := self.parameters + length * displacement)
            weights = _expand_differences(parameters, point.gradient)[0][:, 1:]
            if (
                point.loss + penalty.compute_value(weights)
                <= objective * (1 + RELATIVE_GAP) + 1e-14
            ):
                self.parameters[:], self.point = parameters, point
                return
            self.history.pair_count = 0

    def _run_lbfgs(self, gradient: Floats, penalties: Floats, objective: float) -> Floats:
        """Run L-BFGS from the point with `gradient` (K - 1, 1 + r). Return the displacement."""
        problem, preconditioner, history = self.problem, self.preconditioner, self.history
        descent = Descent(problem, self.point, self.axes.scores, np.arange(len(self.axes.scores)))
        squared_norm = float(np.vdot(gradient, gradient))
        min_squared_norm = max(
            MAX_GRADIENT_REDUCTION * squared_norm,
            (GRADIENT_TOLERANCE / (1000 if penalties.any() else 2)) ** 2,
        )
        # Without a penalty, rounding error in the gradient would move the weights without bound
        # along a flat direction. A proximal term prevents that, and decreases with the gradient.
        l2_curvature = penalties + PROXIMAL_STRENGTH * np.sqrt(squared_norm)
        # The stored curvature of the loss stays valid, so only the penalty's part is updated.
        history.gradient_changes += (
            self.coupling @ history.steps * (l2_curvature - self.l2_curvature)
        )
        self.l2_curvature = preconditioner.penalties = l2_curvature
        curvatures = compute_class_curvatures(problem.compute_curvature(self.point.probabilities))
        preconditioner.curvatures = curvatures
        # The weights of the gap's terms in `LogisticProblem.is_optimal`, the intercepts first.
        gap_weights = 1 / np.maximum(2 * penalties, 1e-200)
        gap_weights[0] = (4 + problem.class_count * gap_weights[1:].sum() / 4) / (
            curvatures.min() + 1e-14
        )
        for _ in range(MAX_STEPS):
            self.raise_if_cancelled()
            # Rebuilding once the slow steps have cost as much at most doubles the total cost.
            if self.slow_step_count >= min(max(preconditioner.rebuild_cost, 2), 100):
                preconditioner.rebuild_factor(
                    problem.compute_curvature(descent.compute_probabilities())
                )
                self.slow_step_count = history.pair_count = 0
            direction = -history.apply_inverse_hessian(
                gradient, preconditioner.apply_inverse_hessian
            )
            penalty_change = self.coupling @ direction * l2_curvature
            slope = float(np.vdot(gradient, direction))
            penalty_curvature = float(np.vdot(penalty_change, direction))
            length, gradient_change = descent.search_line(direction, slope, penalty_curvature)
            if length == 0:
                self.slow_step_count = MAX_STEPS
                break
            gradient_change += length * penalty_change
            history.add_pair(length * direction, gradient_change)
            gradient = gradient + gradient_change
            previous_squared_norm, squared_norm = squared_norm, float(np.vdot(gradient, gradient))
            if squared_norm > previous_squared_norm / 10:
                self.slow_step_count += 1
            objective += length * slope / 2
            gap = (gradient * (self.inverse_coupling @ gradient)).sum(axis=0) @ gap_weights
            if squared_norm <= min_squared_norm or gap <= RELATIVE_GAP * objective / 3:
                break
        return descent.displacement


def _expand_differences(differences: Floats, gradient: Floats) -> tuple[Floats, Floats]:
    """Return parameters that sum to zero over the K classes, and their gradient.

    With two classes, the single row is returned unchanged.
    """
    if len(differences) == 1:
        return differences, gradient
    parameters = np.vstack([np.zeros_like(differences[0]), differences])
    return parameters - parameters.mean(axis=0), np.vstack([-gradient.sum(axis=0), gradient])
