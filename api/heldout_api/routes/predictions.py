"""Prediction, scoring, model card and export routes for tested models."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from pydantic import Field, ValidationError
from starlette.datastructures import FormData

from heldout_api.dependencies import BackendDep, ModelId
from heldout_api.forms import FORM_LIMITS, FileForm
from heldout_api.permissions import CallerDep
from heldout_api.problems import document_conflict
from heldout_api.tables import (
    TABLE_RESPONSES,
    OutputFormat,
    build_json_response,
    build_table_response,
)
from heldout_api.uploads import ReaderQueue, ReaderQueueDep
from heldout_core import limits
from heldout_core.data.feature_schema import FeatureSchema
from heldout_core.errors import InvalidInput
from heldout_core.readers.options import DEFAULT_FILE_NAME, ReadOptions
from heldout_core.schema import ResponseModel, Row, Spec
from heldout_core.services import models, scoring
from heldout_core.services.reader_pool import CHUNK_BYTES
from heldout_core.serving import inputs
from heldout_core.serving.export import Export
from heldout_core.serving.predictions import predict, use_string_labels
from heldout_core.serving.scoring import Scores
from heldout_core.store.backend import Backend

router = APIRouter(
    prefix="/v1/models/{model_id}",
    tags=["tested models"],
    responses=document_conflict(
        "The model is not a finalist of a test evaluation that has succeeded."
    ),
)

# JSON rows up to this size need little memory, so they do not wait for a reader process.
MAX_IN_PROCESS_BYTES = 16 * 1024


class Rows(Spec):
    rows: list[dict[str, str | bool | int | float | None]] = Field(
        min_length=1, examples=[[{"age": 31, "city": "Oslo"}]]
    )
    """Each maps column names to raw values, as the uploaded table had them. An image is base64."""


class Predictions(ResponseModel):
    predictions: list[str | bool | int | float]
    """In row order: labels, with the type that they had in training, or values."""
    prediction_low: list[float] | None = None
    """With `coverage`, in a regression: the lower end of each row's range."""
    prediction_high: list[float] | None = None
    """With `coverage`, in a regression: the upper end of each row's range."""
    prediction_set: list[list[str | bool | int | float]] | None = None
    """With `coverage`, for classes: each row's labels, in the order of `classes`."""
    probabilities: list[list[float]] | None
    """For each row, one for each of `classes`. Null in a regression."""
    classes: list[str | bool | int | float]
    """The labels; none in a regression."""
    probability_columns: list[str]
    """For each of `classes`, the name of its column when the predictions are a table."""
    threshold: float | None
    """For two classes: the probability of the positive class from which it is predicted."""
    ids: dict[str, list[Any]]
    """The ID columns of the input rows."""
    warnings: list[str]
    """Assumptions made in reading the rows, and columns unlike those of the training rows."""


@dataclass(frozen=True)
class _Upload:
    options: ReadOptions
    file_name: str


class _ReaderRequired(Exception):
    """The model decodes images or imports torch, which the API process must not."""


Coverage = Annotated[
    float | None,
    Query(gt=0, lt=1, description="Add ranges or sets that hold the true value this often."),
]


# The routes accept either body, which FastAPI's parameters cannot express.
BODY_MODELS: dict[str, type[Spec]] = {"application/json": Rows, "multipart/form-data": FileForm}
REQUEST_CONTENT = {
    media_type: {"schema": body.model_json_schema()} for media_type, body in BODY_MODELS.items()
}


@router.post(
    "/predictions",
    max_body_size=limits.UPLOAD_BYTES,
    response_model=Predictions,
    responses=TABLE_RESPONSES,
    openapi_extra={"requestBody": {"required": True, "content": REQUEST_CONTENT}},
)
async def create_predictions(
    model_id: ModelId,
    request: Request,
    backend: BackendDep,
    caller: CallerDep,
    reader_queue: ReaderQueueDep,
    format: OutputFormat = "json",
    coverage: Coverage = None,
) -> Response:
    """Predict on rows, an image, or any file that uploads take. 409 until it is tested."""
    build_response = partial(
        _build_prediction_response, model_id=model_id, format=format, coverage=coverage
    )
    return await _respond_to_rows(
        build_response, model_id, request, backend, caller.name, reader_queue, MAX_IN_PROCESS_BYTES
    )


@router.post(
    "/scores",
    max_body_size=limits.UPLOAD_BYTES,
    response_model=Scores,
    openapi_extra={"requestBody": {"required": True, "content": REQUEST_CONTENT}},
)
async def score_model(
    model_id: ModelId,
    request: Request,
    backend: BackendDep,
    caller: CallerDep,
    reader_queue: ReaderQueueDep,
) -> Response:
    """Score a tested model on later labelled rows, beside its test scores. Nothing is stored."""
    build_response = partial(_build_score_response, model_id=model_id)
    # Scoring loads the run's rows, so even a small body needs a reader's memory limit.
    return await _respond_to_rows(
        build_response, model_id, request, backend, caller.name, reader_queue, 0
    )


