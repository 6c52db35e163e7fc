"""A target that no model can learn from is refused, and any other scale gives the same scores."""

import numpy as np
import pandas as pd
import pytest

from tests.support import BASELINES, make_classification_frame, make_regression_frame

FAMILIES = [
    {"family": "linear"},
    {"family": "boosted_trees", "rounds": 10},
    {"family": "mlp", "hidden": [8], "epochs": 3},
]


def get_error_detail(api, frame, **spec):
    spec |= {"dataset": api.upload(frame), "target": "label", "studies": BASELINES}
    response = api.post("/v1/runs", json=spec)
    assert response.status_code == 422, response.text
    return response.json()["detail"]


def make_late_class_frame(seed, early_row_count=160):
    frame = make_classification_frame(200, seed=seed).assign(
        day=pd.date_range("2024-01-01", periods=200)
    )
    is_late = (frame.index >= early_row_count) & (frame.index % 2 == 0)
    return frame.assign(label=np.where(is_late, "yes", "no"))


@pytest.mark.parametrize(
    ("scale", "expected"),
    [(1e-320, "underflow"), (1e-300, "underflow"), (1e-100, "underflow"), (1e200, "past 1e+70")],
)
def test_target_outside_supported_scale_is_refused(api, scale, expected):
    frame = make_regression_frame(seed=143)
    assert expected in get_error_detail(api, frame.assign(label=frame.label * scale))


def test_overflowing_target_in_test_rows_is_refused(api):
    frame = make_regression_frame(seed=151).assign(part=["train", "train", "test"] * 100)
    frame.loc[2, "label"] = 1e200
    for train, split in (
        (frame, {"column": "part"}),
        (frame[3:], {"test_dataset": api.upload(frame)}),
    ):
        assert "past 1e+70 in the test rows" in get_error_detail(api, train, split=split)


def test_scores_do_not_depend_on_supported_target_scale(api):
    frame = make_regression_frame(seed=144).assign(
        part=["train", "train", "validation", "test"] * 75
    )
    studies = [{"kind": "train", "name": model["family"], "model": model} for model in FAMILIES]
    scores = []
    for scale in 1, 1e-70, 1e69:
        dataset = api.upload(frame.assign(label=frame.label * scale))
        spec = {"dataset": dataset, "target": "label", "split": {"column": "part"}}
        rows = api.evaluate(api.run(spec | {"studies": studies})[0])["rows"]
        scores.append(
            [row["test_r2"] for row in rows] + [row["test_rmse_high"] / scale for row in rows]
        )
    assert scores[1] == pytest.approx(scores[0], rel=1e-4)
    assert scores[2] == pytest.approx(scores[0], rel=1e-4)


def test_standardized_features_do_not_underflow(api):
    frame = make_regression_frame(seed=152).assign(
        part=["train", "train", "validation", "test"] * 75
    )
    spec = {"target": "label", "split": {"column": "part"}, "studies": BASELINES}
    losses = []
    for scale in 1, 1e-300:
        _, results = api.run(spec | {"dataset": api.upload(frame.assign(a=frame.a * scale))})
        losses.append(results["studies"]["baselines"]["summary"]["best"]["validation_loss"])
    assert losses[1] == pytest.approx(losses[0])


def test_time_split_with_one_training_class_or_value_is_refused(api):
    frame = make_late_class_frame(145)
    assert "split.time: Every training row has 'no'" in get_error_detail(api, frame)
    detail = get_error_detail(api, frame.assign(label=np.where(frame.index < 160, 0, frame.a)))
    assert "split.time: Every training row has '0" in detail
    split = {"test_dataset": api.upload(make_late_class_frame(146)), "validation": 0.3}
    assert "split.time: Every training row has 'no'" in get_error_detail(api, frame, split=split)


@pytest.mark.parametrize("late_parts", [["validation", "test"], ["test", "test"]])
def test_column_split_with_one_training_class_is_refused(api, late_parts):
    frame = make_late_class_frame(147).assign(part=["train"] * 160 + late_parts * 20)
    detail = get_error_detail(api, frame, split={"column": "part", "time": None})
    assert "split.column: Every training row has 'no'" in detail


def test_group_split_keeps_both_classes_in_training(api):
    frame = make_classification_frame(200, seed=148).assign(site=np.arange(200) // 10)
    frame["label"] = np.where(frame.site > 16, "yes", "no")
    spec = {"dataset": api.upload(frame), "target": "label", "split": {"group": "site"}}
    _, results = api.run(spec | {"studies": BASELINES})
    assert results["studies"]["baselines"]["summary"]["best"]["train_roc_auc"] is not None


def test_carried_over_split_with_one_training_class_is_refused(api):
    frame = make_classification_frame(200, classes=2, seed=149)
    parent = api.upload(frame)
    path, _ = api.run({"dataset": parent, "target": "label", "studies": BASELINES})
    model_id = api.get_json(f"{path}/results")["studies"]["baselines"]["summary"]["best"][
        "model_id"
    ]
    rows = [row["row"] - 1 for row in api.get_json(f"/v1/models/{model_id}/validation-predictions")]
    edited = frame.assign(label=np.where(frame.index.isin(rows), "class 1", "class 0"))
    spec = {"dataset": api.upload(edited, parent=parent), "target": "label", "studies": BASELINES}
    assert "split.seed: Every training row" in api.post("/v1/runs", json=spec).text


def test_time_fold_with_one_training_class_fails_with_the_reason(api):
    spec = {"dataset": api.upload(make_late_class_frame(150, 60)), "target": "label"}
    study = {"kind": "train", "model": {"family": "linear"}, "folds": 3}
    [row] = api.run(spec | {"studies": [study]})[1]["studies"]["train"]["rows"]
    assert row["state"] == "failed"
    assert "trains only on class 'no'" in row["error"]
