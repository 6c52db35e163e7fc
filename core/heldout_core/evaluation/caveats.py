"""Notes for users on the intervals: the resampling unit, and sample sizes that are too small."""

import numpy as np

from heldout_core.arrays import Ints, Labels, count_effective_rows
from heldout_core.evaluation.batches import (
    MIN_BATCHES,
    ResamplingBatches,
    compute_effective_counts,
)
from heldout_core.formatting import format_count

# Below these sizes, some 95% intervals have well under 93% coverage in simulations.
MIN_ROWS, MIN_ORDERED_ROWS = 100, 500
MIN_GROUPS, MIN_BLOCKS = 20, 10
MIN_POSITIVES, MIN_ROWS_PER_CLASS = 30, 20


def list_caveats(
    labels: Labels, units: Ints, batches: ResamplingBatches, ordered: bool, positive: int | None
) -> list[str]:
    """Return the notes. `units` (rows,) are numbered from 0 without gaps.

    Float `labels` are regression targets, and other labels are class indices.
    """
    row_count, group_count = len(labels), int(units.max(initial=-1)) + 1
    notes = []
    if ordered:
        units = batches.batch_of_row
        unit_name = "block"
        min_unit_count = MIN_BLOCKS
        notes.append(
            f"The intervals resample {format_count(len(batches), unit_name)} of consecutive time. "
            "They do not allow for drift, or for dependence that lasts as long as a block."
        )
    else:
        unit_name, min_unit_count = "group", MIN_GROUPS
        if group_count < row_count:
            notes.append(
                f"The intervals resample whole groups: the {row_count:,} test rows are in "
                f"{format_count(group_count, unit_name)}."
            )
    is_dependent = ordered or group_count < row_count
    sample_description = (
        format_count(int(units.max(initial=-1)) + 1, unit_name)
        if is_dependent
        else format_count(row_count, "test row")
    )
    if len(batches) < MIN_BATCHES:
        return [
            *notes,
            f"With {sample_description}, there is too little to resample: intervals are left out.",
        ]

    weights = batches.weights
    effective_count = round(compute_effective_counts(units, np.zeros_like(units), weights)[0])
    effective_row_count = round(count_effective_rows(row_count, weights))
    if weights is not None:
        notes.append(
            f"The scores are weighted. The {row_count:,} test rows of positive weight are about as "
            f"informative as {effective_row_count:,} of equal weight."
        )
    row_qualifier = "" if weights is None else "effective "
    if is_dependent and effective_count < min_unit_count:
        imbalance_clause = ""
        if effective_count < len(batches):
            imbalance_clause = f", so uneven that they count as {effective_count}"
        notes.append(
            f"With only {sample_description}{imbalance_clause}, the intervals are unreliable."
        )
    elif effective_row_count < (MIN_ORDERED_ROWS if ordered else MIN_ROWS):
        test_rows = f"{effective_row_count:,} {row_qualifier}test rows"
        notes.append(f"With only {test_rows}, the intervals are unreliable.")
    if labels.dtype.kind == "f":
        return notes

    class_counts = compute_effective_counts(np.arange(row_count), labels, weights).round()
    class_counts = np.pad(class_counts, (0, max((positive or 0) + 1 - len(class_counts), 0)))
    has_few_rows = (class_counts > 0) & (class_counts < MIN_ROWS_PER_CLASS)
    if positive is not None and class_counts[positive] < MIN_POSITIVES:
        has_few_rows[positive] = False
        positives = format_count(int(class_counts[positive]), f"{row_qualifier}positive test row")
        notes.append(
            f"With {positives}, the intervals are unreliable for precision, recall, F1, ROC AUC "
            "and average precision."
        )
    if has_few_rows.any():
        subject = (
            "One class has" if has_few_rows.sum() == 1 else f"{has_few_rows.sum():,} classes have"
        )
        notes.append(
            f"{subject} fewer than {MIN_ROWS_PER_CLASS} {row_qualifier}test rows, so the "
            "intervals are unreliable for scores that weigh the classes equally, such as macro F1 "
            "and ROC AUC."
        )
    effective_class_counts = compute_effective_counts(units, labels, weights)[
        np.flatnonzero(class_counts >= MIN_ROWS_PER_CLASS)
    ]
    if effective_count >= min_unit_count and (effective_class_counts < min_unit_count / 2).any():
        notes.append(
            f"Most test rows of some class lie in fewer than {min_unit_count // 2} {unit_name}s, "
            "so the intervals are unreliable for scores that depend on that class."
        )
    return notes
