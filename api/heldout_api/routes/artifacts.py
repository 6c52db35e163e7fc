"""A run's plots and tables, as files."""

from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Path, Response

from heldout_api.dependencies import BackendDep, RunId
from heldout_api.permissions import CallerDep
from heldout_core.errors import NotFound
from heldout_core.plotting.artifacts import MEDIA_TYPES
from heldout_core.schema import ResponseModel
from heldout_core.services.reports import list_artifact_names
from heldout_core.store.queries import find_run

router = APIRouter(prefix="/v1/runs/{run_id}/artifacts", tags=["results"])


class Artifact(ResponseModel):
    name: str
    """The study's name, what the file shows, and its extension."""
    media_type: str
    """Its Content-Type."""
    url: str
    """The path to download it from."""


def _get_media_type(name: str) -> str:
    return MEDIA_TYPES[name.rpartition(".")[2]]


@router.get("")
def list_artifacts(run_id: RunId, backend: BackendDep, caller: CallerDep) -> list[Artifact]:
    """Each table as CSV and JSON, and each plot as SVG and PNG."""
    with backend.database.begin_read_session() as session:
        names = list_artifact_names(session, find_run(session, run_id), caller.is_admin)
    base_path = router.prefix.format(run_id=run_id)
    return [
        Artifact(name=name, media_type=_get_media_type(name), url=f"{base_path}/{quote(name)}")
        for name in names
    ]


@router.get(
    "/{name}",
    response_class=Response,
    responses={200: {"content": {media_type: {} for media_type in MEDIA_TYPES.values()}}},
)
def get_artifact(
    run_id: RunId,
    name: Annotated[str, Path(description="A name from the list.")],
    backend: BackendDep,
    caller: CallerDep,
) -> Response:
    """One table or plot."""
    with backend.database.begin_read_session() as session:
        if name not in list_artifact_names(session, find_run(session, run_id), caller.is_admin):
            raise NotFound(
                f"The run has no artifact '{name}'. GET /v1/runs/{run_id}/artifacts lists them."
            )
    headers = {
        "Content-Disposition": f"inline; filename*=UTF-8''{quote(name)}",
        "X-Content-Type-Options": "nosniff",
        "Content-Security-Policy": "default-src 'none'; img-src data:; style-src 'unsafe-inline'",
    }
    return Response(
        backend.files.load_artifact(run_id, name), headers=headers, media_type=_get_media_type(name)
    )
