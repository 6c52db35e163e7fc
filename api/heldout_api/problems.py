"""Errors as RFC 9457 problem details."""

import json
import logging
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from heldout_core import errors, limits
from heldout_core.schema import ResponseModel, UnknownField
from heldout_core.store.blobs import MissingFile
from heldout_core.studies.run_spec import TOO_DEEP

logger = logging.getLogger(__name__)
MEDIA_TYPE = "application/problem+json"
STATUS_BY_ERROR = {
    errors.InvalidInput: 422,
    errors.Unauthorized: 401,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.Conflict: 409,
    errors.StorageExceeded: 413,
    errors.TooManyRuns: 429,
    errors.TooManyRequests: 429,
    errors.Unavailable: 503,
}
CHALLENGE = {"WWW-Authenticate": "Bearer"}
HEADERS_BY_STATUS = {401: CHALLENGE, 429: {"Retry-After": "10"}}
MAX_FIELD_ERRORS = 10
TOO_LARGE = (
    f"The request is too large. An upload may have {limits.UPLOAD_BYTES // 2**20:,} MiB, "
    f"JSON rows {limits.ROWS_BYTES // 2**20} MiB and a spec {limits.SPEC_BYTES // 2**10} KiB."
)


type Responses = dict[int | str, dict[str, Any]]


class Fault(ResponseModel):
    field: str
    """The path of a request field, such as `studies[0].grid.C`."""
    message: str
    """The error message for that field."""


class Problem(ResponseModel):
    type: str
    """A stable name for programs, such as `urn:heldout:already-evaluated`."""
    title: str
    """A human-readable form of `type`."""
    status: int
    """The HTTP status."""
    detail: str
    """The cause of the error and how to fix it."""
    errors: list[Fault] = []
    """The invalid fields."""


DEFAULT_RESPONSES: Responses = {
    "4XX": {"model": Problem, "description": "The request was refused; `detail` says why."},
    "5XX": {"model": Problem, "description": "503: a store is full or unreachable. Try again."},
}
DOWNLOAD_FAILED: Responses = {503: {"description": "A built-in data set could not be downloaded."}}
QUEUE_FULL: Responses = {429: {"description": "The user has too many unfinished runs or requests."}}


def document_conflict(description: str) -> Responses:
    return {409: {"description": description}}


def register_error_handlers(app: FastAPI) -> None:
    app.exception_handler(errors.HeldoutError)(_handle_heldout_error)
    app.exception_handler(MissingFile)(_handle_missing_file)
    app.exception_handler(RequestValidationError)(_handle_validation_error)
    app.exception_handler(HTTPException)(_handle_http_error)
    app.exception_handler(Exception)(_handle_internal_error)


def add_size_limit_responses(app: ASGIApp) -> ASGIApp:
    """Replace Starlette's plain-text 413 response, which bypasses all exception handlers."""

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        is_replaced = False

        async def send_or_replace(message: Message) -> None:
            nonlocal is_replaced
            if message.get("status") == 413 and not is_problem(message):
                is_replaced = True
                await _build_too_large_response()(scope, receive, send)
            elif not is_replaced:
                await send(message)

        await app(scope, receive, send_or_replace)

    return handle_request


def is_problem(response_start: Message) -> bool:
    return Headers(raw=response_start["headers"]).get("content-type") == MEDIA_TYPE


def parse_problem(body: bytes) -> Problem:
    # Unlike pydantic's parser, json accepts an escaped lone surrogate.
    return Problem.model_validate(json.loads(body))


def _build_too_large_response() -> Response:
    return _build_problem_response(413, "content-too-large", TOO_LARGE)


def _build_problem_response(
    status: int, code: str, detail: str, field_errors: list[Fault] | None = None
) -> Response:
    title = code.replace("-", " ").capitalize()
    problem = Problem(
        type=f"urn:heldout:{code}",
        title=title,
        status=status,
        detail=detail,
        errors=field_errors or [],
    )
    # Escaped to ASCII, since a request can contain a lone surrogate, which UTF-8 cannot encode.
    return Response(
        json.dumps(problem.model_dump()), status, HEADERS_BY_STATUS.get(status), MEDIA_TYPE
    )


