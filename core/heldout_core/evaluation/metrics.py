"""Scores of a model's outputs: probabilities (rows, classes), or values (rows,) in a regression."""

import math
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Literal, get_args

import numpy as np

from heldout_core import parallel
from heldout_core.arrays import (
    EPSILON,
    Counts,
    Floats,
    Ints,
    Labels,
    normalize_weights,
    select_weights,
)
from heldout_core.evaluation.row_statistics import (
    compute_confusion_matrix,
    compute_ranking_scores,
    compute_row_statistics,
)
from heldout_core.schema import Row

DecisionMetric = Literal["accuracy", "macro_f1", "balanced_accuracy", "precision", "recall", "f1"]
Metric = Literal[
    "loss",
    DecisionMetric,
    "roc_auc",
    "average_precision",
    "brier",
    "rmse",
    "mae",
    "r2",
]
DECISION_METRICS: tuple[Metric, ...] = get_args(DecisionMetric)
CLASS_METRICS: tuple[Metric, ...] = (
    "loss",
    *DECISION_METRICS,
    "roc_auc",
    "average_precision",
    "brier",
)
REGRESSION_METRICS: tuple[Metric, ...] = ("loss", "rmse", "mae", "r2")
LOSSES = ("loss", "brier", "rmse", "mae")
ROWS_PER_BLOCK = 8192


def convert_to_loss(metric: str, value: float) -> float:
    """Return `value`, negated if necessary so that lower is better."""
    return value if metric in LOSSES else -value


def convert_score_or_error(metric: str, value: float) -> float:
    """Convert a score to an error, which is a loss or 1 minus the score, or convert it back."""
    return value if metric in LOSSES else 1 - value


def get_rank_key(row: Row, metric: str) -> tuple[float, float]:
    """Return a key that sorts the best validation score first and None last. Loss breaks ties."""
    value, loss = row[f"validation_{metric}"], row["validation_loss"]
    rank = math.inf if value is None else convert_to_loss(metric, value)
    return rank, loss or 0


def list_metrics(class_count: int) -> tuple[Metric, ...]:
    return CLASS_METRICS if class_count else REGRESSION_METRICS


def get_metric_bounds(metric: str) -> tuple[float, float]:
    lower_bound = -math.inf if metric == "r2" else 0.0
    upper_bound = math.inf if metric in LOSSES else 1.0
    return lower_bound, upper_bound


def compute_row_losses(outputs: Floats, labels: Labels) -> Floats:
    """Return each row's squared error, or its cross-entropy clipped as in scikit-learn."""
    if outputs.ndim == 1:
        return np.asarray(np.square(outputs - labels))
    return _compute_log_losses(compute_row_statistics(outputs, labels).true_probabilities)


def _compute_log_losses(true_probabilities: Floats) -> Floats:
    clipped = true_probabilities.clip(EPSILON, 1 - EPSILON)
    return np.asarray(-np.log(clipped, out=clipped))


def compute_row_scores(outputs: Floats, labels: Labels, metric: str) -> Floats:
    """Return each row's score, for a `metric` that is a mean: `loss`, `accuracy` or `mae`."""
    if metric == "loss":
        return compute_row_losses(outputs, labels)
    scores = np.abs(outputs - labels) if metric == "mae" else outputs.argmax(axis=1) == labels
    return np.asarray(scores, dtype=float)


def divide_or_nan(numerator: Counts, denominator: Counts) -> Floats:
    """Divide elementwise, with NaN where `denominator` is zero."""
    return np.asarray(numerator / np.where(denominator > 0, denominator, np.nan))


def compute_class_scores(
    true_positives: Counts, true_counts: Counts, predicted_counts: Counts
) -> dict[str, Floats]:
    """Return each class's precision, recall and F1."""
    return {
        "precision": divide_or_nan(true_positives, predicted_counts),
        "recall": divide_or_nan(true_positives, true_counts),
        "f1": divide_or_nan(2 * true_positives, true_counts + predicted_counts),
    }


def compute_margins(confusion_matrix: Counts) -> tuple[Counts, Counts, Counts]:
    """Return the diagonal, row sums and column sums: the arguments of `compute_class_scores`."""
    return confusion_matrix.diagonal(), confusion_matrix.sum(axis=1), confusion_matrix.sum(axis=0)


def _average_defined(values: Floats) -> Floats:
    is_defined = ~np.isnan(values)
    return divide_or_nan(values.sum(axis=-1, where=is_defined), is_defined.sum(axis=-1))


