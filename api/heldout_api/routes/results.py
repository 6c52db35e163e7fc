"""Routes for a run's results, its digest, and the comparison of runs."""

from typing import Annotated

from fastapi import APIRouter, Query

from heldout_api.dependencies import BackendDep, RunId
from heldout_api.permissions import CallerDep
from heldout_api.problems import document_conflict
from heldout_core.access.ownership import check_model_access, check_run_access
from heldout_core.data.spec import Task
from heldout_core.report.schema import Digest
from heldout_core.schema import Finding, ResponseModel
from heldout_core.services import model_comparison
from heldout_core.services.comparison import Comparison, build_comparison
from heldout_core.services.reports import load_digest, load_study_results
from heldout_core.store.queries import find_run
from heldout_core.studies.kinds import AnyStudyResult
from heldout_core.studies.overview import Overview

router = APIRouter(prefix="/v1", tags=["results"])

MAX_COMPARED_RUNS = MAX_COMPARED_MODELS = 20


class SplitSizes(ResponseModel):
    train: int
    """Rows that models learn from."""
    validation: int
    """Rows on which models are compared."""
    test: int
    """Rows that are sealed until the test evaluation."""


class Results(ResponseModel):
    split: SplitSizes
    """The number of rows in each partition."""
    features: list[str]
    """The columns that the models use."""
    target: str
    """The column that they predict."""
    task: Task
    """As the spec says, or as inferred from the target."""
    classes: list[str]
    """The labels as the file writes them; none in a regression."""
    positive: str | None
    """The class that precision, recall and ROC AUC are about. Null: means over the classes."""
    findings: list[Finding]
    """The findings about the data. Those about target leakage come first."""
    data: Overview | None
    """An overview of the training rows; null until a worker has computed it."""
    studies: dict[str, AnyStudyResult]
    """The finished studies, by name."""


@router.get("/runs/{run_id}/results")
def get_results(run_id: RunId, backend: BackendDep) -> Results:
    """The results so far. None of them depends on a test row."""
    with backend.database.begin_read_session() as session:
        run = find_run(session, run_id)
        studies = load_study_results(session, run_id)
    return Results.model_validate(run.preparation | {"data": run.overview, "studies": studies})


@router.get("/runs/{run_id}/digest")
def get_digest(run_id: RunId, backend: BackendDep, caller: CallerDep) -> Digest:
    """The report's content as JSON: the verdict first, then small tables."""
    with backend.database.begin_read_session() as session:
        return load_digest(session, backend.files, find_run(session, run_id), caller.is_admin)


@router.get("/comparison", responses={404: {"description": "One of the runs does not exist."}})
def compare_runs(
    run_id: Annotated[
        list[str],
        Query(min_length=2, max_length=MAX_COMPARED_RUNS, description="Once for each run."),
    ],
    backend: BackendDep,
    caller: CallerDep,
) -> Comparison:
    """The best model of each run, and whether they were scored on the same validation rows."""
    check_run_access(backend.database, caller, run_id)
    return build_comparison(backend, run_id)


@router.get(
    "/model-comparison",
    responses={404: {"description": "One of the models does not exist."}}
    | document_conflict("A fit diverged or failed."),
)
def compare_models(
    model_id: Annotated[
        list[str],
        Query(min_length=2, max_length=MAX_COMPARED_MODELS, description="Once for each model."),
    ],
    backend: BackendDep,
    caller: CallerDep,
) -> model_comparison.ModelComparison:
    """Models from any runs on one split, on the same held-out rows, with paired intervals."""
    for identifier in model_id:
        check_model_access(backend.database, caller, identifier)
    return model_comparison.compare_models(backend, model_id)
