"""Base class of studies that fit a list of candidates on the same folds, repeats and seeds."""

import math
from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import Annotated, ClassVar, NotRequired, Self, TypedDict

from pydantic import Field

from heldout_core import limits
from heldout_core.data.sampling import derive_seed
from heldout_core.errors import InvalidInput
from heldout_core.evaluation.metrics import Metric, get_rank_key
from heldout_core.fitting.fit import Fit, SamplingSpec
from heldout_core.models.families import AnyModel
from heldout_core.plotting.artifacts import Artifacts
from heldout_core.plotting.plots import Plot
from heldout_core.schema import Row
from heldout_core.studies.averaging import Trial, average_trials, build_result_row
from heldout_core.studies.context import StudyContext
from heldout_core.studies.prediction_plots import build_prediction_plot
from heldout_core.studies.results import ResultRow, SelectionSummary, StudySummary
from heldout_core.studies.study import FitResults, StudyInputs, StudyOutput, StudySpec

RowCount = Annotated[int, Field(ge=2, le=10**9)]


@dataclass(frozen=True)
class Candidate:
    """A model spec and a training set size to evaluate."""

    model: AnyModel
    train_size: int | None
    extra_columns: Row = field(default_factory=dict)
    """Columns that identify the candidate, at the start of its result row."""

    def get_label(self) -> str:
        return str(self.extra_columns.get("name") or self.model.get_label())


@dataclass(frozen=True)
class ScoredCandidate:
    candidate: Candidate
    trials: list[Trial]
    row: Row
    """The columns of the result row, for tables and plots that select columns by name."""

    @property
    def is_fitted(self) -> bool:
        """Whether every trial succeeded."""
        return bool(self.row["state"] == "fitted")

    def to_result_row(self) -> ResultRow:
        return ResultRow.model_validate(self.row)

    def list_trial_rows(self) -> list[Row]:
        return [self.candidate.extra_columns | trial.to_row() for trial in self.trials]


class SelectionFields(TypedDict):
    """The keyword arguments that every `SelectionSummary` takes."""

    metric: Metric
    best: ResultRow | None
    refit: NotRequired[ResultRow]


