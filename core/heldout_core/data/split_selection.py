"""Choosing a table's split: by names, by the dependence check, and by what the ledger knows."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from heldout_core.arrays import Ints
from heldout_core.data.dependence import SHUFFLED, DependenceCheck
from heldout_core.data.dependence_candidates import find_time_keys
from heldout_core.data.duplicates import group_equal_rows
from heldout_core.data.identifiers import is_shared_category_name, may_be_shared_identifier
from heldout_core.data.quick_model import METRIC_NAMES, ScoringSample
from heldout_core.data.row_keys import combine_columns, encode_groups
from heldout_core.data.rows import UnsealedRows
from heldout_core.data.spec import AUTO, DataSpec, SplitSpec
from heldout_core.data.split import PreviousSplitLoader, Split, split_rows
from heldout_core.data.split_rule import SplitRule, check_column_types, is_panel, recurs_over_time
from heldout_core.errors import InvalidInput
from heldout_core.readers.table import Table
from heldout_core.schema import Finding, StoredModel

MIN_SCORED_ROWS = 100
# The difference at which the scores are reported for a rule that the check did not choose.
MIN_SCORE_DIFFERENCE = 0.05
SHUFFLE_LINE = f'`"split": {json.dumps(SHUFFLED)}`'


class CheckResult(StoredModel):
    """The outcome of a dependence check, which the ledger stores so that it is not repeated."""

    settings: str = ""
    """The inputs of the check other than the rows. Empty if there was no check."""
    column_count: int = 0
    split_fields: dict[str, Any] = {}
    """The fields of the split's spec that the check changed."""
    scored_rows_digest: str = ""
    scores: tuple[float, float] | None = None
    """On shuffled and on blocked folds of the unsealed rows that have `scored_rows_digest`."""

    @property
    def found_dependence(self) -> bool:
        """False if the check changed nothing, or only found an identifier's effect negligible."""
        return "adjacent_rows" in self.split_fields


@dataclass(frozen=True)
class CheckHistory:
    results: list[CheckResult] = field(default_factory=list)
    """Those of earlier runs with the same rows and target, oldest first."""
    has_format_1_split: bool = False
    """Whether a run of format 1, which had no check, split the rows by the given rule."""


type CheckHistoryLoader = Callable[[SplitRule], CheckHistory]


@dataclass(frozen=True)
class SplitSelection:
    rule: SplitRule
    split: Split
    result: CheckResult = field(default_factory=CheckResult)
    history: CheckHistory = field(default_factory=CheckHistory)
    unapplied_reason: str | None = None
    """Why `rule` lacks the `split_fields` of `result`."""


def select_split(
    table: Table,
    named_rule: SplitRule,
    requested: SplitSpec,
    test: Table | None,
    load_previous_split: PreviousSplitLoader | None,
    load_check_history: CheckHistoryLoader | None,
) -> SplitSelection:
    """Split `table`, which has no row of `test`. Of `test`, only the column names are read."""

    def split_by(rule: SplitRule) -> Split:
        coded_table = table.convert_codes(rule.spec.time_columns)
        return split_rows(coded_table, rule, test is not None, load_previous_split)

    requested = _resolve_null_fields(table, named_rule, requested)
    is_order_open = requested.adjacent_rows == AUTO and not requested.time_columns
    # The check's quick model cannot read images.
    if (
        requested.group_columns
        or table.image_column
        or not (requested.group == AUTO or is_order_open)
    ):
        return SplitSelection(named_rule, split_by(named_rule))
    test_columns = {name.casefold() for name in (test or table).types}
    key_columns = [
        name
        for name in table.types
        if name not in (named_rule.target, named_rule.spec.column, table.image_column)
        and name.casefold() in test_columns
    ]
    history = load_check_history(named_rule) if load_check_history else CheckHistory()
    rule = named_rule
    if not history.has_format_1_split:
        rule = _apply_panel_rule(table, rule, requested, key_columns)
    split = split_by(rule)
    if requested.time_columns or rule.is_in_file_order:
        return SplitSelection(rule, split)
    settings = _describe_settings(rule, requested)
    result = _find_stored_result(history, settings, table, key_columns)
    if result is None:
        split_fields = {}
        if not rule.spec.time:
            unsealed_table = _select_checked_rows(table, rule, split)
            split_fields = DependenceCheck(
                unsealed_table, rule, requested, key_columns
            ).choose_split()
        result = CheckResult(
            settings=settings, column_count=len(table.types), split_fields=split_fields
        )
    if not result.split_fields:
        return SplitSelection(rule, split, result, history)
    if history.has_format_1_split:
        reason = "The split is that of earlier runs, so that the test rows stay unseen."
        return SplitSelection(rule, split, result, history, reason)
    checked_rule = rule.replace_spec(result.split_fields)
    try:
        return SplitSelection(checked_rule, split_by(checked_rule), result, history)
    except InvalidInput:
        reason = "Keeping them apart would leave a part empty, or one class to train on."
        return SplitSelection(rule, split, result, history, reason)


