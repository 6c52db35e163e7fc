"""The study that trains one model."""

from typing import ClassVar, Literal

from heldout_core.plotting.plots import Plot
from heldout_core.studies.best_model import ModelChoice
from heldout_core.studies.context import StudyContext
from heldout_core.studies.panels import build_epoch_curves, build_score_bars
from heldout_core.studies.resampled import Candidate, ResampledStudy, ScoredCandidate


class Train(ResampledStudy):
    """One model, with its scores by epoch if it has epochs."""

    kind: Literal["train"] = "train"
    model: ModelChoice
    """The model to train."""

    requires_validation_scores: ClassVar[bool] = False
    plots_predictions: ClassVar[bool] = True
    guide: ClassVar[str] = (
        "While training and validation loss fall together, the model is learning. Once the "
        "validation loss turns up, it is fitting noise."
    )

    def list_candidates(self, context: StudyContext) -> list[Candidate]:
        return [Candidate(self.model, self.train_size)]

    def build_plots(
        self, context: StudyContext, scored_candidates: list[ScoredCandidate]
    ) -> dict[str, Plot]:
        [scored] = scored_candidates
        title = f"{self.name}: {self.model.get_label()}"
        result = scored.trials[0].result
        if not result.history:
            panels = build_score_bars({self.name: scored.row}, context.shown_metrics)
            return {"scores": Plot(title=title, panels=panels)}
        if len(scored.trials) > 1:
            title += f" (the first of {len(scored.trials)} fits)"
        step_name = "round" if "best_round" in result.metrics else "epoch"
        best_step = result.metrics.get(f"best_{step_name}")
        panels = build_epoch_curves(
            {"": result.history}, step_name, [self.model], not context.class_count, best_step
        )
        return {"epochs": Plot(title=title, panels=panels)}
