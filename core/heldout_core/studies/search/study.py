"""The search: a portfolio of models, each bagged over folds, and their calibrated blend."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import ClassVar, Literal, Self

from pydantic import Field

from heldout_core import limits
from heldout_core.errors import InvalidInput
from heldout_core.evaluation.metrics import compute_row_losses, get_rank_key
from heldout_core.fitting.fit import Fit
from heldout_core.formatting import format_count, format_list
from heldout_core.models.base import ImageEncoderName, ModelSpec
from heldout_core.models.ensemble import EnsembleSpec
from heldout_core.models.trivial.spec import TrivialSpec
from heldout_core.plotting.artifacts import Artifacts
from heldout_core.plotting.plots import Plot
from heldout_core.schema import Row
from heldout_core.studies.averaging import build_result_row, estimate_mean_over_units
from heldout_core.studies.context import StudyContext
from heldout_core.studies.panels import build_score_bars
from heldout_core.studies.prediction_plots import build_confusion_plot, build_prediction_plot
from heldout_core.studies.results import ResultRow, SelectionSummary, StudySummary
from heldout_core.studies.search.budget import SCREENING_RATIO, SearchPlan, plan_search
from heldout_core.studies.study import FitResults, StudyInputs, StudyOutput, StudySpec

SearchFamily = Literal["boosted_trees", "mlp", "linear"]


class SearchSummary(SelectionSummary):
    baseline: ResultRow | None
    """The trivial model, scored on the same rows as `best`."""
    beats_baseline: bool
    """Whether the whole 95% interval of the fall in loss from `baseline` to `best` is above 0."""
    scored_rows: int | None
    """The number of rows that the validation scores refer to. Each was held out by one fold."""
    dropped: list[str]
    """The models that were dropped after one fold."""
    not_tried: list[str]
    """The models that would exceed `search_budget` or a limit."""

    def list_texts(self) -> list[str]:
        if not self.best or not self.best.estimators:
            return []
        members = [f"{member.label} ({member.weight:.0%})" for member in self.best.estimators]
        texts = [
            f"The ensemble averages {'; '.join(members)}. "
            f"Its validation scores come from {self.scored_rows:,} held-out rows."
        ]
        if not self.beats_baseline:
            texts.append("Its loss is not clearly below the trivial model's.")
        return texts

    def list_notes(self) -> list[str]:
        notes = []
        if self.dropped:
            notes.append(f"Dropped after one fold: {format_count(len(self.dropped), 'model')}.")
        if self.not_tried:
            labels = format_list([f"({label})" for label in self.not_tried])
            notes.append(f"Too slow or too large for this search_budget: {labels}.")
        return notes


class Search(StudySpec):
    """Strong settings of each family, bagged over folds, then blended and calibrated."""

    kind: Literal["search"] = "search"
    families: list[SearchFamily] = Field(default=["boosted_trees", "mlp", "linear"], min_length=1)
    """The families to try."""
    search_budget: int = Field(default=1, ge=1, le=limits.SEARCH_BUDGET)
    """Higher values try more settings, in at most about this multiple of the time."""
    drop_label_issues: bool = False
    """Each fit leaves out the training rows whose labels are likely wrong. All rows are scored."""
    image_encoder: ImageEncoderName = None
    """`pixels` or a backbone's name, for all models. By default that of any model."""

    summary_type: ClassVar[type[StudySummary]] = SearchSummary
    guide: ClassVar[str] = (
        "Each row was scored by a fold that did not train on it, with blend weights that were "
        "chosen on other rows. The ensemble has learned from the training and validation rows."
    )

    def resolve_defaults(self, context: StudyContext) -> Self:
        if context.max_fold_count < 2:
            raise InvalidInput(
                f"A search requires 2 folds, but the training rows, groups or times allow "
                f"{context.max_fold_count}. Add rows, or use a train study."
            )
        return self

    def build_plan(self, context: StudyContext) -> SearchPlan:
        plan = plan_search(context, self.families, self.search_budget, self.image_encoder)
        sampling = plan.sampling.model_copy(update={"drops_label_issues": self.drop_label_issues})
        return replace(plan, sampling=sampling)

    def plan(self, context: StudyContext, fit_results: FitResults) -> list[Fit]:
        search_plan = self.build_plan(context)
        screening_fits = _plan_screening(context, search_plan)
        if all(fit.key in fit_results for fit in screening_fits):
            fits = _plan_ensemble(context, search_plan, fit_results)
        else:
            fits = screening_fits + [
                _plan_bagged_fit(context, search_plan, model)
                for model in search_plan.default_models
            ]
        return [fit for fit in fits if fit.key not in fit_results]

    def summarize(self, context: StudyContext, inputs: StudyInputs) -> StudyOutput:
        search_plan = self.build_plan(context)
        fits = _plan_ensemble(context, search_plan, inputs.fit_results)
        ensemble, *members = fits
        rows = [
            build_result_row(fit, context.get_model_id(fit), inputs.fit_results[fit.key])
            for fit in fits
        ]
        ensemble_row, *member_rows = rows
        weights = {item["model_id"]: item["weight"] for item in ensemble_row.get("estimators", ())}
        for row in member_rows:
            row["weight"] = weights.get(row["model_id"], 0.0)
        is_fitted = ensemble_row["state"] == "fitted"
        promoted_models = _select_promoted_models(context, search_plan, inputs.fit_results)
        summary = SearchSummary(
            metric=context.metric,
            best=ResultRow(**ensemble_row) if is_fitted else None,
            baseline=ResultRow(**member_rows[-1]) if is_fitted else None,
            beats_baseline=is_fitted and _is_significantly_better(ensemble, members[-1], inputs),
            scored_rows=inputs.fit_results[ensemble.key].scored_row_count,
            dropped=[
                model.get_label()
                for model in search_plan.further_models
                if model not in promoted_models
            ],
            not_tried=[model.get_label() for model in search_plan.skipped_models],
        )
        labels = {
            row["model_id"]: fit.model.get_label() for fit, row in zip(fits, rows, strict=True)
        }
        rows = [
            ensemble_row,
            *sorted(member_rows, key=lambda row: get_rank_key(row, context.metric)),
        ]
        artifacts = Artifacts(tables={self.slug: rows})
        if is_fitted:
            artifacts.plots = self._build_plots(context, rows, labels, ensemble, inputs)
        return StudyOutput(self.build_result(rows, summary, None), artifacts)

    def _build_plots(
        self,
        context: StudyContext,
        rows: list[Row],
        labels: dict[str, str],
        ensemble: Fit,
        inputs: StudyInputs,
    ) -> dict[str, Plot]:
        best_rows: dict[str, Row] = {}
        for row in rows:
            best_rows.setdefault(row["family"], row)
        rows_by_label = {labels[row["model_id"]]: row for row in best_rows.values()}
        panels = build_score_bars(rows_by_label, context.shown_metrics)
        plots = {"scores": Plot(title=f"{self.name}: the best of each family", panels=panels)}
        predictions = inputs.get_predictions(ensemble)
        if context.class_count > 2:
            plots["confusion"] = build_confusion_plot(predictions, inputs.feature_schema)
        else:
            name, plot = build_prediction_plot(
                {"ensemble": predictions.outputs},
                predictions.labels,
                inputs.feature_schema,
                "held-out",
                predictions.weights,
            )
            plots[name] = plot
        return {f"{self.slug}.{name}": plot for name, plot in plots.items()}


