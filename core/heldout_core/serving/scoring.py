"""Scoring a tested model on later labelled rows.

The result depends only on the export and on the given rows, so it reveals nothing that is sealed.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from heldout_core.arrays import Ints, select_weights
from heldout_core.data.row_keys import combine_columns, encode_groups, isolate_missing
from heldout_core.data.spec import SplitSpec
from heldout_core.evaluation.intervals import IntervalEstimator
from heldout_core.evaluation.metrics import convert_to_loss, list_metrics
from heldout_core.schema import ResponseModel, Row
from heldout_core.serving.export import Export
from heldout_core.serving.labelled_rows import LabelledRows
from heldout_core.serving.predictions import compute_outputs, list_input_warnings

type Change = Literal["worse", "better", "none"]


class MetricScore(ResponseModel):
    metric: str
    """The name of the metric, such as `accuracy`."""
    score: float | None
    """On the given rows. Null where the metric is undefined."""
    score_low: float | None
    """The lower end of the 95% interval of `score`."""
    score_high: float | None
    """The upper end of the 95% interval of `score`."""
    test_score: float | None
    """From the run's test evaluation."""
    test_score_low: float | None
    """The lower end of the 95% interval of `test_score`."""
    test_score_high: float | None
    """The upper end of the 95% interval of `test_score`."""
    change: Change | None
    """`none` if chance explains the difference at the 95% level. Null without both intervals."""


class Scores(ResponseModel):
    row_count: int
    """The number of rows that were scored."""
    rows: list[MetricScore]
    """One for each metric, with 95% intervals. The run's own metric is first."""
    notes: list[str]
    """Caveats that apply to the intervals."""
    warnings: list[str]
    """Rows that were left out, and columns that are unlike those of the training rows."""


@dataclass(frozen=True)
class _Estimate:
    value: float | None
    low: float | None
    high: float | None

    def to_row(self, name: str) -> Row:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


def score_rows(export: Export, rows: LabelledRows) -> Scores:
    predictor = export.predictor
    spec = export.card["spec"]
    is_scored = rows.is_scored
    outputs = compute_outputs(export, rows.inputs)[is_scored]
    labels = rows.labels[is_scored]
    weights = select_weights(rows.weights, is_scored)
    units, is_ordered, notes = _find_resampling_units(rows, SplitSpec(**spec["split"]))
    estimator = IntervalEstimator(
        labels, None if units is None else units[is_scored], is_ordered, weights
    )
    scores = predictor.scorer.compute_scores(outputs, labels, "new", weights)
    intervals = estimator.estimate_intervals(outputs, predictor.scorer)
    metrics = list_metrics(len(predictor.feature_schema.classes))
    metric_scores = []
    for metric in sorted(metrics, key=lambda metric: metric != spec["metric"]):
        new = _Estimate(scores[f"new_{metric}"], *intervals[metric])
        test = _Estimate(
            *(export.card["test"].get(f"test_{metric}{end}") for end in ("", "_low", "_high"))
        )
        row = new.to_row("score") | test.to_row("test_score")
        metric_scores.append(
            MetricScore(metric=metric, change=_compare_estimates(metric, new, test), **row)
        )
    notes += [
        note.replace("test row", "row")
        for note in estimator.list_notes(predictor.feature_schema.positive)
    ]
    warnings = rows.warnings + list_input_warnings(export, rows.inputs)
    return Scores(row_count=len(labels), rows=metric_scores, notes=notes, warnings=warnings)


def _find_resampling_units(
    rows: LabelledRows, split: SplitSpec
) -> tuple[Ints | None, bool, list[str]]:
    """Return the run's kind of unit for each row, whether those are times, and notes."""
    ids = rows.inputs.ids
    columns = rows.inputs.columns
    notes = []
    if names := split.group_columns:
        if {*names} <= ids.keys():
            cells = pd.DataFrame({name: ids[name] for name in names}).astype("str")
            return isolate_missing(encode_groups(cells, names, split.group_stem)), False, []
        notes.append(
            f"The rows lack a column of split.group={split.group!r}, so the intervals may be too "
            "narrow."
        )
    if (names := split.time_columns) and {*names} <= columns.keys():
        cells = pd.DataFrame({name: np.asarray(columns[name]) for name in names})
        return combine_columns(cells, names), True, notes
    if split.time_columns or split.adjacent_rows == "together":
        return np.arange(len(rows.labels)), True, [*notes, "The rows are assumed to be in order."]
    return None, False, notes


def _compare_estimates(metric: str, new: _Estimate, test: _Estimate) -> Change | None:
    """Test the difference of two independent scores, with the variances that their intervals imply.

    This is the method of variance estimates recovery (MOVER), which allows for skewed intervals.
    """
    if new.value is None or test.value is None:
        return None
    difference = new.value - test.value
    new_end, test_end = (new.low, test.high) if difference > 0 else (new.high, test.low)
    if new_end is None or test_end is None:
        return None
    if abs(difference) <= math.hypot(new_end - new.value, test_end - test.value):
        return "none"
    return "worse" if convert_to_loss(metric, difference) > 0 else "better"
