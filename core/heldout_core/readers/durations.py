"""Parsing times of day and durations as seconds. A time of day is the duration since midnight."""

import re

import numpy as np
import pyarrow as pa

from heldout_core.arrays import Floats
from heldout_core.readers.cells import (
    SAMPLE_SIZE,
    Cells,
    ParsedColumn,
    extract_components,
    matches_pattern,
)
from heldout_core.readers.column_format import ColumnFormat
from heldout_core.readers.options import ReadContext

SECONDS_PER_UNIT = {"days": 86_400, "hours": 3_600, "minutes": 60, "seconds": 1}
_WORD_VALUES = {"meridiem": {"a": 0, "p": 12}, "minus": {"-": 1}}
_MINUTES_AND_SECONDS = r":(?P<minutes>[0-5]\d)(?::(?P<seconds>[0-5]\d(?:\.\d+)?))?"
_NOTATIONS = [
    # 10:30, -0:05, 26:03:04.5
    rf"(?P<minus>-)?(?P<hours>\d{{1,6}}){_MINUTES_AND_SECONDS}",
    # 1:05 pm
    rf"(?P<hours>0?\d|1[0-2]){_MINUTES_AND_SECONDS} ?(?P<meridiem>[ap])\.?m\.?",
    # 1:23.45, where the fraction shows that the last part is seconds
    r"(?P<minus>-)?(?P<minutes>\d{1,6}):(?P<seconds>[0-5]\d\.\d+)",
    # Python and pandas: "1 day, 2:03:04", "-1 days +23:00:00", "3 days"
    rf"(?P<days>-?\d{{1,9}}) days?(?:,? \+?(?P<hours>\d\d?){_MINUTES_AND_SECONDS})?",
    # ISO 8601: P1DT2H3M4.5S
    r"(?P<minus>-)?p(?:(?P<days>\d{1,9})d)?t(?:(?P<hours>\d{1,9})h)?(?:(?P<minutes>\d{1,9})m)?"
    r"(?:(?P<seconds>\d{1,9}(?:\.\d+)?)s)?",
]
_ANY_DURATION = "(?i)^(?:{})$".format(re.sub(r"\?P<\w+>", "?:", "|".join(_NOTATIONS)))
_SECONDS = r"(?P<seconds>[+-]?\d{1,20}(?:\.\d*)?(?:e[+-]?\d\d?)?)"


def read_durations(cells: Cells, *, is_forced: bool) -> ParsedColumn | None:
    """The seconds of each row, or None unless all cells are times of day or durations.

    `is_forced` is for a column known to hold them. It also accepts plain numbers as seconds, and
    raises for any other cell.
    """
    is_present, text, context = cells.is_present, cells.present_text, cells.context
    if not is_forced and not matches_pattern(text[:SAMPLE_SIZE], _ANY_DURATION).any():
        return None
    seconds = np.full(len(is_present), np.nan)
    seconds[is_present] = _parse_durations(
        text, [*_NOTATIONS, _SECONDS] if is_forced else _NOTATIONS
    )
    if (is_invalid := is_present & np.isnan(seconds)).any():
        if is_forced:
            raise cells.build_error(is_invalid, "times of day or durations")
        if cells.are_isolated_values(is_invalid, is_present & ~is_invalid):
            context.add_note(
                f"Column '{cells.name}' is not read as times of day or durations, because "
                f"{cells.describe_first_cell(is_invalid)}. List that value under `missing`."
            )
        return None
    if not is_forced and _has_ambiguous_units(text):
        context.add_note(
            f"Column '{cells.name}' is not read as durations, because a value such as 45:10 can "
            "be hours and minutes or minutes and seconds. Write every value as h:mm:ss."
        )
        return None
    cells.report_errors(cells.is_unlisted_error)
    add_duration_note(cells.name, context)
    return ParsedColumn(
        cells.expand_to_rows(seconds),
        "number",
        ColumnFormat(missing=cells.get_markers(~is_present), is_duration=True),
        cells.select_source(np.ones_like(is_present)),
    )


def add_duration_note(name: str, context: ReadContext) -> None:
    context.add_note(
        f"Column '{name}' has times of day or durations, and is read as a number of seconds: "
        "1:30 (h:mm) is 5400. `types` overrides that."
    )


def _parse_durations(text: pa.Array, notations: list[str]) -> Floats:
    """Seconds, or NaN where a cell matches none of the `notations`."""
    components = extract_components(text, notations, _WORD_VALUES)
    half_days, hours = components["meridiem"], components["hours"]
    components["hours"] = np.where(np.isnan(half_days), hours, hours % 12 + half_days)
    amounts = np.array([components[unit] * factor for unit, factor in SECONDS_PER_UNIT.items()])
    seconds = np.where(np.isnan(amounts).all(axis=0), np.nan, np.nansum(amounts, axis=0))
    return np.where(np.isnan(components["minus"]), seconds, -seconds)


def _has_ambiguous_units(text: pa.Array) -> bool:
    """Whether cells such as 45:10, which parse as h:mm, are likely to be m:ss in this column."""
    two_part_cells = text.filter(matches_pattern(text, r"^\d+:\d\d$"))
    if not len(two_part_cells):
        return False
    if matches_pattern(text, r"^\d+:\d\d\.").any():
        return True
    exceeds_one_day = matches_pattern(two_part_cells, r"^(2[5-9]|[3-9]\d):").any()
    return bool(exceeds_one_day and matches_pattern(text, ":.*:").any())
