"""The health check."""

from typing import Literal

from fastapi import APIRouter

from heldout_api.dependencies import BackendDep
from heldout_core.scheduling.schedule import count_live_workers
from heldout_core.schema import ResponseModel

router = APIRouter(tags=["service"])


class Health(ResponseModel):
    status: Literal["ok"] = "ok"
    """The API and its database are responding."""
    workers: int
    """The number of workers that are ready for tasks."""


@router.get("/health")
def health(backend: BackendDep) -> Health:
    """Runs wait in the queue while `workers` is 0."""
    with backend.database.begin_read_session() as session:
        return Health(workers=count_live_workers(session))
