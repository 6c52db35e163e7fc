"""Long tables as responses, in JSON, CSV, Parquet or xlsx."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import orjson
import pandas as pd
from fastapi import Query, Response

from heldout_api.problems import Responses
from heldout_core.formatting import format_count
from heldout_core.plotting.artifacts import MEDIA_TYPES
from heldout_core.plotting.tables import frame_to_csv, frame_to_parquet
from heldout_core.plotting.workbooks import frame_to_xlsx

PARQUET = "application/vnd.apache.parquet"
XLSX = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"
WARNINGS_HEADER = "Heldout-Warnings"
# Proxies reject responses whose headers exceed a few kilobytes.
MAX_WARNINGS_HEADER_LENGTH = 3000

TableFormat = Annotated[Literal["json", "csv"], Query(description="The response's format.")]
OutputFormat = Annotated[
    Literal["json", "csv", "parquet", "xlsx"],
    Query(description="The response's format. CSV escapes text that a spreadsheet would evaluate."),
]
CSV: Responses = {200: {"content": {"text/csv": {}}}}
TABLE_RESPONSES: Responses = {
    200: {
        "content": {"text/csv": {}, PARQUET: {}, XLSX: {}},
        "headers": {
            WARNINGS_HEADER: {
                "description": "A JSON array of messages, such as the number of escaped CSV cells.",
                "schema": {"type": "string"},
            }
        },
    }
}


def build_json_response(content: Any) -> Response:
    """Serialize with orjson, which supports NumPy arrays and writes NaN as null."""
    body = orjson.dumps(content, default=_serialize_timestamp, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(body, media_type=MEDIA_TYPES["json"])


def build_table_response(
    frame: pd.DataFrame, format: str, warnings: Sequence[str] = ()
) -> Response:
    messages = list(warnings)
    if format == "csv":
        content, escaped_count = frame_to_csv(frame)
        response = Response(content, media_type=MEDIA_TYPES["csv"])
        if escaped_count:
            message = (
                f"A leading apostrophe was added to {format_count(escaped_count, 'CSV cell')} "
                "that a spreadsheet would evaluate as a formula. Parquet and xlsx hold the exact "
                "values."
            )
            messages.insert(0, message)
    elif format == "parquet":
        response = Response(frame_to_parquet(frame), media_type=PARQUET)
    elif format == "xlsx":
        response = Response(frame_to_xlsx(frame), media_type=XLSX)
    else:
        response = build_json_response(frame.to_dict("records"))
    if messages:
        response.headers[WARNINGS_HEADER] = _serialize_warnings(messages)
    return response


def _serialize_warnings(messages: list[str]) -> str:
    """ASCII JSON, so that a column name cannot break the header."""
    included: list[str] = []
    for message in messages:
        if len(json.dumps([*included, message])) > MAX_WARNINGS_HEADER_LENGTH:
            return json.dumps([*included, "More warnings are omitted. format=json lists them."])
        included.append(message)
    return json.dumps(included)


def _serialize_timestamp(value: Any) -> str | None:
    return None if value is pd.NaT else str(value)
