"""Formatting of numbers, hyperparameter values and lists for messages."""

from collections.abc import Sequence
from typing import Any


def round_significant(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")


def format_number(value: float, digits: int = 3) -> str:
    """Round to `digits` significant digits, and write 2,590 instead of 2.59e+03."""
    return f"{round_significant(value, digits):,.10g}"


def flatten_value(value: Any) -> Any:
    """Format a list as `128-128` and a mapping as `yes: 5`, for one table cell."""
    if isinstance(value, dict):
        return ", ".join(f"{key}: {item:g}" for key, item in value.items())
    return "-".join(map(str, value)) if isinstance(value, list) else value


def format_setting(value: Any) -> str:
    """Format a hyperparameter value without trailing zeros: 0.01, not 0.0100."""
    if isinstance(value, float):
        return f"{value:g}"
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return str(flatten_value(value)) or "none"


def format_count(count: int, noun: str, plural: str = "") -> str:
    if count != 1:
        noun = plural or f"{noun}s"
    return f"{count:,} {noun}"


def format_list(names: Sequence[str], max_count: int = 10) -> str:
    suffix = f", and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix
