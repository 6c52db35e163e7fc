"""Inferring the task from the target column, and encoding its labels."""

import re
from typing import Any

import numpy as np
import pandas as pd

from heldout_core import limits
from heldout_core.arrays import Floats, Labels
from heldout_core.data.feature_schema import UNKNOWN, LabelIndex
from heldout_core.data.rows import UnsealedRows
from heldout_core.data.spec import Task
from heldout_core.errors import InvalidInput, suggest_choice
from heldout_core.readers.table import Table
from heldout_core.schema import Finding

MAX_INTEGER_CLASSES, MAX_FRACTIONAL_CLASSES = 10, 5
# Up to this many balanced, consecutive integers are classes without further evidence.
MAX_BALANCED_CLASSES = 50
MIN_CLASS_SIZE = 5
# A regression on more distinct values gets no finding, unless they are consecutive integers.
MAX_AMBIGUOUS_VALUES = 100
# Without an effect of the class, the ratio in `_has_unordered_class_means` is about 1.
MIN_NEIGHBOR_VARIANCE_RATIO = 3
MAX_TESTED_COLUMNS, MAX_TESTED_ROWS = 200, 50_000
# Squared errors, and the squares of those that their intervals need, must not overflow.
MAX_TARGET_MAGNITUDE = 1e70
# `label` alone is also a common name for a regression target.
_CLASS_COLUMN_NAME = re.compile(r"(?i)class|category|(class|label|category)[ _]?(id|idx|index)")


def choose_task(
    table: Table, target: str, requested_task: Task | None
) -> tuple[Task, list[Finding]]:
    """Numbers can be classes or amounts. Where both are plausible, a finding reports the choice."""
    counts, column_type = table.frame[target].value_counts(), table.types[target]
    if column_type == "date":
        message = f"The target '{target}' has type 'date'. Choose a column of numbers or classes."
        raise InvalidInput(message, "target")
    if requested_task == "regression" and column_type != "number":
        raise InvalidInput(
            f"task='regression' requires numbers, but the target '{target}' has type "
            f"'{column_type}'. Remove task, or choose a column of numbers.",
            "task",
        )
    if len(counts) < 2:
        raise InvalidInput(
            f"Column '{target}' has {len(counts)} class(es) or value(s), and a target needs at "
            "least 2. Choose another column.",
            "target",
        )
    task = requested_task or _infer_task(table, target, counts)
    if task == "classification" and len(counts) > limits.CLASSES:
        suggestion = "set task to 'regression'" if column_type == "number" else "change the target"
        raise InvalidInput(
            f"Column '{target}' has {len(counts):,} classes, and the limit is {limits.CLASSES:,}. "
            f"Merge classes, or {suggestion}.",
            "target",
        )
    if task == "regression" and np.abs(counts.index).max() > MAX_TARGET_MAGNITUDE:
        raise InvalidInput(
            f"Column '{target}' has a value past {MAX_TARGET_MAGNITUDE:g}, so squared errors would "
            "overflow. Rescale the column or correct the value.",
            "target",
        )
    if column_type != "number" or not _is_ambiguous(counts, task, target in table.code_columns):
        return task, []
    meaning, other_task = (
        ("amounts", "classification") if task == "regression" else ("classes", "regression")
    )
    message = (
        f"Column '{target}' holds {len(counts):,} different numbers, which are read as {meaning}. "
        f"Set task to '{other_task}' to read them the other way."
    )
    return task, [Finding(code="numeric_target", columns=[target], message=message)]


def _infer_task(table: Table, target: str, counts: "pd.Series[int]") -> Task:
    """`counts` is the number of rows with each value of `target`."""
    if table.types[target] != "number" or target in table.code_columns:
        return "classification"
    return "classification" if _are_class_labels(table, target, counts) else "regression"


def _are_class_labels(table: Table, target: str, counts: "pd.Series[int]") -> bool:
    """True for a few repeated values, or for balanced integers that enumerate classes."""
    value_count, has_fractions = len(counts), (counts.index.to_numpy() % 1).any()
    if value_count <= (MAX_FRACTIONAL_CLASSES if has_fractions else MAX_INTEGER_CLASSES):
        return value_count == 2 or value_count <= counts.sum() / 2
    if value_count > limits.CLASSES or not _are_consecutive(counts):
        return False
    is_balanced = counts.min() >= max(counts.mean() / 2, MIN_CLASS_SIZE)
    if is_balanced and value_count <= MAX_BALANCED_CLASSES:
        return True
    # Counts and ages can be consecutive too, but their distribution is rarely this flat.
    if counts.mean() < MIN_CLASS_SIZE or counts.std() > counts.mean() / 2:
        return False
    return bool(_CLASS_COLUMN_NAME.fullmatch(target)) or _has_unordered_class_means(table, target)


