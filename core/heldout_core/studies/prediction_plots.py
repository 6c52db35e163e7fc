"""Plots of row-level predictions: ROC, precision-recall and calibration, residuals or confusion."""

from collections.abc import Mapping

import numpy as np
from sklearn.metrics import precision_recall_curve, roc_curve

from heldout_core.arrays import Floats, Labels
from heldout_core.data.feature_schema import FeatureSchema
from heldout_core.evaluation.row_statistics import compute_confusion_matrix
from heldout_core.fitting.predictions import Predictions
from heldout_core.plotting.confusion import build_confusion_panel
from heldout_core.plotting.plots import BLACK, Curves, Line, Panel, Plot, Scatter

MAX_CURVE_POINTS = 200
MAX_SCATTER_POINTS = 1200
MAX_CLASSES = 7
MAX_CALIBRATION_BINS = 10
ROWS_PER_BIN = 20
THRESHOLD_LABEL = "chosen threshold"


def build_prediction_plot(
    models: Mapping[str, Floats],
    labels: Labels,
    feature_schema: FeatureSchema,
    partition: str,
    weights: Floats | None = None,
    threshold: float | None = None,
) -> tuple[str, Plot]:
    """Return a file stem and a plot: of all `models` given a positive class, else of the first.

    `threshold` is the first model's decision threshold, which is marked on its curves.
    """
    name, outputs = next(iter(models.items()))
    classes, positive = feature_schema.get_class_names(), feature_schema.positive
    target = feature_schema.get_column_name(feature_schema.target)
    if not classes:
        title = f"Errors on {partition} rows: {name}"
        return "residuals", Plot(
            title=title, panels=_build_residual_panels(outputs, labels, target)
        )
    if positive is not None:
        title = f"Finding the rows where '{target}' is '{classes[positive]}', on {partition} rows"
        series = {
            name: (probabilities[:, positive], labels == positive)
            for name, probabilities in models.items()
        }
    else:
        present_classes = [k for k in np.unique(labels) if k < len(classes)]
        weakest_classes = sorted(present_classes, key=lambda k: outputs[labels == k, k].mean())[
            :MAX_CLASSES
        ]
        scope = (
            "each class" if len(weakest_classes) == len(present_classes) else "the weakest classes"
        )
        title = f"{name}: {scope} against the rest, on {partition} rows"
        series = {classes[k]: (outputs[:, k], labels == k) for k in sorted(weakest_classes)}
    roc, precision_recall, calibration = _build_class_panels(series, weights)
    if threshold is not None and positive is not None:
        scores, is_positive = series[name]
        _mark_threshold(roc, precision_recall, scores >= threshold, is_positive, weights)
    return "roc", Plot(title=title, panels=[roc, precision_recall, calibration])


def build_confusion_plot(predictions: Predictions, feature_schema: FeatureSchema) -> Plot:
    """Count the held-out rows by their true class and their most probable one."""
    classes, predicted = feature_schema.get_class_names(), predictions.outputs.argmax(axis=1)
    counts = compute_confusion_matrix(
        predictions.labels, predicted, len(classes), predictions.weights
    )
    panel = build_confusion_panel("", classes, counts.tolist())
    return Plot(title="Confusion on the held-out rows", panels=[panel])


def _mark_threshold(
    roc: Curves,
    precision_recall: Curves,
    is_predicted: Labels,
    is_positive: Labels,
    weights: Floats | None,
) -> None:
    # Indexed by (true class, predicted class).
    counts = np.bincount(2 * is_positive + is_predicted, weights, minlength=4).reshape(2, 2)
    if not counts.sum(axis=1).all() or not counts[:, 1].any():
        return
    false_positive_rate, recall = counts[:, 1] / counts.sum(axis=1)
    precision = counts[1, 1] / counts[:, 1].sum()
    for panel, label, x, y in (
        (roc, THRESHOLD_LABEL, false_positive_rate, recall),
        (precision_recall, "", recall, precision),
    ):
        panel.lines.append(Line(label=label, x=[x], y=[y], colour=BLACK, is_highlight=True))


def _build_class_panels(
    series: Mapping[str, tuple[Floats, Labels]], weights: Floats | None
) -> list[Curves]:
    roc = Curves(x_label="false positive rate", y_label="recall", lines=[], square="diagonal")
    precision_recall = Curves(x_label="recall", y_label="precision", lines=[], square="plain")
    calibration = Curves(
        x_label="predicted probability", y_label="observed share", lines=[], square="diagonal"
    )
    for colour, (name, (scores, is_positive)) in enumerate(series.items()):
        if 0 < is_positive.sum() < len(is_positive):
            precision, recall, _ = precision_recall_curve(
                is_positive, scores, sample_weight=weights, drop_intermediate=True
            )
            roc.lines.append(
                _build_downsampled_line(
                    name, colour, *roc_curve(is_positive, scores, sample_weight=weights)[:2]
                )
            )
            precision_recall.lines.append(
                _build_downsampled_line("", colour, recall[:-1], precision[:-1])
            )
        calibration.lines.append(
            _build_downsampled_line(
                "", colour, *_compute_calibration_curve(scores, is_positive, weights), marked=True
            )
        )
    return [roc, precision_recall, calibration]


def _compute_calibration_curve(
    scores: Floats, is_positive: Labels, weights: Floats | None
) -> tuple[Floats, Floats]:
    """Return the mean score and the positive fraction of each bin.

    Bins have equal sums of the variance p(1 - p), which resolves the high scores of a rare class.
    """
    order = np.argsort(scores, kind="stable")
    cumulative_variance = np.cumsum((scores * (1 - scores))[order] + 1e-9)
    bin_count = int(np.clip(4 * cumulative_variance[-1] / ROWS_PER_BIN, 3, MAX_CALIBRATION_BINS))
    edge_variances = cumulative_variance[-1] * np.arange(1, bin_count) / bin_count
    edges = scores[order][cumulative_variance.searchsorted(edge_variances)]
    bins = np.unique(edges.searchsorted(scores), return_inverse=True)[1]
    if weights is None:
        weights = np.ones(len(scores))
    bin_weights = np.bincount(bins, weights)
    mean_scores = np.bincount(bins, weights * scores) / bin_weights
    return mean_scores, np.bincount(bins, weights * is_positive) / bin_weights


def _build_downsampled_line(
    label: str, colour: int, x: Floats, y: Floats, marked: bool = False
) -> Line:
    indices = _get_evenly_spaced_indices(len(x), MAX_CURVE_POINTS)
    return Line(
        label=label, x=x[indices].tolist(), y=y[indices].tolist(), colour=colour, marked=marked
    )


def _build_residual_panels(predictions: Floats, labels: Labels, target: str) -> list[Panel]:
    indices = _get_evenly_spaced_indices(len(predictions), MAX_SCATTER_POINTS)
    x, x_label = predictions[indices].tolist(), f"predicted {target}"
    residuals = (labels - predictions)[indices].tolist()
    return [
        Scatter(
            x_label=x_label, y_label=f"true {target}", x=x, y=labels[indices].tolist(), slope=1
        ),
        Scatter(x_label=x_label, y_label="true minus predicted", x=x, y=residuals, slope=0),
    ]


def _get_evenly_spaced_indices(point_count: int, max_count: int) -> Labels:
    return np.linspace(0, point_count - 1, min(point_count, max_count)).round().astype(int)
