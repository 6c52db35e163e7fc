"""Behaviour shared by the three teaching study kinds."""

import numpy as np
import pytest

from tests.support import drop_keys, make_classification_frame, make_regression_frame

SMALL_STUDIES = [
    {"kind": "bias_variance", "repeats": 3},
    {"kind": "double_descent", "repeats": 1, "widths": [3, 9, 27], "label_noise": 0},
    {"kind": "leakage", "repeats": 1, "folds": 3},
]


def test_teaching_studies_run_with_default_fields(api):
    studies = [{"kind": study["kind"]} for study in SMALL_STUDIES]
    path, results = api.run({"dataset": "iris", "studies": studies})
    assert all(result["summary"]["text"] for result in results["studies"].values())
    resolved_studies = api.get_json(path)["spec"]["studies"]
    assert (resolved_studies[0]["resampling"], resolved_studies[1]["train_size"]) == (
        "bootstrap",
        105,
    )
    assert (resolved_studies[2]["folds"], resolved_studies[2]["keep"]) == (5, 2)


@pytest.mark.parametrize(
    ("make_frame", "split"),
    [
        (make_classification_frame, {"group": "site", "time": None}),
        (make_regression_frame, {"time": "day"}),
        (make_regression_frame, {"group": "site", "time": "day", "validation": 0}),
    ],
)
def test_teaching_studies_handle_missing_values_with_group_and_time_splits(api, make_frame, split):
    frame = make_frame(240).assign(site=np.arange(240) // 4, day=np.arange(240), hue=[*"rgb"] * 80)
    frame.loc[::7, "a"] = np.nan
    studies = (
        [{"folds": 2} | study for study in SMALL_STUDIES]
        if "validation" in split
        else SMALL_STUDIES
    )
    spec = {"dataset": api.upload(frame), "target": "label", "split": split, "studies": studies}
    results = api.run(spec)[1]["studies"]
    assert {fit["state"] for result in results.values() for fit in result["fits"]} == {"fitted"}
    applies = [row["applies"] for row in results["leakage"]["rows"]]
    assert applies == [True, True, "group" in split, bool(split["time"]), True]
    assert results["bias_variance"]["rows"][0]["variance"] > 0


def test_teaching_studies_ignore_test_rows_and_produce_no_finalists(api):
    frame = make_classification_frame(150).assign(
        part=["train", "train", "train", "validation", "test"] * 30
    )
    modified_frame = frame.copy()
    modified_frame.loc[frame.part == "test", ["a", "label"]] = 99.0, "class 0"
    spec = {"target": "label", "split": {"column": "part"}, "studies": SMALL_STUDIES}
    (path, first), (_, second) = (
        api.run(spec | {"dataset": api.upload(table)}) for table in (frame, modified_frame)
    )
    assert drop_keys(first["studies"]) == drop_keys(second["studies"])
    assert "No model of this run" in api.post(f"{path}/test-evaluation").text
    for result in first["studies"].values():
        request_body = {"models": [result["fits"][-1]["model_id"]]}
        response = api.post(f"{path}/test-evaluation", json=request_body)
        assert (response.status_code, "demonstration" in response.text) == (422, True)


def test_diverged_fits_give_null_metrics(api):
    model = {"family": "mlp", "hidden": [4], "optimizer": "sgd", "learning_rate": 1e12, "epochs": 9}
    studies = [SMALL_STUDIES[index] | {"model": model | {"patience": None}} for index in (0, 2)]
    results = api.run({"dataset": "synthetic-sine", "studies": studies})[1]["studies"]
    assert results["bias_variance"]["rows"][0]["variance"] is None
    assert "could not be measured" in results["leakage"]["summary"]["text"]


@pytest.mark.parametrize(
    ("study", "field"),
    [
        ({"kind": "bias_variance", "repeats": 1}, "repeats"),
        ({"kind": "bias_variance", "resampling": "fresh"}, "resampling"),
        ({"kind": "bias_variance", "grid": {"depth": [1]}}, "grid.depth"),
        ({"kind": "bias_variance", "grid": {"C": [1, -1]}}, "grid.C[1]"),
        ({"kind": "bias_variance", "train_size": 999}, "train_size"),
        ({"kind": "double_descent", "widths": [4, 4, 4]}, "widths"),
        ({"kind": "double_descent", "train_size": 999}, "train_size"),
        ({"kind": "leakage", "keep": 4}, "keep"),
        ({"kind": "leakage", "train_size": 999}, "train_size"),
    ],
)
def test_validation_error_names_the_invalid_field(api, study, field):
    response = api.post("/v1/runs", json={"dataset": "iris", "studies": [study]})
    assert response.status_code == 422
    assert f"studies[0].{field}" in response.text
