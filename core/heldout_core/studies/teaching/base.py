"""Base class of studies that explain a model. They select no model, so they plan no refit."""

from collections import defaultdict
from dataclasses import replace
from typing import ClassVar, Literal

from heldout_core.fitting.fit import Fit
from heldout_core.plotting.artifacts import Artifacts
from heldout_core.plotting.plots import Plot
from heldout_core.studies.averaging import Trial
from heldout_core.studies.context import StudyContext
from heldout_core.studies.resampled import ResampledStudy, ScoredCandidate
from heldout_core.studies.results import StudySummary
from heldout_core.studies.study import FitResults, StudyInputs, StudyOutput


class TeachingSummary(StudySummary):
    text: str
    """The result, in a few sentences."""

    def list_texts(self) -> list[str]:
        return [self.text]


class TeachingStudy(ResampledStudy):
    # Early stopping on the scored rows would bias the measured quantities.
    stops_on_validation: ClassVar[bool] = False

    def compute_rows(
        self, context: StudyContext, scored_candidates: list[ScoredCandidate], inputs: StudyInputs
    ) -> list[ScoredCandidate]:
        """Derive the study's result rows from each candidate's mean scores."""
        return scored_candidates

    def build_model_plots(
        self, context: StudyContext, scored_candidates: list[ScoredCandidate], inputs: StudyInputs
    ) -> dict[str, Plot]:
        """Build the plots that require the fitted models."""
        return {}

    def plan(self, context: StudyContext, fit_results: FitResults) -> list[Fit]:
        return [fit for fit in self._plan_candidate_fits(context) if fit.key not in fit_results]

    def plan_later_fits(self, context: StudyContext) -> list[Fit]:
        return []

    def summarize(self, context: StudyContext, inputs: StudyInputs) -> StudyOutput:
        scored_candidates = self._score_candidates(context, inputs.fit_results)
        fit_rows = [row for scored in scored_candidates for row in scored.list_trial_rows()]
        scored_candidates = self.compute_rows(context, scored_candidates, inputs)
        rows = [scored.row for scored in scored_candidates]
        summary = self.build_summary(context, scored_candidates, inputs)
        plots = self.build_plots(context, scored_candidates)
        plots |= self.build_model_plots(context, scored_candidates, inputs)
        artifacts = Artifacts(
            tables={self.slug: rows, f"{self.slug}.fits": fit_rows},
            plots={f"{self.slug}.{name}": plot for name, plot in plots.items()},
        )
        return StudyOutput(self.build_result(rows, summary, fit_rows), artifacts)


def extend_row(scored: ScoredCandidate, **columns: object) -> ScoredCandidate:
    return replace(scored, row=scored.row | columns)


def group_trials(trials: list[Trial], key: Literal["repeat", "fold"]) -> list[list[Trial]]:
    groups = defaultdict(list)
    for trial in trials:
        groups[trial.trial_index[key]].append(trial)
    return list(groups.values())
