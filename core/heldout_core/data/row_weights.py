"""Reading row weights from the column that `DataSpec.weight` names.

The split ignores the weights, so a run has the same test rows with or without them. Rows of weight
0 are dropped afterwards, so all later code can rely on positive weights.
"""

from dataclasses import fields, replace
from typing import Any

import numpy as np

from heldout_core.arrays import Floats, Mask, count_effective_rows
from heldout_core.data.rows import SealedRows, UnsealedRows
from heldout_core.data.spec import DataSpec
from heldout_core.data.split_rule import SplitRule
from heldout_core.errors import InvalidInput
from heldout_core.formatting import format_count
from heldout_core.readers.table import Table
from heldout_core.schema import Finding

# Within these bounds, squares and sums of weights are finite. A smaller weight counts as 0.
MIN_WEIGHT, MAX_WEIGHT = 1e-60, 1e60
REQUIREMENT = f"a number from 0 to {MAX_WEIGHT:g} in every row"


def find_weight_column(table: Table, spec: DataSpec, rule: SplitRule) -> str | None:
    if spec.weight is None:
        return None
    column = table.find_column(spec.weight, "weight")
    if column in (rule.target, rule.spec.column):
        raise InvalidInput(
            f"weight='{column}' is the target or split.column. Name another column.", "weight"
        )
    if column in {table.find_column(name, "features") for name in spec.features or ()}:
        raise InvalidInput(
            f"features contains '{column}', which is the weight column. Remove it from features.",
            "features",
        )
    if (column_type := table.convert_codes([column]).types[column]) != "number":
        raise InvalidInput(
            f"weight requires a number column, but '{column}' has type '{column_type}'. Name "
            "another column, or correct its cells that are not numbers.",
            "weight",
        )
    return column


def read_unsealed_weights(table: Table, column: str) -> Floats:
    weights = read_weights(table, column)
    if (is_invalid := find_invalid_weights(weights)).any():
        row_index = table.frame.index[is_invalid].min()
        row_number = table.get_row_numbers(row_index)
        value = weights[table.frame.index.get_loc(row_index)]
        description = "no value" if np.isnan(value) else f"the value {value:g}"
        raise InvalidInput(
            f"weight='{column}' requires {REQUIREMENT}, but data row {row_number:,} has "
            f"{description}. Use 0 to leave a row out.",
            "weight",
        )
    return weights


def weight_unsealed_rows(
    rows: UnsealedRows, weights: Floats, column: str
) -> tuple[UnsealedRows, Finding]:
    """Attach `weights` to `rows`, and drop the rows of weight 0."""
    is_kept = find_weighted_rows(weights)
    for part, indices in ("training", rows.train), ("validation", rows.validation):
        if len(indices) and not is_kept[indices].any():
            raise _build_zero_weights_error(column, part)
    rows = replace(rows, weights=weights, train_row_count=int(is_kept[rows.train].sum()))
    rows = _select_rows(rows, is_kept)
    if np.ptp(rows.labels[rows.train]) == 0:
        raise InvalidInput(
            f"All training rows with a positive weight in '{column}' have the same value of "
            f"target='{rows.feature_schema.target}'. Give other rows a positive weight.",
            "weight",
        )
    effective_count = round(
        count_effective_rows(rows.train_row_count, rows.get_weights(rows.train))
    )
    message = (
        f"Fits and scores are weighted by '{column}'. The {rows.train_row_count:,} weighted "
        f"training rows are about as informative as {effective_count:,} of equal weight."
    )
    if dropped_count := int((~is_kept).sum()):
        dropped_rows = format_count(dropped_count, "training or validation row")
        message += f" Left out, with weight 0: {dropped_rows}."
    return rows, Finding(code="row_weights", columns=[column], message=message)


def weight_sealed_rows(rows: SealedRows, test: Table, column: str) -> SealedRows:
    """Attach the weights of `test`, and drop the rows of weight 0. Errors quote no test cell."""
    if column not in test.frame:
        raise InvalidInput(
            f"weight='{column}' is missing from split.test_dataset, or is not a number column "
            "there. Add the weights of the test rows.",
            "weight",
        )
    weights = read_weights(test, column)
    if find_invalid_weights(weights).any():
        raise InvalidInput(
            f"weight='{column}' requires {REQUIREMENT}, but a test row has no value or one "
            "outside that range. Use 0 to leave a row out.",
            "weight",
        )
    if not (is_kept := find_weighted_rows(weights)).any():
        raise _build_zero_weights_error(column, "test")
    return _select_rows(replace(rows, weights=weights), is_kept)


def find_weighted_rows(weights: Floats) -> Mask:
    return weights >= MIN_WEIGHT


def read_weights(table: Table, column: str) -> Floats:
    return table.convert_codes([column]).frame[column].to_numpy(dtype=float)


def find_invalid_weights(weights: Floats) -> Mask:
    return np.isnan(weights) | (weights < 0) | (weights > MAX_WEIGHT)


def _build_zero_weights_error(column: str, part: str) -> InvalidInput:
    return InvalidInput(
        f"weight='{column}' is 0 in all {part} rows. Remove the rows of weight 0 from the data "
        "set, or name another column.",
        "weight",
    )


def _select_rows[Rows: (UnsealedRows, SealedRows)](rows: Rows, is_kept: Mask) -> Rows:
    """Filter every array field, each of which has one entry for each row."""
    arrays = {field.name: getattr(rows, field.name) for field in fields(rows)}
    selected: dict[str, Any] = {
        name: array[is_kept] for name, array in arrays.items() if isinstance(array, np.ndarray)
    }
    return replace(rows, **selected)