@dataclass(frozen=True)
class Scorer:
    """Precision, recall, F1, ROC AUC and average precision refer to the class `positive`.

    If it is None, they are one-versus-rest means over the classes for which they are defined.
    """

    positive: int | None = None
    threshold: float | None = None
    """For two classes: the minimum probability at which a row is predicted positive."""

    def predict_classes(self, probabilities: Floats) -> Ints:
        if self.threshold is None or self.positive is None:
            return np.asarray(probabilities.argmax(axis=1))
        is_positive = probabilities[:, self.positive] >= self.threshold
        return np.where(is_positive, self.positive, 1 - self.positive)

    def compute_scores(
        self, outputs: Floats, labels: Labels, part: str, weights: Floats | None = None
    ) -> Row:
        """Return each metric as `<part>_<metric>`, with None where it is undefined.

        `weights` (rows,) are positive, and act as scikit-learn's `sample_weight`.
        """
        scores = dict.fromkeys(map(str, list_metrics(outputs.ndim - 1)), math.nan)
        if len(labels):
            score_outputs = _score_regression if outputs.ndim == 1 else self._score_classification
            scores |= score_outputs(outputs, labels, normalize_weights(weights))
        return {
            f"{part}_{metric}": float(value) if math.isfinite(value) else None
            for metric, value in scores.items()
        }

    def compute_decision_scores(
        self,
        true_positives: Counts,
        true_counts: Counts,
        predicted_counts: Counts,
    ) -> dict[str, Floats]:
        """Score counts of shape (..., classes). Leading axes, such as resamples, are kept."""
        by_class = np.array(
            [*compute_class_scores(true_positives, true_counts, predicted_counts).values()]
        )
        means = _average_defined(by_class)
        precision, recall, f1 = means if self.positive is None else by_class[..., self.positive]
        return {
            "accuracy": divide_or_nan(true_positives.sum(axis=-1), true_counts.sum(axis=-1)),
            "macro_f1": means[2],
            "balanced_accuracy": means[1],
            "precision": precision,
            "recall": recall,
            "f1": f1,
        }

    def _score_classification(
        self, probabilities: Floats, labels: Labels, weights: Floats | None
    ) -> Row:
        """`weights` have a mean of 1, so their sum is the row count."""
        row_count, model_class_count = probabilities.shape
        class_count = max(model_class_count, int(labels.max()) + 1)

        def score_block(block: slice) -> tuple[float, float, Counts]:
            statistics = compute_row_statistics(probabilities[block], labels[block])
            predicted = (
                statistics.predicted_classes
                if self.threshold is None
                else self.predict_classes(probabilities[block])
            )
            block_weights = select_weights(weights, block)
            return (
                _sum_rows(_compute_log_losses(statistics.true_probabilities), block_weights),
                _sum_rows(statistics.brier_scores, block_weights),
                compute_confusion_matrix(labels[block], predicted, class_count, block_weights),
            )

        def score_ranking(class_index: int) -> tuple[float, float]:
            return compute_ranking_scores(
                probabilities[:, class_index], labels == class_index, weights
            )

        # Each block fits in the CPU cache.
        block_results = zip(
            *parallel.parallel_map(
                score_block, parallel.split_into_blocks(row_count, ROWS_PER_BLOCK), 10 * row_count
            ),
            strict=True,
        )
        loss, brier, confusion_matrix = (reduce(add, terms) for terms in block_results)
        if not math.isfinite(brier):
            return {}
        ranked_classes = range(model_class_count) if self.positive is None else [self.positive]
        rankings = np.array(
            parallel.parallel_map(score_ranking, ranked_classes, 10 * probabilities.size)
        )
        roc_auc, average_precision = _average_defined(rankings.T)
        return self.compute_decision_scores(*compute_margins(confusion_matrix)) | {
            "loss": loss / row_count,
            "roc_auc": roc_auc,
            "average_precision": average_precision,
            "brier": brier / row_count,
        }


def _sum_rows(values: Floats, weights: Floats | None) -> float:
    return float(values.sum() if weights is None else values @ weights)


def _sum_squares(values: Floats, weights: Floats | None) -> float:
    return float(values @ (values if weights is None else values * weights))


def _score_regression(predictions: Floats, labels: Labels, weights: Floats | None) -> Row:
    """`weights` have a mean of 1, so their sum is the row count."""
    errors, deviations = predictions - labels, labels - labels[0]
    deviations -= _sum_rows(deviations, weights) / len(labels)
    loss = _sum_squares(errors, weights) / len(errors)
    variance = _sum_squares(deviations, weights) / len(errors)
    return {
        "loss": loss,
        "rmse": math.sqrt(loss),
        "mae": _sum_rows(np.abs(errors, out=errors), weights) / len(errors),
        "r2": 1 - loss / variance if variance > 0 else math.nan,
    }
