"""Paired comparison of models on one split, whichever runs have them. It reads no test row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import combinations

import numpy as np

from heldout_core.arrays import Floats, Ints
from heldout_core.data.rows import UnsealedRows
from heldout_core.errors import InvalidInput
from heldout_core.evaluation.interval_rows import attach_intervals, subtract_scores
from heldout_core.evaluation.metrics import Scorer
from heldout_core.evaluation.scored_rows import ScoredRows
from heldout_core.fitting.fit import Fit, split_model_id
from heldout_core.fitting.predictions import Predictions
from heldout_core.models.uploaded import UNCHECKED_NOTE, UploadedSpec
from heldout_core.report.grids import build_grid
from heldout_core.report.schema import Grid
from heldout_core.report.sections import TABLE_TITLES
from heldout_core.schema import ResponseModel, Row
from heldout_core.services import models, same_split
from heldout_core.store.backend import Backend
from heldout_core.store.queries import find_run
from heldout_core.studies.context import StudyContext

FIELD = "model_id"
MIN_ROW_COUNT = 2


class ModelComparison(ResponseModel):
    row_count: int
    """The number of rows that all the models held out. Every score refers to these."""
    rows: list[Row]
    """For each model: `model_id`, `model`, `family`, and its scores with 95% intervals."""
    differences: list[Row]
    """For each pair: the `first` model's scores minus the `second`'s, with paired intervals."""
    notes: list[str]
    """Caveats about the scores."""
    tables: list[Grid]
    """The main columns of `rows` and of `differences`, rounded for reading."""


@dataclass(frozen=True)
class _ComparedModel:
    """It has no reference to its run's rows, so that one run at a time is in memory."""

    id: str
    fit: Fit
    scorer: Scorer
    indices: Ints
    outputs: Floats

    def select_outputs(self, indices: Ints) -> Floats:
        order = np.argsort(self.indices)
        return self.outputs[order[self.indices.searchsorted(indices, sorter=order)]]


def compare_models(backend: Backend, model_ids: Sequence[str]) -> ModelComparison:
    rows, context, compared = _load_models(backend, list(dict.fromkeys(model_ids)))
    indices = reduce(np.intersect1d, (model.indices for model in compared))
    if len(indices) < MIN_ROW_COUNT:
        raise InvalidInput(
            f"The models have {len(indices)} held-out rows in common. Name models that are scored "
            "on the validation rows, not on one fold of the training rows.",
            FIELD,
        )
    predictions = Predictions(rows, indices, compared[0].select_outputs(indices))
    estimator = predictions.build_interval_estimator()
    scored = {
        model.id: (
            ScoredRows(model.select_outputs(indices), predictions.labels, predictions.weights),
            model.scorer,
        )
        for model in compared
    }
    score_rows = []
    for model in compared:
        scored_rows, scorer = scored[model.id]
        spec = model.fit.model
        row: Row = {"model_id": model.id, "model": spec.get_label(), "family": spec.family}
        if scorer.threshold is not None:
            row["threshold"] = scorer.threshold
        intervals = estimator.estimate_intervals(scored_rows.outputs, scorer)
        scores = scored_rows.compute_scores(scorer, "validation")
        score_rows.append(row | attach_intervals(scores, intervals))
    differences = [
        {"first": first, "second": second}
        | subtract_scores(scored[first], scored[second], "validation", estimator)
        for first, second in combinations(scored, 2)
    ]
    columns = [f"validation_{metric}" for metric in context.shown_metrics]
    title = f"On {len(indices):,} held-out rows, with 95% intervals"
    return ModelComparison(
        row_count=len(indices),
        rows=score_rows,
        differences=differences,
        notes=list(_list_notes(compared, len(indices))),
        tables=[
            build_grid(title, score_rows, ["model_id", "model", *columns]),
            build_grid(TABLE_TITLES["differences"], differences, ["first", "second", *columns]),
        ],
    )


def _load_models(
    backend: Backend, model_ids: list[str]
) -> tuple[UnsealedRows, StudyContext, list[_ComparedModel]]:
    """Return the rows and the context of the first model's run, and each model's predictions."""
    with backend.database.begin_read_session() as session:
        fits = {model_id: models.find_fitted_model(session, model_id) for model_id in model_ids}
        run_ids = dict.fromkeys(split_model_id(model_id)[0] for model_id in model_ids)
        runs = [find_run(session, run_id) for run_id in run_ids]
    for run in runs:
        same_split.check_same_split(runs[0], run, FIELD)
    first_store, compared = models.open_fit_store(backend, runs[0].id), {}
    for run in runs:
        store = first_store if run is runs[0] else models.open_fit_store(backend, run.id)
        if difference := same_split.find_label_difference(first_store.rows, store.rows):
            raise same_split.build_mismatch_error(runs[0], run, difference, FIELD)
        for model_id, fit in fits.items():
            if split_model_id(model_id)[0] != run.id:
                continue
            if description := fit.sampling.demonstration:
                message = f"Model '{model_id}' was fitted on {description}, as a demonstration."
                raise InvalidInput(f"{message} Name another model.", FIELD)
            predictions = store.load_predictions(fit)
            threshold = models.get_decision_threshold(backend, model_id, predictions)
            scorer = Scorer(store.rows.feature_schema.positive, threshold)
            compared[model_id] = _ComparedModel(
                model_id, fit, scorer, predictions.indices, predictions.outputs
            )
    context = StudyContext(**runs[0].context)
    return first_store.rows, context, [compared[model_id] for model_id in model_ids]


def _list_notes(compared: list[_ComparedModel], row_count: int) -> Iterator[str]:
    if any(isinstance(model.fit.model, UploadedSpec) for model in compared):
        yield UNCHECKED_NOTE
    for model in compared:
        if len(model.indices) > row_count:
            yield (
                f"Model {model.id} is scored here on {row_count:,} of its {len(model.indices):,} "
                "held-out rows, so its scores differ from those in its run."
            )
