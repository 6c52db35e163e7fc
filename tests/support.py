"""Helpers that tests share."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
import psutil
import pytest
from sklearn.datasets import make_classification
from sqlalchemy import select

from heldout_core.data.preparation import prepare_table
from heldout_core.data.spec import DataSpec
from heldout_core.readers.table import Table
from heldout_core.settings import Settings
from heldout_core.store.backend import Backend
from heldout_worker.runner import Runner

ROOT = Path(__file__).parent.parent
HELDOUT = str(Path(sys.executable).with_name("heldout"))
BASELINES = [{"kind": "baselines"}]
DOWNLOADED_DATASETS = ("dry-bean", "fashion-mnist", "mnist")
SUBJECT_INDICES = np.arange(600) // 15


def require(value, description):
    if not value:
        never_skip = os.environ.get("HELDOUT_TESTS_NEVER_SKIP")
        (pytest.fail if never_skip else pytest.skip)(f"needs {description}")
    return value


def require_program(name):
    return require(shutil.which(name), f"{name} on PATH")


def require_dataset(name):
    candidate_paths = (directory / name for directory in Settings().dataset_directories)
    return require(next(filter(Path.is_dir, candidate_paths), None), f"{name} in HELDOUT_DATASETS")


def wait_until(predicate, timeout=90):
    deadline = time.monotonic() + timeout
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} seconds"
        time.sleep(0.03)
    return result


def wait_for_exit(processes):
    def has_exited(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return wait_until(lambda: all(map(has_exited, processes)), 20)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def make_classification_frame(row_count=300, classes=3, seed=0):
    x, y = make_classification(
        row_count, 5, n_informative=4, n_redundant=0, n_classes=classes, random_state=seed
    )
    return pd.DataFrame(x, columns=list("abcde")).assign(label=[f"class {k}" for k in y])


def make_regression_frame(row_count=300, seed=0):
    frame = make_classification_frame(row_count, seed=seed)
    noise = np.random.default_rng(seed).normal(size=row_count)
    return frame.assign(label=frame.a - frame.b * 0.7 + np.sin(frame.c) + noise)


def make_subject_frame():
    """The features identify each of 40 subjects, and predict nothing about a new one."""
    generator = np.random.default_rng(0)
    cells = generator.normal(size=(40, 5))[SUBJECT_INDICES] + generator.normal(0, 0.2, (600, 5))
    return pd.DataFrame(cells, columns=[*"abcd", "label"])


def prepare_frame(frame, test=None, **spec):
    tables = [
        None if source_frame is None else Table.from_frame(source_frame.reset_index(drop=True))
        for source_frame in (frame, test)
    ]
    return prepare_table(tables[0], DataSpec(dataset="d", target="label", **spec), tables[1])


def get_findings(result):
    return {finding.code: finding.columns for finding in result.findings}


def drop_keys(value, names=("seconds", "model_id")):
    """Remove the keys in `names` recursively. The defaults differ between equivalent runs."""
    if isinstance(value, dict):
        return {key: drop_keys(item, names) for key, item in value.items() if key not in names}
    return [drop_keys(item, names) for item in value] if isinstance(value, list) else value


class Api(httpx.Client):
    def __init__(self, url):
        super().__init__(base_url=url, timeout=120, trust_env=False)

    def get_json(self, path):
        return self.get(path).raise_for_status().json()

    def upload(self, frame, **form):
        content = frame if isinstance(frame, str | bytes) else frame.to_csv(index=False)
        response = self.post("/v1/datasets", files={"file": ("t.csv", content)}, data=form)
        assert response.status_code == 201, response.text
        return response.json()["id"]

    def start(self, spec):
        response = self.post("/v1/runs", json=spec)
        assert response.status_code == 202, response.text
        return response.headers["Location"]

    def wait_for_success(self, path):
        wait_until(lambda: self.get_json(path)["state"] not in ("queued", "running"), 400)
        response = self.get_json(path)
        assert response["state"] == "succeeded", response["error"]
        return response

    def run(self, spec):
        """Submit `spec`, wait for success, and return the run's path and results."""
        self.wait_for_success(path := self.start(spec))
        return path, self.get_json(f"{path}/results")

    def evaluate(self, path, **body):
        response = self.post(f"{path}/test-evaluation", json=body or None)
        assert response.status_code == 202, response.text
        return self.wait_for_success(f"{path}/test-evaluation")


# A test that needs a backbone names it, since the default one is slow.
DEFAULT_SETTINGS = {"backbones": "none"}


def build_environment(home, **settings):
    """Copy the environment without the variables that point to a user's service or stores."""
    inherited = {
        k: v for k, v in os.environ.items() if k == "HELDOUT_DATASETS" or "HELDOUT" not in k
    }
    settings = DEFAULT_SETTINGS | settings
    overrides = {f"HELDOUT_{name.upper()}": str(value) for name, value in settings.items()}
    return inherited | overrides | {"HELDOUT_HOME": str(home)}


@contextmanager
def start_process(command, env=None, **options):
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, text=True, **options
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def start_service(home, workers=1, **settings):
    """A real `heldout serve`, yielded once all its workers have registered."""
    command = [HELDOUT, "serve", "--port", "0", "--workers", str(workers)]
    with (
        start_process(command, build_environment(home, **settings)) as process,
        connect_api(process) as api,
    ):
        wait_until(lambda: api.get_json("/health")["workers"] >= workers)
        yield api


def list_workers(process):
    """The launcher's other children are the processes that read uploads."""
    workers = []
    for child in process.children():
        with suppress(psutil.NoSuchProcess):
            if "worker-process" in child.cmdline():
                workers.append(child)
    return workers


def connect_api(process):
    api = Api(next(word for word in process.stdout.readline().split() if "://" in word))
    api.process = psutil.Process(process.pid)
    return api


@contextmanager
def start_redis(directory, port):
    command = [require_program("redis-server"), "--bind", "127.0.0.1", "--port", str(port)]
    with start_process([*command, "--dir", str(directory), "--save", ""]) as server:
        assert any("Ready to accept connections" in line for line in server.stdout)
        yield f"redis://127.0.0.1:{port}/0"


def open_backend(home, **settings):
    """Open the stores without an API or workers, ignoring settings in the environment."""
    defaults = {name: field.default for name, field in Settings.model_fields.items()}
    return closing(Backend(Settings(**defaults | DEFAULT_SETTINGS | settings | {"home": home})))


def call_in_write_session(backend, function, *arguments):
    with backend.database.begin_write_session() as session:
        return function(session, *arguments)


def read_records(backend, record_class, **filters):
    with backend.database.begin_read_session() as session:
        return session.scalars(select(record_class).filter_by(**filters)).all()


def drain_queue(backend):
    runner = Runner(backend, "cpu", "cpu")
    while runner.run_next_task():
        pass


def load_example(name):
    return json.loads((ROOT / "examples" / f"{name}.json").read_text())
