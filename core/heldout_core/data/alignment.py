"""Parsing a test data set under the columns, types and formats of the training table."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from heldout_core.data.boolean_validation import validate_booleans
from heldout_core.data.feature_schema import UNKNOWN, FeatureSchema, LabelIndex
from heldout_core.data.split_rule import DUPLICATE_GROUP_COLUMN, SplitRule
from heldout_core.errors import InvalidInput
from heldout_core.formatting import format_list
from heldout_core.readers.column_format import DEFAULT_FORMAT
from heldout_core.readers.columns import TIMESTAMP, Column
from heldout_core.readers.options import ReadContext, Reading, ReadOptions
from heldout_core.readers.table import ColumnType, Table
from heldout_core.readers.type_inference import ColumnParser

FIELD_PATH = "split.test_dataset"
# A test data set may have new classes, in up to this fraction of its rows.
MAX_UNKNOWN_FRACTION = 0.5
# Above this fraction, new classes beside an absent training class are that class, renamed.
MAX_RENAMED_FRACTION = 0.05
_LABEL_PUNCTUATION = ".,;:'\" "


def align_test_table(
    test: Table, table: Table, feature_schema: FeatureSchema, rule: SplitRule
) -> Table:
    """Return the test table with the training table's column names, types and values."""
    required_columns = {
        rule.target,
        *rule.spec.group_columns,
        *rule.spec.time_columns,
        *feature_schema.columns,
    }
    boolean_categories = dict(feature_schema.boolean_categories)
    if table.types[rule.target] == "boolean":
        boolean_categories[rule.target] = feature_schema.classes
    test_names = {}
    for name in table.types:
        try:
            test_names[name] = test.find_column(name, FIELD_PATH)
        except InvalidInput:
            if name in required_columns:
                raise
    context = ReadContext(
        ReadOptions(**table.get_model_options() | test.marks),
        table.types,
        Reading(**test.reading),
        {**table.date_orders},
        table.formats | feature_schema.formats,
    )
    restored_columns = [
        replace(_restore_column(test, test_name, table, name), name=name)
        for name, test_name in test_names.items()
        if name != table.image_column
    ]
    parser = ColumnParser(
        restored_columns, table.types, context, test.get_row_numbers(test.frame.index)
    )
    columns, utc_offsets = {}, {}
    for column in restored_columns:
        name = column.name
        try:
            parsed = parser.parse_column(column)
            if name in boolean_categories:
                cells = validate_booleans(name, parsed.values, boolean_categories[name])
                parsed = replace(parsed, values=pd.Series(cells, dtype="str"))
        except InvalidInput as error:
            if name in required_columns:
                raise InvalidInput(error.message, FIELD_PATH) from None
            continue
        columns[name] = parsed.values
        if parsed.type == "category" and name in table.code_columns:
            columns[name] = table.match_codes(name, parsed.values)
        if time_zone := feature_schema.time_zones.get(name):
            if column.values.type != TIMESTAMP:
                utc_offsets[name] = parsed.get_utc_offsets()
            elif test.time_zones is None and any(time_zone.utc_offsets):
                message = f"The test data set was stored without the time zones of '{name}'."
                raise InvalidInput(f"{message} Upload it again.", FIELD_PATH)
            else:
                utc_offsets[name] = test.get_utc_offsets(test_names[name])
    if table.image_column:
        for name in table.image_column, DUPLICATE_GROUP_COLUMN:
            columns[name] = test.frame[name].array
    aligned = replace(
        table,
        frame=pd.DataFrame(columns, copy=False),
        time_zones=dict.fromkeys(utc_offsets),
        utc_offsets=np.array([*utc_offsets.values()]),
        empty_rows=test.empty_rows,
    )
    if feature_schema.classes:
        _check_labels(aligned, feature_schema)
    return aligned


def _restore_column(test: Table, test_name: str, table: Table, name: str) -> Column:
    """Undo what the test data set's own parsing decided, as far as the training column needs."""
    cells, column_type = test.frame[test_name], table.types[name]
    keeps_dates = column_type == test.types[test_name] == "date"
    if test_name in test.identity_cells and not keeps_dates:
        # These are the numbers before sentinels and serial dates were detected.
        numbers = test.identity_cells[test_name]
        cells = numbers if numbers.dtype == float else cells
    if test_name in test.exactly_spelled_columns and not _is_quantity(column_type):
        spellings = {float(text): text for text in test.spellings[test_name]}
        cells = cells.map(spellings).astype("str")
    column = Column.from_cells(test_name, cells)
    if test_name not in test.source_cells:
        return column
    markers = test.formats.get(test_name, DEFAULT_FORMAT).missing
    source = test.source_cells[test_name]
    if not _is_quantity(column_type):
        # A marker such as `NA` stays missing unless it is a value of the training column.
        markers = [marker for marker in markers if not (table.frame[name] == marker).any()]
    source = source.mask(source.str.strip().isin(markers))
    if source.isna().all():
        return column
    source_text = Column.from_cells(test_name, source).values
    is_native_number = None
    if cells.dtype == float:
        is_native_number = pa.array((source.isna() & cells.notna()).to_numpy())
    return Column(test_name, pc.coalesce(source_text, column.to_text()), is_native_number)


def _is_quantity(column_type: ColumnType) -> bool:
    return column_type in ("number", "date")


def _check_labels(test: Table, feature_schema: FeatureSchema) -> None:
    """Refuse labels that look like other names for the training classes, before any evaluation."""
    target, classes = feature_schema.target, feature_schema.classes
    counts, label_index = test.frame[target].value_counts(), LabelIndex(classes)
    labels = test.format_cells(target, counts.index)
    class_indices = np.array([label_index[label] for label in labels], dtype=int)
    is_unknown = class_indices == UNKNOWN
    if not is_unknown.any():
        return
    unknown_labels = [label for label in labels if label_index[label] == UNKNOWN]
    stripped_index = LabelIndex([label.strip(_LABEL_PUNCTUATION) for label in classes])
    is_respelled = any(
        stripped_index[label.strip(_LABEL_PUNCTUATION)] != UNKNOWN for label in unknown_labels
    )
    has_all_classes = len(set(class_indices[~is_unknown])) == len(classes)
    max_fraction = MAX_UNKNOWN_FRACTION if has_all_classes else MAX_RENAMED_FRACTION
    unknown_count = counts[is_unknown].sum()
    if is_respelled or unknown_count > max_fraction * counts.sum():
        raise InvalidInput(
            f"In the target '{target}', {unknown_count:,} of {counts.sum():,} test rows have a "
            f"label that no training row has: {_quote_labels(unknown_labels)}. The training labels "
            f"are {_quote_labels(classes)}. Spell the labels as in training, or remove those rows.",
            FIELD_PATH,
        )


def _quote_labels(labels: list[str]) -> str:
    return format_list([f"'{label[:40]}'" for label in labels])
