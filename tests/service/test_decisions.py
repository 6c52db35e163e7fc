"""A model predicts the same labels during selection, inspection and test evaluation."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score

from heldout import load_model
from tests.support import BASELINES, make_regression_frame


def make_churn_frame(row_count=1500):
    generator = np.random.default_rng(5)
    frame = pd.DataFrame(generator.normal(size=(row_count, 6))).add_prefix("x")
    return frame.assign(
        label=np.where(frame.x0 + generator.logistic(size=row_count) > 2.6, "yes", "no")
    )


def test_models_are_ranked_by_f1_at_the_evaluation_threshold(api):
    study = {"kind": "learning_curve", "sizes": [20, 40, "all"], "repeats": 5}
    spec = {
        "dataset": api.upload(make_churn_frame()),
        "target": "label",
        "metric": "f1",
        "studies": [study],
    }
    path, results = api.run(spec)
    full_size_row = results["studies"]["learning_curve"]["rows"][-1]
    predictions = pd.DataFrame(
        api.get_json(f"/v1/models/{full_size_row['model_id']}/validation-predictions")
    )
    expected = f1_score(predictions["true"], predictions.prediction, pos_label="yes")
    assert full_size_row["validation_f1"] == pytest.approx(expected)
    assert expected > 0.25
    evaluation = api.evaluate(path)
    assert evaluation["champion"] == full_size_row["model_id"]
    assert evaluation["rows"][0]["threshold"] == pytest.approx(full_size_row["threshold"])


def test_missing_value_markers_of_upload_apply_to_predictions(api, tmp_path):
    frame = make_regression_frame(seed=77)
    frame.loc[::7, "a"] = np.nan
    frame_with_sentinels = frame.fillna(-999)
    dataset = api.upload(frame_with_sentinels, missing=["-999"])
    path, _ = api.run({"dataset": dataset, "target": "label", "studies": BASELINES})
    model_path = f"/v1/models/{api.evaluate(path)['champion']}"
    (file := tmp_path / "model").write_bytes(api.get(f"{model_path}/export").content)
    expected = load_model(file).predict(frame)
    assert np.abs(expected).max() < 20
    for request_options in (
        {"files": {"file": frame_with_sentinels.to_csv(index=False)}},
        {"json": {"rows": frame_with_sentinels.to_dict("records")}},
    ):
        response = api.post(f"{model_path}/predictions", **request_options).json()
        assert response["predictions"] == pytest.approx(expected)
    assert load_model(file).predict(frame_with_sentinels) == pytest.approx(expected)
    assert load_model(file).predict(frame_with_sentinels.iloc[0].to_dict()) == pytest.approx(
        expected[:1]
    )
