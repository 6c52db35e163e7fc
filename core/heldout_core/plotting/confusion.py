"""A confusion matrix as a panel that stays legible with many classes."""

import numpy as np

from heldout_core.plotting.plots import Matrix

MAX_FULL_CLASS_COUNT = 100
SELECTED_CLASS_COUNT = 30


def build_confusion_panel(
    title: str, labels: list[str], counts: list[list[int]] | list[list[float]]
) -> Matrix:
    """With many classes, shows those with the most errors, and sums the others in one class."""
    if len(labels) <= MAX_FULL_CLASS_COUNT:
        return Matrix(title=title, labels=labels, counts=counts)
    matrix = np.array(counts)
    error_counts = matrix.sum(axis=0) + matrix.sum(axis=1) - 2 * matrix.diagonal()
    selected = np.argsort(-error_counts, kind="stable")[:SELECTED_CLASS_COUNT]
    panel_indices = np.full(len(labels), SELECTED_CLASS_COUNT)
    panel_indices[selected] = np.arange(SELECTED_CLASS_COUNT)
    summed = np.zeros((SELECTED_CLASS_COUNT + 1, SELECTED_CLASS_COUNT + 1), dtype=matrix.dtype)
    np.add.at(summed, np.ix_(panel_indices, panel_indices), matrix)
    other_label = f"({len(labels) - SELECTED_CLASS_COUNT} other classes)"
    panel_labels = [*(labels[index] for index in selected), other_label]
    return Matrix(title=title, labels=panel_labels, counts=summed.tolist())
