"""Heldout's own numerical routes against the library calls that could replace them.

Times are CPU seconds on one thread, the best of TRIAL_COUNT. A ratio above 1 favours Heldout.
An optional argument multiplies the sizes of the problems.
"""

import sys
import time
from functools import partial

import lightgbm
import numpy as np
import torch
from sklearn.linear_model import Ridge, lasso_path
from threadpoolctl import threadpool_limits

from heldout_core.models.linear.least_squares import solve_least_squares_path
from heldout_core.models.linear.problem import RELATIVE_GAP, Penalty
from heldout_core.models.mlp.products import multiply_batched
from heldout_core.models.trees.forest import Forest

TRIAL_COUNT, PATH_LENGTH, PRODUCTS_PER_TRIAL = 3, 7, 20
MAX_LASSO_SWEEPS = 10_000
# Rows, columns, and the correlation of any two columns.
TABLES = [(50_000, 30, 0.0), (5_000, 300, 0.0), (5_000, 300, 0.95), (500, 3_000, 0.0)]
# Stacked networks, output width, input width and batch size.
PRODUCTS = [(8, 128, 128, 128), (1, 256, 784, 128), (1, 1024, 1024, 512)]


def measure_cpu_seconds(function, *arguments):
    """Return the shortest time and the result."""
    trial_seconds = []
    for _ in range(TRIAL_COUNT):
        started_at = time.process_time()
        result = function(*arguments)
        trial_seconds.append(time.process_time() - started_at)
    return min(trial_seconds), result


def make_table(row_count, column_count, correlation):
    """Return centred, column-major features and a standardized target."""
    generator = np.random.default_rng(0)
    x = np.sqrt(1 - correlation) * generator.normal(size=(row_count, column_count))
    x += np.sqrt(correlation) * generator.normal(size=(row_count, 1))
    y = x @ (generator.normal(size=column_count) / np.arange(1, column_count + 1))
    y += generator.normal(size=row_count) * y.std() / 2
    return np.asfortranarray(x - x.mean(axis=0)), (y - y.mean()) / y.std()


def solve_with_heldout(x, y, penalties):
    """Return the weights (points, columns). Like the other solvers, it also predicts `x`."""
    path = solve_least_squares_path(x.T, y, penalties, lambda: None)
    return np.vstack([solution.weights for solution in path])


def solve_with_ridge(x, y, penalties):
    """One target column for each penalty, so that the whole path shares one Gram matrix."""
    alphas = np.array([penalty.l2 * len(y) for penalty in penalties])
    ridge = Ridge(alphas, fit_intercept=False, copy_X=False, solver="cholesky")
    ridge.fit(x, np.tile(y[:, None], len(alphas))).predict(x)
    return ridge.coef_


def solve_with_lasso_path(x, y, penalties):
    alphas = [penalty.l1 for penalty in penalties]
    weights = lasso_path(x, y, alphas=alphas, tol=RELATIVE_GAP, max_iter=MAX_LASSO_SWEEPS)[1]
    np.matmul(x, weights)
    return weights.T


def compute_objectives(x, y, penalties, path_weights):
    return np.array(
        [
            np.square(y - x @ weights).mean() / 2 + penalty.compute_value(weights)
            for penalty, weights in zip(penalties, path_weights, strict=True)
        ]
    )


def compare_least_squares(scale):
    print("| Table | Path | Heldout | scikit-learn | Ratio | Its excess objective |")
    for row_count, column_count, correlation in TABLES:
        x, y = make_table(round(scale * row_count), round(scale * column_count), correlation)
        decades = 1.5 if column_count > row_count else 3
        l1_strengths = np.abs(y @ x).max() / len(y) * np.logspace(-0.3, -decades, PATH_LENGTH)
        l2_strengths = np.logspace(3, -3, PATH_LENGTH) / len(y)
        for name, penalties, solve_with_library in (
            ("L2", [Penalty(0, strength) for strength in l2_strengths], solve_with_ridge),
            ("L1", [Penalty(strength, 0) for strength in l1_strengths], solve_with_lasso_path),
        ):
            seconds, weights = measure_cpu_seconds(solve_with_heldout, x, y, penalties)
            peer_seconds, peer_weights = measure_cpu_seconds(solve_with_library, x, y, penalties)
            objective_ratios = compute_objectives(
                x, y, penalties, peer_weights
            ) / compute_objectives(x, y, penalties, weights)
            print(
                f"| {len(y):,} x {x.shape[1]:,}, correlation {correlation:g} | {name} "
                f"| {seconds:.4f} | {peer_seconds:.4f} | {peer_seconds / seconds:.2f} "
                f"| {objective_ratios.max() - 1:.0e} |"
            )


def repeat_product(multiply, left, right):
    for _ in range(PRODUCTS_PER_TRIAL):
        product = multiply(left, right)
    return product


def compare_products(scale):
    """The switch applies only with AVX-512 and without AMX. Elsewhere both columns run bmm."""
    print(f"\nCPU capability: {torch.backends.cpu.get_cpu_capability()}")
    print("| Product | With the bf16 switch | torch.bmm | Ratio | Relative difference |")
    for stack_size, *sizes in PRODUCTS:
        outputs, inputs, batch_size = (round(scale * size) for size in sizes)
        operands = (
            torch.randn(stack_size, outputs, inputs),
            torch.randn(stack_size, inputs, batch_size),
        )
        seconds, product = measure_cpu_seconds(repeat_product, multiply_batched, *operands)
        peer_seconds, expected = measure_cpu_seconds(repeat_product, torch.bmm, *operands)
        print(
            f"| {stack_size} x {outputs} x {inputs} x {batch_size} | {seconds:.4f} "
            f"| {peer_seconds:.4f} | {peer_seconds / seconds:.2f} "
            f"| {(product - expected).norm() / expected.norm():.0e} |"
        )


def compare_tree_predictions(scale):
    print("\n| Leaves | Compiled loop | LightGBM | Ratio | Largest difference |")
    generator = np.random.default_rng(0)
    x = generator.normal(size=(round(scale * 50_000), 10))
    x[:, 0] = generator.integers(0, 40, len(x))
    y = np.sin(x[:, 0]) + x[:, 1] * x[:, 2] + generator.normal(size=len(x))
    for leaf_count in 8, 31, 100:
        parameters = {"num_leaves": leaf_count, "verbosity": -1, "num_threads": 1}
        booster = lightgbm.train(parameters, lightgbm.Dataset(x, y, categorical_feature=[0]))
        forest = Forest.parse(booster.model_to_string())
        seconds, outputs = measure_cpu_seconds(forest.predict, x, 1)
        peer_seconds, expected = measure_cpu_seconds(partial(booster.predict, num_threads=1), x)
        print(
            f"| {leaf_count} | {seconds:.4f} | {peer_seconds:.4f} | {peer_seconds / seconds:.2f} "
            f"| {np.abs(outputs[0] - expected).max():.0e} |"
        )


def main(scale=1.0):
    torch.set_num_threads(1)
    with threadpool_limits(1):
        compare_least_squares(scale)
        compare_products(scale)
        compare_tree_predictions(scale)


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
