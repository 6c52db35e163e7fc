"""A run's one test evaluation."""

from typing import Annotated, Literal

from fastapi import APIRouter, Body, Response

from heldout_api import examples
from heldout_api.dependencies import BackendDep, RunId
from heldout_api.idempotency import IdempotentRequestDep
from heldout_api.permissions import CallerDep
from heldout_api.problems import Responses, document_conflict
from heldout_core.seal.scoring import TestScores
from heldout_core.services.evaluations import EvaluationRequest, find_evaluation, request_evaluation
from heldout_core.services.reports import serialize_evaluation

router = APIRouter(prefix="/v1/runs/{run_id}/test-evaluation", tags=["test evaluation"])

CONFLICT_RESPONSES = document_conflict(
    "`type` ends in `already-evaluated`, `run-not-succeeded` or `looks-exhausted`."
)
SEALED_RESPONSES: Responses = {404: {"description": "No such run, or `type` ends in `sealed`."}}


class Evaluation(TestScores):
    state: Literal["queued", "running", "succeeded", "failed"]
    """The scores are present once the state is `succeeded`."""
    champion: str
    """The finalist that was best on the validation rows, or an upload named first. Test
    scores never change it."""
    finalists: list[str]
    """The models that are scored, the champion first."""
    refit: bool
    """Whether they were refitted on training and validation rows."""
    prior_looks: int | None = None
    """How many earlier evaluations scored any of these test rows."""
    previously_used: float | None = None
    """The fraction of these test rows that other runs had trained or validated on."""
    scores_hidden: bool = False
    """Whether the share hides the scores until their release. All tables are then empty."""
    error: str | None
    """Why it failed."""


@router.post("", status_code=202, responses=CONFLICT_RESPONSES)
def create_test_evaluation(
    run_id: RunId,
    backend: BackendDep,
    caller: CallerDep,
    idempotent_request: IdempotentRequestDep,
    response: Response,
    request: Annotated[
        EvaluationRequest | None, Body(openapi_examples=examples.EVALUATIONS)
    ] = None,
) -> Evaluation:
    """Freeze the finalists and score them on the test rows. **A run allows this once.**"""
    evaluation_request = request or EvaluationRequest()
    idempotent_request.create(
        lambda on_created: (
            request_evaluation(backend, run_id, evaluation_request, on_created).run_id
        ),
        repr(evaluation_request),
    )
    response.headers["Location"] = router.prefix.format(run_id=run_id)
    return get_test_evaluation(run_id, backend, caller)


@router.get("", responses=SEALED_RESPONSES)
def get_test_evaluation(run_id: RunId, backend: BackendDep, caller: CallerDep) -> Evaluation:
    """Read the evaluation, as often as you like. 404 while the test rows are sealed."""
    with backend.database.begin_read_session() as session:
        record = find_evaluation(session, run_id)
        return Evaluation.model_validate(serialize_evaluation(session, record, caller.is_admin))
