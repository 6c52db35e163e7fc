"""Conversion of wide result rows into display tables with only the informative columns.

Unrecognized columns are shown, so a new study kind needs no change here.
"""

from collections.abc import Sequence
from typing import get_args

from heldout_core.evaluation.metrics import Metric
from heldout_core.formatting import format_setting
from heldout_core.report.formatting import format_header, format_interval, format_value
from heldout_core.report.inputs import ReportInputs
from heldout_core.report.schema import Cell, Grid
from heldout_core.schema import Row

MAX_ROWS = 40
PARTITIONS = ("train", "validation", "test")
SCORE_COLUMNS = {f"{partition}_{metric}" for partition in PARTITIONS for metric in get_args(Metric)}
METADATA_COLUMNS = {
    *("model_id", "state", "error", "seconds", "device", "fits", "objective", "weight_norm"),
    *("epochs_run", "updates_run", "rounds_run", "converged", "temperature", "estimator"),
}
# These are comparable only between models of one family.
MODEL_STATISTICS = {"parameters", "zero_fraction", "best_epoch", "best_round"}


def build_grid(
    title: str,
    rows: Sequence[Row],
    columns: Sequence[str] | None = None,
    best_index: int | None = None,
    file: str | None = None,
    max_rows: int = MAX_ROWS,
) -> Grid:
    """Rows beyond `max_rows` are left out only if the artifact `file` has them."""
    columns = list_scalar_columns(rows) if columns is None else columns
    row_indices = list(range(min(len(rows), max_rows) if file else len(rows)))
    if best_index is not None and best_index not in row_indices:
        row_indices[-1] = best_index
    return Grid(
        title=title,
        headers=[format_header(column) for column in columns],
        numeric=[not any(isinstance(row.get(column), str) for row in rows) for column in columns],
        rows=[
            [
                Cell(
                    text=format_value(rows[index].get(column), column),
                    interval=format_interval(rows[index], column),
                )
                for column in columns
            ]
            for index in row_indices
        ],
        best=None if best_index is None else row_indices.index(best_index),
        rows_left_out=len(rows) - len(row_indices),
        file=file,
    )


def list_scalar_columns(rows: Sequence[Row]) -> list[str]:
    """List the non-empty scalar columns, except interval bounds, which go in their value's cell."""
    names = dict.fromkeys(name for row in rows for name in row)
    return [
        name
        for name in names
        if not (name.endswith(("_low", "_high", "_std")) and name.rpartition("_")[0] in names)
        and any(row.get(name) is not None for row in rows)
        and not any(isinstance(row.get(name), dict | list) for row in rows)
    ]


def build_result_grid(
    inputs: ReportInputs,
    title: str,
    rows: Sequence[Row],
    file: str | None,
    best_row: Row | None = None,
    max_rows: int = MAX_ROWS,
) -> Grid:
    """Build a table of the columns that differ between `rows`, followed by the main scores."""
    models = [
        inputs.models[row["model_id"]][0].model
        for row in rows
        if row.get("model_id") in inputs.models
    ]
    setting_names = {name for model in models for name in type(model).model_fields}
    scalar_columns = list_scalar_columns(rows)
    shows_settings = len({model.family for model in models}) <= 1 and "name" not in scalar_columns

    def is_informative(column: str) -> bool:
        values = {row.get(column) for row in rows}
        if column in setting_names or column in MODEL_STATISTICS:
            is_single_best_step = len(rows) == 1 and column.startswith("best_")
            return shows_settings and (len(values) > 1 or is_single_best_step)
        if column == "train_size":
            return values != {inputs.context.train_row_count}
        if column == "converged":
            return False in values
        return column not in METADATA_COLUMNS and column not in SCORE_COLUMNS

    columns = list(filter(is_informative, scalar_columns))
    display_rows = [_format_float_settings(row, setting_names) for row in rows]
    identifies_models = bool({"name", "model", *setting_names} & {*columns})
    label_count = len({model.get_label() for model in models})
    if not identifies_models and (label_count > 1 or len(models) == 1):
        for row in display_rows:
            row["model"] = inputs.get_label(row.get("model_id") or "-")
        columns.insert(0, "model")
    score_columns = [
        column
        for metric in inputs.metrics
        for partition in PARTITIONS
        if (column := f"{partition}_{metric}") in scalar_columns
    ] or [column for column in scalar_columns if column in SCORE_COLUMNS]
    best_index = None
    if best_row is not None and best_row in rows and len(rows) > 1:
        best_index = rows.index(best_row)
    return build_grid(title, display_rows, [*columns, *score_columns], best_index, file, max_rows)


def _format_float_settings(row: Row, setting_names: set[str]) -> Row:
    """Return a copy of `row` in which settings read as in the spec: 0.01, and not 0.0100."""
    return {
        name: format_setting(value) if name in setting_names and isinstance(value, float) else value
        for name, value in row.items()
    }
