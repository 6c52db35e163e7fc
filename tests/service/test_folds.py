import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

from tests.support import load_example, make_classification_frame, require_dataset

FRAME = make_classification_frame(400).assign(
    part=["train"] * 300 + ["validation"] * 50 + ["test"] * 50
)
X, Y = FRAME[list("abcde")], FRAME.label
SMALL_MLP = {"family": "mlp", "hidden": [8], "batch_size": 32, "epochs": 15, "learning_rate": 0.02}


def run_study(api, study, frame=FRAME):
    spec = {"dataset": api.upload(frame), "target": "label", "split": {"column": "part"}}
    path, results = api.run(spec | {"studies": [study]})
    return path, results["studies"][study["kind"]]


def make_reference_pipeline(c, degree=2):
    steps = PolynomialFeatures(degree, include_bias=False), StandardScaler()
    return make_pipeline(
        *steps, LogisticRegression(alpha=1 / c, solver="newton-cholesky", tol=1e-10)
    )


def test_k_fold_matches_scikit_learn_and_refits_best_candidate(api):
    grid = [0.01, 0.3, 0.5, 1, 3, 1000]
    model = {"family": "linear", "degree": 2}
    path, study = run_study(api, {"kind": "sweep", "model": model, "grid": {"C": grid}, "folds": 5})
    folds, means, standard_errors = StratifiedKFold(5, shuffle=True, random_state=42), {}, {}
    for c, row in zip(grid, study["rows"], strict=True):
        cv_results = cross_validate(
            make_reference_pipeline(c),
            X[:300],
            Y[:300],
            cv=folds,
            scoring=["neg_log_loss", "accuracy"],
        )
        losses = -cv_results["test_neg_log_loss"]
        fits = [fit for fit in study["fits"] if fit["C"] == c]
        assert [fit["validation_loss"] for fit in fits] == pytest.approx(losses, rel=1e-3)
        assert row["validation_accuracy"] == pytest.approx(cv_results["test_accuracy"].mean())
        assert row["validation_loss_std"] == pytest.approx(losses.std(ddof=1), abs=1e-3)
        means[c], standard_errors[c] = (
            losses.mean(),
            np.sqrt((1 / 5 + 60 / 240) * losses.var(ddof=1)),
        )
        interval = stats.t.interval(0.95, 4, means[c], standard_errors[c])
        actual = row["validation_loss_low"], row["validation_loss_high"]
        assert actual == pytest.approx(interval, abs=2e-3)

    best, summary = min(means, key=means.get), study["summary"]
    simplest = min(c for c in grid if means[c] <= means[best] + standard_errors[best])
    assert simplest < best
    assert (summary["best"]["C"], summary["simplest_within_one_se"]["C"]) == (best, simplest)
    assert summary["best_at_edge"] == []
    refit = summary["refit"]
    assert (refit["C"], refit["train_size"]) == (best, 300)
    accuracy = make_reference_pipeline(best).fit(X[:300], Y[:300]).score(X[300:350], Y[300:350])
    assert refit["validation_accuracy"] == pytest.approx(accuracy)
    fold_model_request = {"models": [summary["best"]["model_id"]]}
    assert (
        "summary.refit"
        in api.post(f"{path}/test-evaluation", json=fold_model_request).json()["detail"]
    )
    assert api.evaluate(path)["finalists"] == [refit["model_id"]]


def test_sweep_reports_best_candidate_at_grid_boundary(api):
    grid = {"C": [1e-4, 1e-3], "degree": [1]}
    _, study = run_study(api, {"kind": "sweep", "model": {"family": "linear"}, "grid": grid})
    assert study["summary"]["best_at_edge"] == ["C"]


def test_early_stopping_with_folds_excludes_validation_rows(api):
    study = {"kind": "train", "model": SMALL_MLP | {"patience": 2}, "folds": 3}
    _, validation_indices = next(
        StratifiedKFold(3, shuffle=True, random_state=42).split(X[:300], Y[:300])
    )
    modified_frame = FRAME.copy()
    modified_frame.loc[validation_indices, list("abcde")] *= -3
    before, after = (
        api.get_json(f"/v1/models/{run_study(api, study, frame)[1]['fits'][0]['model_id']}")
        for frame in (FRAME, modified_frame)
    )
    assert "stopping_loss" in before["history"][0]
    assert before["history"] == after["history"]
    assert before["row"]["train_loss"] == after["row"]["train_loss"]
    assert before["row"]["validation_loss"] < after["row"]["validation_loss"]


