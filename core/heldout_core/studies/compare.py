"""Comparison of named models on the same rows and with the same number of updates."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import combinations
from typing import Annotated, ClassVar, Literal, Self, cast

from pydantic import BaseModel, Field

from heldout_core import limits
from heldout_core.errors import InvalidInput
from heldout_core.models.networks.spec import NetworkSpec
from heldout_core.plotting.plots import Plot
from heldout_core.studies.averaging import Trial, estimate_mean, estimate_mean_over_units
from heldout_core.studies.best_model import ModelChoice
from heldout_core.studies.context import StudyContext
from heldout_core.studies.panels import build_epoch_curves, build_score_bars
from heldout_core.studies.resampled import Candidate, ResampledStudy, ScoredCandidate
from heldout_core.studies.results import ResultModel, SelectionSummary, StudySummary
from heldout_core.studies.study import StudyInputs, StudyOutput

ModelName = Annotated[str, Field(min_length=1, max_length=80)]


class PairedDifference(ResultModel):
    """The first model's scores minus the second's. Both ends of an unbounded interval are null."""

    first: str
    """The first model's name."""
    second: str
    """The second model's name."""
    validation_loss: float
    """The difference in loss."""
    validation_loss_low: float | None
    """The lower end of its 95% interval."""
    validation_loss_high: float | None
    """The upper end of its 95% interval."""
    validation_accuracy: float | None = None
    """Only in classification: the difference in accuracy."""
    validation_accuracy_low: float | None = None
    """The lower end of its 95% interval."""
    validation_accuracy_high: float | None = None
    """The upper end of its 95% interval."""
    validation_mae: float | None = None
    """Only in regression: the difference in mean absolute error."""
    validation_mae_low: float | None = None
    """The lower end of its 95% interval."""
    validation_mae_high: float | None = None
    """The upper end of its 95% interval."""


class CompareSummary(SelectionSummary):
    differences: list[PairedDifference]
    """One row for each pair of models whose fits all succeeded."""

    def get_tables(self) -> dict[str, Sequence[BaseModel]]:
        return {"differences": self.differences}


