"""Sweeps: one model over a grid of its settings."""

import math
import reprlib
from collections import defaultdict
from itertools import product
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, ValidationError

from heldout_core import limits
from heldout_core.errors import InvalidInput, suggest_choice
from heldout_core.evaluation.metrics import convert_to_loss, get_rank_key
from heldout_core.formatting import format_setting
from heldout_core.models.base import ModelSpec
from heldout_core.models.external.spec import unwrap_python_value
from heldout_core.models.families import get_advice
from heldout_core.plotting.plots import Curves, Plot
from heldout_core.studies.averaging import estimate_metric
from heldout_core.studies.best_model import ModelChoice
from heldout_core.studies.context import StudyContext
from heldout_core.studies.panels import build_score_curves, build_weight_curves
from heldout_core.studies.resampled import Candidate, ResampledStudy, ScoredCandidate
from heldout_core.studies.results import ResultRow, SelectionSummary, StudySummary
from heldout_core.studies.study import StudyInputs

REGULARIZATION_FIELDS = {"C", "l1_ratio", "penalty", "l1", "l2", "weight_decay", "max_norm"}
# Values that span this ratio or more are plotted on a log axis.
MIN_LOG_AXIS_RATIO = 20


class SweepSummary(SelectionSummary):
    simplest_within_one_se: ResultRow | None
    """The simplest row within one standard error of `best`. Null with one fit per candidate."""
    best_at_edge: list[str]
    """The grid's fields whose best value is the lowest or highest that was tried."""

    def list_notes(self) -> list[str]:
        return [
            f"The best {name} lies at the edge of the grid, so a wider grid may do better."
            for name in self.best_at_edge
        ]


