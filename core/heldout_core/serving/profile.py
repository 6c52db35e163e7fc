"""A summary of the columns of a run's unsealed rows, against which new rows are checked."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from heldout_core.arrays import Arrays, Floats, Ints, Mask, Values
from heldout_core.data.feature_schema import MISSING, Feature
from heldout_core.data.rows import UnsealedRows

QUANTILE_LEVELS = np.linspace(0, 1, 21)
# A column's categories count as complete if each has this many rows, and if the table is so long
# that few rows from the same source can have an unseen category in any column.
MIN_CATEGORY_ROWS, MAX_UNSEEN_ROW_RATE = 5, 0.03
# A single value is far out of range if it is at least this many spans beyond the nearer extreme.
MIN_MARGIN_SPANS = 4.0
# The span of a short-tailed column, in standard deviations.
SHORT_TAIL_SPAN = 4.0


@dataclass(frozen=True, eq=False)
class Profile:
    """Each array has an entry for each of `indices`. Statistics that do not apply are NaN."""

    indices: Ints
    """Into `FeatureSchema.features`: one feature for each column."""
    present_counts: Floats
    missing_rates: Floats
    novelty_rates: Floats
    """An estimate of how often a new value is an unseen category, or outside the extremes."""
    has_fixed_categories: Mask
    minima: Floats
    maxima: Floats
    lower_limits: Floats
    upper_limits: Floats
    magnitude_counts: Floats
    magnitude_quantiles: Floats
    """(columns, QUANTILE_LEVELS): of the absolute values other than zero."""

    @classmethod
    def fit(cls, rows: UnsealedRows) -> Self | None:
        """Return None for images, whose pixels are validated instead."""
        if rows.feature_schema.image_shape:
            return None
        features, first_indices = rows.feature_schema.features, dict[str, int]()
        for index, feature in enumerate(features):
            first_indices.setdefault(feature.name, index)
        indices = [
            i
            for i in first_indices.values()
            if not features[i].is_missing_indicator and features[i].type != "image"
        ]
        if not indices:
            return None
        columns = [_describe_column(features[index], rows.values[:, index]) for index in indices]
        arrays = {name: np.array([column[name] for column in columns]) for name in columns[0]}
        category_column_count = sum(feature.type == "category" for feature in features)
        if category_column_count / len(rows.values) > MAX_UNSEEN_ROW_RATE:
            arrays["has_fixed_categories"][:] = False
        return cls.load(arrays | {"indices": np.array(indices)})

    def save(self) -> Arrays:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @classmethod
    def load(cls, arrays: Arrays) -> Self:
        return cls(**arrays)


def find_missing(feature: Feature, values: Values) -> Mask:
    if feature.type == "text":
        return np.asarray(values == "")
    if feature.type == "category":
        return np.asarray(values == MISSING)
    return np.isnan(values.astype(float))


def _describe_column(feature: Feature, values: Values) -> dict[str, object]:
    is_missing = find_missing(feature, values)
    present = values[~is_missing]
    statistics: dict[str, object] = {
        "present_counts": float(len(present)),
        "missing_rates": is_missing.mean(),
        "novelty_rates": 2 / (len(present) + 2),
        "has_fixed_categories": False,
        "magnitude_counts": 0.0,
        "magnitude_quantiles": np.full(len(QUANTILE_LEVELS), np.nan),
    } | dict.fromkeys(("minima", "maxima", "lower_limits", "upper_limits"), np.nan)
    if feature.type == "text" or feature.cycle or not len(present):
        return statistics
    numbers = present.astype(float)
    if feature.type == "category":
        counts = np.unique(numbers, return_counts=True)[1]
        return statistics | {
            # The Good-Turing estimate.
            "novelty_rates": (np.sum(counts == 1) + 1) / (len(numbers) + 2),
            "has_fixed_categories": counts.min() >= MIN_CATEGORY_ROWS,
        }
    minimum, maximum = float(numbers.min()), float(numbers.max())
    statistics |= {"minima": minimum, "maxima": maximum}
    if 0 < (span := maximum - minimum) < np.inf:
        # The span is many standard deviations in a long-tailed column, whose extremes vary more.
        standardized_span = 1 / float(np.std((numbers - minimum) / span))
        margin = span * max(MIN_MARGIN_SPANS, standardized_span - SHORT_TAIL_SPAN)
        statistics |= {"lower_limits": minimum - margin, "upper_limits": maximum + margin}
    if feature.type == "number" and len(magnitudes := np.abs(numbers[numbers != 0])):
        statistics |= {
            "magnitude_counts": float(len(magnitudes)),
            "magnitude_quantiles": np.quantile(magnitudes, QUANTILE_LEVELS, method="nearest"),
        }
    return statistics
