"""Finding the table in a text file or a sheet: its header, and the rows that are not data."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pyarrow.compute as pc

from heldout_core.arrays import Ints, Mask
from heldout_core.errors import InvalidInput
from heldout_core.readers.cells import DEFAULT_MISSING_MARKERS
from heldout_core.readers.columns import Column, drop_rows, find_empty_rows, make_column_name
from heldout_core.readers.dates import is_date_like
from heldout_core.readers.number_notation import is_number_like
from heldout_core.readers.options import ReadContext

SAMPLE_ROW_COUNT = 200
SAMPLE_COLUMN_COUNT = 100
_TOTAL = re.compile(r"(?i)(grand )?(totals?|sum|summe|gesamt|合计|总计):?")
_REMARK = re.compile(r"[^\W\d]{2}.*[\s:]|^#")


@dataclass(frozen=True)
class Line:
    """A non-empty row. Line numbers count from 1, and a quoted cell may span lines."""

    number: int
    last_number: int
    cells: list[str]

    @property
    def filled_count(self) -> int:
        return len(self.cells) - self.cells.count("")


@dataclass(frozen=True)
class Header:
    names: list[str]
    """An empty string for an unnamed column."""
    skipped_line_count: int
    """The number of lines before the data."""


def find_modal_width(lines: list[Line]) -> tuple[int, int]:
    """The most frequent cell count above one, and the number of rows that have it."""
    widths = Counter(len(line.cells) for line in reversed(lines) if len(line.cells) > 1)
    return widths.most_common(1)[0] if widths else (1, 0)


def find_header(lines: list[Line], context: ReadContext) -> Header:
    option = context.options.header
    if not isinstance(option, bool) and option is not None:
        if not (matches := [line for line in lines if line.number == option]):
            message = f"Line {option} is empty. Set `header` to the line of the column names."
            raise InvalidInput(message, "header")
        return _read_header(matches[0], context)
    if option is not False and (line := _find_expected_header(lines, context)):
        body = lines[lines.index(line) + 1 :]
        return _skip_units_row(_read_header(line, context), body, context)
    width, _ = find_modal_width(lines)
    lines = [
        line for line in lines if len(line.cells) == width or not line.cells[0].startswith("#")
    ] or lines
    start = _find_table_start(lines, width)
    if option is not False:
        start = _skip_titles(lines, start)
    first_line, score = lines[start], _score_header_row(lines, start)
    number = first_line.number
    if number > lines[0].number:
        context.add_note(f"What is above line {number} is left out. `header` overrides that.")
    if option is None and score == 0 and context.expected_types:
        option = not all(re.fullmatch(r"column \d+", name) for name in context.expected_types)
    if option or (option is None and score >= 0):
        if option is None and score == 0:
            context.add_note(f"Line {number} is read as column names. `header` overrides that.")
        return _skip_units_row(_read_header(first_line, context), lines[start + 1 :], context)
    if option is None:
        context.add_note(
            f"Line {number} looks like data, so the columns are named 'column 1', "
            "'column 2' and so on. `header` overrides that."
        )
    return Header([""] * width, number - 1)


def _read_header(line: Line, context: ReadContext) -> Header:
    context.reading.header = line.number
    return Header([line.cells[0].removeprefix("# "), *line.cells[1:]], line.last_number)


def _skip_units_row(header: Header, body: list[Line], context: ReadContext) -> Header:
    """A row such as `cm,kg,-` has text in the numeric columns and is blank in the others."""
    if len(body) < 2:
        return header
    cells = body[0].cells[:SAMPLE_COLUMN_COUNT]
    # In new rows, a word in a column of the model's categories is a value.
    types = context.expected_types or {}
    label_indices = {
        index
        for index, name in enumerate(header.names)
        if types.get(name, "number") not in ("number", "date")
    }
    candidates = [
        cell
        for index, cell in enumerate(cells)
        if index not in label_indices and _are_mostly_values(_get_column_cells(body[1:], index))
    ]
    units = [
        cell for cell in candidates if cell == "-" or cell.lower() not in DEFAULT_MISSING_MARKERS
    ]
    word_count = len(units) - units.count("-")
    has_other_cells = word_count != sum(cell not in ("", "-") for cell in cells)
    # One word beside one blank may be a typo, and a row of dashes to predict on keeps its position.
    is_units_row = len(units) > 1 or (len(units) == 1 and len(cells) > 2)
    if context.expected_types is not None:
        is_units_row = is_units_row and word_count > 0
    if not is_units_row or has_other_cells or any(map(_is_value, candidates)):
        return header
    context.add_warning(
        f"Line {body[0].number} is left out as units. Set `header` to a line to keep it."
    )
    return Header(header.names, body[0].last_number)


def _find_expected_header(lines: list[Line], context: ReadContext) -> Line | None:
    """The line that has the most names of `context.expected_types`, if any has one."""
    names = set(context.expected_types or ())
    # A numeric name such as 0 or 1 would also match data rows.
    folded_names = {name.casefold() for name in names if not is_number_like(name)}
    if not folded_names:
        return lines[0] if names and names <= set(lines[0].cells) else None
    match_counts = [
        len(folded_names & {cell.removeprefix("# ").casefold() for cell in line.cells})
        for line in lines
    ]
    return lines[match_counts.index(max(match_counts))] if any(match_counts) else None


def _find_table_start(lines: list[Line], width: int) -> int:
    """The index of the first row with about as many filled cells as the rows of this `width`."""
    max_filled = max((line.filled_count for line in lines if len(line.cells) == width), default=1)
    # One name may be missing, since pandas writes none for its index.
    min_filled = max(max_filled - 1, min(2, max_filled))
    start = next(index for index, line in enumerate(lines) if line.filled_count >= min_filled)
    # Preceding rows with empty cells can be data or a header, rather than a title.
    while start and _score_header_row(lines, start) <= 0:
        previous = lines[start - 1]
        has_number = any(map(is_number_like, previous.cells))
        if previous.filled_count < 2 and not (has_number and len(previous.cells) == width):
            break
        if _score_header_row(lines, start) == 0 and not has_number:
            break
        start -= 1
    return start


def _skip_titles(lines: list[Line], start: int) -> int:
    """In a narrow table, a title such as `Exported:,today` fills as many cells as the header."""
    for index in range(min(start + 10, len(lines) - 2), start, -1):
        previous, line, titles = lines[index - 1], lines[index], lines[start:index]
        is_separated = line.number > previous.last_number + 1 or previous.cells[0].startswith("# ")
        has_more_cells = line.filled_count > max(title.filled_count for title in titles)
        if not (is_separated or has_more_cells):
            continue
        body = lines[index + 1 :]
        is_name = [
            not _is_value(cell) and cell.lower() not in DEFAULT_MISSING_MARKERS
            for column_index, cell in enumerate(line.cells[:SAMPLE_COLUMN_COUNT])
            if _are_mostly_values(_get_column_cells(body, column_index))
        ]
        if not is_name or not all(is_name):
            continue
        if not any(_score_header_row([title, *body], 0) < 0 for title in titles[1:]):
            return index
    return start


def _score_header_row(lines: list[Line], index: int) -> int:
    """Positive if `lines[index]` resembles a header, negative if it resembles the data below it."""
    names = lines[index].cells[:SAMPLE_COLUMN_COUNT]
    body = [line for line in lines[index + 1 :] if line.cells != lines[index].cells]
    columns = [_get_column_cells(body, column_index) for column_index in range(len(names))]
    has_numeric_names = _are_numbers_names(names, columns)
    score = 0
    for name, cells in zip(names, columns, strict=True):
        if _is_value(name):
            if has_numeric_names:
                score += 1
            elif not cells or _are_mostly_values(cells) or name in cells:
                score -= 1
        elif name.lower() in DEFAULT_MISSING_MARKERS:
            if name.lower() in ("?", "na", "nan"):
                score -= 1
        elif _are_mostly_values(cells):
            # Weighted double, since the same header may have names such as 2023 and 2024.
            score += 2
        elif name in cells:
            score -= 1
        elif cells and len(set(cells)) <= len(cells) / 4:
            score += 1
    return score


def _are_numbers_names(names: list[str], columns: list[list[str]]) -> bool:
    """True for 0, 1, 2 and so on, or for years or wavelengths outside their columns' ranges."""
    pairs = [
        (_parse_number(name), cells)
        for name, cells in zip(names, columns, strict=True)
        if _is_value(name)
    ]
    numbers = [number for number, _ in pairs if number is not None]
    if not numbers:
        return len(pairs) > 2 and not any(is_date_like(cells[0]) for _, cells in pairs if cells)
    if len(numbers) < 2 or not any(columns):
        return False
    steps = {current - previous for previous, current in pairwise(numbers)}
    if steps == {1} and numbers[0] in (0, 1) and len(numbers) > 2 + numbers[0]:
        return True
    if min(steps) <= 0 <= max(steps):
        return False
    is_out_of_range = []
    for number, cells in pairs:
        if number is None:
            return False
        values = [value for cell in cells if (value := _parse_number(cell)) is not None]
        # An empty column, such as that of the latest year, is no evidence either way.
        if len(values) > 1:
            margin = 5 * (max(values) - min(values))
            is_out_of_range.append(not min(values) - margin <= number <= max(values) + margin)
    return len(is_out_of_range) > 1 and all(is_out_of_range)


