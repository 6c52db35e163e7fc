"""Each user's limits on storage and requests, and the commands that free storage."""

import json
from contextlib import ExitStack, contextmanager

import httpx
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.testclient import TestClient

from heldout import Client, Refused, connection
from heldout_api import request_limits
from heldout_api.app import create_app
from heldout_core.access import accounts, storage_quota
from heldout_core.errors import TooManyRequests
from heldout_core.store.records import DatasetRecord, RunRecord
from tests import support
from tests.access.multi_user_service import start_api_only


@contextmanager
def open_app(home, **settings):
    """Yield the backend, and a function that sends a request as the user `a` or `b`."""
    with (
        support.open_backend(home, **settings) as backend,
        TestClient(create_app(backend, exposed=False)) as client,
    ):
        tokens = accounts.create_tokens(backend.database, ["a", "b"])

        def send_request(user, method, path, **options):
            headers = {"Authorization": f"Bearer {tokens[user]}"}
            return client.request(method, f"/v1/{path}", headers=headers, **options)

        yield backend, send_request


def make_upload(seed, row_count=9000):
    """The default row count takes about 0.41 MiB in the store."""
    frame = pd.DataFrame(np.random.default_rng(seed).random((row_count, 5)), columns=[*"abcdy"])
    return {"files": {"file": ("t", frame.to_parquet())}}


def measure_directory(directory):
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def test_storage_limit_is_per_user_and_deletion_frees_space(tmp_path):
    with open_app(tmp_path, user_megabytes=1) as (_, send):
        first, _ = (send("a", "POST", "datasets", **make_upload(seed)).json() for seed in (0, 1))
        assert first["stored_bytes"] == pytest.approx(
            measure_directory(tmp_path / "artifacts/datasets" / first["id"]), abs=200
        )
        spec = {"dataset": first["id"], "target": "y", "studies": support.BASELINES}
        for response in (
            send("a", "POST", "datasets", **make_upload(2)),
            send("a", "POST", "runs", json=spec),
        ):
            assert response.status_code == 413
            assert response.json()["type"] == "urn:heldout:storage-exceeded"
            assert "may store 1 MiB" in response.json()["detail"]
        assert len(list(tmp_path.glob("artifacts/datasets/*"))) == 2
        assert list(tmp_path.glob("artifacts/runs/*")) == []
        assert send("b", "POST", "datasets", **make_upload(2)).status_code == 201
        send("a", "DELETE", f"datasets/{first['id']}")
        assert send("a", "POST", "datasets", **make_upload(2)).status_code == 201


def test_finished_runs_and_unmeasured_records_count_as_storage(tmp_path):
    with open_app(tmp_path, user_megabytes=1) as (backend, send):
        dataset_id = send("a", "POST", "datasets", **make_upload(0, 100)).json()["id"]
        spec = {"dataset": dataset_id, "target": "y", "studies": support.BASELINES}
        run_id = send("a", "POST", "runs", json=spec).json()["id"]
        support.drain_queue(backend)
        [run] = support.read_records(backend, RunRecord)
        assert run.stored_bytes == measure_directory(tmp_path / "artifacts/runs" / run_id)
        # As in format 1, where a large dataset has no recorded size.
        backend.files.blobs.write(f"datasets/{dataset_id}/table.parquet", bytes(2**20))
        with backend.database.begin_write_session() as session:
            session.get_one(DatasetRecord, dataset_id).stored_bytes = None
        # This body is not a form, so the refusal comes before it is parsed.
        assert send("a", "POST", "datasets", content=b"?").status_code == 413
        assert storage_quota.measure_files(backend, DatasetRecord, dataset_id) > 2**20


def test_reuse_returns_only_an_identical_upload_of_the_same_user(tmp_path):
    with open_app(tmp_path) as (_, send):

        def upload(user="a", seed=0, **fields):
            fields = {"reuse": "true"} | fields
            return send(user, "POST", "datasets", data=fields, **make_upload(seed, 50)).json()["id"]

        first_id = upload()
        assert upload() == first_id
        other_ids = {upload("b"), upload(seed=1), upload(missing='["0"]'), upload(max_looks="3")}
        assert len(other_ids - {first_id}) == 4
        send("a", "DELETE", f"datasets/{first_id}")
        assert len({first_id, upload(), upload(reuse="false")}) == 3


def test_rate_limit_is_per_user_and_sends_retry_after(tmp_path):
    with open_app(tmp_path, user_requests_per_minute=1) as (_, send):
        assert send("a", "GET", "me").status_code == 200
        response = send("a", "GET", "me")
        assert response.status_code == 429
        assert response.json()["type"] == "urn:heldout:too-many-requests"
        assert 1 <= int(response.headers["Retry-After"]) <= 60
        assert send("b", "GET", "me").status_code == 200


