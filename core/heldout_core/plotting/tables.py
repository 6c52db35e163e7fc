"""Tables as CSV or Parquet."""

import csv
import io
import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from heldout_core.schema import Row

# Some locales also start a formula with the full-width forms.
_FORMULA_START = re.compile(r"\s*[=+@\-\uff1d\uff0b\uff20\uff0d]")
# A number, or signs without an operand, such as `+`, `--` and `+/-`.
_LITERAL = re.compile(r"[+-][\d.,]+([eE][+-]?\d+)?%?|[+-][+/-]*|.")


def to_csv(rows: Sequence[Row]) -> bytes:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    output = io.StringIO()
    writer = csv.writer(output)
    writer.writerow(map(_escape_formula, columns))
    writer.writerows([_format_cell(row.get(name)) for name in columns] for row in rows)
    return output.getvalue().encode()


def frame_to_csv(frame: pd.DataFrame) -> tuple[bytes, int]:
    """The CSV and its number of escaped cells. Arrow writes long tables many times as fast."""
    columns, escaped_count = [], sum(map(_is_formula, frame.columns))
    for _, column in frame.items():
        if column.dtype.kind == "O":
            codes, distinct = pd.factorize(column.astype("str"))
            values, codes = [*distinct.tolist(), None], codes % (len(distinct) + 1)
            escaped_count += int(np.array([*map(_is_formula, values)])[codes].sum())
            columns.append(pa.array(map(_escape_formula, values), pa.string()).take(codes))
        else:
            columns.append(pa.array(column))
    table = pa.table(columns, names=[*map(_escape_formula, frame.columns)])
    pyarrow.csv.write_csv(table, output := io.BytesIO())
    return output.getvalue(), escaped_count


def frame_to_parquet(frame: pd.DataFrame) -> bytes:
    """IDs from JSON can mix types, which a Parquet column cannot, so those become strings."""
    string_dtypes = {
        name: "str"
        for name, column in frame.items()
        if column.dtype == "object" and pd.api.types.infer_dtype(column) != "boolean"
    }
    return frame.astype(string_dtypes).to_parquet(index=False)


def _format_cell(cell: Any) -> Any:
    return json.dumps(cell) if isinstance(cell, list) else _escape_formula(cell)


def _is_formula(cell: Any) -> bool:
    return (
        isinstance(cell, str)
        and bool(_FORMULA_START.match(cell))
        and not _LITERAL.fullmatch(cell.strip())
    )


def _escape_formula(cell: Any) -> Any:
    """A leading apostrophe stops a spreadsheet from running a user's text as a formula."""
    return f"'{cell}" if _is_formula(cell) else cell
