"""The logistic problem that the solvers share, and its optimality certificate.

    minimize  mean cross-entropy(W x + b, y) + l1 ‖W‖₁ + (l2 / 2) ‖W‖²

Shapes: n rows, p features, K classes. Arrays keep rows on the last axis, so that sums over classes
run along contiguous memory. Two classes have one row of weights, and class 0 has logit zero.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from heldout_core.arrays import Floats, Ints
from heldout_core.models.linear.passes import LOGIT_RANGE, compute_loss_and_gradient
from heldout_core.models.linear.products import compute_gram, compute_scales, standardize_features
from heldout_core.models.linear.sketch import compute_leverage

RELATIVE_GAP = 1e-7
GRADIENT_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Penalty:
    l1: float
    l2: float

    def compute_value(self, weights: Floats) -> float:
        return float(self.l1 * np.abs(weights).sum() + self.l2 / 2 * np.vdot(weights, weights))

    def compute_violations(self, weights: Floats, gradient: Floats) -> Floats:
        """Return each weight's violation of the KKT conditions. `gradient` is that of the loss."""
        smooth_gradient = gradient + self.l2 * weights
        violations_at_zero = np.maximum(np.abs(smooth_gradient) - self.l1, 0)
        return np.where(
            weights == 0, violations_at_zero, np.abs(smooth_gradient + self.l1 * np.sign(weights))
        )

    def compute_conjugate(self, correlations: Floats) -> tuple[float, float]:
        """Return the scale that makes a dual point feasible, and the penalty's convex conjugate."""
        if self.l2 > 0:
            return 1, float(np.square(np.maximum(correlations - self.l1, 0)).sum() / (2 * self.l2))
        max_correlation = float(correlations.max(initial=0))
        return self.l1 / max_correlation if max_correlation > self.l1 else 1, 0


@dataclass(frozen=True)
class Solution:
    weights: Floats  # (K, p), or (1, p) for two classes
    intercepts: Floats
    objective: float
    converged: bool
    outputs: Floats  # on the training rows: probabilities (K, n), or values (1, n)


@dataclass(frozen=True)
class Point:
    """The state at one parameter value. With K - 1 rows of logits, class 0 has logit zero."""

    logits: Floats
    probabilities: Floats  # (K, n)
    loss: float
    gradient: Floats  # of the loss, a row for each logit: in the intercept, then in the weights
    entropy: float  # the loss with the probabilities as targets


class LogisticProblem:
    """Centred features (p, n), and labels in which each of the classes 0 to K - 1 occurs."""

    def __init__(self, features: Floats, labels: Ints, weights: Floats | None = None) -> None:
        self.features, self.n, self.scales = features, len(labels), compute_scales(features)
        self.row_weights = np.empty(0) if weights is None else weights / weights.mean()
        self.class_totals = np.bincount(labels, None if weights is None else self.row_weights)
        self.class_count = len(self.class_totals)
        self._one_hot = (labels == np.arange(self.class_count)[:, None]).astype(float)

    @cached_property
    def standardized(self) -> Floats:
        return standardize_features(self.features, self.scales)

    @cached_property
    def leverage(self) -> Floats:
        return compute_leverage(self.standardized[:, : self.n])

    def compute_curvature(self, probabilities: Floats) -> Floats:
        """Return factors (K, n) whose product for two classes is their weight in the Hessian."""
        return probabilities * np.sqrt(self.row_weights) if len(self.row_weights) else probabilities

    def evaluate(self, parameters: Floats) -> Point:
        """Evaluate the loss. Each row of `parameters` holds a logit's intercept and weights."""
        active = np.flatnonzero(parameters[:, 1:].any(axis=0))
        all_features = np.arange(len(self.features))
        active_parameters = (
            parameters
            if len(active) == len(all_features)
            else parameters[:, np.append(0, active + 1)]
        )
        outputs = np.empty((len(parameters), self.n)), np.empty((self.class_count, self.n))
        arguments = (
            self.features,
            active,
            active_parameters,
            all_features,
            self._one_hot,
            self.row_weights,
        )
        loss, gradient = compute_loss_and_gradient(*arguments, outputs=outputs)
        return Point(*outputs, loss, gradient, loss - float(np.vdot(parameters, gradient)))

    def is_optimal(self, weights: Floats, point: Point, gradient: Floats, penalty: Penalty) -> bool:
        """Whether the optimality conditions hold or the duality gap is closed, on all features.

        The gap cannot close without a penalty, so the conditions are tested as well. They are
        measured in standard deviations of each feature, so that units do not matter.
        """
        intercept_gradient, gradient = gradient[:, 0], gradient[:, 1:]
        violations = penalty.compute_violations(weights, gradient)
        scale = np.sqrt(self.scales**2 + penalty.l2)
        if np.abs(intercept_gradient).max() <= GRADIENT_TOLERANCE and np.all(
            violations <= GRADIENT_TOLERANCE * scale
        ):
            return True
        tolerance = RELATIVE_GAP * (point.loss + penalty.compute_value(weights))

        def compute_gap(gradient_error: Floats) -> float:
            """Bound the gap at the residuals, if `gradient` is accurate to `gradient_error`."""
            if penalty.l2:
                return float(np.square(violations + gradient_error).sum() / (2 * penalty.l2))
            dual_scale = penalty.compute_conjugate(np.abs(gradient) + gradient_error)[0]
            inner_product = np.vdot(weights, gradient) + (np.abs(weights) * gradient_error).sum()
            return (
                float(penalty.compute_value(weights) + dual_scale * inner_product)
                if dual_scale
                else np.inf
            )

        if compute_gap(np.zeros(1)) > tolerance:
            return False
        # A feasible dual point needs exact class totals. By the Cauchy-Schwarz inequality, the
        # Newton step in the intercepts that gives them changes the gradient by at most
        # `gradient_error`.
        decrement = self._compute_intercept_decrement(point)
        if decrement > tolerance:
            return False
        gradient_error = self.scales * np.sqrt(decrement * self.row_weights.max(initial=1)) / 2
        dual_scale = penalty.compute_conjugate(np.abs(gradient) + gradient_error)[0]
        return (
            compute_gap(gradient_error)
            + 2 * (decrement + self._bound_divergence(point, dual_scale))
            <= tolerance
        )

    def _compute_intercept_decrement(self, point: Point) -> float:
        """Return the squared Newton decrement in the intercepts, or infinity for a large step."""
        pair_curvatures = compute_gram(self.compute_curvature(point.probabilities)) / self.n
        np.fill_diagonal(pair_curvatures, 0)
        intercept_gradient = point.gradient[1 - self.class_count :, 0]
        _, step, failed = lapack.dposv(
            (np.diag(pair_curvatures.sum(axis=1)) - pair_curvatures)[1:, 1:], intercept_gradient
        )
        return np.inf if failed or np.abs(step).max() > 0.1 else float(step @ intercept_gradient)

    def _bound_divergence(self, point: Point, dual_scale: float) -> float:
        """Bound the Kullback-Leibler divergence added by scaling the residuals by `dual_scale`."""
        if dual_scale == 1:
            return 0
        true_probabilities = np.einsum("kn,kn->n", point.probabilities, self._one_hot)
        ratios = np.minimum(
            (1 - dual_scale) / true_probabilities, LOGIT_RANGE + np.log(self.class_count)
        )
        ratios *= self.row_weights if len(self.row_weights) else 1
        return float((1 - dual_scale) * ratios @ (1 - true_probabilities) / self.n)
