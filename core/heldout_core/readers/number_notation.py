"""Parsing a number's text: decimal marks, separators of thousands, signs and units."""

import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout_core import parallel
from heldout_core.arrays import Floats
from heldout_core.readers.cells import (
    SAMPLE_SIZE,
    matches_pattern,
)
from heldout_core.readers.column_format import DecimalMark

THOUSANDS_MARKS: dict[DecimalMark, str] = {".": ",", ",": "."}
_UNIT_SYMBOLS = "$€£¥₹%"
_GROUP_SEPARATORS = " '\u2019\u00a0\u202f"
_UNIT = f"[ \u00a0]?[{_UNIT_SYMBOLS}][ \u00a0]?"
_PLAIN_NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
# In these templates, {0} is the thousands separators and {1} is the decimal mark.
# Groups of two digits are the Indian notation: 12,34,567.
_GROUPED_NUMBER = r"^[+-]?[1-9]\d{{0,2}}((,\d\d)*[{0}]\d{{3}})+([{1}]\d*)?$"
# Other than three decimals, three after digits that are no group of thousands, or millions.
_UNAMBIGUOUS_NUMBER = (
    r"^[+-]?([\d{0}]*[{1}](\d{{1,2}}|\d{{4,}}|\d+[eE][+-]?\d+)"
    r"|(0?|\d{{4,}}|\d+[{0}][\d{0}]+)[{1}]\d{{3}}|[1-9]\d{{0,2}}([{2}]\d{{3}}){{2,}})$"
)
NUMBER_LIKE = (
    rf"^[{_UNIT_SYMBOLS}(+\-\x{{2212}} ]*[.,]?\d[\d.,{_GROUP_SEPARATORS}]*([eE][+-]?\d+)?"
    rf"[{_UNIT_SYMBOLS})\- ]*$"
)
_NUMBER_LIKE_REGEX = re.compile(NUMBER_LIKE.replace(r"\x{2212}", "\u2212"))


def is_number_like(cell: str) -> bool:
    return len(cell) < 400 and bool(_NUMBER_LIKE_REGEX.match(cell))


def find_decimal_mark(columns: Iterable[pa.Array]) -> DecimalMark | None:
    """The mark with the most cells that parse with that mark only. None if there are none."""
    counts = dict.fromkeys(THOUSANDS_MARKS, 0)
    for text in columns:
        sample = _strip_units(text.filter(pc.match_substring_regex(text, "[.,]"))[:SAMPLE_SIZE])
        for decimal_mark, thousands_mark in THOUSANDS_MARKS.items():
            separators = thousands_mark + _GROUP_SEPARATORS
            pattern = _UNAMBIGUOUS_NUMBER.format(separators, decimal_mark, thousands_mark)
            counts[decimal_mark] += int(matches_pattern(sample, pattern).sum())
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None


def parse_plain_numbers(text: pa.Array) -> Floats | None:
    """The fast path. Returns None unless every cell is a finite float literal."""
    try:
        # A failing cast still processes every cell, so a sample is tried first.
        if len(text) > 2 * SAMPLE_SIZE:
            text[:SAMPLE_SIZE].cast(pa.float64())
        numbers = np.empty(len(text))
        parallel.map_slices(
            lambda span: np.copyto(numbers[span], text[span].cast(pa.float64()).to_numpy()),
            len(text),
            10 * len(text),
        )
    except pa.ArrowInvalid:
        return None
    return numbers if np.isfinite(numbers).all() else None


def parse_numbers(text: pa.Array, decimal_mark: DecimalMark) -> Floats:
    """NaN where a cell is not a number with this `decimal_mark`."""
    if (numbers := parse_plain_numbers(_replace_decimal_mark(text, decimal_mark))) is not None:
        return numbers
    text = _strip_units(text)
    separators = THOUSANDS_MARKS[decimal_mark] + _GROUP_SEPARATORS
    is_grouped = pc.match_substring_regex(text, _GROUPED_NUMBER.format(separators, decimal_mark))
    text = pc.if_else(is_grouped, pc.replace_substring_regex(text, f"[{separators}]", ""), text)
    text = _replace_decimal_mark(text, decimal_mark)
    literals = pc.if_else(pc.match_substring_regex(text, _PLAIN_NUMBER), text, None)
    return np.asarray(literals.cast(pa.float64()).to_numpy(zero_copy_only=False))


def _replace_decimal_mark(text: pa.Array, decimal_mark: DecimalMark) -> pa.Array:
    if decimal_mark == ".":
        return text
    # An existing point is not a decimal mark here, so it must not parse as one.
    return pc.replace_substring(pc.replace_substring(text, ".", "_"), ",", ".")


def find_unit(text: pa.Array) -> str | None:
    """The unit symbol of cells that have parsed as numbers, and so have one at most."""
    with_unit = text.filter(matches_pattern(text, r"[^\x00-\x7f]|[$%]"))
    symbols = "".join(pc.utf8_normalize(with_unit[:SAMPLE_SIZE], "NFKC").to_pylist())
    return next((symbol for symbol in _UNIT_SYMBOLS if symbol in symbols), None)


def _strip_units(text: pa.Array) -> pa.Array:
    """Remove the unit symbol that the cells share, and write each negative with a leading minus."""
    if not matches_pattern(text, r"[^\x00-\x7f]|[$%)]|-$").any():
        return text
    text = pc.replace_substring(pc.utf8_normalize(text, "NFKC"), "\u2212", "-")
    numeric = text.filter(matches_pattern(text, NUMBER_LIKE))
    units = set(pc.replace_substring_regex(numeric, f"[^{_UNIT_SYMBOLS}]", "").unique().to_pylist())
    # In a column with $5, 5 means five dollars. In a column with 5%, 0.5 is ambiguous.
    if len(units - {""}) == 1 and units != {"%", ""}:
        text = pc.replace_substring_regex(text, _UNIT, "")
    return pc.replace_substring_regex(text, r"^\(([\d., ]+)\)$|^([\d., ]+)-$", r"-\1\2")
