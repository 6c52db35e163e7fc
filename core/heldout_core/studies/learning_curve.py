"""Learning curves: one model at increasing training set sizes."""

from typing import ClassVar, Literal, Self, cast

import numpy as np
from pydantic import Field

from heldout_core.arrays import count_effective_rows
from heldout_core.errors import InvalidInput
from heldout_core.evaluation.metrics import get_metric_bounds
from heldout_core.formatting import round_significant
from heldout_core.models.linear.spec import LinearSpec
from heldout_core.plotting.plots import GREEN, Curves, Plot
from heldout_core.studies.best_model import ModelChoice
from heldout_core.studies.context import StudyContext
from heldout_core.studies.forecast.curve import CurveSampling
from heldout_core.studies.forecast.forecasting import compute_forecast
from heldout_core.studies.forecast.schema import Forecast, ForecastPoint
from heldout_core.studies.panels import add_rmse_columns, build_line, build_score_curves
from heldout_core.studies.resampled import Candidate, ResampledStudy, RowCount, ScoredCandidate
from heldout_core.studies.results import ResultRow, SelectionSummary, StudySummary
from heldout_core.studies.study import StudyInputs, StudyOutput

# Default sizes as fractions of the largest. The forecast depends most on the large ones.
COARSE_FRACTIONS = (1 / 16, 1 / 8, 1 / 4, 1 / 2)
FINE_FRACTIONS = (1 / 16, 1 / 8, 1 / 4, 0.35, 1 / 2, 0.63, 0.8)
# Below this size, fits are cheap and the smallest subsets are uninformative.
MIN_COARSE_TRAIN_SIZE = 300
FORECAST_LABEL = "forecast, 95% interval"


class LearningCurveSummary(SelectionSummary):
    forecast: Forecast
    """The validation loss extrapolated to more training rows."""

    def list_texts(self) -> list[str]:
        return [self.forecast.text]


