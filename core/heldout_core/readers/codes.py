"""Telling codes, such as 007 and C410006, from measurements."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from heldout_core.arrays import Floats, Mask
from heldout_core.readers.cells import (
    SAMPLE_SIZE,
    Cells,
    is_among,
    matches_pattern,
)
from heldout_core.readers.columns import Column
from heldout_core.readers.dates import ANY_DATE, MAX_SERIAL, MIN_SERIAL
from heldout_core.readers.number_notation import NUMBER_LIKE, parse_plain_numbers

MAX_EXACT_DIGITS = 15
# An ordinal scale such as 1, 2, 3+ has at most this many values.
MAX_SCALE_VALUES = 10
# A column with more distinct values has a high cardinality. Row hashes depend on this value.
MAX_LOW_CARDINALITY = 100
# Such as C410006 and 85123A, but not the amounts 12kg, 5k and USD 120.
_LETTERED_CODE = r"^([A-Za-z]{1,3}[-_]?\d{2,}(\.\d+)?|\d{5,}[A-Za-z]{1,2})$"


@dataclass(frozen=True)
class Codes:
    """A column of digits that is read as text."""

    missing_markers: list[str]


def has_fractions(values: Floats) -> bool:
    return bool((np.floor(values) < values).any())


def has_high_cardinality(values: Floats) -> bool:
    """Judged by the first values. False is inconclusive."""
    return len(np.unique(values[:SAMPLE_SIZE])) > MAX_LOW_CARDINALITY + 1


def read_codes(column: Column, cells: Cells | None, values: Floats) -> pd.Series[str] | None:
    """The cells as text if the numeric column holds codes, and otherwise None.

    `values` has the parsed number of each row. `cells` is None for a column of native floats.
    Every returned code parses back to its value, which `Table.convert_codes` relies on.
    """
    is_present = np.isfinite(values)
    if not is_present.any():
        return None
    if cells is None:
        if not column.is_categorical:
            return None
        return pd.Series(values).where(is_present).map(repr, na_action="ignore").astype("str")
    is_declared = column.is_categorical or column.is_declared_string
    if not is_declared and has_fractions(values[:SAMPLE_SIZE]):
        return None
    is_padded = bool((cells.expand_to_rows(_starts_with_zero(cells)) & (values >= 1)).any())
    if not is_declared and not is_padded:
        return None
    text = cells.text if cells.codes is None else cells.text.take(cells.codes)
    present_text = text.filter(is_present)
    if column.is_categorical:
        parsed = parse_plain_numbers(present_text)
        are_codes = parsed is not None and np.array_equal(parsed, values[is_present])
    elif not matches_pattern(present_text, r"^\d+$").all():
        are_codes = False
    else:
        # pandas reads a numeric column as strings if it has a marker such as `?`.
        has_markers = not is_among(text.filter(~is_present), [""]).all()
        are_codes = is_padded or not has_markers
    return pd.Series(pc.if_else(is_present, text, None), dtype="str") if are_codes else None


def classify_mixed_cells(cells: Cells, values: Floats, is_invalid: Mask) -> Codes | None:
    """For numbers beside other cells. None for dates or categories. Raises for measurements."""
    if not are_measurements(cells, values, is_invalid | cells.is_unlisted_error | np.isinf(values)):
        return None
    text, numbers = cells.text.filter(is_invalid), values[np.isfinite(values)]
    are_serials = ((numbers >= MIN_SERIAL) & (numbers <= MAX_SERIAL)).all()
    if are_serials and matches_pattern(text, ANY_DATE).all():
        return None
    is_lettered = matches_pattern(text, _LETTERED_CODE)
    # One such cell among fractions is more likely a typo than a code such as V57.1.
    are_integers = not has_fractions(numbers)
    if (
        is_lettered.mean() > 0.5
        and (numbers >= 0).all()
        and (are_integers or is_lettered.sum() > 2)
    ):
        return Codes(cells.get_markers(cells.match_markers()))
    raise cells.build_error(is_invalid, "numbers")


def are_measurements(cells: Cells, values: Floats, is_invalid: Mask) -> bool:
    """Whether the column is numeric despite invalid cells, so a typo cannot make it a category."""
    is_valid = np.isfinite(values)
    if np.isinf(values[is_invalid]).all():
        return True
    distinct = np.unique(values[is_valid])
    is_continuous = len(distinct) > MAX_SCALE_VALUES or has_fractions(distinct)
    # Amounts in several units, or with both decimal marks, but not versions or dates with dots.
    text = cells.text.filter(is_invalid)
    if len(cells.values) > MAX_LOW_CARDINALITY and np.all(
        matches_pattern(text, NUMBER_LIKE) & ~matches_pattern(text, r"\..*\.|\d +\d")
    ):
        return True
    return is_continuous and cells.are_isolated_values(is_invalid, is_valid)


def are_identifier_codes(cells: Cells, values: Floats) -> bool:
    """Whether these are integers too long for a float, or zero-padded with a high cardinality."""
    if has_fractions(values[:SAMPLE_SIZE]):
        return False
    is_present = np.isfinite(values)
    is_too_long = np.abs(values).max(initial=0, where=is_present) >= 10**MAX_EXACT_DIGITS
    is_padded = (_starts_with_zero(cells) & (values >= 1)).any()
    if is_too_long or (is_padded and len(np.unique(values[is_present])) > MAX_LOW_CARDINALITY):
        return bool(matches_pattern(cells.text.filter(is_present), r"^[+-]?\d+$").all())
    return False


def _starts_with_zero(cells: Cells) -> Mask:
    # Trimming is slow, so it is skipped if no sampled cell starts with whitespace.
    has_spaces = matches_pattern(cells.values[:SAMPLE_SIZE], r"^\s").any()
    return np.asarray(pc.starts_with(cells.text if has_spaces else cells.values, "0"))
