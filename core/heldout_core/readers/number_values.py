"""Judging parsed numbers by their values: sentinels, and the decimal mark and unit of new cells."""

from collections.abc import Mapping

import numpy as np

from heldout_core.arrays import Floats
from heldout_core.errors import InvalidInput
from heldout_core.readers.column_format import (
    PLAUSIBLE_FACTOR,
    ColumnFormat,
    DecimalMark,
    ValueRange,
)
from heldout_core.readers.options import ReadContext

DECIMAL_MARK_BY_DELIMITER: dict[str | None, DecimalMark] = {",": ".", ";": ","}
# With a lower ratio to the training median, percentages are not plainly 100 times its scale.
MIN_PERCENT_RATIO = 3
_NINES = [999, 999.9, 9_999, 9_999.9, 99_999, 999_999, 9_999_999, 99_999_999, 999_999_999]
SENTINELS = frozenset([*_NINES, *(-number for number in [*_NINES, 99, 99.9, 999.25])])
MIN_ROW_COUNT = 20
MIN_DISTINCT_COUNT = 10
# A sentinel's distance from the other values, in multiples of their range. Prices and top-coded
# amounts also end in nines, so a positive number needs a wider gap.
MIN_NEGATIVE_GAP, MIN_POSITIVE_GAP = 2, 5
# The last three digits of prices in cents, such as 19 and 4.99. Beside those, 999 is a price.
PRICE_ENDINGS = [900, 990, *range(99, 1000, 100)]


def clean_numbers(
    name: str, values: Floats, unit: str | None, context: ReadContext
) -> tuple[Floats, list[float]]:
    """Return `values` on a model's scale and with NaN where they are missing, and the sentinels."""
    if (is_infinite := np.isinf(values)).any():
        context.add_warning(
            f"In column '{name}', {is_infinite.sum():,} infinite value(s) are read as missing."
        )
        values = np.where(is_infinite, np.nan, values)
    if context.options.missing is not None:
        return _convert_unit(name, values, unit, context), []
    if context.expected_types is None:
        sentinels = _detect_sentinels(values)
    else:
        sentinels = _find_new_sentinels(values, context.get_format(name))
    for sentinel in sentinels:
        context.add_warning(
            f"In column '{name}', {sentinel:.10g} is far from all other values, and is read as "
            "missing. `missing` overrides that."
        )
    if known_sentinels := [*sentinels, *context.get_format(name).sentinels]:
        values = np.where(np.isin(values, known_sentinels), np.nan, values)
    return _convert_unit(name, values, unit, context), sentinels


def _detect_sentinels(values: Floats) -> list[float]:
    """Uses the column's own values only, never their relation to another column."""
    if len(values) < MIN_ROW_COUNT:
        return []
    if not SENTINELS & {np.fmin.reduce(values), np.fmax.reduce(values)}:
        return []
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    # A column can have several sentinels, such as -9999 and -999, so all are set aside at first.
    start, end = 0, len(distinct)
    while start < end and distinct[start] < 0 and distinct[start] in SENTINELS:
        start += 1
    while start < end and distinct[end - 1] in SENTINELS:
        end -= 1
    if len(others := distinct[start:end]) < 2:
        return []
    is_varied, low, high = len(others) >= MIN_DISTINCT_COUNT, float(others[0]), float(others[-1])
    are_prices = np.mean(np.isin(np.round(others * 100) % 1000, PRICE_ENDINGS)) > 0.5
    sentinels = []
    for index in [*range(start), *range(end, len(distinct))]:
        number, is_repeated = float(distinct[index]), counts[index] > 1
        if number < 0:
            # Among amounts, such as incomes, the sign sets a sentinel apart.
            is_sentinel = _is_far_below(number, low, high) or (
                low >= 0 and is_varied and is_repeated
            )
        else:
            is_far = number - high >= MIN_POSITIVE_GAP * (high - low)
            is_sentinel = is_far and is_varied and is_repeated and not are_prices
        if is_sentinel:
            sentinels.append(number)
    return sentinels


def _find_new_sentinels(values: Floats, column_format: ColumnFormat) -> list[float]:
    """The negative sentinels that the training column lacked, judged by its range alone."""
    if (value_range := column_format.value_range) is None:
        return []
    low, high = value_range.minimum, value_range.maximum
    candidates = SENTINELS.intersection(values[values < min(low, 0)].tolist())
    return [
        number
        for number in sorted(candidates.difference(column_format.sentinels))
        if _is_far_below(number, low, high)
    ]


