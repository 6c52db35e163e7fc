"""Fitted models."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from sqlalchemy import select

from heldout_api.dependencies import BackendDep, ModelId, Page, PagingDep
from heldout_api.permissions import CallerDep
from heldout_api.problems import document_conflict
from heldout_api.tables import TABLE_RESPONSES, OutputFormat, build_table_response
from heldout_core.access import ownership
from heldout_core.errors import Conflict
from heldout_core.fitting.fit import format_model_id, split_model_id
from heldout_core.fitting.predictor import Predictor
from heldout_core.plotting.artifacts import MEDIA_TYPES
from heldout_core.plotting.rendering import render_plot
from heldout_core.schema import ResponseModel, Row
from heldout_core.services import models
from heldout_core.services.model_explanation import Explanation, explain_predictions
from heldout_core.serving.coefficients import list_coefficients
from heldout_core.serving.predictions import rank_by_loss, use_string_labels
from heldout_core.store.records import FitRecord
from heldout_core.studies.averaging import build_result_row
from heldout_core.studies.prediction_plots import build_prediction_plot

router = APIRouter(prefix="/v1/models", tags=["models"])

NO_MODEL_RESPONSES = document_conflict(
    "The fit diverged or failed, has no validation rows, or was made outside the service."
)


class Model(ResponseModel):
    id: str
    """The `model_id` of result rows."""
    run_id: str
    """The run that fitted it."""
    row: Row
    """The model's settings and scores, as in a study's table."""
    history: list[Row]
    """Scores by epoch, if the model has epochs."""


def _serialize_model(record: FitRecord) -> Model:
    fit, fit_result = models.parse_fit_record(record)
    model_id = format_model_id(record.run_id, record.key)
    row = build_result_row(fit, model_id, fit_result)
    return Model(id=model_id, run_id=record.run_id, row=row, history=fit_result.history)


@router.get("")
def list_models(
    backend: BackendDep,
    caller: CallerDep,
    paging: PagingDep,
    run_id: Annotated[str | None, Query(description="Only this run's.")] = None,
) -> Page[Model]:
    """The finished fits of one run, or of all your runs."""
    query = select(FitRecord).filter_by(deleted=False).where(FitRecord.result.is_not(None))
    query = ownership.filter_visible_fits(
        query.filter_by(run_id=run_id) if run_id else query, caller
    )
    with backend.database.begin_read_session() as session:
        return paging.fetch_page(
            session, query.order_by(FitRecord.run_id, FitRecord.key), _serialize_model
        )


@router.get("/{model_id}")
def get_model(model_id: ModelId, backend: BackendDep) -> Model:
    """Its settings, its scores and its history."""
    with backend.database.begin_read_session() as session:
        return _serialize_model(models.find_model(session, model_id))


@router.get(
    "/{model_id}/validation-predictions",
    response_model=list[Row],
    responses=TABLE_RESPONSES | NO_MODEL_RESPONSES,
)
def get_validation_predictions(
    model_id: ModelId,
    backend: BackendDep,
    format: OutputFormat = "json",
    limit: Annotated[int | None, Query(ge=1, le=10**9, description="Only this many rows.")] = None,
) -> Response:
    """The validation rows, or the fit's fold, with their numbers and IDs, worst errors first."""
    fit, store = models.open_model(backend, model_id)
    identities = backend.files.load_identities(split_model_id(model_id)[0])
    predictions = store.load_predictions(fit)
    threshold = models.get_decision_threshold(backend, model_id, predictions)
    # Decoding outputs requires no weights, which an external model lacks.
    thresholded_predictor = Predictor(fit.model, {}, store.rows.feature_schema, threshold)
    frame = rank_by_loss(
        use_string_labels(thresholded_predictor) if format == "csv" else thresholded_predictor,
        predictions,
        identities,
    )
    return build_table_response(frame[:limit], format)


@router.get(
    "/{model_id}/validation-plot",
    response_class=Response,
    responses={200: {"content": {MEDIA_TYPES["svg"]: {}, MEDIA_TYPES["png"]: {}}}}
    | NO_MODEL_RESPONSES,
)
def get_validation_plot(
    model_id: ModelId,
    backend: BackendDep,
    format: Annotated[Literal["svg", "png"], Query(description="The image format.")] = "svg",
) -> Response:
    """ROC, precision-recall and calibration on the validation rows, or residuals."""
    fit, store = models.open_model(backend, model_id)
    predictions = store.load_predictions(fit)
    if not len(predictions.labels):
        raise Conflict(
            f"Model '{model_id}' has no validation rows to plot. Use a run with split.validation "
            "> 0."
        )
    outputs = {fit.model.get_label(): predictions.outputs}
    _, plot = build_prediction_plot(
        outputs, predictions.labels, store.rows.feature_schema, "validation", predictions.weights
    )
    return Response(render_plot(plot, format), media_type=MEDIA_TYPES[format])


@router.get("/{model_id}/explanation", responses=NO_MODEL_RESPONSES)
def explain_model(model_id: ModelId, backend: BackendDep) -> Explanation:
    """Weak segments, doubtful labels and confusion, from the held-out predictions alone."""
    return explain_predictions(backend, model_id)


@router.get(
    "/{model_id}/coefficients",
    response_model=list[Row],
    responses=TABLE_RESPONSES | NO_MODEL_RESPONSES,
)
def get_coefficients(
    model_id: ModelId, backend: BackendDep, format: OutputFormat = "json"
) -> Response:
    """A linear model's weights, the largest first: on each scaled term, and per unit of it."""
    fit, store = models.open_model(backend, model_id)
    return build_table_response(list_coefficients(store.load_predictor(fit)), format)


@router.delete(
    "/{model_id}",
    status_code=204,
    responses=document_conflict("It is a finalist, or its run is unfinished."),
)
def delete_model(model_id: ModelId, backend: BackendDep) -> None:
    """Free a model's weights. Its row stays in the results, but it cannot become a finalist."""
    models.delete_model(backend, model_id)
