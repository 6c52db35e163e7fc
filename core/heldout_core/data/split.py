"""Assigning the rows of a table to training, validation and test."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from heldout_core.arrays import Ints, Mask, find_unique
from heldout_core.data.row_keys import rank_file_order
from heldout_core.data.sampling import RowSplitter
from heldout_core.data.spec import SplitSpec
from heldout_core.data.split_rule import MIN_GROUPS_PER_CLASS, SplitRule
from heldout_core.data.target_checks import check_target_range, check_target_varies
from heldout_core.errors import InvalidInput
from heldout_core.readers.table import Table
from heldout_core.schema import Finding

PARTS = ("train", "validation", "test")
PART_ALIASES = {"training": "train", "valid": "validation", "val": "validation", "testing": "test"}
# The share of consecutive rows of an earlier split that an unchanged file order has in sequence.
MIN_ORDER_AGREEMENT = 0.9
type Parts = list[Ints]
type PreviousSplitLoader = Callable[[SplitRule], Parts | None]
"""The row numbers that earlier runs put in each part under this rule, in the order drawn."""


@dataclass(frozen=True)
class Split:
    parts: Parts  # row numbers in the table
    splitter: RowSplitter  # of the rows of all parts, in that order
    findings: list[Finding]


def read_split_column(table: Table, column: str) -> pd.Series[str]:
    part_names = table.frame[column].astype("str").str.lower().replace(PART_ALIASES)
    if len(invalid_values := part_names[~part_names.isin(PARTS)]):
        raise InvalidInput(
            f"Data row {table.get_row_numbers(invalid_values.index[0])} has "
            f"'{invalid_values.iloc[0]}' in column '{column}'. Every value of split.column must "
            "be train, validation or test.",
            "split.column",
        )
    return part_names


def split_rows(
    table: Table,
    rule: SplitRule,
    has_separate_test: bool,
    load_previous_split: PreviousSplitLoader | None = None,
) -> Split:
    """Split `table`. With `has_separate_test`, it has no test rows and the third part is empty."""
    frame, spec = table.frame, rule.spec
    missing_time_findings = []
    parts: Parts
    if incomplete_columns := [name for name in spec.time_columns if frame[name].hasnans]:
        frame = frame.dropna(subset=incomplete_columns)
        names = "' or '".join(incomplete_columns)
        message = (
            f"{len(table.frame) - len(frame):,} rows have no '{names}', so no part can take them."
        )
        missing_time_findings.append(
            Finding(code="missing_time", columns=incomplete_columns, message=message)
        )
    previous_parts = None
    if load_previous_split and not spec.time and not spec.column:
        previous_parts = load_previous_split(rule)
    if previous_parts and rule.is_in_file_order:
        frame = _restore_row_order(frame, rule, np.concatenate(previous_parts))
    splitter, findings = rule.build_splitter(frame)
    findings += missing_time_findings + rule.report_unused_dates(table)
    if (
        spec.column
        and (is_held_out := read_split_column(table, spec.column)[frame.index] != "train").any()
    ):
        parts = [np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out), np.arange(0)]
        findings += _report_group_overlap(splitter, parts, spec.column)
    else:
        parts = _split_by_fractions(
            splitter, spec.validation, 0 if has_separate_test else spec.test, spec.seed
        )
        findings += _report_rare_classes(table, frame, rule, splitter)
        if rule.is_in_file_order and splitter.times is not None:
            # The ledger stores each part's rows in this order, from which it can be restored.
            parts = [part[np.argsort(splitter.times[part], kind="stable")] for part in parts]
        elif previous_parts:
            previous_parts = [_find_row_indices(frame, part) for part in previous_parts]
            parts, carry_over_findings = _apply_previous_parts(
                parts, previous_parts, splitter, spec
            )
            findings += carry_over_findings
        if has_separate_test and len(parts[1]):
            message = (
                f"{len(parts[1]):,} training rows serve as validation rows. Set split.validation "
                "to 0 to train on all."
            )
            findings.append(Finding(code="validation_carved", message=message))
    _check_parts_nonempty(parts, rule, has_separate_test)
    train_target = frame[rule.target].iloc[parts[0]]
    codes = {finding.code for finding in findings}
    check_target_varies(
        table,
        train_target,
        spec,
        is_marked="validation_carved" not in codes,
        is_carried_over="split_carried_over" in codes,
    )
    if rule.task == "regression":
        check_target_range(train_target)
    indices = np.concatenate(parts)
    if dropped_count := len(frame) - len(indices):
        message = (
            f"{dropped_count:,} rows are left out, so that scored rows are later and from other "
            "groups. Set split.group or split.time to null to use them."
        )
        findings.append(Finding(code="rows_between_parts", message=message))
    return Split(
        [frame.index.to_numpy()[part] for part in parts], splitter.select_rows(indices), findings
    )


def _split_by_fractions(
    splitter: RowSplitter, validation_fraction: float, test_fraction: float, seed: int
) -> Parts:
    def split_indices(
        indices: Ints, second_fraction: float, min_remaining: int
    ) -> tuple[Ints, Ints]:
        size = len(indices) - math.ceil(round(second_fraction * len(indices), 6))
        first, second = splitter.select_rows(indices).split_in_two(size, seed, min_remaining)
        return indices[first], indices[second]

    is_forced = _mask_forced_training_rows(splitter)
    held_out_fraction = validation_fraction + test_fraction
    held_out_part_count = 2 if validation_fraction and test_fraction else 1
    train, held_out = split_indices(
        np.flatnonzero(~is_forced), held_out_fraction, held_out_part_count
    )
    relative_test_fraction = test_fraction / held_out_fraction if test_fraction else 0
    validation, test = split_indices(held_out, relative_test_fraction, 1)
    return [np.append(train, np.flatnonzero(is_forced)), validation, test]


def _mask_rare_classes(splitter: RowSplitter) -> Mask:
    """Return a mask of the classes that have too few rows or groups to be in every part."""
    class_count = splitter.strata.max(initial=0) + 1
    strata = splitter.strata
    if splitter.groups is not None:
        strata = find_unique(splitter.groups * class_count + strata) % class_count
    return np.asarray(np.bincount(strata, minlength=class_count) < MIN_GROUPS_PER_CLASS)


def _mask_forced_training_rows(splitter: RowSplitter) -> Mask:
    """Return a mask of the rare classes' rows and their groups. All false for a split by time."""
    is_rare = _mask_rare_classes(splitter)[splitter.strata] & (splitter.times is None)
    return (
        is_rare if splitter.groups is None else np.isin(splitter.groups, splitter.groups[is_rare])
    )


