import io
import json
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.support import (
    BASELINES,
    make_classification_frame,
    make_regression_frame,
    require_dataset,
)

SMALL_MLP = {"family": "mlp", "hidden": [16], "epochs": 20, "learning_rate": 0.01}
SPLIT_LABELS = ["train"] * 200 + ["validation"] * 50 + ["test"] * 50


def upload_and_run(api, frame, **spec):
    return api.run({"dataset": api.upload(frame), "target": "label"} | spec)


TARGET_LEAK_CODES = "column_gives_target_away", "columns_sum_to_target"


def get_result_rows(results):
    return [row for study in results["studies"].values() for row in study["rows"]]


@pytest.mark.parametrize(
    ("file", "target", "shape", "class_count", "expected"),
    [
        ("Dry_Bean_Dataset.xlsx", "Class", (13_611, 17), 7, {"copies_together": []}),
        ("winequality-white.csv", "quality", (4898, 12), 7, {"copies_together": []}),
        (
            "penguins_raw.csv",
            "Sex",
            (344, 17),
            2,
            {
                "missing_target": ["Sex"],
                "identifier_columns": ["Sample Number", "Individual ID"],
                "constant_columns": ["Region", "Stage"],
            },
        ),
        ("penguins_raw.csv", "Species", (344, 17), 3, {"split_by_group": ["Individual ID"]}),
        ("credit-g.arff", "class", (1000, 21), 2, {"rare_positives": ["class"]}),
        ("soybean.arff", "class", (683, 36), 19, {"copies_together": []}),
        (
            "parkinsons_updrs.data",
            "total_UPDRS",
            (5875, 22),
            0,
            {"column_gives_target_away": ["motor_UPDRS"], "split_by_group": ["subject#"]},
        ),
        (
            "bike-hour.csv",
            "cnt",
            (17_379, 17),
            0,
            {
                "columns_sum_to_target": ["casual", "registered"],
                "split_by_time": ["dteday"],
                "identifier_columns": ["instant"],
            },
        ),
    ],
)
def test_public_datasets_run_with_only_a_target(api, file, target, shape, class_count, expected):
    dataset = api.get_json(
        f"/v1/datasets/{api.upload((require_dataset('tables') / file).read_bytes())}"
    )
    assert (dataset["rows"], len(dataset["columns"])) == shape
    _, results = api.run({"dataset": dataset["id"], "target": target})
    columns_by_finding = {finding["code"]: finding["columns"] for finding in results["findings"]}
    assert (len(results["classes"]), columns_by_finding | expected) == (
        class_count,
        columns_by_finding,
    )
    assert {row["state"] for row in get_result_rows(results)} == {"fitted"}
    if (finding := results["findings"][0])["code"] in TARGET_LEAK_CODES:
        _, leak_free_results = api.run(finding["spec"] | {"studies": BASELINES})
        assert (
            get_result_rows(results)[1]["validation_r2"]
            > 0.8
            > 0.5
            > get_result_rows(leak_free_results)[1]["validation_r2"]
        )


def test_regression_matches_scikit_learn_in_original_target_units(api):
    frame = make_regression_frame().assign(part=SPLIT_LABELS)
    frame["label"] = frame.label * 50 + 1000
    path, results = upload_and_run(api, frame, split={"column": "part"}, studies=BASELINES)
    x, y = frame[list("abcde")], frame.label
    residuals = make_pipeline(StandardScaler(), Ridge()).fit(x[:200], y[:200]).predict(x) - y
    mean_row, linear_row = get_result_rows(results)
    assert (results["task"], results["classes"]) == ("regression", [])
    assert mean_row["validation_loss"] == pytest.approx(np.mean((y[200:250] - y[:200].mean()) ** 2))
    assert linear_row["validation_mae"] == pytest.approx(residuals[200:250].abs().mean())
    test_row, baseline = api.evaluate(path)["rows"]
    assert test_row["test_r2"] == pytest.approx(r2_score(y[250:], (y + residuals)[250:]))
    assert test_row["test_rmse_low"] < test_row["test_rmse"] < test_row["test_rmse_high"]
    assert baseline["family"] == "mean"
    names = {artifact["name"] for artifact in api.get_json(f"{path}/artifacts")}
    assert names >= {"baselines.residuals.svg", "test.residuals.png"}


