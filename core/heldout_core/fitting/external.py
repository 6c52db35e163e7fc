"""Fits in the user's process: the rows that each job refers to, and the scores of its outputs."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from heldout_core.arrays import Arrays, Ints
from heldout_core.data.rows import UnsealedRows
from heldout_core.evaluation.metrics import Scorer
from heldout_core.fitting.fit import Fit, FitResult
from heldout_core.fitting.predictions import Predictions
from heldout_core.schema import Row


@dataclass(frozen=True)
class ExternalRows:
    """The rows of one external fit."""

    source: UnsealedRows
    """The run's rows, or fresh synthetic training rows followed by its validation rows."""
    train: Ints
    """Indices into `source`, in file order."""
    scored: Ints
    """Indices into the run's rows."""

    @classmethod
    def draw(cls, fit: Fit, rows: UnsealedRows, row_numbers: Ints) -> Self:
        source = fit.sampling.get_source_rows(rows)
        indices = fit.sampling.draw_indices(source)
        if fit.sampling.fresh:
            return cls(source, indices.train, rows.validation)
        file_order = np.argsort(row_numbers[indices.train], kind="stable")
        return cls(source, indices.train[file_order], indices.scored)

    def to_arrays(self, fit: Fit) -> Arrays:
        """Return the training rows, with their labels and weights."""
        arrays: Arrays = {"labels": self.source.labels[self.train]}
        if fit.sampling.fresh:
            arrays["train.values"] = self.source.values[self.train]
        else:
            arrays["train.indices"] = self.train
        if (weights := self.source.get_weights(self.train)) is not None:
            arrays["weights"] = weights
        return arrays


def can_be_tested(fit: Fit) -> bool:
    """Whether the fit can become a finalist, and so must predict the test rows."""
    return not (fit.sampling.folds or fit.sampling.demonstration)


def score_external_fit(
    fit: Fit, train: Predictions, scored: Predictions, seconds: float
) -> FitResult:
    metrics: Row = {"train_size": len(train.indices)}
    positive_index = scored.rows.feature_schema.positive
    if fit.threshold:
        # A fold's scored rows must not choose the threshold.
        tuning_predictions = train if fit.sampling.folds else scored
        metrics["threshold"] = tuning_predictions.choose_threshold(fit.threshold, positive_index)
    scorer = Scorer(positive_index, metrics.get("threshold"))
    metrics |= train.compute_scores(scorer, "train") | scored.compute_scores(scorer, "validation")
    return FitResult(state="fitted", metrics=metrics | {"seconds": round(seconds, 4)})
