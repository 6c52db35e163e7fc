"""Distinguishing duplicated rows from rows that are equal by chance."""

from itertools import islice

import numpy as np
import pandas as pd

from heldout_core.arrays import Ints, find_unique
from heldout_core.data.hashing import Hashes, hash_cells, hash_rows
from heldout_core.data.identifiers import find_fractional_columns, is_unique_key

MAX_COMPARED_COLUMNS = 200
LEADING_COLUMN_COUNT, UNIQUENESS_SAMPLE_SIZE = 4, 5000
MAX_UNIQUE_COLUMNS, MIN_DISTINCT_VALUES = 2, 20


def select_content_columns(frame: pd.DataFrame, ignored_columns: set[str]) -> pd.DataFrame:
    """Return the columns in which duplicates are equal: all except the row identifiers."""
    fractional_columns = find_fractional_columns(frame)
    names = [name for name in frame.columns.tolist() if name not in ignored_columns]
    content_columns = [
        name for name in names if name in fractional_columns or not is_unique_key(frame[name])
    ]
    # If only the target remained, all rows of a class would be duplicates.
    return frame[content_columns] if len(content_columns) > 1 else frame


def drop_unique_columns(
    frame: pd.DataFrame, strata: Ints, protected_columns: set[str]
) -> pd.DataFrame:
    """Drop up to `MAX_UNIQUE_COLUMNS` unique columns, such as a load time, that mask duplicates."""
    if frame.shape[1] > MAX_COMPARED_COLUMNS:
        return frame
    row_count, sample = len(frame), frame.iloc[:UNIQUENESS_SAMPLE_SIZE]
    unique_names = (
        name
        for name in frame
        if name not in protected_columns and sample[name].is_unique and frame[name].is_unique
    )
    if (
        not 0
        < len(unique_columns := list(islice(unique_names, MAX_UNIQUE_COLUMNS + 1)))
        <= MAX_UNIQUE_COLUMNS
    ):
        return frame
    reduced_frame = frame.drop(columns=unique_columns)
    groups = group_equal_rows(reduced_frame)
    # Rows of low-cardinality columns are equal by chance, and only the unique column separates
    # them.
    if (
        groups.max() + 1 == row_count
        or sum(reduced_frame[name].nunique() >= MIN_DISTINCT_VALUES for name in reduced_frame) < 2
    ):
        return frame
    return (
        reduced_frame
        if find_true_duplicates(reduced_frame, groups, strata).max() + 1 < row_count
        else frame
    )


def group_equal_rows(frame: pd.DataFrame) -> Ints:
    """Return a group index from 0 for each row. Equal rows have the same index."""
    # A few measurements usually tell all rows apart, and the other columns need no hashing then.
    leading_columns = frame.iloc[:, :LEADING_COLUMN_COUNT]
    if frame.shape[1] > 2 * LEADING_COLUMN_COUNT and all(
        len(find_unique(hash_rows(rows))) == len(rows)
        for rows in (leading_columns.iloc[:UNIQUENESS_SAMPLE_SIZE], leading_columns)
    ):
        return np.arange(len(frame))
    return pd.factorize(hash_rows(frame))[0]


def find_true_duplicates(frame: pd.DataFrame, groups: Ints, strata: Ints) -> Ints:
    """Return `groups`, with the groups that are equal by chance split into single rows."""
    row_indices = np.arange(len(groups))
    if _has_repeats_after_shuffling(frame, groups) or _has_many_near_duplicates(frame, groups):
        return row_indices
    # A row that is far more frequent than the others of its class is a modal value, such as all
    # zeros. Assigning all its occurrences to one part would distort the split.
    sizes = pd.Series(np.bincount(groups))
    median_sizes = sizes.groupby(strata[np.unique(groups, return_index=True)[1]]).transform(
        "median"
    )
    is_common = ((sizes > 10 * median_sizes) & (sizes > 0.02 * len(groups))).to_numpy()
    return pd.factorize(np.where(is_common[groups], -1 - row_indices, groups))[0]


def _has_repeats_after_shuffling(frame: pd.DataFrame, groups: Ints) -> bool:
    """Whether most repeats remain after permuting each column, as chance repeats do."""
    generator = np.random.default_rng(0)
    shuffled_hashes: Hashes = np.zeros(len(frame), dtype=np.uint64)
    for hashes in hash_cells(frame[sorted(frame.columns)]):
        shuffled_hashes += generator.permutation(hashes)
    return bool(len(frame) - len(pd.unique(shuffled_hashes)) > (len(frame) - groups.max() - 1) / 2)


def _has_many_near_duplicates(frame: pd.DataFrame, groups: Ints) -> bool:
    """Whether repeated rows often have neighbours that differ in one column.

    That indicates chance repeats among correlated columns, which a permutation does not preserve.
    """
    _, first_indices, sizes = np.unique(groups, return_index=True, return_counts=True)
    # A few repeats are inconclusive, and grouping them does not distort the split.
    if frame.shape[1] > MAX_COMPARED_COLUMNS or len(first_indices) > 0.8 * len(frame):
        return False
    distinct_rows = frame.iloc[first_indices]
    row_hashes = hash_rows(distinct_rows)
    neighbour_counts = np.zeros(len(first_indices))
    for hashes in hash_cells(distinct_rows):
        neighbour_counts += pd.Index(row_hashes - hashes).duplicated(keep=False)
    # Require two columns, since a true duplicate may also recur with another label or identifier.
    return bool(np.average(neighbour_counts >= 2, weights=sizes - 1) > 0.5)
