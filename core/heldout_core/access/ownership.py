"""Access control by owner. Another user's resources are reported as not found."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from sqlalchemy import Select, select
from sqlalchemy.orm import Session

from heldout_core.access.accounts import Caller
from heldout_core.errors import NotFound
from heldout_core.fitting.fit import split_model_id
from heldout_core.store.database import Database
from heldout_core.store.queries import build_model_not_found_error
from heldout_core.store.records import DatasetRecord, FitRecord, RunRecord, ShareRecord


def check_run_access(database: Database, caller: Caller, run_ids: Iterable[str]) -> None:
    for run_id in run_ids:
        if not _can_access_run(database, caller, run_id):
            raise NotFound(f"There is no run '{run_id}'. GET /v1/runs lists the runs.")


def check_model_access(database: Database, caller: Caller, model_id: str) -> None:
    if not _can_access_run(database, caller, split_model_id(model_id)[0]):
        raise build_model_not_found_error(model_id)


def filter_visible_runs[Query: Select[Any]](query: Query, caller: Caller) -> Query:
    return query if caller.is_admin else query.where(RunRecord.owner == caller.name)


def filter_visible_fits[Query: Select[Any]](query: Query, caller: Caller) -> Query:
    visible_run_ids = filter_visible_runs(select(RunRecord.id), caller)
    return query if caller.is_admin else query.where(FitRecord.run_id.in_(visible_run_ids))


def filter_visible_datasets[Query: Select[Any]](
    session: Session, query: Query, caller: Caller
) -> Query:
    if caller.is_admin:
        return query
    shares = session.scalars(select(ShareRecord))
    shared_dataset_ids = [share.dataset_id for share in shares if share.includes(caller.name)]
    return query.where(
        (DatasetRecord.owner == caller.name) | DatasetRecord.id.in_(shared_dataset_ids)
    )


def _can_access_run(database: Database, caller: Caller, run_id: str) -> bool:
    try:
        return caller.is_admin or _get_run_owner(database, run_id) == caller.name
    except LookupError:
        return False


@lru_cache(maxsize=10_000)
def _get_run_owner(database: Database, run_id: str) -> str:
    """Cached, since a run's owner is immutable.

    An unknown id raises LookupError and is not cached.
    """
    with database.begin_read_session() as session:
        if (owner := session.scalar(select(RunRecord.owner).filter_by(id=run_id))) is None:
            raise LookupError(run_id)
        return owner
