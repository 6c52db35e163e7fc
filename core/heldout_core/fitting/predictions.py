"""A fit's output: predictions for unsealed rows. Studies, blends and thresholds read these."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
import pandas as pd

from heldout_core.arrays import Floats, Ints, Labels, Mask
from heldout_core.data.rows import UnsealedRows
from heldout_core.evaluation.intervals import IntervalEstimator
from heldout_core.evaluation.metrics import Scorer
from heldout_core.evaluation.scored_rows import ScoredRows
from heldout_core.evaluation.thresholds import ThresholdRule
from heldout_core.fitting.fit import Fit
from heldout_core.fitting.prediction_requests import PredictionRequest
from heldout_core.fitting.predictor import Predictor
from heldout_core.schema import Row


@dataclass(frozen=True)
class Predictions:
    rows: UnsealedRows
    indices: Ints
    outputs: Floats

    @property
    def labels(self) -> Labels:
        return self.rows.labels[self.indices]

    @property
    def weights(self) -> Floats | None:
        return self.rows.get_weights(self.indices)

    @property
    def scored_rows(self) -> ScoredRows:
        return ScoredRows(self.outputs, self.labels, self.weights)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Join predictions for disjoint rows, in the order of their indices."""
        indices = np.concatenate([part.indices for part in parts])
        outputs = np.concatenate([part.outputs for part in parts])
        return cls(parts[0].rows, indices, outputs).select(np.argsort(indices))

    def select(self, selection: Ints | Mask) -> Self:
        return type(self)(self.rows, self.indices[selection], self.outputs[selection])

    def compute_scores(self, scorer: Scorer, part: str) -> Row:
        return self.scored_rows.compute_scores(scorer, part)

    def build_interval_estimator(self) -> IntervalEstimator:
        groups, times = (
            None if units is None else units[self.indices]
            for units in (self.rows.groups, self.rows.times)
        )
        return IntervalEstimator.for_split(self.labels, groups, times, self.weights)

    def choose_threshold(self, rule: ThresholdRule, positive_index: int | None) -> float:
        return rule.choose_or_default(
            self.outputs[:, positive_index], self.labels == positive_index, self.weights
        )


class FitStore(Protocol):
    """Read access to the finished fits of one run."""

    @property
    def rows(self) -> UnsealedRows: ...

    def get_model_id(self, fit: Fit) -> str: ...

    def load_predictor(self, fit: Fit) -> Predictor: ...

    def load_predictions(self, fit: Fit) -> Predictions:
        """Return the predictions for the rows that `fit` is scored on."""

    def load_training_predictions(self, fit: Fit) -> Predictions:
        """Return the predictions for the fit's own training rows. An external fit may have none."""

    def load_requested_outputs(self, requests: Sequence[PredictionRequest]) -> list[Floats]:
        """Return external models' outputs, or raise PredictionsRequired for the missing ones."""

    def load_row_numbers(self) -> Ints:
        """Return each unsealed row's number in the user's table, from 1."""

    def load_identities(self) -> pd.DataFrame:
        """Return the unsealed rows' identifier columns, indexed by row number."""

    def load_grouping(self) -> pd.DataFrame:
        """Return the unsealed rows' labels in each column that a study's `group_by` names."""


def predict_rows(indices: Ints, predictor: Predictor, rows: UnsealedRows) -> Predictions:
    return Predictions(rows, indices, predictor.predict(rows.values.take(indices, axis=0)))


def predict_scored_rows(fit: Fit, predictor: Predictor, rows: UnsealedRows) -> Predictions:
    scored_indices = (
        fit.sampling.draw_indices(rows).scored if fit.sampling.folds else rows.validation
    )
    return predict_rows(scored_indices, predictor, rows)
