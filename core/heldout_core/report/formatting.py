"""Display formatting of values and column names."""

from datetime import UTC, datetime
from typing import Any

WORD_LABELS = {"f1": "F1", "r2": "R²", "rmse": "RMSE", "mae": "MAE", "roc": "ROC", "auc": "AUC"}
WORD_LABELS |= {"brier": "Brier", "bias2": "bias²"}
COLUMN_LABELS = {"train_size": "rows", "zero_fraction": "zero weights"}
COLUMN_LABELS |= {"class_weighted_loss": "class-weighted loss", "loss_share": "their share of loss"}
CODE_COLUMNS = ("remedy", "treats", "finding")
PERCENTAGE_COLUMNS = ("accuracy", "precision", "recall", "zero_fraction", "share")


def format_header(column: str) -> str:
    return COLUMN_LABELS.get(column) or " ".join(
        WORD_LABELS.get(word, word) for word in column.split("_")
    )


def format_value(value: Any, column: str = "") -> str:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if not isinstance(value, float):
        return str(value).replace("_", " ") if column in CODE_COLUMNS else str(value)
    if column.endswith(PERCENTAGE_COLUMNS) and not column.endswith("average_precision"):
        return f"{value:.1%}"
    if column.endswith("r2"):
        value = round(value, 4) + 0.0
    elif value and not 1e-3 <= abs(value) < 1e9:
        return f"{value:.2e}"
    decimals = 4 if abs(value) < 1 else max(4 - len(f"{abs(value):.0f}"), 0)
    return f"{value:,.{decimals}f}"


def format_interval(row: dict[str, Any], column: str) -> str | None:
    bounds = row.get(f"{column}_low"), row.get(f"{column}_high")
    # A constant's score can be the same on every fold, which is no interval.
    if None in bounds or bounds[0] == bounds[1]:
        return None
    return " to ".join(format_value(bound, column) for bound in bounds)


def join_phrases(phrases: list[str], conjunction: str = "and") -> str:
    if len(phrases) < 2:
        return "".join(phrases)
    return f"{', '.join(phrases[:-1])} {conjunction} {phrases[-1]}"


def format_timestamp(unix_time: float) -> str:
    return f"{datetime.fromtimestamp(unix_time, UTC):%Y-%m-%d %H:%M} UTC"
