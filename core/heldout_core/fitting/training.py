"""Running a group of fits: sample the rows, preprocess, train and score."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache

import numpy as np

from heldout_core.arrays import Arrays, Floats
from heldout_core.data.rows import UnsealedRows
from heldout_core.evaluation.metrics import Scorer
from heldout_core.fitting.fit import Fit, FitResult
from heldout_core.fitting.fit_data import FitData
from heldout_core.fitting.predictions import Predictions
from heldout_core.models.base import (
    Examples,
    ModelSpec,
    ProblemSize,
    TrainingContext,
    TrainingJob,
    TrainingResult,
)
from heldout_core.models.families import get_cost, get_encoder_type, get_model_type
from heldout_core.schema import Row

logger = logging.getLogger(__name__)

type PredictionsCallback = Callable[[Fit, Predictions], None]

DIVERGED_MESSAGE = "The loss is NaN or infinite. Lower model.learning_rate or set model.scaling."


def run_fits(
    fits: Sequence[Fit],
    rows: UnsealedRows,
    training_context: TrainingContext,
    on_predictions: PredictionsCallback = lambda fit, predictions: None,
) -> Iterator[tuple[Fit, FitResult, Arrays | None]]:
    """Yield every fit with its result and model arrays. A failed fit does not fail the others."""
    pending_fits = {fit.key: fit for fit in fits}
    try:
        # The results are checked for overflow, so NumPy's warnings are redundant.
        with np.errstate(all="ignore"):
            for fit, result, arrays in _run_group(fits, rows, training_context, on_predictions):
                yield pending_fits.pop(fit.key), result, arrays
    except Exception as error:
        logger.warning("A group of %d fits failed", len(fits), exc_info=True)
        failure = FitResult.from_error(
            f"{type(error).__name__}: {error}"[:500], training_context.class_count
        )
    else:
        return
    for fit in pending_fits.values():
        if len(fits) == 1:
            yield fit, failure, None
        else:
            yield from run_fits([fit], rows, training_context, on_predictions)


def _run_group(
    fits: Sequence[Fit],
    rows: UnsealedRows,
    training_context: TrainingContext,
    on_predictions: PredictionsCallback,
) -> Iterator[tuple[Fit, FitResult, Arrays]]:
    end_time = time.perf_counter()
    fit_data_by_key: dict[Hashable, FitData] = {}
    groups: dict[Hashable, list[tuple[Fit, FitData]]] = defaultdict(list)
    for fit in fits:
        model = fit.model
        fit_data_key = (
            fit.sampling,
            get_encoder_type(model),
            model.preprocessing_config,
            model.log_target,
            model.image_encoder,
        )
        if fit_data_key not in fit_data_by_key:
            fit_data_by_key[fit_data_key] = FitData.build(fit.sampling, model, rows)
        # Regroup by the actual feature shape, which the planner could only estimate.
        row_count, term_count = fit_data_by_key[fit_data_key].train.features.shape[:2]
        size = ProblemSize(row_count, term_count, training_context.class_count)
        batching_key = get_cost(model, size).get_batching_key()
        groups[batching_key].append((fit, fit_data_by_key[fit_data_key]))
    for group in groups.values():
        jobs = [_build_job(fit, fit_data, rows.feature_schema.classes) for fit, fit_data in group]
        model_type = get_model_type(jobs[0].model)
        results = []
        for index, training_result in model_type.fit(jobs, training_context):
            fit, fit_data = group[index]
            result, scored_outputs = _build_result(fit, training_result, fit_data, rows)
            on_predictions(fit, Predictions(rows, fit_data.scored_indices, scored_outputs))
            arrays = (
                training_result.model.save()
                | fit_data.encoder.save()
                | fit_data.target_scaler.save()
            )
            results.append((fit, result, arrays))
        start_time, end_time = end_time, time.perf_counter()
        for fit, result, arrays in results:
            result.metrics["seconds"] = round((end_time - start_time) / len(results), 4)
            yield fit, result, arrays


def _build_job(fit: Fit, fit_data: FitData, classes: list[str]) -> TrainingJob[ModelSpec]:
    class_weights = fit.model.compute_class_weights(
        classes, fit_data.train.labels, fit_data.train.weights
    )
    return TrainingJob(fit.model, fit.seed, fit_data.train, fit_data.eval_set, class_weights)


def _build_result(
    fit: Fit, training_result: TrainingResult, fit_data: FitData, rows: UnsealedRows
) -> tuple[FitResult, Floats]:
    """Return the result, and the outputs for the scored rows."""
    stopping_row_count = len(fit_data.stopping.labels) if fit_data.stopping else 0
    metrics: Row = {"train_size": len(fit_data.train.labels) + stopping_row_count}
    diverged = training_result.diverged
    positive_index = rows.feature_schema.positive
    threshold = None

    @cache
    def predict_examples(examples: Examples) -> Floats:
        outputs = training_result.train_outputs if examples is fit_data.train else None
        if outputs is None:
            outputs = training_result.model.predict(examples.features)
        return fit_data.target_scaler.inverse_transform(outputs)

    if fit.threshold:
        # Never tune the threshold on a fold's scored rows. Without folds, tune it on the validation
        # rows, as the test evaluation does.
        tuning_examples = (
            (fit_data.stopping or fit_data.train) if fit.sampling.folds else fit_data.scored
        )
        scores = np.nan_to_num(predict_examples(tuning_examples)[:, positive_index])
        threshold = fit.threshold.choose_or_default(
            scores, tuning_examples.labels == positive_index, tuning_examples.weights
        )
        metrics["threshold"] = threshold
    for part, examples, labels in (
        ("train", fit_data.train_for_scoring, fit_data.train_labels),
        ("validation", fit_data.scored, fit_data.scored_labels),
    ):
        metrics |= Scorer(positive_index, threshold).compute_scores(
            predict_examples(examples), labels, part, examples.weights
        )
        diverged = diverged or (len(labels) > 0 and metrics[f"{part}_loss"] is None)
    target_variance = float(fit_data.target_scaler.scale**2)
    eval_set_name = "stopping" if fit_data.stopping else "validation"
    result = FitResult(
        state="diverged" if diverged else "fitted",
        error=DIVERGED_MESSAGE if diverged else None,
        metrics=_replace_non_finite(metrics | training_result.statistics),
        history=[
            convert_epoch_metrics(epoch_metrics, target_variance, eval_set_name)
            for epoch_metrics in training_result.history
        ],
    )
    return result, predict_examples(fit_data.scored)


def convert_epoch_metrics(epoch_metrics: Row, target_variance: float, eval_set_name: str) -> Row:
    """Undo the target's standardization in the losses, and name the eval set's metrics."""
    row = {}
    for name, value in epoch_metrics.items():
        column = name.replace("eval_", f"{eval_set_name}_")
        row[column] = value * target_variance if "loss" in name else value
    return _replace_non_finite(row)


def _replace_non_finite(row: Row) -> Row:
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in row.items()
    }
