"""A model's outputs on a set of rows, with the labels and weights that score them."""

from dataclasses import dataclass

from heldout_core.arrays import Counts, Floats, Labels
from heldout_core.evaluation.metrics import Scorer
from heldout_core.evaluation.row_statistics import compute_confusion_matrix
from heldout_core.schema import Row


@dataclass(frozen=True, eq=False)
class ScoredRows:
    outputs: Floats
    labels: Labels
    weights: Floats | None = None

    def compute_scores(self, scorer: Scorer, part: str) -> Row:
        return scorer.compute_scores(self.outputs, self.labels, part, self.weights)

    def compute_confusion_matrix(self, scorer: Scorer, class_count: int) -> Counts:
        predicted = scorer.predict_classes(self.outputs)
        return compute_confusion_matrix(self.labels, predicted, class_count, self.weights)
