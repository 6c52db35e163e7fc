"""Choosing the decision threshold of a binary classifier on validation rows."""

from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator

from heldout_core.arrays import Floats, Labels
from heldout_core.errors import InvalidInput
from heldout_core.schema import Spec

DEFAULT_THRESHOLD = 0.5


class Costs(Spec):
    false_positive: float = Field(gt=0, le=1e12)
    """The cost of predicting a negative row as positive."""
    false_negative: float = Field(gt=0, le=1e12)
    """The cost of missing a positive row."""


class ThresholdRule(Spec):
    """For two classes. Give one field."""

    best: Literal["f1"] | None = None
    """The threshold with the best F1."""
    recall: float | None = Field(default=None, gt=0, le=1)
    """The highest threshold that reaches this recall."""
    precision: float | None = Field(default=None, gt=0, le=1)
    """The threshold with the most recall at this precision or more."""
    costs: Costs | None = None
    """The threshold with the lowest total cost."""
    value: float | None = Field(default=None, ge=0, le=1)
    """This threshold, which needs no validation rows."""

    @model_validator(mode="after")
    def _check_one_field(self) -> Self:
        set_fields = [name for name, value in self if value is not None]
        if len(set_fields) != 1:
            raise ValueError(
                "Give one of the fields best, recall, precision, costs and value, "
                f"got {', '.join(set_fields) or 'none'}."
            )
        return self

    def check_applicable(self, class_count: int, validation_row_count: int) -> None:
        if class_count != 2:
            target = f"has {class_count:,} classes" if class_count else "is a regression target"
            raise InvalidInput(
                f"threshold requires two classes, but the target {target}. Remove threshold.",
                "threshold",
            )
        if self.value is None and not validation_row_count:
            raise InvalidInput(
                "Choosing a threshold requires validation rows, but the split has 0. "
                "Set threshold.value, or set split.validation above 0.",
                "threshold",
            )

    @classmethod
    def get_default(cls, is_imbalanced: bool) -> Self:
        return cls(best="f1") if is_imbalanced else cls(value=DEFAULT_THRESHOLD)

    def choose_or_default(
        self, scores: Floats, is_positive: Labels, weights: Floats | None = None
    ) -> float:
        """Like `choose_threshold`, but return 1.0 if the requested precision is unreachable.

        Without a positive row, return `DEFAULT_THRESHOLD`.
        """
        try:
            return self.choose_threshold(scores, is_positive, weights)
        except InvalidInput:
            return 1.0 if is_positive.any() else DEFAULT_THRESHOLD

    def choose_threshold(
        self, scores: Floats, is_positive: Labels, weights: Floats | None = None
    ) -> float:
        """Return the best midpoint of two adjacent scores. Ties go to the highest threshold."""
        if self.value is not None:
            return self.value
        if not is_positive.any():
            raise InvalidInput(
                f"Choosing a threshold requires a positive validation row, but 0 of "
                f"{len(is_positive):,} are positive. Set threshold.value.",
                "threshold",
            )
        # These are a model's own decisions. The only other cuts predict one class for every row.
        if self.best and np.array_equal(np.unique(scores), (0, 1)):
            return DEFAULT_THRESHOLD
        # Cut k predicts the rows with the k highest distinct scores as positive.
        negated_scores, ranks = np.unique(-scores, return_inverse=True)
        positive_weights = is_positive if weights is None else is_positive * weights
        predicted_counts = np.append(0, np.bincount(ranks, weights).cumsum())
        true_positives = np.append(0, np.bincount(ranks, positive_weights).cumsum())
        positive_count = true_positives[-1]
        if self.recall is not None:
            utilities = true_positives / positive_count >= self.recall
        elif self.precision is not None:
            precisions = np.append(0, true_positives[1:] / predicted_counts[1:])
            if precisions.max() < self.precision:
                message = (
                    f"threshold.precision={self.precision} is unreachable: a finalist's validation "
                    f"precision is at most {precisions.max():.3f}. Lower threshold.precision."
                )
                raise InvalidInput(message, "threshold.precision")
            utilities = true_positives * (precisions >= self.precision)
        elif self.costs:
            utilities = (
                true_positives * self.costs.false_negative
                - (predicted_counts - true_positives) * self.costs.false_positive
            )
        else:
            utilities = true_positives / (predicted_counts + positive_count)
        if (cut_index := utilities.argmax()) == len(negated_scores):
            return float(scores.min() / 2)
        upper_score, lower_score = np.append(1, -negated_scores)[cut_index : cut_index + 2]
        return float(max((upper_score + lower_score) / 2, np.nextafter(lower_score, 2)))