def _resolve_null_fields(table: Table, rule: SplitRule, requested: SplitSpec) -> SplitSpec:
    """A null that turns off a named group or a sorted date asks for shuffling, not for an order."""
    null_fields = [name for name in ("group", "time") if getattr(requested, name) is None]
    if not null_fields or requested.adjacent_rows != AUTO:
        return requested
    automatic_spec = requested.model_copy(update=dict.fromkeys(null_fields, AUTO))
    inferred_spec = SplitRule.infer(table, rule.target, rule.task, automatic_spec).spec
    if any(getattr(inferred_spec, name) for name in null_fields):
        return requested.model_copy(update={"adjacent_rows": "independent"})
    return requested


def _apply_panel_rule(
    table: Table, rule: SplitRule, requested: SplitSpec, key_columns: list[str]
) -> SplitRule:
    """Split a panel, such as shops by dates, by time alone. This reads no label."""
    name = rule.spec.group
    if not isinstance(name, str) or not may_be_shared_identifier(name):
        return rule
    table = table.convert_codes(table.code_columns)
    groups = encode_groups(table.frame, [name])
    if rule.spec.time or rule.is_in_file_order:
        times: Ints = np.arange(len(groups))
        if rule.spec.time:
            times = combine_columns(table.frame, rule.spec.time_columns)
        is_shared = is_shared_category_name(name) and recurs_over_time(groups, times)
        return rule.replace_spec({"group": None}) if is_shared or is_panel(groups, times) else rule
    if requested.time == AUTO:
        for key in find_time_keys(table, key_columns):
            if is_panel(groups, combine_columns(table.frame, key)):
                return rule.replace_spec(
                    {"group": None, "time": list(key) if len(key) > 1 else key[0]}
                )
    return rule


def _describe_settings(rule: SplitRule, requested: SplitSpec) -> str:
    """The string is stored and compared for equality."""
    spec = rule.spec
    requested_fields = requested.group, requested.time, requested.adjacent_rows
    test_source = spec.column, spec.test_dataset is not None
    return json.dumps([rule.task, spec.group, spec.time, *requested_fields, *test_source])


def _find_stored_result(
    history: CheckHistory, settings: str, table: Table, key_columns: list[str]
) -> CheckResult | None:
    """Dependence holds while its columns exist. Its absence holds until columns come or go."""
    results = [result for result in history.results if result.settings == settings]
    for result in results:
        spec = SplitSpec(**result.split_fields)
        if result.split_fields and {*spec.group_columns, *spec.time_columns} <= {*key_columns}:
            # A column of the same name may have another type in this upload.
            with suppress(InvalidInput):
                check_column_types(table.convert_codes(spec.time_columns), spec)
                return result
    return next(
        (
            result
            for result in results
            if not result.split_fields and result.column_count == len(table.types)
        ),
        None,
    )


def _select_checked_rows(table: Table, rule: SplitRule, split: Split) -> Table:
    frame, row_numbers = table.frame, np.sort(np.concatenate(split.parts[:2]))
    if not np.array_equal(row_numbers, frame.index):
        frame = frame.loc[row_numbers]
    # Copies have a rule of their own, and would look like dependent neighbours.
    if any(finding.code in ("copies_together", "copies_independent") for finding in split.findings):
        copies = group_equal_rows(rule.select_content_columns(frame))
        frame = frame.iloc[np.unique(copies, return_index=True)[1]]
    return replace(table, frame=frame).convert_codes(
        name for name in table.code_columns if name not in rule.identifiers
    )


def describe_split(
    selection: SplitSelection, table: Table, rows: UnsealedRows, spec: DataSpec
) -> tuple[list[Finding], CheckResult]:
    """Return the split's findings, and the check's result with the scores that they report.

    `table` has the same rows as `rows`, which are the final unsealed rows.
    """
    rule, findings = selection.rule, list(selection.split.findings)
    result = selection.result
    score_fields: dict[str, Any] = {}
    index = next(
        (i for i, finding in enumerate(findings) if finding.code.startswith("split_by_")), None
    )
    if selection.unapplied_reason and result.found_dependence:
        found_rule = rule.replace_spec(result.split_fields)
        result, found_scores = _compute_split_scores(
            selection, _assign_groups_and_times(rows, table, found_rule)
        )
        findings.append(_report_unapplied(selection, found_rule, spec, found_scores))
    elif index is not None and result.settings:
        result, score_fields = _compute_split_scores(selection, rows)
    if index is not None:
        message = (
            f"{findings[index].message}{_describe_scores(rule, score_fields)} If future rows come "
            f"from {_describe_source(rule)}, shuffle instead with {SHUFFLE_LINE}."
        )
        fields = {"message": message, "spec": _build_spec(spec, SHUFFLED | {"group_stem": None})}
        findings[index] = findings[index].model_copy(update=fields | score_fields)
    return findings, result


