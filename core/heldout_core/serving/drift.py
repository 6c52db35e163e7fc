"""Warnings about new rows that are unlike a model's training rows.

Each check requires evidence that rows from the same source would hardly give, whatever their count.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import bdtrc

from heldout_core.arrays import Floats, Mask, Values
from heldout_core.data.feature_schema import UNKNOWN, Feature, FeatureSchema
from heldout_core.formatting import format_count, format_list, format_number
from heldout_core.serving.inputs import PredictionInputs
from heldout_core.serving.profile import QUANTILE_LEVELS, Profile, find_missing

MAX_WARNINGS, MAX_QUOTED_CATEGORIES, MAX_QUOTED_LENGTH = 20, 3, 40
# In fewer rows, no count is significant, so only single values are checked.
MIN_BATCH_ROWS = 3
MAX_P_VALUE = 1e-7
# Added to a rate of the training rows, since it is an estimate.
RATE_STANDARD_ERRORS = 4
MIN_MISSING_RATE = 0.02
# A column has left its range if this fraction of its values is this many spans beyond it.
MIN_OUTSIDE_FRACTION, OUTSIDE_SPANS = 0.25, 0.1
# The median must change by this factor, and the distribution by this Kolmogorov distance.
MIN_UNIT_FACTOR, MIN_UNIT_DISTANCE = 1.5, 0.4
UNIT_SAMPLE_SIZE = 2000


def detect_drift(
    profile: Profile, feature_schema: FeatureSchema, inputs: PredictionInputs
) -> list[str]:
    """Return at most one warning for each column."""
    warnings = []
    for index in _select_columns_to_check(profile, feature_schema, inputs.values):
        feature_index = profile.indices[index]
        feature = feature_schema.features[feature_index]
        values = inputs.values[:, feature_index]
        column = _ColumnCheck(profile, index, feature, values, find_missing(feature, values))
        if problem := column.describe_problem(inputs.columns):
            warnings.append(f"Column '{feature.name}' {problem}")
    if (omitted_count := len(warnings) - MAX_WARNINGS) > 0:
        warnings[MAX_WARNINGS:] = [
            f"Warnings about {format_count(omitted_count, 'more column')} are omitted."
        ]
    return warnings


def _select_columns_to_check(
    profile: Profile, feature_schema: FeatureSchema, values: Values
) -> list[int]:
    """Return indices into `profile`. For single rows, one comparison clears nearly all columns."""
    if len(values) >= MIN_BATCH_ROWS:
        return list(range(len(profile.indices)))
    if values.dtype == object:
        values = values.copy()
        values[:, feature_schema.text_columns] = np.nan
    numbers = values[:, profile.indices].astype(float)
    is_suspect = (numbers < profile.lower_limits) | (numbers > profile.upper_limits)
    is_suspect |= (numbers == UNKNOWN) & profile.has_fixed_categories
    return np.flatnonzero(is_suspect.any(axis=0)).tolist()


@dataclass(frozen=True)
class _ColumnCheck:
    profile: Profile
    index: int
    feature: Feature
    values: Values
    is_missing: Mask

    def describe_problem(self, columns: Mapping[str, Any]) -> str | None:
        if problem := self._describe_missing_values():
            return problem
        if self.feature.type == "category":
            return self._describe_unseen_categories(columns[self.feature.name])
        if self.feature.type == "text" or self.is_missing.all():
            return None
        numbers = self.values.astype(float)
        return self._describe_unit_change(numbers) or self._describe_outliers(numbers)

    def _describe_missing_values(self) -> str | None:
        training_rate = self.profile.missing_rates[self.index]
        if self.is_missing.mean() < (1 + training_rate) / 2:
            return None
        training_count = self.profile.present_counts[self.index] / max(1 - training_rate, 1e-9)
        if not _is_excess(self.is_missing, max(training_rate, MIN_MISSING_RATE), training_count):
            return None
        return (
            f"is empty in {_format_row_count(self.is_missing)}, but was in {training_rate:.0%} of "
            "the training rows. Check the source of the column."
        )

    def _describe_unseen_categories(self, cells: Any) -> str | None:
        is_unseen = np.asarray(self.values == UNKNOWN)
        if not is_unseen.any():
            return None
        if not self.profile.has_fixed_categories[self.index] and not self._is_novel(is_unseen):
            return None
        labels = pd.Series(np.asarray(cells, dtype=object)[is_unseen]).value_counts().index
        quoted = [f"'{str(label)[:MAX_QUOTED_LENGTH]}'" for label in labels]
        return (
            f"has unseen categories in {_format_row_count(is_unseen)}: "
            f"{format_list(quoted, MAX_QUOTED_CATEGORIES)}. No training row has them, so the model "
            "cannot use them. Check their spelling."
        )

    def _describe_unit_change(self, numbers: Floats) -> str | None:
        """Detect a distribution that differs from the training rows', and fits once rescaled."""
        quantiles = self.profile.magnitude_quantiles[self.index]
        magnitudes = np.abs(numbers[~self.is_missing & (numbers != 0)])
        magnitudes = np.sort(magnitudes[:: len(magnitudes) // UNIT_SAMPLE_SIZE + 1])
        # A repeated value, as in variants of one row, is a single observation.
        if np.isnan(quantiles[0]) or not len(magnitudes) or magnitudes[0] == magnitudes[-1]:
            return None
        median, training_median = (
            float(array[len(array) // 2]) for array in (magnitudes, quantiles)
        )
        factor = median / training_median
        if 1 / MIN_UNIT_FACTOR < factor < MIN_UNIT_FACTOR or not 0 < factor < np.inf:
            return None
        distance = _compute_kolmogorov_distance(magnitudes, quantiles)
        # The Dvoretzky-Kiefer-Wolfowitz bound, for two samples.
        sample_size = 1 / (1 / len(magnitudes) + 1 / self.profile.magnitude_counts[self.index])
        if distance < MIN_UNIT_DISTANCE or np.exp(-2 * sample_size * distance**2) > MAX_P_VALUE:
            return None
        if _compute_kolmogorov_distance(magnitudes / factor, quantiles) > distance / 3:
            return None
        return (
            f"may have changed its unit: its values are about {format_number(factor, 2)} times "
            f"those of the training rows (median magnitude {format_number(median)}, was "
            f"{format_number(training_median)}). Convert it to the training unit."
        )

    def _describe_outliers(self, numbers: Floats) -> str | None:
        profile, index = self.profile, self.index
        minimum = float(profile.minima[index])
        maximum = float(profile.maxima[index])
        is_outlier = (numbers < profile.lower_limits[index]) | (
            numbers > profile.upper_limits[index]
        )
        # New dates are expected to be later than the training dates.
        if self.feature.type == "number":
            margin = OUTSIDE_SPANS * (maximum - minimum)
            is_outside = (numbers < minimum - margin) | (numbers > maximum + margin)
            is_common = is_outside[~self.is_missing].mean() >= MIN_OUTSIDE_FRACTION
            if is_common and self._is_novel(is_outside):
                is_outlier = is_outside
        if not is_outlier.any():
            return None
        row_index = int(is_outlier.argmax())
        value, low, high = map(self._format_value, (numbers[row_index], minimum, maximum))
        return (
            f"is far out of range in {_format_row_count(is_outlier)}: row {row_index + 1:,} has "
            f"{value}, and the training rows have {low} to {high}. Check the values and their unit."
        )

    def _is_novel(self, is_new_value: Mask) -> bool:
        return _is_excess(
            is_new_value[~self.is_missing],
            self.profile.novelty_rates[self.index],
            self.profile.present_counts[self.index],
        )

    def _format_value(self, value: float) -> str:
        if self.feature.type == "date":
            return str(np.datetime64(int(np.floor(value)), "D"))
        return format_number(value, 6)


def _is_excess(is_event: Mask, training_rate: float, training_count: float) -> bool:
    """Return whether a one-sided binomial test finds more events than `training_rate` explains."""
    standard_error = np.sqrt(training_rate * (1 - training_rate) / max(training_count, 1))
    rate = min(training_rate + RATE_STANDARD_ERRORS * standard_error, 1)
    return bool(bdtrc(is_event.sum() - 1, len(is_event), rate) < MAX_P_VALUE)


def _compute_kolmogorov_distance(sorted_values: Floats, quantiles: Floats) -> float:
    """Return the largest gap between the empirical distribution and the levels of `quantiles`."""
    below = np.searchsorted(sorted_values, quantiles, "left") / len(sorted_values)
    at_or_below = np.searchsorted(sorted_values, quantiles, "right") / len(sorted_values)
    return float(np.maximum(below - QUANTILE_LEVELS, QUANTILE_LEVELS - at_or_below).max())


def _format_row_count(is_selected: Mask) -> str:
    return f"{int(is_selected.sum()):,} of {format_count(len(is_selected), 'row')}"
