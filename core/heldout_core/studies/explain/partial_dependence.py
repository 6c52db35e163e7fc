"""Partial dependence: the mean prediction for the same rows, at each value of a column."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from heldout_core.arrays import Floats, Ints
from heldout_core.fitting.predictions import Predictions
from heldout_core.studies.explain.held_out_model import HeldOutModel, Replacement
from heldout_core.studies.explain.variables import Column, Variable

MAX_POINTS = 8
MAX_DONOR_ROWS = 5_000
MIN_ROWS_PER_POINT, MAX_ROWS_PER_POINT = 20, 500


@dataclass(frozen=True)
class PartialDependence:
    variable: Variable
    values: list[float]
    outputs: Floats  # (values, classes), or (values, 1) in a regression


def compute_partial_dependences(
    groups: Sequence[list[Column]],
    model: HeldOutModel,
    predictions: Predictions,
    row_budget: int,
    generator: np.random.Generator,
) -> list[PartialDependence]:
    """Return a curve for each group's first column. Of a date's curves, return the steepest.

    All features of the group come from a donor row at the value, so that they stay consistent.
    """
    donor_pool = generator.permutation(predictions.indices)[:MAX_DONOR_ROWS]
    curves = [
        (group, variable, points)
        for group in groups
        for variable in group[0].variables
        if variable.kind != "length"
        and len(points := _choose_points(variable, model, donor_pool)) > 1
    ]
    if not curves:
        return []
    point_count = sum(len(points) for _, _, points in curves)
    row_count = min(max(row_budget // point_count, MIN_ROWS_PER_POINT), MAX_ROWS_PER_POINT)
    indices = _select_representative_rows(predictions, row_count)
    replacements = [
        Replacement(
            indices,
            generator.choice(donors, row_count),
            [index for column in group for index in column.feature_indices],
        )
        for group, _, points in curves
        for donors in points.values()
    ]
    means = (outputs.reshape(row_count, -1).mean(axis=0) for outputs in model.predict(replacements))
    by_column: dict[str, list[PartialDependence]] = {}
    for _, variable, points in curves:
        curve = PartialDependence(variable, [*points], np.array([next(means) for _ in points]))
        by_column.setdefault(variable.column, []).append(curve)
    return [
        max(candidates, key=lambda curve: np.ptp(curve.outputs, axis=0).max())
        for candidates in by_column.values()
    ]


def _select_representative_rows(predictions: Predictions, row_count: int) -> Ints:
    """Take evenly spaced quantiles of the prediction, so that few rows have the mean of all."""
    outputs, weights = predictions.outputs, predictions.weights
    keys = outputs if outputs.ndim == 1 else outputs.argmax(axis=1) + outputs.max(axis=1) / 2
    order = np.argsort(keys, kind="stable")
    totals = np.arange(1, len(order) + 1) if weights is None else weights[order].cumsum()
    quantiles = (np.arange(row_count) + 0.5) / row_count
    return predictions.select(order[totals.searchsorted(quantiles * totals[-1])]).indices


def _choose_points(variable: Variable, model: HeldOutModel, pool: Ints) -> dict[float, Ints]:
    """Return the frequent categories, or the medians of quantile bins, each with its rows."""
    values = variable.decode(model.rows.values, pool)
    pool, values = pool[~np.isnan(values)], values[~np.isnan(values)]
    levels, counts = np.unique(values, return_counts=True)
    if variable.categories is not None:
        levels = levels[np.argsort(-counts, kind="stable")[:MAX_POINTS]]
    if len(levels) <= MAX_POINTS:
        return {float(level): pool[values == level] for level in levels}
    # A frequent value, such as zero, counts as one bin, so that the other values get the rest.
    masses = counts.clip(max=max(np.median(counts), (counts.sum() - counts.max()) / MAX_POINTS))
    bin_of_level = (MAX_POINTS * (masses.cumsum() - masses / 2) / masses.sum()).astype(int)
    bins = bin_of_level[levels.searchsorted(values)]
    return {
        float(np.quantile(values[bins == index], 0.5, method="lower")): pool[bins == index]
        for index in np.unique(bins)
    }