def _report_rare_classes(
    table: Table, frame: pd.DataFrame, rule: SplitRule, splitter: RowSplitter
) -> list[Finding]:
    if rule.task == "regression" or not (is_rare := _mask_rare_classes(splitter)).any():
        return []
    rare_labels = pd.factorize(frame[rule.target], sort=True)[1][is_rare]
    names = ", ".join(f"'{name}'" for name in table.format_cells(rule.target, rare_labels[:10]))
    consequence = (
        "Those rows all train." if splitter.times is None else "Those rows go by their time."
    )
    message = f"Too few distinct rows or groups to split in: {names}. {consequence}"
    return [Finding(code="rare_classes", columns=[rule.target], message=message)]


def _report_group_overlap(splitter: RowSplitter, parts: Parts, column: str) -> list[Finding]:
    if splitter.groups is None:
        return []
    overlap_count = np.isin(splitter.groups[parts[1]], splitter.groups[parts[0]]).sum()
    message = (
        f"Column '{column}' puts {overlap_count:,} rows in validation that have copies or rows of "
        "their group in training, which inflates the validation scores."
    )
    return [Finding(code="copies_across_parts", message=message)] if overlap_count else []


def _find_row_indices(frame: pd.DataFrame, row_numbers: Ints) -> Ints:
    indices = frame.index.get_indexer(pd.Index(row_numbers))
    return indices[indices >= 0]


