"""The study that measures how far a model is from the best one that the service has fitted."""

from typing import ClassVar, Literal, Self

import numpy as np

from heldout_core.evaluation.intervals import IntervalEstimator
from heldout_core.evaluation.metrics import Metric, Scorer, convert_to_loss
from heldout_core.fitting.fit import Fit, SamplingSpec
from heldout_core.formatting import format_count, format_number
from heldout_core.models.base import ModelSpec
from heldout_core.models.families import Learner
from heldout_core.plotting.artifacts import Artifacts
from heldout_core.plotting.plots import Plot
from heldout_core.schema import Row
from heldout_core.studies.averaging import build_result_row
from heldout_core.studies.context import StudyContext
from heldout_core.studies.diagnosis.objective import Objective
from heldout_core.studies.panels import build_score_bars, get_axis_label
from heldout_core.studies.results import ResultModel, StudySummary
from heldout_core.studies.study import FitResults, StudyInputs, StudyOutput, StudySpec


class GapScores(ResultModel):
    metric: Metric
    """The run's metric. A regression's loss is stated as RMSE."""
    scored_rows: int
    """The number of rows that both models held out."""
    scores: dict[str, float | None]
    """The model's scores on those rows."""
    reference_scores: dict[str, float | None]
    """The reference model's scores on those rows."""
    gain: float
    """By how much the reference is better in `metric`. It is negative if the model is better."""
    gain_low: float | None
    """The lower end of its paired 95% interval; null if it is undefined."""
    gain_high: float | None
    """The upper end of its paired 95% interval; null if it is undefined."""


class GapSummary(StudySummary):
    gap: GapScores | None
    """Null if the model failed. `model_id` is the reference's."""

    def list_texts(self) -> list[str]:
        if not (gap := self.gap):
            return []
        text = (
            f"On {format_count(gap.scored_rows, 'held-out row')}, switching to the second model "
            f"would gain {format_number(gap.gain)} in {get_axis_label(gap.metric)}"
        )
        if gap.gain_low is None or gap.gain_high is None:
            return [f"{text}."]
        return [f"{text} ({format_number(gap.gain_low)} to {format_number(gap.gain_high)})."]


class Gap(StudySpec):
    """A model against the best model that the service fitted, on the same held-out rows."""

    kind: Literal["gap"] = "gap"
    model: Learner
    """The model to measure, usually your own estimator."""
    reference: Literal["best"] = "best"
    """The best model of the studies that do not use `best`, apart from external models."""

    summary_type: ClassVar[type[StudySummary]] = GapSummary
    guide: ClassVar[str] = (
        "The first model and the best of the service's own were scored on the same held-out rows. "
        "The difference is what switching models would gain."
    )

    def accepts_best(self, model: ModelSpec) -> bool:
        return not model.is_external

    def bind_best(self, model: ModelSpec) -> Self:
        return self

    def resolve_defaults(self, context: StudyContext) -> Self:
        self.model.check_task(context.classes)
        return self

    def plan(self, context: StudyContext, fit_results: FitResults) -> list[Fit]:
        fit = self._plan_fit(context)
        return [] if fit.key in fit_results else [fit]

    def summarize(self, context: StudyContext, inputs: StudyInputs) -> StudyOutput:
        fit, reference = self._plan_fit(context), context.best_fit
        assert reference
        rows = [
            build_result_row(item, context.get_model_id(item), inputs.fit_results[item.key])
            for item in (fit, reference)
        ]
        gap = (
            _measure_gap(fit, reference, context, inputs) if rows[0]["state"] == "fitted" else None
        )
        result = self.build_result(rows, GapSummary(best=None, gap=gap), None)
        labels = self.model.get_label(), f"best: {reference.model.get_label()}"
        panels = build_score_bars(dict(zip(labels, rows, strict=True)), context.shown_metrics)
        plots = {f"{self.slug}.scores": Plot(title=f"{self.name}: scores", panels=panels)}
        return StudyOutput(result, Artifacts(tables={self.slug: rows}, plots=plots))

    def _plan_fit(self, context: StudyContext) -> Fit:
        """Use a bagged reference's folds, or else the validation rows, as a train study does."""
        sampling = SamplingSpec()
        if context.best_fit and context.best_fit.sampling.bagged_folds:
            sampling = context.best_fit.sampling.model_copy(update={"size": None})
        return context.resolve_fit(self.model, context.seed, sampling, context.ranking_threshold)


def _measure_gap(fit: Fit, reference: Fit, context: StudyContext, inputs: StudyInputs) -> GapScores:
    is_squared = context.metric == "loss" and not context.class_count
    objective = Objective("rmse" if is_squared else context.metric, inputs)
    model_scores, reference_scores = (
        objective.score_predictions(
            predictions.select(np.argsort(predictions.indices)), context.ranking_threshold
        )
        for predictions in map(inputs.get_predictions, (fit, reference))
    )
    predictions = model_scores.predictions
    positive_index = inputs.feature_schema.positive
    units = inputs.rows.get_units(predictions.indices)
    estimator = IntervalEstimator(predictions.labels, units, weights=predictions.weights)
    first, second = (
        (scores.predictions.outputs, Scorer(positive_index, scores.threshold))
        for scores in (model_scores, reference_scores)
    )
    interval = estimator.estimate_difference_intervals(first, second)[objective.metric]
    bounds = sorted(convert_to_loss(objective.metric, end) for end in interval if end is not None)
    gain_low, gain_high = bounds if len(bounds) == 2 else (None, None)
    fields: Row = {
        "metric": objective.metric,
        "scored_rows": len(predictions.indices),
        "scores": model_scores.scores,
        "reference_scores": reference_scores.scores,
        "gain": objective.get_error(model_scores) - objective.get_error(reference_scores),
        "gain_low": gain_low,
        "gain_high": gain_high,
    }
    return GapScores(**fields)
