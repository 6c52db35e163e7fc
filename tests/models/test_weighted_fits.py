"""Row weights in the encoders and in each family's fit."""

from dataclasses import replace

import numpy as np
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.linear_model import ElasticNet, LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler
from sklearn.utils.class_weight import compute_class_weight

from heldout_core.data.feature_schema import Feature, FeatureSchema
from heldout_core.data.rows import UnsealedRows
from heldout_core.fitting.fit import Fit
from heldout_core.fitting.predictor import Predictor
from heldout_core.fitting.training import run_fits
from heldout_core.models.base import TrainingContext
from heldout_core.models.encoders.supervised import SupervisedEncoder
from heldout_core.models.linear.spec import LinearSpec
from heldout_core.models.preprocessing import TrainingRows
from heldout_core.models.random_features.spec import RandomFeaturesSpec
from heldout_core.models.trees.spec import TreesSpec
from heldout_core.models.trivial.spec import TrivialSpec

TRAIN = slice(200)


def make_rows(class_count, column_count=5):
    """Return 200 training and 100 validation rows with integer weights that depend on them."""
    generator = np.random.default_rng(0)
    values = generator.normal(2, 3, size=(300, column_count))
    noisy_values = values[:, :3] + generator.normal(0, 3, size=(300, 3))
    labels = noisy_values[:, :class_count].argmax(axis=1) if class_count else noisy_values.sum(1)
    weights = generator.integers(1, 4, 300) * np.where(noisy_values[:, 0] > 3, 4.0, 1)
    features = [Feature(name=f"x{index}") for index in range(column_count)]
    schema = FeatureSchema(target="y", classes=[*"abc"[:class_count]], features=features)
    return UnsealedRows(schema, values, labels, TRAIN.stop, weights=weights)


def repeat_rows(rows):
    indices = np.arange(len(rows.labels)).repeat(rows.weights.astype(int))
    train_row_count = int(rows.weights[TRAIN].sum())
    return UnsealedRows(
        rows.feature_schema, rows.values[indices], rows.labels[indices], train_row_count
    )


def fit_model(spec, rows):
    """Return the predictor and the metrics."""
    context = TrainingContext(len(rows.feature_schema.classes))
    [(_, result, arrays)] = run_fits([Fit(model=spec)], rows, context)
    assert result.state == "fitted", result.error
    assert result.metrics.get("converged", True)
    return Predictor(spec, arrays, rows.feature_schema), result.metrics


def get_training_weights(rows):
    return rows.weights[TRAIN] / rows.weights[TRAIN].mean()


@pytest.mark.parametrize("column_count", [5, 260])
@pytest.mark.parametrize("penalty", ["l2", "l1", "elasticnet"])
def test_weighted_least_squares_matches_scikit_learn(column_count, penalty):
    rows, spec = make_rows(0, column_count), LinearSpec(penalty=penalty, C=0.1)
    weights = get_training_weights(rows)
    x_scaler = StandardScaler().fit(rows.values[TRAIN], sample_weight=weights)
    y_scaler = StandardScaler().fit(rows.labels[TRAIN, None], sample_weight=weights)
    x, y = x_scaler.transform(rows.values), y_scaler.transform(rows.labels[:, None]).ravel()
    reference = Ridge(10)
    if spec.l1_fraction:
        reference = ElasticNet(10 / TRAIN.stop, l1_ratio=spec.l1_fraction, tol=1e-10)
    reference.fit(x[TRAIN], y[TRAIN], sample_weight=weights)
    expected = y_scaler.inverse_transform(reference.predict(x)[:, None]).ravel()
    assert fit_model(spec, rows)[0].predict(rows.values) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_weighted_logistic_regression_matches_scikit_learn(class_count, class_weight):
    rows = make_rows(class_count)
    weights, labels = get_training_weights(rows), rows.labels[TRAIN]
    x = StandardScaler().fit(rows.values[TRAIN], sample_weight=weights).transform(rows.values)
    class_weights = compute_class_weight(
        class_weight, classes=np.arange(class_count), y=labels, sample_weight=weights
    )
    reference = LogisticRegression(solver="newton-cg", tol=1e-9)
    reference.set_params(alpha=1).fit(x[TRAIN], labels, weights * class_weights[labels])
    predictor, _ = fit_model(LinearSpec(class_weight=class_weight), rows)
    assert predictor.predict(rows.values) == pytest.approx(reference.predict_proba(x), abs=1e-3)


