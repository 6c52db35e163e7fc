"""Lookups of runs and models that several packages share."""

from typing import Any

from sqlalchemy import Select
from sqlalchemy.orm import Session

from heldout_core.errors import NotFound
from heldout_core.store.records import (
    RunRecord,
)

ACTIVE_STATES = ("queued", "running")


def find_run(session: Session, run_id: str, *, lock: bool = False) -> RunRecord:
    """Return the run or raise NotFound.

    `lock` adds FOR UPDATE; writes are serialized regardless.
    """
    run = session.get(RunRecord, run_id, with_for_update=lock or None)
    if run is None:
        raise NotFound(f"There is no run '{run_id}'. GET /v1/runs lists the runs.")
    return run


def filter_shared_runs[Query: Select[*tuple[Any, ...]]](query: Query, dataset_id: str) -> Query:
    """Keep the runs that users have started through a share of the dataset."""
    return query.where(RunRecord.uses_share, RunRecord.spec["dataset"].as_string() == dataset_id)


def build_model_not_found_error(model_id: str) -> NotFound:
    return NotFound(f"There is no model '{model_id}'. A run's results list its model ids.")
