import warnings
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logsumexp
from sklearn.datasets import load_breast_cancer, load_digits, make_blobs, make_classification
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import PolynomialFeatures, scale
from sklearn.utils.class_weight import compute_sample_weight

from heldout_core.models.base import Examples, TrainingContext, TrainingJob
from heldout_core.models.linear import axes, lasso, newton
from heldout_core.models.linear.axes import compute_principal_axes
from heldout_core.models.linear.model import LinearModel
from heldout_core.models.linear.problem import LogisticProblem, Penalty
from heldout_core.models.linear.ridge import solve_ridge_path
from heldout_core.models.linear.spec import LinearSpec


def make_problem(row_count, column_count, class_count, seed=0):
    return make_classification(
        row_count,
        column_count,
        n_informative=6,
        n_redundant=0,
        n_classes=class_count,
        random_state=seed,
    )


def make_problem_with_redundant_columns():
    x, y = make_problem(150, 6, 3)
    return np.column_stack([x, x[:, :2], np.full(150, 0.1), np.zeros(150), -x[:, 3]]), y


PROBLEMS = {
    "two classes": make_problem(200, 10, 2),
    "eight classes": make_problem(300, 10, 8),
    "wide, two classes": make_problem(40, 120, 2),
    "wide, four classes": make_problem(40, 120, 4),
    "constant and repeated columns": make_problem_with_redundant_columns(),
    "separable": make_blobs(90, 4, centers=3, cluster_std=0.1, center_box=(-2, 2), random_state=0),
}
PENALTIES = {
    0: {"penalty": "l2"},
    1: {"penalty": "l1"},
    0.4: {"penalty": "elasticnet", "l1_ratio": 0.4},
}


def fit_models(x, y, *models, class_count=None):
    examples = Examples(x, y)
    jobs = [TrainingJob(LinearSpec(scaling="none", **model), 0, examples, None) for model in models]
    results = dict(LinearModel.fit(jobs, TrainingContext(class_count or y.max() + 1)))
    return [results[index] for index in range(len(jobs))]


def compute_logits(x, weights, intercepts):
    logits = x @ weights.T + intercepts
    return np.column_stack([np.zeros(len(x)), logits]) if len(weights) == 1 else logits


def compute_objective(x, y, weights, intercepts, c, l1_ratio):
    logits = compute_logits(x, weights, intercepts)
    loss = np.mean(logsumexp(logits, axis=1) - logits[np.arange(len(y)), y])
    penalty = l1_ratio * np.abs(weights).sum() + (1 - l1_ratio) * np.square(weights).sum() / 2
    return loss + penalty / (c * len(y))


def assert_optimal(x, y, result, c, l1_ratio):
    """Check the KKT conditions, computed from the returned weights alone."""
    weights, intercepts = result.model.weights, result.model.intercepts
    logits = compute_logits(x, weights, intercepts)
    residuals = np.exp(logits - logsumexp(logits, axis=1, keepdims=True)) - np.eye(y.max() + 1)[y]
    l1, l2 = l1_ratio / (c * len(y)), (1 - l1_ratio) / (c * len(y))
    smooth_gradient = residuals.T[-len(weights) :] @ (x - x.mean(axis=0)) / len(y) + l2 * weights
    violations = np.where(
        weights == 0, np.abs(smooth_gradient) - l1, np.abs(smooth_gradient + l1 * np.sign(weights))
    )
    objective_value = compute_objective(x, y, weights, intercepts, c, l1_ratio)
    assert result.statistics["converged"]
    assert result.statistics["objective"] == pytest.approx(objective_value, rel=1e-8)
    assert np.all(
        violations <= 1e-7 * x.std(axis=0) + np.sqrt(1e-6 * objective_value * l2) + 1e-4 * l1
    )
    assert np.abs(residuals.mean(axis=0)).max() < 1e-4


