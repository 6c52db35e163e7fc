"""The optimism of a leaky evaluation procedure: how much better it scores than the clean one."""

import math

import numpy as np

from heldout_core.evaluation.metrics import convert_to_loss
from heldout_core.schema import Row
from heldout_core.studies.averaging import Trial, estimate_mean, estimate_mean_over_units
from heldout_core.studies.context import StudyContext
from heldout_core.studies.panels import get_axis_label
from heldout_core.studies.results import ResultModel
from heldout_core.studies.study import StudyInputs
from heldout_core.studies.teaching.base import group_trials


class OptimismScores(ResultModel):
    clean_loss: float | None
    """The loss that the clean procedure reports."""
    leaky_loss: float | None
    """The loss that the leaky procedure reports."""
    loss_optimism: float | None
    """`clean_loss` minus `leaky_loss`."""
    loss_optimism_low: float | None
    """The lower end of its 95% interval."""
    loss_optimism_high: float | None
    """The upper end of its 95% interval."""
    clean_accuracy: float | None = None
    """Only in classification: the accuracy that the clean procedure reports."""
    leaky_accuracy: float | None = None
    """Only in classification: the accuracy that the leaky procedure reports."""
    accuracy_optimism: float | None = None
    """Only in classification: `leaky_accuracy` minus `clean_accuracy`."""
    accuracy_optimism_low: float | None = None
    """The lower end of its 95% interval."""
    accuracy_optimism_high: float | None = None
    """The upper end of its 95% interval."""
    clean_mae: float | None = None
    """Only in regression: the mean absolute error that the clean procedure reports."""
    leaky_mae: float | None = None
    """Only in regression: the mean absolute error that the leaky procedure reports."""
    mae_optimism: float | None = None
    """Only in regression: `clean_mae` minus `leaky_mae`."""
    mae_optimism_low: float | None = None
    """The lower end of its 95% interval."""
    mae_optimism_high: float | None = None
    """The upper end of its 95% interval."""


def list_optimism_columns(metric: str) -> list[str]:
    optimism = f"{metric}_optimism"
    return [f"clean_{metric}", f"leaky_{metric}", optimism, f"{optimism}_low", f"{optimism}_high"]


def compute_optimism(
    clean_trials: list[Trial], leaky_trials: list[Trial], context: StudyContext, inputs: StudyInputs
) -> Row:
    """Compare the procedures on the rows that both score, possibly in different folds."""
    metrics = context.row_metrics
    repeat_indices = []
    repeat_scores = []
    for pair in zip(
        group_trials(clean_trials, "repeat"), group_trials(leaky_trials, "repeat"), strict=True
    ):
        # Shape (2 procedures, metrics, unsealed rows).
        scores = np.array(
            [inputs.compute_row_scores((trial.fit for trial in trials), metrics) for trials in pair]
        )
        if len(indices := np.flatnonzero(~np.isnan(scores).any(axis=(0, 1)))):
            repeat_indices.append(indices)
            repeat_scores.append(scores[..., indices])
    if not repeat_scores:
        return {}
    row: Row = {}
    all_indices = np.concatenate(repeat_indices)
    units = inputs.rows.get_units(all_indices)
    weights = inputs.rows.get_weights(all_indices)
    for index, metric in enumerate(metrics):
        sign = convert_to_loss(metric, 1)
        differences = [sign * (clean[index] - leaky[index]) for clean, leaky in repeat_scores]
        row_estimate = estimate_mean_over_units(np.concatenate(differences), units, weights)
        repeat_means = [
            float(np.average(difference, weights=inputs.rows.get_weights(indices)))
            for difference, indices in zip(differences, repeat_indices, strict=True)
        ]
        repeat_estimate = estimate_mean(repeat_means, range(len(repeat_means)), None)
        half_width = math.hypot(row_estimate.half_width or 0, repeat_estimate.half_width or 0)
        bounds = [
            bound if math.isfinite(bound) else None
            for bound in (row_estimate.mean - half_width, row_estimate.mean + half_width)
        ]
        metric_scores = np.concatenate(repeat_scores, axis=-1)[:, index]
        mean_scores = np.average(metric_scores, axis=1, weights=weights).tolist()
        values = [*mean_scores, row_estimate.mean, *bounds]
        row |= dict(zip(list_optimism_columns(metric), values, strict=True))
    return row


def get_metric_label(metric: str, context: StudyContext) -> str:
    is_squared = metric == "loss" and not context.class_count
    return "mean squared error" if is_squared else get_axis_label(metric)
