import numpy as np
import pandas as pd
import pytest
from sklearn.feature_selection import SelectKBest, f_classif, f_regression
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss, mean_squared_error
from sklearn.model_selection import KFold, StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.support import prepare_frame

TREES = {"family": "boosted_trees", "rounds": 15, "min_leaf_rows": 2, "patience": None}


def run_leakage_study(api, spec, **fields):
    _, results = api.run(spec | {"studies": [{"kind": "leakage", "grid": {}, **fields}]})
    result = results["studies"]["leakage"]
    return {row["mistake"]: row for row in result["rows"]}, result["summary"]


def upload_and_build_spec(api, frame, **split):
    return {"dataset": api.upload(frame), "target": "label", "split": split}


@pytest.mark.parametrize("is_classification", [True, False])
def test_clean_and_leaky_losses_match_scikit_learn(api, is_classification):
    values = np.random.default_rng(0).standard_t(3, (80, 31))
    frame = pd.DataFrame(values[:, 1:]).add_prefix("x")
    frame["label"] = np.where(values[:, 0] > 0, "a", "b") if is_classification else values[:, 0]
    rows_by_mistake, _ = run_leakage_study(
        api, upload_and_build_spec(api, frame), keep=4, repeats=1
    )
    partitions = prepare_frame(frame).unsealed
    x, y = partitions.values, partitions.labels
    model = LogisticRegression(tol=1e-9, max_iter=999) if is_classification else Ridge()
    selector = SelectKBest(f_classif if is_classification else f_regression, k=4)
    folds = (StratifiedKFold if is_classification else KFold)(5, shuffle=True, random_state=42)

    def compute_expected_loss(features, *steps):
        method = "predict_proba" if is_classification else "predict"
        outputs = cross_val_predict(make_pipeline(*steps), features, y, cv=folds, method=method)
        return pytest.approx(
            (log_loss if is_classification else mean_squared_error)(y, outputs), rel=1e-3
        )

    scaler = StandardScaler()
    assert rows_by_mistake["standardizing"]["clean_loss"] == compute_expected_loss(x, scaler, model)
    assert rows_by_mistake["standardizing"]["leaky_loss"] == compute_expected_loss(
        scaler.fit_transform(x), model
    )
    assert rows_by_mistake["selection"]["clean_loss"] == compute_expected_loss(
        x, scaler, selector, model
    )
    assert rows_by_mistake["selection"]["leaky_loss"] == compute_expected_loss(
        selector.fit_transform(x, y), scaler, model
    )


def test_feature_selection_on_all_rows_inflates_accuracy_on_noise(api):
    rows_by_mistake, summary = run_leakage_study(api, {"dataset": "synthetic-noise"}, repeats=2)
    assert (
        rows_by_mistake["selection"]["clean_accuracy"]
        < 0.6
        < 0.7
        < rows_by_mistake["selection"]["leaky_accuracy"]
    )
    assert rows_by_mistake["selection"]["accuracy_optimism_low"] > 0
    assert "selection" in summary["flattering"]
    for mistake in "copies_or_groups", "time":
        assert (rows_by_mistake[mistake]["applies"], rows_by_mistake[mistake]["loss_optimism"]) == (
            False,
            None,
        )
        assert rows_by_mistake[mistake]["reason"] in summary["text"]


@pytest.mark.parametrize("leakage_source", ["copies", "groups", "time"])
def test_related_rows_across_split_understate_loss_of_overfitted_model(api, leakage_source):
    generator = np.random.default_rng(0)
    group_ids = np.repeat(np.arange(50), 6)
    frame = pd.DataFrame(generator.normal(size=(50, 4))[group_ids], columns=[*"abc", "label"])
    split = {}
    if leakage_source != "copies":
        frame += generator.normal(0, 0.01, frame.shape)
        frame["by"] = group_ids if leakage_source == "groups" else np.arange(300)
        split = {"group" if leakage_source == "groups" else "time": "by"}
    spec = upload_and_build_spec(api, frame, **split) | {"features": [*"abc"]}
    rows_by_mistake, summary = run_leakage_study(api, spec, model=TREES, repeats=1)
    row = rows_by_mistake["time" if leakage_source == "time" else "copies_or_groups"]
    assert summary["flattering"] == [row["mistake"]]
    assert row["leaky_loss"] < row["clean_loss"] / 2
    assert row["train_size"] == pytest.approx(rows_by_mistake["selection"]["train_size"], rel=0.03)
    assert not rows_by_mistake["standardizing"]["applies"]