def _assign_groups_and_times(rows: UnsealedRows, table: Table, rule: SplitRule) -> UnsealedRows:
    """Return `rows` with the groups and times that `rule` would give them."""
    file_order = np.argsort(table.frame.index)
    frame = table.convert_codes(rule.spec.time_columns).frame.iloc[file_order]
    splitter = rule.build_splitter(frame)[0].select_rows(np.argsort(file_order))
    return replace(rows, groups=splitter.groups, times=splitter.times)


def _compute_split_scores(
    selection: SplitSelection, rows: UnsealedRows
) -> tuple[CheckResult, dict[str, Any]]:
    """Return the result with both scores, and a finding's fields if the scores back the split."""
    result = selection.result
    if len(rows.labels) < MIN_SCORED_ROWS and not result.found_dependence:
        return result, {}
    if not (sample := ScoringSample.draw(rows)).has_enough_units:
        return result, {}
    arrays = sample.features, sample.labels, np.unique(sample.units, return_inverse=True)[1]
    digest = hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:24]
    earlier_results = selection.history.results
    scores = next(
        (earlier.scores for earlier in earlier_results if earlier.scored_rows_digest == digest),
        None,
    )
    if scores is None:
        # A shuffled run would have an ID that only the check recognized among its features.
        group = result.split_fields.get("group")
        adds_unit_intercepts = isinstance(group, str) and group not in selection.rule.identifiers
        scores = (
            round(sample.compute_score(shuffle=True, adds_unit_intercepts=adds_unit_intercepts), 4),
            round(sample.compute_score(), 4),
        )
    result = result.model_copy(update={"scored_rows_digest": digest, "scores": scores})
    shuffled, blocked = scores
    if shuffled - blocked < MIN_SCORE_DIFFERENCE and not result.found_dependence:
        return result, {}
    fields = {
        "cv_metric": sample.metric,
        "shuffled_cv_score": shuffled,
        "blocked_cv_score": blocked,
    }
    return result, fields


def _describe_scores(rule: SplitRule, score_fields: dict[str, Any]) -> str:
    if not score_fields:
        return ""
    related_rows = "adjacent rows"
    if rule.spec.group:
        related_rows = "the rows of each group"
    elif rule.spec.time:
        related_rows = "rows that are close in time"
    return (
        f" A quick model has {METRIC_NAMES[score_fields['cv_metric']]} "
        f"{score_fields['shuffled_cv_score']:.2f} on shuffled rows, and "
        f"{score_fields['blocked_cv_score']:.2f} when {related_rows} are held out together."
    )


def _describe_source(rule: SplitRule) -> str:
    if rule.spec.group:
        return "the same groups"
    return "the same period" if rule.spec.time else "the same subjects or period"


def _report_unapplied(
    selection: SplitSelection, rule: SplitRule, spec: DataSpec, score_fields: dict[str, Any]
) -> Finding:
    scores = _describe_scores(rule, score_fields)
    message = (
        f"The rows depend on each other, so this run's scores hold only for future rows from "
        f"{_describe_source(rule)}.{scores} {selection.unapplied_reason}"
    )
    fields: dict[str, Any] = dict(score_fields)
    if selection.history.has_format_1_split:
        split_fields = {
            name: value
            for name, value in selection.result.split_fields.items()
            if value != SHUFFLED.get(name)
        }
        message += f' To keep them apart in a new split, use `"split": {json.dumps(split_fields)}`.'
        fields["spec"] = _build_spec(spec, split_fields)
    columns = [*rule.spec.group_columns, *rule.spec.time_columns]
    return Finding(code="dependent_rows", columns=columns, message=message, **fields)


def _build_spec(spec: DataSpec, split_fields: dict[str, Any]) -> dict[str, Any]:
    fields = spec.model_dump(mode="json", exclude_unset=True)
    split = fields.get("split", {}) | split_fields
    if split.get("group_stem") is None:
        split.pop("group_stem", None)
    return fields | {"split": split}
