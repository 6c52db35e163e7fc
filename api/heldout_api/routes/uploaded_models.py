"""Models in any language: downloading a run's rows, and uploading predictions for them."""

import io
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Depends, Form, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import Field

from heldout_api.dependencies import BackendDep, RunId
from heldout_api.forms import FORM_LIMITS, FileForm
from heldout_api.permissions import CallerDep
from heldout_api.problems import Responses, document_conflict
from heldout_api.routes.models import Model, get_model
from heldout_api.tables import TABLE_RESPONSES, OutputFormat, build_table_response
from heldout_api.uploads import ReaderQueueDep, StorageCheckedRoute
from heldout_core import limits
from heldout_core.readers.options import ReadOptions
from heldout_core.schema import Row
from heldout_core.services import row_downloads
from heldout_core.services.uploaded_models import add_uploaded_model, find_receiving_run
from heldout_core.store.backend import Backend

router = APIRouter(prefix="/v1/runs/{run_id}", tags=["your own predictions"])

WITHHELD: Responses = {403: {"description": "The run's share withholds the test rows' features."}}
MAX_NAME_LENGTH = 80


class PredictionsForm(FileForm):
    name: str | None = Field(default=None, max_length=MAX_NAME_LENGTH)
    """Your name for the model. By default, the file's name."""


class UploadedModel(Model):
    warnings: list[str]
    """What limits the scores of these predictions."""


@router.get("/training-rows", response_model=list[Row], responses=TABLE_RESPONSES | WITHHELD)
async def get_training_rows(
    run_id: RunId, caller: CallerDep, reader_queue: ReaderQueueDep, format: OutputFormat = "json"
) -> Response:
    """The training rows in the file's order: the run's features, any weights, and the target."""
    # A reader has a memory limit, which a table of any size requires.
    build_response = partial(_build_training_response, run_id=run_id, format=format)
    return await reader_queue.build_response_in_reader(caller.name, build_response, io.BytesIO())


@router.get("/unlabelled-rows", response_model=list[Row], responses=TABLE_RESPONSES | WITHHELD)
async def get_unlabelled_rows(
    run_id: RunId, caller: CallerDep, reader_queue: ReaderQueueDep, format: OutputFormat = "json"
) -> Response:
    """The validation and test rows, shuffled together: a `row_key` and the run's features."""
    build_response = partial(_build_unlabelled_response, run_id=run_id, format=format)
    return await reader_queue.build_response_in_reader(caller.name, build_response, io.BytesIO())


async def upload_predictions(
    run_id: RunId,
    form: Annotated[PredictionsForm, Form(media_type="multipart/form-data")],
    backend: BackendDep,
    caller: CallerDep,
    reader_queue: ReaderQueueDep,
    response: Response,
) -> UploadedModel:
    """Make a model of a file with a prediction for each unlabelled row. This spends no look.

    The file has `row_key`, and `probability_<class>` for each class or else `prediction`.
    """
    name = (form.name or form.file.filename or "upload")[:MAX_NAME_LENGTH].replace("\0", "")
    store = partial(_store_file, run_id=run_id, name=name, options=form.get_read_options())
    model_id, warnings = await reader_queue.run(
        caller.name, lambda pool: pool.call(store, form.file.file)
    )
    model = await run_in_threadpool(get_model, model_id, backend)
    response.headers["Location"] = f"/v1/models/{model_id}"
    return UploadedModel(**model.model_dump(), warnings=warnings)


def _check_run(run_id: RunId, backend: BackendDep) -> None:
    """Refuse before the file waits for a reader."""
    with backend.database.begin_read_session() as session:
        find_receiving_run(session, run_id)


router.add_api_route(
    "/models",
    upload_predictions,
    methods=["POST"],
    status_code=201,
    dependencies=[Depends(_check_run)],
    responses=document_conflict("The run is unfinished, or has too many uploads.") | WITHHELD,
    max_body_size=limits.UPLOAD_BYTES,
    form_limits=FORM_LIMITS,
    route_class_override=StorageCheckedRoute,
)


def _build_training_response(backend: Backend, _: bytes, run_id: str, format: str) -> Response:
    download = row_downloads.build_training_rows(backend, run_id, format)
    return build_table_response(download.frame, format, download.warnings)


def _build_unlabelled_response(backend: Backend, _: bytes, run_id: str, format: str) -> Response:
    download = row_downloads.build_unlabelled_rows(backend, run_id, format)
    return build_table_response(download.frame, format, download.warnings)


def _store_file(
    backend: Backend, content: bytes, run_id: str, name: str, options: ReadOptions
) -> tuple[tuple[str, list[str]], bytes]:
    return add_uploaded_model(backend, run_id, name, content, options), b""
