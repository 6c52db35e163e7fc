"""Renaming, cancelling, resuming and deleting runs."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from heldout_core.access import storage_quota
from heldout_core.access.accounts import LOCAL_CALLER, Caller
from heldout_core.errors import Conflict, Forbidden
from heldout_core.scheduling import schedule
from heldout_core.scheduling.fairness import check_queue_limit
from heldout_core.scheduling.task_results import reset_studies
from heldout_core.services import finalist_sources
from heldout_core.store.backend import Backend
from heldout_core.store.queries import ACTIVE_STATES, find_run
from heldout_core.store.records import EvaluationRecord, FitRecord, RunRecord
from heldout_core.studies.context import StudyContext
from heldout_core.studies.fit_limits import is_within_limits


def rename_run(backend: Backend, run_id: str, name: str | None) -> None:
    with backend.database.begin_write_session() as session:
        run = find_run(session, run_id, lock=True)
        run.spec = run.spec | {"name": name}


def cancel_run(backend: Backend, run_id: str) -> None:
    with backend.database.begin_write_session() as session:
        run = find_run(session, run_id, lock=True)
        if run.state in ACTIVE_STATES:
            schedule.stop_run(session, run, "cancelled")
        elif run.state != "cancelled":
            raise Conflict(
                f"Run '{run_id}' has already {run.state}, so there is nothing to cancel."
            )
    backend.files.delete_checkpoints(run_id)
    storage_quota.update_stored_bytes(backend, RunRecord, run_id)


def resume_run(backend: Backend, run_id: str) -> None:
    """Requeue the unfinished work of a cancelled or failed run, or a failed test evaluation."""
    with backend.database.begin_write_session() as session:
        run = find_run(session, run_id, lock=True)
        evaluation = session.get(EvaluationRecord, run_id)
        if evaluation and evaluation.state == "failed":
            evaluation.state = "queued"
            evaluation.error = None
            tasks = [schedule.add_task(session, run_id, "evaluation")]
        elif run.state == "succeeded":
            raise Conflict(f"Run '{run_id}' has succeeded, so there is nothing to resume.")
        else:
            schedule.check_device(session, run.spec["device"])
            if run.state == "failed":
                _reset_failed_fits(session, run)
            if run.state not in ACTIVE_STATES:
                check_queue_limit(session, run.owner)
                run.state = "queued"
                run.error = None
                run.finished_at = None
            tasks = schedule.advance_run(session, run)
    backend.broker.publish(tasks)


def delete_run(backend: Backend, run_id: str, caller: Caller = LOCAL_CALLER) -> None:
    with backend.database.begin_write_session() as session:
        run = find_run(session, run_id, lock=True)
        evaluation = session.get(EvaluationRecord, run_id)
        other_evaluations = finalist_sources.list_dependent_evaluations(session, run)
        if (evaluation or other_evaluations) and run.uses_share and not caller.is_admin:
            raise Forbidden(
                f"Run '{run_id}' has a test evaluation on a shared data set, so only an "
                "administrator can delete it."
            )
        finalist_sources.check_evaluations_finished(run_id, other_evaluations)
        session.delete(run)
    backend.files.delete_run(run_id)


def _reset_failed_fits(session: Session, run: RunRecord) -> None:
    """Requeue the failed fits, except those that exceed a limit and were therefore never run."""
    is_failed = FitRecord.result["state"].as_string() == "failed"
    records = session.scalars(select(FitRecord).filter_by(run_id=run.id).where(is_failed)).all()
    context = StudyContext(**run.context)
    retried = [
        record for record in records if is_within_limits(schedule.parse_fit(record), context)
    ]
    for record in retried:
        record.result = None
    if retried:
        reset_studies(session, run)
