"""Extraction of the segment of a learning curve that can be extrapolated."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from heldout_core.arrays import Floats
from heldout_core.evaluation.metrics import LOSSES
from heldout_core.schema import Row
from heldout_core.studies.panels import get_axis_label

MIN_SIZE_COUNT = 3
MIN_SIZE_RATIO = 1.4
# The largest error ratios that noise explains: over the whole curve, and among its largest sizes.
MAX_OVERALL_RATIO = 1.05
MAX_LOCAL_RATIO = 1.3


class ForecastDeclined(Exception):
    """The message is a clause of the forecast's text, which says why there is no forecast."""


@dataclass(frozen=True)
class CurveSampling:
    """What a curve's noise and decay rate depend on, besides its sizes."""

    unit_count: int
    """The number of independent scored rows, groups or time blocks."""
    sample_count: int = 1
    """The number of training sets that are averaged at each size."""
    is_linear: bool = False


@dataclass(frozen=True)
class Curve:
    """Errors at increasing sizes. An error is a loss, or 1 minus a score."""

    sizes: Floats
    validation_errors: Floats
    train_errors: Floats
    sampling: CurveSampling

    def __getitem__(self, index: slice) -> Self:
        return replace(
            self,
            sizes=self.sizes[index],
            validation_errors=self.validation_errors[index],
            train_errors=self.train_errors[index],
        )


def convert_to_error(metric: str, score: float, sampling: CurveSampling) -> float:
    if metric in LOSSES:
        return score * score if metric == "rmse" else score
    # A continuity correction of half an error keeps the logarithm finite for a perfect score.
    return 1 - score + (0 if metric == "r2" else 0.5 / sampling.unit_count)


def extract_usable_curve(rows: Sequence[Row], metric: str, sampling: CurveSampling) -> Curve:
    """Build a curve from `rows`, which are sorted by size, or raise `ForecastDeclined`."""
    metric_label = f"validation {get_axis_label(metric)}"
    columns = f"validation_{metric}", f"train_{metric}"
    if rows[-1]["state"] != "fitted":
        raise ForecastDeclined(f"a fit at the largest size {rows[-1]['state']}")
    if any(rows[-1][column] is None for column in columns):
        raise ForecastDeclined(f"the {get_axis_label(metric)} is undefined at the largest size")
    if _is_constant_model(rows[-1]):
        raise ForecastDeclined("even at the largest size the model predicts the same for every row")
    errors_by_size = {
        row["train_size"]: [convert_to_error(metric, row[column], sampling) for column in columns]
        for row in rows
        if row["state"] == "fitted"
        and all(row[column] is not None for column in columns)
        and not _is_constant_model(row)
    }
    if (size_count := len(errors_by_size)) < MIN_SIZE_COUNT:
        qualifier = "" if size_count == len(rows) else " at which the model learned something"
        raise ForecastDeclined(
            f"it takes {MIN_SIZE_COUNT} sizes{qualifier}, and the curve has {size_count}"
        )
    points = [(size, *errors_by_size[size]) for size in sorted(errors_by_size)]
    sizes, validation_errors, train_errors = np.array(points, dtype=float).T
    if validation_errors.min() <= 0:
        raise ForecastDeclined(f"the {metric_label} is already perfect")
    return _trim_before_peak(Curve(sizes, validation_errors, train_errors, sampling), metric_label)


def _is_constant_model(row: Row) -> bool:
    """Trees make no split on very few rows, and that plateau does not predict larger sizes."""
    r2 = row.get("train_r2")
    return row.get("train_roc_auc") == 0.5 or (r2 is not None and abs(r2) < 1e-9)


def _trim_before_peak(curve: Curve, metric_label: str) -> Curve:
    """Drop the sizes before the maximum error, which is often at the interpolation threshold."""
    sizes, errors = curve.sizes, curve.validation_errors

    def check_ratio(later_index: int, earlier_index: int, max_ratio: float) -> None:
        if errors[later_index] > max_ratio * errors[earlier_index]:
            raise ForecastDeclined(
                f"the {metric_label} is worse at {sizes[later_index]:,.0f} rows "
                f"than at {sizes[earlier_index]:,.0f}"
            )

    check_ratio(-1, int(errors.argmin()), MAX_LOCAL_RATIO)
    check_ratio(-1, 0, MAX_OVERALL_RATIO)
    check_ratio(-2, -3, MAX_LOCAL_RATIO)
    if (peak_index := int(errors.argmax())) <= len(errors) - MIN_SIZE_COUNT:
        curve = curve[peak_index:]
    if sizes[-1] < MIN_SIZE_RATIO * curve.sizes[0]:
        raise ForecastDeclined(
            f"the sizes from {curve.sizes[0]:,.0f} to {sizes[-1]:,.0f} lie too close"
        )
    return curve