def _get_column_cells(lines: list[Line], index: int) -> list[str]:
    """The non-missing cells of the column at `index`."""
    cells = (line.cells[index] for line in lines if index < len(line.cells))
    return [cell for cell in cells if cell.lower() not in DEFAULT_MISSING_MARKERS]


def _is_value(cell: str) -> bool:
    """Whether `cell` is a number or a date."""
    return is_number_like(cell) or is_date_like(cell)


def _are_mostly_values(cells: list[str]) -> bool:
    sample = cells[:20]
    return sum(map(_is_value, sample)) > len(sample) / 2


def _parse_number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return None


def clean_rows(columns: list[Column], context: ReadContext) -> list[Column]:
    """Drop unnamed empty columns, repeated headers, footers, and empty rows at the end.

    Other empty rows are kept, so that the rows after them keep their numbers.
    """
    if context.expected_types is None:
        keep_mask = [
            bool(column.name) or not pc.all(column.get_blank_mask()).as_py() for column in columns
        ]
    else:
        # In a file without names, an empty column may be one of the model's features.
        keep_mask = [bool(column.name) or context.reading.header is None for column in columns]
    is_repeat = _find_repeated_headers(columns)
    columns = [
        replace(column, name=column.name or make_column_name(index))
        for index, column in enumerate(columns)
        if keep_mask[index]
    ]
    if is_repeat.any():
        context.add_note(
            f"The header comes again {is_repeat.sum()} time(s). Those rows are left out."
        )
    if not (columns := drop_rows(columns, is_repeat)):
        return columns
    is_empty = find_empty_rows(columns)
    filled_indices = _drop_footer(columns, np.flatnonzero(~is_empty), context)
    return drop_rows(columns, np.arange(len(is_empty)) > filled_indices.max(initial=-1))


