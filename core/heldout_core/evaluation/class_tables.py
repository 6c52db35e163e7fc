"""The test evaluation's tables by class and by threshold."""

import numpy as np

from heldout_core.evaluation.metrics import Scorer, compute_class_scores, compute_margins
from heldout_core.evaluation.scored_rows import ScoredRows
from heldout_core.schema import Row


def compute_per_class_scores(
    parts: dict[str, ScoredRows], scorer: Scorer, class_names: list[str]
) -> list[Row]:
    rows: list[Row] = [{"class": name} for name in class_names]
    for part, scored_rows in parts.items():
        margins = compute_margins(scored_rows.compute_confusion_matrix(scorer, len(class_names)))
        for name, values in (compute_class_scores(*margins) | {"support": margins[1]}).items():
            for row, value in zip(rows, values.tolist(), strict=True):
                row[f"{part}_{name}"] = None if np.isnan(value) else value
    return rows


def count_binary_outcomes(scored_rows: ScoredRows, scorer: Scorer) -> Row:
    is_predicted_positive = scorer.predict_classes(scored_rows.outputs) == scorer.positive
    is_positive = scored_rows.labels == scorer.positive
    names = "true_negatives", "false_positives", "false_negatives", "true_positives"
    counts = np.bincount(2 * is_positive + is_predicted_positive, scored_rows.weights, len(names))
    return dict(zip(names, counts.tolist(), strict=True))
