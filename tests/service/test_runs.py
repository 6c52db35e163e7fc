import io
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
import pytest

from tests.support import BASELINES, drop_keys, make_classification_frame, wait_until

LONG_RUNNING_MLP = {"family": "mlp", "epochs": 10_000, "batch_size": 4, "patience": None}


def test_run_with_only_a_target_is_reproduced_by_its_resolved_spec(any_api):
    frame = make_classification_frame().assign(colour=["red", "green", None] * 100)
    dataset = any_api.get_json(f"/v1/datasets/{any_api.upload(frame)}")
    assert dataset["rows"] == 300
    assert dataset["columns"][-1] == {"name": "colour", "type": "category", "missing": 100}
    path, results = any_api.run({"dataset": dataset["id"], "target": "LABEL"})
    assert list(results["studies"]) == [
        "baselines",
        "search",
        "capacity",
        "learning",
        "regularization",
        "mlp",
        "trees",
        "diagnosis",
        "explain",
    ]
    assert results["features"] == [*"abcde", "colour"]
    assert results["studies"]["baselines"]["summary"]["loss_reduction"] > 0.1
    run = any_api.get_json(path)
    assert run["progress"]["fits_done"] == run["progress"]["fits_planned"] > 20
    assert drop_keys(any_api.run(run["spec"])[1]) == drop_keys(results)


def test_artifacts_are_served_in_each_format_with_text_escaped(api):
    names = {"class 0": "=1+1", "class 1": "<b>$x_$</b>", "class 2": "豆\x07"}
    dataset = api.upload(
        make_classification_frame().replace({"label": names}).rename(columns={"a": "@SUM(A1)"})
    )
    study = {"name": "../my <first> try", "kind": "baselines"}
    path, results = api.run({"dataset": dataset, "target": "label", "studies": [study]})
    api.evaluate(path)
    files = {
        artifact["name"]: api.get(artifact["url"]).raise_for_status()
        for artifact in api.get_json(f"{path}/artifacts")
    }
    rows = results["studies"][study["name"]]["rows"]
    assert files["my-first-try.json"].json() == rows
    losses = pd.read_csv(io.StringIO(files["my-first-try.csv"].text)).validation_loss
    assert losses.tolist() == pytest.approx([row["validation_loss"] for row in rows])
    assert "'=1+1" in files["data.classes.csv"].text
    assert files["data.sample.csv"].text.startswith("'@SUM")
    texts = set(ElementTree.fromstring(files["test.confusion.svg"].content).itertext())
    assert texts >= {"=1+1", "<b>$x_$</b>", "豆 "}
    assert files["test.confusion.png"].content.startswith(b"\x89PNG")
    assert files["test.confusion.png"].headers["Content-Type"] == "image/png"


def test_cancel_frees_the_workers(any_api):
    sweep = {"kind": "sweep", "model": LONG_RUNNING_MLP, "grid": {"hidden": [[8], [9]]}}
    path = any_api.start({"dataset": "digits", "studies": [sweep, *BASELINES]})
    wait_until(lambda: any_api.get_json(path)["state"] == "running")
    premature_response = any_api.post(f"{path}/test-evaluation")
    assert (premature_response.status_code, premature_response.json()["type"]) == (
        409,
        "urn:heldout:run-not-succeeded",
    )
    assert any_api.post(f"{path}/cancel").json()["state"] == "cancelled"
    other_path, _ = any_api.run({"dataset": "iris", "studies": BASELINES})
    assert any_api.post(f"{other_path}/cancel").status_code == 409
    assert any_api.post(f"{path}/resume").json()["state"] in ("queued", "running")
    assert any_api.delete(path).status_code == 204


def test_resources_are_listed_read_and_deleted(api):
    dataset = api.upload(make_classification_frame())
    path, results = api.run({"dataset": dataset, "target": "label", "studies": BASELINES})
    run_id, row = path.split("/")[-1], results["studies"]["baselines"]["rows"][2]
    assert api.get_json("/v1/datasets?limit=1")["items"][0]["id"] == dataset
    assert [run["id"] for run in api.get_json("/v1/runs?limit=1")["items"]] == [run_id]
    page = api.get_json(f"/v1/models?run_id={run_id}&offset=2")
    assert (page["total"], len(page["items"])) == (3, 1)
    assert api.get_json(f"/v1/models/{row['model_id']}")["row"] == row
    assert api.delete(f"/v1/datasets/{dataset}").status_code == 204
    assert api.evaluate(path)["champion"] == row["model_id"]
    assert api.delete(path).status_code == 204
    for deleted_path in path, f"/v1/datasets/{dataset}", f"/v1/models/{row['model_id']}":
        assert api.get(deleted_path).status_code == 404


def test_deleted_model_keeps_result_row_and_is_not_a_finalist(api):
    sweep = {"kind": "sweep", "model": {"family": "linear"}, "grid": {"C": [0.01, 1]}}
    path, results = api.run({"dataset": "iris", "studies": [sweep]})
    worse, better = (row["model_id"] for row in results["studies"]["sweep"]["rows"])
    assert api.delete(f"/v1/models/{better}").status_code == 204
    assert api.get(f"/v1/models/{better}").status_code == 404
    assert api.get_json(f"{path}/results") == results
    assert api.evaluate(path)["finalists"] == [worse]
    assert api.delete(f"/v1/models/{worse}").status_code == 409


def test_artifact_of_run_with_deleted_files_returns_404(api):
    path, _ = api.run({"dataset": "iris", "studies": [{"kind": "baselines"}]})
    shutil.rmtree(
        Path(api.process.environ()["HELDOUT_HOME"], "artifacts", path.removeprefix("/v1/"))
    )
    assert api.get(f"{path}/artifacts/baselines.csv").status_code == 404
    assert api.delete(path).status_code == 204
