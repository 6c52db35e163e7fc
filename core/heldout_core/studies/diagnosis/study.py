"""The diagnosis study, which fits a model and each remedy on the same rows and seeds."""

from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from heldout_core.fitting.fit import Fit
from heldout_core.formatting import format_count
from heldout_core.models.ensemble import EnsembleSpec
from heldout_core.models.linear.spec import LinearSpec
from heldout_core.plotting.artifacts import Artifacts
from heldout_core.plotting.plots import Plot
from heldout_core.schema import Row
from heldout_core.studies.averaging import Trial, average_trials
from heldout_core.studies.best_model import BEST, ModelChoice
from heldout_core.studies.context import StudyContext
from heldout_core.studies.diagnosis.ensemble import EnsembleExperiments
from heldout_core.studies.diagnosis.gains import Variant
from heldout_core.studies.diagnosis.objective import HeldOutScores, Objective
from heldout_core.studies.diagnosis.remedies import (
    COLLECT_ROWS,
    ERROR_SOURCE_BY_REMEDY,
    FEWER_ROWS,
    OTHER_FAMILY,
    build_unchanged_candidate,
    list_remedies,
)
from heldout_core.studies.diagnosis.schema import DiagnosisSummary, ErrorSource
from heldout_core.studies.diagnosis.summary import (
    build_remedy_bars,
    evaluate_variants,
    format_diagnosis_text,
    score_decisions,
)
from heldout_core.studies.diagnosis.weak_classes import find_weak_classes
from heldout_core.studies.resampled import (
    Candidate,
    ResampledStudy,
    ScoredCandidate,
)
from heldout_core.studies.results import StudySummary
from heldout_core.studies.study import FitResults, StudyInputs, StudyOutput

# With fewer distinct training rows, the validation set is too small to detect small gains.
MIN_UNITS_WITHOUT_FOLDS = 7000
DEFAULT_FOLDS = 5
RESAMPLING_FIELDS = "train_size", "folds", "repeats", "seeds"


