"""Deleting Heldout's files that no record refers to, after a crash or a failed deletion."""

import logging
import time

from sqlalchemy import exists, select

from heldout_core.access import storage_quota
from heldout_core.scheduling.schedule import load_fits
from heldout_core.store import layout
from heldout_core.store.backend import Backend
from heldout_core.store.directory import STAGING_DIRECTORY
from heldout_core.store.records import DatasetRecord, FitRecord, RunRecord, TaskRecord

# Files are written before their record, so a recent file may not be an orphan.
ORPHAN_MIN_AGE_SECONDS = 600
RECENTLY_STOPPED_SECONDS = 7 * 24 * 3600
HAS_TASKS = exists().where(TaskRecord.run_id == RunRecord.id)
logger = logging.getLogger(__name__)


def clean_up_after_task(backend: Backend, run_id: str) -> None:
    with backend.database.begin_read_session() as session:
        has_tasks = session.scalar(select(HAS_TASKS).select_from(RunRecord).filter_by(id=run_id))
    if has_tasks is None:
        # The run was deleted while the task was writing to its directory.
        backend.files.delete_run(run_id)
    elif not has_tasks:
        backend.files.delete_checkpoints(run_id)
        _delete_fold_predictions(backend, run_id)
        storage_quota.update_stored_bytes(backend, RunRecord, run_id)


def _delete_fold_predictions(backend: Backend, run_id: str) -> None:
    """Delete the predictions that can be computed again from a stored model."""
    if keys := backend.files.list_prediction_keys(run_id):
        with backend.database.begin_read_session() as session:
            fits = load_fits(session, run_id, keys)
        for fit in fits:
            if fit.can_recompute_predictions:
                backend.files.delete_predictions(run_id, fit.key)


def delete_orphaned_files(
    backend: Backend, min_age_seconds: float = ORPHAN_MIN_AGE_SECONDS
) -> None:
    blobs, now = backend.files.blobs, time.time()
    orphan_prefixes = [
        f"{STAGING_DIRECTORY}/{name}" for name in layout.list_ids(blobs, STAGING_DIRECTORY)
    ]
    for directory, column in ("runs", RunRecord.id), ("datasets", DatasetRecord.id):
        stored_ids = layout.list_ids(blobs, directory)
        with backend.database.begin_read_session() as session:
            stored_ids -= set(session.scalars(select(column)))
        orphan_prefixes += [f"{directory}/{name}" for name in stored_ids]
    for prefix in orphan_prefixes:
        if (
            max(layout.list_owned_files(blobs, prefix).values(), default=now)
            < now - min_age_seconds
        ):
            logger.info("Deleting the orphaned files in %s", prefix)
            layout.delete_owned_files(blobs, prefix)
    # A run can fail or be cancelled without a worker that cleans up after it.
    stopped_run_query = select(RunRecord.id).where(
        RunRecord.state.in_(["failed", "cancelled"]),
        RunRecord.finished_at > now - RECENTLY_STOPPED_SECONDS,
    )
    deleted_fit_query = select(FitRecord.run_id, FitRecord.key).filter_by(deleted=True)
    with backend.database.begin_read_session() as session:
        run_ids = session.scalars(stopped_run_query).all()
        deleted_models = session.execute(deleted_fit_query).all()
    for run_id in run_ids:
        backend.files.delete_checkpoints(run_id)
    for run_id, key in deleted_models:
        backend.files.delete_model(run_id, key)
