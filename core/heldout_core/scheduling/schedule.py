"""Creation of the tasks that a run still needs.

Each function runs inside the caller's transaction. The caller publishes the returned tasks after
the commit.
"""

import time
from collections.abc import Sequence
from functools import cache

from sqlalchemy import delete, func, select, update
from sqlalchemy.orm import Session, defer

from heldout_core.data.image_encoding import PIXELS
from heldout_core.errors import InvalidInput
from heldout_core.fitting.fit import Fit
from heldout_core.fitting.prediction_requests import PredictionRequest
from heldout_core.parallel import cpu_count
from heldout_core.scheduling import embeddings, progress
from heldout_core.scheduling.grouping import EXTERNAL_QUEUE, plan_batches
from heldout_core.settings import Settings
from heldout_core.store.queries import ACTIVE_STATES
from heldout_core.store.records import (
    FitRecord,
    RunRecord,
    StudyRecord,
    TaskRecord,
    WorkerRecord,
    generate_id,
)
from heldout_core.studies.best_model import uses_best
from heldout_core.studies.context import StudyContext

SHORT_TASK_SECONDS = 15


def count_live_workers(session: Session, queue: str | None = None) -> int:
    query = select(func.count()).where(WorkerRecord.alive_until > time.time())
    return session.scalar(query.where(WorkerRecord.queue == queue) if queue else query) or 0


def check_device(session: Session, device: str) -> None:
    if device == "cuda" and not count_live_workers(session, "gpu"):
        raise InvalidInput(
            "No GPU worker is alive, but device='cuda'. Start one with `heldout worker --queue "
            "gpu`, or use device='auto'.",
            "device",
        )


def add_task(
    session: Session,
    run_id: str,
    kind: str,
    subjects: Sequence[str] = (),
    queue: str = "cpu",
    threads: int = 1,
    work: float = 0,
) -> TaskRecord:
    task = TaskRecord(
        id=generate_id(),
        run_id=run_id,
        kind=kind,
        subjects=list(subjects),
        queue=queue,
        threads=threads,
        work=work,
    )
    session.add(task)
    return task


def parse_fit(record: FitRecord) -> Fit:
    return Fit.model_validate(record.fit | {"key": record.key, "is_candidate": record.is_candidate})


def load_fits(session: Session, run_id: str, keys: Sequence[str] | None = None) -> list[Fit]:
    """Load the run's fits with `keys`, or all of them, finished or not."""
    query = select(FitRecord).filter_by(run_id=run_id).options(defer(FitRecord.result))
    if keys is not None:
        query = query.where(FitRecord.key.in_(keys))
    return [parse_fit(record) for record in session.scalars(query.order_by(FitRecord.key))]


def await_fits(session: Session, study: StudyRecord, fits: Sequence[Fit]) -> None:
    """Make `study` depend on `fits`, and store those that the run does not have yet."""
    stored_keys = set(session.scalars(select(FitRecord.key).filter_by(run_id=study.run_id)))
    fits_by_key = {fit.key: fit for fit in fits}
    session.add_all(
        FitRecord(
            run_id=study.run_id,
            key=key,
            fit=fit.model_dump(mode="json"),
            is_candidate=fit.is_candidate,
        )
        for key, fit in fits_by_key.items()
        if key not in stored_keys
    )
    if candidate_keys := stored_keys & {fit.key for fit in fits if fit.is_candidate}:
        statement = update(FitRecord).filter_by(run_id=study.run_id, is_candidate=False)
        session.execute(
            statement.where(FitRecord.key.in_(candidate_keys)).values(is_candidate=True)
        )
    study.required_fit_keys = list(fits_by_key)


def await_predictions(
    session: Session, run_id: str, study_index: int, requests: Sequence[PredictionRequest]
) -> None:
    """Add an external task for each request. The study gets its next task when all are done."""
    for request in requests:
        subjects = [request.fit.key, request.id, str(study_index)]
        add_task(session, run_id, "prediction", subjects, EXTERNAL_QUEUE)


