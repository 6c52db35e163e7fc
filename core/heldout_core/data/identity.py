"""Recognizing a table and its rows again, in any format and order, and after edits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from heldout_core.arrays import Ints, find_unique
from heldout_core.data.hashing import (
    BLOCK_CELLS,
    Hashes,
    encode_cells,
    fill_cell_hashes,
    hash_cells,
    hash_rows,
    is_in,
    mix_bits,
)
from heldout_core.data.identifiers import is_unique_key
from heldout_core.parallel import split_into_blocks

MAX_COMPARED_COLUMNS, MAX_INSPECTED_CELLS = 100, 5000


@dataclass(frozen=True)
class TableIdentity:
    fingerprint: int
    """Equal for tables with the same rows, whatever the order and the names of their columns."""
    rows: Hashes
    """One for each row, all different."""
    samples: list[int]
    """The lowest row hashes, which tables with many rows in common share. Empty for a table of
    mostly repeated rows, such as a short survey, which an unrelated table could share."""
    columns: Sequence[str] = ()
    """A hash of each column whose values no other table would have by chance."""


def identify_table(frame: pd.DataFrame, sample_count: int) -> TableIdentity:
    value_hashes, column_weighted_hashes = np.zeros((2, len(frame)), dtype=np.uint64)
    column_hashes: list[str] = []
    hashes, blocks = np.empty_like(value_hashes), split_into_blocks(len(frame), BLOCK_CELLS)
    for _, column in frame.items():
        fill_cell_hashes(hashes, column, loose=True)
        if len(column_hashes) < MAX_COMPARED_COLUMNS and _is_distinctive(column):
            column_hashes.append(f"{hashes.sum():016x}")
        # The sum over a column's cells identifies it, so its name is not needed.
        weight = hashes.sum() | np.uint64(1)
        for rows in blocks:
            value_hashes[rows] += hashes[rows]
            column_weighted_hashes[rows] += hashes[rows] * weight
    sorted_hashes = find_unique(value_hashes)
    lowest_hashes = (
        sorted_hashes[:sample_count] if 2 * len(sorted_hashes) > len(frame) else sorted_hashes[:0]
    )
    return TableIdentity(
        int(mix_bits(column_weighted_hashes).sum().view(np.int64)),
        value_hashes
        if len(sorted_hashes) == len(frame)
        else _make_unique(value_hashes, column_weighted_hashes),
        lowest_hashes.view(np.int64).tolist(),
        column_hashes,
    )


def _is_distinctive(column: pd.Series[Any]) -> bool:
    """False for nearly constant columns, dates, and uniform grids such as row numbers."""
    if column.dtype.kind == "M":
        return False
    cells = column.array[:MAX_INSPECTED_CELLS]
    if is_number := column.dtype.kind == "f":
        numbers = np.asarray(cells)
        values, counts = np.unique(numbers[~np.isnan(numbers)], return_counts=True)
    else:
        counts = cells.value_counts().to_numpy()
    if len(counts) < 3:
        return False
    if not is_number or len(counts) < 20:
        return bool(len(column) >= 100 and counts.max() > 1.2 * counts.min() + 1)
    steps = np.diff(values)
    return not (counts.max() <= counts.min() + 1 and np.allclose(steps, steps[0]))


def _make_unique(hashes: Hashes, tiebreak: NDArray[Any] | None = None) -> Hashes:
    """Offset each repeat of a hash by its occurrence index, ordered by `tiebreak`."""
    order = np.lexsort([hashes] if tiebreak is None else [tiebreak, hashes])
    occurrence_indices = np.empty(len(hashes), dtype=np.uint64)
    occurrence_indices[order] = np.arange(len(hashes)) - hashes[order].searchsorted(hashes[order])
    return hashes + occurrence_indices * np.uint64(0x9E3779B97F4A7C15)


def inherit_row_ids(rows: Hashes, parent_row_ids: Hashes, parent_indices: Ints) -> Hashes:
    """Each row's id in `parent_row_ids`, or its id in `rows` if its parent index is -1."""
    return _make_unique(
        np.where(parent_indices >= 0, np.append(parent_row_ids, rows[:1])[parent_indices], rows),
        parent_indices < 0,
    )


def apply_row_aliases(rows: Hashes, old_ids: Hashes, new_ids: Hashes) -> Hashes:
    return (
        inherit_row_ids(rows, new_ids, pd.Index(old_ids).get_indexer(pd.Index(rows)))
        if len(old_ids)
        else rows
    )


def match_parent_rows(edited: pd.DataFrame, parent: pd.DataFrame) -> Ints:
    """For each row of an edited table, its index in the parent, or -1 for a new row.

    Rows match if they agree in the columns that kept their values, in an ID, or in all but one.
    """
    unchanged_columns = [
        name
        for name in edited
        if name in parent.columns and _have_similar_values(edited[name], parent[name])
    ]
    parent_indices = np.full(len(edited), -1)
    if not unchanged_columns:
        return parent_indices

    def match_remaining_rows(edited_hashes: Hashes, parent_hashes: Hashes) -> None:
        unmatched_rows = np.flatnonzero(parent_indices < 0)
        unmatched_parent_rows = np.flatnonzero(
            np.bincount(parent_indices[parent_indices >= 0], minlength=len(parent)) == 0
        )
        matches = pd.Index(_make_unique(parent_hashes[unmatched_parent_rows])).get_indexer(
            pd.Index(_make_unique(edited_hashes[unmatched_rows]))
        )
        parent_indices[unmatched_rows[matches >= 0]] = unmatched_parent_rows[matches[matches >= 0]]

    row_hashes = (
        hash_rows(edited[unchanged_columns], loose=True),
        hash_rows(parent[unchanged_columns], loose=True),
    )
    match_remaining_rows(*row_hashes)
    cell_hashes = (
        hash_cells(frame[unchanged_columns[:MAX_COMPARED_COLUMNS]], loose=True)
        for frame in (edited, parent)
    )
    for name, edited_hashes, parent_hashes in zip(unchanged_columns, *cell_hashes, strict=False):
        if np.count_nonzero(parent_indices >= 0) == min(len(edited), len(parent)):
            break
        if is_unique_key(parent[name]):
            match_remaining_rows(edited_hashes, parent_hashes)
        if len(unchanged_columns) > 2:
            match_remaining_rows(row_hashes[0] - edited_hashes, row_hashes[1] - parent_hashes)
    return parent_indices


def _have_similar_values(edited: pd.Series[float], parent: pd.Series[float]) -> bool:
    edited_hashes, parent_hashes = (
        encode_cells(edited, loose=True),
        encode_cells(parent, loose=True),
    )
    return bool(
        max(is_in(edited_hashes, parent_hashes).mean(), is_in(parent_hashes, edited_hashes).mean())
        >= 0.5
    )
