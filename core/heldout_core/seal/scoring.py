"""The test evaluation: the only code that scores a run's sealed rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from heldout_core.arrays import Floats, select_weights
from heldout_core.data.rows import SealedRows, UnsealedRows
from heldout_core.evaluation.class_tables import compute_per_class_scores, count_binary_outcomes
from heldout_core.evaluation.interval_rows import attach_intervals, subtract_scores
from heldout_core.evaluation.intervals import IntervalEstimator
from heldout_core.evaluation.metrics import DECISION_METRICS, Scorer, compute_row_losses
from heldout_core.evaluation.scored_rows import ScoredRows
from heldout_core.evaluation.thresholds import DEFAULT_THRESHOLD, ThresholdRule
from heldout_core.formatting import format_count, format_list
from heldout_core.schema import ResponseModel, Row
from heldout_core.seal.finalists import Finalist

OUTLIER_LOSS_SHARE, MAX_OUTLIER_FRACTION = 0.5, 0.01


class TestScores(ResponseModel):
    rows: list[Row] = []
    """Each finalist's settings and scores, the champion first, and last the trivial baseline.
    `made_outside` marks a model whose predictions were made outside the service."""
    differences: list[Row] = []
    """First minus second: for each pair of finalists, and for the champion and the baseline."""
    thresholds: list[Row] = []
    """For two classes: each model's test scores at its frozen threshold and at 0.5."""
    per_class: list[Row] = []
    """Precision, recall and F1 on training, validation and test rows."""
    confusion: list[Row] = []
    """Each finalist's test row counts, or sums of weights: a list for each true class."""
    curves: list[Row] = []
    """Test scores by epoch, for finalists that kept checkpoints."""
    outliers: Row | None = None
    """If up to 1% of the test rows cause half of the champion's loss: its scores without them."""
    threshold_rule: ThresholdRule | None = None
    """The rule that chose the thresholds, if the request or the run's spec gave one."""
    notes: list[str] = []
    """Caveats that apply to the scores."""


@dataclass(frozen=True)
class EvaluatedFinalist:
    finalist: Finalist
    parts: dict[str, ScoredRows]

    @property
    def outputs(self) -> Floats:
        return self.parts["test"].outputs

    @property
    def scorer(self) -> Scorer:
        return self.finalist.scorer

    def compute_scores(self, part: str) -> Row:
        return self.parts[part].compute_scores(self.scorer, part)

    def add_model_id(self, rows: Iterable[Row]) -> list[Row]:
        return [{"model_id": self.finalist.model_id} | row for row in rows]


def evaluate_finalists(
    finalists: Sequence[Finalist], baseline: Finalist, unsealed: UnsealedRows, sealed: SealedRows
) -> tuple[TestScores, list[EvaluatedFinalist]]:
    interval_estimator = IntervalEstimator.for_split(
        sealed.labels, sealed.groups, sealed.times, sealed.weights
    )
    *evaluated_finalists, evaluated_baseline = evaluated_models = [
        _predict_parts(finalist, sealed) for finalist in (*finalists, baseline)
    ]
    pairs = *combinations(evaluated_finalists, 2), (evaluated_finalists[0], evaluated_baseline)
    result = TestScores(
        rows=[_build_score_row(evaluated, interval_estimator) for evaluated in evaluated_models],
        differences=[
            _build_difference_row(first, second, interval_estimator) for first, second in pairs
        ],
        curves=[
            row
            for evaluated in evaluated_finalists
            for row in evaluated.add_model_id(_score_epochs(evaluated.finalist, sealed))
        ],
        outliers=_score_without_outliers(evaluated_finalists[0]),
        notes=[
            *sealed.notes,
            *_list_notes(finalists, unsealed, sealed),
            *interval_estimator.list_notes(unsealed.feature_schema.positive),
        ],
    )
    class_names = unsealed.feature_schema.get_class_names(sealed.classes)
    for evaluated in evaluated_models if class_names else ():
        result.per_class += evaluated.add_model_id(
            compute_per_class_scores(evaluated.parts, evaluated.scorer, class_names)
        )
        if len(unsealed.feature_schema.classes) == 2:
            result.thresholds += evaluated.add_model_id(
                _score_thresholds(evaluated, interval_estimator)
            )
    for evaluated in evaluated_finalists if class_names else ():
        counts = evaluated.parts["test"].compute_confusion_matrix(
            evaluated.scorer, len(class_names)
        )
        result.confusion += evaluated.add_model_id(
            [{"classes": class_names, "counts": counts.tolist()}]
        )
    return result, evaluated_finalists