class LearningCurve(ResampledStudy):
    """Scores against the number of training rows, and a forecast for more."""

    kind: Literal["learning_curve"] = "learning_curve"
    model: ModelChoice = LinearSpec()
    """The model to train at each size."""
    sizes: list[RowCount | Literal["all"]] | None = Field(
        default=None, min_length=1, max_length=100
    )
    """Row counts, or `all`. By default, from a sixteenth of `train_size` or all up to that."""
    goal: float | None = None
    """A validation score in the run's `metric`. The forecast estimates the rows that it takes."""

    summary_type: ClassVar[type[StudySummary]] = LearningCurveSummary
    guide: ClassVar[str] = (
        "If the validation score still improves at the right, more rows should help. If the two "
        "curves have met, it takes a better model or better features."
    )

    def resolve_defaults(self, context: StudyContext) -> Self:
        lower_bound, upper_bound = get_metric_bounds(context.metric)
        if self.goal is not None and not lower_bound <= self.goal <= upper_bound:
            bound = (
                f"below {lower_bound:g}" if self.goal < lower_bound else f"above {upper_bound:g}"
            )
            raise InvalidInput(
                f"goal={self.goal:g} is out of range: the run's metric, {context.metric}, is never "
                f"{bound}. Change goal or metric.",
                "goal",
            )
        if self.sizes is None:
            self.check_train_size(context, self.train_size, "train_size")
            sizes = [*self._choose_subset_sizes(context), self.train_size or "all"]
            return self.model_copy(update={"sizes": sizes}).resolve_defaults(context)
        for index, size in enumerate(self.sizes):
            if size == "all":
                continue
            field_path = f"sizes[{index}]"
            self.check_train_size(context, size, field_path)
            if self.train_size and size > self.train_size:
                raise InvalidInput(
                    f"{field_path}={size} is more than train_size={self.train_size}. "
                    "Remove one of them.",
                    field_path,
                )
        return super().resolve_defaults(context)

    def _choose_subset_sizes(self, context: StudyContext) -> list[int]:
        """Return the default sizes below the largest, rounded to two significant digits."""
        min_size = max(2 * context.class_count, 10)
        max_size = self.train_size or self.get_max_train_size(context)
        is_coarse = context.mode == "fast" and max_size >= MIN_COARSE_TRAIN_SIZE
        fractions = COARSE_FRACTIONS if is_coarse else FINE_FRACTIONS
        sizes = {int(round_significant(fraction * max_size, 2)) for fraction in fractions}
        return sorted(size for size in sizes if min_size <= size < max_size)

    def list_candidates(self, context: StudyContext) -> list[Candidate]:
        sizes = {self.train_size if size == "all" else size for size in self.sizes or ()}
        sorted_sizes = sorted(sizes, key=lambda size: size or np.inf)
        return [Candidate(self.model, size) for size in sorted_sizes]

    def build_summary(
        self, context: StudyContext, scored_candidates: list[ScoredCandidate], inputs: StudyInputs
    ) -> LearningCurveSummary:
        scored_indices = inputs.rows.train if self.folds else inputs.rows.validation
        unit_count = int(inputs.rows.get_units(scored_indices).max()) + 1
        weights = inputs.rows.get_weights(scored_indices)
        sampling = CurveSampling(
            unit_count=max(round(count_effective_rows(unit_count, weights)), 1),
            sample_count=self.repeats * (self.folds or 1),
            is_linear=self.model.family == "linear",
        )
        rows = [scored.row for scored in scored_candidates]
        return LearningCurveSummary(
            **self.build_selection_fields(context, scored_candidates, inputs),
            forecast=compute_forecast(rows, sampling, context.metric, self.goal),
        )

    def summarize(self, context: StudyContext, inputs: StudyInputs) -> StudyOutput:
        output = super().summarize(context, inputs)
        forecast = cast(LearningCurveSummary, output.result.summary).forecast
        panels = output.artifacts.plots[f"{self.slug}.curve"].panels
        if forecast.points and isinstance(panels[0], Curves):
            last_row = cast(ResultRow, output.result.rows[-1])
            panels[0] = _add_forecast_line(
                panels[0], last_row, forecast.points, context.shown_metrics[0]
            )
        return output

    def build_plots(
        self, context: StudyContext, scored_candidates: list[ScoredCandidate]
    ) -> dict[str, Plot]:
        points = [
            (scored.row["train_size"] or self.get_max_train_size(context), scored.row)
            for scored in scored_candidates
        ]
        ticks = [(size, f"{size:,}") for size, _ in points]
        template = Curves(x_label="training rows", y_label="", lines=[], log_x=True, ticks=ticks)
        panels = build_score_curves({"": points}, template, context.shown_metrics)
        return {"curve": Plot(title=f"{self.name}: {self.model.get_label()}", panels=panels)}


def remove_forecast_line(plot: Plot) -> Plot:
    """Return a learning curve's plot with only the measured sizes."""
    panel, *other_panels = plot.panels
    if not isinstance(panel, Curves) or panel.lines[0].label != FORECAST_LABEL:
        return plot
    forecast_line, *lines = panel.lines
    ticks = [tick for tick in panel.ticks or () if tick[0] not in forecast_line.x[1:]]
    panel = panel.model_copy(update={"lines": lines, "ticks": ticks})
    return plot.model_copy(update={"panels": [panel, *other_panels]})


def _add_forecast_line(
    panel: Curves, last_row: ResultRow, forecast_points: list[ForecastPoint], metric: str
) -> Curves:
    """`metric` is `loss`, or `rmse` in a regression."""
    column = f"validation_{metric}"
    rows = [last_row.model_dump(include={"train_size", column})]
    rows += [add_rmse_columns(point.model_dump()) for point in forecast_points]
    points = [(row["train_size"], row) for row in rows]
    line = build_line(FORECAST_LABEL, points, column, colour=GREEN)
    ticks = [*(panel.ticks or ()), *((size, f"{size:,}") for size, _ in points[1:])]
    # The forecast line is first, so that the last measured point is drawn on top of it.
    return panel.model_copy(update={"lines": [line, *panel.lines], "ticks": ticks})
