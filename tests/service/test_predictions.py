import gzip
import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import log_loss, mean_squared_error
from torch import nn

import heldout
from heldout_core.errors import InvalidInput
from tests.support import BASELINES, make_classification_frame, make_regression_frame

MODELS = [
    {"family": "linear", "degree": 2},
    {"family": "mlp", "hidden": [8, 6], "epochs": 9},
    {"family": "boosted_trees"},
]
TASKS = {
    "classes": make_classification_frame(),
    "rare class": make_classification_frame().replace("class 2", "class 1"),
    "values": make_regression_frame(),
}


def add_mixed_type_columns(frame):
    days = pd.to_timedelta(np.random.default_rng(0).integers(90, size=300), "D")
    return frame.assign(
        order_id=[f"{index * 7:05}" for index in range(300)],
        a=frame.a.mask(frame.b > 2),
        colour=["red", "green", None, "7", "red"] * 59 + ["new"] * 5,
        paid=[True, False, False] * 100,
        day=(pd.Timestamp("2021-01-01") + days).strftime("%Y-%m-%d"),
        part=["train"] * 200 + ["validation"] * 50 + ["test"] * 50,
    )


def upload_and_run(api, frame, studies):
    spec = {"dataset": api.upload(frame), "target": "label", "split": {"column": "part"}}
    return api.run(spec | {"studies": studies})


def convert_to_records(frame):
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


@pytest.fixture(scope="module")
def model(api):
    path, _ = upload_and_run(api, add_mixed_type_columns(make_classification_frame()), BASELINES)
    return f"/v1/models/{api.evaluate(path)['champion']}"


@pytest.mark.filterwarnings("ignore:Column 'colour' has unseen categories")
@pytest.mark.parametrize("refit", [False, True])
@pytest.mark.parametrize("task", TASKS)
def test_service_export_and_evaluation_give_the_same_predictions(api, tmp_path, task, refit):
    frame = add_mixed_type_columns(TASKS[task])
    studies = [{"kind": "train", "name": model["family"], "model": model} for model in MODELS]
    evaluation = api.evaluate(upload_and_run(api, frame, studies)[0], refit=refit)
    new_rows, true_labels = (
        frame[250:].drop(columns=["label", "part"]).iloc[:, ::-1],
        frame.label[250:],
    )
    assert len(evaluation["finalists"]) == len(MODELS)
    for row in evaluation["rows"][:-1]:
        url = f"/v1/models/{row['model_id']}"
        response_body = api.post(
            f"{url}/predictions", json={"rows": convert_to_records(new_rows)}
        ).json()
        (file := tmp_path / "model.safetensors").write_bytes(api.get(f"{url}/export").content)
        exported = heldout.load_model(file)
        assert exported.predict(new_rows).tolist() == response_body["predictions"]
        assert exported.card["test"]["test_loss"] == row["test_loss"]
        assert response_body["ids"] == {"order_id": new_rows.order_id.tolist()}
        if task == "values":
            loss = mean_squared_error(true_labels, response_body["predictions"])
        else:
            loss = log_loss(
                true_labels, response_body["probabilities"], labels=response_body["classes"]
            )
            assert exported.predict_proba(new_rows).tolist() == response_body["probabilities"]
            assert np.mean(true_labels == response_body["predictions"]) == row["test_accuracy"]
        assert loss == pytest.approx(row["test_loss"], rel=1e-9)
        if row["family"] == "mlp":
            features = torch.from_numpy(exported.features(new_rows))
            outputs = exported.to_torch()(features).detach()
            actual = outputs[:, 0] if task == "values" else outputs.softmax(1)
            assert actual.numpy() == pytest.approx(
                np.array(response_body["probabilities"] or response_body["predictions"]), abs=1e-5
            )
            widths = features.shape[1], 8, 6, outputs.shape[1]
            layers = [
                layer
                for index in range(3)
                for layer in (nn.Linear(*widths[index : index + 2]), nn.ReLU())
            ]
            assert (
                nn.Sequential(*layers[:-1])
                .load_state_dict(load_file(file), strict=False)
                .missing_keys
                == []
            )


