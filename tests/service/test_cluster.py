"""An API and two workers, each with a separate home directory, on PostgreSQL, Redis and S3."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from prometheus_client.parser import text_string_to_metric_families

from heldout_core.store.blobs import Blobs
from tests import support
from tests.support import HELDOUT, drop_keys, wait_until

LONG_STUDY = {"kind": "train", "model": {"family": "mlp", "epochs": 150, "patience": None}}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, postgres, s3):
    directory = tmp_path_factory.mktemp("cluster")
    with ExitStack() as stack:
        settings = {
            "broker_url": stack.enter_context(
                support.start_redis(directory, support.find_free_port())
            ),
            "database_url": postgres.new_database(),
            "artifacts_url": s3.new_prefix(),
            "log_format": "json",
            "log_level": "info",
            "lease_seconds": 5,
        }

        def start_component(home, *command):
            log = stack.enter_context((directory / f"{home}.log").open("w"))
            env = support.build_environment(directory / home, **settings)
            return stack.enter_context(support.start_process([HELDOUT, *command], env, stderr=log))

        for home in "one", "two":
            start_component(home, "worker", "--workers", "1")
        api = stack.enter_context(support.connect_api(start_component("api", "api", "--port", "0")))
        wait_until(lambda: api.get_json("/health")["workers"] == 2)
        api.directory, api.files = directory, Blobs(settings["artifacts_url"])
        yield api


def read_log_entries(cluster, home, **fields):
    lines = (cluster.directory / f"{home}.log").read_text().split("\n")[:-1]
    return [line for line in map(json.loads, lines) if fields.items() <= line.items()]


def fetch_metrics(cluster):
    families = text_string_to_metric_families(cluster.get("/metrics").raise_for_status().text)
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_cluster_results_match_single_machine_results(cluster, api):
    frame = support.make_classification_frame(seed=81).rename(columns={"a": "naïve 😀"})
    with ThreadPoolExecutor(4) as pool:
        dataset_ids = list(pool.map(cluster.upload, [frame] * 4))
    spec = {"target": "label", "name": "naïve 😀"}
    path, results = cluster.run(spec | {"dataset": dataset_ids[0]})
    _, expected = api.run(spec | {"dataset": api.upload(frame)})
    for name, study in expected["studies"].items():
        assert drop_keys(results["studies"][name]["rows"]) == drop_keys(study["rows"])
    champion = cluster.evaluate(path)["champion"]
    assert cluster.post(f"{path}/test-evaluation").status_code == 409
    assert len(cluster.get_json(f"/v1/datasets/{dataset_ids[3]}/ledger")["looks"]) == 1
    rows = {"rows": frame.head(3).to_dict("records")}
    assert (
        len(cluster.post(f"/v1/models/{champion}/predictions", json=rows).json()["predictions"])
        == 3
    )
    assert "<figure>" in cluster.get(f"{path}/report").text
    assert cluster.get_json("/v1/runs?name=VE 😀")["items"][0]["spec"]["name"] == "naïve 😀"
    assert cluster.get("/v1/runs/no%00run").status_code == 422

    run_id = path.rpartition("/")[2]
    assert read_log_entries(cluster, "api", run_id=run_id, state="queued")
    for home in "one", "two":
        assert read_log_entries(cluster, home, run_id=run_id, message="Started a task")
        assert [file.name for file in (cluster.directory / home).iterdir()] == ["setup.lock"]
    metric_values = fetch_metrics(cluster)
    assert metric_values["heldout_runs", "succeeded"] >= 1
    assert metric_values["heldout_workers", "cpu"] == 2
    assert metric_values["heldout_request_seconds_count", "create_test_evaluation", "409"] == 1
    assert cluster.files.list_files(f"runs/{run_id}")
    cluster.delete(path)
    assert not cluster.files.list_files(f"runs/{run_id}")


def test_run_survives_database_outage_without_a_second_attempt(cluster, postgres):
    path = cluster.start({"dataset": "digits", "studies": [LONG_STUDY]})
    run_id = path.rpartition("/")[2]
    wait_until(
        lambda: run_id in [worker["run_id"] for worker in cluster.get_json("/v1/workers")["items"]]
    )
    workers = cluster.get_json("/v1/workers")["items"]
    assert [(worker["host"], worker["queue"]) for worker in workers] == [
        (socket.gethostname(), "cpu")
    ] * 2
    assert all(worker["device"] for worker in workers)

    def count_failed_heartbeats():
        lines = read_log_entries(cluster, "one", level="warning")
        return sum(line["message"].startswith("A heartbeat failed") for line in lines)

    with postgres.stopped():
        for response in cluster.get(path), cluster.get("/health"), cluster.post(f"{path}/cancel"):
            assert response.status_code == 503
            assert response.json()["detail"].startswith("The database is not responding.")
        # One lease lasts ten heartbeat intervals.
        wait_until(lambda: count_failed_heartbeats() > 11)
    cluster.wait_for_success(path)
    lines = read_log_entries(cluster, "one", run_id=run_id) + read_log_entries(
        cluster, "two", run_id=run_id
    )
    assert {line.get("attempt") for line in lines} == {1, None}
