"""Row weights through studies, the test evaluation and an export."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from heldout import load_model
from tests.support import make_classification_frame, make_regression_frame

LINEAR = {"family": "linear"}
PARTS = ["train"] * 180 + ["validation"] * 60 + ["test"] * 60
WEIGHTS = np.random.default_rng(0).integers(0, 6, 300) ** 2 / 4


def run_weighted(api, frame, studies):
    dataset = api.upload(frame.assign(w=WEIGHTS, part=PARTS))
    spec = {"target": "label", "weight": "w", "split": {"column": "part"}, "studies": studies}
    return api.run({"dataset": dataset} | spec)


def test_evaluation_matches_scikit_learn_on_the_exported_model(api, tmp_path):
    frame = make_classification_frame(classes=2, seed=401)
    path, _ = run_weighted(api, frame, [{"kind": "train", "model": LINEAR}])
    evaluation = api.evaluate(path, threshold={"best": "f1"})
    champion, export_path = evaluation["rows"][0], tmp_path / "model"
    export_path.write_bytes(api.get(f"/v1/models/{champion['model_id']}/export").content)
    model = load_model(export_path)
    probabilities, predicted = model.predict_proba(frame), model.predict(frame)
    for part in "train", "validation", "test":
        rows = pd.Series(PARTS) == part
        labels, options = frame.label[rows], {"sample_weight": WEIGHTS[rows]}
        assert champion[f"{part}_loss"] == pytest.approx(
            metrics.log_loss(labels, probabilities[rows], **options)
        )
        assert champion[f"{part}_accuracy"] == pytest.approx(
            metrics.accuracy_score(labels, predicted[rows], **options)
        )
    expected_counts = metrics.confusion_matrix(labels, predicted[rows], **options)
    assert evaluation["confusion"][0]["counts"] == pytest.approx(expected_counts)
    assert "weighted by" in api.get(f"{path}/report").raise_for_status().text


def test_studies_that_average_rows_agree_with_the_weighted_fit_scores(api):
    studies = [
        {"kind": "bias_variance", "model": LINEAR, "repeats": 3},
        {"kind": "compare", "models": {"a": LINEAR, "b": LINEAR | {"C": 0.001}}, "repeats": 1},
    ]
    _, results = run_weighted(api, make_regression_frame(seed=402), studies)
    [row] = results["studies"]["bias_variance"]["rows"]
    assert row["expected_loss"] == pytest.approx(row["validation_loss"])
    [difference] = results["studies"]["compare"]["summary"]["differences"]
    first, second = (row["validation_loss"] for row in results["studies"]["compare"]["rows"])
    assert difference["validation_loss"] == pytest.approx(first - second)
    assert difference["validation_loss_high"] < 0
