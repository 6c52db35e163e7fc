"""String columns: categories, booleans and free text."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from heldout_core.arrays import Ints, Mask
from heldout_core.errors import InvalidInput
from heldout_core.readers.booleans import LETTER_PAIRS, are_booleans
from heldout_core.readers.cells import (
    ERROR_CELL,
    SAMPLE_SIZE,
    Cells,
    ParsedColumn,
    is_among,
    matches_pattern,
)
from heldout_core.readers.codes import MAX_LOW_CARDINALITY
from heldout_core.readers.column_format import ColumnFormat
from heldout_core.readers.columns import Column
from heldout_core.readers.table import ColumnType

# Categories in some tables, and missing values in others. "None" is always a category.
AMBIGUOUS_MISSING_MARKERS = ["na", "n/a", "#n/a", "nan", "null"]
MAX_MISSING_FRACTION = 0.05
# Short codes in which letter case has no meaning.
CASE_INSENSITIVE_PAIRS = (*LETTER_PAIRS, ("m", "f"))
# Other short codes are merged if at most this fraction of their cells has a less frequent spelling.
MAX_VARIANT_FRACTION = 0.1
MAX_LETTER_COUNT = 5
# Four words, or ten characters of a script that has no spaces.
_PHRASE = r"(\S*\pL\S*\s+){3}\S|([\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]\PL*){10}"


def read_text_column(
    column: Column,
    cells: Cells,
    forced_type: ColumnType | None,
    number_markers: set[str],
    column_markers: list[str],
) -> ParsedColumn:
    """`number_markers` are the missing-value markers of the file's number columns."""
    context = cells.context
    is_missing = cells.match_markers(["", "?"]) | is_among(cells.text, column_markers)
    text = _normalize_text(cells.text)
    if forced_type and context.expected_types is not None:
        if context.options.missing is None:
            is_missing |= is_among(cells.text, context.get_format(cells.name).missing)
        return ParsedColumn(_build_series(cells, pc.if_else(is_missing, None, text)), forced_type)
    is_ambiguous = is_among(pc.ascii_lower(text), AMBIGUOUS_MISSING_MARKERS)
    is_regular = ~is_missing & ~is_ambiguous
    column_type = forced_type or column.declared_type
    column_type = column_type or ("text" if _is_free_text(cells, is_regular) else "category")
    if context.options.missing is None:
        is_number_marker = is_ambiguous & is_among(text, list(number_markers))
        is_missing |= _detect_missing_markers(cells, is_number_marker, is_regular, column_type)
    is_error = cells.is_error & ~is_missing
    cells.report_errors(is_error)
    format_1_text = pc.if_else(is_missing, None, text)
    labels = pc.if_else(is_error, None, format_1_text)
    if column_type == "boolean" or (column_type == "category" and not forced_type):
        format_1_text = _merge_spellings(
            cells.counts, format_1_text, _build_format_1_keys(format_1_text)
        )
        if forced_type or not (column.declared_type or column.is_categorical):
            labels = _merge_labels(cells, labels)
        column_type = _check_booleans(cells.name, labels, column_type)
    if column_type == "text" and column.is_categorical and not forced_type:
        column_type = "category"
    is_changed = np.asarray(pc.not_equal(labels, text).fill_null(True), dtype=bool)
    return ParsedColumn(
        _build_series(cells, labels),
        column_type,
        ColumnFormat(missing=cells.get_markers(is_missing | is_error)),
        cells.select_source(is_changed),
        None if labels.equals(format_1_text) else _build_series(cells, format_1_text),
    )


def is_missing_marker(label: str) -> bool:
    """For a label that is not a category of the training column."""
    return label.lower() in AMBIGUOUS_MISSING_MARKERS or bool(re.match(ERROR_CELL, label))


def _build_series(cells: Cells, text: pa.Array) -> pd.Series[str]:
    return pd.Series(text.cast(pa.large_string()).take(cells.codes), dtype="str")


def _check_booleans(name: str, labels: pa.Array, column_type: ColumnType) -> ColumnType:
    """Return `boolean` for a pair such as yes and no. Raise if a boolean column has more values."""
    values = labels.drop_null().unique()[:10].to_pylist()
    if column_type == "boolean" and len(values) > 2:
        raise InvalidInput(
            f"Column '{name}' has more than two values, such as {', '.join(values[:3])}. "
            "Set its type to 'category'.",
            "types",
        )
    return "boolean" if are_booleans(values) else column_type


def _normalize_text(text: pa.Array) -> pa.Array:
    """Normalize accents to NFC and line ends to LF, since both vary by operating system."""
    # The short pattern goes first, since the long one takes milliseconds to compile.
    if (
        not matches_pattern(text, r"[^ -~]").any()
        or not matches_pattern(text, r"[\r\pM\x{1100}-\x{11ff}]").any()
    ):
        return text
    lines = pd.Series(pc.replace_substring_regex(text, "\r\n?", "\n"), dtype="str")
    return pa.array(lines.str.normalize("NFC").tolist(), pa.string())


def _is_free_text(cells: Cells, is_present: Mask) -> bool:
    """Whether the cells are mostly phrases, and not a small set of repeated values."""
    counts = cells.counts[is_present]
    if len(counts) < 5 or (len(counts) <= MAX_LOW_CARDINALITY and (counts == 1).mean() < 0.5):
        return False
    return bool(matches_pattern(cells.text.filter(is_present)[:SAMPLE_SIZE], _PHRASE).mean() > 0.5)