@pytest.mark.parametrize("l1_ratio", PENALTIES)
@pytest.mark.parametrize("name", PROBLEMS)
def test_matches_scikit_learn(name, l1_ratio):
    x, y = PROBLEMS[name]
    solver = "saga" if l1_ratio else "newton-cholesky"
    with warnings.catch_warnings():
        warnings.simplefilter("error", ConvergenceWarning)
        reference = LogisticRegression(
            alpha=1 / 0.7,
            l1_ratio=l1_ratio,
            solver=solver,
            tol=1e-9,
            max_iter=200_000,
            random_state=0,
        ).fit(x, y)
    [result] = fit_models(x, y, {"C": 0.7} | PENALTIES[l1_ratio])
    expected = compute_objective(x, y, reference.coef_, reference.intercept_, 0.7, l1_ratio)
    assert result.statistics["objective"] == pytest.approx(expected, abs=1e-7)
    assert result.statistics["parameters"] == reference.coef_.size + reference.intercept_.size
    probabilities = result.model.predict(x)
    assert probabilities == pytest.approx(reference.predict_proba(x), abs=5e-4)
    assert_optimal(x, y, result, 0.7, l1_ratio)


@pytest.mark.parametrize("class_count", [2, 4])
def test_without_a_penalty_matches_scikit_learn_and_ignores_repeated_columns(class_count):
    x, y = make_problem(400, 7, class_count)
    reference = LogisticRegression(alpha=0, solver="newton-cg", tol=1e-10).fit(x, y)
    expected = compute_objective(x, y, reference.coef_, reference.intercept_, np.inf, 0)
    for features in x, np.column_stack([x, x[:, :3], np.ones(400)]):
        [result] = fit_models(features, y, {"penalty": "none"})
        assert result.statistics["converged"]
        assert result.statistics["objective"] == pytest.approx(expected, abs=1e-9)


@given(
    name=st.sampled_from(["two classes", "eight classes", "wide, four classes"]),
    l1_ratio=st.sampled_from(list(PENALTIES)),
    seed=st.integers(0, 1000),
)
def test_integer_class_weight_equals_repeating_the_rows_of_the_class(name, l1_ratio, seed):
    x, y = PROBLEMS[name]
    weights = np.random.default_rng(seed).choice([1, 2, 9], y.max() + 1)
    job = TrainingJob(
        LinearSpec(scaling="none", **PENALTIES[l1_ratio]), 0, Examples(x, y), None, weights * 1.0
    )
    [(_, weighted)] = LinearModel.fit([job], TrainingContext(y.max() + 1))
    assert_optimal(
        np.repeat(x, weights[y], axis=0), np.repeat(y, weights[y]), weighted, 1, l1_ratio
    )


@settings(max_examples=12)
@given(
    class_count=st.integers(2, 4),
    l1_ratio=st.sampled_from(list(PENALTIES)),
    class_weight=st.just("balanced") | st.fixed_dictionaries({"1": st.floats(0.1, 10)}),
    is_iterative=st.booleans(),
)
def test_class_weights_match_scikit_learn(class_count, l1_ratio, class_weight, is_iterative):
    x, y = make_problem(150, 6, class_count)
    y[:60] = 0
    model = LinearSpec(scaling="none", class_weight=class_weight, **PENALTIES[l1_ratio])
    weights = model.compute_class_weights([str(label) for label in range(class_count)], y)
    with mock.patch.object(newton, "MAX_FACTORED_SET_SIZE", 5 if is_iterative else 3000):
        jobs = [TrainingJob(model, 0, Examples(x, y), None, weights)]
        [(_, result)] = LinearModel.fit(jobs, TrainingContext(class_count))
    reference_class_weight = class_weight if class_weight == "balanced" else {1: class_weight["1"]}
    options = {"solver": "saga" if l1_ratio else "newton-cg", "tol": 1e-7, "max_iter": 20_000}
    # SAGA's step size ignores the weights, so they are scaled to at most 1, and alpha matches.
    sample_weights = compute_sample_weight(reference_class_weight, y)
    reference = LogisticRegression(
        alpha=1 / sample_weights.max(), l1_ratio=l1_ratio, random_state=0, **options
    )
    reference.fit(x, y, sample_weights / sample_weights.max())
    assert result.model.predict(x) == pytest.approx(reference.predict_proba(x), abs=1e-3)


def test_separable_classes_without_a_penalty_reach_zero_loss_with_finite_weights():
    [result] = fit_models(*PROBLEMS["separable"], {"penalty": "none"})
    assert result.statistics["objective"] < 1e-7
    assert np.isfinite(result.model.weights).all()


