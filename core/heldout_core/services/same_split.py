"""Whether the models of two runs can be scored on the same rows, one for one."""

import numpy as np

from heldout_core.arrays import Floats
from heldout_core.data.rows import UnsealedRows
from heldout_core.errors import InvalidInput
from heldout_core.store.records import RunRecord

SUGGESTION = (
    "Start the runs on one data set with the same `target`, `positive`, `split` and `weight`. An "
    "edited table keeps its split if its upload names the `parent`."
)


def check_same_split(run: RunRecord, other: RunRecord, field_path: str) -> None:
    """The digest covers the order of the rows, so equal digests also align the runs' arrays."""
    if run.split_digest != other.split_digest:
        raise build_mismatch_error(run, other, "splits", field_path)
    descriptions = {"task": "tasks", "classes": "classes", "positive": "positive classes"}
    for name, description in descriptions.items():
        if run.preparation[name] != other.preparation[name]:
            raise build_mismatch_error(run, other, description, field_path)


def find_label_difference(rows: UnsealedRows, other_rows: UnsealedRows) -> str | None:
    """Name what differs between two runs of one split. An edit of a table can change both."""
    if not have_equal_weights(rows.weights, other_rows.weights):
        return "row weights"
    return None if np.array_equal(rows.labels, other_rows.labels) else "target values"


def have_equal_weights(weights: Floats | None, other_weights: Floats | None) -> bool:
    if weights is None or other_weights is None:
        return weights is other_weights
    return np.array_equal(weights, other_weights)


def build_mismatch_error(
    run: RunRecord, other: RunRecord, difference: str, field_path: str
) -> InvalidInput:
    return InvalidInput(
        f"Runs '{run.id}' and '{other.id}' have different {difference}, so their models cannot be "
        f"scored on the same rows. {SUGGESTION}",
        field_path,
    )
