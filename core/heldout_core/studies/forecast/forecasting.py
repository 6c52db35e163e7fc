"""Extrapolation of a learning curve to more rows, with a backtest on its largest sizes."""

import math
from collections.abc import Sequence

import numpy as np

from heldout_core.arrays import Floats
from heldout_core.evaluation.metrics import convert_to_loss
from heldout_core.formatting import round_significant
from heldout_core.schema import Row
from heldout_core.studies.forecast.curve import (
    Curve,
    CurveSampling,
    ForecastDeclined,
    convert_to_error,
    extract_usable_curve,
)
from heldout_core.studies.forecast.power_law import PowerLawPosterior
from heldout_core.studies.forecast.schema import (
    MAX_SIZE_FACTOR,
    BacktestPoint,
    Forecast,
    ForecastPoint,
    GoalEstimate,
    GoalState,
)

SIZE_FACTORS = np.array([2.0, 4.0])
MAX_WIDENING = 2
# An interval whose ends differ by more than this factor is uninformative.
MAX_INTERVAL_RATIO = 20


def compute_forecast(
    rows: Sequence[Row], sampling: CurveSampling, metric: str = "loss", goal: float | None = None
) -> Forecast:
    """Extrapolate `rows`, which are sorted by size. `goal` is a validation score in `metric`."""
    forecast = Forecast()
    try:
        curve = extract_usable_curve(rows, "loss", sampling)
        forecast.sizes = [round(size) for size in curve.sizes]
        forecast.backtest, forecast.widening = _run_backtest(curve)
        sizes = SIZE_FACTORS * curve.sizes[-1]
        forecast.points = _build_points(sizes, _predict_quantiles(curve, sizes, forecast.widening))
    except ForecastDeclined as reason:
        forecast.declined = str(reason)
    if goal is not None:
        forecast.goal = _estimate_goal(rows, sampling, metric, goal, forecast.declined)
    forecast.text = forecast.format_text(rows[-1]["validation_loss"], "validation_rmse" in rows[-1])
    return forecast


def _run_backtest(curve: Curve) -> tuple[list[BacktestPoint], float]:
    """Predict the last doubling from smaller sizes. Also return the widening that covers it."""
    # Sizes are rounded, so half of the largest can be a little more than half.
    fitted_size_count = max(2, np.count_nonzero(curve.sizes <= 0.55 * curve.sizes[-1]))
    holdout = curve[fitted_size_count:]
    quantiles = PowerLawPosterior.fit(curve[:fitted_size_count]).predict_interval(holdout.sizes)
    low, median, high = quantiles
    bound = np.where(holdout.validation_errors < median, low, high)
    relative_errors = np.log(holdout.validation_errors / median) / np.log(bound / median)
    points = [
        BacktestPoint(**point.model_dump(), measured=measured, covered=bool(relative_error <= 1))
        for point, measured, relative_error in zip(
            _build_points(holdout.sizes, quantiles),
            holdout.validation_errors,
            relative_errors,
            strict=True,
        )
    ]
    return points, max(1.0, float(relative_errors.max()))


def _predict_quantiles(curve: Curve, sizes: Floats, widening: float) -> Floats:
    if widening > MAX_WIDENING:
        raise ForecastDeclined("the curve's smaller sizes predict its largest badly")
    quantiles = PowerLawPosterior.fit(curve).predict_interval(sizes, widening)
    low, _, high = quantiles
    if (high > MAX_INTERVAL_RATIO * low)[sizes <= SIZE_FACTORS[-1] * curve.sizes[-1]].any():
        raise ForecastDeclined("the curve is too noisy, which more repeats would correct")
    return quantiles


def _build_points(sizes: Floats, quantiles: Floats) -> list[ForecastPoint]:
    return [
        ForecastPoint(
            train_size=round(size),
            validation_loss=median,
            validation_loss_low=low,
            validation_loss_high=high,
        )
        for size, (low, median, high) in zip(sizes, quantiles.T, strict=True)
    ]


def _estimate_goal(
    rows: Sequence[Row],
    sampling: CurveSampling,
    metric: str,
    score: float,
    decline_reason: str | None,
) -> GoalEstimate:
    if (size := _find_size_meeting_goal(rows, metric, score)) is not None:
        return GoalEstimate(metric=metric, score=score, state="reached", rows=size)
    try:
        if decline_reason:
            raise ForecastDeclined(decline_reason)
        curve = extract_usable_curve(rows, metric, sampling)
        sizes = curve.sizes[-1] * np.geomspace(1, MAX_SIZE_FACTOR, 21)
        quantiles = _predict_quantiles(curve, sizes, _run_backtest(curve)[1])
    except ForecastDeclined as reason:
        return GoalEstimate(metric=metric, score=score, state="declined", declined=str(reason))
    low, median, high = (
        _interpolate_crossing(sizes, bound, convert_to_error(metric, score, sampling))
        for bound in quantiles
    )
    state: GoalState = "out_of_reach"
    if high:
        state = "likely"
    elif low:
        state = "uncertain"
    return GoalEstimate(
        metric=metric,
        score=score,
        state=state,
        rows=median,
        rows_low=low,
        rows_high=high,
    )


def _find_size_meeting_goal(rows: Sequence[Row], metric: str, score: float) -> int | None:
    """Return the smallest size from which every measured `metric` is `score` or better."""
    size = None
    for row in reversed(rows):
        value = row[f"validation_{metric}"] if row["state"] == "fitted" else None
        if value is None or convert_to_loss(metric, value) > convert_to_loss(metric, score):
            break
        size = row["train_size"]
    return size


def _interpolate_crossing(sizes: Floats, errors: Floats, goal_error: float) -> int | None:
    """Return the size, above `sizes[0]`, at which `errors` first reach `goal_error`."""
    if not (indices_below := np.flatnonzero(errors <= goal_error)).size:
        return None
    segment = [indices_below[0], max(indices_below[0] - 1, 0)]
    size = math.exp(
        np.interp(math.log(goal_error), np.log(errors[segment]), np.log(sizes[segment]))
    )
    return max(round(round_significant(size, 3)), round(sizes[0]) + 1)
