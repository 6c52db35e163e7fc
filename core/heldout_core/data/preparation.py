"""Preparing a run's unsealed and sealed rows from a table and a `DataSpec`."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from heldout_core.arrays import Ints, Labels, Values, select_weights
from heldout_core.data.alignment import align_test_table
from heldout_core.data.feature_cells import list_lossy_columns
from heldout_core.data.feature_columns import choose_columns
from heldout_core.data.feature_schema import (
    Feature,
    FeatureSchema,
    describe_features,
    describe_formats,
)
from heldout_core.data.hashing import hash_rows, is_in
from heldout_core.data.image_contents import ImageContents, index_contents, infer_image_encoding
from heldout_core.data.label_types import infer_label_type
from heldout_core.data.missing_values import report_missing_values
from heldout_core.data.previous_splits import include_regression_splits
from heldout_core.data.row_keys import combine_columns, encode_groups
from heldout_core.data.row_weights import (
    find_weight_column,
    find_weighted_rows,
    read_unsealed_weights,
    read_weights,
    weight_sealed_rows,
    weight_unsealed_rows,
)
from heldout_core.data.rows import SealedRows, UnsealedRows
from heldout_core.data.sampling import RowSplitter
from heldout_core.data.spec import DataSpec, DisplayNames
from heldout_core.data.split import Parts, PreviousSplitLoader, read_split_column
from heldout_core.data.split_rule import DUPLICATE_GROUP_COLUMN, SplitRule
from heldout_core.data.split_selection import (
    CheckHistoryLoader,
    CheckResult,
    describe_split,
    select_split,
)
from heldout_core.data.target import (
    choose_positive,
    choose_task,
    detect_imbalance,
    encode_labels,
    find_class,
)
from heldout_core.data.target_checks import check_target_varies, check_test_target
from heldout_core.data.target_leakage import detect_target_leakage
from heldout_core.errors import InvalidInput
from heldout_core.readers.images import FILE_NAME_COLUMN
from heldout_core.readers.table import Table
from heldout_core.readers.time_zones import ColumnTimeZone
from heldout_core.schema import Finding


@dataclass(frozen=True)
class PreparedData:
    unsealed: UnsealedRows
    sealed: SealedRows
    findings: list[Finding]
    rule: SplitRule
    parts: Parts
    """Row indices of each partition. With a test data set, the third indexes that data set."""
    identities: pd.DataFrame
    """The identifier columns of the unsealed rows, indexed by 1-based row number in the file."""
    unsealed_findings: list[Finding]
    """The subset of `findings` that is computed from unsealed rows only."""
    check_result: CheckResult = field(default_factory=CheckResult)
    feature_cells: pd.DataFrame = field(default_factory=pd.DataFrame)
    """The columns that `list_lossy_columns` names: the unsealed rows, then the sealed rows."""
    image_contents: ImageContents = field(default_factory=dict)
    """The images of all partitions, if the feature schema has an image encoding."""
    sealed_indices: Ints | None = None
    """For a table: the third of `parts`, without the rows of weight 0."""


def prepare_table(
    table: Table,
    spec: DataSpec,
    test: Table | None = None,
    load_previous_split: PreviousSplitLoader | None = None,
    load_check_history: CheckHistoryLoader | None = None,
) -> PreparedData:
    if spec.target is None:
        raise InvalidInput(
            f"target is required. Name the column to predict, such as '{[*table.types][-1]}'.",
            "target",
        )
    target, split_spec = table.find_column(spec.target, "target"), spec.split
    table = table.convert_codes([target])
    if split_spec.column is not None:
        column = table.find_column(split_spec.column, "split.column")
        split_spec = split_spec.model_copy(update={"column": column})
        table, test = _separate_marked_rows(table, target, column)
        check_target_varies(table, table.frame[target], split_spec, is_marked=True)
    table, findings = _drop_unlabelled_rows(table, target)
    task, task_findings = choose_task(table, target, spec.task)
    named_rule = SplitRule.infer(table, target, task, split_spec)
    if load_previous_split and spec.task is None:
        load_previous_split = include_regression_splits(load_previous_split, table, split_spec)
    selection = select_split(
        table, named_rule, split_spec, test, load_previous_split, load_check_history
    )
    rule, split = selection.rule, selection.split
    table = table.convert_codes(rule.spec.time_columns)
    test = test and test.convert_codes(rule.spec.time_columns)

    # No decision below depends on a test row.
    train, validation, test_row_indices = split.parts
    unsealed_table = _replace_frame(table, table.frame.loc[np.append(train, validation)])
    weight_column = find_weight_column(table, spec, rule)
    weights = read_unsealed_weights(unsealed_table, weight_column) if weight_column else None
    unsealed_indices, test_indices = np.split(
        np.arange(len(split.splitter.strata)), [len(unsealed_table.frame)]
    )
    splitter = split.splitter.select_rows(unsealed_indices)
    column_names, exclusion_findings = choose_columns(unsealed_table, spec, rule, splitter)
    time_column = None if spec.features else next(iter(rule.spec.time_columns), None)
    features = describe_features(unsealed_table, column_names, time_column)
    if not features:
        reasons = (
            " ".join(finding.message for finding in exclusion_findings) or "Exclude fewer columns."
        )
        raise InvalidInput(f"No feature is left for target='{target}'. {reasons}", "features")
    exclusion_findings += report_missing_values(unsealed_table, column_names)
    labels, classes = _extract_labels(unsealed_table, rule, [])
    train_weights = select_weights(weights, slice(len(train)))
    positive = choose_positive(classes, labels[: len(train)], spec.positive, train_weights)
    feature_schema = _build_feature_schema(
        unsealed_table, spec, rule, column_names, features, classes, positive
    )
    values, _ = _encode_rows(unsealed_table, feature_schema)
    unsealed = UnsealedRows(
        feature_schema, values, labels, len(train), splitter.groups, splitter.times
    )
    if test is None:
        test = _replace_frame(table, table.frame.loc[test_row_indices])
        test_values, _ = _encode_rows(test, feature_schema)
        sealed = _build_sealed_rows(
            test, test_values, feature_schema, rule, split.splitter.select_rows(test_indices), []
        )
    else:
        test = test if split_spec.column else align_test_table(test, table, feature_schema, rule)
        test, sealed, test_findings = _seal_given_rows(test, unsealed_table, feature_schema, rule)
        # With split.column, these counts are omitted, since no result may reveal information about
        # its test rows.
        findings += [] if split_spec.column else test_findings
    split_findings, check_result = describe_split(selection, unsealed_table, unsealed, spec)
    identities = unsealed_table.frame[feature_schema.identifiers].set_axis(
        table.get_row_numbers(unsealed_table.frame.index)
    )
    lossy_columns = list_lossy_columns(feature_schema, sealed.values)
    feature_cells = pd.concat([unsealed_table.frame[lossy_columns], test.frame[lossy_columns]])
    sealed_indices = test.frame.index.to_numpy()
    if weight_column and weights is not None:
        unsealed, weight_finding = weight_unsealed_rows(unsealed, weights, weight_column)
        sealed = weight_sealed_rows(sealed, test, weight_column)
        identities = identities[find_weighted_rows(weights)]
        test_weights = read_weights(test, weight_column)
        feature_cells = feature_cells[find_weighted_rows(np.append(weights, test_weights))]
        sealed_indices = sealed_indices[find_weighted_rows(test_weights)]
        exclusion_findings.append(weight_finding)
    leakage_findings = detect_target_leakage(unsealed, spec)
    imbalance_findings = detect_imbalance(unsealed)
    image_contents: ImageContents = {}
    if feature_schema.image_encoding:
        images = [*unsealed_table.frame[table.image_column], *test.frame[table.image_column]]
        image_contents = index_contents(images)
    return PreparedData(
        unsealed,
        sealed,
        [
            *leakage_findings,
            *split_findings,
            *exclusion_findings,
            *findings,
            *task_findings,
            *imbalance_findings,
        ],
        rule,
        [train, validation, test.frame.index.to_numpy()],
        identities,
        [*leakage_findings, *exclusion_findings, *imbalance_findings],
        check_result,
        feature_cells.reset_index(drop=True),
        image_contents,
        sealed_indices,
    )


def _separate_marked_rows(table: Table, target: str, column: str) -> tuple[Table, Table]:
    """Return the other rows, and those that the split column marks as test rows."""
    if column == target:
        raise InvalidInput(
            f"split.column='{column}' is the target. Name another column.", "split.column"
        )
    is_test = read_split_column(table, column) == "test"
    return _replace_frame(table, table.frame[~is_test]), _replace_frame(table, table.frame[is_test])


def _build_feature_schema(
    table: Table,
    spec: DataSpec,
    rule: SplitRule,
    column_names: list[str],
    features: list[Feature],
    classes: list[str],
    positive: int | None,
) -> FeatureSchema:
    """`table` has the unsealed rows."""
    file_names = [FILE_NAME_COLUMN] if table.image_column else []
    image_encoding = None
    if table.image_column in column_names:
        image_encoding = infer_image_encoding(table.frame[table.image_column].tolist())
    return FeatureSchema(
        target=rule.target,
        classes=classes,
        label_type="string" if rule.target in table.string_columns else infer_label_type(classes),
        positive=positive,
        features=features,
        identifiers=list(dict.fromkeys([*file_names, *rule.identifiers, *rule.spec.group_columns])),
        date_orders={
            name: order for name, order in table.date_orders.items() if name in column_names
        },
        time_zones=_infer_time_zones(table, {feature.name for feature in features}),
        boolean_columns=[name for name in column_names if table.types[name] == "boolean"],
        marks=table.get_model_options(),
        formats=describe_formats(table, [*column_names, rule.target]),
        display_names=resolve_display_names(spec, table, classes),
        image_encoding=image_encoding,
    )


def _seal_given_rows(
    test: Table, unsealed_table: Table, feature_schema: FeatureSchema, rule: SplitRule
) -> tuple[Table, SealedRows, list[Finding]]:
    """Return the labelled rows of the user's `test`, their sealed form, and findings about them."""
    test, findings = _drop_unlabelled_rows(test, rule.target, "test rows")
    if not len(test.frame):
        raise InvalidInput(
            f"The test part would be empty: no test row has a value for target='{rule.target}'. "
            "Add test rows with a target value.",
            "split",
        )
    values, warnings = _encode_rows(test, feature_schema)
    findings += detect_overlaps(unsealed_table.frame, test.frame, rule)
    findings += [Finding(code="time_zones_across_files", message=text) for text in warnings]
    splitter, _ = rule.build_splitter(test.frame)
    notes = [finding.message for finding in findings]
    return test, _build_sealed_rows(test, values, feature_schema, rule, splitter, notes), findings