@pytest.mark.parametrize(
    "serialize",
    [
        lambda frame: frame.to_csv(index=False),
        lambda frame: (
            "New rows\n\n"
            + frame.rename(columns=str.upper).to_csv(index=False, sep=";", decimal=",")
        ),
        lambda frame: gzip.compress(
            frame.to_json(orient="records", lines=True, double_precision=15).encode()
        ),
        lambda frame: frame.assign(day=pd.to_datetime(frame.day)).to_parquet(),
    ],
    ids=["csv", "spreadsheet", "jsonl.gz", "parquet"],
)
@pytest.mark.parametrize("row_slice", [slice(3, 4), slice(None)], ids=["one row", "all"])
def test_file_and_json_rows_give_the_same_predictions(api, model, serialize, row_slice):
    new_rows = add_mixed_type_columns(make_classification_frame())[row_slice]
    expected = api.post(f"{model}/predictions", json={"rows": convert_to_records(new_rows)}).json()
    actual = api.post(f"{model}/predictions", files={"file": ("new", serialize(new_rows))}).json()
    assert np.array(actual.pop("probabilities")) == pytest.approx(
        np.array(expected.pop("probabilities"))
    )
    assert actual == expected


def test_csv_predictions_start_with_id_columns(api, model):
    new_rows = add_mixed_type_columns(make_classification_frame())[:9]
    response = api.post(
        f"{model}/predictions?format=csv", files={"file": ("n", new_rows.to_csv(index=False))}
    )
    table = pd.read_csv(io.StringIO(response.text), dtype={"order_id": str})
    assert list(table)[:3] == ["order_id", "prediction", "probability_class 0"]
    assert table.order_id.tolist() == new_rows.order_id.tolist()


def test_equivalent_value_representations_give_the_same_prediction(api, model):
    row = convert_to_records(add_mixed_type_columns(make_classification_frame()))[3]
    rows = [
        row,
        row | {"colour": 7, "paid": "TRUE", "b": str(row["b"]), "day": f"{row['day']}T00:00"},
    ]
    first, second = api.post(f"{model}/predictions", json={"rows": rows}).json()["probabilities"]
    assert first == pytest.approx(second)


@pytest.mark.parametrize(
    ("build_body", "expected_message"),
    [
        (
            lambda row: {
                "rows": [{name: value for name, value in row.items() if name != "colour"}]
            },
            "'colour'",
        ),
        (lambda row: {"rows": [row, row | {"b": "tall"}]}, "'tall'"),
        (lambda row: {"rows": [row | {"b": 10**400}]}, "b"),
        (lambda row: {"rows": [row | {"day": "soon"}]}, "'soon'"),
        (lambda row: {"rows": [row | {"b": [1]}]}, "rows[0].b"),
        (lambda row: {"rows": []}, "at least 1"),
        (lambda row: {"row": [row]}, "Did you mean 'rows'?"),
    ],
)
def test_invalid_rows_are_rejected_with_the_cause(api, model, build_body, expected_message):
    response = api.post(
        f"{model}/predictions",
        json=build_body(convert_to_records(add_mixed_type_columns(make_classification_frame()))[0]),
    )
    assert (response.status_code, expected_message in response.json()["detail"]) == (422, True), (
        response.text
    )


def test_prediction_and_export_require_an_evaluated_finalist(api):
    def get_status_codes(row):
        url = f"/v1/models/{row['model_id']}"
        responses = (
            api.post(f"{url}/predictions", json=rows),
            api.get(f"{url}/export"),
            api.get(f"{url}/card"),
        )
        return {response.status_code for response in responses}

    frame = add_mixed_type_columns(make_classification_frame())
    sweep = {"kind": "sweep", "model": {"family": "linear"}, "grid": {"C": [1e-4, 1]}}
    (path, results), rows = (
        upload_and_run(api, frame, [sweep]),
        {"rows": convert_to_records(frame[250:])},
    )
    non_finalist, finalist = results["studies"]["sweep"]["rows"]
    assert get_status_codes(finalist) == {409}
    api.evaluate(path)
    assert (get_status_codes(non_finalist), get_status_codes(finalist)) == ({409}, {200})
    api.delete(path)
    assert get_status_codes(finalist) == {404}


def test_exported_model_predicts_from_a_file_without_service_or_torch(api, model, tmp_path):
    (tmp_path / "model").write_bytes(api.get(f"{model}/export").content)
    add_mixed_type_columns(make_classification_frame()).to_csv(tmp_path / "new.csv", index=False)
    code = "import sys, heldout; labels = heldout.load_model('model').predict('new.csv'); "
    code += "print(len(labels), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path) == b"300 False\n"
    with pytest.raises(InvalidInput, match="not a model"):
        heldout.load_model(tmp_path / "new.csv")
