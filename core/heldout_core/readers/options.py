"""The options for reading a file, and the report of how it was read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field, StrictBool, StrictInt, field_validator

from heldout_core.readers.column_format import DEFAULT_FORMAT, ColumnFormat, DecimalMark
from heldout_core.readers.table import ColumnType, DateOrder
from heldout_core.schema import ResponseModel, Spec

Format = Literal["csv", "arff", "xlsx", "parquet", "jsonl", "npz", "images"]
MAX_NOTES = 50
DEFAULT_FILE_NAME = "image"


class ReadOptions(Spec):
    delimiter: str | None = None
    """The character between cells, or `tab`. A space, or `space`, stands for any run of blanks."""
    header: StrictBool | Annotated[StrictInt, Field(ge=1, le=1000)] | None = None
    """The line or sheet row of the column names, `true` to find it, or `false` if there is none."""
    sheet: str | None = None
    """The name of a workbook's sheet."""
    member: str | None = None
    """The name of a file in a zip."""
    encoding: str | None = None
    """Such as `utf-8`, `utf-16`, `cp1252` or `gbk`."""
    decimal: DecimalMark | None = None
    """The decimal mark of numbers that are written as text."""
    date_order: DateOrder | None = None
    """The order of day, month and year in dates such as 01/02/2024."""
    missing: list[str] | None = None
    """The marks of a missing value, in place of the usual ones. An empty cell is always missing."""
    types: dict[str, ColumnType] = {}
    """The types of columns, by name."""

    @field_validator("types")
    @classmethod
    def _validate_types(cls, types: dict[str, ColumnType]) -> dict[str, ColumnType]:
        if "image" in types.values():
            raise ValueError(
                "`types` cannot declare an image column. Upload a zip of the images and the table "
                "that names them."
            )
        return types

    @field_validator("delimiter")
    @classmethod
    def _validate_delimiter(cls, delimiter: str | None) -> str | None:
        if delimiter is None:
            return None
        delimiter = {"tab": "\t", "\\t": "\t", "space": " "}.get(delimiter, delimiter)
        if len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n\0':
            raise ValueError(
                "`delimiter` must be one ASCII character other than a quote or a line end, 'tab' "
                f"or 'space', got {delimiter[:20]!r}."
            )
        return delimiter


NO_OPTIONS = ReadOptions()


class Reading(ResponseModel):
    """How a file was read. What does not apply to it is null."""

    format: Format = "csv"
    """The file's format."""
    compression: Literal["gzip", "zip"] | None = None
    """What the file was packed with."""
    member: str | None = None
    """The file that was taken from a zip."""
    encoding: str | None = None
    """The text encoding."""
    delimiter: str | None = None
    """The character between cells."""
    header: int | None = None
    """The line or sheet row of the column names."""
    sheet: str | None = None
    """The workbook's sheet."""
    decimal: DecimalMark | None = None
    """The decimal mark."""
    date_order: DateOrder | None = None
    """The order of day, month and year."""
    missing: list[str] = []
    """The marks that were found and read as missing, besides empty cells."""
    notes: list[str] = []
    """Guesses, each with the option that overrides it."""


@dataclass(frozen=True)
class ReadContext:
    """The state of reading one file: its options, and what has been detected so far."""

    options: ReadOptions = NO_OPTIONS
    expected_types: Mapping[str, ColumnType] | None = None
    """A fitted model's column types, if the file has rows to predict on."""
    reading: Reading = field(default_factory=Reading)
    date_orders: dict[str, DateOrder] = field(default_factory=dict)
    """By column: as detected, or as in a model's training file, to resolve ambiguous dates."""
    formats: Mapping[str, ColumnFormat] = field(default_factory=dict)
    """By column, a fitted model's parsing decisions."""
    warnings: list[str] = field(default_factory=list)
    """The notes on replaced values and dropped rows, which predictions report too."""
    file_name: str = DEFAULT_FILE_NAME
    """The `file_name` of the row, if the file is a single image."""

    def get_format(self, name: str) -> ColumnFormat:
        return self.formats.get(name, DEFAULT_FORMAT)

    def add_warning(self, message: str) -> None:
        self.add_note(message)
        if len(self.warnings) < MAX_NOTES:
            self.warnings.append(message)

    def add_note(self, message: str) -> None:
        notes = self.reading.notes
        if len(notes) >= MAX_NOTES:
            notes[MAX_NOTES:] = ["Further notes are left out."]
        elif message not in notes:
            notes.append(message)

    def record_missing_markers(self, markers: list[str]) -> None:
        self.reading.missing = sorted({*self.reading.missing, *markers} - {""})
