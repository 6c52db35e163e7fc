"""The experiments that diagnose a search's ensemble, within a fraction of the search's time.

Each one refits the ensemble's heaviest estimators, or adds new ones, on some of its own folds. A
change that looks promising there is confirmed on all estimators and folds, if time allows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np

from heldout_core import limits
from heldout_core.evaluation.blending import cross_fit_blend
from heldout_core.fitting.composition import assign_blend_folds
from heldout_core.fitting.fit import Fit
from heldout_core.fitting.predictions import Predictions
from heldout_core.fitting.screening import estimate_screening_seconds, find_uninformative_columns
from heldout_core.models.base import ModelSpec
from heldout_core.models.ensemble import EnsembleSpec
from heldout_core.schema import Row
from heldout_core.studies.context import StudyContext
from heldout_core.studies.diagnosis.gains import Variant
from heldout_core.studies.diagnosis.objective import HeldOutScores, Objective
from heldout_core.studies.diagnosis.remedies import (
    BACKBONE,
    CLEANER_LABELS,
    COLLECT_ROWS,
    ERROR_SOURCE_BY_REMEDY,
    FEWER_COLUMNS,
    FEWER_ROWS,
    LARGER_SEARCH,
    OTHER_FAMILY,
    describe_backbone_action,
)
from heldout_core.studies.search.study import Search, SearchFamily
from heldout_core.studies.study import FitResults

# The first round's estimated time is this fraction of the search's. Seconds are on one core.
SEARCH_TIME_FRACTION = 0.45
MIN_SECONDS, MAX_SECONDS = 0.5, {"fast": 7, "full": 40}
# A change is confirmed if it lowers an estimator's held-out error to this fraction. The best of
# several new estimators is lower by chance.
MAX_REFIT_RATIO, MAX_NEW_ESTIMATOR_RATIO = 0.96, 0.9
# Estimators are refitted, the heaviest first, until they have this weight or fraction of the time.
MIN_REFITTED_WEIGHT, MAX_REFITTED_TIME_FRACTION = 0.5, 0.25
MIN_SUBSET_SIZE = 4
MAX_COLUMNS_IN_ACTION = 5


@dataclass(frozen=True)
class Experiment:
    remedy: str
    action: str
    search: Search
    """The search that applies the change."""
    reference_fits: list[Fit]
    """The bagged estimators whose blend the changed blend is compared with."""
    retained_fits: list[Fit]
    """Those of them that are also in the changed blend."""
    fold_fits: list[list[Fit]]
    """For each new estimator, its fits by fold."""

    @property
    def extends_reference(self) -> bool:
        """Whether the new estimators replace none of the reference's."""
        return self.retained_fits == self.reference_fits

    def list_fits(self) -> list[Fit]:
        return [fit for fits in self.fold_fits for fit in fits]


