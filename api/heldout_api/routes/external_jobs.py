"""Routes through which a user's process fits a run's external models. The Python client uses them.

docs/own-model.md describes the binary messages.
"""

import anyio
from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import Field

from heldout_api.dependencies import BackendDep, RunId
from heldout_api.problems import Responses, document_conflict
from heldout_api.run_watcher import RunWatcher
from heldout_core import limits
from heldout_core.models.external.messages import MEDIA_TYPE
from heldout_core.schema import Spec
from heldout_core.services import external_jobs
from heldout_core.services.external_jobs import LeaseIds

router = APIRouter(prefix="/v1/runs/{run_id}", tags=["own models"])

ARROW_MEDIA_TYPE = "application/vnd.apache.arrow.stream"
MAX_WAIT_SECONDS = 1.0
BINARY_SCHEMA = {"schema": {"type": "string", "format": "binary"}}
MESSAGE_BODY = {"requestBody": {"required": True, "content": {MEDIA_TYPE: BINARY_SCHEMA}}}
MESSAGE_RESPONSES: Responses = {200: {"content": {MEDIA_TYPE: BINARY_SCHEMA}}}
LEASE_RESPONSES = document_conflict("`type` ends in `lease-expired`.")
REFIT_RESPONSES = document_conflict("`type` ends in `already-evaluated` or `run-not-succeeded`.")


class ClaimRequest(Spec):
    max_count: int = Field(default=1, ge=0, le=limits.LEASES)
    """The maximum number of jobs."""
    after: int | None = Field(default=None, ge=0, lt=2**31)
    """Without a job, wait up to a second for the run's `last_event` to exceed this."""


class JobFailure(Spec):
    lease_id: str
    """The job's lease."""
    message: str = Field(max_length=500, pattern=r"^[^\x00]*$", examples=["ValueError: no rows"])
    """The exception's type and message."""


class RefitRequest(Spec):
    models: list[str] | None = Field(default=None, min_length=1, max_length=limits.FINALISTS)
    """The finalists, as the test evaluation will name them."""


@router.get(
    "/feature-table",
    response_class=Response,
    responses={200: {"content": {ARROW_MEDIA_TYPE: BINARY_SCHEMA}}},
)
def get_feature_table(run_id: RunId, backend: BackendDep) -> Response:
    """The feature columns that jobs refer to by row index. The test rows are last, and shuffled."""
    content = external_jobs.encode_feature_table(backend, run_id)
    return Response(content, media_type=ARROW_MEDIA_TYPE)


@router.post("/leases", response_class=Response, responses=MESSAGE_RESPONSES)
async def claim_jobs(
    run_id: RunId, claim_request: ClaimRequest, backend: BackendDep, request: Request
) -> Response:
    """Lease jobs of the run's external models, and read the run's progress."""
    watcher: RunWatcher = request.app.state.run_watcher
    snapshot, deadline = None, anyio.current_time() + MAX_WAIT_SECONDS
    while True:
        claim = await run_in_threadpool(
            external_jobs.claim_jobs, backend, run_id, claim_request.max_count
        )
        header = claim.header
        is_unchanged = header["last_event"] == claim_request.after and header["has_tasks"]
        if header["jobs"] or not is_unchanged or anyio.current_time() >= deadline:
            return Response(await run_in_threadpool(claim.to_bytes), media_type=MEDIA_TYPE)
        with anyio.CancelScope(deadline=deadline):
            snapshot = await watcher.wait_for_change(run_id, snapshot)


@router.post("/leases/renew")
def renew_leases(run_id: RunId, leases: LeaseIds, backend: BackendDep) -> LeaseIds:
    """Extend leases by `lease_seconds`. The response lists those that are still held."""
    return LeaseIds(lease_ids=external_jobs.renew_leases(backend, run_id, leases.lease_ids))


@router.post("/leases/release", status_code=204)
def release_leases(run_id: RunId, leases: LeaseIds, backend: BackendDep) -> None:
    """Give up unfinished jobs, so that the next claim gets them without waiting."""
    external_jobs.release_leases(backend, run_id, leases.lease_ids)


@router.post(
    "/leases/complete",
    status_code=204,
    max_body_size=limits.UPLOAD_BYTES,
    responses=LEASE_RESPONSES,
    openapi_extra=MESSAGE_BODY,
)
async def complete_job(run_id: RunId, request: Request, backend: BackendDep) -> None:
    """Store a job's predictions. Those for test rows stay unscored until the test evaluation."""
    content = await request.body()
    await run_in_threadpool(external_jobs.complete_job, backend, run_id, content)


@router.post("/leases/fail", status_code=204, responses=LEASE_RESPONSES)
def fail_job(run_id: RunId, failure: JobFailure, backend: BackendDep) -> None:
    """Report an exception. It fails the run if the job's `on_error` is `raise`, or else the fit."""
    external_jobs.fail_job(backend, run_id, failure.lease_id, failure.message)


@router.post("/refits", response_class=Response, responses=MESSAGE_RESPONSES | REFIT_RESPONSES)
def list_refit_jobs(run_id: RunId, refit_request: RefitRequest, backend: BackendDep) -> Response:
    """The jobs that a test evaluation with `refit` requires. They need no lease."""
    claim = external_jobs.build_refit_jobs(backend, run_id, refit_request.models)
    return Response(claim.to_bytes(), media_type=MEDIA_TYPE)


@router.post(
    "/refits/complete",
    status_code=204,
    max_body_size=limits.UPLOAD_BYTES,
    responses=REFIT_RESPONSES,
    openapi_extra=MESSAGE_BODY,
)
async def complete_refit(run_id: RunId, request: Request, backend: BackendDep) -> None:
    """Store a refit's predictions for the test rows, unscored."""
    content = await request.body()
    await run_in_threadpool(external_jobs.store_refit_outputs, backend, run_id, content)
