"""Detecting columns that identify rows or groups of rows, and time columns."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from heldout_core import limits
from heldout_core.arrays import Floats, Ints

MIN_ROWS = 20
MIN_YEAR = 1500
PERSON_CONFIDENCE = 3
_ENTITY = (
    "(subject|subj|patient|participant|respondent|user|customer|client|person|individual|student"
    "|employee|member|speaker|author|writer|household|account|driver|player|animal|donor"
    "|患者|病人|用户|客户|受试者|学生)"
)
_NUMBER = "(number|num|no|nr|nbr|#|key|name|index|idx|序号)"
_ID = "(id|uuid|guid|identifier|编号|学号)"
# (confidence, name pattern, minimum distinct count, maximum fraction of rows with one value)
_NAME_RULES = (
    (
        PERSON_CONFIDENCE,
        re.compile(rf"(.* )?{_ENTITY} ?({_ID}|{_NUMBER}|code)|{_ID} {_ENTITY}"),
        5,
        0.5,
    ),
    (PERSON_CONFIDENCE, re.compile(_ENTITY), 10, 0.25),
    (2, re.compile(rf"(.* )?{_ID}|{_ID} .*|.*编号"), 10, 0.25),
    (1, re.compile(rf"(.* )?{_NUMBER}"), 50, 0.05),
)
_TIME = re.compile(
    r"(.* )?(timestamp|datetime|date|unix)( .*)?|ts|time|year|month|week|day|.*(时间戳|日期|年份)"
)
_SHARED_CATEGORY = re.compile(
    r"(.* )?(shop|store|branch|outlet|.*zone|region|district|city|town|neighbou?rhood|.*location"
    r"|postcode|postal|zip|zipcode|product|brand|category|type|门店|地区|城市)"
    rf"( ?({_ID}|{_NUMBER}|code))?"
)
# The largest unit first.
_TIME_COMPONENTS = [
    re.compile(rf"(.* )?({names})")
    for names in (
        "year|yr|年|年份",
        "quarter|qtr",
        "month|mnth|mon|mo|月|月份",
        "week|wk",
        "day|dy|日",
        "hour|hr|时",
        "minute",
    )
]
_CODE = r"[A-Za-z][\w-]*\d[\w-]*|[\da-fA-F-]{8,}"


def find_fractional_columns(frame: pd.DataFrame) -> set[str]:
    """The columns with fractions in their first rows. Vectorized, for wide tables."""
    head = frame.iloc[:100].select_dtypes(float)
    numbers = head.to_numpy(float)
    return set(head.columns[(np.floor(numbers) < numbers).any(axis=0)].tolist())


def _is_discrete(column: pd.Series[Any]) -> bool:
    if column.dtype.kind != "f":
        return column.dtype.kind != "M"
    numbers = column.to_numpy()
    return not (np.floor(numbers) < numbers).any()


def is_unique_key(column: pd.Series[Any]) -> bool:
    """Whether each row has a unique string or integer."""
    if len(column) < MIN_ROWS or not _is_discrete(column):
        return False
    return column.iloc[:1000].is_unique and not column.hasnans and column.is_unique


def find_identifiers(frame: pd.DataFrame, candidates: Sequence[str]) -> dict[str, int]:
    """The `candidates` that identify rows or groups, each with a confidence from 1 to 3."""
    if len(frame) < MIN_ROWS:
        return {}
    fractional_columns = find_fractional_columns(frame)
    discrete_columns = (
        name for name in candidates if name not in fractional_columns and _is_discrete(frame[name])
    )
    confidences = {name: _score_identifier(frame, name) for name in discrete_columns}
    return {name: confidence for name, confidence in confidences.items() if confidence}


def _score_identifier(frame: pd.DataFrame, name: str) -> int:
    column = frame[name]
    codes, distinct = pd.factorize(column)
    counts = np.bincount(codes[codes >= 0], minlength=1)
    top_fraction = int(counts.max()) / max(int(counts.sum()), 1)
    for confidence, pattern, min_distinct, max_fraction in _NAME_RULES:
        if (
            pattern.fullmatch(_normalize_name(name))
            and len(distinct) >= min_distinct
            and top_fraction <= max_fraction
        ):
            return confidence
    is_text = column.dtype.kind != "f"
    if len(distinct) == len(column):
        # Unique numbers are identifiers if they are dense, or monotonic and so leak the row order.
        is_dense = is_text or column.max() - column.min() < 2 * len(column)
        return int(is_dense or column.is_monotonic_increasing or column.is_monotonic_decreasing)
    if len(distinct) < MIN_ROWS or top_fraction > 0.1:
        return 0
    are_codes = is_text and bool(np.all(distinct[:1000].str.fullmatch(_CODE)))
    return int(are_codes or _has_contiguous_groups(frame, codes))


def _has_contiguous_groups(frame: pd.DataFrame, codes: Ints) -> bool:
    """Whether each value's rows are contiguous and share an attribute, such as a subject's age."""
    is_same_run = codes[1:] == codes[:-1]
    run_count = len(codes) - np.count_nonzero(is_same_run)
    if run_count != codes.max() + 1 or run_count > len(codes) / 3:
        return False
    attribute_count = 0
    for _, column in frame.items():
        other_codes = pd.factorize(column)[0]
        is_change = other_codes[1:] != other_codes[:-1]
        # An attribute's values recur in later runs, unlike those of a coarser sort key.
        attribute_count += (
            not is_change[is_same_run].any() and is_change.sum() > 2 * other_codes.max()
        )
    return bool(attribute_count >= 1)


def find_group_column(frame: pd.DataFrame, confidences: dict[str, int]) -> str | None:
    """The most confident identifier whose values repeat. Of nested identifiers, the outermost."""
    group_counts = {name: frame[name].nunique() for name in confidences}
    repeating = [name for name in confidences if group_counts[name] < frame[name].count()]
    ranked = sorted(repeating, key=lambda name: (-confidences[name], -group_counts[name], name))
    group_column = next(iter(ranked), None)
    for name in ranked[1:]:
        if group_column and confidences[name] == confidences[group_column]:
            group_column = (
                name if frame.groupby(group_column)[name].nunique().max() == 1 else group_column
            )
    return group_column


def is_numeric_time(name: str, numbers: Floats) -> bool:
    """Whether these numbers are times, by their name or as Unix seconds or milliseconds."""
    return bool(_TIME.fullmatch(_normalize_name(name))) or _is_unix_time(numbers)


def _is_unix_time(numbers: Floats) -> bool:
    head = numbers[:1].sum()
    return any(9e8 * unit < head < 2.2e9 * unit for unit in (1, 1000))


def is_calendar_time(column: pd.Series[Any]) -> bool:
    """Whether these are dates or years, as opposed to times since each subject's own start."""
    if column.dtype.kind == "M":
        return True
    return bool(_TIME.fullmatch(_normalize_name(str(column.name))) and column.min() >= MIN_YEAR)


