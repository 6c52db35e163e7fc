import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_diabetes
from sklearn.linear_model import ElasticNet, LassoLars, Ridge
from sklearn.preprocessing import PolynomialFeatures, scale

from heldout_core.models.base import Examples, TrainingContext, TrainingJob
from heldout_core.models.linear import least_squares
from heldout_core.models.linear.model import LinearModel
from heldout_core.models.linear.spec import LinearSpec


def fit_models(x, y, *models):
    jobs = [
        TrainingJob(LinearSpec(scaling="none", **model), 0, Examples(x, y), None)
        for model in models
    ]
    results = dict(LinearModel.fit(jobs, TrainingContext(0)))
    return [results[index] for index in range(len(jobs))]


def make_problem(row_count, column_count, seed=0):
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(row_count, column_count)) + 3
    return np.column_stack([x, x[:, 0], np.ones(row_count)]), x[:, :3].sum(1) + generator.normal(
        size=row_count
    )


def predict_values(result, x):
    return result.model.predict(x)


@pytest.mark.parametrize("l1_ratio", [0, 0.4, 1])
@pytest.mark.parametrize("shape", [(200, 10), (30, 80)])
@pytest.mark.parametrize("max_set_size", [3000, 2])
def test_regularization_path_matches_scikit_learn(shape, l1_ratio, max_set_size, monkeypatch):
    monkeypatch.setattr(least_squares, "MAX_FACTORED_SET_SIZE", max_set_size)
    x, y = make_problem(*shape)
    grid = [1, 0.001, 0.1]
    path = fit_models(
        x, y, *({"penalty": "elasticnet", "l1_ratio": l1_ratio, "C": c} for c in grid)
    )
    for c, result in zip(grid, path, strict=True):
        elastic_net = ElasticNet(1 / (c * len(y)), l1_ratio=l1_ratio, tol=1e-12, max_iter=100_000)
        reference = (elastic_net if l1_ratio else Ridge(1 / c)).fit(x, y)
        assert result.statistics["converged"]
        assert predict_values(result, x) == pytest.approx(reference.predict(x), abs=1e-5)


@pytest.mark.parametrize("shape", [(200, 10), (30, 80), (30, 29)])
def test_unpenalized_fit_is_the_minimum_norm_solution(shape):
    x, y = make_problem(*shape)
    [result] = fit_models(x, y, {"penalty": "none"})
    minimum_norm_weights = np.linalg.pinv(x - x.mean(axis=0), rcond=1e-12) @ (y - y.mean())
    assert result.statistics["converged"]
    assert result.model.weights[0] == pytest.approx(minimum_norm_weights, abs=1e-7)


def test_the_lasso_reaches_the_optimum_on_collinear_terms():
    x, y = load_diabetes(return_X_y=True, scaled=False)
    x, y = scale(PolynomialFeatures(3, include_bias=False).fit_transform(x[:, 2:])), scale(y)
    [result] = fit_models(x, y, {"penalty": "l1", "C": 10})
    reference = LassoLars(1 / (10 * len(y)), max_iter=10_000).fit(x, y)
    objective = (
        np.mean((reference.predict(x) - y) ** 2) / 2
        + reference.alpha * np.abs(reference.coef_).sum()
    )
    assert result.statistics["converged"]
    assert result.statistics["objective"] == pytest.approx(objective, rel=1e-7)


@settings(max_examples=150)
@given(
    row_count=st.integers(2, 60),
    column_count=st.integers(1, 70),
    log_c=st.floats(-3, 5),
    l1_ratio=st.sampled_from([0, 0.4, 1]),
    seed=st.integers(0, 1000),
)
def test_the_optimality_conditions_hold_on_any_shape_and_scale(
    row_count, column_count, log_c, l1_ratio, seed
):
    x, y = make_problem(row_count, column_count, seed)
    x *= 10 ** np.random.default_rng(seed).uniform(-2, 2, column_count + 2)
    [result] = fit_models(x, y, {"penalty": "elasticnet", "l1_ratio": l1_ratio, "C": 10**log_c})
    weights, strength = result.model.weights[0], 1 / (10**log_c * row_count)
    l1, l2 = l1_ratio * strength, (1 - l1_ratio) * strength
    smooth_gradient = (predict_values(result, x) - y) @ (
        x - x.mean(axis=0)
    ) / row_count + l2 * weights
    violations = np.where(
        weights == 0, np.abs(smooth_gradient) - l1, np.abs(smooth_gradient + l1 * np.sign(weights))
    )
    # The decrease from any single coordinate step is within the duality gap that `converged`
    # allows.
    gap = np.sqrt(2e-7 * result.statistics["objective"] * (l2 + x.var(axis=0)))
    assert result.statistics["converged"]
    assert np.all(violations <= 1e-7 * x.std(axis=0) + gap)


@pytest.mark.parametrize("is_collinear", [False, True])
@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_a_long_path_on_a_wide_table_matches_scikit_learn(
    l1_ratio, is_collinear, many_threads, monkeypatch
):
    x, y = make_problem(420, 3000)
    x *= np.geomspace(1, 1e-3, x.shape[1]) if is_collinear else 1
    if not is_collinear and not l1_ratio:
        monkeypatch.delattr(least_squares._LeastSquaresSolver, "_solve_ridge")
    grid = np.geomspace(0.003, 0.03, 20)
    path = fit_models(
        x, y, *({"penalty": "elasticnet", "l1_ratio": l1_ratio, "C": c} for c in grid)
    )
    assert all(result.statistics["converged"] for result in path)
    elastic_net = ElasticNet(1 / (grid[-1] * len(y)), l1_ratio=1, tol=1e-12, max_iter=100_000)
    reference = (elastic_net if l1_ratio else Ridge(1 / grid[-1])).fit(x, y)
    assert path[-1].train_outputs == pytest.approx(reference.predict(x), abs=1e-5)
