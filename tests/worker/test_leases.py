import time

import pytest
from sqlalchemy import update
from sqlalchemy.exc import IntegrityError

from heldout_core.errors import AlreadyEvaluated, RunNotSucceeded
from heldout_core.models.linear.cost import LinearCost
from heldout_core.models.linear.model import LinearModel
from heldout_core.scheduling import leases, recovery, schedule
from heldout_core.services import execution, runs
from heldout_core.services.evaluations import EvaluationRequest, request_evaluation
from heldout_core.services.models import load_finished_fits
from heldout_core.services.submission import submit_run
from heldout_core.store.records import (
    EvaluationRecord,
    RunRecord,
    StudyRecord,
    TaskRecord,
    WorkerRecord,
)
from heldout_core.studies.run_spec import RunSpec
from tests.support import call_in_write_session, drain_queue, read_records

SWEEP = {"kind": "sweep", "model": {"family": "linear"}, "grid": {"C": [0.1, 1, 10]}}


@pytest.fixture
def backend(any_backend):
    return any_backend


@pytest.fixture
def run_id(backend):
    return submit_run(backend, RunSpec(dataset="iris", studies=[SWEEP]))


def simulate_worker_crash(backend, task_id):
    """Claim the task with an expired lease. Return it and the tasks that recovery requeues."""
    task, _ = call_in_write_session(backend, leases.claim_task, task_id, -1)
    return task, call_in_write_session(backend, recovery.requeue_expired_tasks, 20)


def test_task_is_claimed_once_and_stale_worker_is_rejected(backend, run_id):
    [queued_task] = read_records(backend, TaskRecord, kind="fit")
    stale_task, republished = simulate_worker_crash(backend, queued_task.id)
    assert [task.id for task in republished] == [queued_task.id]
    current_task, _ = call_in_write_session(backend, leases.claim_task, queued_task.id, 20)
    assert call_in_write_session(backend, leases.claim_task, queued_task.id, 20) is None
    assert not call_in_write_session(backend, leases.renew_lease, stale_task, 20)
    assert call_in_write_session(backend, leases.complete_task, stale_task, pytest.fail) == []
    assert call_in_write_session(backend, leases.renew_lease, current_task, 20)


def test_lease_expiry_after_new_progress_does_not_increment_failure_count(backend, run_id):
    [task], failures = read_records(backend, TaskRecord, kind="fit"), []
    for progress_fraction in 0.2, 0.4, 0.6, 0.8, 0.81:
        claimed_task, _ = call_in_write_session(backend, leases.claim_task, task.id, -1)
        call_in_write_session(
            backend, leases.report_progress, claimed_task, progress_fraction, lambda _: None
        )
        call_in_write_session(backend, recovery.requeue_expired_tasks, 20)
        failures.append(read_records(backend, TaskRecord, id=task.id)[0].failures)
    assert failures == [0, 0, 0, 0, 1]


def test_repeated_worker_crashes_fail_run_with_cause_and_run_can_be_resumed(backend, run_id):
    [task] = read_records(backend, TaskRecord, kind="fit")
    for _ in range(leases.MAX_FAILURES):
        _, single_fit_tasks = simulate_worker_crash(backend, task.id)
    assert sorted(single_fit_task.subjects for single_fit_task in single_fit_tasks) == sorted(
        [key] for key in task.subjects
    )
    for single_fit_task in single_fit_tasks:
        simulate_worker_crash(backend, single_fit_task.id)
    drain_queue(backend)
    [run] = read_records(backend, RunRecord)
    assert run.state == "failed"
    assert "lack of memory" in run.error
    with pytest.raises(RunNotSucceeded):
        request_evaluation(backend, run_id, EvaluationRequest())
    runs.resume_run(backend, run_id)
    drain_queue(backend)
    assert [row["state"] for row in read_records(backend, StudyRecord)[0].result["rows"]] == [
        "fitted"
    ] * 3


