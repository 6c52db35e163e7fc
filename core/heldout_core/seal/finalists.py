"""The models that a run's test evaluation scores, and refitting them."""

from dataclasses import dataclass, replace

from heldout_core.arrays import Floats, Values
from heldout_core.data.rows import SealedRows, UnsealedRows
from heldout_core.evaluation.metrics import Scorer
from heldout_core.evaluation.thresholds import DEFAULT_THRESHOLD
from heldout_core.fitting.fit import Fit, SamplingSpec
from heldout_core.fitting.predictions import Predictions, predict_rows
from heldout_core.fitting.predictor import Predictor
from heldout_core.fitting.training import run_fits
from heldout_core.models.base import TrainingContext
from heldout_core.models.trivial.spec import TrivialSpec
from heldout_core.schema import Row
from heldout_core.studies.averaging import build_result_row
from heldout_core.studies.model_selection import BASELINE

REFIT_NOTE = (
    "Test scores are those of models refitted on training and validation rows. Training and "
    "validation scores are from before the refit."
)


@dataclass(frozen=True)
class Finalist:
    model_id: str
    fit: Fit
    row: Row
    history: list[Row]
    scorer: Scorer
    """It has the frozen threshold."""
    training_predictions: Predictions
    validation_predictions: Predictions
    test_predictor: Predictor | None
    """The run's predictor or its refit, which is scored on the test rows. None if external."""
    external_outputs: Floats | None = None
    """An external model's stored outputs for the test rows."""
    test_values: Values | None = None
    """For a model of another run, the test rows with that run's features."""
    candidate_count: int = 1
    """The number of candidates of its family that the run fitted."""
    note: str | None = None

    def get_test_values(self, sealed: SealedRows) -> Values:
        return sealed.values if self.test_values is None else self.test_values

    def predict_test_rows(self, sealed: SealedRows) -> Floats:
        if self.test_predictor:
            return self.test_predictor.predict(self.get_test_values(sealed))
        assert self.external_outputs is not None
        return self.external_outputs


def plan_refit(fit: Fit, statistics: Row) -> Fit:
    return Fit(
        model=fit.model.freeze_iteration_count(statistics),
        seed=fit.seed,
        sampling=SamplingSpec(refit=True),
    )


def refit_finalist(finalist: Finalist, training_context: TrainingContext) -> Finalist:
    """Refit on training and validation rows. Hyperparameters, epochs and threshold are fixed."""
    rows = finalist.validation_predictions.rows
    if finalist.test_predictor is None:
        # Its `external_outputs` are already those of a refit.
        row = finalist.row | {"refit_size": len(rows.labels)}
        return replace(finalist, row=row, note=REFIT_NOTE)
    if finalist.fit.sampling.bagged_folds:
        return finalist
    if finalist.fit.dependencies:
        note = f"{finalist.model_id} is an ensemble of other fits, so it is tested as it was."
        return replace(finalist, note=note)
    [(fit, result, arrays)] = run_fits(
        [plan_refit(finalist.fit, finalist.row)], rows, training_context
    )
    if arrays is None or result.state != "fitted":
        note = f"The refit of {finalist.model_id} {result.state}, so it is tested as it was."
        return replace(finalist, note=f"{note} {result.error}")
    statistics = {
        name: value
        for name, value in result.metrics.items()
        if name in ("zero_fraction", "weight_norm")
    }
    return replace(
        finalist,
        row=finalist.row | statistics | {"refit_size": result.metrics["train_size"]},
        history=result.history,
        test_predictor=replace(finalist.test_predictor, model=fit.model, arrays=arrays),
        note=REFIT_NOTE,
    )


def fit_trivial_baseline(rows: UnsealedRows, training_context: TrainingContext) -> Finalist:
    model = TrivialSpec.for_task(training_context.class_count)
    [(fit, result, arrays)] = run_fits([Fit(model=model)], rows, training_context)
    predictor = Predictor(
        model,
        arrays or {},
        rows.feature_schema,
        DEFAULT_THRESHOLD if training_context.class_count == 2 else None,
    )
    return Finalist(
        BASELINE,
        fit,
        build_result_row(fit, BASELINE, result),
        [],
        predictor.scorer,
        predict_rows(rows.train, predictor, rows),
        predict_rows(rows.validation, predictor, rows),
        predictor,
    )
