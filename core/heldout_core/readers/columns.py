"""A column as a format's reader returns it, before type inference."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, time
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from heldout_core import limits
from heldout_core.arrays import Mask
from heldout_core.errors import InvalidInput
from heldout_core.readers.table import ColumnType, DateOrder

TIMESTAMP = pa.timestamp("us")
_STRING_TYPES = (pa.string(), pa.large_string(), pa.string_view())


@dataclass(frozen=True)
class Column:
    name: str
    values: pa.ChunkedArray
    """Strings, a dictionary of strings, integers, float64 or timestamps."""
    is_native_number: pa.Array | None = None
    """Which string cells the file stores as numbers. The decimal mark does not apply to those."""
    declared_type: ColumnType | None = None
    date_order: DateOrder | None = None
    time_zone: str | None = None
    """The zone that the file declares for timestamps, which are in UTC in `values`."""
    is_string: bool = False
    """Whether the format has types, and the file stores every cell as a string."""
    is_declared_string: bool = False
    """Whether the file's schema gives the whole column a string type."""
    is_categorical: bool = False
    """Whether the column is a pandas Categorical or an Arrow dictionary."""
    is_duration: bool = False
    """Whether the file declares durations. Numbers in `values` are then seconds."""
    is_restored_index: bool = False
    """Whether this is a pandas index that the Parquet file has no named column for."""

    @classmethod
    def from_values(cls, name: str, values: Sequence[Any]) -> Self:
        """`values` are the Python objects of a workbook or of JSON, and may have mixed types."""
        value_types = set(map(type, values)) - {type(None)}
        if value_types == {float}:
            return cls(name, pa.chunked_array([values], pa.float64()))
        try:
            text = pa.chunked_array([[format_cell(value) for value in values]], pa.string())
        except UnicodeError:
            message = f"Column '{name}' has a string that is not Unicode. Save the file as UTF-8."
            raise InvalidInput(message, "file") from None
        is_native_number = None
        if float in value_types:
            is_native_number = pa.array([isinstance(value, float) for value in values])
        declared_type: ColumnType | None = "text" if value_types & {list, dict} else None
        return cls(name, text, is_native_number, declared_type, is_string=value_types == {str})

    @classmethod
    def from_cells(cls, name: str, cells: Sequence[Any] | pd.Series[Any]) -> Self:
        """`cells` are JSON values or a DataFrame's column."""
        if isinstance(cells, pd.Series) and cells.dtype != object:
            if isinstance(cells.dtype, pd.CategoricalDtype):
                return cls.from_cells(name, cells.astype(object).where(cells.notna(), None))
            array = pa.array(cells)
            return cls.from_arrow(
                name, pa.chunked_array(getattr(array, "chunks", [array]), array.type)
            )
        values = [cell.item() if isinstance(cell, np.generic) else cell for cell in cells]
        return cls.from_values(name, [None if value is pd.NA else value for value in values])

    @classmethod
    def from_arrow(cls, name: str, values: pa.ChunkedArray) -> Self:
        arrow_type = values.type
        if pa.types.is_dictionary(arrow_type):
            if arrow_type.value_type == pa.string():
                return cls(name, values, is_string=True, is_declared_string=True)
            return cls.from_arrow(name, values.cast(arrow_type.value_type))
        if pa.types.is_integer(arrow_type):
            return cls(name, values)
        if pa.types.is_floating(arrow_type):
            # Casting through strings keeps a float32 of 0.1 at 0.1.
            exact_values = values if arrow_type == pa.float64() else values.cast(pa.string())
            return cls(name, exact_values.cast(pa.float64()))
        if pa.types.is_timestamp(arrow_type) or pa.types.is_date(arrow_type):
            instants = values.cast(options=pc.CastOptions(TIMESTAMP, allow_time_truncate=True))
            return cls(name, instants, time_zone=getattr(arrow_type, "tz", None))
        if pa.types.is_duration(arrow_type):
            # A zero stays a timedelta and becomes "0:00:00", on which stored row hashes depend.
            seconds = [cell.total_seconds() if cell else cell for cell in values.to_pylist()]
            has_values = values.null_count < len(values)
            return replace(cls.from_values(name, seconds), is_duration=has_values)
        try:
            text = values.cast(pa.string())
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return cls.from_values(name, values.to_pylist())
        if pa.types.is_decimal(arrow_type):
            return cls(name, text, pa.repeat(True, len(text)))
        is_string = arrow_type in _STRING_TYPES
        return cls(name, text, is_string=is_string, is_declared_string=is_string)

    @property
    def is_text(self) -> bool:
        return bool(self.values.type == pa.string() or pa.types.is_dictionary(self.values.type))

    @property
    def is_integer(self) -> bool:
        return bool(pa.types.is_integer(self.values.type))

    def get_blank_mask(self) -> pa.ChunkedArray:
        if not self.is_text:
            return pc.is_null(self.values, nan_is_null=True)
        return pc.equal(pc.utf8_trim_whitespace(self.values.cast(pa.string())), "").fill_null(True)

    def select_rows(self, mask: pa.Array) -> Self:
        is_native = None if self.is_native_number is None else self.is_native_number.filter(mask)
        return replace(self, values=self.values.filter(mask), is_native_number=is_native)

    def to_text(self) -> pa.ChunkedArray:
        """The cells as strings, with native numbers in their shortest form."""
        if self.values.type == TIMESTAMP:
            text = self.values.cast(pa.string())
            return pc.replace_substring_regex(text, r"( 00:00:00)?\.0+$", "")
        if self.is_integer:
            return self.values.cast(pa.string())
        if not self.is_text:
            # The extra string makes `from_values` format the floats.
            return Column.from_values(self.name, [*self.values.to_pylist(), ""]).to_text()[:-1]
        if self.is_native_number is None:
            return self.values
        shortened = pc.replace_substring_regex(self.values, r"\.0$", "")
        return pc.if_else(self.is_native_number, shortened, self.values)


def format_cell(value: Any) -> str:
    if isinstance(value, str):
        return value
    if value is None or value != value:
        return ""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, datetime) and value.tzinfo is None and value.time() == time():
        return str(value.date())
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def make_column_name(index: int) -> str:
    return f"column {index + 1}"


def find_empty_rows(columns: list[Column]) -> Mask:
    is_empty = np.ones(len(columns[0].values) if columns else 0, dtype=bool)
    for column in columns:
        if not is_empty.any():
            break
        is_empty &= column.get_blank_mask().to_numpy()
    return is_empty


def drop_rows(columns: list[Column], is_dropped: Mask) -> list[Column]:
    if not is_dropped.any():
        return columns
    mask = pa.array(~is_dropped)
    return [column.select_rows(mask) for column in columns]


def check_size(row_count: int, column_count: int, max_cells: int | None = None) -> None:
    """Readers call this before they allocate the cells."""
    if column_count > limits.COLUMNS:
        raise InvalidInput(
            f"The table has {column_count:,} columns, and the limit is {limits.COLUMNS:,}. "
            "Upload fewer columns.",
            "file",
        )
    if row_count > limits.ROWS:
        raise InvalidInput(
            f"The table has {row_count:,} rows, and the limit is {limits.ROWS:,}. Upload a sample.",
            "file",
        )
    max_cells = max_cells or limits.TABLE_CELLS
    if row_count * column_count > max_cells:
        raise InvalidInput(
            f"The table spans {row_count:,} rows and {column_count:,} columns, and the limit for "
            f"this format is {max_cells:,} cells. Upload fewer rows or columns.",
            "file",
        )