class Sweep(ResampledStudy):
    """Every combination of the grid's values, on the same rows."""

    kind: Literal["sweep"] = "sweep"
    model: ModelChoice
    """The settings that stay fixed."""
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(min_length=1)
    """For any of the model's fields, or an estimator's `set_params` names, the values to try."""

    summary_type: ClassVar[type[StudySummary]] = SweepSummary
    guide: ClassVar[str] = (
        "Take the setting with the best validation score. Where both scores are poor the model is "
        "too simple, and where they part it is too flexible."
    )

    def accepts_best(self, model: ModelSpec) -> bool:
        return accepts_grid(model, self.grid)

    def resolve_defaults(self, context: StudyContext) -> Self:
        fields = self.model.list_setting_names()
        for name in self.grid:
            # Only an external model's own `set_params` knows all its names.
            if name not in fields and not self.model.is_external:
                raise InvalidInput(
                    f"A sweep with model.family={self.model.family!r} cannot vary {name!r}. "
                    f"{suggest_choice(name, fields)}",
                    f"grid.{name}",
                )
        point_count = math.prod(map(len, self.grid.values()))
        if point_count > limits.GRID_POINTS:
            raise InvalidInput(
                f"grid has {point_count:,} points, and the limit is {limits.GRID_POINTS}. "
                "List fewer values.",
                "grid",
            )
        grid = {
            name: [self._validate_grid_value(name, index) for index in range(len(values))]
            for name, values in self.grid.items()
        }
        study = self.model_copy(update={"grid": grid})
        effective_settings = [
            candidate.model.get_settings() for candidate in study.list_candidates(context)
        ]
        for name, values in grid.items():
            if any(values) and all(settings[name] is None for settings in effective_settings):
                raise InvalidInput(
                    f"The model's other settings leave grid.{name}={reprlib.repr(values)} "
                    f"without effect. Change them, or remove grid.{name}.",
                    f"grid.{name}",
                )
        return super(Sweep, study).resolve_defaults(context)

    def _validate_grid_value(self, name: str, index: int) -> Any:
        value, field_path = self.grid[name][index], f"grid.{name}[{index}]"
        try:
            settings = dict(self.model.apply_settings({name: value}))
            return self.model.model_validate(settings).get_setting(name)
        except ValidationError as error:
            message = f"{name}={reprlib.repr(value)} is invalid. {error.errors()[0]['msg']}."
            raise InvalidInput(message, field_path) from None

    def list_candidates(self, context: StudyContext) -> list[Candidate]:
        points = (
            dict(zip(self.grid, values, strict=True)) for values in product(*self.grid.values())
        )
        models = (self.model.apply_settings(point) for point in points)
        unique_models = {repr(model.get_settings()): model for model in models}
        return [Candidate(model, self.train_size) for model in unique_models.values()]

    def build_summary(
        self, context: StudyContext, scored_candidates: list[ScoredCandidate], inputs: StudyInputs
    ) -> SweepSummary:
        best = self.find_best_candidate(context, scored_candidates)
        simplest = self._find_simplest_candidate(context, scored_candidates, best) if best else None
        return SweepSummary(
            **self.build_selection_fields(context, scored_candidates, inputs),
            simplest_within_one_se=simplest.to_result_row() if simplest else None,
            best_at_edge=[name for name in self.grid if best and self._is_at_edge(name, best)],
        )

    def _find_simplest_candidate(
        self, context: StudyContext, scored_candidates: list[ScoredCandidate], best: ScoredCandidate
    ) -> ScoredCandidate | None:
        """Apply the one-standard-error rule. Return None if `best` has no standard error."""
        column = f"validation_{context.metric}"
        if best.row[column] is None:
            return None
        best_score = estimate_metric(best.trials, column)
        if best_score.standard_error is None:
            return None
        max_loss = convert_to_loss(context.metric, best_score.mean) + best_score.standard_error
        eligible = [
            scored
            for scored in self.rank_candidates(context, scored_candidates)
            if get_rank_key(scored.row, context.metric)[0] <= max_loss
        ]
        size = context.get_problem_size(best.trials[0].fit)
        return min(
            eligible,
            key=lambda scored: get_advice(scored.candidate.model, size).get_complexity(),
            default=best,
        )

    def _is_at_edge(self, name: str, best: ScoredCandidate) -> bool:
        """Whether the best value is the grid's minimum or maximum, but not the field's bound."""
        magnitudes = [value for value in map(_get_magnitude, self.grid[name]) if value is not None]
        best_value = _get_magnitude(best.candidate.model.get_setting(name))
        if best_value is None or len(set(magnitudes)) < 2 or best.row[name] is None:
            return False
        constraints = [] if self.model.is_external else type(self.model).model_fields[name].metadata
        bounds = {
            getattr(constraint, key, None) for constraint in constraints for key in ("ge", "le")
        }
        return best_value in (min(magnitudes), max(magnitudes)) and best_value not in bounds

    def build_plots(
        self, context: StudyContext, scored_candidates: list[ScoredCandidate]
    ) -> dict[str, Plot]:
        """The numeric field with the most values is the x axis. The other fields define lines."""
        x_name = max(
            self.grid, key=lambda name: (_is_numeric(self.grid[name]), len(self.grid[name]))
        )
        values = self.grid[x_name]
        is_log = is_linear = False
        if _is_numeric(values):
            values = sorted(values)
            is_log = values[0] > 0 and values[-1] >= MIN_LOG_AXIS_RATIO * values[0]
            is_linear = values[-1] < MIN_LOG_AXIS_RATIO * min(filter(None, values), default=1)

        def get_x(value: Any) -> float:
            # A zero among values that span decades suits neither scale, so those are evenly spaced.
            return float(value if is_log or is_linear else values.index(value))

        line_fields = [name for name in self.grid if name != x_name and len(self.grid[name]) > 1]
        series = defaultdict(list)
        for scored in scored_candidates:
            label = ", ".join(f"{name}={format_setting(scored.row[name])}" for name in line_fields)
            series[label].append((get_x(scored.candidate.model.get_setting(x_name)), scored.row))
        for points in series.values():
            points.sort(key=lambda point: point[0])
        ticks = [(get_x(value), format_setting(unwrap_python_value(value))) for value in values]
        template = Curves(x_label=x_name, y_label="", lines=[], log_x=is_log, ticks=ticks)
        panels = build_score_curves(series, template, context.shown_metrics)
        plots = {"scores": Plot(title=f"{self.name}: scores by {x_name}", panels=panels)}
        has_weights = any("weight_norm" in scored.row for scored in scored_candidates)
        if has_weights and REGULARIZATION_FIELDS & self.grid.keys():
            title = f"{self.name}: weights by {x_name}"
            plots["weights"] = Plot(title=title, panels=build_weight_curves(series, template))
        return plots


def accepts_grid(model: ModelSpec, grid: dict[str, list[Any]]) -> bool:
    return grid.keys() <= {*model.list_setting_names()} and model.family != "ensemble"


def _is_numeric(values: list[Any]) -> bool:
    return all(type(value) in (int, float) for value in values)


def _get_magnitude(value: Any) -> float | None:
    """Return a number itself, the total width of a list of layers, or else None."""
    if isinstance(value, list):
        return float(sum(value))
    return value if _is_numeric([value]) else None
