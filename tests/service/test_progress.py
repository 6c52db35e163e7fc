"""Server-sent progress events and idempotent requests."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from httpx_sse import connect_sse

from tests.support import BASELINES, make_classification_frame, make_regression_frame

SMALL_MLP = {"family": "mlp", "hidden": [8], "epochs": 6, "patience": 6}
LONG_RUNNING_MLP = {"family": "mlp", "epochs": 10_000, "batch_size": 4, "patience": None}


def stream_events(api, path, last_event_id=None):
    headers = {} if last_event_id is None else {"Last-Event-ID": str(last_event_id)}
    with connect_sse(api, "GET", f"{path}/events", headers=headers) as source:
        for event in source.iter_sse():
            if event.data:
                yield int(event.id), event.event, json.loads(event.data)


def make_positive_frame():
    return make_regression_frame().assign(label=lambda frame: frame["label"].abs() + 1)


@pytest.mark.parametrize(
    ("make_frame", "folds", "log_target"),
    [
        (make_classification_frame, None, False),
        (make_regression_frame, 2, False),
        (make_positive_frame, None, True),
    ],
)
def test_event_stream_covers_whole_run_and_resumes_from_last_event_id(
    api, make_frame, folds, log_target
):
    model = SMALL_MLP | {"log_target": log_target}
    studies = [*BASELINES, {"kind": "train", "model": model, "folds": folds}]
    path = api.start({"dataset": api.upload(make_frame()), "target": "label", "studies": studies})
    events = list(stream_events(api, path))
    assert [event_id for event_id, _, _ in events] == list(range(1, len(events) + 1))
    assert events[-1][1:] == ("progress", {"state": "succeeded"} | api.get_json(path)["progress"])
    fit_counts = [data["fits_done"] for _, kind, data in events if kind == "progress"]
    assert fit_counts == sorted(fit_counts)
    assert {data["name"] for _, kind, data in events if kind == "study"} == {"baselines", "train"}

    epochs = [row for _, kind, data in events if kind == "epochs" for row in data["epochs"]]
    assert len(epochs) == 6 * (3 if folds else 1)
    for row in epochs:
        stored = api.get_json(f"/v1/models/{row['model_id']}")["history"][row["epoch"] - 1]
        losses = {name: value for name, value in stored.items() if name.endswith("_loss")}
        assert {name: row[name] for name in losses} == pytest.approx(losses)

    assert list(stream_events(api, path, 4)) == events[4:]
    assert api.get(f"{path}/events", headers={"Last-Event-ID": str(len(events))}).status_code == 204
    api.post(f"{path}/test-evaluation")
    assert list(stream_events(api, path, len(events)))[-1][1:] == (
        "evaluation",
        {"state": "succeeded"},
    )
    assert api.get("/v1/runs/none/events").status_code == 404


def test_long_fit_streams_progress_and_cancellation_keeps_finished_study(api):
    studies = [*BASELINES, {"kind": "train", "model": LONG_RUNNING_MLP}]
    path = api.start({"dataset": "digits", "studies": studies})
    stream, data_by_kind = stream_events(api, path), {}
    try:
        while not {"study", "epochs"} <= data_by_kind.keys():
            _, kind, data_by_kind[kind] = next(stream)
        assert api.get_json(path)["progress"]["seconds_left"] > 10
        results = api.get_json(f"{path}/results")["studies"]
        assert list(results) == ["baselines"]
    finally:
        api.post(f"{path}/cancel")
    *_, (_, _, last_event) = stream
    assert (last_event["state"], last_event["fits_done"], last_event["seconds_left"]) == (
        "cancelled",
        3,
        None,
    )
    assert api.post(f"{path}/resume").json()["progress"]["fits_done"] == 3
    assert api.get_json(f"{path}/results")["studies"] == results
    api.delete(path)


def test_idempotency_key_deduplicates_create_requests(api):
    def post_concurrently(path, key, status, **request):
        with ThreadPoolExecutor(4) as pool:
            send_request = lambda _: api.post(path, headers={"Idempotency-Key": key}, **request)  # noqa: E731
            responses = list(pool.map(send_request, range(4)))
        assert {response.status_code for response in responses} == {status}
        [location] = {response.headers["Location"] for response in responses}
        return location

    file = {"file": ("t.csv", make_classification_frame(seed=74).to_csv(index=False))}
    dataset = post_concurrently("/v1/datasets", "upload", 201, files=file).split("/")[-1]
    spec, key = {"dataset": dataset, "studies": BASELINES}, {"Idempotency-Key": "run"}
    assert api.post("/v1/runs", json=spec | {"target": "typo"}, headers=key).status_code == 422
    path = post_concurrently("/v1/runs", "run", 202, json=spec | {"target": "label"})
    assert api.get_json(f"/v1/runs?dataset={dataset}")["total"] == 1
    conflicting_response = api.post("/v1/runs", json=spec | {"target": "a"}, headers=key)
    assert (
        conflicting_response.status_code,
        conflicting_response.json()["errors"][0]["field"],
    ) == (422, "Idempotency-Key")
    api.wait_for_success(path)
    post_concurrently(f"{path}/test-evaluation", "look", 202)
    assert api.post(f"{path}/test-evaluation", headers={"Idempotency-Key": "2"}).status_code == 409
    assert len(api.get_json(f"/v1/datasets/{dataset}/ledger")["looks"]) == 1