@dataclass(frozen=True)
class EnsembleExperiments:
    context: StudyContext
    best_fit: Fit
    model: EnsembleSpec
    """The ensemble with its chosen weights, the largest first."""

    def plan(self, fit_results: FitResults) -> tuple[list[Experiment], list[str]]:
        """Return the experiments, and the actions that would take too long."""
        search = self._find_search()
        experiments, skipped_actions = self._plan_first_round(search)
        fits = [fit for experiment in experiments for fit in experiment.list_fits()]
        if any(fit.key not in fit_results for fit in fits):
            return experiments, skipped_actions
        seconds = self._get_max_seconds() - self._estimate_seconds(fits)
        models = [model for model in self.model.estimators if not model.trivial]
        for index, experiment in enumerate(experiments):
            if experiment.remedy == FEWER_ROWS or not self._is_promising(experiment, fit_results):
                continue
            proposals = self._list_proposals(search, models or self._list_searched_models()[:1])
            [complete] = (
                proposal for proposal in proposals if proposal.remedy == experiment.remedy
            )
            finished_keys = {fit.key for fit in experiment.list_fits()}
            new_fits = [fit for fit in complete.list_fits() if fit.key not in finished_keys]
            if (cost := self._estimate_seconds(new_fits)) <= seconds:
                experiments[index] = complete
                seconds -= cost
        return experiments, skipped_actions

    def _is_promising(self, experiment: Experiment, fit_results: FitResults) -> bool:
        """Compare the best new estimator with the best one that it could replace."""
        # The Brier score depends less than the loss on calibration, which the blend corrects.
        column = "validation_brier" if self.context.class_count else "validation_loss"
        if any(fit_results[fit.key].state != "fitted" for fit in experiment.list_fits()):
            return False

        def sum_errors(keys: Sequence[str]) -> float:
            return float(sum(fit_results[key].metrics[column] for key in keys))

        fold_count = len(experiment.fold_fits[0])
        replaced_fits = [
            fit for fit in experiment.reference_fits if fit not in experiment.retained_fits
        ]
        old_error = min(
            sum_errors(fit.dependencies[-fold_count:])
            for fit in replaced_fits or experiment.reference_fits
        )
        new_error = min(sum_errors([fit.key for fit in fits]) for fits in experiment.fold_fits)
        max_ratio = MAX_REFIT_RATIO if replaced_fits else MAX_NEW_ESTIMATOR_RATIO
        return new_error < max_ratio * old_error

    def _plan_first_round(self, search: Search) -> tuple[list[Experiment], list[str]]:
        search_seconds = self._estimate_bagged_seconds(self._list_searched_models())
        seconds = max(SEARCH_TIME_FRACTION * search_seconds, MIN_SECONDS)
        seconds = min(seconds, self._get_max_seconds())
        models = self._select_models(MAX_REFITTED_TIME_FRACTION * search_seconds)
        experiments, skipped_actions = [], []
        proposals = self._list_proposals(search, models)
        for index, proposal in enumerate(proposals):
            # More rows is the commonest remedy, so it may take more than an equal part.
            is_essential = proposal.remedy == FEWER_ROWS
            budget_seconds = seconds / (2 if is_essential else len(proposals) - index)
            fold_fits = self._select_fits(proposal, budget_seconds, seconds)
            if is_essential and not fold_fits:
                fold_fits = [fits[-1:] for fits in proposal.fold_fits]
            if not fold_fits:
                skipped_actions.append(proposal.action)
                continue
            experiment = replace(proposal, fold_fits=fold_fits)
            seconds -= self._estimate_seconds(experiment.list_fits())
            experiments.append(experiment)
        return experiments, skipped_actions

    def evaluate(self, experiment: Experiment, objective: Objective, study: Row) -> Variant | None:
        """Return None if a fit failed or nothing would change. `study` is the diagnosis's spec."""
        inputs = objective.inputs
        if any(inputs.fit_results[fit.key].state != "fitted" for fit in experiment.list_fits()):
            return None
        action = experiment.action
        spec = inputs.spec | {"studies": [experiment.search.model_dump(mode="json"), study]}
        if experiment.remedy == FEWER_COLUMNS:
            all_indices = np.arange(len(inputs.rows.labels))
            names = find_uninformative_columns(inputs.rows, all_indices, self.context.seed)
            if not names:
                return None
            spec["exclude"] = [*spec["exclude"], *names]
            shown_names = [inputs.feature_schema.get_column_name(name) for name in names]
            other_count = len(names) - MAX_COLUMNS_IN_ACTION
            others = f" and {other_count:,} more" if other_count > 0 else ""
            action += f" ({', '.join(shown_names[:MAX_COLUMNS_IN_ACTION])}{others})"
        new_predictions = [
            Predictions.concatenate([inputs.get_predictions(fit) for fit in fits])
            for fits in experiment.fold_fits
        ]
        reference_predictions = {}
        for fit in experiment.reference_fits:
            predictions = inputs.get_predictions(fit)
            is_scored = np.isin(predictions.indices, new_predictions[0].indices)
            reference_predictions[fit.key] = predictions.select(is_scored)
        new_predictions += [reference_predictions[fit.key] for fit in experiment.retained_fits]
        return Variant(
            experiment.remedy,
            action,
            ERROR_SOURCE_BY_REMEDY.get(experiment.remedy, "high_bias"),
            spec,
            self._score_blend(new_predictions, objective),
            self._score_blend([*reference_predictions.values()], objective),
        )

    def _score_blend(self, members: list[Predictions], objective: Objective) -> HeldOutScores:
        """Choose the weights and the temperature again, as the changed search would."""
        rows, indices = objective.inputs.rows, members[0].indices
        outputs = cross_fit_blend(
            np.stack([member.outputs for member in members]),
            members[0].labels,
            members[0].weights,
            assign_blend_folds(rows, indices),
            self.context.metric == "mae",
        )
        predictions = Predictions(rows, indices, outputs)
        return objective.score_predictions(predictions, self.context.ranking_threshold)

    def _list_proposals(self, search: Search, models: list[ModelSpec]) -> list[Experiment]:
        """Return each experiment at its full size, on all folds."""
        context, sampling = self.context, self.best_fit.sampling
        members = [self._resolve_bagged_fit(model) for model in self.model.estimators]
        refitted = [self._resolve_bagged_fit(model) for model in models]
        larger_budget = min(2 * search.search_budget, limits.SEARCH_BUDGET)
        larger_search = search.model_copy(update={"search_budget": larger_budget})
        raise_budget = f"raise `search_budget` to {larger_budget}"
        proposals = []

        def propose_refit(remedy: str, action: str, changed: Search, **update: bool) -> None:
            fold_fits = [
                [self._change_sampling(fit, update) for fit in self._list_fold_fits(model)]
                for model in models
            ]
            retained = [fit for fit in members if fit not in refitted]
            proposals.append(Experiment(remedy, action, changed, members, retained, fold_fits))

        def propose_search(remedy: str, action: str, changed: Search) -> None:
            if new_models := self._list_new_models(search, changed):
                fold_fits = [self._list_fold_fits(model) for model in new_models]
                proposals.append(Experiment(remedy, action, changed, members, members, fold_fits))

        half_fits = [[*map(self._halve_rows, self._list_fold_fits(model))] for model in models]
        if (half_fits[0][0].sampling.size or 0) >= max(context.class_count, MIN_SUBSET_SIZE):
            action, changed = COLLECT_ROWS, search
            if sampling.size and larger_search != search:
                action = f"{raise_budget}, to train on more rows"
                changed = larger_search
            # Any retained estimator would bring back the omitted rows.
            proposals.append(Experiment(FEWER_ROWS, action, changed, refitted, [], half_fits))
        if backbone := context.get_remedy_backbone(search.image_encoder):
            changed = search.model_copy(update={"image_encoder": backbone})
            fold_fits = [*map(self._list_fold_fits, changed.build_plan(context).default_models[:1])]
            action = describe_backbone_action(backbone)
            proposals.append(Experiment(BACKBONE, action, changed, members, [], fold_fits))
        all_families = list(get_args(SearchFamily))
        wider_search = search.model_copy(update={"families": all_families})
        propose_search(OTHER_FAMILY, "let the search try all `families`", wider_search)
        if not context.is_image_data and not context.image_shape:
            action = "exclude the least useful columns"
            propose_refit(FEWER_COLUMNS, action, search, drops_uninformative_columns=True)
        if not context.is_image_data and not search.drop_label_issues:
            action = "set `drop_label_issues`, to train without likely wrong labels"
            cleaning_search = search.model_copy(update={"drop_label_issues": True})
            propose_refit(CLEANER_LABELS, action, cleaning_search, drops_label_issues=True)
        propose_search(LARGER_SEARCH, raise_budget, larger_search)
        return proposals

    def _select_fits(
        self, proposal: Experiment, budget_seconds: float, remaining_seconds: float
    ) -> list[list[Fit]]:
        """Keep the last folds that fit into `budget_seconds`, or one within `remaining_seconds`."""
        fold_fits = proposal.fold_fits
        if proposal.extends_reference:
            # Any one of the new estimators can show a gain, so the slow ones are left out.
            fold_fits, seconds = [], budget_seconds
            for fits in proposal.fold_fits:
                if (cost := self._estimate_seconds(fits[-1:])) <= seconds:
                    fold_fits.append(fits)
                    seconds -= cost
        fold_seconds = self._estimate_seconds([fits[-1] for fits in fold_fits])
        if not fold_fits or fold_seconds > remaining_seconds:
            return []
        fold_count = max(int(budget_seconds / fold_seconds), 1)
        return [fits[-fold_count:] for fits in fold_fits]

    def _find_search(self) -> Search:
        """Return the study that built the ensemble."""
        searches = [
            Search.model_validate(fields)
            for fields in self.context.study_specs
            if fields["kind"] == "search"
        ]
        member_keys = set(self.best_fit.dependencies)

        def count_differences(search: Search) -> tuple[int, int]:
            plan = search.build_plan(self.context)
            keys = {self._resolve_bagged_fit(model).key for model in plan.default_models}
            further_keys = {self._resolve_bagged_fit(model).key for model in plan.further_models}
            mismatch_count = len(member_keys ^ (keys | (further_keys & member_keys)))
            return plan.sampling != self.best_fit.sampling, mismatch_count

        return min(searches, key=count_differences)

    def _list_new_models(self, search: Search, changed_search: Search) -> list[ModelSpec]:
        old_plan, new_plan = (study.build_plan(self.context) for study in (search, changed_search))
        old_models = old_plan.default_models + old_plan.further_models
        new_models = new_plan.default_models + new_plan.further_models
        return [model for model in new_models if model not in old_models]

    def _list_searched_models(self) -> list[ModelSpec]:
        assert isinstance(self.best_fit.model, EnsembleSpec)
        return [model for model in self.best_fit.model.estimators if not model.trivial]

    def _select_models(self, max_seconds: float) -> list[ModelSpec]:
        models: list[ModelSpec] = []
        total_weight = 0.0
        for model, weight in zip(self.model.estimators, self.model.weights or (), strict=True):
            if model.trivial:
                continue
            is_too_slow = self._estimate_bagged_seconds([*models, model]) > max_seconds
            if total_weight >= MIN_REFITTED_WEIGHT or (models and is_too_slow):
                break
            models.append(model)
            total_weight += weight
        return models or self._list_searched_models()[:1]

    def _resolve_bagged_fit(self, model: ModelSpec) -> Fit:
        fit = self.best_fit
        return self.context.resolve_fit(
            model, fit.seed, fit.sampling, self.context.ranking_threshold
        )

    def _list_fold_fits(self, model: ModelSpec) -> list[Fit]:
        return self.context.list_members(model, self.best_fit.seed, self.best_fit.sampling)

    def _change_sampling(self, fit: Fit, update: Row) -> Fit:
        sampling = fit.sampling.model_copy(update=update)
        return self.context.resolve_fit(fit.model, fit.seed, sampling, None)

    def _halve_rows(self, fit: Fit) -> Fit:
        sampling = fit.sampling
        source_row_count = self.context.count_source_rows(fit)
        row_count = sampling.count_available_rows(source_row_count)
        if self.context.is_time_ordered and sampling.folds:
            # A fold trains on the blocks of time before its own.
            earlier_row_count = source_row_count * (sampling.fold + 1) // (sampling.folds + 1)
            row_count = min(row_count, earlier_row_count)
        return self._change_sampling(fit, {"size": row_count // 2})

    def _get_max_seconds(self) -> float:
        return MAX_SECONDS[self.context.mode] * self.context.budget_factor

    def _estimate_bagged_seconds(self, models: Sequence[ModelSpec]) -> float:
        return sum(self._estimate_seconds(self._list_fold_fits(model)) for model in models)

    def _estimate_seconds(self, fits: Sequence[Fit]) -> float:
        seconds = 0.0
        for fit in fits:
            seconds += self.context.get_cost(fit).estimate_seconds()
            sampling = fit.sampling
            screening_count = sampling.drops_label_issues + sampling.drops_uninformative_columns
            size = self.context.get_problem_size(fit)
            seconds += screening_count * estimate_screening_seconds(size)
        return seconds