@pytest.mark.parametrize("class_count", [0, 2, 3])
def test_weighted_trees_match_lightgbm(class_count):
    rows = make_rows(class_count)
    options = {"n_estimators": 10, "reg_lambda": 1, "min_data_in_bin": 1, "verbosity": -1}
    reference = (LGBMClassifier if class_count else LGBMRegressor)(n_jobs=1, **options)
    reference.fit(rows.values[TRAIN], rows.labels[TRAIN], get_training_weights(rows))
    outputs = fit_model(TreesSpec(rounds=10, patience=None), rows)[0].predict(rows.values)
    expected = reference.booster_.predict(rows.values)
    assert (outputs[:, 1] if class_count == 2 else outputs) == pytest.approx(expected, abs=1e-4)


def test_trees_stop_early_on_the_weighted_loss():
    rows = make_rows(3)
    [(_, result, _)] = run_fits([Fit(model=TreesSpec())], rows, TrainingContext(3))
    lowest_loss = min(row["validation_loss"] for row in result.history)
    assert result.metrics["validation_loss"] == pytest.approx(lowest_loss)


@pytest.mark.parametrize(
    ("spec", "class_count"),
    [
        (TrivialSpec(family="mean"), 0),
        (TrivialSpec(family="frequencies"), 3),
        (TrivialSpec(family="majority"), 3),
        (RandomFeaturesSpec(width=20), 0),
        (RandomFeaturesSpec(width=20), 3),
        (LinearSpec(penalty="none", degree=2), 0),
        (LinearSpec(penalty="l1", C=0.05), 0),
        (LinearSpec(penalty="l1", C=0.05), 3),
        (LinearSpec(C=0.05, class_weight="balanced"), 2),
    ],
)
def test_integer_weights_fit_and_score_as_repeated_rows(spec, class_count):
    rows = make_rows(class_count)
    rows.values[::7, 3] = np.nan
    predictor, metrics = fit_model(spec, rows)
    if isinstance(spec, LinearSpec):
        # The penalty is divided by the row count, which repetition multiplies.
        spec = spec.model_copy(update={"C": spec.C / rows.weights[TRAIN].mean()})
    expected_predictor, expected_metrics = fit_model(spec, repeat_rows(rows))
    expected = expected_predictor.predict(rows.values)
    assert predictor.predict(rows.values) == pytest.approx(expected, abs=1e-3)
    for name in "train_loss", "validation_loss":
        assert metrics[name] == pytest.approx(expected_metrics[name], rel=1e-4)


@pytest.mark.parametrize("spec", [LinearSpec(C=0.05), TreesSpec(rounds=10)])
@pytest.mark.parametrize("scale", [1e-40, 1e40])
def test_fits_do_not_depend_on_the_scale_of_weights(spec, scale):
    rows = make_rows(3)
    expected = fit_model(spec, rows)[0].predict(rows.values)
    predictor, _ = fit_model(spec, replace(rows, weights=rows.weights * scale))
    assert predictor.predict(rows.values) == pytest.approx(expected, abs=1e-4)


def test_supervised_encoders_follow_the_heavy_rows():
    """The heavy rows' target is the code's sign. That of the many light rows is opposite."""
    codes, is_heavy = np.arange(600) % 2, np.arange(600) % 3 == 0
    labels = np.where(is_heavy, 1.0, -1) * (2 * codes - 1)
    weights = np.where(is_heavy, 1000.0, 1)
    values = np.array([[float(code), ["red", "blue"][code]] for code in codes], dtype=object)
    features = [
        Feature(name="code", type="category", categories=["a", "b"]),
        Feature(name="text", type="text"),
    ]
    schema = FeatureSchema(target="y", classes=[], features=features)
    rows = TrainingRows(schema, values, labels, np.arange(600), weights / weights.mean())
    encoder, cross_fitted = SupervisedEncoder.fit(rows, [0])
    expected = np.tile(2 * codes[:, None] - 1, 2)
    assert encoder.transform(values) == pytest.approx(expected, abs=0.1)
    assert cross_fitted == pytest.approx(expected, abs=0.25)
