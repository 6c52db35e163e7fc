"""Detecting columns of dates, and parsing them with their UTC offsets."""

import re
from dataclasses import replace
from datetime import date

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from heldout_core.arrays import Floats, Mask
from heldout_core.errors import InvalidInput
from heldout_core.readers.cells import (
    SAMPLE_SIZE,
    Cells,
    ParsedColumn,
    extract_components,
    matches_pattern,
)
from heldout_core.readers.column_format import DEFAULT_MAX_YEAR, ColumnFormat
from heldout_core.readers.columns import TIMESTAMP
from heldout_core.readers.options import ReadContext
from heldout_core.readers.table import DateOrder
from heldout_core.readers.time_zones import Dates

_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {
    name[:length]: number for number, name in enumerate(_MONTHS.split(), 1) for length in (3, 9)
} | {"sept": 9}
_NAME = rf"(?P<name>{'|'.join(_MONTH_NUMBERS)})\.?"
_YEAR, _MONTH = r"(?P<year>[12]\d{3}|9999)", r"(?P<month>\d\d?)"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_ANY_YEAR = r"(?P<year>\d{4}|\d\d)"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_TIME = (
    r"(?:(?:t|,? +|:)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?"
    r" ?(?P<half>[ap]m)? ?(?P<utc>z|utc|gmt)?(?:(?P<zone>[+-]\d\d):?(?P<zone_minute>\d\d)?)?)?"
)
# `first` and `middle` are a day and a month in an order that is inferred from the column.
_NOTATIONS = [
    rf"{_YEAR}[-/.] ?{_MONTH}[-/.] ?{_DAY}\.?",
    rf"{_YEAR}年 ?{_MONTH}月(?: ?{_DAY}[日号])?",
    rf"(?P<first>\d\d?)[-/](?P<middle>\d\d?)[-/]{_ANY_YEAR}",
    rf"(?P<first>\d\d?)(?P<dot>\.) ?(?P<middle>\d\d?)\. ?{_YEAR}",
    # Only with leading zeros: 1.2.10 is a version.
    r"(?P<first>\d\d)(?P<dot>\.)(?P<middle>\d\d)\.(?P<year>\d\d)",
    rf"{_DAY}\.?[-/ ]?{_NAME},?[-/ ]?{_ANY_YEAR}",
    rf"{_NAME}[-/ ]{_DAY},?[-/ ]{_ANY_YEAR}",
    rf"{_YEAR}[-/ ]{_NAME}[-/ ]{_DAY}",
    rf"{_NAME},?[- ]{_YEAR}",
    rf"{_YEAR}[-/](?P<month>\d\d)",
]
# These are numbers, unless the column is known to hold dates.
_DIGIT_NOTATIONS = [
    rf"{_WEEKDAY}{_YEAR}(?:(?P<month>\d\d)(?P<day>\d\d)?)?{_TIME}",
    rf"{_YEAR}(?P<month>\d\d)(?P<day>\d\d)t?(?P<hour>\d\d)(?P<minute>\d\d)"
    r"(?P<second>\d\d)?(?P<utc>z)?",
]
_COMPONENTS = "year month day name first middle dot hour minute second half zone zone_minute utc"
_WORD_VALUES = {
    "name": _MONTH_NUMBERS,
    "half": {"am": 0, "pm": 12},
    "dot": {".": 1},
    "utc": {"z": 0, "utc": 0, "gmt": 0},
}
ANY_DATE = "(?i)^{}(?:{}){}$".format(
    *(re.sub(r"\?P<\w+>", "?:", captures) for captures in (_WEEKDAY, "|".join(_NOTATIONS), _TIME))
)
# Spreadsheets count days from this date. Five digits reach from 1927 to 2173.
SERIAL_EPOCH = np.datetime64("1899-12-30", "us")
MIN_SERIAL, MAX_SERIAL = 10_000, 73_050
_SERIAL = r"^[1-7]\d{4}([.,]\d+)?$"
_BIRTH_NAME = re.compile(r"birth|\b(born|dob|bday)\b|geburt|naissance|nacimiento|nascita|出生|生日")
_DATE_NAME = re.compile(
    r"\b(date|datetime|timestamp|fecha|birthday|birthdate|dob)\b|datum\b|日期"
    r"|^day$|(^|\s)(created|updated|modified) (at|on)$"
)
# As in `sales to date`, `days since date` and `date key`.
_AMOUNT_NAME = re.compile(r"\b(to date|days|since|id|key|sk|count|amount|price|value|total)\b")


def is_date_like(cell: str) -> bool:
    return bool(re.match(ANY_DATE, cell))