def resolve_display_names(spec: DataSpec, table: Table, classes: list[str]) -> DisplayNames:
    requested_names = spec.display_names
    return DisplayNames(
        columns={
            table.find_column(name, "display_names.columns"): display_name
            for name, display_name in requested_names.columns.items()
        },
        classes={
            classes[find_class(classes, label, "display_names.classes")]: display_name
            for label, display_name in requested_names.classes.items()
        },
    )


def _replace_frame(table: Table, frame: pd.DataFrame) -> Table:
    return replace(table, frame=frame)


def _drop_unlabelled_rows(
    table: Table, target: str, row_description: str = "rows"
) -> tuple[Table, list[Finding]]:
    if not (missing_count := int(table.frame[target].isna().sum())):
        return table, []
    message = f"{missing_count:,} {row_description} have no target and are left out."
    finding = Finding(code="missing_target", columns=[target], message=message)
    return _replace_frame(table, table.frame.dropna(subset=target)), [finding]


def _extract_labels(
    table: Table, rule: SplitRule, known_classes: list[str]
) -> tuple[Labels, list[str]]:
    if rule.task == "regression":
        return table.frame[rule.target].to_numpy(), []
    return encode_labels(table, rule.target, known_classes)


def _infer_time_zones(table: Table, columns: set[str]) -> dict[str, ColumnTimeZone]:
    if table.time_zones is None:
        return {}
    return {
        name: ColumnTimeZone.infer(table.time_zones.get(name), table.get_utc_offsets(name))
        for name, column_type in table.types.items()
        if column_type == "date" and name in columns
    }


