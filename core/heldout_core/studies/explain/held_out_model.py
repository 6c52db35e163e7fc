"""Predictions for edited rows, each by a fold's model that did not train on the original row."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from heldout_core.arrays import Floats, Ints, get_output_shape
from heldout_core.data.rows import UnsealedRows
from heldout_core.fitting.composition import load_fold_predictors
from heldout_core.fitting.fit import Fit
from heldout_core.fitting.prediction_requests import PredictionRequest
from heldout_core.fitting.predictions import FitStore
from heldout_core.fitting.predictor import CELLS_PER_CHUNK, Predictor
from heldout_core.models.trees.model import TreesModel
from heldout_core.parallel import split_into_blocks

# The estimated seconds to predict one row on one core, for each of these.
SECONDS_PER_TERM = 15e-9
SECONDS_PER_TREE = 15e-9
SECONDS_PER_WEIGHT = 0.12e-9
SECONDS_PER_TEXT = 40e-6
SECONDS_PER_EXTERNAL_ROW = 10e-6

# For each row: its index, its donor's index, and the index of its replacement.
type EditedRows = tuple[Ints, Ints, Ints]


@dataclass(frozen=True)
class Replacement:
    """The rows `indices`, with the features `feature_indices` taken from the rows `donors`."""

    indices: Ints
    donors: Ints
    feature_indices: list[int]


@dataclass(frozen=True)
class HeldOutModel(ABC):
    rows: UnsealedRows
    fold_of_row: Ints

    @abstractmethod
    def estimate_row_seconds(self) -> float:
        """Estimate the cost of one row. A measured time would make results irreproducible."""

    @abstractmethod
    def _predict_folds(
        self, fold_rows: dict[int, EditedRows], feature_lists: list[list[int]]
    ) -> list[Floats]:
        """Return the outputs for each of `fold_rows`, which are keyed by fold."""

    def predict(self, replacements: Sequence[Replacement]) -> list[Floats]:
        """Return the outputs of each replacement. They share calls, which have a high overhead."""
        sizes = [len(replacement.indices) for replacement in replacements]
        indices = np.concatenate([replacement.indices for replacement in replacements])
        donors = np.concatenate([replacement.donors for replacement in replacements])
        edits = np.repeat(np.arange(len(sizes)), sizes)
        folds = self.fold_of_row[indices]
        masks = {fold: folds == fold for fold in np.unique(folds).tolist()}
        fold_outputs = self._predict_folds(
            {fold: (indices[mask], donors[mask], edits[mask]) for fold, mask in masks.items()},
            [replacement.feature_indices for replacement in replacements],
        )
        class_count = len(self.rows.feature_schema.classes)
        outputs = np.empty(get_output_shape(len(indices), class_count))
        for mask, part in zip(masks.values(), fold_outputs, strict=True):
            outputs[mask] = part
        return np.split(outputs, np.cumsum(sizes)[:-1])


@dataclass(frozen=True)
class StoredHeldOutModel(HeldOutModel):
    predictors: list[Predictor]

    def estimate_row_seconds(self) -> float:
        return float(np.mean([_estimate_row_seconds(predictor) for predictor in self.predictors]))

    def _predict_folds(
        self, fold_rows: dict[int, EditedRows], feature_lists: list[list[int]]
    ) -> list[Floats]:
        def predict_chunk(fold: int, chunk: slice) -> Floats:
            indices, donors, edits = (array[chunk] for array in fold_rows[fold])
            values = self.rows.values[indices]
            for edit in np.unique(edits):
                edited = np.flatnonzero(edits == edit)[:, None]
                features = np.array(feature_lists[edit], dtype=np.intp)
                values[edited, features] = self.rows.values[donors[edited], features]
            return self.predictors[fold].predict(values)

        chunk_size = CELLS_PER_CHUNK // self.rows.values.shape[1]
        return [
            np.concatenate(
                [
                    predict_chunk(fold, chunk)
                    for chunk in split_into_blocks(len(indices), chunk_size)
                ]
            )
            for fold, (indices, _, _) in fold_rows.items()
        ]


@dataclass(frozen=True)
class ExternalHeldOutModel(HeldOutModel):
    fits: list[Fit]
    store: FitStore

    def estimate_row_seconds(self) -> float:
        return SECONDS_PER_EXTERNAL_ROW + SECONDS_PER_TERM * len(self.rows.feature_schema.features)

    def _predict_folds(
        self, fold_rows: dict[int, EditedRows], feature_lists: list[list[int]]
    ) -> list[Floats]:
        features = self.rows.feature_schema.features
        column_lists = [[features[index].name for index in indices] for indices in feature_lists]
        return self.store.load_requested_outputs(
            [
                PredictionRequest.for_edited_rows(self.fits[fold], *edited_rows, column_lists)
                for fold, edited_rows in fold_rows.items()
            ]
        )


def load_held_out_model(fit: Fit, fits: dict[str, Fit], store: FitStore) -> HeldOutModel:
    """`fits` has the run's fits by key."""
    fold_of_row = np.full(len(store.rows.labels), -1)
    for fold, sampling in enumerate(fit.sampling.list_fold_specs() or [fit.sampling]):
        fold_of_row[sampling.draw_indices(store.rows).scored] = fold
    if fit.model.is_external:
        fold_fits = [fits[key] for key in fit.dependencies] or [fit]
        return ExternalHeldOutModel(store.rows, fold_of_row, fold_fits, store)
    return StoredHeldOutModel(store.rows, fold_of_row, load_fold_predictors(fit, fits, store))


def _estimate_row_seconds(predictor: Predictor) -> float:
    if predictor.is_composite:
        return sum(map(_estimate_row_seconds, predictor.members.values()))
    feature_schema = predictor.feature_schema
    seconds = SECONDS_PER_TERM * (predictor.encoder.width + len(feature_schema.features))
    seconds += SECONDS_PER_TEXT * len(feature_schema.text_columns)
    if isinstance(model := predictor.fitted_model, TreesModel):
        return seconds + SECONDS_PER_TREE * model.model_text.count("\nTree=")
    weight_count = sum(array.size for array in predictor.get_final_arrays().values())
    return seconds + SECONDS_PER_WEIGHT * weight_count
