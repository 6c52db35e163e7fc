"""The integer keys by which rows are kept together or in order: groups, times and positions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from heldout_core.arrays import Ints
from heldout_core.readers.images import FILE_NAME_COLUMN

# The share of the largest possible between-class variance of the row positions.
MIN_CLASS_SORTEDNESS = 0.5
MAX_RUNS_PER_CLASS, MIN_RUN_ROWS = 4, 5


def combine_columns(frame: pd.DataFrame, names: Sequence[str]) -> Ints:
    """Return the lexicographic rank of each row's cells in `names`. Missing cells rank first."""
    ranks = np.zeros(len(frame), dtype=np.intp)
    for name in names:
        codes, distinct_values = pd.factorize(frame[name], sort=True)
        ranks = pd.factorize(ranks * (len(distinct_values) + 1) + codes + 1, sort=True)[0]
    return ranks


def extract_stems(column: pd.Series[Any], segment_count: int) -> pd.Series[str]:
    """Return the first `segment_count` segments of each ID: `P17` for `P17_left.png` and 1.

    Punctuation separates segments. In an ID without any, letters and digits are segments.
    """
    identifiers = pa.array(column, pa.large_string())
    segment, separator = r"[\pL\pN]+", r"[^\pL\pN]+"
    runs, segments = (
        pc.struct_field(pc.extract_regex(identifiers, pattern), "stem")
        for pattern in (
            rf"^(?P<stem>(?:\pL+|\pN+){{1,{segment_count}}})[\pL\pN]*$",
            rf"(?P<stem>{segment}(?:{separator}{segment}){{0,{segment_count - 1}}})",
        )
    )
    return pd.Series(pc.coalesce(runs, segments), index=column.index, dtype="str")


def encode_groups(frame: pd.DataFrame, names: Sequence[str], stem: int | None = None) -> Ints:
    """Return each row's group, from 0. A row whose cells are all missing has -1."""
    if len(names) == 1:
        column = frame[names[0]]
        if stem and names[0] == FILE_NAME_COLUMN:
            # The directories of an image's path are its partition and its class.
            column = column.str.replace(r".*/", "", regex=True)
        return pd.factorize(extract_stems(column, stem) if stem else column)[0]
    is_missing = frame[list(names)].isna().all(axis=1).to_numpy()
    return pd.factorize(np.where(is_missing, np.nan, combine_columns(frame, names)))[0]


def isolate_missing(groups: Ints) -> Ints:
    """Give each row of group -1 a group of its own."""
    return np.where(groups < 0, groups.max(initial=-1) + 1 + np.arange(len(groups)), groups)


def is_sorted_by_class(strata: Ints) -> bool:
    """Whether the classes occupy mostly separate stretches of the rows."""
    counts = np.bincount(strata)
    shares = counts[counts > 0] / len(strata)
    positions = (np.arange(len(strata)) + 0.5) / len(strata) - 0.5
    mean_positions = np.bincount(strata, positions)[counts > 0] / counts[counts > 0]
    # Uniform positions have variance 1 / 12. Sorting leaves sum(shares³) of it within classes.
    between_variance = 12 * shares @ mean_positions**2
    is_separated = between_variance >= MIN_CLASS_SORTEDNESS * (1 - (shares**3).sum())
    # A few sorted files may have been concatenated.
    run_count = 1 + np.count_nonzero(np.diff(strata))
    has_few_runs = run_count <= min(MAX_RUNS_PER_CLASS * len(shares), len(strata) / MIN_RUN_ROWS)
    return len(shares) > 1 and bool(is_separated or has_few_runs)


def rank_within_strata(strata: Ints) -> Ints:
    """Rank the rows by their relative position in their stratum, which interleaves the strata."""
    positions = pd.Series(strata).groupby(strata).cumcount().to_numpy()
    quantiles = (positions + 0.5) / np.bincount(strata)[strata]
    return np.argsort(np.argsort(quantiles, kind="stable"))


def rank_file_order(strata: Ints) -> Ints:
    """Rank the rows in file order. In a file sorted by class, every class spans all ranks."""
    return rank_within_strata(strata) if is_sorted_by_class(strata) else np.arange(len(strata))
