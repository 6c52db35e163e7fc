"""Existence checks for the ids in a filter.

Another user's id raises the same error as an unknown id.
"""

from sqlalchemy import select

from heldout_core.access import accounts, ownership
from heldout_core.access.accounts import Caller
from heldout_core.data.catalog import CATALOG
from heldout_core.errors import NotFound
from heldout_core.fitting.fit import split_model_id
from heldout_core.store.database import Database
from heldout_core.store.queries import build_model_not_found_error, find_run
from heldout_core.store.records import DatasetRecord, FitRecord, LookRecord, RunRecord


def check_run_id(database: Database, caller: Caller, run_id: str) -> None:
    ownership.check_run_access(database, caller, [run_id])
    with database.begin_read_session() as session:
        find_run(session, run_id)


def check_model_id(database: Database, caller: Caller, model_id: str) -> None:
    ownership.check_model_access(database, caller, model_id)
    with database.begin_read_session() as session:
        if session.get(FitRecord, split_model_id(model_id)) is None:
            raise build_model_not_found_error(model_id)


def check_dataset_id(database: Database, caller: Caller, dataset_id: str) -> None:
    """The id of a deleted or unshared dataset stays valid while a run or a look refers to it."""
    if dataset_id in CATALOG:
        return
    dataset_query = select(DatasetRecord.id).filter_by(id=dataset_id)
    run_query = select(RunRecord.id).where(RunRecord.spec["dataset"].as_string() == dataset_id)
    look_query = select(LookRecord.run_id).filter_by(dataset_id=dataset_id)
    with database.begin_read_session() as session:
        queries = (
            ownership.filter_visible_datasets(session, dataset_query, caller),
            ownership.filter_visible_runs(run_query, caller),
            look_query if caller.is_admin else look_query.filter_by(owner=caller.name),
        )
        if not any(session.scalar(query.limit(1)) for query in queries):
            raise NotFound(
                f"There is no data set '{dataset_id}'. Use an id from GET /v1/datasets or a name "
                "from GET /v1/built-in-datasets."
            )


def check_owner_name(database: Database, caller: Caller, name: str) -> None:
    """A name stays valid while it owns a run, even if its tokens were deleted."""
    if not caller.can_access(name):
        raise NotFound(f"There is no user '{name}'. This token can only name '{caller.name}'.")
    with database.begin_read_session() as session:
        has_runs = session.scalar(select(RunRecord.id).filter_by(owner=name).limit(1))
    if not has_runs:
        check_user_name(database, caller, name)


def check_user_name(database: Database, caller: Caller, name: str) -> None:
    """Raise NotFound for administrators only. Routes reject other callers with 403."""
    with database.begin_read_session() as session:
        if caller.is_admin and name not in accounts.list_users(session):
            raise NotFound(f"There is no user '{name}'. GET /v1/roster lists the users.")