def _predict_parts(finalist: Finalist, sealed: SealedRows) -> EvaluatedFinalist:
    parts = {
        "train": finalist.training_predictions.scored_rows,
        "validation": finalist.validation_predictions.scored_rows,
        "test": ScoredRows(finalist.predict_test_rows(sealed), sealed.labels, sealed.weights),
    }
    return EvaluatedFinalist(finalist, parts)


def _build_score_row(evaluated: EvaluatedFinalist, interval_estimator: IntervalEstimator) -> Row:
    row = evaluated.finalist.row.copy()
    if evaluated.finalist.fit.model.is_external:
        row["made_outside"] = True
    if evaluated.scorer.threshold is not None:
        row["threshold"] = evaluated.scorer.threshold
        for part in "train", "validation":
            row |= evaluated.compute_scores(part)
    scores = evaluated.compute_scores("test")
    return row | attach_intervals(
        scores, interval_estimator.estimate_intervals(evaluated.outputs, evaluated.scorer)
    )


def _score_without_outliers(evaluated: EvaluatedFinalist) -> Row | None:
    test = evaluated.parts["test"]
    losses = compute_row_losses(test.outputs, test.labels)
    if test.weights is not None:
        losses = losses * test.weights
    order = np.argsort(-losses, kind="stable")
    totals = losses[order].cumsum()
    row_count = int(totals.searchsorted(OUTLIER_LOSS_SHARE * totals[-1])) + 1
    if not totals[-1] or row_count > max(MAX_OUTLIER_FRACTION * len(losses), 1):
        return None
    others = order[row_count:]
    scores = evaluated.scorer.compute_scores(
        test.outputs[others], test.labels[others], "test", select_weights(test.weights, others)
    )
    loss_share = float(totals[row_count - 1] / totals[-1])
    return {"row_count": row_count, "loss_share": loss_share} | scores


def _build_difference_row(
    first: EvaluatedFinalist, second: EvaluatedFinalist, interval_estimator: IntervalEstimator
) -> Row:
    differences = subtract_scores(
        (first.parts["test"], first.scorer),
        (second.parts["test"], second.scorer),
        "test",
        interval_estimator,
    )
    model_ids = {"first": first.finalist.model_id, "second": second.finalist.model_id}
    return model_ids | differences


def _score_thresholds(
    evaluated: EvaluatedFinalist, interval_estimator: IntervalEstimator
) -> Iterable[Row]:
    for threshold in dict.fromkeys([evaluated.scorer.threshold, DEFAULT_THRESHOLD]):
        scorer = replace(evaluated.scorer, threshold=threshold)
        scores = evaluated.parts["test"].compute_scores(scorer, "test")
        decision_scores = {
            f"test_{metric}": scores[f"test_{metric}"] for metric in DECISION_METRICS
        }
        yield (
            {"threshold": threshold}
            | attach_intervals(
                decision_scores, interval_estimator.estimate_intervals(evaluated.outputs, scorer)
            )
            | count_binary_outcomes(evaluated.parts["test"], scorer)
        )


def _score_epochs(finalist: Finalist, sealed: SealedRows) -> Iterable[Row]:
    if (predictor := finalist.test_predictor) is None:
        return
    for epoch_row, epoch_predictor in zip(
        finalist.history, predictor.iterate_epoch_predictors(), strict=False
    ):
        outputs = epoch_predictor.predict(finalist.get_test_values(sealed))
        yield epoch_row | predictor.scorer.compute_scores(
            outputs, sealed.labels, "test", sealed.weights
        )


def _list_notes(
    finalists: Sequence[Finalist], unsealed: UnsealedRows, sealed: SealedRows
) -> list[str]:
    notes = list(dict.fromkeys(finalist.note for finalist in finalists if finalist.note))
    budgets = {
        finalist.model_id: (row_count, finalist.candidate_count)
        for finalist in finalists
        # An uploaded model's training rows are unknown.
        if (row_count := finalist.row.get("refit_size", finalist.row["train_size"]))
    }
    if len(set(budgets.values())) > 1:
        budget_summary = "; ".join(
            f"{finalist.fit.model.get_label()}: {budgets[finalist.model_id][0]:,} rows, "
            f"{format_count(finalist.candidate_count, 'setting')} tried"
            for finalist in finalists
            if finalist.model_id in budgets
        )
        notes.append(
            f"The finalists had different training rows or tuning budgets ({budget_summary}). "
            "The differences compare these models, not their families."
        )
    if unseen_classes := sealed.classes[len(unsealed.feature_schema.classes) :]:
        notes.append(
            "No model could learn the classes that only test rows have: "
            f"{format_list(unsealed.feature_schema.get_class_names(unseen_classes))}."
        )
    return notes