@given(
    row_count=st.integers(6, 80),
    column_count=st.integers(1, 60),
    class_count=st.integers(2, 5),
    log_c=st.floats(-3, 4),
    l1_ratio=st.sampled_from(list(PENALTIES)),
    seed=st.integers(0, 1000),
    newton_cost=st.sampled_from([0, 10, 1000]),
)
def test_reaches_the_optimum_on_any_shape_and_scale(
    row_count, column_count, class_count, log_c, l1_ratio, seed, newton_cost
):
    generator = np.random.default_rng(seed)
    y = generator.permutation(row_count) % class_count
    x = (
        generator.normal(size=(row_count, column_count))
        + generator.normal(size=(class_count, column_count))[y]
    )
    x *= 10 ** generator.uniform(-2, 2, column_count)
    with mock.patch.object(lasso, "_estimate_newton_cost", return_value=newton_cost):
        [result] = fit_models(x, y, {"C": 10**log_c} | PENALTIES[l1_ratio])
    assert_optimal(x, y, result, 10**log_c, l1_ratio)


@pytest.mark.parametrize("l1_ratio", PENALTIES)
def test_reaches_the_optimum_on_unscaled_collinear_terms(l1_ratio):
    x, y = load_breast_cancer(return_X_y=True)
    x = PolynomialFeatures(2, include_bias=False).fit_transform(x[:, :12])
    assert_optimal(x, y, fit_models(x, y, PENALTIES[l1_ratio])[0], 1, l1_ratio)


@pytest.mark.parametrize("l1_ratio", PENALTIES)
def test_reaches_the_optimum_with_21_000_weights(l1_ratio):
    x, y = load_digits(return_X_y=True)
    x, y = scale(PolynomialFeatures(2, include_bias=False).fit_transform(x[:600])), y[:600]
    assert_optimal(x, y, fit_models(x, y, PENALTIES[l1_ratio])[0], 1, l1_ratio)


@pytest.mark.parametrize("l1_ratio", PENALTIES)
def test_large_scale_solvers_reach_the_same_optimum(l1_ratio, monkeypatch):
    x, y = make_problem(300, 80, 4)
    [expected] = fit_models(x, y, PENALTIES[l1_ratio])
    monkeypatch.setattr(axes, "MAX_EIGENPROBLEM_SIZE", 20)
    monkeypatch.setattr(axes, "LEADING_AXIS_COUNT", 10)
    monkeypatch.setattr(newton, "MAX_FACTORED_SET_SIZE", 10)
    [result] = fit_models(x, y, PENALTIES[l1_ratio])
    assert result.statistics["converged"]
    assert result.statistics["objective"] == pytest.approx(
        expected.statistics["objective"], abs=1e-7
    )


@pytest.mark.parametrize("l1_ratio", PENALTIES)
def test_regularization_path_is_optimal_at_each_penalty(l1_ratio):
    x, y = PROBLEMS["eight classes"]
    grid = [10, 1e-4, 0.1, 1000]
    path = fit_models(x, y, *({"C": c} | PENALTIES[l1_ratio] for c in grid))
    for c, result in zip(grid, path, strict=True):
        assert_optimal(x, y, result, c, l1_ratio)


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_point_near_the_optimum_fails_the_optimality_check(l1_ratio):
    x, y = PROBLEMS["eight classes"]
    x = x - x.mean(axis=0)
    arrays = fit_models(x, y, PENALTIES[l1_ratio])[0].model.save()
    problem = LogisticProblem(x.T.copy(), y)
    penalty = Penalty(l1_ratio / len(y), (1 - l1_ratio) / len(y))

    def is_certified(weight_scale, intercept_shift):
        weights = arrays["weights"] * weight_scale
        intercepts = arrays["intercepts"] + intercept_shift
        point = problem.evaluate(np.column_stack([intercepts, weights]))
        return problem.is_optimal(weights, point, point.gradient, penalty)

    assert is_certified(1, 0)
    assert not is_certified(1.002, 0)
    assert not is_certified(1, 0.005 * np.eye(8)[0])