def _restore_row_order(frame: pd.DataFrame, rule: SplitRule, row_numbers: Ints) -> pd.DataFrame:
    """If the file has been reordered, return the rows `row_numbers` first and in that order."""
    indices = _find_row_indices(frame, row_numbers)
    ranks = rank_file_order(rule.encode_strata(frame))[indices]
    if len(ranks) < 2 or np.mean(np.diff(ranks) > 0) >= MIN_ORDER_AGREEMENT:
        return frame
    return frame.iloc[pd.unique(np.append(indices, np.arange(len(frame))))]


def _apply_previous_parts(
    new_parts: Parts, previous_parts: Parts, splitter: RowSplitter, spec: SplitSpec
) -> tuple[Parts, list[Finding]]:
    """Keep rows of `previous_parts`, and their groups, in their parts.

    A group that spans parts goes to the first of them. Rare classes go to training.
    """
    row_count, unassigned = len(splitter.strata), len(PARTS)
    groups = np.arange(row_count) if splitter.groups is None else splitter.groups
    part_of_group = np.full(groups.max() + 1, unassigned)
    for part_index in reversed(range(unassigned)):
        part_of_group[groups[previous_parts[part_index]]] = part_index
    part_of_row = np.where(_mask_forced_training_rows(splitter), 0, part_of_group[groups])
    for part_index, part in enumerate(new_parts):
        part_of_row[part[part_of_row[part] == unassigned]] = part_index
    order = pd.unique(np.concatenate([*previous_parts, *new_parts]))
    carried_parts = [order[part_of_row[order] == part_index] for part_index in range(unassigned)]
    train, validation, _ = carried_parts
    if len(new_parts[1]) and not (len(train) and len(validation)):
        # Unsealed rows can change sides without exposing a test row.
        unsealed = np.append(train, validation)
        fraction = len(new_parts[1]) / (len(new_parts[0]) + len(new_parts[1]))
        subparts = _split_by_fractions(splitter.select_rows(unsealed), fraction, 0, spec.seed)
        carried_parts[:2] = (unsealed[subpart] for subpart in subparts[:2])
    if any(
        len(new_part) and not len(carried_part)
        for carried_part, new_part in zip(carried_parts, new_parts, strict=True)
    ):
        used_count = np.isin(new_parts[2], np.concatenate(previous_parts[:2])).sum()
        message = (
            "The split of an earlier run would leave a part of these rows empty, so it is drawn "
            f"afresh. Earlier runs trained or validated on {used_count:,} of the "
            f"{len(new_parts[2]):,} test rows."
        )
        return new_parts, [Finding(code="split_redrawn", message=message)]
    if all(map(np.array_equal, new_parts, carried_parts, strict=False)):
        return new_parts, []
    message = (
        "Rows that an earlier run knows keep their part, so the test rows stay unseen. "
        "Another split.seed draws them afresh."
    )
    return carried_parts, [Finding(code="split_carried_over", message=message)]


def _check_parts_nonempty(parts: Parts, rule: SplitRule, has_separate_test: bool) -> None:
    required = True, rule.spec.validation > 0, not has_separate_test
    row_count = sum(map(len, parts))
    for name, part, is_required in zip(PARTS, parts, required, strict=True):
        if is_required and not len(part):
            suggestion = (
                f"Add rows, or change split.validation={rule.spec.validation} and "
                f"split.test={rule.spec.test}"
            )
            if rule.spec.column:
                suggestion = f"Set more rows of split.column={rule.spec.column!r} to '{name}'"
            elif rule.spec.group or rule.spec.time:
                suggestion = (
                    f"There are too few groups or times for split.group={rule.spec.group!r} and "
                    f"split.time={rule.spec.time!r}. Set split.group or split.time to null"
                )
            raise InvalidInput(
                f"The {name} part would be empty (0 of {row_count:,} rows). {suggestion}.", "split"
            )
