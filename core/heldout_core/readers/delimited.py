"""Reading delimited text: detecting the delimiter and the table, which Arrow splits into cells."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from heldout_core import limits
from heldout_core.errors import InvalidInput
from heldout_core.readers.columns import Column, check_size, make_column_name
from heldout_core.readers.float_columns import is_independent_of_spelling, select_float_columns
from heldout_core.readers.layout import (
    SAMPLE_ROW_COUNT,
    Line,
    clean_rows,
    find_header,
    find_modal_width,
)
from heldout_core.readers.number_notation import is_number_like
from heldout_core.readers.options import ReadContext

# The first takes precedence in a tie: commas in a file with semicolons are decimal marks.
DELIMITERS = "\t;|,"
NO_DELIMITER = "\x1f"
WHITESPACE = " "
BLOCK_BYTES = 1 << 20
SAMPLE_BYTES = 4_000_000
MAX_PARSED_BYTES, MIN_PARSED_ROWS = 300_000, 30
# A comment, unlike a row that starts with a colour or a rank such as #12.
_COMMENT = re.compile(r"#(?!\w+[,;|\t])")

csv.field_size_limit(limits.UNPACKED_BYTES)


def read_delimited(content: bytes, context: ReadContext) -> list[Column]:
    sample = content[:SAMPLE_BYTES].splitlines(keepends=True)
    if len(content) > SAMPLE_BYTES and len(sample) > 1:
        sample.pop()
    parse_lines = cache(partial(_parse_lines, sample, context))
    delimiter = context.options.delimiter or _infer_delimiter(parse_lines, context)
    context.reading.delimiter = None if delimiter == NO_DELIMITER else delimiter
    lines = parse_lines(delimiter)
    if not lines:
        raise InvalidInput("The file is empty. Upload a table with rows of data.", "file")
    header = find_header(lines, context)
    body = [line for line in lines if line.number > header.skipped_line_count]
    names = _align_names(header.names, body, context)
    start = sum(map(len, sample[: header.skipped_line_count]))
    # At one byte a cell, a smaller file cannot exceed a limit, so its lines are not counted.
    may_exceed_limit = len(content) > min(limits.TABLE_CELLS, limits.ROWS * len(names))
    line_ends = [end for end in (b"\n", b"\r") if may_exceed_limit and end in content]
    check_size(max((content.count(end, start) for end in line_ends), default=0), len(names))
    float_indices = select_float_columns(body, len(names), len(content), context)
    cells = split_cells(content, start, delimiter, len(names), context, float_indices)
    return clean_rows([Column(*column) for column in zip(names, cells, strict=True)], context)


def _iterate_rows(lines: Iterable[bytes], delimiter: str, *, strict: bool = False) -> Any:
    text = (line.decode(errors="replace") for line in lines)
    if delimiter == WHITESPACE:
        text = (line.replace("\t", " ").strip() for line in text)
    return csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _parse_lines(sample: list[bytes], context: ReadContext, delimiter: str) -> list[Line]:
    def iterate_lines() -> Iterator[Line]:
        reader, number = _iterate_rows(sample, delimiter), 1
        with suppress(csv.Error):
            for row in reader:
                if any(cells := list(map(str.strip, row))):
                    yield Line(number, reader.line_num, cells)
                number = reader.line_num + 1

    comment_count = next((index for index, line in enumerate(sample) if line[:1] != b"#"), 0)
    # A few very long rows are as informative as many short ones.
    max_line_length = max(map(len, sample[:SAMPLE_ROW_COUNT]), default=1)
    row_count = min(max(MAX_PARSED_BYTES // max_line_length, MIN_PARSED_ROWS), SAMPLE_ROW_COUNT)
    row_count += min(comment_count, 1000) + (context.options.header or 0)
    return list(islice(iterate_lines(), row_count))


def _infer_delimiter(parse_lines: Callable[[str], list[Line]], context: ReadContext) -> str:
    unsplit_lines = parse_lines(NO_DELIMITER)
    expected_names = {name.casefold() for name in context.expected_types or ()}
    if unsplit_lines and (unsplit_lines[0].cells[0].casefold() in expected_names):
        return NO_DELIMITER
    lines = {delimiter: parse_lines(delimiter) for delimiter in DELIMITERS}
    best = max(lines, key=lambda delimiter: find_modal_width(lines[delimiter])[1])
    modal_count = find_modal_width(lines[best])[1]
    whitespace_lines = parse_lines(WHITESPACE)
    if _is_whitespace_delimited(whitespace_lines, lines[best], modal_count):
        context.add_note("Runs of spaces are read as the separator. `delimiter` overrides that.")
        return WHITESPACE
    # A comma in a title, or in a few cells of the only column, is not a delimiter.
    return best if modal_count * 10 > len(unsplit_lines) else NO_DELIMITER


def _is_whitespace_delimited(
    lines: list[Line], alternative_lines: list[Line], alternative_count: int
) -> bool:
    lines = [line for line in lines if not line.cells[0].startswith("#")]
    width, modal_count = find_modal_width(lines)
    rows = [line.cells for line in lines if len(line.cells) == width]
    if not modal_count:
        return False
    # R's header has no cell above the row names.
    if modal_count + (len(lines[0].cells) == width - 1) < 0.75 * len(lines):
        return False
    if alternative_count * 2 < modal_count:
        return width > 2 or any(map(is_number_like, rows[-1]))
    # Aligned numbers and then a tab, or numbers with decimal commas.
    alternative_body = alternative_lines[1:] or alternative_lines
    if all(re.search(r"\d {2,}[-\d]", line.cells[0]) for line in alternative_body):
        return True
    is_numeric = all(is_number_like(cell) and cell[-1].isdigit() for cell in rows[-1][:2])
    return is_numeric and modal_count > alternative_count


def _align_names(names: list[str], body: list[Line], context: ReadContext) -> list[str]:
    """One name for each cell of a row. The header may lack the first, or end with a delimiter."""
    width = find_modal_width(body)[0]
    if not body or width == 1 or any(names[width:]):
        return names
    if not any(any(line.cells[len(names) :]) for line in body):
        return (names + [""] * width)[:width]
    # R's row names are unique. Fractions are measurements, under a header that lacks another name.
    row_names = {
        line.cells[0] for line in body if not re.fullmatch(r"(-?\d*[.,]\d+)?", line.cells[0])
    }
    if width != len(names) + 1 or len(row_names) < len(body):
        return names
    context.add_note(
        "The header has one name fewer than the rows have cells, so the first cells are read as "
        f"row names, in '{make_column_name(0)}'. Add the missing name to override that."
    )
    return [make_column_name(0), *names]


def split_cells(
    content: bytes,
    start: int,
    delimiter: str,
    width: int,
    context: ReadContext,
    float_indices: Collection[int] = (),
) -> list[pa.ChunkedArray]:
    """The `width` columns of the rows from byte `start` on.

    They have strings, except those at `float_indices` if all of their cells qualify.
    """

    def handle_ragged_row(row: pyarrow.csv.InvalidRow) -> str:
        if _COMMENT.match(row.text):
            context.add_note("Lines that start with # are left out as comments.")
        return "error" if _is_data_row(row.text, delimiter) else "skip"

    has_quotes = content.find(b'"', start) >= 0
    body = pa.py_buffer(content)[start:]
    # Arrow cannot split on runs of whitespace, and reads a quote after a space as a literal.
    if delimiter == WHITESPACE or (has_quotes and f'{delimiter} "'.encode() in content):
        body = _normalize_spacing(content[start:], delimiter)
    names = [str(index) for index in range(width)]
    # Small blocks stay in the cache, but each costs an array for every column.
    block_size = max(BLOCK_BYTES, width * 4096)
    column_types = dict.fromkeys(names, pa.string())
    column_types |= {names[index]: pa.float64() for index in float_indices}
    try:
        columns: list[pa.ChunkedArray] = pyarrow.csv.read_csv(
            pa.BufferReader(body or b"\n"),
            pyarrow.csv.ReadOptions(column_names=names, block_size=block_size),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=has_quotes,
                invalid_row_handler=handle_ragged_row,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=column_types, null_values=[""], check_utf8=False
            ),
        ).columns
    except pa.ArrowInvalid:
        if float_indices:
            return split_cells(content, start, delimiter, width, context)
        _check_rows(content[start:], delimiter, width)
        message = f"A row is longer than {block_size >> 20} MB. Shorten or remove it."
        raise InvalidInput(message, "file") from None
    if not all(is_independent_of_spelling(columns[index]) for index in float_indices):
        return split_cells(content, start, delimiter, width, context)
    # Arrow reads all rows from an unclosed quote to the next quote as one cell.
    row_end_count = len(columns[0]) - 1 + content.endswith(b"\n")
    spans_lines = has_quotes and content.count(b"\n", start) > row_end_count
    text_columns = (column for column in columns if column.type == pa.string())
    if spans_lines and any(pc.any(pc.match_substring(text, "\n")).as_py() for text in text_columns):
        _check_rows(content[start:], delimiter, width)
    return columns


def _is_data_row(text: str, delimiter: str) -> bool:
    """For a ragged row: false for a comment, a blank row, a rule such as `====` or a code fence."""
    is_filler = re.fullmatch(r"[\s\x1a]*([-=_`]{3,}\s*)?", text.replace(delimiter, ""))
    return not is_filler and not _COMMENT.match(text)


def _normalize_spacing(body: bytes, delimiter: str) -> bytes:
    if delimiter == WHITESPACE and b'"' not in body:
        return b"\n".join(b" ".join(line.split()) for line in body.splitlines())
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n")
    writer.writerows(_iterate_rows(body.splitlines(keepends=True), delimiter))
    return text.getvalue().encode()


def _check_rows(body: bytes, delimiter: str, width: int) -> None:
    """Raise for the first ragged row or unclosed quote. Arrow's threads do not count rows."""
    row_number = 1
    try:
        for row in _iterate_rows(body.splitlines(keepends=True), delimiter, strict=True):
            if len(row) == width:
                row_number += 1
            elif _is_data_row(text := delimiter.join(row), delimiter):
                raise InvalidInput(
                    f"Data row {row_number} has {len(row)} cell(s), but the table has {width} "
                    f"column(s): '{text[:80]}'. Correct or remove that row, or set `header` or "
                    "`delimiter`.",
                    "file",
                )
    except csv.Error:
        raise InvalidInput(
            f"Data row {row_number} has a quote that is not closed at the end of its cell. "
            'Close it, and write a quote inside a cell as "".',
            "file",
        ) from None