async def _handle_heldout_error(_request: Request, error: errors.HeldoutError) -> Response:
    return build_error_response(error)


async def _handle_missing_file(_request: Request, error: MissingFile) -> Response:
    logger.warning("A request needed the missing file %s", error.filename)
    return build_error_response(
        errors.NotFound("A file of this run is missing. It may just have been deleted.")
    )


def build_error_response(error: errors.HeldoutError) -> Response:
    status = next(
        status for error_class, status in STATUS_BY_ERROR.items() if isinstance(error, error_class)
    )
    field_errors = [Fault(field=error.field, message=error.message)] if error.field else []
    response = _build_problem_response(status, error.code, str(error), field_errors)
    if isinstance(error, errors.TooManyRequests):
        response.headers["Retry-After"] = str(error.retry_seconds)
    return response


async def _handle_validation_error(_request: Request, error: RequestValidationError) -> Response:
    return build_validation_response(error)


def build_validation_response(error: RequestValidationError) -> Response:
    if isinstance(error.body, bytes):
        detail = "Send the body as JSON, with the header 'Content-Type: application/json'."
        return _build_problem_response(415, "unsupported-media-type", detail)
    field_errors = [
        _build_field_error(detail, error.body) for detail in error.errors()[:MAX_FIELD_ERRORS]
    ]
    detail = " ".join(f"{field_error.field}: {field_error.message}" for field_error in field_errors)
    return _build_problem_response(422, errors.InvalidInput.code, detail, field_errors)


def _build_field_error(validation_error: dict[str, Any], body: Any) -> Fault:
    source, *path = validation_error["loc"]
    context = validation_error.get("ctx", {})
    if validation_error["type"] == "json_invalid":
        return Fault(field="body", message=f"Not JSON: {context['error']} at character {path[0]}.")
    if source == "body" and isinstance(body, dict):
        path = _remove_union_tags(path, body, keep_last=validation_error["type"] == "missing")
    message = validation_error["msg"].removeprefix("Value error, ")
    if isinstance(context.get("error"), UnknownField):
        path.append(context["error"].name[:100])
    elif "discriminator" in context:
        path.append(context["discriminator"].strip("'"))
        choices = context.get("expected_tags")
        message = f"Choose from {choices}" if choices else "Field required"
    field = "".join(
        f"[{segment}]" if isinstance(segment, int) else f".{segment}" for segment in path
    )
    sentence = message if message.endswith((".", "?")) else f"{message}."
    return Fault(field=field.lstrip(".") or source, message=sentence)


def _remove_union_tags(path: list[Any], body: Any, keep_last: bool) -> list[Any]:
    """Remove the union member names that pydantic adds to a path. They are not request fields."""
    request_path = []
    for segment in path[: -1 if keep_last else None]:
        if (isinstance(body, list) and isinstance(segment, int)) or (
            isinstance(body, dict) and segment in body
        ):
            request_path.append(segment)
            body = body[segment]
    return request_path + path[-1:] if keep_last else request_path


async def _handle_http_error(request: Request, error: HTTPException) -> Response:
    if isinstance(error.__cause__, RecursionError):
        return build_error_response(errors.InvalidInput(TOO_DEEP, "body"))
    if error.status_code == 413:
        return _build_too_large_response()
    detail = error.detail
    if error.status_code == 404:
        detail = "No route matches this path. /docs lists the routes."
    code = HTTPStatus(error.status_code).phrase.lower().replace(" ", "-")
    response = _build_problem_response(error.status_code, code, detail)
    response.headers.update(error.headers or {})
    return response


async def _handle_internal_error(_request: Request, error: Exception) -> Response:
    detail = f"Heldout failed with {type(error).__name__}. The service's log has the details."
    return _build_problem_response(500, "internal-error", detail)
