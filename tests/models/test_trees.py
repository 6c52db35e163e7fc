import numpy as np
import psutil
import pytest
import safetensors.numpy
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.datasets import make_classification

from heldout_core.arrays import add_prefix
from heldout_core.errors import InvalidInput
from heldout_core.evaluation.metrics import compute_row_losses
from heldout_core.models.base import Examples, TrainingContext, TrainingJob
from heldout_core.models.conversion import convert_model_arrays
from heldout_core.models.trees.model import TreesModel
from heldout_core.models.trees.spec import TreesSpec


def make_examples(class_count):
    x, y = make_classification(600, 6, n_informative=4, n_classes=class_count or 2, random_state=0)
    y = y if class_count else y + np.sin(x[:, 0])
    return Examples(x[:400], y[:400]), Examples(x[400:], y[400:])


def train_trees(model, train, eval_set, class_count, weights=None, raise_if_cancelled=lambda: None):
    job = TrainingJob(model, 0, train, eval_set, weights)
    [(_, result)] = TreesModel.fit(
        [job], TrainingContext(class_count, raise_if_cancelled=raise_if_cancelled)
    )
    arrays = safetensors.numpy.load(safetensors.numpy.save(result.model.save()))
    result.model = TreesModel.load(model, arrays, class_count)
    return result


@pytest.mark.parametrize(
    ("class_count", "is_weighted"), [(0, False), (2, False), (2, True), (4, True)]
)
def test_stored_trees_match_lightgbm_predictions(class_count, is_weighted):
    (train, validation), model = make_examples(class_count), TreesSpec(rounds=15, patience=None)
    weights = np.arange(1.0, 1 + class_count) if is_weighted else None
    outputs = train_trees(model, train, validation, class_count, weights).model.predict(
        validation.features
    )
    options = {"n_estimators": 15, "reg_lambda": 1, "min_data_in_bin": 1, "verbosity": -1}
    reference_model = (LGBMClassifier if class_count else LGBMRegressor)(n_jobs=1, **options)
    reference_model.fit(
        train.features, train.labels, weights[train.labels] if is_weighted else None
    )
    expected = reference_model.booster_.predict(validation.features)
    assert (outputs[:, 1] if class_count == 2 else outputs) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("class_count", [0, 2, 4])
def test_early_stopping_keeps_the_best_round(class_count):
    (train, eval_set), model = make_examples(class_count), TreesSpec(learning_rate=0.5, patience=4)
    result = train_trees(model, train, eval_set, class_count)
    losses = [row["eval_loss"] for row in result.history]
    assert result.statistics["best_round"] == np.argmin(losses) + 1 == len(losses) - 4
    outputs = result.model.predict(eval_set.features)
    assert compute_row_losses(outputs, eval_set.labels).mean() == pytest.approx(min(losses))
    refit_result = train_trees(
        model.freeze_iteration_count(result.statistics), train, None, class_count
    )
    assert refit_result.model.predict(eval_set.features) == pytest.approx(outputs)


@pytest.mark.parametrize("training_classes", [[2], [1, 3]])
def test_classes_absent_from_training_get_zero_probability(training_classes):
    train, eval_set = make_examples(4)
    row_mask = np.isin(train.labels, training_classes)
    result = train_trees(
        TreesSpec(), Examples(train.features[row_mask], train.labels[row_mask]), eval_set, 4
    )
    outputs = result.model.predict(eval_set.features)
    assert outputs[:, training_classes].sum(axis=1) == pytest.approx(1)


def test_boosting_can_be_cancelled():
    def cancel_training():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_trees(
            TreesSpec(patience=None), *make_examples(2), 2, raise_if_cancelled=cancel_training
        )


@pytest.mark.parametrize("class_count", [0, 2, 4])
@pytest.mark.parametrize("patience", [None, 3])
@pytest.mark.parametrize(("row_count", "scale"), [(400, 0), (9, 1), (1, 1)])
def test_trees_without_splits_predict_optimal_constant(class_count, patience, row_count, scale):
    (train, eval_set), model = make_examples(class_count), TreesSpec(patience=patience)
    train = Examples(train.features[:row_count] * scale, train.labels[:row_count])
    outputs = train_trees(model, train, eval_set, class_count).model.predict(eval_set.features)
    expected_constant = (
        np.bincount(train.labels, minlength=class_count) / row_count
        if class_count
        else train.labels.mean()
    )
    assert outputs == pytest.approx(np.broadcast_to(expected_constant, outputs.shape))