class Diagnosis(ResampledStudy):
    """Tries changes to a model, its rows and its columns, and offers those that beat it."""

    kind: Literal["diagnosis"] = "diagnosis"
    model: ModelChoice = LinearSpec()
    """The model to diagnose. `best` is diagnosed on the rows that it was scored on."""
    min_gain: float = Field(default=0.03, gt=0, lt=1)
    """The fraction of the model's error in the run's metric that a remedy must gain to count."""

    summary_type: ClassVar[type[StudySummary]] = DiagnosisSummary
    stops_on_validation: ClassVar[bool] = False
    guide: ClassVar[str] = (
        "Each change was tried on the same rows and seeds as the model itself. It counts as a "
        "remedy only if its gain is large enough, and the whole interval beats the model."
    )

    @model_validator(mode="after")
    def _check_resampling(self) -> Self:
        if not self.uses_best:
            return self
        for name in RESAMPLING_FIELDS:
            if (value := getattr(self, name)) != type(self).model_fields[name].default:
                raise ValueError(
                    f"{name}={value} cannot be combined with model='best', which keeps its own "
                    f"rows, folds and seed. Remove {name}, or name a model."
                )
        return self

    def resolve_defaults(self, context: StudyContext) -> Self:
        if context.best_fit:
            return self.model_copy(update={"train_size": context.best_fit.sampling.size})
        is_small = context.max_fold_count < MIN_UNITS_WITHOUT_FOLDS
        prefers_folds = is_small and not context.is_time_ordered and not self.train_size
        study = self
        if "folds" not in self.model_fields_set and (
            prefers_folds or not context.validation_row_count
        ):
            folds = min(DEFAULT_FOLDS, context.max_fold_count, context.train_row_count // 4)
            study = self.model_copy(update={"folds": folds if folds > 1 else None})
        return super(Diagnosis, study).resolve_defaults(context)

    def list_candidates(self, context: StudyContext) -> list[Candidate]:
        candidates, _ = self._list_remedies(context)
        return candidates

    def _list_remedies(self, context: StudyContext) -> tuple[list[Candidate], list[str]]:
        model = context.resolve_model(self.model)
        if isinstance(model, EnsembleSpec):
            return [build_unchanged_candidate(model, self.train_size)], []
        return list_remedies(model, context, self.train_size, self.get_max_train_size(context))

    def _get_ensemble_experiments(self, context: StudyContext) -> EnsembleExperiments | None:
        if context.best_fit and isinstance(self.model, EnsembleSpec):
            return EnsembleExperiments(context, context.best_fit, self.model)
        return None

    def plan(self, context: StudyContext, fit_results: FitResults) -> list[Fit]:
        """Only the diagnosed model can be a default finalist, since a remedy is not diagnosed."""
        base, *candidates = self.list_candidates(context)
        fits = [
            trial.fit for candidate in candidates for trial in self._plan_trials(context, candidate)
        ]
        if ensemble := self._get_ensemble_experiments(context):
            experiments, _ = ensemble.plan(fit_results)
            fits = [fit for experiment in experiments for fit in experiment.list_fits()]
        fits = [fit.model_copy(update={"is_candidate": False}) for fit in fits]
        fits += [trial.fit for trial in self._plan_trials(context, base)]
        fits += self.plan_later_fits(context)
        return [fit for fit in fits if fit.key not in fit_results]

    def plan_later_fits(self, context: StudyContext) -> list[Fit]:
        return [self._plan_refit(context, self.list_candidates(context)[0])] if self.folds else []

    def _plan_trials(self, context: StudyContext, candidate: Candidate) -> list[Trial]:
        if not (fit := context.best_fit):
            return super()._plan_trials(context, candidate)
        if (candidate.model, candidate.train_size) != (self.model, self.train_size):
            # A variant may stop on the scored rows only if the diagnosed model did.
            monitors_scored_rows = self.model.stops_early and not fit.sampling.uses_stopping_split
            update = {
                "size": candidate.train_size,
                "uses_stopping_split": candidate.model.stops_early and not monitors_scored_rows,
            }
            sampling = fit.sampling.model_copy(update=update)
            fit = context.resolve_fit(candidate.model, fit.seed, sampling, fit.threshold)
        return [Trial(fit, context.get_model_id(fit), {})]

    def select_refitted_candidate(
        self, scored_candidates: list[ScoredCandidate], best: ScoredCandidate | None
    ) -> ScoredCandidate | None:
        return scored_candidates[0]

    def build_summary(
        self, context: StudyContext, scored_candidates: list[ScoredCandidate], inputs: StudyInputs
    ) -> DiagnosisSummary:
        base, *others = scored_candidates
        fields: Row = {
            **self.build_selection_fields(context, scored_candidates, inputs),
            "model_id": base.row["model_id"],
            "validation_loss": base.row["validation_loss"],
        }
        if not base.is_fitted:
            return DiagnosisSummary(
                **fields,
                diagnosis="inconclusive",
                threshold=None,
                remedies=[],
                weak_classes=[],
                not_tried=self._list_remedies(context)[1],
                text=f"The model has {base.row['state']}: {base.row['error']}",
            )
        rows = inputs.rows
        class_weights = self.model.compute_class_weights(
            context.classes, rows.labels[rows.train], rows.get_weights(rows.train)
        )
        objective = Objective(context.metric, inputs, class_weights)
        held_out = objective.score_fits([trial.fit for trial in base.trials])
        if ensemble := self._get_ensemble_experiments(context):
            variants, skipped_actions = self._evaluate_experiments(ensemble, objective)
        else:
            variants = [
                self._build_variant(context, base, held_out, scored, objective)
                for scored in others
                if scored.is_fitted
            ]
            _, skipped_actions = self._list_remedies(context)
            skipped_actions += [scored.row["action"] for scored in others if not scored.is_fitted]
        fields |= evaluate_variants(held_out, variants, objective, context, self.min_gain)
        fields["decision"] = score_decisions(self.model, held_out, context)
        fields |= {"weak_classes": find_weak_classes(base, inputs), "not_tried": skipped_actions}
        partition = format_count(len(held_out.predictions.indices), "held-out row")
        if self.folds:
            partition = f"{self.folds} folds of the training rows"
        draft = DiagnosisSummary(**fields, text="")
        text = format_diagnosis_text(draft, self.model.get_label(), partition, base.row)
        return draft.model_copy(update={"text": text})

    def _evaluate_experiments(
        self, ensemble: EnsembleExperiments, objective: Objective
    ) -> tuple[list[Variant], list[str]]:
        experiments, skipped_actions = ensemble.plan(objective.inputs.fit_results)
        variants = []
        for experiment in experiments:
            if variant := ensemble.evaluate(experiment, objective, self._dump_with_best()):
                variants.append(variant)
            else:
                skipped_actions.append(experiment.action)
        return variants, skipped_actions

    def _build_variant(
        self,
        context: StudyContext,
        base: ScoredCandidate,
        reference: HeldOutScores,
        scored: ScoredCandidate,
        objective: Objective,
    ) -> Variant:
        remedy, action, candidate = scored.row["remedy"], scored.row["action"], scored.candidate
        model = candidate.model.model_dump(mode="json")
        changed_fields: Row = {"model": model, "train_size": candidate.train_size}
        if remedy == FEWER_ROWS:
            action = COLLECT_ROWS
            studies = [{"kind": "learning_curve", "model": model, "repeats": 5}]
            if not context.validation_row_count:
                studies[0] |= {"folds": self.folds or DEFAULT_FOLDS, "repeats": 1}
        elif context.best_fit:
            name = "changed" if self.slug.casefold() == "train" else "train"
            studies = [{"kind": "train", "name": name} | changed_fields, self._dump_with_best()]
        else:
            studies = [self.model_dump(mode="json") | changed_fields]
        return Variant(
            remedy,
            action,
            ERROR_SOURCE_BY_REMEDY.get(remedy) or _infer_error_source(base, scored),
            objective.inputs.spec | {"studies": studies},
            objective.score_fits([trial.fit for trial in scored.trials]),
            reference,
            candidate.model.family if remedy == OTHER_FAMILY else "",
        )

    def _dump_with_best(self) -> Row:
        return {"kind": self.kind, "name": self.name, "model": BEST, "min_gain": self.min_gain}

    def summarize(self, context: StudyContext, inputs: StudyInputs) -> StudyOutput:
        if ensemble := self._get_ensemble_experiments(context):
            output = self._summarize_ensemble(ensemble, inputs)
        else:
            output = super().summarize(context, inputs)
        summary, artifacts = output.result.summary, output.artifacts
        assert isinstance(summary, DiagnosisSummary)
        if remedies := [*summary.remedies, *summary.rejected_remedies]:
            artifacts.tables[f"{self.slug}.remedies"] = [
                remedy.model_dump(exclude={"spec"}) | {"is_offered": remedy in summary.remedies}
                for remedy in remedies
            ]
            artifacts.plots[f"{self.slug}.remedies"] = Plot(
                title=f"The gain from each change, with 95% intervals: {self.model.get_label()}",
                panels=[build_remedy_bars(summary)],
            )
        if summary.weak_classes:
            rows = [weak_class.model_dump() for weak_class in summary.weak_classes]
            artifacts.tables[f"{self.slug}.weak-classes"] = rows
        return output

    def _summarize_ensemble(
        self, ensemble: EnsembleExperiments, inputs: StudyInputs
    ) -> StudyOutput:
        """The rows are the ensemble's own, then one for each estimator of each experiment."""
        context = ensemble.context
        [base] = self._score_candidates(context, inputs.fit_results)
        rows = [base.row]
        for experiment in ensemble.plan(inputs.fit_results)[0]:
            for fits in experiment.fold_fits:
                trials = [
                    Trial(fit, context.get_model_id(fit), {}, inputs.fit_results[fit.key])
                    for fit in fits
                ]
                labels = {"remedy": experiment.remedy, "action": experiment.action}
                rows.append(labels | average_trials(trials))
        summary = self.build_summary(context, [base], inputs)
        result = self.build_result(rows, summary, None)
        return StudyOutput(result, Artifacts(tables={self.slug: rows}))

    def build_plots(
        self, context: StudyContext, scored_candidates: list[ScoredCandidate]
    ) -> dict[str, Plot]:
        return {}


def _infer_error_source(base: ScoredCandidate, variant: ScoredCandidate) -> ErrorSource:
    """Attribute another family's gain to the larger of its two components.

    They are the decrease in training loss (bias) and in the generalization gap (variance).
    """
    train_gain = base.row["train_loss"] - variant.row["train_loss"]
    gap_gain = base.row["validation_loss"] - variant.row["validation_loss"] - train_gain
    return "high_bias" if train_gain > gap_gain else "high_variance"
