"""Multipart forms that carry a file and the options for reading it."""

import json
from typing import Any

from fastapi import UploadFile
from pydantic import ConfigDict, Field, field_validator, model_validator

from heldout_core import limits
from heldout_core.readers.options import ReadOptions
from heldout_core.readers.table import ColumnType

# Each field, and the start of each file, is held in memory.
FORM_LIMITS: Any = {"max_files": 1, "max_fields": limits.FORM_FIELDS}


def _set_empty_defaults(schema: dict[str, Any]) -> None:
    # Swagger UI would fill each optional field with "string", and send that.
    for name, field in schema["properties"].items():
        if name != "file":
            schema["properties"][name] = {
                "type": "string",
                "default": "",
                "description": field["description"],
            }


class FileForm(ReadOptions):
    model_config = ConfigDict(json_schema_extra=_set_empty_defaults)

    file: UploadFile
    """CSV, TSV, ARFF, xlsx, Parquet, JSON Lines or npz; also in gzip or zip; or a zip of images."""
    missing: list[str] | None = None
    """Missing-value markers as a JSON list, such as ["-999"]. They replace the defaults."""
    types: dict[str, ColumnType] = {}
    """As JSON, such as {"zip": "category"}. The types: number, category, boolean, date, text."""

    def get_read_options(self) -> ReadOptions:
        return ReadOptions(
            **self.model_dump(include={*ReadOptions.model_fields}, exclude_unset=True)
        )

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_fields(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in fields.items() if value not in ("", [""])}

    @field_validator("header", "missing", "types", mode="before")
    @classmethod
    def _parse_json_field(cls, raw_value: Any) -> Any:
        text = raw_value[0] if isinstance(raw_value, list) and len(raw_value) == 1 else raw_value
        try:
            if isinstance(text, str):
                parsed = json.loads(text.lower() if text.isalpha() else text)
            else:
                parsed = text
        except ValueError, RecursionError:
            return raw_value
        return raw_value if isinstance(raw_value, list) and not isinstance(parsed, list) else parsed


class UploadForm(FileForm):
    parent: str | None = Field(default=None, max_length=100)
    """The id of the data set that this is an edit of. Its split and ledger carry over."""
    max_looks: int | None = Field(default=None, ge=0, le=10**9)
    """A cap on the test evaluations of this table, in all runs and uploads."""
    reuse: bool = False
    """`true` returns your earlier upload of this file, with the same name and options, if any."""
    keep_file: bool = False
    """`true` also stores the file itself, so that it can be read again with other options."""
