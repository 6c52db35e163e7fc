"""A run's report as an HTML page."""

from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import HTMLResponse

from heldout_api.dependencies import BackendDep, RunId
from heldout_api.pages.figures import load_figures
from heldout_api.pages.rendering import render_page
from heldout_api.permissions import CallerDep
from heldout_core.access.accounts import Caller
from heldout_core.report.formatting import format_timestamp
from heldout_core.services.reports import load_digest
from heldout_core.store.backend import Backend
from heldout_core.store.queries import ACTIVE_STATES, find_run
from heldout_core.store.records import EvaluationRecord

router = APIRouter(tags=["results"], default_response_class=HTMLResponse)

Download = Annotated[bool, Query(description="A copy to keep, with no link to this service.")]


@router.get("/v1/runs/{run_id}/report")
def get_report(
    run_id: RunId, backend: BackendDep, caller: CallerDep, download: Download = False
) -> HTMLResponse:
    """One self-contained page. Open this address in a browser, where it follows the run live."""
    return render_report(backend, run_id, caller, download)


def render_report(
    backend: Backend, run_id: str, caller: Caller, download: bool, shows_owner: bool = False
) -> HTMLResponse:
    with backend.database.begin_read_session() as session:
        run = find_run(session, run_id)
        digest = load_digest(session, backend.files, run, caller.is_admin)
        evaluation = session.get(EvaluationRecord, run_id)
    if shows_owner:
        digest.title = f"{run.owner}: {digest.title}"
    is_active = run.state in ACTIVE_STATES or (
        evaluation is not None and evaluation.state in ACTIVE_STATES
    )
    response = render_page(
        "report.html",
        run=run,
        digest=digest,
        started=format_timestamp(run.created_at),
        figures=lambda section: load_figures(backend.files, run.id, section),
        linked=not download,
        live=is_active and not download,
    )
    if download:
        response.headers["Content-Disposition"] = f'attachment; filename="heldout-{run.id}.html"'
    return response
