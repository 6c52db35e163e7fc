"""Routes that create, list, change and delete runs."""

from datetime import datetime
from typing import Annotated, Literal, Self

from fastapi import APIRouter, Body, Depends, Query, Response
from pydantic import Field
from sqlalchemy import Select, or_, select
from sqlalchemy.orm import undefer

from heldout_api import examples
from heldout_api.dependencies import BackendDep, Page, PagingDep, RunId
from heldout_api.idempotency import IdempotentRequestDep
from heldout_api.permissions import CallerDep
from heldout_api.problems import DOWNLOAD_FAILED, QUEUE_FULL, document_conflict
from heldout_core.access import ownership
from heldout_core.scheduling.progress import Progress
from heldout_core.schema import ResponseModel, Spec
from heldout_core.services import runs
from heldout_core.services.submission import submit_run
from heldout_core.store.queries import find_run
from heldout_core.store.records import RunRecord
from heldout_core.studies.run_spec import RunSpec

router = APIRouter(prefix="/v1/runs", tags=["runs"])

State = Literal["queued", "running", "succeeded", "failed", "cancelled"]


class Run(ResponseModel):
    id: str
    """The run's id."""
    owner: str
    """The user who started it. Empty without tokens."""
    name: str
    """The spec's `name`, or else `dataset_name`."""
    dataset_name: str
    """The name of the uploaded file, or of the built-in data set."""
    state: State
    """`queued` and `running` are active; the other states are final."""
    evaluation_state: Literal["queued", "running", "succeeded", "failed"] | None
    """The state of its test evaluation. Null while the test rows are sealed."""
    report: str
    """The path of the run's report, a page to open in a browser."""
    progress: Progress
    """The counts of finished fits and studies."""
    error: str | None
    """Why the run failed, or what it is waiting for during a store outage."""
    created_at: datetime
    """When it was submitted."""
    finished_at: datetime | None
    """When it ended."""
    spec: RunSpec
    """With every default filled in."""

    @classmethod
    def from_record(cls, run: RunRecord) -> Self:
        derived_fields = {
            "name": run.spec["name"] or run.dataset_name,
            "report": f"{router.prefix}/{run.id}/report",
        }
        stored_names = cls.model_fields.keys() - derived_fields.keys()
        return cls.model_validate(
            {name: getattr(run, name) for name in stored_names} | derived_fields
        )


class NewName(Spec):
    name: str | None = Field(
        max_length=200, pattern=r"^[^\x00]*$", examples=["Without the postcode"]
    )
    """Your name for the run."""


async def _build_run_query(
    caller: CallerDep,
    owner: Annotated[str | None, Query(description="Only this user's runs.")] = None,
    name: Annotated[
        str | None, Query(description="A part of the run's name, file name or target, in any case.")
    ] = None,
    state: Annotated[State | None, Query(description="Only runs in this state.")] = None,
    dataset: Annotated[str | None, Query(description="Only runs on this data set.")] = None,
    target: Annotated[str | None, Query(description="Only runs that predict this.")] = None,
) -> Select[RunRecord]:
    query = ownership.filter_visible_runs(
        select(RunRecord).order_by(RunRecord.created_at.desc()), caller
    )
    if owner:
        query = query.filter_by(owner=owner)
    if name:
        spec_texts = (RunRecord.spec[field].as_string() for field in ("name", "target"))
        texts = RunRecord.dataset_name, *spec_texts
        query = query.where(or_(*(text.icontains(name, autoescape=True) for text in texts)))
    for field, value in ("dataset", dataset), ("target", target):
        if value:
            query = query.where(RunRecord.spec[field].as_string() == value)
    return query.filter_by(state=state) if state else query


RunQueryDep = Annotated[Select[RunRecord], Depends(_build_run_query)]


@router.post("", status_code=202, responses=QUEUE_FULL | DOWNLOAD_FAILED)
def create_run(
    spec: Annotated[RunSpec, Body(openapi_examples=examples.SPECS)],
    backend: BackendDep,
    caller: CallerDep,
    idempotent_request: IdempotentRequestDep,
    response: Response,
) -> Run:
    """Split the data, seal the test rows and queue the studies. See the response's `report`."""
    run_id = idempotent_request.create(
        lambda on_created: submit_run(backend, spec, caller, on_created), repr(spec)
    )
    response.headers["Location"] = f"{router.prefix}/{run_id}"
    return get_run(run_id, backend)


@router.get("")
def list_runs(backend: BackendDep, query: RunQueryDep, paging: PagingDep) -> Page[Run]:
    """Your runs, the newest first. An administrator gets everyone's."""
    with backend.database.begin_read_session() as session:
        query = query.options(undefer(RunRecord.evaluation_state))
        return paging.fetch_page(session, query, Run.from_record)


@router.get("/{run_id}")
def get_run(run_id: RunId, backend: BackendDep) -> Run:
    """The run's state and progress, and its spec."""
    with backend.database.begin_read_session() as session:
        return Run.from_record(find_run(session, run_id))


@router.patch("/{run_id}")
def rename_run(run_id: RunId, change: NewName, backend: BackendDep) -> Run:
    """The name is all that can change in a run's spec."""
    runs.rename_run(backend, run_id, change.name)
    return get_run(run_id, backend)


@router.post(
    "/{run_id}/cancel", responses=document_conflict("The run has succeeded or failed already.")
)
def cancel_run(run_id: RunId, backend: BackendDep) -> Run:
    """Stop the run, and keep what is done."""
    runs.cancel_run(backend, run_id)
    return get_run(run_id, backend)


@router.post(
    "/{run_id}/resume",
    responses=document_conflict("Nothing is left to do.")
    | QUEUE_FULL
    | {422: {"description": "The request is not valid, or no GPU worker is alive."}},
)
def resume_run(run_id: RunId, backend: BackendDep) -> Run:
    """Do the rest of a cancelled or failed run, or repeat a frozen test evaluation that failed."""
    runs.resume_run(backend, run_id)
    return get_run(run_id, backend)


@router.delete(
    "/{run_id}",
    status_code=204,
    responses=document_conflict("Another run's unfinished test evaluation has one of its models."),
)
def delete_run(run_id: RunId, backend: BackendDep, caller: CallerDep) -> None:
    """Delete the run with its rows, models, results and test evaluation."""
    runs.delete_run(backend, run_id, caller)
