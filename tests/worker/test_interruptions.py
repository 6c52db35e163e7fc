"""Stored results and files after a crash, a lease expiry or an outage interrupts a task."""

import time

import numpy as np
import pytest
from sqlalchemy import update

from heldout_core.models.mlp.member import StackMember
from heldout_core.models.networks import checkpointer
from heldout_core.scheduling import leases, recovery
from heldout_core.services import execution, runs
from heldout_core.services.submission import submit_run
from heldout_core.store.checkpoints import RunCheckpointStore
from heldout_core.store.directory import DirectoryStorage
from heldout_core.store.outages import Outage
from heldout_core.store.records import FitRecord, RunRecord, StudyRecord, TaskRecord
from heldout_core.studies.run_spec import RunSpec
from heldout_worker import cleanup
from heldout_worker.runner import Runner
from tests.support import (
    BASELINES,
    call_in_write_session,
    drain_queue,
    drop_keys,
    open_backend,
    read_records,
    wait_until,
)

SWEEP = {"kind": "sweep", "model": {"family": "linear"}, "grid": {"C": [0.1, 1, 10]}}
SPEC = RunSpec(dataset="iris", studies=BASELINES)
WEIGHTS = {"weights": np.eye(2)}


class SimulatedCrash(BaseException):
    pass


def update_tasks(backend, **values):
    call_in_write_session(
        backend, lambda session: session.execute(update(TaskRecord).values(**values))
    )


def expire_and_requeue_tasks(backend):
    expire_leases = (
        update(TaskRecord).where(TaskRecord.lease_until.is_not(None)).values(lease_until=0)
    )
    call_in_write_session(backend, lambda session: session.execute(expire_leases))
    call_in_write_session(backend, recovery.requeue_expired_tasks, 20)


def simulate_full_disk(backend, monkeypatch):
    monkeypatch.setattr(DirectoryStorage, "get_free_bytes", lambda _: 0)


@pytest.mark.parametrize("studies", [BASELINES, [SWEEP]])
def test_fits_completed_before_crash_are_reused(backend, monkeypatch, studies):
    spec, runner = RunSpec(dataset="iris", studies=studies), Runner(backend, "cpu", "cpu")
    reference_run_id = submit_run(backend, spec)
    drain_queue(backend)
    run_id, run_fits = submit_run(backend, spec), execution.run_fits
    fit_results, groups = [], []

    def crash_after_two_fits(group, *arguments):
        groups.append({fit.key for fit in group})
        for result in run_fits(group, *arguments):
            yield result
            fit_results.append(result)
            if len(fit_results) == 2:
                runner.send_heartbeat()
                raise SimulatedCrash

    monkeypatch.setattr(execution, "run_fits", crash_after_two_fits)
    with pytest.raises(SimulatedCrash):
        runner.drain_queue()
    stored_results = {
        fit.key: fit.result for fit in read_records(backend, FitRecord, run_id=run_id) if fit.result
    }
    assert (
        len(stored_results)
        == read_records(backend, RunRecord, id=run_id)[0].progress["fits_done"]
        == 2
    )
    expire_and_requeue_tasks(backend)
    groups.clear()
    drain_queue(backend)
    assert not [group for group in groups if group <= stored_results.keys()]
    assert {
        key: read_records(backend, FitRecord, run_id=run_id, key=key)[0].result
        for key in stored_results
    } == stored_results
    actual, expected = (
        read_records(backend, StudyRecord, run_id=compared_run_id)[0].result
        for compared_run_id in (run_id, reference_run_id)
    )
    assert drop_keys(actual["rows"]) == drop_keys(expected["rows"])


def test_worker_with_expired_lease_writes_no_file(tmp_path, monkeypatch):
    with open_backend(tmp_path, lease_seconds=1) as backend:
        run_id, run_fits = submit_run(backend, SPEC), execution.run_fits

        def run_fits_after_lease_expiry(*arguments):
            wait_until(lambda: call_in_write_session(backend, recovery.requeue_expired_tasks, 1))
            return run_fits(*arguments)

        files_before = backend.files.blobs.list_files("")
        monkeypatch.setattr(execution, "run_fits", run_fits_after_lease_expiry)
        Runner(backend, "cpu", "cpu").run_next_task()
        assert backend.files.blobs.list_files("") == files_before
        assert read_records(backend, RunRecord, id=run_id)[0].progress["fits_done"] == 0


def test_full_disk_is_reported_and_does_not_increment_failure_count(tmp_path, monkeypatch):
    with open_backend(tmp_path, lease_seconds=1) as backend:
        submit_run(backend, SPEC)
        simulate_full_disk(backend, monkeypatch)
        for _ in range(2 * leases.MAX_FAILURES):
            update_tasks(backend, ready_at=0)
            Runner(backend, "cpu", "cpu").run_next_task()
        [run] = read_records(backend, RunRecord)
        assert (run.state, run.error[:26]) == ("running", "Waiting: The disk is full.")
        assert {task.failures for task in read_records(backend, TaskRecord)} == {0}
        files_before = backend.files.blobs.list_files("")
        with pytest.raises(Outage, match="disk is full"):
            submit_run(backend, SPEC)
        assert backend.files.blobs.list_files("") == files_before
        monkeypatch.undo()
        update_tasks(backend, ready_at=0)
        drain_queue(backend)
        [run] = read_records(backend, RunRecord)
        assert (run.state, run.error) == ("succeeded", None)


