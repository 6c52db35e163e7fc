"""Baseline models, whose scores are the reference for all others."""

from typing import ClassVar, Literal

from heldout_core.models.families import AnyModel
from heldout_core.models.linear.spec import LinearSpec
from heldout_core.models.trivial.spec import TrivialSpec
from heldout_core.plotting.plots import Plot
from heldout_core.studies.context import StudyContext
from heldout_core.studies.panels import build_score_bars
from heldout_core.studies.resampled import Candidate, ResampledStudy, ScoredCandidate
from heldout_core.studies.results import SelectionSummary, StudySummary
from heldout_core.studies.study import StudyInputs


class BaselinesSummary(SelectionSummary):
    baseline_loss: float | None
    """The validation loss of predicting the class frequencies, or the mean."""
    loss_reduction: float | None
    """The fraction of `baseline_loss` that the linear model removes."""


class Baselines(ResampledStudy):
    """The majority class and the class frequencies, or the mean, and the plain linear model."""

    kind: Literal["baselines"] = "baselines"

    summary_type: ClassVar[type[StudySummary]] = BaselinesSummary
    requires_validation_scores: ClassVar[bool] = False
    plots_predictions: ClassVar[bool] = True
    guide: ClassVar[str] = (
        "The trivial models ignore the features. A model is worth only what it gains over them on "
        "the validation rows."
    )

    def list_candidates(self, context: StudyContext) -> list[Candidate]:
        models: list[AnyModel] = [TrivialSpec(family="majority")] if context.class_count else []
        models += [TrivialSpec.for_task(context.class_count), LinearSpec()]
        return [Candidate(model, self.train_size) for model in models]

    def build_summary(
        self, context: StudyContext, scored_candidates: list[ScoredCandidate], inputs: StudyInputs
    ) -> BaselinesSummary:
        # The majority model predicts probabilities of 0 and 1, so its loss is too high a reference.
        *_, baseline, linear = scored_candidates
        baseline_loss = baseline.row["validation_loss"]
        linear_loss = linear.row["validation_loss"]
        is_defined = baseline_loss and linear_loss is not None
        return BaselinesSummary(
            **self.build_selection_fields(context, scored_candidates, inputs),
            baseline_loss=baseline_loss,
            loss_reduction=1 - linear_loss / baseline_loss if is_defined else None,
        )

    def build_plots(
        self, context: StudyContext, scored_candidates: list[ScoredCandidate]
    ) -> dict[str, Plot]:
        rows = {scored.candidate.get_label(): scored.row for scored in scored_candidates}
        # Together, these metrics reveal a model that ranks well but predicts no positive row.
        metrics = (
            ["accuracy", "recall", "roc_auc"] if context.is_imbalanced else context.shown_metrics
        )
        title = f"{self.name}: what a model must beat"
        return {"scores": Plot(title=title, panels=build_score_bars(rows, metrics))}
