"""Stored fits keep their keys when a later release adds a field to the model specs."""

import os

from heldout_core.services.submission import submit_run
from heldout_core.store.records import FitRecord
from heldout_core.studies.run_spec import RunSpec
from heldout_worker.runner import Runner
from tests import support
from tests.access.multi_user_service import start_api_only

# Imported at interpreter startup, before any family subclasses ModelSpec.
SITECUSTOMIZE = """
from heldout_core.models import base

class ModelSpec(base.ModelSpec):
    new_option: int | None = None

base.ModelSpec = ModelSpec
"""
STUDIES = [
    {"kind": "sweep", "model": {"family": "linear"}, "grid": {"C": [0.1, 1]}, "folds": 2},
    {"kind": "train", "model": {"family": "boosted_trees", "rounds": 5}},
]


def read_fit_results(backend, run_id):
    return {fit.key: fit.result for fit in support.read_records(backend, FitRecord, run_id=run_id)}


def test_stored_runs_keep_their_fits_after_model_spec_gains_a_field(tmp_path, monkeypatch):
    home, spec = tmp_path / "home", RunSpec(dataset="iris", studies=STUDIES)
    with support.open_backend(home) as backend:
        evaluated, unevaluated = submit_run(backend, spec), submit_run(backend, spec)
        support.drain_queue(backend)
        interrupted, runner = submit_run(backend, spec), Runner(backend, "cpu", "cpu")
        while not any(read_fit_results(backend, interrupted).values()):
            runner.run_next_task()
        queued = submit_run(backend, spec)
        run_ids = evaluated, unevaluated, interrupted, queued
        stored = {run_id: read_fit_results(backend, run_id) for run_id in run_ids}
        with start_api_only(home) as service:
            api = service.anonymous_api
            api.post(f"/v1/runs/{queued}/cancel").raise_for_status()
            api.post(f"/v1/runs/{interrupted}/cancel").raise_for_status()
            api.post(f"/v1/runs/{evaluated}/test-evaluation").raise_for_status()
            support.drain_queue(backend)
            champion = api.wait_for_success(f"/v1/runs/{evaluated}/test-evaluation")["champion"]
            export = api.get(f"/v1/models/{champion}/export").raise_for_status().content

        (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        with support.start_service(home) as api:
            assert api.get(f"/v1/models/{champion}/export").content == export
            for run_id in interrupted, queued:
                api.post(f"/v1/runs/{run_id}/resume").raise_for_status()
            for run_id in run_ids:
                run = api.wait_for_success(f"/v1/runs/{run_id}")
                assert "new_option" in run["spec"]["studies"][0]["model"]
                fit_results = read_fit_results(backend, run_id)
                assert len(fit_results) == len(stored[evaluated])
                for key, fit_result in stored[run_id].items():
                    # A fit result includes its duration, so a repeated fit would differ.
                    assert fit_result in (None, fit_results[key])
                    assert api.get_json(f"/v1/models/{run_id}-{key}/validation-predictions")
                for study in api.get_json(f"/v1/runs/{run_id}/results")["studies"].values():
                    assert all(row["model_id"][17:] in stored[run_id] for row in study["rows"])
            model_id = api.evaluate(f"/v1/runs/{unevaluated}")["champion"]
            assert model_id == champion.replace(evaluated, unevaluated)
            assert api.get(f"/v1/models/{model_id}/export").is_success