def _detect_missing_markers(
    cells: Cells, is_number_marker: Mask, is_regular: Mask, column_type: ColumnType
) -> Mask:
    if not is_number_marker.any():
        return is_number_marker
    is_rare = cells.count_rows(is_number_marker) <= MAX_MISSING_FRACTION * cells.counts.sum()
    are_two_letter_codes = matches_pattern(cells.text.filter(is_regular), r"^[A-Za-z]{2}$").all()
    if are_two_letter_codes or not (is_rare or column_type == "text"):
        return np.zeros_like(is_number_marker)
    cells.context.add_note(
        f"In column '{cells.name}', '{cells.get_distinct(is_number_marker)[0]}' is read as "
        "missing, as it is among the file's numbers. `missing` overrides that."
    )
    return is_number_marker


def _merge_labels(cells: Cells, text: pa.Array) -> pa.Array:
    """Merge values that differ only in spacing, or in letter case where that has no meaning."""
    keys, weights = _build_format_1_keys(text), cells.counts
    if _are_mixed_case_codes(cells, keys):
        return text
    if _are_case_variants(cells, text):
        keys = pc.utf8_lower(keys)
        # Short codes take one case throughout, so that Y is never paired with n.
        is_short = np.asarray(pc.less_equal(pc.utf8_length(cells.text), 2))
        is_upper = np.asarray(pc.utf8_is_upper(cells.text))
        prefers_upper = 2 * cells.count_rows(is_short & is_upper) >= cells.count_rows(is_short)
        weights = weights + weights.sum() * (is_short & (is_upper == prefers_upper))
    merged = _merge_spellings(weights, text, pc.replace_substring_regex(keys, r"\s+", " "))
    if (index := pc.index(pc.not_equal(merged, text), True).as_py()) >= 0:
        cells.context.add_note(
            f"In column '{cells.name}', values that differ only in letter case or spacing "
            f"are merged, such as '{text[index]}' into '{merged[index]}'. "
            "To keep letter cases apart, set the column to 'category' under `types`."
        )
    return merged


def _build_format_1_keys(text: pa.Array) -> pa.Array:
    """Keys that ignore letter case, except in values of one or two characters."""
    # No-break spaces and full-width letters are typing variations, like letter case.
    keys = pc.utf8_lower(pc.utf8_normalize(text, "NFKC"))
    is_short = pc.less_equal(pc.utf8_length(text), 2)
    if is_among(keys, ["yes"]).any():
        is_short = pc.and_(is_short, pc.not_equal(keys, "no"))
    return pc.if_else(is_short, text, keys)


def _are_mixed_case_codes(cells: Cells, keys: pa.Array) -> bool:
    """Whether most cells have capitals within a word, and several differ in those: AaBb, aaBb."""
    if len(keys.unique()) == len(keys):
        return False
    is_mixed = matches_pattern(cells.text, r"\p{Ll}\p{Lu}|\p{Lu}{2}\p{Ll}")
    variant_count = len(cells.get_distinct(is_mixed)) - len(keys.filter(is_mixed).unique())
    return variant_count > 1 and cells.count_rows(is_mixed) > cells.count_rows(~is_mixed)


def _are_case_variants(cells: Cells, text: pa.Array) -> bool:
    """Whether short codes differ in case without meaning, unlike the genotypes Aa and AA."""
    is_short = pc.less_equal(pc.utf8_length(text), 2)
    keys = pc.if_else(is_short, pc.utf8_lower(text), None)
    if pc.count_distinct(keys) == pc.count_distinct(text.filter(is_short)):
        return False
    counts = _count_spellings(cells.counts, text, keys).groupby("key")["count"]
    largest_counts, totals = counts.max(), counts.sum()
    variant_keys = {*totals.index[totals > largest_counts]}
    if len(totals) <= MAX_LETTER_COUNT and any(
        variant_keys <= {*pair} <= {*totals.index} for pair in CASE_INSENSITIVE_PAIRS
    ):
        return True
    is_alphabet = (totals.index.str.len() == 1).sum() > MAX_LETTER_COUNT
    variant_fraction = (totals - largest_counts).sum() / totals.sum()
    return bool(len(totals) > 1 and not is_alphabet and variant_fraction <= MAX_VARIANT_FRACTION)


def _merge_spellings(weights: Ints, text: pa.Array, keys: pa.Array) -> pa.Array:
    """Values that have the same key get the spelling with the largest total weight."""
    if pc.count_distinct(keys).as_py() == len(keys) - keys.null_count:
        return text
    counts = _count_spellings(weights, text, keys).sort_values(
        "count", ascending=False, kind="stable"
    )
    most_frequent = counts.drop_duplicates("key").set_index("key")["text"]
    return pa.array(keys.to_pandas().map(most_frequent), pa.string())


def _count_spellings(counts: Ints, text: pa.Array, keys: pa.Array) -> pd.DataFrame:
    columns = {"key": keys.to_pandas(), "text": text.to_pandas(), "count": counts}
    return pd.DataFrame(columns).groupby(["key", "text"], as_index=False).sum()