async def _respond_to_rows(
    build_response: Callable[..., Response],
    model_id: str,
    request: Request,
    backend: Backend,
    user: str,
    reader_queue: ReaderQueue,
    max_in_process_bytes: int,
) -> Response:
    """Call `build_response` with the request's file and read options, or with its JSON rows."""
    if request.headers.get("content-type", "").startswith("multipart/form-data"):
        async with request.form(**FORM_LIMITS) as form:
            await run_in_threadpool(models.check_tested, backend, model_id)
            file_form = _parse_file_form(form)
            upload = _Upload(
                file_form.get_read_options(), file_form.file.filename or DEFAULT_FILE_NAME
            )
            build_response = partial(build_response, upload=upload)
            return await reader_queue.build_response_in_reader(
                user, build_response, file_form.file.file
            )
    with SpooledTemporaryFile(CHUNK_BYTES) as body:
        async for chunk in request.stream():
            body.write(chunk)
            if body.tell() > limits.ROWS_BYTES:
                raise HTTPException(413)
        is_small = body.tell() < max_in_process_bytes
        body.seek(0)
        if is_small:
            with suppress(_ReaderRequired):
                return await run_in_threadpool(build_response, backend, body.read(), in_api=True)
            body.seek(0)
        return await reader_queue.build_response_in_reader(user, build_response, body)


def _parse_file_form(form: FormData) -> FileForm:
    fields = {name: form.getlist(name) if name == "missing" else form[name] for name in form}
    try:
        return FileForm.model_validate(fields)
    except ValidationError as error:
        raise _convert_validation_error(error) from None


def _convert_validation_error(error: ValidationError) -> Exception:
    if (first_error := error.errors()[0])["type"] == "json_invalid":
        message = (
            f'{first_error["msg"]}. Send {{"rows": [...]}}, or a file in the form field `file`.'
        )
        return InvalidInput(message, "body")
    return RequestValidationError([first_error | {"loc": ("body", *first_error["loc"][:3])}])


def _parse_body(
    content: bytes, upload: _Upload | None, feature_schema: FeatureSchema
) -> inputs.PredictionInputs:
    """`content` is a file, or JSON rows if `upload` is None."""
    if upload is not None:
        return inputs.parse_file(feature_schema, content, upload.options, upload.file_name)
    try:
        json_rows = Rows.model_validate_json(content).rows
    except ValidationError as error:
        raise _convert_validation_error(error) from None
    return inputs.parse_rows(feature_schema, json_rows)


def _build_score_response(
    backend: Backend, content: bytes, model_id: str, upload: _Upload | None = None
) -> Response:
    scores = scoring.score_model(backend, model_id, partial(_parse_body, content, upload))
    return build_json_response(scores.model_dump())


def _build_prediction_response(
    backend: Backend,
    content: bytes,
    model_id: str,
    format: str,
    coverage: float | None,
    upload: _Upload | None = None,
    in_api: bool = False,
) -> Response:
    export = models.load_tested_export(backend, model_id)
    predictor = export.predictor
    if in_api and predictor.feature_schema.image_encoding:
        raise _ReaderRequired
    rows = _parse_body(content, upload, predictor.feature_schema)
    if format == "csv":
        export = replace(export, predictor=use_string_labels(predictor))
    result = predict(export, rows, coverage)
    if format != "json":
        frame = result.to_frame()
        if "prediction_set" in result.coverage_columns:
            # CSV and xlsx have no list cells, and the three formats share their columns.
            frame["prediction_set"] = [
                json.dumps(labels, ensure_ascii=False) for labels in frame["prediction_set"]
            ]
        return build_table_response(frame, format, result.warnings)
    probabilities = result.probabilities
    return build_json_response(
        {
            "predictions": result.predictions.tolist(),
            **result.coverage_columns,
            "probabilities": None if probabilities is None else np.ascontiguousarray(probabilities),
            "classes": predictor.feature_schema.typed_classes.tolist(),
            "probability_columns": result.probability_columns,
            "threshold": predictor.threshold,
            "ids": result.ids,
            "warnings": result.warnings,
        }
    )


@router.get("/card")
def get_model_card(model_id: ModelId, backend: BackendDep, caller: CallerDep) -> Row:
    """What the model is, the columns that it needs, and how it tested."""
    return Export.from_bytes(models.load_export_file(backend, model_id, caller.is_admin)).card


@router.get(
    "/export",
    response_class=Response,
    responses={200: {"content": {"application/octet-stream": {}}}},
)
def export_model(model_id: ModelId, backend: BackendDep, caller: CallerDep) -> Response:
    """One safetensors file, which `heldout.load_model` runs with no service."""
    content = models.build_standalone_export(backend, model_id, caller.is_admin)
    headers = {"Content-Disposition": f'attachment; filename="{model_id}.safetensors"'}
    return Response(content, headers=headers, media_type="application/octet-stream")
