"""The user's columns as variables that a rule or a plot can name, decoded from the features."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from heldout_core.arrays import Floats, Ints, Values
from heldout_core.data.feature_schema import CYCLE_DAYS, FeatureSchema
from heldout_core.formatting import format_number

SECONDS_PER_DAY, SECONDS_PER_HOUR = 86_400, 3_600
# Day 0 is 1970-01-01.
WEEKDAYS = "Thursday", "Friday", "Saturday", "Sunday", "Monday", "Tuesday", "Wednesday"
EXACT_DIGITS = 10


@dataclass(frozen=True)
class Variable:
    """A number or category column, a text's length, or a date's instant, hour or weekday."""

    column: str
    label: str
    kind: Literal["number", "category", "length", "date", "hour", "weekday"]
    feature_index: int
    """For an hour or a weekday, the index of the cycle's sine. Its cosine follows."""
    categories: Sequence[str] | None = None

    def decode(self, values: Values, indices: Ints) -> Floats:
        """Return numbers or category indices for the rows `indices`, with NaN where missing."""
        cells = values[indices, self.feature_index]
        if self.kind == "length":
            return np.array([len(text) or np.nan for text in cells], dtype=float)
        numbers: Floats = cells.astype(float)
        if self.kind == "category":
            return np.where(numbers < 0, np.nan, numbers)
        if self.kind in ("number", "date"):
            return numbers
        angles = np.arctan2(numbers, values[indices, self.feature_index + 1].astype(float))
        period = SECONDS_PER_DAY * CYCLE_DAYS["day" if self.kind == "hour" else "week"]
        seconds = np.round(angles / (2 * np.pi) * period) % period
        return np.asarray(seconds // (SECONDS_PER_HOUR if self.kind == "hour" else SECONDS_PER_DAY))

    def format_value(self, value: float) -> str:
        if self.categories is not None:
            return self.categories[int(value)]
        if self.kind == "date":
            instant = np.datetime64(round(value * SECONDS_PER_DAY), "s")
            return str(np.datetime_as_string(instant, "auto")).replace("T", " ")
        # A year has no thousands separator.
        text = format_number(value, EXACT_DIGITS)
        return text.replace(",", "") if abs(value) < 10_000 else text


@dataclass(frozen=True)
class Column:
    name: str
    label: str
    feature_indices: list[int]
    variables: list[Variable]


def list_columns(feature_schema: FeatureSchema) -> list[Column]:
    columns: dict[str, Column] = {}
    for index, feature in enumerate(feature_schema.features):
        name, label = feature.name, feature_schema.get_column_name(feature.name)
        column = columns.setdefault(name, Column(name, label, [], []))
        column.feature_indices.append(index)
        # A phase in the year does not determine the month exactly, so it gets no variable.
        if feature.is_missing_indicator or feature.wave == "cos" or feature.cycle == "year":
            continue
        if feature.type == "image":
            continue
        if feature.cycle == "day":
            variable = Variable(name, f"the hour of {label}", "hour", index)
        elif feature.cycle == "week":
            variable = Variable(name, f"the weekday of {label}", "weekday", index, WEEKDAYS)
        elif feature.type == "text":
            variable = Variable(name, f"the length of {label}", "length", index)
        else:
            variable = Variable(name, label, feature.type, index, feature.categories)
        column.variables.append(variable)
    return list(columns.values())
