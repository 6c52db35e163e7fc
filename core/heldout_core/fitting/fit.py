"""`Fit` specifies a model, a seed and a row sample. `FitResult` holds its metrics and history."""

import hashlib
import json
import math
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from pydantic import ConfigDict, Field
from pydantic_core import to_json

from heldout_core.arrays import Ints
from heldout_core.data.rows import UnsealedRows
from heldout_core.data.sampling import RowSplitter
from heldout_core.data.synthetic import SYNTHETIC
from heldout_core.evaluation.metrics import list_metrics
from heldout_core.evaluation.thresholds import ThresholdRule
from heldout_core.fitting.simulated_split import SimulatedSplit
from heldout_core.models.ensemble import EnsembleSpec, ModelOrEnsemble
from heldout_core.schema import Row, StoredModel

EARLY_STOPPING_FRACTION = 0.15
MAX_SCORED_TRAINING_ROWS = 1000
# The `Fit.depth` of an ensemble of bagged models.
MAX_DEPTH = 2
# Hashed into each key. Increment it when `compute_fit_key` changes; stored keys are unaffected.
KEY_VERSION = 2


@dataclass(frozen=True)
class RowIndices:
    """Indices into the unsealed rows. Preprocessing is fitted on `train`."""

    train: Ints
    stopping: Ints | None  # if None, the scored rows are the evaluation set
    scored: Ints


class SamplingSpec(StoredModel):
    """Selects a fit's rows. The default trains on all training rows and scores validation rows."""

    model_config = ConfigDict(frozen=True)

    seed: int = 0
    folds: int | None = None
    fold: int = 0
    """With folds, this fold of the training rows is scored instead of the validation rows."""
    size: int | None = None
    """Train on a subset of this many rows."""
    uses_stopping_split: bool = False
    """Hold out EARLY_STOPPING_FRACTION of those rows for early stopping."""
    refit: bool = False
    """Train on the training and validation rows together, and score none."""
    bootstrap: int | None = None
    """Sample the rows with replacement, using this seed."""
    fresh: str | None = None
    """Train on new rows of this synthetic problem."""
    label_noise: float = 0.0
    """The fraction of training labels to change, or in a regression, of their variance to add."""
    simulated_split: SimulatedSplit | None = None
    """Take the folds from this simulated split instead of the training rows."""
    drops_label_issues: bool = False
    """Leave out the training rows whose labels are likely wrong."""
    drops_uninformative_columns: bool = False
    """Ignore the columns that are uninformative in the training rows."""
    includes_validation: bool = False
    """The folds partition the training and validation rows together."""
    bagged_folds: tuple[int, ...] = ()
    """Average the models of these folds. Each row is scored by the model that held it out."""

    def list_fold_specs(self) -> list[Self]:
        return [
            self.model_copy(update={"fold": fold, "bagged_folds": ()}) for fold in self.bagged_folds
        ]

    @property
    def demonstration(self) -> str | None:
        """A description of the training data if it is for demonstration only; otherwise None."""
        descriptions = {
            "a bootstrap sample": self.bootstrap is not None,
            "fresh synthetic rows": self.fresh,
            "noisy labels": self.label_noise,
            "a simulated split": self.simulated_split,
        }
        return next(
            (description for description, is_applicable in descriptions.items() if is_applicable),
            None,
        )

    def count_available_rows(self, train_row_count: int) -> int:
        """Count the training and early-stopping rows. With folds, the count is approximate."""
        row_count = self.simulated_split.rows if self.simulated_split else train_row_count
        return self.size or (
            row_count * (self.folds - 1) // self.folds if self.folds else row_count
        )

    def count_training_rows(self, train_row_count: int) -> int:
        row_count = self.count_available_rows(train_row_count)
        return (
            row_count - _count_stopping_rows(row_count) if self.uses_stopping_split else row_count
        )

    def get_source_rows(self, rows: UnsealedRows) -> UnsealedRows:
        """Return the rows that the indices from `draw_indices` refer to."""
        if self.fresh is None:
            return rows
        synthetic_rows = SYNTHETIC[self.fresh].draw_rows(
            self.count_available_rows(rows.train_row_count), self.seed
        )
        return rows.replace_training_rows(*synthetic_rows)

    def draw_indices(self, rows: UnsealedRows) -> RowIndices:
        train = rows.train
        scored = rows.validation
        stopping = None
        splitter = rows.splitter
        if self.refit or self.includes_validation:
            train, scored = np.append(train, scored), scored[:0]
        if self.bagged_folds:
            fold_indices = [spec.draw_indices(rows).scored for spec in self.list_fold_specs()]
            return RowIndices(train, None, np.sort(np.concatenate(fold_indices)))
        if self.folds and self.simulated_split:
            train, scored = self.simulated_split.get_fold(rows, self.folds, self.fold, self.seed)
        elif self.folds and self.includes_validation:
            train, scored = rows.get_fold(self.folds, self.fold, self.seed)
        elif self.folds:
            train, scored = splitter.select_rows(train).get_fold(self.folds, self.fold, self.seed)
        if self.bootstrap is not None:
            return RowIndices(
                *self._draw_bootstrap_indices(train, splitter, self.bootstrap), scored
            )
        if self.size and self.size < len(train):
            train = train[splitter.select_rows(train).draw_subset(self.size, self.seed)]
        if self.uses_stopping_split:
            train, stopping = _split_early_stopping_rows(train, splitter, self.seed)
        return RowIndices(train, stopping, scored)

    def _draw_bootstrap_indices(
        self, train: Ints, splitter: RowSplitter, seed: int
    ) -> tuple[Ints, Ints | None]:
        def resample_indices(indices: Ints, row_count: int) -> Ints:
            return indices[splitter.select_rows(indices).draw_bootstrap(row_count, seed)]

        sample_size = self.size or len(train)
        if not self.uses_stopping_split:
            return resample_indices(train, sample_size), None
        # Split before resampling, so that no row is in both the training and the early-stopping
        # set.
        train, stopping = _split_early_stopping_rows(train, splitter, seed)
        stopping_size = _count_stopping_rows(sample_size)
        return (
            resample_indices(train, sample_size - stopping_size),
            resample_indices(stopping, stopping_size),
        )