def read_serial_dates(name: str, numbers: Floats) -> Dates | None:
    """The dates, if the numbers are a spreadsheet's serial numbers in a column named as dates."""
    words = _split_words(name)
    if not _DATE_NAME.search(words) or _AMOUNT_NAME.search(words):
        return None
    if not MIN_SERIAL <= np.fmin.reduce(numbers) <= np.fmax.reduce(numbers) <= MAX_SERIAL:
        return None
    return _convert_serials(numbers)


def read_dates(cells: Cells, order: DateOrder | None, *, is_forced: bool) -> ParsedColumn | None:
    """The dates, in UTC where they have a zone.

    Returns None if the column is not dates. With `is_forced`, raises instead.
    """
    is_present, text = cells.is_present, cells.present_text
    if not is_forced and (
        not matches_pattern(text[:SAMPLE_SIZE], ANY_DATE).any() or _are_seasons(text[:SAMPLE_SIZE])
    ):
        return None
    dates = np.full(len(is_present), np.datetime64("NaT", "us"))
    try:
        text[:50].cast(TIMESTAMP)
        dates[is_present] = text.cast(TIMESTAMP).to_numpy(zero_copy_only=False)
        is_serial = np.zeros_like(is_present)
        parsed = ParsedColumn(dates, "date", source_cells=cells.select_source(~is_present))
    except pa.ArrowInvalid:
        is_serial = matches_pattern(cells.text, _SERIAL) & is_present
        if not (result := _parse_notations(cells, is_serial, order, is_forced=is_forced)):
            return None
        parsed = result
    cells.report_errors(cells.is_unlisted_error)
    markers = cells.get_markers(~is_present)
    # Format 1 refused a few such cells, and read a column with more as text.
    is_new = cells.is_unlisted_error | is_serial
    was_text = not is_forced and not cells.are_isolated_values(is_new, is_present & ~is_new)
    return replace(
        parsed,
        values=cells.expand_to_rows(parsed.values),
        format=parsed.format.model_copy(update={"missing": markers}),
        is_text_in_format_1=was_text,
    )


def _parse_notations(
    cells: Cells, is_serial: Mask, requested_order: DateOrder | None, *, is_forced: bool
) -> ParsedColumn | None:
    """The result's `values` has a date for each of `cells.values`."""
    context, is_present = cells.context, cells.is_present
    is_written = is_present & ~is_serial
    patterns = [f"{_WEEKDAY}{notation}{_TIME}" for notation in _NOTATIONS]
    if is_forced:
        patterns += _DIGIT_NOTATIONS
    groups = extract_components(pc.if_else(is_written, cells.text, ""), patterns, _WORD_VALUES)
    components = pd.DataFrame({name: groups[name] for name in _COMPONENTS.split()})
    unordered = components[components["first"].notna()]
    has_slash_dates = bool(unordered["dot"].isna().any())
    default_order = context.date_orders.get(cells.name)
    if context.get_format(cells.name).has_slash_dates and not has_slash_dates:
        default_order = None
    order, alternative_order = (
        (requested_order, None) if requested_order else _infer_date_order(unordered, default_order)
    )
    max_year = _choose_max_year(cells.name, components, order, context)
    dates = _assemble_dates(components, order, max_year)
    if is_serial.any():
        serials = pc.replace_substring(cells.text.filter(is_serial), ",", ".").cast(pa.float64())
        dates[is_serial] = _convert_serials(serials.to_numpy())
    if (is_invalid := is_present & np.isnat(dates)).any():
        # Such as 31/01/2024 and 01/31/2024 in one column.
        has_mixed_orders = (unordered["year"] > 999).sum() == is_present.sum()
        is_isolated = cells.are_isolated_values(is_invalid | is_serial, is_written & ~is_invalid)
        if is_forced or has_mixed_orders or is_isolated:
            raise cells.build_error(is_invalid, "dates") from None
        return None
    if alternative_order:
        alternative_dates = _assemble_dates(components, alternative_order, max_year)
        if (is_ambiguous := is_written & (dates != alternative_dates)).any():
            raise InvalidInput(
                f"In column '{cells.name}', {cells.describe_first_cell(is_ambiguous)}, and no date "
                "shows whether the day or the month comes first. "
                "Set `date_order` to 'dmy' or 'mdy'.",
                "date_order",
            )
    if len(unordered):
        context.reading.date_order = context.date_orders[cells.name] = order
        if not context.options.date_order:
            context.add_note(
                f"Column '{cells.name}' is read as {order}. `date_order` overrides that."
            )
    if is_serial.any():
        add_serial_note(cells.name, context)
    format_1_dates = None
    if max_year is not None and max_year != DEFAULT_MAX_YEAR:
        format_1_dates = cells.expand_to_rows(_assemble_dates(components, order, None))
        context.add_note(
            f"In column '{cells.name}', two-digit years are read as {max_year - 99} to {max_year}. "
            "Write four digits to override that."
        )
    # A requested or declared order is final, so no other file's order replaces it.
    is_source = ~is_present if requested_order else np.ones_like(is_present)
    return ParsedColumn(
        dates,
        "date",
        ColumnFormat(max_year=max_year, has_slash_dates=has_slash_dates),
        cells.select_source(is_source),
        format_1_dates,
        utc_offsets=cells.expand_to_rows(_compute_offsets(components)),
    )