@pytest.mark.parametrize("l1_ratio", PENALTIES)
@pytest.mark.parametrize("present_classes", [[2], [0, 3], [0, 1, 3]])
def test_constant_features_predict_class_frequencies_and_zero_for_absent_classes(
    present_classes, l1_ratio
):
    y = np.repeat(present_classes, range(3, 3 + len(present_classes)))
    x = np.ones((len(y), 2))
    [result] = fit_models(x, y, PENALTIES[l1_ratio], class_count=4)
    class_frequencies = np.bincount(y, minlength=4) / len(y)
    assert result.model.predict(x)[0] == pytest.approx(class_frequencies)


@pytest.mark.parametrize(
    "model", [{"penalty": "none"}, {"C": 1e12}, {"C": 1e12, "penalty": "l1"}], ids=str
)
def test_quasi_separation_keeps_the_weights_bounded(model):
    for seed in range(15):
        generator = np.random.default_rng(seed)
        x, y = generator.integers(2, size=(500, 6)).astype(float), generator.integers(3, size=500)
        x[:, 0], y[:3] = np.arange(500) < 3, 1
        [result] = fit_models(scale(x), y, model)
        # At the infimum, the three indicated rows have zero loss, and the indicator is 0 in the
        # others.
        reference = LogisticRegression(alpha=0, solver="newton-cg", tol=1e-10).fit(x[3:, 1:], y[3:])
        remaining_loss = compute_objective(
            x[3:, 1:], y[3:], reference.coef_, reference.intercept_, np.inf, 0
        )
        assert result.statistics["objective"] == pytest.approx(remaining_loss * 497 / 500, abs=1e-7)
        assert result.statistics["converged"]
        assert result.statistics["weight_norm"] < 1e4


@pytest.mark.parametrize("class_count", [2, 3, 6])
@pytest.mark.parametrize("l1_ratio", [1, 0.4])
def test_l1_path_on_uncorrelated_features_takes_no_newton_step(class_count, l1_ratio, monkeypatch):
    generator = np.random.default_rng(class_count)
    x = generator.normal(size=(20_000, 60))
    y = (x[:, :class_count] + generator.gumbel(size=(20_000, class_count))).argmax(axis=1)
    monkeypatch.setattr(lasso, "_estimate_newton_cost", lambda *_: 20)
    monkeypatch.delattr(newton.ProximalNewton, "take_step")
    grid = [0.001, 0.03, 1]
    for c, result in zip(
        grid, fit_models(x, y, *({"C": c} | PENALTIES[l1_ratio] for c in grid)), strict=True
    ):
        assert_optimal(x, y, result, c, l1_ratio)


@pytest.mark.parametrize("l1_ratio", PENALTIES)
def test_rare_unscaled_indicators_reach_the_optimum(l1_ratio):
    generator = np.random.default_rng(0)
    y = generator.integers(5, size=900)
    x = generator.normal(size=(900, 22)) + generator.normal(size=(5, 22))[y] > generator.uniform(
        0, 2.5, 22
    )
    x = x * 10 ** generator.uniform(-2, 2, 22)
    assert_optimal(x, y, fit_models(x, y, {"C": 10} | PENALTIES[l1_ratio])[0], 10, l1_ratio)


@pytest.mark.parametrize("l1_ratio", PENALTIES)
@pytest.mark.parametrize("name", ["eight classes", "wide, two classes"])
def test_multithreaded_fit_reaches_the_optimum(name, l1_ratio, many_threads):
    x, y = PROBLEMS[name]
    assert_optimal(x, y, fit_models(x, y, PENALTIES[l1_ratio])[0], 1, l1_ratio)


def test_low_rank_features_reach_the_optimum_on_few_principal_axes():
    generator = np.random.default_rng(3)
    factors = generator.normal(size=(500, 6))
    x = factors @ generator.normal(size=(6, 150)) + 1e-6 * generator.normal(size=(500, 150))
    x, y = x - x.mean(axis=0), (factors[:, :3] + generator.gumbel(size=(500, 3))).argmax(axis=1)
    problem = LogisticProblem(np.ascontiguousarray(x.T), y)
    assert len(compute_principal_axes(problem, 1 / 500).scores) == 6
    [solution] = solve_ridge_path(problem, [1 / 500], lambda: None)
    reference = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(x, y)
    assert solution.converged
    assert pytest.approx(reference.predict_proba(x), abs=1e-3) == solution.outputs.T