def _find_repeated_headers(columns: list[Column]) -> Mask:
    """A mask of the rows that equal the header, as in concatenated files."""
    named_columns = [column for column in columns if column.name]
    is_repeat = np.full(len(columns[0].values), len(named_columns) > 1)
    for column in named_columns:
        # Where the names are numbers, a row of data may equal them.
        if not column.is_text or column.name.isdigit():
            return np.zeros_like(is_repeat)
        is_repeat &= pc.equal(column.values, column.name).fill_null(False).to_numpy()
        if not is_repeat.any():
            break
    return is_repeat


def _drop_footer(columns: list[Column], row_indices: Ints, context: ReadContext) -> Ints:
    """Return `row_indices` without the totals and remarks at their end."""
    first_column, end = columns[0], len(row_indices)
    allows_remarks = not _can_predict_from_column(first_column.name, context)
    while end > max(len(row_indices) - 5, 2) and first_column.is_text:
        row = int(row_indices[end - 1])
        label = (first_column.values[row].as_py() or "").strip()
        is_only_cell = len(columns) > 2 and all(_is_blank(column, row) for column in columns[1:])
        is_remark = allows_remarks and is_only_cell and _REMARK.search(label)
        if not (is_remark or _TOTAL.fullmatch(label)):
            break
        if pc.sum(pc.equal(first_column.values, label)).as_py() > 1:
            break
        context.add_warning(
            f"The row '{label[:60]}' at the end is left out as a footer. If it is data, move it up."
        )
        end -= 1
    return row_indices[:end]


def _can_predict_from_column(name: str, context: ReadContext) -> bool:
    """Whether a row to predict on may plausibly have words in column `name` and no other cell."""
    types = {key.casefold(): value for key, value in (context.expected_types or {}).items()}
    column_type = types.get(name.casefold())
    return column_type == "text" or (column_type == "category" and len(types) <= 2)


def _is_blank(column: Column, row: int) -> bool:
    return bool(replace(column, values=column.values[row : row + 1]).get_blank_mask()[0].as_py())