class ResampledStudy(StudySpec):
    train_size: RowCount | None = None
    """Train each fit on a subset of this many rows. By default, on all."""
    folds: int | None = Field(default=None, ge=2, le=100)
    """Score on K-fold over the training rows, and refit the best candidate without folds."""
    repeats: int = Field(default=1, ge=1, le=1000)
    """How many times subsets, folds and seeds are sampled."""
    seeds: int = Field(default=1, ge=1, le=1000)
    """How many seeds are tried on each sample of rows."""

    summary_type: ClassVar[type[StudySummary]] = SelectionSummary
    requires_validation_scores: ClassVar[bool] = True
    stops_on_validation: ClassVar[bool] = True
    plots_predictions: ClassVar[bool] = False

    @abstractmethod
    def list_candidates(self, context: StudyContext) -> list[Candidate]: ...

    @abstractmethod
    def build_plots(
        self, context: StudyContext, scored_candidates: list[ScoredCandidate]
    ) -> dict[str, Plot]: ...

    def build_summary(
        self, context: StudyContext, scored_candidates: list[ScoredCandidate], inputs: StudyInputs
    ) -> StudySummary:
        """Return an instance of `summary_type`."""
        return SelectionSummary(**self.build_selection_fields(context, scored_candidates, inputs))

    def build_selection_fields(
        self, context: StudyContext, scored_candidates: list[ScoredCandidate], inputs: StudyInputs
    ) -> SelectionFields:
        best = self.find_best_candidate(context, scored_candidates)
        fields = SelectionFields(metric=context.metric, best=best.to_result_row() if best else None)
        if self.folds and (refitted := self.select_refitted_candidate(scored_candidates, best)):
            fit = self._plan_refit(context, refitted.candidate)
            row = build_result_row(fit, context.get_model_id(fit), inputs.fit_results[fit.key])
            fields["refit"] = ResultRow(**refitted.candidate.extra_columns, **row)
        return fields

    def select_refitted_candidate(
        self, scored_candidates: list[ScoredCandidate], best: ScoredCandidate | None
    ) -> ScoredCandidate | None:
        """Return the candidate that a study with folds has refitted on all training rows."""
        return best

    def get_max_train_size(self, context: StudyContext) -> int:
        fold_size = math.ceil(context.train_row_count / self.folds) if self.folds else 0
        return context.train_row_count - fold_size

    def resolve_defaults(self, context: StudyContext) -> Self:
        if self.folds and self.folds > context.max_fold_count:
            raise InvalidInput(
                f"folds={self.folds} is too large: the training rows, groups or times allow "
                f"{context.max_fold_count} folds. Lower folds.",
                "folds",
            )
        candidates = self.list_candidates(context)
        fit_count = len(candidates) * (self.folds or 1) * self.repeats * self.seeds
        if fit_count > limits.FITS:
            raise InvalidInput(
                f"This study has {fit_count:,} fits, and a run may have {limits.FITS:,}. Lower "
                f"the number of candidates ({len(candidates)}), folds ({self.folds or 1}), "
                f"repeats ({self.repeats}) or seeds ({self.seeds}).",
                "repeats",
            )
        self.check_train_size(context, self.train_size, "train_size")
        if not context.validation_row_count and not self.folds:
            if self.requires_validation_scores:
                raise InvalidInput(
                    f"A {self.kind} study requires validation rows, but the split has 0. "
                    "Raise split.validation above 0, or set folds."
                )
            if any(candidate.model.stops_early for candidate in candidates):
                raise InvalidInput(
                    "Early stopping (model.patience) requires validation rows, but the split has "
                    "0. Raise split.validation above 0, set folds, or set patience to null."
                )
        unused_fields = [candidate.model.find_unused_fields() for candidate in candidates]
        for name, suggestion in unused_fields[0].items():
            if all(name in fields for fields in unused_fields):
                value = getattr(candidates[0].model, name)
                message = f"{name}={value!r} has no effect. {suggestion}, or remove {name}."
                raise InvalidInput(message, f"model.{name}")
        if model := getattr(self, "model", None):
            return self.model_copy(update={"model": context.resolve_model(model)})
        return self

    def check_train_size(
        self, context: StudyContext, train_size: int | None, field_path: str
    ) -> None:
        max_size = self.get_max_train_size(context)
        if train_size is not None and not context.class_count <= train_size <= max_size:
            min_size = f"{context.class_count} (one for each class)" if context.class_count else 2
            raise InvalidInput(
                f"{field_path}={train_size} is out of range. Choose from {min_size} "
                f"to {max_size:,} (all that a fit can train on).",
                field_path,
            )

    def plan(self, context: StudyContext, fit_results: FitResults) -> list[Fit]:
        fits = self._plan_candidate_fits(context)
        if self.folds and all(fit.key in fit_results for fit in fits):
            best = self.find_best_candidate(context, self._score_candidates(context, fit_results))
            fits = [self._plan_refit(context, best.candidate)] if best else []
        return [fit for fit in fits if fit.key not in fit_results]

    def plan_later_fits(self, context: StudyContext) -> list[Fit]:
        if not self.folds:
            return []
        return [self._plan_refit(context, candidate) for candidate in self.list_candidates(context)]

    def summarize(self, context: StudyContext, inputs: StudyInputs) -> StudyOutput:
        scored_candidates = self._score_candidates(context, inputs.fit_results)
        rows = [scored.row for scored in scored_candidates]
        artifacts = Artifacts(tables={self.slug: rows})
        fit_rows = None
        if any(len(scored.trials) > 1 for scored in scored_candidates):
            fit_rows = [row for scored in scored_candidates for row in scored.list_trial_rows()]
            artifacts.tables[f"{self.slug}.fits"] = fit_rows
        epoch_rows = [
            {"model_id": trial.model_id} | epoch
            for scored in scored_candidates
            for trial in scored.trials
            for epoch in trial.result.history
        ]
        if epoch_rows:
            artifacts.tables[f"{self.slug}.epochs"] = epoch_rows
        summary = self.build_summary(context, scored_candidates, inputs)
        plots = self.build_plots(context, scored_candidates)
        plots |= self._build_prediction_plots(context, scored_candidates, inputs)
        for name, plot in plots.items():
            artifacts.plots[f"{self.slug}.{name}"] = plot
        return StudyOutput(self.build_result(rows, summary, fit_rows), artifacts)

    @classmethod
    def find_best_candidate(
        cls, context: StudyContext, scored_candidates: list[ScoredCandidate]
    ) -> ScoredCandidate | None:
        return next(iter(cls.rank_candidates(context, scored_candidates)), None)

    @staticmethod
    def rank_candidates(
        context: StudyContext, scored_candidates: list[ScoredCandidate]
    ) -> list[ScoredCandidate]:
        """Sort the non-trivial candidates whose fits all succeeded by `context.metric`."""
        eligible = [
            scored
            for scored in scored_candidates
            if scored.is_fitted
            and scored.row["validation_loss"] is not None
            and not scored.candidate.model.trivial
        ]
        return sorted(eligible, key=lambda scored: get_rank_key(scored.row, context.metric))

    def _build_prediction_plots(
        self, context: StudyContext, scored_candidates: list[ScoredCandidate], inputs: StudyInputs
    ) -> dict[str, Plot]:
        # Multiclass plots have a curve per class, so the model's plot route renders them on demand.
        is_multiclass = context.class_count and inputs.feature_schema.positive is None
        if not self.plots_predictions or is_multiclass:
            return {}
        predictions_by_label = {
            scored.candidate.get_label(): inputs.get_predictions(scored.trials[0].fit)
            for scored in self.rank_candidates(context, scored_candidates)
        }
        if not predictions_by_label:
            return {}
        outputs = {name: predictions.outputs for name, predictions in predictions_by_label.items()}
        first = next(iter(predictions_by_label.values()))
        partition = "the first fold's" if self.folds else "validation"
        name, plot = build_prediction_plot(
            outputs, first.labels, inputs.feature_schema, partition, first.weights
        )
        return {name: plot}

    def _score_candidates(
        self, context: StudyContext, fit_results: FitResults
    ) -> list[ScoredCandidate]:
        scored_candidates = []
        for candidate in self.list_candidates(context):
            trials = [
                replace(trial, result=fit_results[trial.fit.key])
                for trial in self._plan_trials(context, candidate)
            ]
            row = candidate.extra_columns | average_trials(trials)
            scored_candidates.append(ScoredCandidate(candidate, trials, row))
        return scored_candidates

    def _plan_candidate_fits(self, context: StudyContext) -> list[Fit]:
        return [
            trial.fit
            for candidate in self.list_candidates(context)
            for trial in self._plan_trials(context, candidate)
        ]

    def _plan_trials(self, context: StudyContext, candidate: Candidate) -> list[Trial]:
        """All candidates get the same rows and seeds, which allows paired comparisons."""
        trials: dict[str, Trial] = {}
        for repeat in range(self.repeats):
            for fold in range(self.folds or 1):
                sampling = self._build_sampling_spec(context, candidate, repeat, self.folds, fold)
                for seed_index in range(self.seeds):
                    seed = derive_seed(context.seed, repeat, fold, seed_index)
                    fit = context.resolve_fit(
                        candidate.model, seed, sampling, context.ranking_threshold
                    )
                    trial_index = {
                        "repeat": repeat,
                        "fold": fold if self.folds else None,
                        "seed": seed_index,
                    }
                    trials.setdefault(fit.key, Trial(fit, context.get_model_id(fit), trial_index))
        return list(trials.values())

    def _plan_refit(self, context: StudyContext, candidate: Candidate) -> Fit:
        candidate = replace(candidate, train_size=self.train_size)
        sampling = self._build_sampling_spec(context, candidate, repeat=0, folds=None, fold=0)
        return context.resolve_fit(
            candidate.model, context.seed, sampling, context.ranking_threshold
        )

    def _build_sampling_spec(
        self, context: StudyContext, candidate: Candidate, repeat: int, folds: int | None, fold: int
    ) -> SamplingSpec:
        size = None if candidate.train_size == context.train_row_count else candidate.train_size
        monitors_validation = (
            self.stops_on_validation and not folds and context.validation_row_count > 0
        )
        uses_stopping_split = candidate.model.stops_early and not monitors_validation
        is_random = size or ((folds or uses_stopping_split) and not context.is_time_ordered)
        seed = derive_seed(context.seed, repeat) if is_random else 0
        return SamplingSpec(
            seed=seed, folds=folds, fold=fold, size=size, uses_stopping_split=uses_stopping_split
        )
