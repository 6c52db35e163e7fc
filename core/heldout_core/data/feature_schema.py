"""Encoding a table's cells as a matrix of values: numbers, category codes, text and image ids."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import Field

from heldout_core import limits
from heldout_core.arrays import Floats, Values, stack_columns
from heldout_core.data.image_encoding import PIXELS, ImageEncoding, compute_image_ids
from heldout_core.data.label_types import LabelType, parse_labels
from heldout_core.data.spec import DisplayNames, Task
from heldout_core.readers.booleans import are_booleans, parse_boolean, select_boolean_labels
from heldout_core.readers.column_format import (
    DEFAULT_FORMAT,
    DEFAULT_MAX_YEAR,
    ColumnFormat,
    ValueRange,
)
from heldout_core.readers.images import IMAGE_COLUMN
from heldout_core.readers.table import ColumnType, DateOrder, Table
from heldout_core.readers.text_columns import is_missing_marker
from heldout_core.readers.time_zones import ColumnTimeZone, Times, compute_local_times
from heldout_core.schema import StoredModel

MISSING, UNKNOWN = -1, -2
MIN_MISSING_COUNT = 10
MAX_TARGET_COLUMNS = 32
# Two-digit years in new rows can be up to this much earlier than the first training date.
EARLIER_YEAR_COUNT = 10
CYCLE_DAYS = {"day": 1, "week": 7, "year": 365.2425}
Cycle = Literal["day", "week", "year"]
CYCLES: tuple[Cycle, ...] = ("day", "week", "year")


def count_target_columns(class_count: int) -> int:
    """Count the features of one text column or one target-encoded categorical column."""
    return 1 if class_count <= 2 else min(class_count, MAX_TARGET_COLUMNS)


def normalize_label(text: str) -> str:
    """Return a key that is equal for variants of a label: `Yes` and `yes`, or `1` and `1.0`."""
    with suppress(ValueError):
        return repr(float(text))
    return " ".join(unicodedata.normalize("NFKC", text).split()).casefold()


class LabelIndex:
    """Maps a label to its index in a list, by exact match or else by normalized match."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._exact_indices = {label: index for index, label in enumerate(labels)}
        self._normalized_indices = {
            normalize_label(label): index for label, index in self._exact_indices.items()
        }
        self._boolean_indices = {
            parse_boolean(label): self._exact_indices[label]
            for label in select_boolean_labels(labels)
        }

    def __getitem__(self, label: str) -> int:
        if label in self._exact_indices:
            return self._exact_indices[label]
        key = normalize_label(label)
        if key in self._normalized_indices:
            return self._normalized_indices[key]
        return self._boolean_indices.get(parse_boolean(key), UNKNOWN)


class Feature(StoredModel):
    """One column of values. A date has several: days since 1970, and its phase in each cycle."""

    name: str
    type: Literal["number", "category", "date", "text", "image"] = "number"
    categories: list[str] | None = None
    cycle: Cycle | None = None
    wave: Literal["sin", "cos"] | None = None
    is_missing_indicator: bool = False
    """Whether this is a missing-value indicator for a number or date, which can be predictive."""
    component: int | None = Field(default=None, exclude=True)
    """An index into an image's embedding. Only `FeatureSchema.embed_images` sets it."""

    @cached_property
    def _category_index(self) -> LabelIndex:
        return LabelIndex(self.categories or [])

    def encode(self, cells: Any, *, has_format: bool) -> Values:
        """A category becomes its index, MISSING or UNKNOWN. A missing text becomes empty.

        With `has_format`, which format 1 lacks, a marker that is not a category is MISSING.
        """
        if self.type == "text":
            return np.where(pd.isna(cells), "", np.asarray(cells, dtype=object))
        if self.type == "image":
            return compute_image_ids(cells)
        if self.is_missing_indicator:
            return np.asarray(pd.isna(cells), dtype=float)
        if self.type == "number":
            return np.asarray(getattr(cells, "array", cells))
        if self.type == "category":
            codes, unique_values = pd.factorize(cells)
            category_indices = []
            for label in unique_values.tolist():
                index = self._category_index[label]
                is_missing = index == UNKNOWN and has_format and is_missing_marker(label)
                category_indices.append(MISSING if is_missing else index)
            return np.asarray(np.array([*category_indices, MISSING])[codes], dtype=float)
        days = _convert_to_days(cells)
        if self.cycle is None:
            return days
        # Round, so that a sine or cosine that is zero at all these dates is exactly constant.
        angles = 2 * np.pi * (days / CYCLE_DAYS[self.cycle] % 1)
        return np.round(np.sin(angles) if self.wave == "sin" else np.cos(angles), 6)


