"""Targets and folds for encoders that learn from the labels.

A training row's encoding must not depend on its own label or on the label of a copy. The model
would otherwise trust the encoding more than it deserves on new rows.
"""

import numpy as np

from heldout_core.arrays import Floats, Ints, Labels
from heldout_core.data.feature_schema import count_target_columns

FOLD_COUNT = 5


def assign_folds(groups: Ints) -> Ints:
    """Return each row's fold, from 0. The rows of a group share one."""
    distinct_groups, group_indices = np.unique(groups, return_inverse=True)
    group_folds = np.random.default_rng(0).permutation(len(distinct_groups)) % FOLD_COUNT
    return np.asarray(group_folds[group_indices])


def build_targets(labels: Labels, class_count: int) -> Floats:
    """Return (rows, target columns): the value, or indicators of the classes.

    With more classes than columns, the indicators are projected on random directions. That bounds
    the width and approximately preserves the distances between class distributions.
    """
    column_count = count_target_columns(class_count)
    if column_count == 1:
        return labels[:, None].astype(float)
    if column_count == class_count:
        return np.asarray(np.eye(class_count)[labels])
    return np.asarray(np.random.default_rng(0).normal(size=(class_count, column_count))[labels])