def test_corrupted_trees_are_rejected():
    (train, eval_set), model = make_examples(2), TreesSpec(rounds=3)
    arrays = train_trees(model, train, eval_set, 2).model.save()
    with pytest.raises(InvalidInput, match="damaged"):
        TreesModel.load(model, arrays | {"booster": arrays["booster"][:-9]}, 2)


def make_format_1_arrays(unit):
    """One tree without a split, then one that splits on x0 > 1, x1 > 2 (left) and x0 > 3."""
    preprocessing = {
        "numeric": np.arange(2),
        "fills": np.zeros(2),
        "indicators": np.empty((2, 0), dtype=int),
        "means": np.zeros(2),
        "factors": np.ones(2),
        "target": np.array([0.0, 1.0]),
    }
    return add_prefix("preprocessing", preprocessing) | {
        "start": np.array([100.0]),
        "splits": np.array([0, 3]),
        "leaves": np.array([0, 0, 1]),
        "features": np.array([0, 1, 0]),
        "thresholds": np.array([1, 2, 3]) * unit,
        "values": np.array([0.5, 10, 20, 30, 40]),
    }


@pytest.mark.parametrize("unit", [1.0, 1e-200, 1e200])
def test_format_1_trees_are_converted_exactly(unit):
    arrays = convert_model_arrays(make_format_1_arrays(unit))
    features = np.array([[1, 2], [3, 9], [0, 2.5], [4, 0], [1e100, 0]]) * unit
    assert TreesModel.load(TreesSpec(), arrays, 0).predict(features).tolist() == [
        110.5,
        120.5,
        130.5,
        140.5,
        140.5,
    ]


@pytest.mark.parametrize("name", ["splits", "features", "leaves"])
@pytest.mark.parametrize("shift", [-1000, 1000])
def test_corrupted_format_1_trees_are_rejected(name, shift):
    arrays = make_format_1_arrays(1.0)
    with pytest.raises(InvalidInput, match="damaged"):
        convert_model_arrays(arrays | {name: arrays[name] + shift})


@pytest.mark.parametrize("exponent", [-130, -700])
@pytest.mark.parametrize("has_outlier", [False, True])
def test_predictions_are_invariant_to_feature_scale(exponent, has_outlier):
    model, outputs = TreesSpec(rounds=10), []
    for factor in 1, 2.0**exponent:
        train, eval_set = (
            Examples(part.features * factor, part.labels) for part in make_examples(2)
        )
        train.features[0] = 100 if has_outlier else 0
        outputs.append(train_trees(model, train, eval_set, 2).model.predict(eval_set.features))
    assert outputs[1] == pytest.approx(outputs[0])


@pytest.mark.parametrize(("patience", "expected_diverged"), [(None, True), (5, False)])
def test_overflow_is_divergence_unless_an_earlier_round_is_kept(patience, expected_diverged):
    assert (
        train_trees(TreesSpec(learning_rate=10, patience=patience), *make_examples(0), 0).diverged
        == expected_diverged
    )


@pytest.mark.parametrize(("min_leaf_rows", "max_bytes"), [(20, 64 * 2**20), (1, 400 * 2**20)])
def test_unused_leaf_capacity_allocates_no_memory(min_leaf_rows, max_bytes):
    x, process, rss_samples = np.random.default_rng(0).normal(size=(600, 400)), psutil.Process(), []
    model, initial_rss = (
        TreesSpec(leaves=4096, min_leaf_rows=min_leaf_rows, rounds=2),
        process.memory_info().rss,
    )
    train_trees(
        model,
        Examples(x, x[:, 0]),
        None,
        0,
        None,
        lambda: rss_samples.append(process.memory_info().rss),
    )
    assert max(rss_samples) - initial_rss < max_bytes
