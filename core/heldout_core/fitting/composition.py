"""Fits that combine other fits: a model bagged over folds, and an ensemble.

They read their members' stored predictions and arrays, so they run after those members.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from heldout_core.arrays import Arrays, Ints
from heldout_core.data.rows import UnsealedRows
from heldout_core.evaluation.blending import Blend, cross_fit_blend
from heldout_core.evaluation.metrics import Scorer, compute_row_losses
from heldout_core.fitting.fit import Fit, FitResult, PartitionScores, SamplingSpec
from heldout_core.fitting.predictions import FitStore, Predictions, predict_rows
from heldout_core.fitting.predictor import Predictor, combine_arrays
from heldout_core.fitting.training import run_fits
from heldout_core.models.base import TrainingContext
from heldout_core.models.ensemble import EnsembleSpec
from heldout_core.schema import Row

BLEND_FOLD_COUNT = 5
ITERATION_STATISTICS = "best_round", "best_epoch"

type Member = tuple[Fit, FitResult]


@dataclass(frozen=True)
class Composition:
    arrays: Arrays
    predictions: Predictions
    statistics: Row
    training_predictions: Predictions | None = None
    """Only for an external model, whose `arrays` are empty."""


class MemberError(Exception):
    """A fit that the composition requires has failed."""


def compose_fit(
    fit: Fit, members: Sequence[Member], store: FitStore, training_context: TrainingContext
) -> tuple[FitResult, Composition | None]:
    """Combine `members`, the finished fits in `fit.dependencies`, in that order."""
    start_time = time.perf_counter()
    try:
        if isinstance(fit.model, EnsembleSpec):
            composition = _blend_estimators(fit.model, members, store)
        elif fit.model.is_external:
            composition = _pool_external_folds(members, store)
        else:
            composition = _bag_folds(fit, members, store, training_context)
    except MemberError as error:
        return FitResult.from_error(str(error), training_context.class_count), None
    result = _score_composition(fit, composition, store.rows)
    member_seconds = sum(result.metrics.get("seconds", 0) for _, result in members)
    result.metrics["seconds"] = round(member_seconds + time.perf_counter() - start_time, 4)
    return result, composition


def _check_member_fitted(fit: Fit, result: FitResult) -> None:
    if result.state != "fitted":
        raise MemberError(f"A fit of {fit.model.get_label()} {result.state}: {result.error}")


def _bag_folds(
    fit: Fit, members: Sequence[Member], store: FitStore, training_context: TrainingContext
) -> Composition:
    for member in members:
        _check_member_fitted(*member)
    rows, all_metrics = store.rows, [result.metrics for _, result in members]
    predictions = Predictions.concatenate([store.load_predictions(fold) for fold, _ in members])
    if rows.times is None:
        member_arrays = [store.load_predictor(fold).get_final_arrays() for fold, _ in members]
    else:
        # No fold trains on the latest rows, which resemble future rows the most.
        member_arrays, all_metrics = _refit_on_all_rows(fit, all_metrics, rows, training_context)
    train_size = max(metrics["train_size"] for metrics in all_metrics) * len(member_arrays)
    statistics = {
        "train_size": min(train_size, len(rows.labels)),
        "parameters": sum(metrics["parameters"] for metrics in all_metrics),
    }
    blend = Blend(np.full(len(member_arrays), 1 / len(member_arrays)))
    return Composition(
        combine_arrays(blend, dict(enumerate(member_arrays))), predictions, statistics
    )


def _pool_external_folds(members: Sequence[Member], store: FitStore) -> Composition:
    """Join the folds' predictions. The training scores are those of the last fold's model."""
    for member in members:
        _check_member_fitted(*member)
    predictions = Predictions.concatenate([store.load_predictions(fold) for fold, _ in members])
    last_fold, last_result = members[-1]
    statistics = {"train_size": last_result.metrics["train_size"]}
    return Composition({}, predictions, statistics, store.load_training_predictions(last_fold))


def _refit_on_all_rows(
    fit: Fit, fold_metrics: list[Row], rows: UnsealedRows, training_context: TrainingContext
) -> tuple[list[Arrays], list[Row]]:
    # More rows support more iterations, so the longest fold sets the count.
    iteration_counts = {
        name: max(metrics[name] for metrics in fold_metrics)
        for name in ITERATION_STATISTICS
        if name in fold_metrics[0]
    }
    refit = Fit(
        model=fit.model.freeze_iteration_count(iteration_counts),
        seed=fit.seed,
        sampling=SamplingSpec(
            refit=True,
            size=fit.sampling.size,
            seed=fit.sampling.seed,
            drops_label_issues=fit.sampling.drops_label_issues,
        ),
    )
    [(_, result, arrays)] = run_fits([refit], rows, training_context)
    _check_member_fitted(refit, result)
    return [arrays or {}], [result.metrics]


def _blend_estimators(
    model: EnsembleSpec, members: Sequence[Member], store: FitStore
) -> Composition:
    # Weights that are still to be chosen can omit a failed member.
    fitted_indices = [
        index for index, (_, result) in enumerate(members) if result.state == "fitted"
    ]
    if model.weights is not None or all(
        members[index][0].model.trivial for index in fitted_indices
    ):
        for member in members:
            _check_member_fitted(*member)
    member_predictions = [store.load_predictions(members[index][0]) for index in fitted_indices]
    predictions = member_predictions[0]
    outputs = np.stack([member.outputs for member in member_predictions])
    if model.weights is None:
        row_weights = predictions.weights
        is_absolute = model.minimizes_absolute_error
        blend = Blend.fit(outputs, predictions.labels, row_weights, is_absolute)
        folds = assign_blend_folds(store.rows, predictions.indices)
        outputs = cross_fit_blend(outputs, predictions.labels, row_weights, folds, is_absolute)
    else:
        blend = Blend(np.array(model.weights), model.temperature)
        outputs = blend.combine_outputs(outputs)
    weights = np.zeros(len(members))
    weights[fitted_indices] = blend.weights
    used_members = {index: members[index] for index in np.flatnonzero(weights).tolist()}
    member_arrays = {
        index: store.load_predictor(fit).get_final_arrays()
        for index, (fit, _) in used_members.items()
    }
    estimators: list[Row] = [
        {
            "model_id": store.get_model_id(fit),
            "family": fit.model.family,
            "label": fit.model.get_label(),
            "weight": float(weights[index]),
        }
        for index, (fit, _) in used_members.items()
    ]
    all_metrics = [result.metrics for _, result in used_members.values()]
    statistics = {
        "train_size": max(metrics["train_size"] for metrics in all_metrics),
        "parameters": sum(metrics["parameters"] for metrics in all_metrics),
        "temperature": blend.temperature,
        "estimators": sorted(estimators, key=lambda estimator: -estimator["weight"]),
    }
    arrays = combine_arrays(replace(blend, weights=weights), member_arrays)
    return Composition(arrays, replace(predictions, outputs=outputs), statistics)


def assign_blend_folds(rows: UnsealedRows, indices: Ints) -> Ints:
    return rows.get_units(indices) % BLEND_FOLD_COUNT


def _score_composition(fit: Fit, composition: Composition, rows: UnsealedRows) -> FitResult:
    predictions = composition.predictions
    positive_index = rows.feature_schema.positive
    metrics, scorer = composition.statistics.copy(), Scorer(positive_index)
    predictor = Predictor(fit.model, composition.arrays, rows.feature_schema, images=rows.images)
    source_rows = fit.sampling.get_source_rows(rows)
    train_predictions = composition.training_predictions or predict_rows(
        fit.sample_training_indices(source_rows), predictor, source_rows
    )
    if fit.threshold:
        tuning_predictions = predictions
        if fit.sampling.folds and not fit.sampling.bagged_folds:
            # As for a single model, a fold's scored rows must not choose the threshold.
            indices = fit.sampling.draw_indices(rows)
            tuning_indices = indices.train if indices.stopping is None else indices.stopping
            tuning_predictions = predict_rows(tuning_indices, predictor, rows)
        metrics["threshold"] = tuning_predictions.choose_threshold(fit.threshold, positive_index)
        scorer = Scorer(positive_index, metrics["threshold"])
    metrics |= train_predictions.compute_scores(scorer, "train")
    metrics |= predictions.compute_scores(scorer, "validation")
    if not fit.sampling.bagged_folds:
        return FitResult(state="fitted", metrics=metrics)
    validation_predictions = predictions.select(predictions.indices >= rows.train_row_count)
    return FitResult(
        state="fitted",
        metrics=metrics,
        validation_partition=PartitionScores(
            row_count=len(validation_predictions.indices),
            metrics=validation_predictions.compute_scores(scorer, "validation"),
            relative_error=_estimate_relative_error(validation_predictions),
        ),
        scored_row_count=len(predictions.labels),
    )


def _estimate_relative_error(predictions: Predictions) -> float:
    """Estimate by what fraction the loss on these rows differs from that on all validation rows."""
    rows, weights = predictions.rows, predictions.weights
    if len(predictions.indices) in (0, len(rows.validation)):
        return 0.0
    losses = compute_row_losses(predictions.outputs, predictions.labels)
    weights = np.ones(len(losses)) if weights is None else weights
    if not (total_loss := losses @ weights):
        return 0.0
    shares = losses * weights / total_loss - weights / weights.sum()
    units = rows.get_units(predictions.indices)
    return float(np.linalg.norm(np.bincount(units, shares)))


def load_fold_predictors(fit: Fit, fits: dict[str, Fit], store: FitStore) -> list[Predictor]:
    """Return for each fold of `fit` a predictor that did not train on the fold's scored rows.

    `fits` has the run's fits by key.
    """
    if not fit.sampling.bagged_folds:
        return [store.load_predictor(fit)]
    members = [fits[key] for key in fit.dependencies]
    if not isinstance(fit.model, EnsembleSpec):
        return [store.load_predictor(fold) for fold in members]
    predictor = store.load_predictor(fit)
    folds_by_member = {
        index: load_fold_predictors(members[index], fits, store) for index in predictor.members
    }
    fold_arrays = (
        {index: folds[fold].arrays for index, folds in folds_by_member.items()}
        for fold in range(len(fit.sampling.bagged_folds))
    )
    return [
        replace(predictor, arrays=combine_arrays(predictor.blend, arrays)) for arrays in fold_arrays
    ]
