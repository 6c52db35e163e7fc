import json

import pytest

from tests.support import make_classification_frame

LINEAR, MLP = {"family": "linear"}, {"family": "mlp"}


def make_study_spec(kind, **fields):
    return {"studies": [{"kind": kind, **fields}]}


def make_sweep_spec(**grid):
    return make_study_spec("sweep", model=LINEAR, grid=grid)


@pytest.mark.parametrize(
    ("spec", "field", "suggestion"),
    [
        ({"sead": 1}, "sead", "Did you mean 'seed'?"),
        ({"dataset": "iriss"}, "dataset", "Did you mean 'iris'?"),
        ({"target": "targt"}, "target", "Did you mean 'target'?"),
        ({"task": "regression"}, "task", "column of numbers"),
        ({"metric": "r2"}, "metric", "roc_auc"),
        ({"dataset": "diabetes", "metric": "accuracy"}, "metric", "rmse"),
        ({"positive": "setossa"}, "positive", "Did you mean 'setosa'?"),
        ({"threshold": {"recall": 0.9}}, "threshold", "two classes"),
        ({"threshold": {"recall": 0.9, "value": 0.5}}, "threshold", "Give one of"),
        ({"display_names": {"classes": {"rose": "x"}}}, "display_names.classes", "no class"),
        ({"split": {"group": "target"}}, "split.group", "Name another"),
        ({"split": {"time": "when"}}, "split.time", "no column 'when'"),
        ({"split": {"test_dataset": "wine"}}, "split.test_dataset", "no column 'sepal"),
        (
            make_study_spec("train", model=LINEAR | {"class_weight": {"rose": 2}}),
            "studies[0].model.class_weight",
            "no class 'rose'",
        ),
        (
            make_study_spec("train", model=MLP | {"class_weight": "balanced"})
            | {"dataset": "diabetes"},
            "studies[0].model.class_weight",
            "no classes",
        ),
        ({"features": ["target"]}, "features", "Remove it"),
        ({"exclude": ["zzz"]}, "exclude", "Choose from"),
        ({"seed": -1}, "seed", "greater than or equal to 0"),
        ({"name": "\ud800"}, "name", "string"),
        ({"device": "cuda"}, "device", "No GPU worker"),
        ({"split": {"validation": 0.5, "test": 0.5}}, "split", "below 1"),
        ({"split": {"test": 0.999, "validation": 0}}, "split", "train part would be empty"),
        ({"split": {"column": "petal width (cm)"}}, "split.column", "train, validation or test"),
        ({"split": {"validation": 0}}, "studies", "validation rows"),
        ({"studies": [{"kind": "baselines"}] * 2}, "studies[1].name", "Choose another"),
        (make_study_spec("swep"), "studies[0].kind", "'sweep'"),
        (make_study_spec("train"), "studies[0].model", "required"),
        (make_study_spec("train", model={}), "studies[0].model.family", "required"),
        (
            make_study_spec("train", model=LINEAR | {"c": 1}),
            "studies[0].model.c",
            "Did you mean 'C'?",
        ),
        (
            make_study_spec("train", model=LINEAR | {"l1_ratio": 1}),
            "studies[0].model.l1_ratio",
            "elasticnet",
        ),
        (
            make_study_spec("train", model=MLP | {"hidden": [4, 0]}),
            "studies[0].model.hidden[1]",
            "greater",
        ),
        (
            make_study_spec("train", model=MLP | {"hidden": [9000] * 2}),
            "studies[0].model",
            "20,000,000",
        ),
        (make_study_spec("baselines", train_size=500), "studies[0].train_size", "Choose from 3"),
        (make_study_spec("baselines", train_size=2), "studies[0].train_size", "one for each class"),
        (make_study_spec("baselines", folds=100, repeats=100), "studies[0].repeats", "5,000"),
        (
            make_study_spec("learning_curve", sizes=[10, 106]),
            "studies[0].sizes[1]",
            "all that a fit can",
        ),
        (make_sweep_spec(depth=[1]), "studies[0].grid.depth", "cannot vary"),
        (make_sweep_spec(C=[1, 2], penalty=["none"]), "studies[0].grid.C", "without effect"),
        (make_study_spec("baselines", name="Test"), "studies[0].name", "test evaluation"),
        (
            make_study_spec("train", model=MLP | {"updates": 10**6}),
            "studies[0]",
            "1,000,000 epochs",
        ),
        (
            make_study_spec(
                "compare", models={"a": LINEAR, "b": MLP | {"epochs": 9999, "batch_size": 1}}
            )
            | {"dataset": "digits"},
            "studies[0].updates",
            "10,000,000",
        ),
        (make_sweep_spec(C=[]), "studies[0].grid.C", "at least 1"),
        (make_sweep_spec(C=[1, -1]), "studies[0].grid.C[1]", "greater"),
        (make_sweep_spec(C=list(range(1, 300)), degree=[1, 2]), "studies[0].grid", "limit is 500"),
        (
            make_sweep_spec(degree=[1, 3]) | {"dataset": "digits"},
            "studies[0].grid.degree",
            "20,000",
        ),
    ],
)
def test_invalid_spec_is_rejected_with_field_and_suggestion(api, spec, field, suggestion):
    run_count = api.get_json("/v1/runs")["total"]
    body = json.dumps({"dataset": "iris"} | spec)
    response = api.post("/v1/runs", content=body, headers={"Content-Type": "application/json"})
    assert (response.status_code, response.headers["Content-Type"]) == (
        422,
        "application/problem+json",
    )
    assert response.json()["errors"][0]["field"] == field
    assert suggestion in response.json()["detail"]
    assert api.get_json("/v1/runs")["total"] == run_count


