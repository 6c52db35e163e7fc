"""An administrator's view of a share: its leaderboard, its users' reports and the score release."""

from contextlib import ExitStack, suppress
from functools import partial
from tempfile import TemporaryFile
from typing import Annotated, Literal
from zipfile import ZIP_DEFLATED, ZipFile

from fastapi import APIRouter, Depends, Query, Response
from fastapi.responses import StreamingResponse
from starlette.background import BackgroundTask

from heldout_api.dependencies import BackendDep, DatasetId
from heldout_api.permissions import CallerDep
from heldout_api.problems import document_conflict
from heldout_api.routes.pages import render_report
from heldout_api.tables import CSV, TableFormat
from heldout_core.access.id_checks import check_dataset_id
from heldout_core.errors import NotFound
from heldout_core.evaluation.metrics import Metric
from heldout_core.plotting.artifacts import MEDIA_TYPES
from heldout_core.plotting.tables import to_csv
from heldout_core.services.leaderboard import Leaderboard, build_leaderboard
from heldout_core.services.reader_pool import CHUNK_BYTES
from heldout_core.services.score_release import ScoreRelease, release_scores
from heldout_core.services.share_reports import list_reported_runs

ZIP = "application/zip"


def _check_dataset(dataset_id: DatasetId, backend: BackendDep, caller: CallerDep) -> None:
    """These routes also work after the share is withdrawn, and after the data set is deleted."""
    check_dataset_id(backend.database, caller, dataset_id)


router = APIRouter(
    prefix="/v1/datasets/{dataset_id}", tags=["users"], dependencies=[Depends(_check_dataset)]
)


@router.get("/leaderboard", response_model=Leaderboard, responses=CSV)
def get_leaderboard(
    dataset_id: DatasetId,
    backend: BackendDep,
    metric: Annotated[Metric, Query(description="The test score to rank by.")] = "loss",
    format: TableFormat = "json",
) -> Leaderboard | Response:
    """Each user's latest champion, with intervals, and ties where a difference may be noise."""
    leaderboard = build_leaderboard(backend, dataset_id, metric)
    if format == "json":
        return leaderboard
    rows = [
        row.model_dump(mode="json") | {"tied_with": ", ".join(row.tied_with), "metric": metric}
        for row in leaderboard.rows
    ]
    return Response(to_csv(rows), media_type=MEDIA_TYPES["csv"])


@router.post("/score-release")
def release_test_scores(dataset_id: DatasetId, backend: BackendDep) -> ScoreRelease:
    """Show the share's users their own test scores, and turn `hide_test_scores` off."""
    with backend.database.begin_write_session() as session:
        return release_scores(session, dataset_id)


@router.get(
    "/reports",
    response_class=StreamingResponse,
    responses={200: {"content": {ZIP: {}}}} | document_conflict("There are too many reports."),
)
def download_reports(
    dataset_id: DatasetId,
    backend: BackendDep,
    caller: CallerDep,
    runs: Annotated[
        Literal["latest", "all"],
        Query(description="Each user's latest evaluated run, or else their latest run; or all."),
    ] = "latest",
) -> StreamingResponse:
    """A zip of the users' reports on a share, with their test scores, as `USER-RUN_ID.html`."""
    with backend.database.begin_read_session() as session:
        reported_runs = list_reported_runs(session, dataset_id, every_run=runs == "all")
    with ExitStack() as stack:
        file = stack.enter_context(TemporaryFile())
        with ZipFile(file, "w", ZIP_DEFLATED) as archive:
            for run in reported_runs:
                # A user can delete a run in the meantime.
                with suppress(NotFound):
                    page = render_report(backend, run.id, caller, download=True, shows_owner=True)
                    archive.writestr(f"{run.owner}-{run.id}.html", page.body)
        file.seek(0)
        close_file = BackgroundTask(stack.pop_all().close)
    headers = {"Content-Disposition": f'attachment; filename="heldout-{dataset_id}-reports.zip"'}
    chunks = iter(partial(file.read, CHUNK_BYTES), b"")
    return StreamingResponse(chunks, headers=headers, media_type=ZIP, background=close_file)
