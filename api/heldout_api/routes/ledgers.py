"""A data set's ledger of test evaluations."""

from datetime import datetime
from typing import Annotated

from fastapi import APIRouter, Depends, Query
from pydantic import Field

from heldout_api.dependencies import BackendDep, DatasetId
from heldout_api.permissions import CallerDep
from heldout_api.problems import DOWNLOAD_FAILED
from heldout_core.access.accounts import Caller, check_users
from heldout_core.data.catalog import CATALOG
from heldout_core.errors import Forbidden
from heldout_core.schema import ResponseModel, Spec
from heldout_core.seal import ledger
from heldout_core.services import datasets
from heldout_core.store.records import LedgerRecord

router = APIRouter(
    prefix="/v1/datasets/{dataset_id}/ledger", tags=["data sets"], responses=DOWNLOAD_FAILED
)


class Look(ResponseModel):
    run_id: str
    """The run, which may since have been deleted."""
    created_at: datetime
    """When the evaluation was requested."""


class Ledger(ResponseModel):
    id: str
    """The same for all of a user's uploads of the table, and for its edits."""
    max_looks: int | None
    """The cap on test evaluations, if there is one."""
    looks: list[Look]
    """The test evaluations so far."""
    rows: int
    """All rows of this data set."""
    rows_tested: int
    """Rows of this data set that an evaluation has scored."""
    rows_used: int
    """Rows of this data set that a run has trained or validated on."""


class Cap(Spec):
    max_looks: int | None = Field(ge=0, le=10**9)
    """The maximum number of test evaluations, including past ones. Null removes the cap."""


User = Annotated[
    str | None,
    Query(description="For administrators: whose ledger. By default the uploader's, or your own."),
]


def get_lineage(
    dataset_id: DatasetId, backend: BackendDep, caller: CallerDep, user: User = None
) -> ledger.Lineage:
    if not caller.is_admin:
        if user not in (None, caller.name):
            raise Forbidden(
                f"Only an administrator can name another user, got user={user!r}.", "user"
            )
        return datasets.get_lineage(backend, dataset_id, caller)
    dataset = datasets.find_dataset(backend, dataset_id, caller)
    if user is None:
        ledger_owner = Caller(
            caller.name if dataset_id in CATALOG else dataset.owner, is_admin=True
        )
        return datasets.get_lineage(backend, dataset_id, ledger_owner)
    with backend.database.begin_read_session() as session:
        check_users(session, [user], "user")
    return datasets.get_lineage(
        backend, dataset_id, caller if user == caller.name else Caller(user)
    )


LineageDep = Annotated[ledger.Lineage, Depends(get_lineage)]


@router.get("")
def get_ledger(lineage: LineageDep, backend: BackendDep) -> Ledger:
    """Every test evaluation that one user has had of this table, in any name, format or order."""
    tested_row_count, used_row_count = lineage.count_rows()
    with backend.database.begin_read_session() as session:
        record = session.get_one(LedgerRecord, lineage.ledger_id)
        return Ledger(
            id=record.group_id,
            max_looks=record.max_looks,
            looks=[Look.model_validate(look) for look in ledger.list_looks(session, record.id)],
            rows=lineage.dataset.rows,
            rows_tested=tested_row_count,
            rows_used=used_row_count,
        )


@router.patch("")
def set_cap_on_looks(
    lineage: LineageDep, cap: Cap, backend: BackendDep, caller: CallerDep
) -> Ledger:
    """Limit one user's test evaluations of this table, in all runs and uploads."""
    if lineage.share and not caller.is_admin:
        raise Forbidden("Only an administrator can change `max_looks` on a shared data set.")
    datasets.set_cap(backend, lineage.ledger_id, cap.max_looks)
    return get_ledger(lineage, backend)