def _encode_rows(table: Table, feature_schema: FeatureSchema) -> tuple[Values, list[str]]:
    utc_offsets = {name: table.get_utc_offsets(name) for name in feature_schema.time_zones}
    return feature_schema.encode(table.get_columns(), utc_offsets)


def _build_sealed_rows(
    test: Table,
    values: Values,
    feature_schema: FeatureSchema,
    rule: SplitRule,
    splitter: RowSplitter,
    notes: list[str],
) -> SealedRows:
    labels, classes = _extract_labels(test, rule, feature_schema.classes)
    if rule.task == "regression":
        check_test_target(labels, rule.target)
    return SealedRows(classes, values, labels, splitter.groups, splitter.times, notes)


def detect_overlaps(
    unsealed_frame: pd.DataFrame, test_frame: pd.DataFrame, rule: SplitRule
) -> list[Finding]:
    """Report user-supplied test rows that overlap unsealed rows in content, group or time."""
    findings: list[Finding] = []

    def add_finding(code: str, row_count: int, description: str) -> None:
        message = (
            f"{row_count:,} of {len(test_frame):,} test rows {description}, "
            "which can inflate the test scores."
        )
        if row_count:
            findings.append(Finding(code=code, message=message))

    # Images are compared by `image_groups.py`.
    if DUPLICATE_GROUP_COLUMN not in unsealed_frame:
        content_columns = [
            name
            for name in rule.select_content_columns(unsealed_frame)
            if name in test_frame.columns
        ]
        is_duplicate = is_in(
            hash_rows(test_frame[content_columns], loose=True),
            hash_rows(unsealed_frame[content_columns], loose=True),
        )
        add_finding(
            "copies_across_files", int(is_duplicate.sum()), "equal a training or validation row"
        )
    if names := rule.spec.group_columns:
        cells = pd.concat([unsealed_frame[names], test_frame[names]])
        groups = encode_groups(cells, names, rule.spec.group_stem)
        unsealed_groups, test_groups = np.split(groups, [len(unsealed_frame)])
        is_shared = np.isin(test_groups[test_groups >= 0], unsealed_groups)
        description = f"have a {rule.describe_group_key()} that other rows have too"
        add_finding("groups_across_files", int(is_shared.sum()), description)
    if names := rule.spec.time_columns:
        cells = pd.concat([unsealed_frame[names], test_frame[names].dropna()])
        unsealed_times, test_times = np.split(combine_columns(cells, names), [len(unsealed_frame)])
        add_finding(
            "times_across_files",
            int((test_times < unsealed_times.max()).sum()),
            "are earlier than some training or validation rows",
        )
    return findings