def test_outage_timeout_fails_run_and_run_can_be_resumed(tmp_path, monkeypatch):
    with open_backend(tmp_path, lease_seconds=1, outage_seconds=0) as backend:
        run_id = submit_run(backend, SPEC)
        simulate_full_disk(backend, monkeypatch)
        while read_records(backend, TaskRecord):
            update_tasks(backend, ready_at=0)
            Runner(backend, "cpu", "cpu").run_next_task()
        [run] = read_records(backend, RunRecord)
        assert (run.state, run.error[:17]) == ("failed", "The disk is full.")
        monkeypatch.undo()
        runs.resume_run(backend, run_id)
        drain_queue(backend)
        assert read_records(backend, RunRecord)[0].state == "succeeded"


def test_recovery_waits_for_lease_renewal_after_outage(tmp_path):
    with open_backend(tmp_path, lease_seconds=4) as backend:
        submit_run(backend, SPEC)
        live_task, abandoned_task = (
            call_in_write_session(backend, leases.claim_task, task.id, 1)[0]
            for task in read_records(backend, TaskRecord)
        )
        runner = Runner(backend, "cpu", "cpu")
        time.sleep(2.1)
        runner.send_heartbeat()
        assert call_in_write_session(backend, leases.renew_lease, live_task, 3600)
        wait_until(
            lambda: (
                runner.send_heartbeat()
                or read_records(backend, TaskRecord, id=abandoned_task.id)[0].failures
            )
        )
        assert read_records(backend, TaskRecord, id=live_task.id)[0].failures == 0


def test_checkpoints_are_kept_until_run_ends(backend):
    finishing_store, cancelled_store = (
        RunCheckpointStore(backend.files, submit_run(backend, SPEC)) for _ in range(2)
    )
    for checkpoint_store in finishing_store, cancelled_store:
        checkpoint_store.save("stack", WEIGHTS)
    Runner(backend, "cpu", "cpu").run_next_task()
    runs.cancel_run(backend, cancelled_store.run_id)
    cleanup.delete_orphaned_files(backend, min_age_seconds=0)
    assert (cancelled_store.load("stack"), finishing_store.load("stack").keys()) == (
        None,
        WEIGHTS.keys(),
    )
    drain_queue(backend)
    assert finishing_store.load("stack") is None


def test_finished_task_deletes_only_its_checkpoints(backend, monkeypatch):
    checkpoint_store, original_execute = (
        RunCheckpointStore(backend.files, submit_run(backend, SPEC)),
        execution.TaskExecution.execute,
    )
    checkpoint_store.save("another task's", WEIGHTS)
    monkeypatch.setattr(
        execution.TaskExecution,
        "execute",
        lambda task_execution: (
            task_execution.checkpoint_store.save("own", WEIGHTS) or original_execute(task_execution)
        ),
    )
    Runner(backend, "cpu", "cpu").run_next_task()
    assert (checkpoint_store.load("own"), checkpoint_store.load("another task's").keys()) == (
        None,
        WEIGHTS.keys(),
    )


def test_cleanup_deletes_old_orphans_and_no_file_in_use(backend):
    submit_run(backend, SPEC)
    drain_queue(backend)
    blobs, fit = backend.files.blobs, read_records(backend, FitRecord)[0]
    deleted_model = f"runs/{fit.run_id}/models/{fit.key}.safetensors"
    call_in_write_session(backend, lambda session: setattr(session.merge(fit), "deleted", True))
    referenced_paths = blobs.list_files("").keys() - {deleted_model}
    orphans = {
        "partial/0123456789abcdef",
        "runs/0123456789abcdef/models/0123456789ab.safetensors",
        "datasets/0123456789abcdef/about.safetensors",
        "datasets/0123456789abcdef/table.parquet",
    }
    for path in orphans:
        blobs.write(path, b"x")
    cleanup.delete_orphaned_files(backend)
    assert blobs.list_files("").keys() == referenced_paths | orphans
    cleanup.delete_orphaned_files(backend, min_age_seconds=0)
    assert blobs.list_files("").keys() == referenced_paths


def test_deleting_run_during_fit_leaves_no_file(backend, monkeypatch):
    run_id, run_fits = submit_run(backend, SPEC), execution.run_fits

    def delete_run_then_fit(*arguments):
        if read_records(backend, RunRecord):
            runs.delete_run(backend, run_id)
        return run_fits(*arguments)

    monkeypatch.setattr(execution, "run_fits", delete_run_then_fit)
    drain_queue(backend)
    assert backend.files.blobs.list_names("runs") == []


def test_mlp_training_resumes_from_checkpoint(backend, monkeypatch):
    model = {"family": "mlp", "hidden": [8], "epochs": 6, "patience": None, "dropout": 0.1}
    spec = RunSpec(dataset="iris", studies=[{"kind": "train", "model": model}])
    reference_run_id = submit_run(backend, spec)
    drain_queue(backend)
    run_id, epochs, end_epoch = submit_run(backend, spec), [], StackMember.end_epoch

    def crash_once(member, *arguments):
        epochs.append(arguments[1])
        if len(epochs) == 4:
            raise SimulatedCrash
        end_epoch(member, *arguments)

    monkeypatch.setattr(checkpointer, "CHECKPOINT_INTERVAL_SECONDS", -1)
    monkeypatch.setattr(StackMember, "end_epoch", crash_once)
    with pytest.raises(SimulatedCrash):
        Runner(backend, "cpu", "cpu").drain_queue()
    expire_and_requeue_tasks(backend)
    drain_queue(backend)
    assert epochs == [1, 2, 3, 4, 4, 5, 6]
    resumed, expected = (
        read_records(backend, FitRecord, run_id=run)[0] for run in (run_id, reference_run_id)
    )
    assert drop_keys(resumed.result) == drop_keys(expected.result)
