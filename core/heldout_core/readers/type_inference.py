"""Inferring each column's type. All formats use this module, so they give the same table."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from heldout_core.arrays import Ints
from heldout_core.errors import InvalidInput, suggest_choice
from heldout_core.readers.cells import Cells, ParsedColumn
from heldout_core.readers.codes import Codes, has_fractions, read_codes
from heldout_core.readers.column_format import DEFAULT_FORMAT, ColumnFormat
from heldout_core.readers.columns import TIMESTAMP, Column, drop_rows, find_empty_rows
from heldout_core.readers.dates import add_serial_note, read_dates, read_serial_dates
from heldout_core.readers.durations import add_duration_note, read_durations
from heldout_core.readers.number_values import clean_numbers
from heldout_core.readers.numbers import (
    FileNumberFormat,
    TextNumberParser,
    has_native_numbers,
    read_native_numbers,
)
from heldout_core.readers.options import ReadContext
from heldout_core.readers.table import ColumnType, Table
from heldout_core.readers.text_columns import AMBIGUOUS_MISSING_MARKERS, read_text_column
from heldout_core.readers.time_zones import compute_utc_offsets


def infer_table(columns: list[Column], context: ReadContext) -> Table:
    is_empty = find_empty_rows(columns)
    columns = drop_rows(columns, is_empty)
    _check_has_rows(columns)
    if len(columns) < 2:
        raise InvalidInput(
            f"The table has one column, '{columns[0].name[:60]}', but needs a target and at least "
            "one feature. If the file has more columns, set `delimiter` to their separator.",
            "file",
        )
    names, options = [column.name for column in columns], context.options
    _check_unique_names(names)
    option_names = match_names(names, options.types)
    for name in options.types.keys() - option_names.values():
        raise InvalidInput(
            f"The file has no column '{name}'. {suggest_choice(name, names)}", "types"
        )
    forced_types = {name: options.types[option_name] for name, option_name in option_names.items()}
    row_numbers = np.flatnonzero(~is_empty) + 1 if is_empty.any() else None
    parsed = ColumnParser(columns, forced_types, context, row_numbers).parse_columns()
    table = _build_table(parsed, columns, context)
    if context.reading.format == "parquet":
        table = replace(table, original_cells=_collect_original_cells(table, columns))
    if is_empty.any():
        table = replace(table, empty_rows=np.flatnonzero(is_empty))
    if "number" in table.types.values():
        context.reading.decimal = options.decimal or context.reading.decimal or "."
    return table


def build_table_for_schema(columns: list[Column], context: ReadContext) -> Table:
    """Columns in `context.expected_types` get those names and types. The others are text."""
    _check_has_rows(columns)
    expected_types = dict(context.expected_types or {})
    names = match_names([column.name for column in columns], expected_types)
    columns = [replace(column, name=names.get(column.name, column.name)) for column in columns]
    _check_unique_names([column.name for column in columns if column.name in expected_types])
    columns = list({column.name: column for column in columns}.values())
    forced_types = {column.name: expected_types.get(column.name, "text") for column in columns}
    parsed = ColumnParser(columns, forced_types, context).parse_columns()
    return Table(
        pd.DataFrame({name: column.values for name, column in parsed.items()}),
        forced_types,
        **_collect_time_zones(parsed, columns),
        warnings=context.warnings,
    )


def _build_table(
    parsed: dict[str, ParsedColumn], columns: list[Column], context: ReadContext
) -> Table:
    def collect(field_name: str) -> dict[str, Any]:
        values = {name: getattr(column, field_name) for name, column in parsed.items()}
        return {name: value for name, value in values.items() if value is not None}

    formats = collect("format")
    context.record_missing_markers([text for value in formats.values() for text in value.missing])
    if (context.options.decimal or context.reading.decimal) == ",":
        # New rows may have fractions or thousands in a column that had only small integers.
        for name, column in parsed.items():
            if column.type == "number" and column.format.decimal is None:
                mark = "." if has_fractions(column.values) else ","
                formats[name] = column.format.model_copy(update={"decimal": mark})
    return Table(
        pd.DataFrame(collect("values"), copy=False),
        collect("type"),
        collect("spellings"),
        context.date_orders,
        context.options.model_dump(include={"missing", "decimal"}, exclude_none=True),
        string_columns=[column.name for column in columns if column.is_string],
        **_collect_time_zones(parsed, columns),
        code_columns=[name for name, column in parsed.items() if column.is_code],
        formats={name: value for name, value in formats.items() if value != DEFAULT_FORMAT},
        source_cells=pa.table(collect("source_cells")).to_pandas(),
        exactly_spelled_columns=[
            name for name, column in parsed.items() if column.has_exact_spellings
        ],
        reading=context.reading.model_dump(include={"format", "delimiter"}),
        identity_cells=pd.DataFrame(collect("identity_cells")),
        restored_index_columns=[column.name for column in columns if column.is_restored_index],
    )


def _collect_original_cells(table: Table, columns: list[Column]) -> pd.DataFrame:
    changed_columns: dict[str, Any] = {}
    for column in columns:
        name, column_type = column.name, table.types[column.name]
        if column.is_declared_string:
            text = pd.Series(column.values.cast(pa.large_string()), dtype="str")
            # A run restores the strings `True` and `False` as booleans.
            if column_type == "boolean" or not text.equals(table.frame[name]):
                changed_columns[name] = text
        elif has_native_numbers(column) and column_type in ("number", "date"):
            numbers = np.asarray(column.values, dtype=float)
            if column_type == "date" or not np.array_equal(numbers, table.numbers[name], True):
                changed_columns[name] = numbers
    return pd.DataFrame(changed_columns)


def _collect_time_zones(parsed: dict[str, ParsedColumn], columns: list[Column]) -> dict[str, Any]:
    """Return the `time_zones` and `utc_offsets` of a `Table`."""
    time_zones, utc_offsets = {}, []
    for column in columns:
        offsets = parsed[column.name].utc_offsets
        if offsets is not None and not np.isnan(offsets).all():
            time_zones[column.name] = column.time_zone
            utc_offsets.append(offsets)
    return {"time_zones": time_zones, "utc_offsets": np.array(utc_offsets) if time_zones else None}


@dataclass
class ColumnParser:
    """Parses the columns of one file. Each can show a notation that the others follow."""

    columns: list[Column]
    forced_types: dict[str, ColumnType]
    context: ReadContext
    row_numbers: Ints | None = None
    number_markers: set[str] = field(default_factory=set)
    """The missing-value markers that occur in the file's number columns."""
    code_markers: dict[str, list[str]] = field(default_factory=dict)

    def parse_columns(self) -> dict[str, ParsedColumn]:
        results = [self._read_numbers_or_dates(column) for column in self.columns]
        # Text is read last, since the number columns show the file's missing-value markers.
        return {
            column.name: self._finish_column(column, result)
            for column, result in zip(self.columns, results, strict=True)
        }

    def parse_column(self, column: Column) -> ParsedColumn:
        """For one of `columns`, if the file has a model's new rows."""
        return self._finish_column(column, self._read_numbers_or_dates(column))

    @cached_property
    def _number_formats(self) -> dict[bool, FileNumberFormat]:
        """By whether the columns had decimal commas in training, since a file can mix notations."""
        columns = self.columns
        if self.context.formats:
            columns = [column for column in columns if self.forced_types[column.name] == "number"]
        return {
            has_commas: FileNumberFormat(
                [column for column in columns if self._has_decimal_commas(column) == has_commas],
                self.context,
            )
            for has_commas in (False, True)
        }

    def _has_decimal_commas(self, column: Column) -> bool:
        return self.context.get_format(column.name).decimal == ","

    def _read_numbers_or_dates(self, column: Column) -> ParsedColumn | Cells | None:
        """For any other column, returns None, or its cells if they are dictionary-encoded text."""
        name, context = column.name, self.context
        column_type = self.forced_types.get(name) or column.declared_type
        if column.values.type == TIMESTAMP and column_type in (None, "date"):
            return _read_timestamps(column)
        if column_type in (None, "number") and has_native_numbers(column):
            numbers = read_native_numbers(column, context)
            return self._refine_numbers(column, None, numbers, column_type)
        if column_type not in (None, "number", "date") or (column.is_duration and not column_type):
            return None
        keeps_spelling = column.is_text and column_type != "date"
        text = column.values if keeps_spelling else column.to_text()
        cells = Cells.from_array(name, text, context, self.row_numbers)
        if column_type == "number" and (durations := self._read_forced_durations(column, cells)):
            return durations
        if column_type != "date":
            number_format = self._number_formats[self._has_decimal_commas(column)]
            is_forced = column_type == "number"
            result = TextNumberParser(
                column, cells, number_format, context, is_forced
            ).parse_column()
            if isinstance(result, ParsedColumn):
                return self._refine_numbers(column, cells, result, column_type)
            if isinstance(result, Codes):
                self.code_markers[name] = result.missing_markers
                self._add_codes_note(name)
                return None
        if column_type is None and (missing := self._read_missing_column(cells)):
            return missing
        date_order = column.date_order or context.options.date_order
        if dates := read_dates(cells, date_order, is_forced=column_type == "date"):
            return dates
        return cells if cells.codes is not None and column.is_native_number is None else None

    def _finish_column(self, column: Column, result: ParsedColumn | Cells | None) -> ParsedColumn:
        if isinstance(result, ParsedColumn):
            if not result.is_text_in_format_1:
                return result
            cells = self._encode_text(column)
            return replace(result, identity_cells=self._read_format_1_text(column, cells))
        cells = result or self._encode_text(column)
        self._check_native_numbers(column)
        is_inferred = not (column.name in self.forced_types or column.declared_type)
        if is_inferred and not column.is_categorical:
            durations = read_durations(cells, is_forced=column.is_duration)
            if durations:
                return replace(durations, identity_cells=self._read_format_1_text(column, cells))
        return self._read_text(column, cells)

    def _encode_text(self, column: Column) -> Cells:
        return Cells.from_array(
            column.name, column.to_text(), self.context, self.row_numbers, is_dictionary=True
        )

    def _read_text(self, column: Column, cells: Cells) -> ParsedColumn:
        forced_type = self.forced_types.get(column.name)
        markers = self.code_markers.get(column.name, [])
        return read_text_column(column, cells, forced_type, self.number_markers, markers)

    def _read_format_1_text(self, column: Column, cells: Cells) -> Any:
        # With a new context, this adds no notes.
        text = self._read_text(column, replace(cells, context=ReadContext(self.context.options)))
        return text.values if text.identity_cells is None else text.identity_cells

    def _check_native_numbers(self, column: Column) -> None:
        """Raise if a model has several categories, such as 1.1 and 1.10, for a stored number."""
        if not (ambiguous_numbers := self.context.get_format(column.name).ambiguous_numbers):
            return
        if column.is_native_number is not None:
            numbers = column.values.filter(column.is_native_number.fill_null(False))
        elif column.values.type == pa.float64():
            numbers = column.values
        else:
            return
        numbers = pd.to_numeric(numbers.to_pandas(), errors="coerce")
        for number in numbers[numbers.isin(ambiguous_numbers)][:1]:
            raise InvalidInput(
                f"Column '{column.name}' has the number {number:.15g}, and several categories "
                "in training spell that number. Store the column as text.",
                "file",
            )

    def _read_forced_durations(self, column: Column, cells: Cells) -> ParsedColumn | None:
        """For a column that must be numbers.

        New rows may have durations only where the training table had them, so that a time in
        another number column is still an error.
        """
        is_known = column.is_duration or self.context.get_format(column.name).is_duration
        if not is_known and self.context.expected_types is not None:
            return None
        return read_durations(cells, is_forced=is_known)

    def _read_missing_column(self, cells: Cells) -> ParsedColumn | None:
        """None unless every cell is a missing-value marker."""
        markers = ["", "?", *AMBIGUOUS_MISSING_MARKERS]
        if len(cells.values) > 5:
            return None
        if not (is_missing := cells.match_markers(markers)).all():
            return None
        values = cells.expand_to_rows(np.full(len(is_missing), np.nan))
        column_format = ColumnFormat(missing=cells.get_markers(is_missing))
        return ParsedColumn(values, "number", column_format, cells.select_source(is_missing))

    def _refine_numbers(
        self,
        column: Column,
        cells: Cells | None,
        numbers: ParsedColumn,
        column_type: ColumnType | None,
    ) -> ParsedColumn:
        """Mask the missing numbers, and detect codes and serial dates unless the type is given."""
        name, context = column.name, self.context
        self.number_markers.update(numbers.format.missing)
        if column_type is None and (codes := read_codes(column, cells, numbers.values)) is not None:
            if not column.is_categorical:
                self._add_codes_note(name)
            column_format = ColumnFormat(missing=numbers.format.missing)
            return replace(
                numbers,
                values=codes,
                type="category",
                format=column_format,
                spellings=None,
                has_exact_spellings=False,
                is_code=True,
            )
        if column.is_duration:
            add_duration_note(name, context)
        values, sentinels = clean_numbers(name, numbers.values, numbers.format.unit, context)
        if sentinels:
            column_format = numbers.format.model_copy(update={"sentinels": sentinels})
            numbers = replace(
                numbers, format=column_format, identity_cells=_get_format_1_values(numbers)
            )
        if column_type is None and (dates := read_serial_dates(name, values)) is not None:
            add_serial_note(name, context)
            return replace(
                numbers,
                values=dates,
                type="date",
                spellings=None,
                has_exact_spellings=False,
                identity_cells=_get_format_1_values(numbers),
            )
        return numbers if values is numbers.values else replace(numbers, values=values)

    def _add_codes_note(self, name: str) -> None:
        self.context.add_note(
            f"Column '{name}' is read as codes, not numbers. `types` overrides that."
        )