class FeatureSchema(StoredModel):
    """The target, classes and feature definitions. It is inferred from unsealed rows only."""

    target: str
    classes: list[str]
    """The class labels as strings from the training file. Empty in a regression."""
    label_type: LabelType = "string"
    """The type of the labels that predictions return."""
    positive: int | None = None
    features: list[Feature]
    identifiers: list[str] = []
    """Columns that predictions pass through."""
    date_orders: dict[str, DateOrder] = {}
    """The training file's field order in dates such as 01/02/2024, by column."""
    time_zones: dict[str, ColumnTimeZone] = {}
    """By date column. Empty for a table of format 1, whose features use UTC."""
    boolean_columns: list[str] | None = None
    """The feature columns of type `boolean`. None in format 1, which did not record them."""
    marks: dict[str, Any] = {}
    """The training file's `missing` and `decimal` options, which also apply to new rows."""
    formats: dict[str, ColumnFormat] = {}
    """The parsing decisions of each feature column and the target. Empty in format 1."""
    display_names: DisplayNames = DisplayNames()
    scales_binary_pixels: bool | None = None
    """Whether new pixels of only 0 and 1 are black and white. None: unless they are integers."""
    image_shape: tuple[int, ...] | None = None
    """Set if each row is the uint8 pixels of one image, as in an array data set."""
    image_encoding: ImageEncoding | None = None
    """Set if a feature is an image, and for an array data set whose run has a backbone."""

    @property
    def task(self) -> Task:
        return "classification" if self.classes else "regression"

    @cached_property
    def columns(self) -> dict[str, ColumnType]:
        """The table's columns that the features come from."""
        return {feature.name: feature.type for feature in self.features}

    @property
    def numeric_columns(self) -> list[int]:
        """Indices into `features`, as are `text_columns` and `high_cardinality_columns`."""
        types = (feature.type for feature in self.features)
        return [
            index for index, feature_type in enumerate(types) if feature_type in ("number", "date")
        ]

    @property
    def text_columns(self) -> list[int]:
        return [index for index, feature in enumerate(self.features) if feature.type == "text"]

    @cached_property
    def image_index(self) -> int | None:
        """The index of the feature that holds image ids. There is at most one."""
        indices = (index for index, feature in enumerate(self.features) if feature.type == "image")
        return next(indices, None)

    @property
    def default_image_encoder(self) -> str | None:
        return self.image_encoding.default_encoder if self.image_encoding else None

    @property
    def high_cardinality_columns(self) -> list[int]:
        """The columns with too many categories for one-hot encoding."""
        category_counts = (len(feature.categories or []) for feature in self.features)
        return [index for index, count in enumerate(category_counts) if count > limits.CATEGORIES]

    @property
    def width(self) -> int:
        """The maximum number of columns that an encoder outputs, before polynomial expansion."""
        category_counts = (
            len(feature.categories) for feature in self.features if feature.categories is not None
        )
        indicator_count = sum(
            min(count + 1, limits.CATEGORIES)
            for count in category_counts
            if count <= limits.CATEGORIES
        )
        supervised_count = len(self.text_columns) + len(self.high_cardinality_columns)
        score_count = supervised_count * count_target_columns(len(self.classes))
        return len(self.numeric_columns) + indicator_count + score_count

    @property
    def typed_classes(self) -> NDArray[Any]:
        return parse_labels(self.classes, self.label_type)

    @cached_property
    def boolean_categories(self) -> dict[str, list[str]]:
        """The values that each boolean feature column had in training."""
        categories = {
            feature.name: feature.categories for feature in self.features if feature.categories
        }
        if self.boolean_columns is None:
            return {name: values for name, values in categories.items() if are_booleans(values)}
        return {name: categories[name] for name in self.boolean_columns if name in categories}

    def encode(
        self, columns: Mapping[str, Any] | pd.DataFrame, utc_offsets: Mapping[str, Floats]
    ) -> tuple[Values, list[str]]:
        """Return the values (rows, features) of typed `columns`, and time zone warnings.

        `utc_offsets` has an array for each column of `time_zones`.
        """
        times = {
            name: zone.convert(name, np.asarray(columns[name], "datetime64[us]"), utc_offsets[name])
            for name, zone in self.time_zones.items()
        }
        values = [
            feature.encode(
                _select_cells(feature, columns, times), has_format=feature.name in self.formats
            )
            for feature in self.features
        ]
        warnings = [converted.warning for converted in times.values() if converted.warning]
        return stack_columns(values, object if self.text_columns else float), warnings

    def replace_fields(self, **changes: Any) -> Self:
        """`model_copy` would keep the cached properties."""
        fields = {name: getattr(self, name) for name in type(self).model_fields}
        return type(self)(**fields | changes)

    def embed_images(self, image_encoder: str | None) -> Self:
        """Return the schema in which the image is the numbers that `image_encoder` outputs.

        Pixels without other columns get the schema of an array data set.
        """
        if self.image_encoding is None or image_encoder is None:
            return self
        if self.image_shape and image_encoder == PIXELS:
            return self
        if image_encoder not in self._embedded_schemas:
            name = IMAGE_COLUMN
            before = list[Feature]()
            after = list[Feature]()
            if (index := self.image_index) is not None:
                name = self.features[index].name
                before, after = self.features[:index], self.features[index + 1 :]
            width = self.image_encoding.get_width(image_encoder)
            components = [Feature(name=name, component=component) for component in range(width)]
            has_only_pixels = image_encoder == PIXELS and not before and not after
            self._embedded_schemas[image_encoder] = self.replace_fields(
                features=[*before, *components, *after],
                image_shape=self.image_encoding.pixel_shape if has_only_pixels else None,
                image_encoding=None,
            )
        return self._embedded_schemas[image_encoder]

    @cached_property
    def _embedded_schemas(self) -> dict[str, Self]:
        return {}

    def get_column_name(self, name: str) -> str:
        return self.display_names.columns.get(name, name)

    def get_feature_name(self, feature: Feature) -> str:
        name = self.get_column_name(feature.name)
        if feature.is_missing_indicator:
            return f"{name} = (missing)"
        if feature.component is not None:
            return f"{name}[{feature.component}]"
        return f"{name} ({feature.cycle}, {feature.wave})" if feature.cycle else name

    def get_class_names(self, labels: Sequence[str] | None = None) -> list[str]:
        return [self.display_names.classes.get(label, label) for label in labels or self.classes]


