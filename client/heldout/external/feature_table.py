"""A run's feature columns in a temporary Arrow file, which each fitting process maps."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from heldout.connection import Json
from heldout_core.arrays import Arrays, Ints, decode_json_array

CELLS_PER_CHUNK = 20_000_000


@dataclass(frozen=True)
class FeatureTable:
    path: Path
    column_names: list[str]
    object_columns: list[str]
    """Arrow restores these as `str`."""
    labels: list[str | int]
    """The user's label of each column."""

    @classmethod
    def save(cls, frame: pd.DataFrame, path: Path, labels: Json) -> Self:
        table = pa.Table.from_pandas(frame, preserve_index=False)
        with pa.ipc.new_file(str(path), table.schema) as writer:
            writer.write_table(table)
        return cls(
            path,
            list(frame.columns),
            [name for name in frame.columns if frame[name].dtype == object],
            [labels.get(name, name) for name in frame.columns],
        )

    def build_frame(self, rows: Arrays, chunk: slice = slice(None)) -> pd.DataFrame:
        """`rows` has `values`, or `indices` with any edits, as a job lists them."""
        if "values" in rows:
            return pd.DataFrame(rows["values"][chunk], columns=self.labels)
        table, indices = _open_table(self.path), rows["indices"][chunk]
        if "edits" in rows:
            edited_indices = _apply_edits(rows, chunk)
            columns = [
                table[name].take(edited_indices.get(name, indices)) for name in self.column_names
            ]
            table = pa.Table.from_arrays(columns, schema=table.schema)
        else:
            table = table.take(indices)
        frame: pd.DataFrame = table.to_pandas(use_threads=False)
        frame = frame.astype(dict.fromkeys(self.object_columns, object))
        return frame.set_axis(self.labels, axis="columns")

    def iterate_frames(self, rows: Arrays) -> Iterator[pd.DataFrame]:
        row_count = len(rows["values" if "values" in rows else "indices"])
        chunk_size = max(CELLS_PER_CHUNK // len(self.column_names), 1)
        for start in range(0, row_count, chunk_size):
            yield self.build_frame(rows, slice(start, start + chunk_size))


@lru_cache(maxsize=1)
def _open_table(path: Path) -> Any:
    return pa.ipc.open_file(pa.memory_map(str(path))).read_all()


def _apply_edits(rows: Arrays, chunk: slice) -> dict[str, Ints]:
    """Return for each edited column the rows that its cells come from."""
    indices, donors, edits = (rows[name][chunk] for name in ("indices", "donors", "edits"))
    edited_indices: dict[str, Ints] = {}
    for edit, names in enumerate(decode_json_array(rows["column_lists"])):
        for name in names:
            edited_indices[name] = np.where(
                edits == edit, donors, edited_indices.get(name, indices)
            )
    return edited_indices