def _get_format_1_values(numbers: ParsedColumn) -> Any:
    if numbers.identity_cells is not None:
        return numbers.identity_cells
    return np.where(np.isinf(numbers.values), np.nan, numbers.values)


def _read_timestamps(column: Column) -> ParsedColumn:
    dates = column.values.to_numpy().copy()
    if column.time_zone is None:
        return ParsedColumn(dates, "date")
    try:
        return ParsedColumn(dates, "date", utc_offsets=compute_utc_offsets(dates, column.time_zone))
    except pa.ArrowInvalid:
        message = f"Column '{column.name}' has the unknown time zone '{column.time_zone[:60]}'."
        raise InvalidInput(f"{message} Convert it to a zone such as 'UTC'.", "file") from None


def match_names(expected_names: Collection[str], names: Collection[str]) -> dict[str, str]:
    """Map `expected_names` to `names`. Without an exact match, ignore case and outer spaces."""
    exact = {name: name for name in expected_names if name in names}
    if len(exact) == len(expected_names):
        return exact
    folded = {str(name).strip().casefold(): name for name in names if name not in exact}
    return {
        name: folded[key] for name in expected_names if (key := name.casefold()) in folded
    } | exact


def _check_has_rows(columns: list[Column]) -> None:
    if not columns or not len(columns[0].values):
        raise InvalidInput("The table has no rows of data. Add rows below the header.", "file")


def _check_unique_names(names: list[str]) -> None:
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise InvalidInput(
                f"{count} columns are named '{name}'. Make the names unique, or set `header` to "
                "the header's line number, or to false if the file has no header.",
                "file",
            )