def test_failing_fit_does_not_affect_other_fits_of_its_path(backend, run_id, monkeypatch):
    train = LinearModel.fit

    def train_or_raise(jobs, training_context):
        if any(job.model.C == 1 for job in jobs):
            raise MemoryError("too big")
        return train(jobs, training_context)

    monkeypatch.setattr(LinearModel, "fit", train_or_raise)
    drain_queue(backend)
    rows = read_records(backend, StudyRecord)[0].result["rows"]
    assert [row["error"] for row in rows] == [None, "MemoryError: too big", None]
    assert [row["validation_loss"] is None for row in rows] == [False, True, False]
    assert read_records(backend, RunRecord)[0].state == "succeeded"


def test_evaluation_is_retried_with_same_finalists_after_crash(backend, run_id, monkeypatch):
    drain_queue(backend)
    finalist_ids = list(call_in_write_session(backend, load_finished_fits, run_id))[1:2]
    request_evaluation(backend, run_id, EvaluationRequest(models=finalist_ids))
    simulate_worker_crash(backend, read_records(backend, TaskRecord)[0].id)
    with monkeypatch.context() as patch:
        patch.setattr(execution, "perform_evaluation", lambda *_: 1 / 0)
        drain_queue(backend)
    assert read_records(backend, EvaluationRecord)[0].state == "failed"
    with pytest.raises(AlreadyEvaluated):
        request_evaluation(backend, run_id, EvaluationRequest())
    runs.resume_run(backend, run_id)
    drain_queue(backend)
    assert [
        row["model_id"] for row in read_records(backend, EvaluationRecord)[0].result["rows"][:-1]
    ] == finalist_ids


def test_database_constraint_rejects_second_evaluation(backend, run_id):
    def add_evaluation(session):
        session.add(
            EvaluationRecord(
                run_id=run_id, state="queued", finalists=[], thresholds={}, refit=False
            )
        )

    call_in_write_session(backend, add_evaluation)
    with pytest.raises(IntegrityError):
        call_in_write_session(backend, add_evaluation)


def test_only_the_evaluation_needs_the_sealed_file(backend, run_id, tmp_path):
    [sealed_path] = tmp_path.rglob("sealed*")
    sealed_path.unlink()
    drain_queue(backend)
    assert read_records(backend, RunRecord)[0].state == "succeeded"
    runs.delete_run(backend, run_id)
    assert not sealed_path.parent.exists()
    assert read_records(backend, StudyRecord) == []


def test_gpu_task_moves_to_cpu_queue_when_no_gpu_worker_is_alive(backend):
    call_in_write_session(
        backend,
        lambda session: session.add(
            WorkerRecord(id="w", queue="gpu", alive_until=time.time() + 60)
        ),
    )
    mlp_study = {"kind": "train", "model": {"family": "mlp", "epochs": 1}}
    submit_run(backend, RunSpec(dataset="iris", device="cuda", studies=[mlp_study]))
    call_in_write_session(
        backend, lambda session: session.execute(update(TaskRecord).values(ready_at=0))
    )
    call_in_write_session(backend, recovery.requeue_expired_tasks, 20)
    assert read_records(backend, TaskRecord, kind="fit")[0].queue == "gpu"
    call_in_write_session(
        backend, lambda session: session.execute(update(WorkerRecord).values(alive_until=0))
    )
    assert [
        task.kind for task in call_in_write_session(backend, recovery.requeue_expired_tasks, 20)
    ] == ["fit"]
    assert read_records(backend, TaskRecord, kind="fit")[0].queue == "cpu"


@pytest.mark.parametrize("core_count", [1, 4])
def test_overview_is_deferred_while_short_fit_uses_all_cores(backend, monkeypatch, core_count):
    monkeypatch.setattr(schedule, "_get_core_count", lambda: core_count)
    monkeypatch.setattr(LinearCost, "benefits_from_threads", lambda *_: True)
    run_id = submit_run(backend, RunSpec(dataset="iris", studies=[SWEEP]))
    assert len(read_records(backend, TaskRecord, kind="overview")) == (core_count == 1)
    drain_queue(backend)
    [run] = read_records(backend, RunRecord, id=run_id)
    assert (run.state, run.overview is None) == ("succeeded", False)