class Compare(ResampledStudy):
    """Models with equal budgets, and the paired differences between them."""

    kind: Literal["compare"] = "compare"
    models: dict[ModelName, ModelChoice] = Field(min_length=2, max_length=12)
    """The models, by name. A network stops early only if it sets `patience`."""
    updates: int | None = Field(default=None, ge=1, le=limits.UPDATES)
    """Every network's budget in optimizer steps. By default the largest of their own budgets."""

    summary_type: ClassVar[type[StudySummary]] = CompareSummary
    # Early stopping on the validation rows would bias the comparison towards models that use it.
    stops_on_validation: ClassVar[bool] = False
    plots_predictions: ClassVar[bool] = True
    guide: ClassVar[str] = (
        "The models had the same rows and budgets. A difference whose interval holds zero may be "
        "chance."
    )

    def resolve_unset_fields(self, context: StudyContext) -> Self:
        models = dict(self.models)
        for name, model in self.models.items():
            if isinstance(model, NetworkSpec) and "patience" not in model.model_fields_set:
                models[name] = model.model_copy(update={"patience": None})
        return self.model_copy(update={"models": models})

    def resolve_defaults(self, context: StudyContext) -> Self:
        models, budgets = {}, []
        for name, model in self.resolve_unset_fields(context).models.items():
            for field, suggestion in model.find_unused_fields().items():
                value = getattr(model, field)
                message = f"{field}={value!r} has no effect. {suggestion}, or remove {field}."
                raise InvalidInput(message, f"models.{name}.{field}")
            models[name] = context.resolve_model(model)
            if isinstance(model, NetworkSpec):
                train_size = self.train_size or self.get_max_train_size(context)
                budgets.append(model.get_update_budget(train_size))
        if not self.updates and max(budgets, default=0) > limits.UPDATES:
            raise InvalidInput(
                f"updates defaults to the largest model's budget of {max(budgets):,}, and the "
                f"limit is {limits.UPDATES:,}. Set updates to a lower value.",
                "updates",
            )
        update = {"models": models, "updates": self.updates or max(budgets, default=None)}
        return super(Compare, self.model_copy(update=update)).resolve_defaults(context)

    def list_candidates(self, context: StudyContext) -> list[Candidate]:
        budget = {"updates": self.updates}
        return [
            Candidate(
                model.model_copy(update=budget) if isinstance(model, NetworkSpec) else model,
                self.train_size,
                {"name": name},
            )
            for name, model in self.models.items()
        ]

    def build_summary(
        self, context: StudyContext, scored_candidates: list[ScoredCandidate], inputs: StudyInputs
    ) -> CompareSummary:
        fitted = [scored for scored in scored_candidates if scored.is_fitted]
        return CompareSummary(
            **self.build_selection_fields(context, scored_candidates, inputs),
            differences=[
                self._compute_difference(first, second, context, inputs)
                for first, second in combinations(fitted, 2)
            ],
        )

    def summarize(self, context: StudyContext, inputs: StudyInputs) -> StudyOutput:
        output = super().summarize(context, inputs)
        if differences := cast(CompareSummary, output.result.summary).differences:
            rows = [difference.model_dump() for difference in differences]
            output.artifacts.tables[f"{self.slug}.differences"] = rows
        return output

    def _compute_difference(
        self,
        first: ScoredCandidate,
        second: ScoredCandidate,
        context: StudyContext,
        inputs: StudyInputs,
    ) -> PairedDifference:
        pairs = _pair_trials(first.trials, second.trials)
        sample_keys = [(a.fit.sampling, b.fit.sampling) for a, b in pairs]
        row = {"first": first.row["name"], "second": second.row["name"]}
        for metric in context.row_metrics:
            column = f"validation_{metric}"
            differences = [a.result.metrics[column] - b.result.metrics[column] for a, b in pairs]
            estimate = estimate_mean(differences, sample_keys, self.folds)
            # Folds score different rows, so their variance already includes row sampling noise.
            row_half_width = 0 if self.folds else _compute_row_half_width(pairs, metric, inputs)
            half_width = math.hypot(estimate.half_width or 0, row_half_width)
            is_bounded = math.isfinite(half_width)
            row[column] = estimate.mean
            row[f"{column}_low"] = estimate.mean - half_width if is_bounded else None
            row[f"{column}_high"] = estimate.mean + half_width if is_bounded else None
        return PairedDifference.model_validate(row)

    def build_plots(
        self, context: StudyContext, scored_candidates: list[ScoredCandidate]
    ) -> dict[str, Plot]:
        rows = {scored.row["name"]: scored.row for scored in scored_candidates}
        panels = build_score_bars(rows, context.shown_metrics)
        plots = {"scores": Plot(title=f"{self.name}: scores", panels=panels)}
        histories = {
            scored.row["name"]: history
            for scored in scored_candidates
            if (history := scored.trials[0].result.history)
        }
        if histories:
            title = f"{self.name}: the first fit of each network"
            models = [self.models[name] for name in histories]
            panels = build_epoch_curves(histories, "updates", models, not context.class_count)
            plots["updates"] = Plot(title=title, panels=panels)
        return plots


def _pair_trials(first: list[Trial], second: list[Trial]) -> list[tuple[Trial, Trial]]:
    """Pair trials by fold, repeat and seed.

    A model that does not depend on the seed or the repeat has fewer trials, which are reused.
    """
    if len(first) < len(second):
        return [(a, b) for b, a in _pair_trials(second, first)]

    def compare_indices(a: Trial, b: Trial) -> list[bool]:
        return [a.trial_index[key] == b.trial_index[key] for key in ("fold", "repeat", "seed")]

    return [(trial, max(second, key=partial(compare_indices, trial))) for trial in first]


def _compute_row_half_width(
    pairs: list[tuple[Trial, Trial]], metric: str, inputs: StudyInputs
) -> float:
    """Return the 95% half-width that is due to the sampling of the validation rows."""
    first_scores, second_scores = (
        inputs.compute_row_scores((trial.fit for trial in trials), [metric])
        for trials in zip(*pairs, strict=True)
    )
    indices = inputs.rows.validation
    differences = (first_scores - second_scores)[0, indices]
    units = inputs.rows.get_units(indices)
    weights = inputs.rows.get_weights(indices)
    return estimate_mean_over_units(differences, units, weights).half_width or 0
