"""A run's progress and its numbered events.

Write transactions are serialized, so events become visible in the order of their numbers.
"""

import logging
import time
from typing import Literal

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from heldout_core import logs
from heldout_core.scheduling.embeddings import count_images
from heldout_core.schema import ResponseModel, Row
from heldout_core.store.database import call_after_commit
from heldout_core.store.records import EventRecord, FitRecord, RunRecord, StudyRecord, TaskRecord

# The weight, in seconds of work, of the model families' estimates against the observed speed.
PRIOR_SECONDS = 1.0
logger = logging.getLogger(__name__)


class Progress(ResponseModel):
    fits_done: int
    """The number of finished fits."""
    fits_planned: int
    """The number of planned fits. It can grow, since a study may plan more from its results."""
    studies_done: int
    """The number of studies whose results are available."""
    studies: int
    """The total number of studies in the run."""
    seconds_left: float | None
    """A rough estimate for the fits planned so far. Null unless the run is running."""
    images_done: int = 0
    """The number of images that are encoded, counted once for each image encoder."""
    images_planned: int = 0
    """The number of images to encode before the planned fits can start."""
    images_reused: int = 0
    """How many of `images_done` were copied from earlier runs instead of computed."""


def emit_event(
    session: Session,
    run: RunRecord,
    kind: Literal["progress", "epochs", "study", "evaluation"],
    data: Row,
) -> None:
    run.last_event += 1
    session.add(EventRecord(run_id=run.id, number=run.last_event, kind=kind, data=data))


def emit_epochs(session: Session, run: RunRecord, epochs: list[Row]) -> None:
    if epochs:
        emit_event(session, run, "epochs", {"epochs": epochs})


def update_progress(session: Session, run: RunRecord) -> None:
    """Count the finished fits and studies, and cache the counts in `run.progress`."""
    fits_done, fit_count = session.execute(
        select(func.count(FitRecord.result), func.count()).where(FitRecord.run_id == run.id)
    ).one()
    studies_done, study_count = session.execute(
        select(func.count(StudyRecord.result), func.count()).where(StudyRecord.run_id == run.id)
    ).one()
    run.progress = Progress(
        fits_done=fits_done,
        fits_planned=fit_count,
        studies_done=studies_done,
        studies=study_count,
        seconds_left=_estimate_remaining_seconds(session, run) if run.state == "running" else None,
        **count_images(run),
    ).model_dump()
    emit_event(session, run, "progress", {"state": run.state} | run.progress)


def start_run(session: Session, run: RunRecord) -> None:
    run.state = "running"
    run.started_at = time.time()
    run.work_done = 0
    update_progress(session, run)
    log_state(session, run)


def log_state(session: Session, run: RunRecord) -> None:
    def write_log() -> None:
        with logs.bind_fields(run_id=run.id, owner=run.owner, state=run.state):
            logger.info("Run %s%s", run.state, f": {run.error}" if run.error else "")

    call_after_commit(session, write_log)


def _estimate_remaining_seconds(session: Session, run: RunRecord) -> float:
    """Scale the remaining estimated work by the observed ratio of elapsed time to finished work."""
    query = select(func.sum(TaskRecord.work), func.sum(TaskRecord.work * TaskRecord.fraction_done))
    total_work, partial_work = (
        total or 0.0 for total in session.execute(query.where(TaskRecord.run_id == run.id)).one()
    )
    elapsed_seconds = time.time() - (run.started_at or run.created_at)
    seconds_per_work_unit = (elapsed_seconds + PRIOR_SECONDS) / (
        run.work_done + partial_work + PRIOR_SECONDS
    )
    return round(max((total_work - partial_work) * seconds_per_work_unit, 0.0), 1)
