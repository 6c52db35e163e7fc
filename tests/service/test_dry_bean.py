import pandas as pd
import pytest

from tests.support import ROOT, load_example, require_dataset

OPTIMA = pd.read_csv(ROOT / "tests/reference/dry-bean-optima.csv")
TOLERANCES = {
    "objective": 1e-6,
    "train_loss": 2e-4,
    "validation_loss": 2e-4,
    "zero_fraction": 0.01,
    "validation_accuracy": 1.5e-3,
    "validation_macro_f1": 1.5e-3,
}
CLASS_COUNTS = [1322, 522, 1630, 3546, 1928, 2027, 2636]


@pytest.mark.parametrize(("mode", "name"), [("fast", "dry-bean"), ("full", "dry-bean-full")])
def test_dry_bean_results_match_reference_metrics(any_api, mode, name):
    require_dataset("dry-bean")
    path, results = any_api.run(load_example(name))
    studies = results["studies"]

    assert results["split"] == {"train": 9527, "validation": 2042, "test": 2042}
    counts = [row["rows"] for row in results["data"]["class_counts"]]
    assert counts == pytest.approx([0.7 * count for count in CLASS_COUNTS], abs=1)
    top_correlation, *other_correlations = results["data"]["correlations"]
    assert list(top_correlation.values()) == ["Area", "ConvexArea", pytest.approx(0.9999, abs=5e-5)]
    assert len(other_correlations) == 7

    majority, frequencies, _ = studies["baselines"]["rows"]
    scores = [majority[f"validation_{metric}"] for metric in ("accuracy", "macro_f1", "loss")]
    assert scores == pytest.approx([0.260529, 0.059052, 26.653240], abs=1e-6)
    assert frequencies["validation_loss"] == pytest.approx(1.834733, abs=1e-6)

    linear_rows = [
        row | {"study": name}
        for name, study in studies.items()
        for row in study["rows"]
        if row["family"] == "linear"
    ]
    optima = OPTIMA[OPTIMA["mode"] == mode].to_dict("records")
    for row, optimum in zip(linear_rows, optima, strict=True):
        for field in "study", "degree", "train_size", "penalty", "C":
            assert row[field] == optimum[field]
        for metric, tolerance in TOLERANCES.items():
            assert row[metric] == pytest.approx(optimum[metric], abs=tolerance), (metric, optimum)
        assert row["weight_norm"] == pytest.approx(optimum["weight_norm"], rel=2e-3)
        assert row["converged"] is True

    [mlp_row] = studies["early-stopping"]["rows"]
    assert mlp_row["parameters"] == 19_591
    assert mlp_row["validation_loss"] <= 0.200

    evaluation = any_api.evaluate(path)
    mlp_test_row, linear_test_row, _ = evaluation["rows"]
    assert evaluation["champion"] == mlp_test_row["model_id"] == mlp_row["model_id"]
    assert 0.917 <= mlp_test_row["test_accuracy"] <= 0.932
    recall = {row["class"]: row["test_recall"] for row in evaluation["per_class"][:7]}
    assert (min(recall, key=recall.get), recall["BOMBAY"]) == ("SIRA", 1)
    assert "different training rows or tuning budgets" in " ".join(evaluation["notes"])
    if mode == "fast":
        assert [linear_test_row[name] for name in ("penalty", "C", "parameters")] == ["l1", 3, 1071]
        assert linear_test_row["test_loss"] == pytest.approx(0.21795, abs=2e-4)
        assert linear_test_row["test_accuracy"] == pytest.approx(0.9216, abs=1e-3)

    plots = {
        artifact["name"]
        for artifact in any_api.get_json(f"{path}/artifacts")
        if artifact["name"].endswith(".svg")
    }
    assert {plot.removesuffix(".svg") for plot in plots} == {
        "data.classes",
        "data.correlations",
        "baselines.scores",
        "capacity.scores",
        "learning.curve",
        "regularization.scores",
        "regularization.weights",
        "early-stopping.epochs",
        "test.confusion",
        "test.roc",
    }
