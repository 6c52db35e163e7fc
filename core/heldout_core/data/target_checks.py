"""Checks that a split's target can be learned and scored: it varies, within float64's range."""

import numpy as np
import pandas as pd

from heldout_core.arrays import Labels
from heldout_core.data.spec import SplitSpec
from heldout_core.data.target import MAX_TARGET_MAGNITUDE
from heldout_core.errors import InvalidInput
from heldout_core.readers.table import Table

# Intervals need the fourth power of an error, which underflows below about 1e-77.
MIN_TARGET_RANGE = 1e-70


def check_target_varies(
    table: Table,
    values: pd.Series,
    spec: SplitSpec,
    *,
    is_marked: bool,
    is_carried_over: bool = False,
) -> None:
    """`values` is the target column of the training rows. `is_marked`: split.column chose them."""
    if values.nunique() != 1:
        return
    target = str(values.name)
    [value] = table.format_cells(target, pd.Index(values.dropna()[:1]))
    if is_carried_over:
        field_path = "split.seed"
        suggestion = (
            "The rows keep their parts from an earlier run. Another split.seed draws new parts."
        )
    elif spec.column and is_marked:
        field_path = "split.column"
        suggestion = f"In column '{spec.column}', mark rows with other values as 'train'."
    elif spec.time:
        field_path = "split.time"
        suggestion = (
            f"The split trains on the earliest rows by '{', '.join(spec.time_columns)}'. Lower "
            "split.validation and split.test, or set split.time to null to shuffle the rows."
        )
    elif spec.adjacent_rows == "together":
        field_path = "split.adjacent_rows"
        suggestion = "The split trains on the first rows. Set split.adjacent_rows to 'independent'."
    elif spec.group:
        field_path = "split.group"
        suggestion = (
            f"Rows with the same '{', '.join(spec.group_columns)}' stay in one part. Add groups, "
            "or set split.group to null."
        )
    else:
        field_path = "split"
        suggestion = "Add rows with other values, or change split.seed."
    raise InvalidInput(
        f"Every training row has '{value}' in the target '{target}', so no model can learn to "
        f"predict it. {suggestion}",
        field_path,
    )


def check_target_range(values: pd.Series) -> None:
    """`values` is a regression target on the training rows."""
    if (target_range := values.max() - values.min()) < MIN_TARGET_RANGE:
        raise InvalidInput(
            f"Column '{values.name}' spans only {target_range:.3g} on the training rows, and the "
            f"minimum is {MIN_TARGET_RANGE:g}, since squared errors would underflow. Multiply the "
            "column by a power of ten.",
            "target",
        )


def check_test_target(labels: Labels, target: str) -> None:
    """`choose_task` checks this limit too, but does not see test rows that the user supplied."""
    if np.abs(labels).max() > MAX_TARGET_MAGNITUDE:
        raise InvalidInput(
            f"Column '{target}' has a value past {MAX_TARGET_MAGNITUDE:g} in the test rows, so "
            "squared errors would overflow. Rescale the column or correct the value.",
            "target",
        )