def _split_early_stopping_rows(train: Ints, splitter: RowSplitter, seed: int) -> tuple[Ints, Ints]:
    train_row_count = len(train) - _count_stopping_rows(len(train))
    train_indices, stopping_indices = splitter.select_rows(train).split_in_two(
        train_row_count, seed
    )
    if not len(stopping_indices):
        # A small subset can lie within one group.
        train_indices, stopping_indices = RowSplitter(splitter.strata[train]).split_in_two(
            train_row_count, seed
        )
    return train[train_indices], train[stopping_indices]


def _count_stopping_rows(row_count: int) -> int:
    return int(np.ceil(EARLY_STOPPING_FRACTION * row_count))


def compute_fit_key(fields: dict[str, Any]) -> str:
    """Hash a fit's fields. Within one release, fits with equal keys have equal results."""
    content = json.dumps([KEY_VERSION, json.loads(to_json(fields))], sort_keys=True)
    return hashlib.sha256(content.encode()).hexdigest()[:12]


class Fit(StoredModel):
    model_config = ConfigDict(frozen=True)

    model: ModelOrEnsemble
    seed: int = 0
    sampling: SamplingSpec = SamplingSpec()
    threshold: ThresholdRule | None = None
    """The decision threshold for two classes. By default, the more probable class is predicted."""
    dependencies: tuple[str, ...] = ()
    """The keys of the fits that this one combines: its folds, or an ensemble's estimators."""
    key: str = Field(default_factory=compute_fit_key, exclude=True)
    """Identifies the fit's database row, model id and files. It is computed only for a new fit.

    A stored fit is loaded with its stored key, since a new field in a model spec changes the hash.
    """
    is_candidate: bool = Field(default=True, exclude=True)
    """False if the fit only serves another model's analysis. It is then no default finalist."""

    @property
    def depth(self) -> int:
        """The levels of fits below this one: an ensemble's estimators, and their folds."""
        return isinstance(self.model, EnsembleSpec) + bool(self.sampling.bagged_folds)

    @property
    def stores_predictions(self) -> bool:
        """Whether a later task reads the predictions. Other fits keep their model and metrics."""
        return self.sampling.includes_validation or self.model.is_external

    @property
    def can_recompute_predictions(self) -> bool:
        """A bagged model has trained on every row, and an external model is not stored."""
        return not (self.sampling.bagged_folds or self.model.is_external)

    def sample_training_indices(self, rows: UnsealedRows) -> Ints:
        """Return the rows that the training scores refer to."""
        indices = self.sampling.draw_indices(rows).train
        if self.dependencies:
            return indices[get_training_sample(len(indices))]
        return indices


def get_training_sample(row_count: int) -> slice:
    """Select the training rows that are scored where predicting all of them would be slow."""
    return slice(None, None, math.ceil(row_count / MAX_SCORED_TRAINING_ROWS))


class PartitionScores(StoredModel):
    row_count: int
    metrics: Row
    relative_error: float = 0.0
    """If these are only some of the validation rows: the loss's standard error, over the loss."""


class FitResult(StoredModel):
    state: Literal["fitted", "diverged", "failed"]
    error: str | None = None
    metrics: Row = {}
    """`train_size`, `seconds`, the scores, and the family's training statistics."""
    history: list[Row] = []
    scored_row_count: int | None = None
    """Only for a bagged model: the number of rows that its validation scores refer to."""
    validation_partition: PartitionScores | None = None
    """Only for a bagged model: its scores on the validation rows alone, which other models have."""

    @classmethod
    def from_error(cls, reason: str, class_count: int) -> Self:
        metric_names = (
            f"{part}_{metric}"
            for part in ("train", "validation")
            for metric in list_metrics(class_count)
        )
        return cls(state="failed", error=reason, metrics=dict.fromkeys(metric_names))


def format_model_id(run_id: str, key: str) -> str:
    return f"{run_id}-{key}"


def split_model_id(model_id: str) -> tuple[str, str]:
    run_id, _, key = model_id.partition("-")
    return run_id, key