def describe_features(
    table: Table, column_names: Sequence[str], time_column: str | None
) -> list[Feature]:
    """Build the features of the columns `column_names`.

    `time_column` orders the split, so it gets no trend feature: every scored row is beyond its
    training range.
    """
    features = []
    for name in column_names:
        column = table.get_cells(name)
        if table.types[name] == "number":
            features.append(Feature(name=name))
        elif table.types[name] == "date":
            local_times = compute_local_times(column.to_numpy(), table.get_utc_offsets(name))
            if name != time_column:
                features.append(Feature(name=name, type="date"))
            features += [
                Feature(name=name, type="date", cycle=cycle, wave=wave)
                for cycle in _detect_cycles(_convert_to_days(local_times[~np.isnat(local_times)]))
                for wave in ("sin", "cos")
            ]
        elif table.types[name] in ("text", "image"):
            features.append(Feature(name=name, type=table.types[name]))
            continue
        else:
            categories = sorted(column.dropna().unique())
            features.append(Feature(name=name, type="category", categories=categories))
            continue
        if MIN_MISSING_COUNT <= table.count_missing(name) <= len(column) - MIN_MISSING_COUNT:
            features.append(Feature(name=name, type=table.types[name], is_missing_indicator=True))
    return features


def describe_formats(table: Table, column_names: Iterable[str]) -> dict[str, ColumnFormat]:
    """Complete the table's parsing decisions with what its rows show."""
    formats = {}
    for name in column_names:
        column_format = table.formats.get(name, DEFAULT_FORMAT)
        cells = table.get_cells(name)
        changes: dict[str, Any] = {}
        if table.types[name] == "number":
            changes["value_range"] = ValueRange.from_values(cells)
        elif table.types[name] == "category":
            numbers = pd.to_numeric(cells.drop_duplicates(), errors="coerce")
            numbers = numbers[np.isfinite(numbers)]
            changes["ambiguous_numbers"] = sorted(set(map(float, numbers[numbers.duplicated()])))
        elif table.types[name] == "date" and column_format.max_year is None and cells.count():
            max_year = max(cells.max().year, cells.min().year - EARLIER_YEAR_COUNT + 99)
            changes["max_year"] = min(max_year, DEFAULT_MAX_YEAR)
        formats[name] = column_format.model_copy(update=changes)
    return formats


def _select_cells(
    feature: Feature, columns: Mapping[str, Any] | pd.DataFrame, times: Mapping[str, Times]
) -> Any:
    """Return the feature's input cells: local times for a cycle, and instants for a trend."""
    if feature.name not in times:
        return columns[feature.name]
    return times[feature.name].local_times if feature.cycle else times[feature.name].instants


def _convert_to_days(dates: Any) -> Floats:
    time_since_epoch = np.asarray(dates, dtype="datetime64[us]") - np.datetime64(0, "us")
    return np.asarray(time_since_epoch / np.timedelta64(1, "D"))


def _detect_cycles(days: Floats) -> list[Cycle]:
    """Return the cycles that are shorter than the range of `days` and at least two steps long."""
    unique_days = np.unique(days)
    median_step = np.median(np.diff(unique_days)) if len(unique_days) > 1 else np.inf
    return [
        cycle
        for cycle in CYCLES
        if 2 * median_step <= CYCLE_DAYS[cycle] < unique_days[-1] - unique_days[0]
    ]
