"""Task leases: claiming, renewing, completing and releasing.

A claim increments the task's attempt number. Every later write must match that number, which fences
off a worker whose lease has expired.
"""

import time
from typing import Any

from sqlalchemy import ColumnElement, delete, select, update
from sqlalchemy.orm import Session

from heldout_core.scheduling import progress, schedule
from heldout_core.scheduling.task_results import (
    ResultWriter,
    list_unfinished_fits,
    record_task_failure,
)
from heldout_core.store.queries import ACTIVE_STATES
from heldout_core.store.records import EvaluationRecord, RunRecord, TaskRecord

MAX_FAILURES = 3
# A failed attempt that exceeds the best earlier progress by this fraction is not counted as a
# failure, since the task itself is unlikely to be the cause.
MIN_NEW_PROGRESS = 0.05


def claim_task(
    session: Session, task_id: str, lease_seconds: float, worker_id: str | None = None
) -> tuple[TaskRecord, RunRecord] | None:
    """Return the task and its run, or None if it is finished, cancelled or already claimed."""
    task = session.scalar(
        update(TaskRecord)
        .filter_by(id=task_id, lease_until=None)
        .values(attempt=TaskRecord.attempt + 1, fraction_done=0)
        .values(lease_until=time.time() + lease_seconds, worker_id=worker_id)
        .returning(TaskRecord)
    )
    if task is None:
        return None
    if task.kind == "evaluation":
        statement = update(EvaluationRecord).filter_by(run_id=task.run_id, state="queued")
        session.execute(statement.values(state="running"))
    run = session.get_one(RunRecord, task.run_id)
    if run.state == "queued":
        progress.start_run(session, run)
    return task, run


def renew_lease(session: Session, task: TaskRecord, lease_seconds: float) -> bool:
    return _update_claimed_task(session, task, lease_until=time.time() + lease_seconds)


def report_progress(
    session: Session, task: TaskRecord, fraction_done: float, write_result: ResultWriter
) -> None:
    """Store the partial results of a running task, if its lease is still valid."""
    if _update_claimed_task(session, task, fraction_done=fraction_done):
        write_result(session)
        progress.update_progress(session, _clear_outage_error(session, task))


def complete_task(
    session: Session, task: TaskRecord, write_result: ResultWriter
) -> list[TaskRecord]:
    """Record the result if the lease is still valid. Returns the tasks that become ready."""
    if not session.scalar(
        delete(TaskRecord).where(_build_lease_filter(task)).returning(TaskRecord.id)
    ):
        return []
    run = _clear_outage_error(session, task)
    run.work_done += task.work
    write_result(session)
    return schedule.advance_run(session, run, task.cores)


def fail_task(session: Session, task: TaskRecord, reason: str) -> list[TaskRecord]:
    """Requeue the task, or record its failure once it has failed MAX_FAILURES times."""
    if task.fraction_done >= task.max_fraction_done + MIN_NEW_PROGRESS:
        return release_task(session, task, max_fraction_done=task.fraction_done)
    if task.failures + 1 < MAX_FAILURES:
        return release_task(session, task, failures=task.failures + 1)
    single_fit_tasks: list[TaskRecord] = []

    def write_result(session: Session) -> None:
        if task.kind != "fit" or len(task.subjects) == 1:
            record_task_failure(
                session, task, f"{reason} It was tried {MAX_FAILURES} times or more."
            )
            return
        # A single fit may be the cause, so each gets a last attempt in a separate task.
        for key in list_unfinished_fits(session, task):
            single_fit_task = schedule.add_task(session, task.run_id, "fit", [key], task.queue)
            single_fit_task.failures = task.failures
            single_fit_task.cores = task.cores
            single_fit_tasks.append(single_fit_task)

    return complete_task(session, task, write_result) + single_fit_tasks


def postpone_task(
    session: Session,
    task: TaskRecord,
    outage_message: str,
    retry_interval: float,
    outage_timeout: float,
) -> list[TaskRecord]:
    """Requeue the task after `retry_interval` seconds, without counting a failure.

    An outage that lasts longer than `outage_timeout` seconds fails the run.
    """
    now = time.time()
    outage_start_time = task.outage_start_time or now
    # Elapsed time alone is insufficient: a long task can hit two short outages hours apart.
    if now - outage_start_time < outage_timeout or task.outage_count < MAX_FAILURES:
        if release_task(
            session,
            task,
            ready_at=now + retry_interval,
            outage_start_time=outage_start_time,
            outage_count=task.outage_count + 1,
        ):
            run = session.get_one(RunRecord, task.run_id)
            if run.state in ACTIVE_STATES:
                run.error = f"Waiting: {outage_message}"
        return []

    def write_result(session: Session) -> None:
        if task.kind == "evaluation":
            record_task_failure(session, task, outage_message)
        else:
            run = session.get_one(RunRecord, task.run_id)
            schedule.stop_run(session, run, "failed", f"{outage_message} Then resume the run.")

    return complete_task(session, task, write_result)


def release_task(session: Session, task: TaskRecord, **changes: Any) -> list[TaskRecord]:
    unclaimed_values = {"lease_until": None, "worker_id": None, "ready_at": time.time()}
    return [task] if _update_claimed_task(session, task, **unclaimed_values | changes) else []


def release_worker_tasks(session: Session, worker_id: str) -> None:
    for task in session.scalars(select(TaskRecord).filter_by(worker_id=worker_id)).all():
        release_task(session, task)


def _clear_outage_error(session: Session, task: TaskRecord) -> RunRecord:
    """Return the task's run, after clearing the error that `postpone_task` set."""
    run = session.get_one(RunRecord, task.run_id)
    if task.outage_count:
        run.error = None
    return run


def _update_claimed_task(session: Session, task: TaskRecord, **changes: Any) -> bool:
    statement = update(TaskRecord).where(_build_lease_filter(task)).values(**changes)
    return session.scalar(statement.returning(TaskRecord.id)) is not None


def _build_lease_filter(task: TaskRecord) -> ColumnElement[bool]:
    is_same_attempt = (TaskRecord.id == task.id) & (TaskRecord.attempt == task.attempt)
    return is_same_attempt & TaskRecord.lease_until.is_not(None)