def _is_far_below(number: float, low: float, high: float) -> bool:
    return low - number >= MIN_NEGATIVE_GAP * (high - low)


def choose_decimal_mark(
    name: str,
    values_by_mark: Mapping[DecimalMark, Floats],
    file_mark: DecimalMark | None,
    context: ReadContext,
) -> DecimalMark | None:
    """The mark of a column whose cells, such as 2.500, all parse with either mark.

    `file_mark` is the mark that the file's other columns show. Returns None if nothing decides.
    """
    column_format = context.get_format(name)
    expected_mark = file_mark or column_format.decimal
    if (value_range := column_format.value_range) is None:
        return expected_mark
    differs = values_by_mark["."] != values_by_mark[","]
    default_mark = expected_mark or "."
    other_mark: DecimalMark = "," if default_mark == "." else "."
    fits_default, fits_other = (
        value_range.is_plausible(values_by_mark[mark][differs])
        for mark in (default_mark, other_mark)
    )
    needs_other = fits_other & ~fits_default
    if not needs_other.any():
        return default_mark if (fits_default & ~fits_other).any() else expected_mark
    delimiter_mark = DECIMAL_MARK_BY_DELIMITER.get(context.reading.delimiter)
    if expected_mark is None or (file_mark is None and other_mark == delimiter_mark):
        # Each cell must need that mark, so that no cell's value depends on the other rows.
        if needs_other.all():
            return other_mark
    elif fits_other.sum() <= fits_default.sum():
        return expected_mark
    point_value, comma_value = (
        values_by_mark[mark][differs][needs_other.argmax()] for mark in (".", ",")
    )
    raise InvalidInput(
        f"In column '{name}', a cell is {point_value:.10g} with a decimal point and "
        f"{comma_value:.10g} with a decimal comma. Its notation suggests '{default_mark}', but "
        f"the training values suggest '{other_mark}'. Set `decimal` to ',' or '.'.",
        "decimal",
    )


def _convert_unit(name: str, values: Floats, unit: str | None, context: ReadContext) -> Floats:
    """Return `values`, whose cells have the symbol `unit`, on the training column's scale."""
    column_format = context.get_format(name)
    if unit and column_format.unit and unit != column_format.unit:
        raise InvalidInput(
            f"Column '{name}' has the unit {unit}, but had {column_format.unit} in training. "
            f"Convert its values to {column_format.unit}.",
            "file",
        )
    if (unit == "%") == (column_format.unit == "%") or column_format.value_range is None:
        return values
    if (new_range := ValueRange.from_values(values)) is None:
        return values
    if factor := _find_percent_factor(new_range.median_magnitude, column_format, context):
        # Rounding makes 7% the same float as 0.07.
        return values if factor == 1 else np.round(values * factor, 12)
    example = new_range.median_magnitude
    if unit:
        problem = f"{example:g}% can mean {example:g} or {example / 100:g}"
        suggestion = "Write plain numbers, as the training file did."
    else:
        problem = f"{example:g} can mean {example:g}% or {example * 100:g}%"
        suggestion = "Write each value with a percent sign, as the training file did."
    raise InvalidInput(f"In column '{name}', {problem}. {suggestion}", "file")


def _find_percent_factor(
    magnitude: float, column_format: ColumnFormat, context: ReadContext
) -> float | None:
    """For a column that has percent signs in only one of the two files. None if ambiguous."""
    assert column_format.value_range
    training_magnitude = column_format.value_range.median_magnitude
    ratio = magnitude / training_magnitude
    if column_format.unit != "%":
        if training_magnitude <= 1:
            return 0.01 if ratio >= MIN_PERCENT_RATIO else None
        return 1 if ratio <= 100 / MIN_PERCENT_RATIO else None
    if magnitude > 1 or ratio > 1 / PLAUSIBLE_FACTOR:
        return 1
    # A workbook stores the percent cell 12% as 0.12.
    is_below_range = magnitude < column_format.value_range.min_magnitude
    return 100 if is_below_range and context.reading.format == "xlsx" else None
