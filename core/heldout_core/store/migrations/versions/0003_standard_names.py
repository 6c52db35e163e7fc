"""Renames the columns of format 1, and the keys in its JSON columns. Fit keys are unchanged."""

from collections.abc import Callable
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

COLUMN_NAMES = {
    "runs": {"borrowed": "uses_share"},
    "studies": {"awaits": "required_fit_keys"},
    "fits": {"outcome": "result"},
    "tasks": {
        "share_done": "fraction_done",
        "furthest": "max_fraction_done",
        "stalls": "outage_count",
        "stalled_since": "outage_start_time",
    },
}
CONTEXT_KEYS = {
    "train_rows": "train_row_count",
    "validation_rows": "validation_row_count",
    "most_folds": "max_fold_count",
    "columns": "column_count",
    "labels": "classes",
    "lopsided": "is_imbalanced",
    "timed": "is_time_ordered",
    "images": "is_image_data",
    "together": "grouped_by",
}
SAMPLING_KEYS = {"carve": "uses_stopping_split", "mock": "simulated_split"}

type Json = dict[str, Any]


def upgrade() -> None:
    for table_name, names in COLUMN_NAMES.items():
        for old_name, new_name in names.items():
            op.alter_column(table_name, old_name, new_column_name=new_name)
    _convert_column("runs", ["id"], "context", lambda value: _rename_keys(value, CONTEXT_KEYS))
    _convert_column("fits", ["run_id", "key"], "fit", _convert_fit)
    _convert_column(
        "fits",
        ["run_id", "key"],
        "result",
        lambda value: _rename_keys(value, {"figures": "metrics"}),
    )


def _convert_fit(fit: Json) -> Json:
    fit = _rename_keys(fit, {"draw": "sampling"})
    return fit | {"sampling": _rename_keys(fit["sampling"], SAMPLING_KEYS)}


def _rename_keys(value: Json, names: dict[str, str]) -> Json:
    return {names.get(key, key): item for key, item in value.items()}


def _convert_column(
    table_name: str, key_names: list[str], column_name: str, convert: Callable[[Json], Json]
) -> None:
    key_columns = [sa.column(name, sa.String) for name in key_names]
    table = sa.table(table_name, *key_columns, column := sa.column(column_name, sa.JSON))
    connection = op.get_bind()
    # One row at a time, since a fit's result holds its whole training history.
    for key in connection.execute(sa.select(*key_columns).where(column.is_not(None))).all():
        is_row = [key_column == value for key_column, value in zip(key_columns, key, strict=True)]
        value = connection.scalar(sa.select(column).where(*is_row))
        connection.execute(sa.update(table).where(*is_row).values({column_name: convert(value)}))
