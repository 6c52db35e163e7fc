"""The pages that lead from a file to predictions.

They render what the API's GET routes return. Their scripts make every change through the API.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import get_args

from fastapi import APIRouter, Request
from fastapi.responses import HTMLResponse

from heldout_api.dependencies import BackendDep, DatasetId, Paging, PagingDep, RunId
from heldout_api.pages.rendering import render_site_page
from heldout_api.permissions import CallerDep
from heldout_api.routes import datasets, evaluations, ledgers, predictions, results, runs
from heldout_core.access.accounts import Caller
from heldout_core.errors import Conflict, InvalidInput, NotFound
from heldout_core.evaluation.metrics import Metric
from heldout_core.readers.images import FILE_NAME_COLUMN, IMAGE_COLUMN, SPLIT_COLUMN
from heldout_core.readers.images import TARGET as IMAGE_TARGET
from heldout_core.readers.table import ColumnType
from heldout_core.report.formatting import format_header
from heldout_core.report.schema import Digest, Entry
from heldout_core.schema import Row
from heldout_core.store.backend import Backend
from heldout_core.store.queries import ACTIVE_STATES

router = APIRouter(include_in_schema=False, default_response_class=HTMLResponse)

MAX_LISTED_SHARES, MAX_LISTED_UPLOADS = 100, 20
# A browser takes seconds to lay out the controls of several thousand columns.
MAX_LISTED_COLUMNS = 1000
IMAGE_DIRECTORY_COLUMNS = {IMAGE_COLUMN, IMAGE_TARGET, FILE_NAME_COLUMN, SPLIT_COLUMN}
DECLARABLE_TYPES = [name for name in get_args(ColumnType) if name != "image"]
METRIC_CHOICES = {name: format_header(name) for name in get_args(Metric) if name != "loss"}


@dataclass(frozen=True)
class Champion:
    """The tested model with its card, or else with the reason why it cannot be used."""

    id: str
    scores_hidden: bool
    card: Row | None = None
    refusal: str = ""


@router.get("/")
def show_home_page(
    request: Request,
    backend: BackendDep,
    caller: CallerDep,
    query: runs.RunQueryDep,
    paging: PagingDep,
) -> HTMLResponse:
    def build_page_link(offset: int) -> str:
        return f"?{request.url.include_query_params(offset=max(offset, 0)).query}"

    built_in_datasets = datasets.list_built_in_datasets()
    shares = datasets.list_datasets(backend, caller, Paging(MAX_LISTED_SHARES), shared=True)
    unshared = datasets.list_datasets(backend, caller, Paging(MAX_LISTED_UPLOADS), shared=False)
    # Each reread of a file is a data set, and the newest has the corrections.
    uploads: dict[str, datasets.Dataset] = {}
    for dataset in unshared.items:
        if dataset.owner == caller.name and dataset.reading:
            uploads.setdefault(dataset.name, dataset)
    return render_site_page(
        request,
        "home.html",
        built_in_datasets=built_in_datasets,
        shared_datasets=shares.items,
        uploads=uploads.values(),
        runs=runs.list_runs(backend, query, paging),
        name=request.query_params.get("name", ""),
        link=build_page_link,
    )


@router.get("/datasets/{dataset_id}")
def show_dataset_page(
    dataset_id: DatasetId, request: Request, backend: BackendDep, caller: CallerDep
) -> HTMLResponse:
    dataset = datasets.get_dataset(dataset_id, backend, caller)
    built_in = {entry.name: entry for entry in datasets.list_built_in_datasets()}.get(dataset_id)
    binding_share = None if caller.can_access(dataset.owner) else dataset.share
    preview = None
    if dataset.kind == "table" and not binding_share:
        preview = datasets.get_preview(dataset_id, backend, caller)
    column_names = [column.name for column in dataset.columns]
    has_images = any(column.type == "image" for column in dataset.columns)
    is_labelled_images = dataset.kind == "images" or (
        has_images and {*column_names} <= IMAGE_DIRECTORY_COLUMNS
    )
    default_target = IMAGE_TARGET if has_images or is_labelled_images else None
    if source := dataset.share or built_in:
        default_target = source.target
    return render_site_page(
        request,
        "dataset.html",
        dataset=dataset,
        preview=preview,
        share=binding_share,
        credit=built_in and built_in.credit,
        is_labelled_images=is_labelled_images,
        default_target=default_target,
        column_choices={name: name for name in column_names},
        column_types=DECLARABLE_TYPES,
        metric_choices=METRIC_CHOICES,
        max_column_count=MAX_LISTED_COLUMNS,
    )


@router.get("/runs/{run_id}")
def show_run_page(
    run_id: RunId, request: Request, backend: BackendDep, caller: CallerDep
) -> HTMLResponse:
    # The run is read first, so a page that has stopped polling never has an older digest.
    run = runs.get_run(run_id, backend)
    is_tested = run.evaluation_state == "succeeded"
    can_evaluate = run.state == "succeeded" and run.evaluation_state is None
    digest = results.get_digest(run_id, backend, caller)
    return render_site_page(
        request,
        "run.html",
        run=run,
        digest=digest,
        # A run of the user's estimator needs the user's process, so a page cannot start one.
        suggestions=[] if run.spec.list_external_models() else _list_suggestions(digest),
        test_row_count=results.get_results(run_id, backend).split.test,
        ledger=_find_ledger(backend, run, caller) if can_evaluate else None,
        champion=_get_champion(backend, run_id, caller) if is_tested else None,
        active_states=ACTIVE_STATES,
    )


def _list_suggestions(digest: Digest) -> list[Entry]:
    """Return the warnings and the remedies that have a spec to run."""
    return [
        entry
        for section in digest.outline
        for entry in section.entries
        if entry.spec and (entry.is_warning or section.id == "advice")
    ]


def _find_ledger(backend: Backend, run: runs.Run, caller: Caller) -> ledgers.Ledger | None:
    """None if the data set, its share or the run's owner no longer exists."""
    with suppress(NotFound, InvalidInput):
        lineage = ledgers.get_lineage(run.spec.dataset, backend, caller, run.owner or None)
        return ledgers.get_ledger(lineage, backend)
    return None


def _get_champion(backend: Backend, run_id: str, caller: Caller) -> Champion:
    evaluation = evaluations.get_test_evaluation(run_id, backend, caller)
    champion = Champion(evaluation.champion, evaluation.scores_hidden)
    try:
        return replace(champion, card=predictions.get_model_card(champion.id, backend, caller))
    except Conflict as error:
        return replace(champion, refusal=error.message)
