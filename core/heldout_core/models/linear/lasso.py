"""Logistic regression with an L1 or elastic-net penalty, on a working set of weights.

The working set holds the nonzero weights and the zeros that most violate the optimality conditions.
Each round takes a proximal Newton step, or runs orthant-wise L-BFGS if that has been cheaper.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from heldout_core.arrays import Floats
from heldout_core.models.linear.newton import ProximalNewton
from heldout_core.models.linear.orthant_lbfgs import OrthantWiseLbfgs
from heldout_core.models.linear.problem import LogisticProblem, Penalty, Solution
from heldout_core.models.linear.working_set import choose_working_features, choose_working_signs

MAX_STEPS = 500
MAX_DESCENTS = 12


def solve_lasso_path(
    problem: LogisticProblem, penalties: Sequence[Penalty], raise_if_cancelled: Callable[[], None]
) -> Iterator[Solution]:
    """Yield the solution for each penalty, warm-started from the previous solution."""
    log_counts = np.log(problem.class_totals)
    intercepts = log_counts[1:] - log_counts[0] if problem.class_count == 2 else log_counts
    parameters = np.column_stack([intercepts, np.zeros((len(intercepts), len(problem.features)))])
    intercepts, weights = parameters[:, 0], parameters[:, 1:]
    point = problem.evaluate(parameters)
    newton = ProximalNewton(problem)
    descent = OrthantWiseLbfgs(problem, raise_if_cancelled)
    for penalty in penalties:
        newton.reset_state()
        for step_count in range(MAX_STEPS + 1):
            raise_if_cancelled()
            converged = problem.is_optimal(weights, point, point.gradient, penalty)
            if converged or step_count == MAX_STEPS or newton.has_stalled:
                break
            smooth_gradient = point.gradient[:, 1:] + penalty.l2 * weights
            signs = choose_working_signs(weights, smooth_gradient, penalty.l1, problem.scales)
            max_steps_per_digit = _estimate_newton_cost(problem, signs)
            if descent.steps_per_digit < max_steps_per_digit and step_count < MAX_DESCENTS:
                active = choose_working_features(weights, smooth_gradient, penalty.l1)
                new_parameters = parameters.copy()
                descent.run_descent(penalty, point, new_parameters, active, max_steps_per_digit)
                # Stalled L-BFGS leaves many nonzero weights, which Newton steps would have to
                # remove.
                has_stalled = descent.steps_per_digit > max_steps_per_digit
                if has_stalled:
                    descent.steps_per_digit *= 3
                if not has_stalled or np.count_nonzero(new_parameters) <= np.count_nonzero(signs):
                    parameters[:] = new_parameters
                    point = problem.evaluate(parameters)
            else:
                point = newton.take_step(penalty, point, parameters, signs)
        objective = point.loss + penalty.compute_value(weights)
        yield Solution(weights.copy(), intercepts.copy(), objective, converged, point.probabilities)


def _estimate_newton_cost(problem: LogisticProblem, signs: Floats) -> float:
    """Return the cost of a Newton step, which gains about one digit, in L-BFGS steps.

    The cost terms are rough estimates in nanoseconds.
    """
    (p, n), class_count = problem.features.shape, problem.class_count
    parameter_count = np.count_nonzero(signs) + class_count
    feature_count = np.count_nonzero(signs.any(axis=0)) + 1
    hessian_cost = (
        min(n, 200 * feature_count) * class_count * feature_count * (0.5 + feature_count / 100)
        + 3e4 * class_count**2
    )
    pass_cost = n * (p * (0.3 + class_count / 25) + 3 * class_count)
    newton_cost = (
        pass_cost + hessian_cost / 3 + parameter_count**3 / 100 + 15 * parameter_count**2 + 2e5
    )
    return float(
        newton_cost
        / (
            n * (feature_count * (0.15 + class_count / 60) + class_count)
            + 30 * parameter_count
            + 6e4
        )
    )
