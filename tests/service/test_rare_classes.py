import io

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.support import BASELINES

GENERATOR = np.random.default_rng(7)
X = pd.DataFrame(GENERATOR.normal(size=(3000, 3)) * [1, 10, 0.1] + 5, columns=list("abc"))
Y = GENERATOR.random(3000) < expit(X.a - 5 - 2.5).to_numpy()
FRAME = X.assign(
    case_id=[f"={index:04}" for index in range(3000)],
    label=np.where(Y, "fraud", "honest"),
    part=np.repeat(["train", "validation", "test"], 1000),
)


def upload_and_run(api, **spec):
    base_spec = {"dataset": api.upload(FRAME), "target": "label", "split": {"column": "part"}}
    return api.run(base_spec | {"studies": BASELINES} | spec)


def fit_reference_pipeline(row_count=1000, **options):
    model = LogisticRegression(tol=1e-10, solver="newton-cg", **options)
    return make_pipeline(StandardScaler(), model).fit(X[:row_count], Y[:row_count])


SCORES = fit_reference_pipeline().predict_proba(X)[:, 1]


def test_threshold_tuning_raises_recall_of_model_with_high_auc(api):
    path, results = upload_and_run(api)
    majority, _, linear = results["studies"]["baselines"]["rows"]
    assert results["positive"] == "fraud"
    assert linear["validation_roc_auc"] > 0.7 > 0.1 > linear["validation_recall"]
    assert linear["validation_accuracy"] == pytest.approx(majority["validation_accuracy"], abs=0.01)
    evaluation = api.evaluate(path)
    test_row, baseline = evaluation["rows"]
    precision, recall, _ = metrics.precision_recall_curve(Y[1000:2000], SCORES[1000:2000])
    assert test_row["validation_f1"] == pytest.approx(
        (2 * precision * recall / (precision + recall + 1e-12)).max()
    )
    assert test_row["test_roc_auc"] == pytest.approx(
        metrics.roc_auc_score(Y[2000:], SCORES[2000:]), abs=1e-4
    )
    assert (baseline["model_id"], baseline["test_recall"], baseline["test_roc_auc"]) == (
        "baseline",
        0,
        0.5,
    )
    tuned_row, default_row, _ = evaluation["thresholds"]
    assert (tuned_row["threshold"], default_row["threshold"]) == (test_row["threshold"], 0.5)
    for row in tuned_row, default_row:
        assert row["test_recall"] == pytest.approx(
            metrics.recall_score(Y[2000:], SCORES[2000:] >= row["threshold"])
        )
    assert test_row["test_recall"] == tuned_row["test_recall"] > 0.3
    names = {artifact["name"] for artifact in api.get_json(f"{path}/artifacts")}
    assert names >= {"baselines.roc.svg", "test.roc.svg", "test.thresholds.csv"}


def test_request_overrides_spec_threshold_and_unreachable_threshold_records_no_look(api):
    path, _ = upload_and_run(api, threshold={"recall": 0.9}, positive="honest")
    assert api.evaluate(path)["rows"][0]["validation_recall"] == pytest.approx(0.9, abs=0.002)
    path, _ = upload_and_run(api, threshold={"recall": 0.9}, features=["c"])
    response = api.post(f"{path}/test-evaluation", json={"threshold": {"precision": 0.99}})
    assert response.json()["errors"][0]["field"] == "threshold.precision"
    assert api.evaluate(path, threshold={"value": 0.2})["rows"][0]["threshold"] == 0.2


def test_metric_selects_best_candidate_and_champion(api):
    grid = {"class_weight": [None, "balanced", {"fraud": 2}]}
    sweep = {"kind": "sweep", "model": {"family": "linear"}, "grid": grid}
    path, results = upload_and_run(api, metric="balanced_accuracy", studies=[sweep])
    best = results["studies"]["sweep"]["summary"]["best"]
    expected = fit_reference_pipeline(class_weight="balanced").predict(X[1000:2000])
    assert best["class_weight"] == "balanced"
    assert best["validation_balanced_accuracy"] == pytest.approx(
        metrics.balanced_accuracy_score(Y[1000:2000], expected), abs=1e-3
    )
    assert api.evaluate(path)["champion"] == best["model_id"]


def test_validation_predictions_and_coefficients_are_available_before_evaluation(api):
    _, results = upload_and_run(api)
    model_path = f"/v1/models/{results['studies']['baselines']['rows'][2]['model_id']}"
    rows = pd.DataFrame(api.get_json(f"{model_path}/validation-predictions"))
    assert sorted(rows.row) == list(range(1001, 2001))
    assert rows.loss.is_monotonic_decreasing
    assert rows.case_id.tolist() == FRAME.case_id[rows.row - 1].tolist()
    assert rows.true.tolist() == FRAME.label[rows.row - 1].tolist()
    assert rows.probability_fraud.tolist() == pytest.approx(SCORES[rows.row - 1], abs=1e-3)
    csv_table = pd.read_csv(
        io.StringIO(api.get(f"{model_path}/validation-predictions?format=csv&limit=2").text)
    )
    assert csv_table.case_id.tolist() == [f"'{name}" for name in rows.case_id[:2]]
    assert api.get(f"{model_path}/validation-plot?format=png").content.startswith(b"\x89PNG")

    weights = pd.DataFrame(api.get_json(f"{model_path}/coefficients")).set_index("feature")
    assert (list(weights.index[:2]), set(weights["class"])) == (["(intercept)", "a"], {"fraud"})
    assert weights.weight[list("abc")].tolist() == pytest.approx(
        fit_reference_pipeline()[-1].coef_[0], abs=1e-3
    )
    logits = X @ weights.per_unit[list("abc")] + weights.per_unit["(intercept)"]
    assert expit(logits).tolist() == pytest.approx(SCORES, abs=1e-3)


def test_refit_adds_validation_rows_and_keeps_threshold_and_epoch_count(api):
    mlp_study = {"kind": "train", "model": {"family": "mlp", "hidden": [8], "checkpoints": True}}
    (first, _), (second, _) = (
        upload_and_run(api, studies=[*BASELINES, mlp_study]) for _ in range(2)
    )
    without_refit, refit = api.evaluate(first), api.evaluate(second, refit=True)
    before, after = (
        {row["family"]: row for row in evaluation["rows"]} for evaluation in (without_refit, refit)
    )
    expected = metrics.log_loss(Y[2000:], fit_reference_pipeline(2000).predict_proba(X[2000:]))
    assert after["linear"]["test_loss"] == pytest.approx(expected, abs=1e-5)
    assert len(refit["curves"]) == before["mlp"]["best_epoch"]
    for family, row in after.items():
        assert (row["threshold"], row["refit_size"]) == (before[family]["threshold"], 2000)
        assert row["test_loss"] != before[family]["test_loss"]
