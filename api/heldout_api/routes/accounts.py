"""The current user and the roster."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response

from heldout_api.dependencies import BackendDep
from heldout_api.permissions import CallerDep
from heldout_api.tables import CSV, TableFormat, build_json_response
from heldout_core.access.roster import build_roster
from heldout_core.plotting.artifacts import MEDIA_TYPES
from heldout_core.plotting.tables import to_csv
from heldout_core.schema import ResponseModel, Row

router = APIRouter(tags=["users"])


class User(ResponseModel):
    name: str
    """Empty on a service without tokens."""
    is_admin: bool
    """An administrator sees everything, and can share data sets."""


@router.get("/v1/me")
def get_caller(caller: CallerDep) -> User:
    """The user that the token belongs to."""
    return User.model_validate(caller)


@router.get("/v1/roster", response_model=list[Row], responses=CSV)
def get_roster(
    backend: BackendDep,
    dataset: Annotated[str | None, Query(description="Only runs and looks on this.")] = None,
    looks: Annotated[
        Literal["latest", "all"], Query(description="A row for each user's latest look, or all.")
    ] = "latest",
    format: TableFormat = "json",
) -> Response:
    """Each user's runs and looks, with the champion and its scores."""
    with backend.database.begin_read_session() as session:
        rows = build_roster(session, dataset, every_look=looks == "all")
    if format == "csv":
        return Response(to_csv(rows), media_type=MEDIA_TYPES["csv"])
    return build_json_response(rows)
