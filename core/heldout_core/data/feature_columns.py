"""Choosing the feature columns."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd

from heldout_core.arrays import Ints
from heldout_core.data.identifiers import (
    MIN_ROWS,
    has_identifier_name,
    is_contiguous,
    is_sorted_by,
    may_be_shared_identifier,
)
from heldout_core.data.sampling import RowSplitter
from heldout_core.data.spec import DataSpec
from heldout_core.data.split import PART_ALIASES, PARTS
from heldout_core.data.split_rule import (
    EARLY_QUANTILE,
    MIN_RECURRING_SHARE,
    SplitRule,
    has_enough_groups_per_class,
)
from heldout_core.data.target_leakage import compute_skill
from heldout_core.errors import InvalidInput
from heldout_core.formatting import format_list
from heldout_core.readers.images import FILE_NAME_COLUMN
from heldout_core.readers.table import Table
from heldout_core.schema import Finding

EXCLUSION_REASONS = {
    "target_copies": "they are the target under another name or coding",
    "identifier_columns": "they name or number rows or their groups",
    "time_columns": "every scored row lies past their range",
    "split_columns": "they mark rows as train or test, which `split.column` would follow",
    "text_columns": "most of their cells hold a category that occurs only once",
    "constant_columns": "they do not vary among the training and validation rows",
}
SAMPLE_ROW_COUNT = 200
MIN_ROWS_PER_CATEGORY, MIN_MEASUREMENT_SKILL = 5, 0.03


def choose_columns(
    table: Table, spec: DataSpec, rule: SplitRule, splitter: RowSplitter
) -> tuple[list[str], list[Finding]]:
    """Return the feature columns, and findings that explain the automatic exclusions.

    By default, columns that leak the target or only add noise are excluded.
    """
    excluded_names = {table.find_column(name, "exclude") for name in spec.exclude}
    if spec.weight is not None:
        excluded_names.add(table.find_column(spec.weight, "weight"))
    reserved_names = {rule.target, rule.spec.column}
    if spec.features is not None:
        requested_names = dict.fromkeys(
            table.find_column(name, "features") for name in spec.features
        )
        if conflicts := reserved_names & requested_names.keys():
            message = (
                f"features contains '{conflicts.pop()}', which is the target or the split column. "
                "Remove it from features."
            )
            raise InvalidInput(message, "features")
        return [name for name in requested_names if name not in excluded_names], []
    candidates = [
        name for name in table.types if name not in excluded_names and name not in reserved_names
    ]
    if table.image_column:
        # A path often contains the label.
        candidates = [name for name in candidates if name != FILE_NAME_COLUMN]
    # Comparing the first rows avoids a full scan of most columns.
    target_sample_codes = _factorize_cells(table.frame[rule.target].array[:SAMPLE_ROW_COUNT])
    # Cached, since it scans the whole table and is called for each column of distinct numbers.
    has_repeated_target = cache(partial(_has_repeated_target, table, rule))
    reasons = {
        name: _find_exclusion_reason(
            table, name, rule, splitter, target_sample_codes, has_repeated_target
        )
        for name in candidates
    }
    if spec.keeps_constant_columns and None in reasons.values():
        reasons |= {name: None for name in candidates if reasons[name] == "constant_columns"}
    findings = [
        Finding(
            code=code,
            columns=names,
            message=(
                f"Left out, as {reason}: {format_list(names)}. `features` can bring columns back."
            ),
        )
        for code, reason in EXCLUSION_REASONS.items()
        if (names := [name for name in candidates if reasons[name] == code])
    ]
    return [name for name in candidates if not reasons[name]], findings


def _find_exclusion_reason(
    table: Table,
    name: str,
    rule: SplitRule,
    splitter: RowSplitter,
    target_sample_codes: Ints,
    has_repeated_target: Callable[[], bool],
) -> str | None:
    """Return the key in EXCLUSION_REASONS that applies to the column, or None to keep it."""
    column, column_type = table.frame[name], table.types[name]
    if column_type == "image":
        return None
    sample_codes = _factorize_cells(column.array[:SAMPLE_ROW_COUNT])
    if not sample_codes.any() and len(column.unique()) == 1:
        return "constant_columns"
    may_be_recoded_target = len(column) >= MIN_ROWS and np.array_equal(
        sample_codes, target_sample_codes
    )
    if may_be_recoded_target and _is_recoded_target(
        column, table.frame[rule.target], has_repeated_target
    ):
        return "target_copies"
    if name == rule.spec.time and column_type == "number":
        return "time_columns"
    if name == rule.spec.group:
        return "identifier_columns"
    if name in rule.identifiers and not (
        _is_shared_category(column, table, rule, splitter)
        or _is_sorted_measurement(column, table, rule)
    ):
        return "identifier_columns"
    if column_type == "category" and _has_partition_labels(column):
        return "split_columns"
    if column_type == "category" and _is_mostly_unique(column):
        return "text_columns"
    return None


def _is_shared_category(
    column: pd.Series[Any], table: Table, rule: SplitRule, splitter: RowSplitter
) -> bool:
    """Whether an identifier has few values, such as shops, that held-out rows have too."""
    if not may_be_shared_identifier(str(column.name)):
        return False
    codes = pd.factorize(column)[0]
    if len(codes) < MIN_ROWS_PER_CATEGORY * (codes.max() + 1):
        return False
    target = table.frame[rule.target]
    if rule.task == "classification" and not has_enough_groups_per_class(codes, target):
        return False
    first, second = splitter.split_in_two(round(EARLY_QUANTILE * len(codes)), seed=0)
    is_known = np.isin(codes[second], codes[first])
    return bool(is_known.size and is_known.mean() >= MIN_RECURRING_SHARE)


def _is_sorted_measurement(column: pd.Series[Any], table: Table, rule: SplitRule) -> bool:
    """Whether unique whole numbers, which look like an ID since they are sorted, are a quantity.

    A quantity is irregular, varies by a factor, and predicts the target. An ID does so only by
    revealing that the file is sorted by the target.
    """
    if column.dtype.kind != "f" or has_identifier_name(str(column.name)) or not column.is_unique:
        return False
    numbers, strata = column.to_numpy(), rule.encode_strata(table.frame)
    order = np.argsort(numbers)
    _, step_counts = np.unique(np.diff(numbers[order]), return_counts=True)
    is_regular = step_counts.max() > len(numbers) / 2 or np.ptp(numbers) < 3 * len(numbers)
    if is_regular or numbers.max() < 2 * numbers.min():
        return False
    if rule.task == "classification":
        class_count = int(strata.max()) + 1
        labels, follows_target = strata, is_contiguous(strata[order])
    else:
        class_count, labels = 0, table.frame[rule.target].to_numpy()
        follows_target = is_sorted_by(pd.Series(labels[order]))
    skill = compute_skill(False, numbers, labels, None, class_count)
    return not follows_target and skill >= MIN_MEASUREMENT_SKILL


def _is_mostly_unique(column: pd.Series[Any]) -> bool:
    """Mostly unique categories are names or codes, which do not recur in new rows."""
    counts = column.value_counts()
    return len(counts) > MIN_ROWS and bool((counts == 1).sum() > counts.sum() / 2)


def _has_partition_labels(column: pd.Series[Any]) -> bool:
    values = {str(value).lower() for value in column.unique()[:10]}
    return values <= {*PARTS, *PART_ALIASES}


def _factorize_cells(cells: Any) -> Ints:
    """Return codes in order of first appearance, which are equal for a target and its recoding."""
    return np.asarray(cells.factorize(use_na_sentinel=False)[0])


def _has_repeated_target(table: Table, rule: SplitRule) -> bool:
    """Return whether the target has at most half as many values as there are distinct rows."""
    unique_row_count = (~table.frame.drop(columns=list(rule.identifiers)).duplicated()).sum()
    return bool(table.frame[rule.target].nunique() <= unique_row_count / 2)


def _is_recoded_target(
    column: pd.Series[Any], target: pd.Series[Any], has_repeated_target: Callable[[], bool]
) -> bool:
    """Return whether `column` maps one-to-one to the target.

    Any two columns whose values repeat only in duplicate rows map one-to-one, so a mostly unique
    target also requires a monotonic relation.
    """
    if not np.array_equal(_factorize_cells(column.array), _factorize_cells(target.array)):
        return False
    if has_repeated_target():
        return True
    sorted_column = column.iloc[target.argsort()]
    is_monotonic = sorted_column.is_monotonic_increasing or sorted_column.is_monotonic_decreasing
    return is_monotonic and column.dtype.kind == "f"