def find_time_components(names: Sequence[str]) -> list[str]:
    """The columns that spell a time together, such as year, month and day, in that order."""
    matches = (
        [name for name in names if pattern.fullmatch(_normalize_name(name))]
        for pattern in _TIME_COMPONENTS
    )
    components = [matching_names[0] for matching_names in matches if matching_names]
    # Days and hours alone describe a cycle.
    has_long_unit = components and any(
        pattern.fullmatch(_normalize_name(components[0])) for pattern in _TIME_COMPONENTS[:3]
    )
    return components if has_long_unit else []


def is_time_name(name: str) -> bool:
    return any(pattern.fullmatch(_normalize_name(name)) for pattern in (_TIME, *_TIME_COMPONENTS))


def is_person_name(name: str) -> bool:
    """Whether the name is that of a subject, patient, customer or the like."""
    return any(
        pattern.fullmatch(_normalize_name(name))
        for confidence, pattern, _, _ in _NAME_RULES
        if confidence == PERSON_CONFIDENCE
    )


def is_shared_category_name(name: str) -> bool:
    """Whether the name is that of a place or a product, whose values new rows usually share."""
    return bool(_SHARED_CATEGORY.fullmatch(_normalize_name(name)))


def may_be_shared_identifier(name: str) -> bool:
    """False for a person, and for a bare `id`, which identifies what the rows are about."""
    return not is_person_name(name) and not re.fullmatch(f"{_ID}|{_NUMBER}", _normalize_name(name))


def has_identifier_name(name: str) -> bool:
    return any(pattern.fullmatch(_normalize_name(name)) for _, pattern, _, _ in _NAME_RULES)


def is_numbering(column: pd.Series[Any]) -> bool:
    """Whether the numbers count from 0 or 1 with few gaps."""
    return _is_discrete(column) and column.min() in (0, 1) and column.max() < 1.3 * column.nunique()


def is_contiguous(codes: Ints) -> bool:
    """Whether there are several codes, and the rows of each are mostly adjacent."""
    run_count = 1 + np.count_nonzero(codes[1:] != codes[:-1])
    return bool(1 < run_count <= 1.5 * (codes.max() + 1))


@lru_cache(limits.COLUMNS)
def _normalize_name(name: str) -> str:
    return " ".join(re.findall(r"#|[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name))).casefold()


def is_sorted_by(column: pd.Series[Any]) -> bool:
    """Whether the values are nearly monotonic, and varied enough to split by."""
    dates = column.dropna()
    if len(dates) < max(MIN_ROWS, 0.9 * len(column)):
        return False
    steps = np.sign(np.diff(dates.to_numpy()).astype(float))
    is_monotonic = abs(steps.sum()) >= 0.96 * np.count_nonzero(steps)
    return bool(is_monotonic and dates.value_counts(normalize=True).iloc[0] <= 0.15)
