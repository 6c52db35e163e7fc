"""A parsed table: typed columns, and how the file wrote their cells."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from heldout_core.arrays import Floats, Ints, Mask
from heldout_core.errors import InvalidInput, suggest_choice
from heldout_core.readers.column_format import ColumnFormat

ColumnType = Literal["number", "category", "boolean", "date", "text", "image"]
DateOrder = Literal["dmy", "mdy", "ymd"]


@dataclass(frozen=True)
class Table:
    """Numbers are float64, dates datetime64[us] without a zone, and the other types are `str`.

    Images are Arrow binary values from `image_files.normalize_image`, and are never missing.
    A missing cell is null. The index counts the non-empty data rows from 0. A time that has a zone
    is stored in UTC, so that ordering and row hashes depend on the instant alone.
    """

    frame: pd.DataFrame
    types: dict[str, ColumnType]
    spellings: dict[str, list[str]] = field(default_factory=dict)
    """By low-cardinality number column, each value as the file writes it, such as `1.0`."""
    date_orders: dict[str, DateOrder] = field(default_factory=dict)
    """By column of dates such as 01/02/2024, the order that parsed them."""
    marks: dict[str, Any] = field(default_factory=dict)
    """The upload's `missing` and `decimal` options."""
    string_columns: list[str] = field(default_factory=list)
    """The columns that the file stores as strings, even if they parse as numbers."""
    time_zones: dict[str, str | None] | None = None
    """The date columns that have zones, each with the zone's name if the file declares one.
    None for a table of format 1, which did not record zones."""
    utc_offsets: Floats | None = None
    """(columns of `time_zones`, data rows), in seconds. NaN for a time without a zone."""
    code_columns: list[str] = field(default_factory=list)
    """The columns that parse as numbers but are categories, by declaration or by leading zeros."""
    formats: dict[str, ColumnFormat] = field(default_factory=dict)
    """By column, the parsing decisions that differ from the defaults."""
    source_cells: pd.DataFrame = field(default_factory=pd.DataFrame)
    """The text of the cells that may have another value in a test data set, such as `NA` or
    `2.500`. Null where the value in `frame` suffices. Other columns are absent."""
    exactly_spelled_columns: list[str] = field(default_factory=list)
    """The number columns whose text follows from `spellings` and `source_cells`."""
    reading: dict[str, Any] = field(default_factory=dict)
    """The file's `format` and `delimiter`, which are evidence of its number notation."""
    identity_cells: pd.DataFrame = field(default_factory=pd.DataFrame)
    """The columns that format 1 parsed to other values, with those values. For an image column,
    the digests of the files."""
    original_cells: pd.DataFrame = field(default_factory=pd.DataFrame)
    """The columns of a Parquet file that parsing changed, as the file has them."""
    restored_index_columns: list[str] = field(default_factory=list)
    """The columns from a pandas index that format 1 did not read."""
    empty_rows: Ints | None = None
    """The indices that the dropped empty rows had among the file's data rows."""
    warnings: list[str] = field(default_factory=list)
    """For new rows: the values that were replaced."""
    duplicate_groups: Ints | None = None
    """With an image column, each data row's group of near-duplicates, found at upload."""

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> Self:
        """`frame` must already have the dtypes of a `Table`."""
        types: dict[str, ColumnType] = {"f": "number", "M": "date"}
        return cls(
            frame, {str(name): types.get(frame[name].dtype.kind, "category") for name in frame}
        )

    @cached_property
    def image_column(self) -> str | None:
        """A table has at most one."""
        return next((name for name, kind in self.types.items() if kind == "image"), None)

    @cached_property
    def numbers(self) -> dict[str, Floats]:
        """Views of the number columns. On a wide table, selecting each one repeatedly is slow."""
        return {
            str(name): column.to_numpy()
            for name, column in self.frame.items()
            if column.dtype.kind == "f"
        }

    def get_cells(self, name: str) -> Any:
        return self.numbers[name] if name in self.numbers else self.frame[name]

    def get_columns(self) -> dict[str, Any]:
        return {name: self.get_cells(name) for name in self.frame.columns.tolist()}

    def count_missing(self, name: str) -> int:
        return int(np.count_nonzero(pd.isna(self.get_cells(name))))

    def drop_column(self, name: str) -> Self:
        """For a column of numbers or strings."""
        return replace(
            self,
            frame=self.frame.drop(columns=name),
            types={other: kind for other, kind in self.types.items() if other != name},
            code_columns=[other for other in self.code_columns if other != name],
            formats={other: value for other, value in self.formats.items() if other != name},
            source_cells=self.source_cells.drop(columns=name, errors="ignore"),
        )

    def drop_rows(self, is_dropped: Mask) -> Self:
        """The other rows are indexed from 0 again, and keep their row numbers."""

        def filter_frame(frame: pd.DataFrame) -> pd.DataFrame:
            return frame if frame.empty else frame[~is_dropped].reset_index(drop=True)

        dropped_rows = self.get_row_numbers(np.flatnonzero(is_dropped)) - 1
        if self.empty_rows is not None:
            dropped_rows = np.union1d(self.empty_rows, dropped_rows)
        return replace(
            self,
            frame=filter_frame(self.frame),
            source_cells=filter_frame(self.source_cells),
            identity_cells=filter_frame(self.identity_cells),
            original_cells=filter_frame(self.original_cells),
            utc_offsets=None if self.utc_offsets is None else self.utc_offsets[:, ~is_dropped],
            empty_rows=dropped_rows,
        )

    def find_column(self, name: str, field_path: str) -> str:
        """The column with this `name`, or else the only case-insensitive match."""
        if name in self.types:
            return name
        matches = [column for column in self.types if column.casefold() == name.strip().casefold()]
        if len(matches) == 1:
            return matches[0]
        raise InvalidInput(
            f"The data has no column '{name}'. {suggest_choice(name, self.types)}", field_path
        )

    def get_model_options(self) -> dict[str, Any]:
        """The `marks` that also apply to new rows. `formats` has the decimal marks, if any."""
        names = ["missing"] if self.formats else ["missing", "decimal"]
        return {name: self.marks[name] for name in names if name in self.marks}

    def get_row_numbers(self, indices: Any) -> Ints:
        """The rows' numbers in the file: from 1, and counting empty rows."""
        if self.empty_rows is None:
            return np.asarray(indices) + 1
        filled_counts = self.empty_rows - np.arange(len(self.empty_rows))
        return np.asarray(indices + filled_counts.searchsorted(indices, side="right") + 1)

    def find_rows(self, row_numbers: Any) -> Ints:
        """The inverse of `get_row_numbers`."""
        indices = np.asarray(row_numbers) - 1
        if self.empty_rows is None:
            return indices
        return np.asarray(indices - self.empty_rows.searchsorted(indices))

    def is_text_in_format_1(self, name: str) -> bool:
        return name in self.identity_cells and self.identity_cells[name].dtype == "str"

    def get_utc_offsets(self, name: str) -> Floats:
        """For the rows of `frame`, which may be a subset of the data rows."""
        if self.utc_offsets is None or name not in (names := [*(self.time_zones or ())]):
            return np.full(len(self.frame), np.nan)
        return np.asarray(self.utc_offsets[names.index(name), self.frame.index], dtype=float)

    def format_cells(self, name: str, cells: Any) -> list[str]:
        """Format `cells` of the column `name` as the file writes them."""
        if self.types[name] != "number":
            return [str(cell) for cell in cells]
        spellings = {float(text): text for text in self.spellings.get(name, ())}
        return [spellings.get(cell) or np.format_float_positional(cell, trim="-") for cell in cells]

    def convert_codes(self, names: Iterable[str | None]) -> Self:
        """Convert those of `names` that are `code_columns` to numbers, and keep their spellings."""
        names_to_convert = [
            name
            for name in {*names} & {*self.code_columns}
            if name and self.types[name] != "number"
        ]
        if not names_to_convert:
            return self
        frame, types, spellings = self.frame.copy(deep=False), {**self.types}, {**self.spellings}
        for name in names_to_convert:
            # Of several spellings of a number, `format_cells` uses the last: the most frequent.
            spellings[name] = frame[name].value_counts().index.tolist()[::-1]
            frame[name], types[name] = frame[name].astype(float), "number"
        return replace(self, frame=frame, types=types, spellings=spellings)

    def match_codes(self, name: str, cells: "pd.Series[str]") -> "pd.Series[str]":
        """Spell `cells` from another table as the code column `name` does: `7` becomes `007`."""
        codes = self.frame[name].dropna().drop_duplicates()
        spellings = dict(zip(codes.astype(float), codes, strict=True))
        respelled = pd.to_numeric(cells, errors="coerce").map(spellings).astype("str")
        return cells.where(cells.isin(codes) | respelled.isna(), respelled)

    def build_identity_frame(self) -> pd.DataFrame:
        """The cells to hash, with codes as numbers.

        Hashes depend on values and dtypes, and ledgers store them. So columns keep those of
        format 1, and a CSV copy, which cannot declare a category, has the same hashes. An image
        is identified by its file's content alone, so it stays sealed under a new name or label.
        """
        if self.image_column:
            return self.identity_cells.loc[self.frame.index, [self.image_column]]
        frame = self.convert_codes(self.code_columns).frame.copy(deep=False)
        for name, cells in self.identity_cells.items():
            frame[name] = cells
        return frame.drop(columns=self.restored_index_columns)
