"""Reading a column as numbers, in the notation that it and the file's other columns show."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from heldout_core.arrays import Floats, Ints
from heldout_core.errors import InvalidInput
from heldout_core.readers.cells import (
    DEFAULT_MISSING_MARKERS,
    SAMPLE_SIZE,
    Cells,
    ParsedColumn,
    is_among,
    matches_pattern,
)
from heldout_core.readers.codes import (
    MAX_EXACT_DIGITS,
    MAX_LOW_CARDINALITY,
    MAX_SCALE_VALUES,
    Codes,
    are_identifier_codes,
    are_measurements,
    classify_mixed_cells,
    has_high_cardinality,
)
from heldout_core.readers.column_format import ColumnFormat, DecimalMark
from heldout_core.readers.columns import Column
from heldout_core.readers.number_notation import (
    THOUSANDS_MARKS,
    find_decimal_mark,
    find_unit,
    parse_numbers,
    parse_plain_numbers,
)
from heldout_core.readers.number_values import choose_decimal_mark
from heldout_core.readers.options import ReadContext

_HAS_NUMBER = r"^[^\pL]*\pN[^\pL]*([eE][+-]?\d+)?$"
_INFINITY = r"(?i)^[+-]?(inf|infinity)$"
_AMBIGUOUS_NUMBER = r"^[^\d,.]*[1-9]\d{{0,2}}[{0}]\d{{3}}[^\d,.]*$"
_AMBIGUOUS_POINT = re.compile(_AMBIGUOUS_NUMBER.format("."))


@dataclass(frozen=True)
class FileNumberFormat:
    """A file uses one notation throughout, so its other columns can disambiguate 1,234."""

    columns: list[Column]
    context: ReadContext

    @cached_property
    def decimal_mark(self) -> DecimalMark | None:
        return "," if self.has_grouped_integers else self._explicit_mark

    @cached_property
    def _explicit_mark(self) -> DecimalMark | None:
        return find_decimal_mark(
            _select_text_cells(column, SAMPLE_SIZE) for column in self.columns if column.is_text
        )

    @cached_property
    def has_grouped_integers(self) -> bool:
        """Whether an upload with semicolons and no decimal mark has a column of 0, 850, 1.200."""
        context = self.context
        if self._explicit_mark or context.reading.delimiter != ";" or context.expected_types:
            return False
        for column in self.columns:
            text = _select_text_cells(column).unique()
            is_small = matches_pattern(text, r"^-?\d{1,3}$")
            is_grouped = matches_pattern(text, _AMBIGUOUS_POINT.pattern)
            is_integer = is_small | is_grouped | ~matches_pattern(text, r"\d")
            if is_small.any() and is_grouped.any() and is_integer.all():
                return True
        return False


def has_native_numbers(column: Column) -> bool:
    """False for integers that are codes, or null throughout. Those are read as text."""
    if not column.is_integer:
        return bool(column.values.type == pa.float64())
    low, high = pc.min_max(column.values).as_py().values()
    return low is not None and max(-low, high) < 10**MAX_EXACT_DIGITS and not column.is_categorical


def read_native_numbers(column: Column, context: ReadContext) -> ParsedColumn:
    values, markers = _mask_listed_numbers(np.asarray(column.values, dtype=float), context)
    spellings = None
    if context.expected_types is None and (not has_high_cardinality(values)):
        distinct = np.sort(pd.unique(values[np.isfinite(values)]))
        if len(distinct) <= MAX_LOW_CARDINALITY:
            spellings = list(
                map(repr, distinct.astype(int if column.is_integer else float).tolist())
            )
    return ParsedColumn(
        values,
        "number",
        ColumnFormat(missing=markers, is_duration=column.is_duration),
        spellings=spellings,
        has_exact_spellings=column.is_integer and spellings is not None,
    )


@dataclass(frozen=True)
class TextNumberParser:
    """Parses one column of strings as numbers."""

    column: Column
    cells: Cells
    file_format: FileNumberFormat
    context: ReadContext
    is_forced: bool

    def parse_column(self) -> ParsedColumn | Codes | None:
        """Returns None if the column is not numeric. With `is_forced`, raises instead."""
        cells, context, is_native = self.cells, self.context, self.column.is_native_number
        may_be_grouped = self._may_have_thousands_points()
        parsed: ParsedColumn | Codes | None = None
        if context.options.missing is None and not may_be_grouped:
            parsed = _parse_plain_cells(cells)
        parsed = parsed or self._parse_cells(may_be_grouped=may_be_grouped)
        if not isinstance(parsed, ParsedColumn):
            return parsed
        if not self.is_forced and are_identifier_codes(cells, parsed.values):
            return Codes(parsed.format.missing)
        values, markers = _mask_listed_numbers(parsed.values, context)
        is_source, spellings = np.isnan(values), None
        if (spelling_indices := _find_most_frequent_spellings(cells, values)) is not None:
            spellings = cells.text.take(spelling_indices).to_pylist()
            is_source[:] = True
            is_source[spelling_indices] = False
        # Another file's decimal mark or unit can give these cells other values.
        is_undecided = self._has_ambiguous_points and (
            context.reading.delimiter == ";" or self.file_format.decimal_mark is None
        )
        if parsed.format.decimal or parsed.format.unit or is_undecided:
            is_source[:] = True
        source_cells = cells.select_source(is_source)
        if source_cells is not None and is_native is not None:
            source_cells = pc.if_else(is_native, None, source_cells)
        if self._has_ambiguous_points and self.file_format.has_grouped_integers:
            format_1_values = np.where(np.isnan(values), np.nan, parse_numbers(cells.text, "."))
            parsed = replace(parsed, identity_cells=cells.expand_to_rows(format_1_values))
        return replace(
            parsed,
            values=cells.expand_to_rows(values),
            format=parsed.format.model_copy(update={"missing": parsed.format.missing + markers}),
            source_cells=source_cells,
            spellings=spellings,
            has_exact_spellings=spellings is not None and is_native is None,
        )

    def _parse_cells(self, *, may_be_grouped: bool) -> ParsedColumn | Codes | None:
        """Parse any notation. The result has a number for each of `cells.values`."""
        cells, context = self.cells, self.context
        is_present, text = cells.is_present, cells.present_text
        if not self.is_forced and not matches_pattern(text[:SAMPLE_SIZE], _HAS_NUMBER).any():
            return None
        values, decimal_mark, unit = np.full(len(is_present), np.nan), None, None
        if not may_be_grouped and (numbers := parse_plain_numbers(text)) is not None:
            values[is_present] = numbers
        else:
            decimal_mark = context.options.decimal or self._infer_decimal_mark()
            values[is_present] = parse_numbers(text, decimal_mark or ".")
            if self.column.is_native_number is not None and decimal_mark == ",":
                is_native = np.asarray(
                    pc.is_in(cells.values, self.column.values.filter(self.column.is_native_number))
                )
                values[is_native] = parse_numbers(cells.text.filter(is_native), ".")
                values[~is_present] = np.nan
            # A literal such as 1e999 overflows, which is an error and not an infinity.
            is_invalid = is_present & ~np.isfinite(values)
            is_invalid[is_invalid] = ~matches_pattern(cells.text.filter(is_invalid), _INFINITY)
            if is_invalid.any():
                if self.is_forced:
                    raise cells.build_error(is_invalid, "numbers")
                return classify_mixed_cells(cells, values, is_invalid)
            if decimal_mark is None:
                decimal_mark = _check_ambiguous_commas(cells, context)
            elif decimal_mark == "," and not context.options.decimal:
                context.reading.decimal = decimal_mark
                context.add_note(
                    "Numbers are read with a decimal comma, so 12,5 is a fraction and 1.200 an "
                    "integer. `decimal` overrides that."
                )
            unit = find_unit(text)
        cells.report_errors(is_error := cells.is_unlisted_error)
        was_text = False
        if is_error.any() and not self.is_forced:
            # Format 1 refused measurements with error cells, and read other such columns as text.
            was_text = not are_measurements(cells, values, is_error | np.isinf(values))
        markers = cells.get_markers(~is_present)
        column_format = ColumnFormat(missing=markers, decimal=decimal_mark, unit=unit)
        return ParsedColumn(values, "number", column_format, is_text_in_format_1=was_text)

    @cached_property
    def _has_ambiguous_points(self) -> bool:
        """Whether the cells that have a point are all like 1.234."""
        if self.context.options.decimal or self.column.declared_type:
            return False
        # On a wide table, compiling the pattern for Arrow would dominate the running time.
        first_cells = self.cells.values[:5].to_pylist()
        if any("." in cell and not _AMBIGUOUS_POINT.match(cell) for cell in first_cells):
            return False
        # Thousands can be rare, so all rows are searched unless commas separate the cells.
        sample = self.cells.values[: SAMPLE_SIZE if self.context.reading.delimiter == "," else None]
        dotted = sample.filter(pc.match_substring(sample, "."))[:SAMPLE_SIZE]
        return len(dotted) > 0 and bool(matches_pattern(dotted, _AMBIGUOUS_POINT.pattern).all())

    def _may_have_thousands_points(self) -> bool:
        """Whether the point in a cell such as 1.234 may be a thousands separator."""
        context, name = self.context, self.column.name
        if context.options.decimal or self.column.declared_type:
            return context.options.decimal == ","
        if context.get_format(name).decimal == ",":
            return True
        if not self._has_ambiguous_points:
            return False
        if self.file_format.decimal_mark is None and context.reading.delimiter == ";":
            context.add_note(
                "Numbers such as 1.234 are read with a decimal point. `decimal` overrides that."
            )
            return name in context.formats
        return self.file_format.decimal_mark == ","

    def _infer_decimal_mark(self) -> DecimalMark | None:
        """The column's cells take precedence over the file's notation, and that over a model."""
        name, text, file_format = self.column.name, self.cells.present_text, self.file_format
        if self.column.is_native_number is not None:
            text = _select_text_cells(self.column)
        if (decimal_mark := find_decimal_mark([text])) is None:
            if name not in self.context.formats:
                return file_format.decimal_mark
            values = {mark: np.nan_to_num(parse_numbers(text, mark)) for mark in THOUSANDS_MARKS}
            return choose_decimal_mark(name, values, file_format.decimal_mark, self.context)
        # In a file with decimal points, a few values such as 1,2 and 1,3 are multiple-choice lists.
        may_be_list = decimal_mark == "," and not self.is_forced and file_format.decimal_mark == "."
        return "." if may_be_list and len(text.unique()) <= MAX_SCALE_VALUES else decimal_mark


def _parse_plain_cells(cells: Cells) -> ParsedColumn | None:
    """The fast path for plain numbers and default markers, with a number for each of `values`."""
    if (values := parse_plain_numbers(cells.values)) is not None:
        return ParsedColumn(values, "number")
    max_marker_length = max(map(len, DEFAULT_MISSING_MARKERS))
    is_missing = pc.binary_length(cells.values).to_numpy() <= max_marker_length
    short_cells = cells.values.filter(is_missing)
    is_marker = is_among(pc.ascii_lower(short_cells), DEFAULT_MISSING_MARKERS)
    is_missing[is_missing] = is_marker
    if is_missing.all():
        return None
    if (numbers := parse_plain_numbers(cells.values.filter(~is_missing))) is None:
        return None
    values = np.full(len(is_missing), np.nan)
    values[~is_missing] = numbers
    markers = [marker for marker in short_cells.filter(is_marker).unique().to_pylist() if marker]
    return ParsedColumn(values, "number", ColumnFormat(missing=markers))


def _mask_listed_numbers(values: Floats, context: ReadContext) -> tuple[Floats, list[str]]:
    """Applies `missing` by value, so -999 also matches -999.0. Returns the matched markers."""
    if not (listed := context.options.missing):
        return values, []
    text = pa.array([marker.strip() for marker in listed], pa.string())
    numbers = dict(zip(listed, parse_numbers(text, "."), strict=True))
    markers = [marker for marker, number in numbers.items() if (values == number).any()]
    if markers:
        values = np.where(np.isin(values, [numbers[marker] for marker in markers]), np.nan, values)
    return values, markers


def _find_most_frequent_spellings(cells: Cells, values: Floats) -> Ints | None:
    """For a low-cardinality column, an index into `cells.values` for each number, ascending."""
    if cells.codes is None:
        return None
    indices = np.flatnonzero(np.isfinite(values))
    if len(indices) > MAX_LOW_CARDINALITY and len(np.unique(values[indices])) > MAX_LOW_CARDINALITY:
        return None
    order = indices[np.argsort(-cells.counts[indices], kind="stable")]
    text = cells.text.take(order)
    # `Table.format_cells` parses each spelling as a float literal.
    if (literals := parse_plain_numbers(text)) is None:
        literals = pd.to_numeric(text.to_pandas(), errors="coerce").to_numpy(float)
    order = order[literals == values[order]]
    return np.asarray(order[np.unique(values[order], return_index=True)[1]])


def _check_ambiguous_commas(cells: Cells, context: ReadContext) -> DecimalMark | None:
    """For a file that shows no decimal mark. Returns the point if a comma marks thousands."""
    is_ambiguous = matches_pattern(cells.text, _AMBIGUOUS_NUMBER.format(","))
    if not is_ambiguous.any():
        return None
    if context.reading.delimiter != ",":
        raise InvalidInput(
            f"In column '{cells.name}', {cells.describe_first_cell(is_ambiguous)}, whose comma can "
            "be a decimal mark or a thousands separator. Set `decimal` to ',' or '.'.",
            "decimal",
        )
    context.add_note(
        "The comma in numbers such as 1,234 marks thousands. `decimal` overrides that."
    )
    return "."


def _select_text_cells(column: Column, row_count: int | None = None) -> pa.Array:
    """Of the first `row_count` cells, those that the file stores as text."""
    text = column.values[:row_count].cast(pa.string())
    if column.is_native_number is not None:
        text = text.filter(pc.invert(column.is_native_number[:row_count]))
    return pc.utf8_trim_whitespace(text.drop_null().combine_chunks())
