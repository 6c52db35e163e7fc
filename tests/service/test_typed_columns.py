"""Text, many categories and skewed targets through a standard run, HTTP and an export."""

import numpy as np
import pandas as pd
import pytest
import torch

from heldout import Client, load_model
from tests.models.test_encoders import make_text_frame, make_town_frame


def run_and_evaluate(api, frame, **spec):
    path, results = api.run({"dataset": api.upload(frame), "target": "label"} | spec)
    states = {row["state"] for study in results["studies"].values() for row in study["rows"]}
    assert states == {"fitted"}
    return path, api.evaluate(path, refit=True)["rows"][0]


def test_text_and_many_categories_predict_alike_over_http_and_from_an_export(api, tmp_path):
    frame = make_text_frame(500).join(make_town_frame(500, 130)[["town", "x"]])
    frame.loc[::50, "message"] = None
    path, champion = run_and_evaluate(api, frame)
    assert champion["test_accuracy"] > 0.85
    assert api.get(f"{path}/report").is_success
    rows = [
        {"message": frame.message[1], "town": "a new town", "x": 0.5},
        {"message": None, "town": None, "x": 0.0},
        {"message": 12, "town": frame.town[0], "x": 1},
    ]
    model_path = f"/v1/models/{champion['model_id']}"
    response = api.post(f"{model_path}/predictions", json={"rows": rows}).json()
    assert response["predictions"][0] == frame.label[1]
    (export_path := tmp_path / "model").write_bytes(api.get(f"{model_path}/export").content)
    pd.DataFrame(rows).to_csv(csv_path := tmp_path / "rows.csv", index=False)
    for data in rows, pd.DataFrame(rows), csv_path:
        probabilities = load_model(export_path).predict_proba(data)
        assert probabilities == pytest.approx(np.array(response["probabilities"]), abs=1e-6)


def test_standard_run_chooses_the_logarithm_of_a_skewed_target(api):
    random = np.random.default_rng(111)
    frame = pd.DataFrame(random.normal(size=(500, 3)), columns=list("abc"))
    logarithm = 5 + frame @ [1.2, 0.8, 0.5] + 0.05 * random.normal(size=500)
    _, champion = run_and_evaluate(api, frame.assign(label=np.exp(logarithm).round(2)))
    assert champion["log_target"]
    assert champion["test_r2"] > 0.7


def test_torch_network_predicts_no_negative_amount_either(api, tmp_path):
    x = np.random.default_rng(1500).normal(size=(400, 3))
    frame = pd.DataFrame(x[:, :2], columns=["a", "b"]).assign(y=np.exp(5 + x @ [1.2, 0.8, 0.3]))
    network = {"family": "mlp", "hidden": [], "learning_rate": 0.05, "patience": None}
    network |= {"scaling": "robust", "input_clip": 3, "periodic_features": 1}
    with Client(str(api.base_url)) as client:
        run = client.run(frame, "y", studies=[{"kind": "train", "model": network}])
        model = load_model(run.evaluate().champion.export(tmp_path / "model"))
    outputs = model.to_torch()(torch.from_numpy(model.features(frame)))[:, 0].detach().numpy()
    assert outputs.min() == 0
    assert outputs == pytest.approx(model.predict(frame), abs=0.01)
