"""Plot panels that several study kinds build from their result rows."""

from collections.abc import Iterable, Mapping, Sequence

from heldout_core.evaluation.metrics import LOSSES
from heldout_core.models.base import ModelSpec
from heldout_core.plotting.plots import Bars, Curves, Line, Panel
from heldout_core.schema import Row

Series = Mapping[str, Sequence[tuple[float, Row]]]
"""The (x coordinate, row) pairs of each line, by the line's name."""

AXIS_LABELS = {
    "macro_f1": "macro F1",
    "f1": "F1",
    "roc_auc": "ROC AUC",
    "brier": "Brier score",
    "rmse": "root mean squared error",
    "mae": "mean absolute error",
    "r2": "R²",
    "zero_fraction": "share of zero weights",
}
SCORE_AXIS_LABELS = {"rmse": "RMSE in target units", "mae": "MAE in target units"}
LOG_RMSE_LABEL = "RMSE of log target (lower is better)"


def get_axis_label(column: str) -> str:
    return AXIS_LABELS.get(column, column.replace("_", " "))


def get_score_axis_label(metric: str) -> str:
    direction = "lower" if metric in LOSSES else "higher"
    return f"{SCORE_AXIS_LABELS.get(metric) or get_axis_label(metric)} ({direction} is better)"


def add_rmse_columns(row: Row) -> Row:
    """Add the root of each loss in a regression's `row`, and of its interval's bounds."""
    return row | {
        name.replace("_loss", "_rmse"): None if value is None else max(value, 0) ** 0.5
        for name, value in row.items()
        if name.endswith(("_loss", "_loss_low", "_loss_high"))
    }


def build_line(label: str, points: Sequence[tuple[float, Row]], column: str, colour: int) -> Line:
    has_interval = any(f"{column}_low" in row for _, row in points)
    return Line(
        label=label,
        x=[x for x, _ in points],
        y=[row.get(column) for _, row in points],
        low=[row.get(f"{column}_low") for _, row in points] if has_interval else None,
        high=[row.get(f"{column}_high") for _, row in points] if has_interval else None,
        colour=colour,
        dashed=column.startswith(("train", "running")),
    )


def build_score_curves(
    series: Series,
    template: Curves,
    metrics: Sequence[str],
    partitions: Sequence[str] = ("train", "validation"),
) -> list[Panel]:
    """Build one panel per metric. `template` is an empty panel that defines the x axis."""
    panels: list[Panel] = []
    for metric in metrics:
        lines = []
        for colour, (name, points) in enumerate(series.items()):
            for index, partition in enumerate(partitions):
                if all(row.get(f"{partition}_{metric}") is None for _, row in points):
                    continue
                # With many series, only the first has a legend entry for its dashed line.
                has_legend_entry = index > 0 or colour == 0 or len(series) <= 2
                label = ", ".join(filter(None, [name, partition])) if has_legend_entry else ""
                lines.append(
                    build_line(
                        label, points, f"{partition}_{metric}", colour if len(series) > 1 else index
                    )
                )
        panels.append(
            template.model_copy(update={"y_label": get_score_axis_label(metric), "lines": lines})
        )
    return panels


def build_weight_curves(series: Series, template: Curves) -> list[Panel]:
    return [
        template.model_copy(
            update={
                "y_label": get_axis_label(column),
                "lines": [
                    build_line(name, points, column, colour)
                    for colour, (name, points) in enumerate(series.items())
                ],
            }
        )
        for column in ("zero_fraction", "weight_norm")
    ]


def build_score_bars(rows: Mapping[str, Row], metrics: Sequence[str]) -> list[Panel]:
    return [
        Bars(
            x_label=get_score_axis_label(metric),
            labels=list(rows),
            series={
                partition: [row[f"{partition}_{metric}"] for row in rows.values()]
                for partition in ("train", "validation")
            },
        )
        for metric in metrics
    ]


def build_epoch_curves(
    histories: Mapping[str, list[Row]],
    x_label: str,
    models: Iterable[ModelSpec],
    is_regression: bool,
    best_step: int | None = None,
) -> list[Panel]:
    """Plot training histories. `x_label` is `updates`, `epoch`, or `round` for trees."""
    if is_regression:
        histories = {name: [*map(add_rmse_columns, rows)] for name, rows in histories.items()}
    step_column = "updates" if x_label == "updates" else "epoch"
    series = {name: [(row[step_column], row) for row in rows] for name, rows in histories.items()}
    columns = {name for rows in histories.values() for name in rows[0]}
    partitions = [
        partition
        for partition in ("running", "validation", "stopping")
        if f"{partition}_loss" in columns
    ]
    step_name = "round" if x_label == "round" else "epoch"
    mark = (best_step, f"best {step_name}: {best_step}") if best_step else None
    metrics = ["rmse"] if is_regression else ["loss", "accuracy"]
    metrics = [metric for metric in metrics if f"running_{metric}" in columns]
    template = Curves(x_label=x_label, y_label="", lines=[], mark=mark)
    panels = build_score_curves(series, template, metrics, partitions)
    if any(model.log_target for model in models):
        return [panel.model_copy(update={"y_label": LOG_RMSE_LABEL}) for panel in panels]
    return panels
