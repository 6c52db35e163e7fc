"""Additions to the OpenAPI document that FastAPI cannot infer: access, errors and defaults."""

import json
from typing import Any

from heldout_api import problems
from heldout_api.authentication import is_public
from heldout_api.permissions import requires_administrator
from heldout_api.query_validation import ID_CHECKS

type Json = dict[str, Any]

PROBLEM_CONTENT = {problems.MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
NOT_FOUND_RESPONSES = {"404": "No resource has this id."}
INVALID_REQUEST_RESPONSES = {"422": "The request is not valid. `errors` names the fields."}
INVALID_BODY_RESPONSES = {
    "413": "The body is too large, or the user's storage is full.",
    "415": "The body has the wrong Content-Type.",
}
TOO_MANY_REQUESTS = "The user has sent too many requests. Wait for `Retry-After` seconds."
TOKEN_SECURITY_SCHEME = {
    "type": "http",
    "scheme": "bearer",
    "description": "From `heldout token create`. A service without tokens needs none.",
}


def complete_document(document: Json) -> Json:
    document["components"]["securitySchemes"] = {"token": TOKEN_SECURITY_SCHEME}
    for path, operations in document["paths"].items():
        for operation in operations.values():
            _document_access(operation, path)
            _document_errors(operation)
    for schema in document["components"]["schemas"].values():
        for field_name, field in schema.get("properties", {}).items():
            if field_name in ("kind", "family") and "const" in field:
                field.setdefault("description", schema.get("description", field["const"]))
                schema["required"] = list(dict.fromkeys([field_name, *schema.get("required", ())]))
            _remove_unsupported_default(field)
    return document


def _remove_unsupported_default(field: Json) -> None:
    default = field.get("default")
    if default == "" and field.get("minLength"):
        # A placeholder for a computed default, which a generated client would send.
        del field["default"]
    elif default and isinstance(default, dict):
        # Client generators skip a whole schema if one of its defaults is an object.
        default_text = f"By default `{json.dumps(field.pop('default'))}`."
        field["description"] = f"{field.get('description', '')} {default_text}".strip()


def _document_access(operation: Json, path: str) -> None:
    if not is_public(path):
        operation["security"] = [{"token": []}, {}]
        operation["responses"]["401"] = {"description": "The token is missing, wrong or revoked."}
        operation["responses"].setdefault("429", {"description": TOO_MANY_REQUESTS})
    if requires_administrator(operation["operationId"], path):
        operation["description"] += " For administrators."
        operation["responses"]["403"] = {"description": "The token is not an administrator's."}


def _document_errors(operation: Json) -> None:
    takes_id = any(
        parameter["in"] == "path" or parameter["name"] in ID_CHECKS
        for parameter in operation.get("parameters", ())
    )
    common_responses = INVALID_REQUEST_RESPONSES | (NOT_FOUND_RESPONSES if takes_id else {})
    common_responses |= INVALID_BODY_RESPONSES if "requestBody" in operation else {}
    responses = {
        status: {"description": description} for status, description in common_responses.items()
    }
    responses |= operation["responses"]
    operation["responses"] = {
        status: response | {"content": PROBLEM_CONTENT} if status[0] in "45" else response
        for status, response in sorted(responses.items())
    }