def test_regression_r2_is_invariant_to_target_scale(api):
    linear = {"family": "linear"}
    studies = [
        {"kind": "sweep", "model": linear, "folds": 3, "grid": {"penalty": ["l1", "elasticnet"]}},
        {"kind": "learning_curve", "repeats": 2},
        {"kind": "train", "model": SMALL_MLP},
        {"kind": "compare", "models": {"a": linear, "b": SMALL_MLP}},
    ]
    frame = make_regression_frame()
    small, large = (
        upload_and_run(api, frame.assign(label=frame.label * scale + 10 * scale), studies=studies)[
            1
        ]
        for scale in (0.001, 1e5)
    )
    scores = [
        [row["validation_r2"] for row in get_result_rows(results)] for results in (small, large)
    ]
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)
    [mlp_row] = large["studies"]["train"]["rows"]
    history = api.get_json(f"/v1/models/{mlp_row['model_id']}")["history"]
    assert min(epoch["validation_loss"] for epoch in history) == pytest.approx(
        mlp_row["validation_loss"], rel=1e-4
    )
    assert mlp_row["validation_r2"] > 0.5


def test_loss_is_invariant_to_feature_scale_offset_and_constant_columns(api):
    frame = make_classification_frame()
    scaled = frame.assign(a=frame.a * 1e-5, b=frame.b + 1e9, same=0.1)
    spec = {"features": [*"abcde"], "studies": [*BASELINES, {"kind": "train", "model": SMALL_MLP}]}
    original_rows, scaled_rows = (
        get_result_rows(upload_and_run(api, table, **spec)[1]) for table in (frame, scaled)
    )
    constant_column_rows = get_result_rows(
        upload_and_run(api, scaled, **spec | {"features": [*"abcde", "same"]})[1]
    )
    losses = [
        [row["validation_loss"] for row in rows]
        for rows in (original_rows, scaled_rows, constant_column_rows)
    ]
    assert losses[1] == pytest.approx(losses[0], abs=1e-4)
    assert losses[2] == pytest.approx(losses[0], abs=0.1)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["3", "9", "10"], {3, 9, 10}),
        (["1.0", "2.0"], {1.0, 2.0}),
        (["no", "yes"], {"no", "yes"}),
        (["FALSE", "TRUE"], {False, True}),
        (["EU", "NA", "None"], {"EU", "NA", "None"}),
    ],
)
def test_predicted_labels_preserve_original_values(api, labels, expected):
    frame = make_classification_frame(classes=len(labels))
    frame["label"] = [labels[int(label[-1])] for label in frame.label]
    path, results = upload_and_run(
        api, frame.to_csv(index=False).replace(f"{frame.a[0]}", "NA"), studies=BASELINES
    )
    assert results["classes"] == labels
    model = api.evaluate(path)["champion"]
    response = api.post(f"/v1/models/{model}/predictions", json={"rows": frame.to_dict("records")})
    assert set(response.json()["predictions"]) == expected


def test_losses_are_finite_with_rare_classes_and_unseen_categories(api):
    frame = make_classification_frame().assign(
        colour=["red", "blue"] * 140 + [f"rare {index}" for index in range(20)]
    )
    frame.loc[:2, "label"] = ["one", "two", "two"]
    studies = [
        {"kind": "learning_curve", "sizes": [5, "all"], "folds": 4},
        {"kind": "train", "model": SMALL_MLP, "folds": 2},
    ]
    path, results = upload_and_run(api, frame, studies=studies)
    assert len(results["classes"]) == 5
    assert all(0 < row["validation_loss"] < 40 for row in get_result_rows(results))
    by_class = {row["class"]: row for row in api.evaluate(path)["per_class"]}
    assert (by_class["two"]["train_support"], by_class["two"]["test_recall"]) == (2, None)