def add_serial_note(name: str, context: ReadContext) -> None:
    context.add_note(
        f"In column '{name}', numbers are read as a spreadsheet's serial dates: 45300 is "
        "2024-01-09. `types` overrides that."
    )


def _convert_serials(serials: Floats) -> Dates:
    return np.asarray(SERIAL_EPOCH + np.round(serials * 86_400).astype("timedelta64[s]"))


def _split_words(name: str) -> str:
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name).casefold()


def _choose_max_year(
    name: str, components: pd.DataFrame, order: DateOrder, context: ReadContext
) -> int | None:
    """The latest year that two digits stand for. None if every year has four digits."""
    years = components["first"].fillna(components["year"]) if order == "ymd" else components["year"]
    if not len(years := years[years < 100]):
        return None
    if context.expected_types is not None:
        return context.get_format(name).max_year
    # Years on both sides of the default limit, such as 65 and 72, are not a century apart.
    last = DEFAULT_MAX_YEAR % 100
    spans_limit = years.between(last - 9, last).any() and years.between(last + 1, last + 10).any()
    if spans_limit or _BIRTH_NAME.search(_split_words(name)):
        return date.today().year
    return DEFAULT_MAX_YEAR


def _are_seasons(text: pa.Array) -> bool:
    """Whether all cells are ranges of years, such as 2010-11 and 2011-12."""
    if not matches_pattern(text, r"^\d{4}[-/]\d\d$").all():
        return False
    return all((int(cell[:4]) + 1) % 100 == int(cell[5:]) for cell in text.to_pylist())


def _infer_date_order(
    unordered: pd.DataFrame, default_order: DateOrder | None
) -> tuple[DateOrder, DateOrder | None]:
    """The order that parses the most cells, and an alternative if one parses as many."""
    unordered = unordered.drop_duplicates(["first", "middle", "year"])
    orders: list[DateOrder] = ["dmy", "mdy", "ymd"]
    error_counts = {
        order: int(np.isnat(_assemble_dates(unordered, order, None)).sum()) for order in orders
    }
    best_order = min(orders, key=error_counts.__getitem__)
    if default_order and error_counts[default_order] == error_counts[best_order]:
        return default_order, None
    # Dates with dots are never month-first.
    is_tied = (
        best_order == "dmy"
        and error_counts["mdy"] == error_counts["dmy"]
        and unordered["dot"].isna().any()
    )
    return best_order, "mdy" if is_tied else None


def _compute_offsets(components: pd.DataFrame) -> Floats:
    """UTC offsets in seconds. NaN for a time without a zone."""
    hours = components["zone"].fillna(components["utc"])
    return np.asarray(60 * (hours * 60 + np.copysign(components["zone_minute"].fillna(0), hours)))


def _assemble_dates(components: pd.DataFrame, order: DateOrder, max_year: int | None) -> Dates:
    """NaT where the components are not a valid date."""
    first, middle, year = components["first"], components["middle"], components["year"]
    day, month = (middle, first) if order == "mdy" else (first, middle)
    if order == "ymd":
        day, year = year.where(first.notna()), first.fillna(year)
    max_year = max_year or DEFAULT_MAX_YEAR
    year = year.where(year > 99, max_year - (max_year - year) % 100)
    month = month.fillna(components["month"]).fillna(components["name"]).fillna(1)
    day = day.fillna(components["day"]).fillna(1)
    hour = (components["hour"] % 12 + components["half"]).fillna(components["hour"]).fillna(0)
    minute, second = components["minute"].fillna(0), components["second"].fillna(0)
    offset = np.nan_to_num(_compute_offsets(components)) / 60
    months = ((year.fillna(0) - 1970) * 12 + month - 1).to_numpy(np.int64).astype("datetime64[M]")
    days = months + (day - 1).to_numpy(np.int64).astype("timedelta64[D]")
    is_valid = year.notna() & month.between(1, 12) & (days.astype("datetime64[M]") == months)
    is_valid &= (hour <= 24) & (minute < 60) & (second < 61)
    microseconds = (((hour * 60 + minute - offset) * 60 + second) * 1e6).round().to_numpy(np.int64)
    return np.where(
        is_valid, days + microseconds.astype("timedelta64[us]"), np.datetime64("NaT", "us")
    )