def _plan_bagged_fit(context: StudyContext, search_plan: SearchPlan, model: ModelSpec) -> Fit:
    return context.resolve_fit(model, context.seed, search_plan.sampling, context.ranking_threshold)


def _plan_screening(context: StudyContext, search_plan: SearchPlan) -> list[Fit]:
    """Return each further model's last fold, which its bagged fit reuses."""
    return [
        context.list_members(model, context.seed, search_plan.sampling)[-1]
        for model in search_plan.further_models
    ]


def _select_promoted_models(
    context: StudyContext, search_plan: SearchPlan, fit_results: FitResults
) -> list[ModelSpec]:
    """Keep the best of each family, since a weaker family can still improve the blend."""
    results_by_family = defaultdict(list)
    for model, fit in zip(
        search_plan.further_models, _plan_screening(context, search_plan), strict=True
    ):
        if (result := fit_results[fit.key]).state == "fitted":
            results_by_family[model.family].append((result.metrics["validation_loss"], model))
    promoted_models = []
    for results in results_by_family.values():
        results.sort(key=lambda result: result[0])
        promoted_count = math.ceil(len(results) / SCREENING_RATIO)
        promoted_models += [model for _, model in results[:promoted_count]]
    return promoted_models


def _plan_ensemble(
    context: StudyContext, search_plan: SearchPlan, fit_results: FitResults
) -> list[Fit]:
    """Return the ensemble, then its bagged estimators, with the trivial model last."""
    estimators = [
        *search_plan.default_models,
        *_select_promoted_models(context, search_plan, fit_results),
        # Where the features say nothing, the blend can then fall back on it.
        TrivialSpec.for_task(context.class_count),
    ]
    ensemble = EnsembleSpec(estimators=estimators, minimizes_absolute_error=context.metric == "mae")
    return [_plan_bagged_fit(context, search_plan, model) for model in (ensemble, *estimators)]


def _is_significantly_better(fit: Fit, baseline: Fit, inputs: StudyInputs) -> bool:
    predictions, baseline_predictions = map(inputs.get_predictions, (fit, baseline))
    gains = compute_row_losses(baseline_predictions.outputs, predictions.labels)
    gains -= compute_row_losses(predictions.outputs, predictions.labels)
    estimate = estimate_mean_over_units(
        gains, inputs.rows.get_units(predictions.indices), predictions.weights
    )
    return estimate.mean > (estimate.half_width or 0)
