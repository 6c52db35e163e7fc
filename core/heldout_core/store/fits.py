"""The stored models and predictions of one run."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd

from heldout_core.arrays import Floats, Ints
from heldout_core.data.rows import UnsealedRows
from heldout_core.errors import Conflict
from heldout_core.fitting.fit import Fit, format_model_id
from heldout_core.fitting.prediction_requests import PredictionRequest, PredictionsRequired
from heldout_core.fitting.predictions import Predictions, predict_rows, predict_scored_rows
from heldout_core.fitting.predictor import Predictor
from heldout_core.store.files import FileStore


def check_stored_in_service(model_id: str, fit: Fit) -> None:
    if fit.model.is_external:
        raise Conflict(
            f"Model '{model_id}' was fitted outside the service, which has its predictions for "
            "the run's rows and not the model itself. So the service cannot predict with it, "
            "export it or read its parameters. Use the model where you fitted it."
        )


@dataclass(frozen=True)
class RunFitStore:
    files: FileStore
    run_id: str
    rows: UnsealedRows
    raise_if_cancelled: Callable[[], None] = lambda: None

    def get_model_id(self, fit: Fit) -> str:
        return format_model_id(self.run_id, fit.key)

    def load_predictor(self, fit: Fit) -> Predictor:
        self.raise_if_cancelled()
        check_stored_in_service(self.get_model_id(fit), fit)
        arrays = self.files.load_model(self.run_id, fit.key)
        return Predictor(fit.model, arrays, self.rows.feature_schema, images=self.rows.images)

    def load_predictions(self, fit: Fit) -> Predictions:
        """Read stored predictions, or compute those that a model can reproduce."""
        if not fit.can_recompute_predictions:
            return self._read_predictions(fit)
        if fit.stores_predictions:
            # A fold's predictions are deleted when its run ends.
            with suppress(FileNotFoundError):
                return self._read_predictions(fit)
        return predict_scored_rows(fit, self.load_predictor(fit), self.rows)

    def load_training_predictions(self, fit: Fit) -> Predictions:
        """Return the outputs for the fit's own training rows. An external fit may have none."""
        if not fit.model.is_external:
            indices = fit.sample_training_indices(self.rows)
            return predict_rows(indices, self.load_predictor(fit), self.rows)
        with suppress(FileNotFoundError):
            arrays = self.files.load_training_predictions(self.run_id, fit.key)
            return Predictions(self.rows, *arrays)
        return self._read_predictions(fit).select(np.arange(0))

    def load_requested_outputs(self, requests: Sequence[PredictionRequest]) -> list[Floats]:
        all_outputs, missing_requests = [], []
        for request in requests:
            try:
                all_outputs.append(self.files.load_requested_outputs(self.run_id, request.id))
            except FileNotFoundError:
                missing_requests.append(request)
        if missing_requests:
            raise PredictionsRequired(missing_requests)
        return all_outputs

    def load_row_numbers(self) -> Ints:
        return self.load_identities().index.to_numpy()

    def load_identities(self) -> pd.DataFrame:
        return self.files.load_identities(self.run_id)

    def load_grouping(self) -> pd.DataFrame:
        return self.files.load_grouping(self.run_id)

    def _read_predictions(self, fit: Fit) -> Predictions:
        return Predictions(self.rows, *self.files.load_predictions(self.run_id, fit.key))
