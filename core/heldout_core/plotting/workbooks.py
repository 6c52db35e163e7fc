"""Tables as xlsx workbooks."""

import io
from itertools import chain
from typing import Any

import pandas as pd
import xlsxwriter

from heldout_core.errors import InvalidInput

# Excel's limits. The header takes one row.
MAX_ROWS, MAX_COLUMNS, MAX_CELL_LENGTH = 1_048_575, 16_384, 32_767
MAX_INTEGER = 10**15 - 1
_OPTIONS = {
    "constant_memory": True,
    "default_date_format": "yyyy-mm-dd hh:mm:ss",
    "nan_inf_to_errors": True,
}


class _ExactFloat(float):
    """XlsxWriter formats numbers with 16 digits, and a float needs up to 17."""

    def __format__(self, format_spec: str) -> str:
        return repr(float(self))


def frame_to_xlsx(frame: pd.DataFrame) -> bytes:
    if len(frame) > MAX_ROWS or frame.shape[1] > MAX_COLUMNS:
        raise InvalidInput(
            f"format='xlsx' allows {MAX_ROWS:,} rows and {MAX_COLUMNS:,} columns, but the table "
            f"has {len(frame):,} and {frame.shape[1]:,}. Use format='parquet'.",
            "format",
        )
    with xlsxwriter.Workbook(output := io.BytesIO(), _OPTIONS) as workbook:
        sheet = workbook.add_worksheet()
        rows = chain([tuple(frame.columns)], frame.itertuples(index=False, name=None))
        for row_index, row in enumerate(rows):
            for column_index, value in enumerate(row):
                _write_cell(sheet, row_index, column_index, value)
    return output.getvalue()


def _write_cell(sheet: Any, row_index: int, column_index: int, value: Any) -> None:
    if isinstance(value, str) or (isinstance(value, int) and abs(value) > MAX_INTEGER):
        if len(text := str(value)) > MAX_CELL_LENGTH:
            raise InvalidInput(
                f"format='xlsx' allows {MAX_CELL_LENGTH:,} characters in a cell, but column "
                f"{column_index + 1} has {len(text):,}. Use format='parquet'.",
                "format",
            )
        # `write` would turn some strings into formulas or links.
        sheet.write_string(row_index, column_index, text)
    elif not pd.isna(value):
        sheet.write(row_index, column_index, _ExactFloat(value) if type(value) is float else value)