def test_display_names_appear_in_tables_and_plots(api):
    names = {"columns": {"A": "面积", "label": "品种"}, "classes": {"class 0": "菜豆"}}
    path, results = upload_and_run(
        api, make_classification_frame(), studies=BASELINES, display_names=names
    )
    assert results["classes"][0] == "class 0"
    assert results["data"]["sample"][0].keys() >= {"面积", "品种"}
    evaluation = api.evaluate(path)
    assert evaluation["per_class"][0]["class"] == "菜豆"
    for plot, name in (
        ("test.confusion", "菜豆"),
        ("test.roc", "菜豆"),
        ("data.correlations", "面积"),
    ):
        svg = ElementTree.fromstring(api.get(f"{path}/artifacts/{plot}.svg").content)
        assert name in "".join(svg.itertext())
    weights = api.get_json(f"/v1/models/{evaluation['champion']}/coefficients")
    assert ("面积", "菜豆") in {(row["feature"], row["class"]) for row in weights}


def test_upload_reports_read_options_and_accepts_overrides(api):
    content = "1:10:a\n-999:20:b\n3:10:a\n"
    options = {"delimiter": ":", "header": "false", "missing": '["-999"]', "sheet": ""}
    dataset = api.get_json(
        f"/v1/datasets/{api.upload(content, types=json.dumps({'column 2': 'category'}), **options)}"
    )
    assert [(column["type"], column["missing"]) for column in dataset["columns"]] == [
        ("number", 1),
        ("category", 0),
        ("category", 0),
    ]
    assert (dataset["reading"]["delimiter"], dataset["reading"]["header"]) == (":", None)
    for field, value in ("delimitr", ";"), ("types", "{"), ("header", "x"):
        response = api.post("/v1/datasets", files={"file": ("t", content)}, data={field: value})
        assert (response.status_code, field in response.json()["detail"]) == (422, True)


@pytest.mark.parametrize("shape", [(6, 6), (4, 4, 3)])
@pytest.mark.parametrize("has_test_file", [False, True])
def test_uploaded_images_are_split_tested_and_predicted(api, shape, has_test_file):
    def make_image_archive(image_count):
        labels = np.arange(image_count) % 3
        pixels = (
            np.random.default_rng(image_count)
            .integers(100, size=(image_count, *shape))
            .astype(np.uint8)
        )
        pixels[np.arange(image_count), labels] += 150
        np.savez(content := io.BytesIO(), x=pixels, y=labels)
        return content.getvalue()

    split = {"test_dataset": api.upload(make_image_archive(30))} if has_test_file else {}
    path, results = api.run(
        {"dataset": api.upload(make_image_archive(200)), "split": split, "studies": BASELINES}
    )
    assert list(results["split"].values()) == [170 if has_test_file else 140, 30, 30]
    model = api.evaluate(path)["champion"]
    assert api.get(f"{path}/artifacts/test.images.png").is_success
    response = api.post(
        f"/v1/models/{model}/predictions", files={"file": ("new.npz", make_image_archive(6))}
    )
    assert response.json()["predictions"] == [0, 1, 2, 0, 1, 2]


def test_time_series_uses_block_scoring_and_forward_chaining_folds(api):
    frame = make_regression_frame(600).assign(day=pd.date_range("2020-01-01", periods=600))
    path, results = upload_and_run(api, frame, studies=[{"kind": "baselines", "folds": 3}])
    assert api.get_json(path)["spec"]["split"]["time"] == "day"
    assert [fit["train_size"] for fit in results["studies"]["baselines"]["fits"][:3]] == [
        105,
        210,
        315,
    ]
    assert "time" in " ".join(api.evaluate(path)["notes"])
