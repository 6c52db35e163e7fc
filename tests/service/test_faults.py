"""Workers, the API and Redis are killed at seeded random times while clients send requests.

HELDOUT_FAULT_KILLS=200 pytest -s tests/service/test_faults.py    # the long version
"""

import json
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from statistics import median

import httpx

from heldout_core.store.records import (
    EvaluationRecord,
    LookRecord,
    RunRecord,
    TaskRecord,
)
from heldout_worker import cleanup
from tests import support
from tests.fault_injection import FaultInjectionService
from tests.support import BASELINES, drop_keys, read_records, wait_until

KILL_COUNT = int(os.environ.get("HELDOUT_FAULT_KILLS", 6))
SEED = int(os.environ.get("HELDOUT_FAULT_SEED", 0))
# The long version runs on the default settings, and also kills everything at once.
IS_LONG = KILL_COUNT >= 50
SETTINGS = {} if IS_LONG else {"lease_seconds": 3}
TARGETS = ["worker", "api", "redis"] * 6 + ["all"] if IS_LONG else ["worker", "api", "redis"]
CLIENT_COUNT = 8 if IS_LONG else 2
MLP = {"family": "mlp", "hidden": [16], "epochs": 15}
STUDIES = [
    [*BASELINES, {"kind": "sweep", "model": {"family": "linear"}, "grid": {"C": [0.1, 1, 10]}}],
    [{"kind": "sweep", "model": MLP, "grid": {"dropout": [0, 0.2]}, "folds": 2}],
    [
        {"kind": "train", "model": {"family": "boosted_trees"}},
        {"kind": "learning_curve", "model": MLP, "sizes": [50, 100], "repeats": 1},
    ],
]
# `prior_looks` and `notes` depend on earlier runs on the same dataset.
NONDETERMINISTIC_KEYS = ("seconds", "prior_looks", "notes")


class RetryingApiClient(support.Api):
    """Retries on transport errors, so a lost response can create a duplicate run."""

    def request(self, method, url, **options):
        def try_request():
            with suppress(httpx.TransportError):
                return super(RetryingApiClient, self).request(method, url, **options)

        return wait_until(try_request, 400)

    def create(self, path, **body):
        response = self.post(path, **body)
        if response.status_code == 409 and response.json()["type"].endswith("already-evaluated"):
            return path
        assert response.is_success, response.text
        return response.headers["Location"]

    def run_and_evaluate(self, study_index):
        file = {
            "file": (
                "t.csv",
                support.make_classification_frame(seed=study_index).to_csv(index=False),
            )
        }
        dataset = self.create("/v1/datasets", files=file).rpartition("/")[2]
        spec = {"dataset": dataset, "target": "label", "studies": STUDIES[study_index]}
        self.wait_for_success(path := self.create("/v1/runs", json=spec))
        evaluation = self.wait_for_success(self.create(f"{path}/test-evaluation"))
        assert self.post(f"{path}/test-evaluation").status_code == 409
        exported = self.get(f"/v1/models/{evaluation['champion']}/export")
        assert exported.status_code == 200
        result = drop_keys([self.get_json(f"{path}/results"), evaluation], NONDETERMINISTIC_KEYS)
        return path, json.loads(json.dumps(result).replace(path.rpartition("/")[2], "RUN"))


def test_process_kills_do_not_lose_runs_change_results_or_repeat_evaluations(tmp_path, backend):
    generator, stop_clients, stop_monitor = (
        random.Random(SEED),
        threading.Event(),
        threading.Event(),
    )
    with (
        FaultInjectionService(tmp_path, backend, **SETTINGS) as service,
        ThreadPoolExecutor(CLIENT_COUNT + 1) as pool,
    ):
        with RetryingApiClient(service.url) as api:
            reference_runs = [
                api.run_and_evaluate(study_index) for study_index in range(len(STUDIES))
            ]

        def run_studies_until_stopped(study_index):
            paths = []
            with RetryingApiClient(service.url) as api:
                while not stop_clients.is_set():
                    path, result = api.run_and_evaluate(
                        study_index := (study_index + 1) % len(STUDIES)
                    )
                    assert result == reference_runs[study_index][1]
                    paths.append(path)
            return paths

        monitor = pool.submit(service.time_recoveries, stop_monitor)
        clients = [
            pool.submit(run_studies_until_stopped, study_index)
            for study_index in range(CLIENT_COUNT)
        ]
        try:
            targets = []
            while service.kills.total() < KILL_COUNT or not service.interrupted:
                if any(client.done() for client in clients):
                    break
                targets = targets or generator.sample(TARGETS, len(TARGETS))
                time.sleep(generator.uniform(0, 1.5))
                wait_until(partial(service.kill, targets.pop(), generator))
            stop_clients.set()
            paths = [path for client in clients for path in client.result()]
            wait_until(lambda: not read_records(backend, TaskRecord))
        finally:
            stop_clients.set()
            stop_monitor.set()
        requeue_delays, restart_delays = monitor.result()

    run_states = {run.id: run.state for run in read_records(backend, RunRecord)}
    acknowledged_ids = sorted(path.rpartition("/")[2] for path in [*paths, *dict(reference_runs)])
    assert set(run_states.values()) == {"succeeded"}
    assert sorted(look.run_id for look in read_records(backend, LookRecord)) == acknowledged_ids
    assert (
        sorted(record.run_id for record in read_records(backend, EvaluationRecord))
        == acknowledged_ids
    )
    cleanup.delete_orphaned_files(backend, min_age_seconds=0)
    stored_paths = backend.files.blobs.list_files("")
    assert not [path for path in stored_paths if "partial" in path or "checkpoints" in path]
    assert {
        path.split("/")[1] for path in stored_paths if path.startswith("runs/")
    } == run_states.keys()
    print(
        f"\n{service.kills.total()} kills {dict(service.kills)}; {len(run_states)} runs, "
        f"{len(acknowledged_ids)} acknowledged; {len(restart_delays)} tasks cut short"
    )
    for stage, seconds in ("taken back", requeue_delays), ("begun again", restart_delays):
        print(f"{stage} after: median {median(seconds):.1f} s, most {max(seconds):.1f} s")
