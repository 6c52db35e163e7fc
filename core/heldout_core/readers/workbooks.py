"""Reading Excel workbooks."""

import io
import re
import zipfile
from typing import Any

import numpy as np
from python_calamine import CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

from heldout_core import limits
from heldout_core.errors import InvalidInput, suggest_choice
from heldout_core.readers.archives import (
    check_unpacked_size,
    read_zip_member,
    translate_parser_errors,
)
from heldout_core.readers.columns import Column, check_size, format_cell
from heldout_core.readers.layout import SAMPLE_ROW_COUNT, Line, clean_rows, find_header
from heldout_core.readers.options import ReadContext

_FILLED_CELL = re.compile(rb"""c\s(?:[^<>]*?\s)??r=["']([A-Za-z]+)(\d+)[^<>]*+(?<!/)>""")
_MAX_EXACT_INTEGER = 2**53


def read_workbook(content: bytes, archive: zipfile.ZipFile, context: ReadContext) -> list[Column]:
    with translate_parser_errors("workbook"):
        _check_sheet_sizes(archive)
        with CalamineWorkbook.from_filelike(io.BytesIO(content)) as workbook:
            rows = _read_selected_sheet(workbook, context)
    lines = []
    for number, row in enumerate(rows, 1):
        if row.count(None) == len(row):
            continue
        if any(cells := [format_cell(_convert_cell(cell)).strip() for cell in row]):
            lines.append(Line(number, number, cells))
        if len(lines) >= SAMPLE_ROW_COUNT + (context.options.header or 0):
            break
    if not lines:
        raise InvalidInput(f"Sheet '{context.reading.sheet}' is empty. Add rows of data.", "file")
    header = find_header(lines, context)
    body = rows[header.skipped_line_count :]
    columns = [
        Column.from_values(name, [_convert_cell(row[index]) for row in body])
        for index, name in enumerate(header.names)
    ]
    return clean_rows(columns, context)


def _read_selected_sheet(workbook: CalamineWorkbook, context: ReadContext) -> list[list[Any]]:
    sheets = [sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    names = [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
    if (requested := context.options.sheet) is not None:
        names = [sheet.name for sheet in sheets if sheet.name.casefold() == requested.casefold()]
        if not names:
            suggestion = suggest_choice(requested, (sheet.name for sheet in sheets))
            raise InvalidInput(f"The workbook has no sheet '{requested}'. {suggestion}", "sheet")
    largest_sheet, largest_size, table_sheet_names = None, (False, -1), []
    for name in names:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
        size = (sheet.height > 1 and sheet.width > 1, sheet.height * sheet.width)
        if size[0]:
            table_sheet_names.append(name)
        if size > largest_size:
            largest_sheet, largest_size = sheet, size
    if largest_sheet is None:
        raise InvalidInput("The workbook has no visible worksheet. Set `sheet` to a name.", "file")
    if len(table_sheet_names) > 1:
        quoted_names = ", ".join(f"'{name}'" for name in table_sheet_names)
        context.add_note(
            f"Of the sheets {quoted_names}, '{largest_sheet.name}' is the largest. "
            "`sheet` chooses another."
        )
    context.reading.sheet = largest_sheet.name
    return largest_sheet.to_python(skip_empty_area=False, preserve_errors=True, empty_as_none=True)


def _convert_cell(cell: Any) -> Any:
    """Excel stores every number as a float, but displays integers without a decimal point."""
    if isinstance(cell, float):
        return int(cell) if cell.is_integer() and abs(cell) <= _MAX_EXACT_INTEGER else cell
    return cell.value if isinstance(cell, CellError) else cell


def _check_sheet_sizes(archive: zipfile.ZipFile) -> None:
    """calamine allocates the rectangle around a sheet's cells, and a string for each use of one."""
    xml_names = [name for name in archive.namelist() if name.lower().endswith(".xml")]
    string_lengths = np.zeros(1, dtype=np.int64)
    for name in xml_names:
        if name.lower().endswith("sharedstrings.xml"):
            matches = re.finditer(rb"[<:]si[\s/>]", read_zip_member(archive, name))
            starts = [match.start() for match in matches]
            string_lengths = np.diff([*starts, archive.getinfo(name).file_size, 0]).clip(0)
    for name in xml_names:
        xml = read_zip_member(archive, name)
        if b"sheetData" not in xml:
            continue
        height, cell_count, column_letters = 0, 0, set()
        for match in _FILLED_CELL.finditer(xml):
            column_letters.add(match[1])
            height, cell_count = max(height, int(match[2])), cell_count + 1
        width = 0
        for letter in max(column_letters, key=lambda text: (len(text), text), default=b"").upper():
            width = width * 26 + letter - ord("A") + 1
        check_size(height, width, limits.SHEET_CELLS)
        if string_lengths.max() * cell_count > limits.UNPACKED_BYTES:
            string_indices = re.findall(rb"""t=["']s["'][^<>]*>\s*<[\w:]*v>(\d+)""", xml)
            lengths = string_lengths.take(np.array(string_indices, dtype=np.int64), mode="clip")
            check_unpacked_size(int(lengths.sum()))