def advance_run(
    session: Session, run: RunRecord, core_count: int | None = None
) -> list[TaskRecord]:
    """Add a task for each ready fit or study that has none. Finish the run if no work remains.

    `core_count` is inherited from the previous task, so that the grouping of fits does not depend
    on which worker calls this.
    """
    if run.state not in ACTIVE_STATES:
        return []
    tasks = list(session.scalars(select(TaskRecord).filter_by(run_id=run.id)))
    scheduled_subjects = {(task.kind, subject) for task in tasks for subject in task.subjects}
    pending_query = select(FitRecord.key).filter_by(run_id=run.id).where(FitRecord.result.is_(None))
    pending_keys = set(session.scalars(pending_query))
    new_tasks, core_count = [], core_count or _get_core_count()
    if unscheduled_keys := [key for key in pending_keys if ("fit", key) not in scheduled_subjects]:
        fits = load_fits(session, run.id, unscheduled_keys)
        ready_fits = [fit for fit in fits if pending_keys.isdisjoint(fit.dependencies)]
        if images := StudyContext(**run.context).images:
            jobs = embeddings.request_embeddings(run, images, ready_fits)
            new_tasks += [
                _add_embedding_task(session, run, job, job.estimate_seconds(images))
                for job in jobs
                if (embeddings.EMBEDDING, job.subject) not in scheduled_subjects
            ]
            ready_fits = embeddings.select_unblocked_fits(ready_fits, jobs)
        new_tasks += _add_fit_tasks(session, run, ready_fits, core_count)
    study_query = select(StudyRecord).filter_by(run_id=run.id).where(StudyRecord.result.is_(None))
    for study in _select_unblocked_studies(run, session.scalars(study_query).all()):
        study_subjects = [(kind, str(study.position)) for kind in ("study", "prediction")]
        has_task = not scheduled_subjects.isdisjoint(study_subjects)
        if pending_keys.isdisjoint(study.required_fit_keys) and not has_task:
            new_tasks.append(add_task(session, run.id, "study", [str(study.position)]))
    # Defer the overview while a short task uses all cores, since it would slow that task's threads.
    has_short_threaded_task = any(
        task.threads > 1 and task.work < SHORT_TASK_SECONDS for task in tasks + new_tasks
    )
    if (
        run.overview is None
        and ("overview", run.id) not in scheduled_subjects
        and not has_short_threaded_task
    ):
        new_tasks.append(add_task(session, run.id, "overview", [run.id]))
    for task in new_tasks:
        task.cores = core_count
    if run.state == "queued":
        progress.log_state(session, run)
    if new_tasks or scheduled_subjects:
        progress.update_progress(session, run)
    else:
        _finish_run(session, run)
    return new_tasks


def stop_run(session: Session, run: RunRecord, state: str, error: str | None = None) -> None:
    """Set the run's final state and delete its tasks. Workers abort when a lease renewal fails."""
    session.execute(delete(TaskRecord).filter_by(run_id=run.id))
    run.state = state
    run.error = error
    run.finished_at = time.time()
    progress.update_progress(session, run)
    progress.log_state(session, run)


def _select_unblocked_studies(
    run: RunRecord, unfinished_studies: Sequence[StudyRecord]
) -> Sequence[StudyRecord]:
    """A study that uses `"best"` waits for all those that do not."""
    independent_studies = [
        study for study in unfinished_studies if not uses_best(run.spec["studies"][study.position])
    ]
    return independent_studies or unfinished_studies


@cache
def _get_core_count() -> int:
    return Settings().cores or cpu_count()


def _add_embedding_task(
    session: Session, run: RunRecord, job: embeddings.EmbeddingJob, seconds: float
) -> TaskRecord:
    uses_gpu = job.image_encoder != PIXELS and _choose_device(session, run) != "cpu"
    queue = "gpu" if uses_gpu else "cpu"
    return add_task(session, run.id, embeddings.EMBEDDING, [job.subject], queue, work=seconds)


def _choose_device(session: Session, run: RunRecord) -> str:
    device: str = run.spec["device"]
    return "cpu" if device == "auto" and not count_live_workers(session, "gpu") else device


def _add_fit_tasks(
    session: Session, run: RunRecord, fits: list[Fit], core_count: int
) -> list[TaskRecord]:
    device = _choose_device(session, run)
    tasks = []
    for batch in plan_batches(fits, StudyContext(**run.context), core_count, device):
        batch_keys = [fit.key for fit in batch.fits]
        tasks.append(
            add_task(session, run.id, "fit", batch_keys, batch.queue, batch.threads, batch.seconds)
        )
    return tasks


def _finish_run(session: Session, run: RunRecord) -> None:
    state = FitRecord.result["state"].as_string()
    error = FitRecord.result["error"].as_string()
    fit_states = session.execute(select(state, error).where(FitRecord.run_id == run.id)).all()
    if all(fit_state == "failed" for fit_state, _ in fit_states):
        stop_run(session, run, "failed", f"Every fit failed. The first error: {fit_states[0][1]}")
    else:
        stop_run(session, run, "succeeded")
