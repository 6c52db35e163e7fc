"""Result rows that have each score, or each paired difference, with its interval."""

from heldout_core.evaluation.intervals import Interval, IntervalEstimator
from heldout_core.evaluation.metrics import Scorer
from heldout_core.evaluation.scored_rows import ScoredRows
from heldout_core.schema import Row


def attach_intervals(scores: Row, intervals: dict[str, Interval]) -> Row:
    """`scores` are keyed by `<part>_<metric>`, and `intervals` by metric."""
    row = Row()
    for name, value in scores.items():
        low, high = intervals[name.partition("_")[2]] if value is not None else (None, None)
        row |= {name: value, f"{name}_low": low, f"{name}_high": high}
    return row


def subtract_scores(
    first: tuple[ScoredRows, Scorer],
    second: tuple[ScoredRows, Scorer],
    part: str,
    interval_estimator: IntervalEstimator,
) -> Row:
    """Return the first model's scores minus the second's on the same rows."""
    first_scores, second_scores = (
        rows.compute_scores(scorer, part) for rows, scorer in (first, second)
    )
    differences = {
        name: None
        if None in (first_scores[name], second_scores[name])
        else first_scores[name] - second_scores[name]
        for name in first_scores
    }
    intervals = interval_estimator.estimate_difference_intervals(
        *((rows.outputs, scorer) for rows, scorer in (first, second))
    )
    return attach_intervals(differences, intervals)
