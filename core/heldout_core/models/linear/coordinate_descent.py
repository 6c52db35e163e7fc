"""Coordinate descent for the lasso with Anderson acceleration. Fast without collinearity.

Like the logistic solvers, it uses float32 features and accumulates only changes from the start.
"""

import numpy as np

from heldout_core.arrays import Floats, Ints
from heldout_core.compiled import jit_compile

# Anderson's extrapolation combines this many sweeps.
ANDERSON_WINDOW = 8


def run_coordinate_descent(
    features: Floats,
    n: int,
    active: Ints,
    initial_weights: Floats,
    gradient: Floats,
    penalties: tuple[Floats, Floats],
    tolerance: float,
    max_sweeps: int,
) -> tuple[Floats, bool]:
    """Return the weights of the `active` features, and whether they converged.

    The features have unit variance. `gradient` is the gradient of the loss at `initial_weights`,
    and `penalties` holds the l1 and l2 strength of each weight.
    """
    l1, l2 = penalties
    weights = np.tile(initial_weights, (ANDERSON_WINDOW + 1, 1))
    fitted_changes = np.zeros((ANDERSON_WINDOW + 1, features.shape[1]), dtype=np.float32)

    def compute_objective_change(candidate: Floats, fitted_change: Floats) -> float:
        loss = gradient @ (candidate - initial_weights) + np.square(
            fitted_change, dtype=float
        ).sum() / (2 * n)
        return float(
            loss
            + l1 @ (np.abs(candidate) - np.abs(initial_weights))
            + l2 @ (candidate**2 - initial_weights**2) / 2
        )

    for _ in range(max_sweeps // ANDERSON_WINDOW):
        if _run_sweeps(features, n, active, gradient, l1, l2, weights, fitted_changes) <= tolerance:
            return weights[-1], True
        steps = np.diff(weights, axis=0)
        step_gram = steps @ steps.T
        coefficients = np.linalg.solve(
            step_gram + 1e-12 * step_gram.trace() * np.eye(ANDERSON_WINDOW),
            np.ones(ANDERSON_WINDOW),
        )
        coefficients /= coefficients.sum()
        weights[0] = coefficients @ weights[1:]
        fitted_changes[0] = coefficients @ fitted_changes[1:]
        if compute_objective_change(weights[0], fitted_changes[0]) > compute_objective_change(
            weights[-1], fitted_changes[-1]
        ):
            weights[0], fitted_changes[0] = weights[-1], fitted_changes[-1]
    return weights[-1], False


@jit_compile
def _run_sweeps(
    features: Floats,
    n: int,
    active: Ints,
    gradient: Floats,
    l1: Floats,
    l2: Floats,
    weights: Floats,
    fitted_changes: Floats,
) -> float:
    """Fill each row of `weights` and `fitted_changes` by one sweep from the previous row.

    Returns the largest absolute weight update of the last sweep.
    """
    for sweep in range(1, len(weights)):
        fitted_change, max_update = fitted_changes[sweep], 0.0
        for i in range(len(fitted_change)):
            fitted_change[i] = fitted_changes[sweep - 1, i]
        for j in range(len(active)):
            feature, product, old_weight = features[active[j]], np.float32(0), weights[sweep - 1, j]
            # Zero weights rarely change, so only the first sweep updates them.
            if old_weight == 0 and sweep > 1:
                weights[sweep, j] = 0
                continue
            for i in range(len(fitted_change)):
                product += feature[i] * fitted_change[i]
            unpenalized_weight = old_weight - gradient[j] - product / n
            weights[sweep, j] = new_weight = (
                np.sign(unpenalized_weight) * max(abs(unpenalized_weight) - l1[j], 0) / (1 + l2[j])
            )
            if new_weight != old_weight:
                displacement = np.float32(new_weight - old_weight)
                max_update = max(max_update, abs(new_weight - old_weight))
                for i in range(len(fitted_change)):
                    fitted_change[i] += displacement * feature[i]
    return max_update
