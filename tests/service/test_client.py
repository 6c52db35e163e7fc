import subprocess
import sys

import httpx
import numpy as np
import pytest

from heldout import Client, Refused, RunFailed, ServiceError, Unreachable, load_model
from heldout.connection import Connection
from tests.support import (
    BASELINES,
    find_free_port,
    make_classification_frame,
    make_regression_frame,
)

LONG_RUNNING_MLP = {"family": "mlp", "epochs": 10_000, "batch_size": 4, "patience": None}


@pytest.fixture
def client(api):
    with Client(str(api.base_url)) as client:
        yield client


def test_client_import_does_not_load_heavy_dependencies():
    heavy_modules = {"numpy", "pandas", "pydantic", "sqlalchemy", "torch", "tqdm", "yaml"}
    code = f"import sys; from heldout import Client; print({heavy_modules} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_client_trains_evaluates_and_predicts_from_a_dataframe(client, tmp_path, capsys):
    frame = make_classification_frame(classes=2, seed=79).assign(mixed=[1, "two", None] * 100)[::-1]
    run = client.run(frame, "label", studies=BASELINES, name="<b>Mine</b>")
    assert run.table("baselines").family.tolist() == ["majority", "frequencies", "linear"]
    assert run.results()["features"] == [*"abcde", "mixed"]
    assert "&amp;lt;b&amp;gt;Mine" in run._repr_html_()
    best_model = run.best_model()
    assert best_model.validation_predictions().loss.mean() == pytest.approx(
        best_model.row()["validation_loss"]
    )
    assert "a" in best_model.coefficients().feature.tolist()
    with pytest.raises(Refused) as error_info:
        run.evaluation()
    assert (error_info.value.status, error_info.value.code) == (404, "sealed")

    evaluation = run.evaluate(threshold=0.3, refit=True)
    assert evaluation.table().loc[0, ["threshold", "refit_size"]].tolist() == [0.3, 255]
    predicted = evaluation.champion.predict(frame)
    assert predicted.index.equals(frame.index)
    exported_model = load_model(evaluation.champion.export(tmp_path / "model.safetensors"))
    assert predicted.prediction.tolist() == exported_model.predict(frame).tolist()
    np.testing.assert_allclose(
        predicted.filter(like="probability"), exported_model.predict_proba(frame)
    )
    assert capsys.readouterr() == ("", "")


def test_client_runs_regression_from_a_file_with_upload_options(client, tmp_path):
    frame, file = make_regression_frame(seed=80), tmp_path / "amounts.csv"
    frame.assign(b=frame.b.mask(frame.b > 2, -999)).to_csv(file, index=False)
    options = {"missing": ["-999.0"], "header": True, "max_looks": 1}
    run = client.run(file, "label", upload=options, studies=BASELINES)
    assert list(run.evaluate().champion.predict(file)) == ["prediction"]
    parent = run.status()["spec"]["dataset"]
    assert client.connection.request_json("GET", f"/v1/datasets/{parent}")["columns"][1]["missing"]
    child_run = client.run(frame, "label", upload={"parent": parent}, studies=BASELINES)
    with pytest.raises(Refused, match="its cap is 1"):
        child_run.evaluate()
    assert client.cap_looks(parent, None)["looks"][0]["run_id"] == run.id
    assert child_run.evaluate().answer["prior_looks"] == 1


def test_runs_are_named_filtered_and_compared(client):
    spec = {
        "dataset": client.upload(make_classification_frame(seed=81))["id"],
        "target": "label",
        "studies": BASELINES,
    }
    first, fewer_features = client.run(spec, name="100% Ärger"), client.run(spec, exclude=["a"])
    other = client.run(spec, split={"seed": 1}).rename("1000 ärger")
    assert client.runs(name="0% Ä").id.tolist() == [first.id]
    assert client.runs(name="RGER", state="succeeded").id.tolist() == [other.id, first.id]
    assert client.runs(dataset=spec["dataset"], state="failed").empty
    comparison = client.compare(first, fewer_features)
    assert comparison.attrs["same_validation_rows"]
    assert comparison.model_id.tolist() == [first.best_model().id, fewer_features.best_model().id]
    with pytest.warns(UserWarning, match="different validation rows"):
        assert not client.compare(first, other).attrs["same_validation_rows"]


def test_progress_bar_shows_fit_count(client, capsys):
    study = {"kind": "train", "model": LONG_RUNNING_MLP | {"epochs": 20}}
    client.run("iris", studies=[study], progress=True)
    assert "1/1 fits" in capsys.readouterr().err


def test_client_errors_include_the_cause(client):
    with pytest.raises(Refused, match="Did you mean 'seed'") as error_info:
        client.run("iris", sead=1)
    assert list(error_info.value.fields) == ["sead"]
    with pytest.raises(ServiceError, match=r"no file 'absent\.csv'"):
        client.run("absent.csv")
    run = client.run("digits", studies=[{"kind": "train", "model": LONG_RUNNING_MLP}], wait=False)
    with pytest.raises(RunFailed, match="cancelled"):
        run.cancel().wait()
    with (
        Client(f"127.0.0.1:{find_free_port()}") as unreachable_client,
        pytest.raises(Unreachable, match="serve"),
    ):
        unreachable_client.health()


def test_retry_after_connection_loss_reuses_idempotency_key_and_resumes_stream():
    requests = []

    def generate_event(event_id):
        yield f"id: {event_id}\nevent: progress\ndata: {{}}\n\n".encode()
        if event_id == 1:
            raise httpx.ReadError("dropped")

    def handle_request(request):
        requests.append(request.headers)
        if request.headers.get("Last-Event-ID") == "2":
            return httpx.Response(204)
        if request.method == "GET":
            content = generate_event(int(request.headers["Last-Event-ID"]) + 1)
            return httpx.Response(
                200, headers={"Content-Type": "text/event-stream"}, content=content
            )
        if len(requests) == 1:
            raise httpx.ReadError("dropped")
        return httpx.Response(202, json={"id": "one"})

    connection = Connection("127.0.0.1")
    connection._http._transport = httpx.MockTransport(handle_request)
    assert connection.create("/v1/runs", json={}) == {"id": "one"}
    assert requests[0]["Idempotency-Key"] == requests[1]["Idempotency-Key"]
    assert [event.id for event in connection.stream_events("/events")] == [1, 2]