@pytest.mark.parametrize(
    ("body", "content_type", "status", "expected_message"),
    [
        ('{"dataset": "iris", "seed": NaN}', "application/json", 422, "seed"),
        ('{"dataset": "iris", "split": {"test": 1e999}}', "application/json", 422, "split.test"),
        ('{"dataset": "iris", "\\ud800": 1}', "application/json", 422, "no such field"),
        ('{"dataset": ', "application/json", 422, "Not JSON"),
        ("[]", "application/json", 422, "body"),
        ("[" * 100_000, "application/json", 422, "nest 16 levels"),
        ('{"dataset": "iris"}', "application/x-www-form-urlencoded", 415, "Content-Type"),
        (" " * 300_000, "application/json", 413, "256 KiB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_request_body_is_rejected(api, body, content_type, status, expected_message):
    response = api.post("/v1/runs", content=body, headers={"Content-Type": content_type})
    assert response.status_code == response.json()["status"] == status
    assert expected_message in response.json()["detail"]


def test_run_requires_a_target_with_at_least_two_classes(api):
    dataset = api.upload(make_classification_frame(5000).assign(same="x"))
    assert "such as 'same'" in api.post("/v1/runs", json={"dataset": dataset}).json()["detail"]
    response = api.post("/v1/runs", json={"dataset": dataset, "target": "same"})
    assert "has 1 class" in response.json()["detail"]


def test_csv_with_a_short_row_is_rejected(api):
    response = api.post("/v1/datasets", files={"file": ("t.csv", "a,b\n1,2\n3\n4,5\n")})
    assert response.status_code == 422
    assert "Data row 2" in response.json()["detail"]


def test_failed_and_diverged_fits_are_reported_in_result_rows(api):
    frame = make_classification_frame()
    grid = {"learning_rate": [0.1, 1e9]}
    model = MLP | {"optimizer": "sgd", "epochs": 3}
    studies = [
        {"name": "overflow", "kind": "sweep", "model": LINEAR, "grid": {"degree": [1, 3]}},
        {"name": "rates", "kind": "sweep", "model": model, "grid": grid},
    ]
    dataset = api.upload(frame.assign(a=frame.a * 1e120))
    path, results = api.run({"dataset": dataset, "target": "label", "studies": studies})
    rows = [row for study_result in results["studies"].values() for row in study_result["rows"]]
    assert [row["state"] for row in rows] == ["fitted", "failed", "fitted", "diverged"]
    assert "overflow" in rows[1]["error"]
    assert set(api.evaluate(path)["finalists"]) == {rows[0]["model_id"], rows[2]["model_id"]}