@given(st.integers(1, 30), st.lists(st.floats(0, 5), max_size=200))
def test_rate_limiter_bounds_every_interval_and_honors_retry_after(per_minute, gaps):
    now, admitted_at = 0.0, []
    limiter = request_limits.RateLimiter(per_minute, lambda: now)
    for gap in gaps:
        now += gap
        try:
            delay = limiter.admit_request("a")
        except TooManyRequests as error:
            assert len(admitted_at) >= per_minute
            now += error.retry_seconds
            delay = limiter.admit_request("a")
        admitted_at.append(now + delay)
    for index, started_at in enumerate(admitted_at):
        allowed_count = per_minute * (1 + (admitted_at[-1] - started_at) / 60)
        assert len(admitted_at) - index <= allowed_count + 1e-6


def test_sequential_requests_are_never_rejected_at_the_default_rate(backend):
    now, per_minute = 0.0, backend.settings.user_requests_per_minute
    limiter = request_limits.RateLimiter(per_minute, lambda: now)
    for _ in range(3 * per_minute):
        now += limiter.admit_request("a")
    assert now == pytest.approx(120)


def test_client_waits_and_resends_a_file_after_429(tmp_path, monkeypatch):
    delays, bodies = [], []

    def respond(request):
        bodies.append(request.read())
        code = "too-many-runs" if request.url.path == "/v1/runs" else "too-many-requests"
        if len(bodies) == 3:
            return httpx.Response(201, json={"id": "d"})
        headers = {"Retry-After": "7", "Content-Type": "application/problem+json"}
        problem = {"type": f"urn:heldout:{code}", "status": 429, "detail": code}
        return httpx.Response(429, headers=headers, content=json.dumps(problem))

    monkeypatch.setattr(connection.time, "sleep", delays.append)
    (path := tmp_path / "t.csv").write_text("a,b\n1,2\n")
    with Client("http://127.0.0.1:1") as client:
        client.connection._http._transport = httpx.MockTransport(respond)
        assert client.upload(path) == {"id": "d"}
        assert all(b"a,b\n1,2\n" in body for body in bodies)
        with pytest.raises(Refused, match="too-many-runs"):
            client.submit({})
    assert delays == [7, 7]


@pytest.fixture(scope="module")
def service_without_workers(tmp_path_factory):
    with start_api_only(tmp_path_factory.mktemp("idle"), user_open_requests=150) as service:
        yield service


def test_idle_streams_count_as_open_requests_and_end_on_revocation(service_without_workers):
    user, other_user = map(service_without_workers.create_user, ("follower", "other"))
    spec = {"dataset": "iris", "studies": support.BASELINES}
    path, other_path = user.start(spec), other_user.start(spec)
    with ExitStack() as stack:
        http = stack.enter_context(
            httpx.Client(
                base_url=user.base_url,
                headers=user.headers,
                limits=httpx.Limits(),
                timeout=90,
                trust_env=False,
            )
        )
        streams = [stack.enter_context(http.stream("GET", f"{path}/events")) for _ in range(150)]
        other_stream = stack.enter_context(other_user.stream("GET", f"{other_path}/events"))
        assert {stream.status_code for stream in streams} == {200}
        assert "150 open requests" in user.get("/v1/me").json()["detail"]
        accounts.revoke_tokens(service_without_workers.database, ["follower"])
        assert all(b"event: progress" in stream.read() for stream in streams)
        other_user.post(f"{other_path}/cancel")
        assert b'"cancelled"' in other_stream.read()
    assert service_without_workers.create_user("follower").get("/v1/me").status_code == 200


def test_repeated_run_command_stores_one_upload_that_a_command_deletes(
    service_without_workers, tmp_path
):
    token = service_without_workers.create_user("uploader").token
    support.make_classification_frame(60).to_csv(path := tmp_path / "plants.csv", index=False)

    def run_command(*arguments, **options):
        return service_without_workers.run_command(*arguments, token=token, **options)

    for _ in range(2):
        studies = f"studies={json.dumps(support.BASELINES)}"
        run_command("run", path, "--target", "label", "--set", studies, "--no-wait")
    [dataset] = [row for row in json.loads(run_command("datasets", "--json")) if row["owner"]]
    assert "plants.csv" in run_command("datasets")
    run_command("delete-dataset", dataset["id"])
    assert "plants.csv" not in run_command("datasets")
    assert "no data set" in run_command("delete-dataset", dataset["id"], expected_exit_code=1)