def test_confidence_interval_averages_seeds_within_each_repeat(api):
    study = {"kind": "learning_curve", "model": SMALL_MLP, "sizes": [60], "repeats": 5, "seeds": 5}
    _, result = run_study(api, study)
    fits, [row] = pd.DataFrame(result["fits"]), result["rows"]
    assert row["fits"] == fits.validation_loss.nunique() == 25
    repeat_means = fits.groupby("repeat").validation_loss.mean()
    interval = stats.t.interval(0.95, 4, repeat_means.mean(), repeat_means.sem())
    assert (row["validation_loss_low"], row["validation_loss_high"]) == pytest.approx(interval)


def test_compare_interval_matches_paired_t_test(api):
    models = {"weak": {"family": "linear", "C": 0.01}, "plain": {"family": "linear"}}
    _, study = run_study(api, {"kind": "compare", "models": models})
    one_hot_labels = pd.get_dummies(Y[300:350]).to_numpy()
    regularized_losses, default_losses = (
        -np.log(
            make_reference_pipeline(c, 1)
            .fit(X[:300], Y[:300])
            .predict_proba(X[300:350])[one_hot_labels]
        )
        for c in (0.01, 1)
    )
    [difference] = study["summary"]["differences"]
    assert (difference["first"], difference["second"]) == ("weak", "plain")
    actual = difference["validation_loss_low"], difference["validation_loss_high"]
    assert actual == pytest.approx(
        tuple(stats.ttest_rel(regularized_losses, default_losses).confidence_interval()), abs=1e-3
    )


@pytest.mark.parametrize("folds", [None, 3])
def test_compare_equalizes_updates_and_uses_early_stopping_split(api, folds):
    models = {
        "large batches": SMALL_MLP | {"batch_size": 100},
        "stops": SMALL_MLP | {"patience": 1000},
        "linear": {"family": "linear"},
    }
    _, study = run_study(api, {"kind": "compare", "models": models, "seeds": 2, "folds": folds})
    large_batch_row, early_stopping_row, _ = study["rows"]
    assert (
        large_batch_row["updates_run"]
        == early_stopping_row["updates_run"]
        == (105 if folds else 150)
    )
    assert (
        "stopping_loss"
        in api.get_json(f"/v1/models/{early_stopping_row['model_id']}")["history"][0]
    )
    losses = {row["name"]: row["validation_loss"] for row in study["rows"]}
    assert len(study["summary"]["differences"]) == 3
    for row in study["summary"]["differences"]:
        assert row["validation_loss"] == pytest.approx(losses[row["first"]] - losses[row["second"]])
        assert row["validation_loss_low"] < row["validation_loss"] < row["validation_loss_high"]


def test_each_example_regularizer_reduces_validation_loss(api):
    require_dataset("dry-bean")
    differences = api.run(load_example("dry-bean-regularizers"))[1]["studies"]["regularizers"][
        "summary"
    ]["differences"]
    gains = [row["validation_loss_low"] for row in differences if row["first"] == "none"]
    assert len(gains) == 4
    assert min(gains) > 0


def test_folds_example_reaches_expected_loss_and_fit_counts(api):
    require_dataset("dry-bean")
    studies = api.run(load_example("dry-bean-folds"))[1]["studies"]
    assert studies["strength"]["summary"]["refit"]["validation_loss"] < 0.22
    assert [row["fits"] for row in studies["learning"]["rows"]] == [25] * 4


def test_reversing_model_order_negates_the_difference(api):
    models = {"a": SMALL_MLP | {"epochs": 2}, "b": SMALL_MLP | {"epochs": 2, "patience": 1}}
    forward, backward = (
        run_study(api, {"kind": "compare", "models": order, "repeats": 3, "seeds": 2})[1][
            "summary"
        ]["differences"][0]
        for order in (models, dict(reversed(models.items())))
    )
    assert forward["validation_loss_low"] == pytest.approx(-backward["validation_loss_high"])