def _are_consecutive(counts: "pd.Series[int]") -> bool:
    """Whether the values are all the integers from 0 or 1 to their maximum."""
    values = np.sort(counts.index.to_numpy())
    return values[0] in (0, 1) and bool((np.diff(values) == 1).all())


def _has_unordered_class_means(table: Table, target: str) -> bool:
    """Whether a column depends on the target, while none follows the order of its values.

    For each column's ranks, take the mean m[k] over the n[k] rows with the k-th target value, and
    the steps d[k] = m[k + 1] - m[k]. Von Neumann's ratio mean(d^2) / var(m) is about 2 for
    unordered classes and near 0 for a trend. If the steps are only sampling noise, d[k]^2 is about
    the within-class variance times (1 / n[k] + 1 / n[k + 1]).
    """
    names = [name for name in table.types if name != target and table.types[name] == "number"]
    if not names:
        return False
    names = names[:: len(names) // MAX_TESTED_COLUMNS + 1]
    frame = table.frame[[*names, target]]
    frame = frame.sample(min(len(frame), MAX_TESTED_ROWS), random_state=0)
    groups = frame[names].rank().groupby(frame[target])
    means = groups.mean()
    sizes = groups.count()
    within_variance = groups.var().mean()
    # A column that is constant within classes describes a group, or is a copy of the target.
    is_varying = within_variance > 0
    squared_steps = means.diff() ** 2
    noise = (1 / sizes + 1 / sizes.shift()) * within_variance
    separates_neighbors = (squared_steps / noise).mean() > MIN_NEIGHBOR_VARIANCE_RATIO
    has_trend = squared_steps.mean() < means.var() / 2
    # A row number has a trend in any file that is sorted by class.
    is_row_number = table.frame[names].apply(lambda column: column.is_monotonic_increasing)
    is_tested = is_varying & ~is_row_number
    return bool(separates_neighbors[is_tested].any() and not has_trend[is_tested].any())


def _is_ambiguous(counts: "pd.Series[int]", task: Task, is_code: bool) -> bool:
    """Whether numbers that were read for `task` could be meant for the other task."""
    if not 2 < len(counts) <= limits.CLASSES:
        return False
    if len(counts) > counts.sum() / 2:
        return is_code
    if task == "classification" or len(counts) <= MAX_AMBIGUOUS_VALUES:
        return True
    return _are_consecutive(counts)


def encode_labels(table: Table, target: str, classes: list[str]) -> tuple[Labels, list[str]]:
    """Each row's class index, and the class labels: `classes`, then new ones in sorted order."""
    codes, distinct = pd.factorize(table.frame[target], sort=True)
    label_index = LabelIndex(classes)
    all_classes = list(classes)
    class_indices = []
    for label in table.format_cells(target, distinct):
        if (class_index := label_index[label]) == UNKNOWN:
            class_index = len(all_classes)
            all_classes.append(label)
        class_indices.append(class_index)
    return np.array(class_indices, dtype=np.intp)[codes], all_classes


def find_class(classes: list[str], label: Any, field_path: str) -> int:
    if not classes:
        raise InvalidInput(
            f"{field_path} names the class '{label}', but a regression has no classes. "
            f"Remove {field_path}.",
            field_path,
        )
    if (class_index := LabelIndex(classes)[str(label)]) == UNKNOWN:
        raise InvalidInput(
            f"There is no class '{label}'. {suggest_choice(str(label), classes)}", field_path
        )
    return class_index


def choose_positive(
    classes: list[str], train_labels: Labels, requested_label: Any, weights: Floats | None = None
) -> int | None:
    """The index of `requested_label`, or by default of the rarer of two classes."""
    if requested_label is not None:
        return find_class(classes, requested_label, "positive")
    if len(classes) != 2:
        return None
    class_totals = np.bincount(train_labels, weights, minlength=2)
    return int(class_totals[1] <= class_totals[0])


def detect_imbalance(rows: UnsealedRows) -> list[Finding]:
    if not rows.is_imbalanced:
        return []
    feature_schema = rows.feature_schema
    qualifier = "" if rows.weights is None else ", by weight,"
    label = feature_schema.classes[feature_schema.positive or 0]
    message = (
        f"Only {rows.positive_fraction:.1%} of the training rows{qualifier} are '{label}', "
        "so accuracy can mislead. Read recall, precision and average_precision. `threshold` and "
        "`class_weight` trade precision for recall."
    )
    return [Finding(code="rare_positives", columns=[feature_schema.target], message=message)]
