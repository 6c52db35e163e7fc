"""The leakage study, which measures the optimistic bias of common evaluation mistakes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Final, Literal, Self

from pydantic import BaseModel, Field

from heldout_core.data.sampling import derive_seed
from heldout_core.errors import InvalidInput
from heldout_core.fitting.fit import SamplingSpec
from heldout_core.fitting.simulated_split import Mistake, SimulatedSplit
from heldout_core.formatting import format_number
from heldout_core.models.base import ModelSpec
from heldout_core.models.linear.spec import LinearSpec
from heldout_core.plotting.plots import BLACK, RED, Bars, Curves, Line, Panel, Plot
from heldout_core.schema import Row
from heldout_core.studies.averaging import Trial
from heldout_core.studies.best_model import ModelChoice
from heldout_core.studies.context import StudyContext
from heldout_core.studies.panels import build_line
from heldout_core.studies.resampled import Candidate, RowCount, ScoredCandidate
from heldout_core.studies.results import FitState, StudyRow, StudySummary
from heldout_core.studies.study import StudyInputs
from heldout_core.studies.sweep import Sweep, accepts_grid
from heldout_core.studies.teaching import reuse
from heldout_core.studies.teaching.base import TeachingStudy, TeachingSummary
from heldout_core.studies.teaching.optimism import (
    OptimismScores,
    compute_optimism,
    get_metric_label,
    list_optimism_columns,
)

MeasuredMistake = Literal[Mistake, "test_set_reuse"]

TEST_SET_REUSE: Final = "test_set_reuse"
DEFAULT_FOLDS = 5
# Each of these simulated splits fits the whole grid.
MAX_REUSE_SPLITS = 10
MAX_DEFAULT_KEEP = 20
MAX_REPEATED_TRAIN_SIZE = 20_000
EXTERNAL_REASON = "the estimator does its own preprocessing"
NO_GROUPS_REASON = "the run keeps no rows together (see split.group and split.duplicates)"
NO_GRID_REASON = "`grid` has no two settings to choose between"
STATUS_COLUMNS = ("train_size", "state", "error")
MISTAKE_DESCRIPTIONS: dict[MeasuredMistake, str] = {
    "standardizing": "Standardizing before the split",
    "selection": "Selecting features before the split",
    "copies_or_groups": "Letting {together} straddle the split",
    "time": "Shuffling past and future",
    TEST_SET_REUSE: "Choosing the best of {looks} settings on the test rows",
}


class LeakageRow(OptimismScores, StudyRow):
    """One mistake, compared with the clean procedure. Scores are null if it was not measured."""

    mistake: MeasuredMistake
    """The mistake that the leaky procedure makes."""
    keep: int | None
    """For `selection`, the number of selected terms."""
    looks: int | None = None
    """Only for `test_set_reuse`: the number of settings that were scored on the test rows."""
    test_size: int | None = None
    """Only for `test_set_reuse`: the number of simulated test rows."""
    applies: bool
    """Whether the mistake is possible with this data and model."""
    reason: str | None
    """Why it does not apply."""
    flatters: bool | None
    """Whether the interval of `loss_optimism` is above zero."""
    state: FitState | None
    """`fitted` if every fit of both procedures succeeded; null if the mistake does not apply."""


class LeakageSummary(TeachingSummary):
    flattering: list[MeasuredMistake]
    """The mistakes whose interval of `loss_optimism` is above zero."""
    test_set_reuse: list[reuse.ReuseRow] = []
    """That mistake's optimism after 1, 2, 4 and more looks at the simulated test rows."""

    def get_tables(self) -> dict[str, Sequence[BaseModel]]:
        return {TEST_SET_REUSE: self.test_set_reuse}


@dataclass(frozen=True)
class ScoredReuse(ScoredCandidate):
    curve: list[Row]
    """The fields of `ReuseRow`, by ascending number of looks. `row` has the last."""


class Leakage(TeachingStudy):
    """Each mistake against the clean procedure, on simulated splits of the unsealed rows."""

    kind: Literal["leakage"] = "leakage"
    model: ModelChoice = LinearSpec()
    """The model that both procedures fit."""
    keep: int | None = Field(default=None, ge=1)
    """How many terms feature selection keeps. By default half of them, and at most 20."""
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] | None = None
    """The settings that `test_set_reuse` chooses among, as in a sweep. By default about 16: a
    network's epochs, or another family's regularization. `{}` skips that mistake."""
    train_size: RowCount | None = None
    """Subsample the table so that a fit trains on about this many rows. By default, use all."""
    folds: int | None = Field(default=None, ge=2, le=100)
    """The simulated splits are K-fold over the training and validation rows. By default 5."""
    repeats: int = Field(default=5, ge=1, le=1000)
    """How often the folds are drawn. By default once for over 20,000 rows."""

    row_type: ClassVar[type[StudyRow]] = LeakageRow
    summary_type: ClassVar[type[StudySummary]] = LeakageSummary
    requires_validation_scores: ClassVar[bool] = False
    guide: ClassVar[str] = (
        "Each mistake is set against the clean procedure, on a simulated split of the unsealed "
        "rows. The gap is how much the mistake would have inflated the score."
    )

    def accepts_best(self, model: ModelSpec) -> bool:
        if model.family in ("ensemble", "cnn") or not accepts_grid(model, self.grid or {}):
            return False
        return model.preprocessing_config.basis == "polynomial"

    def resolve_unset_fields(self, context: StudyContext) -> Self:
        train_size = self.train_size or context.train_row_count
        if train_size > MAX_REPEATED_TRAIN_SIZE and "repeats" not in self.model_fields_set:
            return self.model_copy(update={"repeats": 1})
        return self

    def resolve_defaults(self, context: StudyContext) -> Self:
        if context.max_fold_count < 2:
            raise InvalidInput(
                "A leakage study requires 2 folds (two groups or three distinct times), but the "
                f"training rows allow {context.max_fold_count}. Use more rows, or remove the study."
            )
        if self.model.family == "cnn":
            raise InvalidInput(
                "A leakage study selects single columns, which family='cnn' cannot train on. Use "
                "family='linear' or 'mlp'.",
                "model.family",
            )
        if (basis := self.model.preprocessing_config.basis) != "polynomial":
            raise InvalidInput(
                f"A leakage study selects polynomial terms, got basis={basis!r}. Remove basis.",
                "model.basis",
            )
        term_count = self.model.preprocessing_config.count_terms(context.column_count)
        if self.keep and self.keep >= term_count:
            raise InvalidInput(
                f"keep={self.keep} must be less than the model's {term_count:,} terms. "
                "Lower or remove keep.",
                "keep",
            )
        update: Row = {
            "folds": self.folds or min(DEFAULT_FOLDS, context.max_fold_count),
            "keep": self.keep or min(MAX_DEFAULT_KEEP, term_count // 2) or None,
        }
        # The base class would count the grid's fits for every repeat.
        study = self.resolve_unset_fields(context).model_copy(update=update | {"grid": {}})
        study = super(Leakage, study).resolve_defaults(context)
        grid = reuse.build_default_grid(study.model) if self.grid is None else self.grid
        if grid:
            sweep = Sweep(model=study.model, grid=grid, folds=study.folds)
            grid = sweep.resolve_defaults(context).grid
        return study.model_copy(update={"grid": grid})

    def get_max_train_size(self, context: StudyContext) -> int:
        row_count = context.train_row_count + context.validation_row_count
        return row_count - math.ceil(row_count / (self.folds or DEFAULT_FOLDS))

    def _get_skip_reasons(self, context: StudyContext) -> dict[Mistake, str | None]:
        """Return why each mistake does not apply to this run, or None where it applies."""
        is_scaled = context.resolve_model(self.model).scaling != "none"
        scaling_reason = None if is_scaled else "the model does not scale its features"
        selection_reason = None if self.keep else "there is only one feature"
        if self.model.is_external:
            scaling_reason = selection_reason = EXTERNAL_REASON
        return {
            "standardizing": scaling_reason,
            "selection": selection_reason,
            "copies_or_groups": None if context.grouped_by else NO_GROUPS_REASON,
            "time": None if context.is_time_ordered else "the run is not split by time",
        }

    def _make_candidate(self, mistake: Mistake, is_leaky: bool) -> Candidate:
        keep = self.keep if mistake == "selection" else None
        return Candidate(self.model, None, {"mistake": mistake if is_leaky else None, "keep": keep})

    def list_candidates(self, context: StudyContext) -> list[Candidate]:
        # The clean procedure is always fitted, and only once for all mistakes that share it.
        candidates = [self._make_candidate("standardizing", is_leaky=False)]
        for mistake, skip_reason in self._get_skip_reasons(context).items():
            for is_leaky in False, True:
                candidate = self._make_candidate(mistake, is_leaky)
                if skip_reason is None and candidate not in candidates:
                    candidates.append(candidate)
        return candidates + self._list_reuse_candidates(context)

    def _list_reuse_candidates(self, context: StudyContext) -> list[Candidate]:
        if not self.grid:
            return []
        points = Sweep(model=self.model, grid=self.grid).list_candidates(context)
        columns = {"mistake": TEST_SET_REUSE, "keep": None}
        if len(points) < 2:
            return []
        return [Candidate(point.model, None, columns) for point in points]

    def _plan_trials(self, context: StudyContext, candidate: Candidate) -> list[Trial]:
        if not _is_reuse(candidate):
            return super()._plan_trials(context, candidate)
        repeat_count = min(self.repeats, math.ceil(MAX_REUSE_SPLITS / (self.folds or 1)))
        study = self.model_copy(update={"repeats": repeat_count, "seeds": 1})
        # The fits are clean. The mistake is in the choice among them.
        clean = Candidate(candidate.model, None, {"mistake": None, "keep": None})
        return super(Leakage, study)._plan_trials(context, clean)[:MAX_REUSE_SPLITS]

    def _build_sampling_spec(
        self, context: StudyContext, candidate: Candidate, repeat: int, folds: int | None, fold: int
    ) -> SamplingSpec:
        row_count = context.train_row_count + context.validation_row_count
        if self.train_size and folds:
            required_count = max(math.ceil(self.train_size * folds / (folds - 1)), folds + 1)
            row_count = min(row_count, required_count)
        update = {
            "simulated_split": SimulatedSplit(rows=row_count, **candidate.extra_columns),
            "seed": derive_seed(context.seed, repeat),
        }
        sampling = super()._build_sampling_spec(context, candidate, repeat, folds, fold)
        return sampling.model_copy(update=update)

    def compute_rows(
        self, context: StudyContext, scored_candidates: list[ScoredCandidate], inputs: StudyInputs
    ) -> list[ScoredCandidate]:
        def find_scored(candidate: Candidate) -> ScoredCandidate:
            return next(scored for scored in scored_candidates if scored.candidate == candidate)

        comparisons = []
        for mistake, skip_reason in self._get_skip_reasons(context).items():
            candidate = self._make_candidate(mistake, is_leaky=True)
            row = candidate.extra_columns | _build_empty_row(context, skip_reason)
            if skip_reason is None:
                clean = find_scored(self._make_candidate(mistake, is_leaky=False))
                leaky = find_scored(candidate)
                status_row = leaky.row if clean.is_fitted else clean.row
                row |= {name: status_row[name] for name in STATUS_COLUMNS}
                if clean.is_fitted and leaky.is_fitted:
                    row |= compute_optimism(clean.trials, leaky.trials, context, inputs)
            comparisons.append(ScoredCandidate(candidate, [], _mark_optimistic(row)))
        # A stored study of format 1 has no grid, and keeps its four rows.
        if self.grid is not None:
            points = [scored for scored in scored_candidates if _is_reuse(scored.candidate)]
            comparisons.append(self._measure_reuse(context, points, inputs))
        return comparisons

    def _measure_reuse(
        self, context: StudyContext, points: list[ScoredCandidate], inputs: StudyInputs
    ) -> ScoredReuse:
        candidate = Candidate(self.model, None, {"mistake": TEST_SET_REUSE, "keep": None})
        row = candidate.extra_columns | {"looks": None, "test_size": None}
        row |= _build_empty_row(context, None if points else NO_GRID_REASON)
        fitted = [point for point in points if point.is_fitted]
        if points:
            status_row = next((point for point in points if not point.is_fitted), points[0]).row
            row |= {name: status_row[name] for name in STATUS_COLUMNS}
        curve = []
        if len(fitted) > 1:
            curve = reuse.measure_curve([point.trials for point in fitted], context, inputs)
        if curve:
            row |= curve[-1]
        return ScoredReuse(candidate, [], _mark_optimistic(row), curve)

    def build_summary(
        self, context: StudyContext, scored_candidates: list[ScoredCandidate], inputs: StudyInputs
    ) -> LeakageSummary:
        rows = [LeakageRow.model_validate(scored.row) for scored in scored_candidates]
        return LeakageSummary(
            best=None,
            flattering=[row.mistake for row in rows if row.flatters],
            text=" ".join(_describe_mistake(row, context) for row in rows),
            test_set_reuse=[reuse.ReuseRow(**row) for row in _get_reuse_curve(scored_candidates)],
        )

    def build_plots(
        self, context: StudyContext, scored_candidates: list[ScoredCandidate]
    ) -> dict[str, Plot]:
        rows = {
            scored.row["mistake"].replace("copies_or_groups", str(context.grouped_by)): scored.row
            for scored in scored_candidates
            if scored.row["loss_optimism"] is not None
        }
        if not rows:
            return {}
        plots = {
            "scores": Plot(
                title=f"{self.name}: what each procedure reports",
                panels=[
                    _build_score_panel(rows, metric, context) for metric in context.row_metrics
                ],
            ),
            "optimism": Plot(
                title=f"{self.name}: how much each mistake flatters, with 95% intervals",
                panels=[
                    _build_optimism_panel(rows, metric, context) for metric in context.row_metrics
                ],
            ),
        }
        if curve := _get_reuse_curve(scored_candidates):
            plots["reuse"] = reuse.build_curve_plot(self.name, curve, context)
        return plots


def _is_reuse(candidate: Candidate) -> bool:
    return bool(candidate.extra_columns["mistake"] == TEST_SET_REUSE)


def _get_reuse_curve(scored_candidates: list[ScoredCandidate]) -> list[Row]:
    last = scored_candidates[-1]
    return last.curve if isinstance(last, ScoredReuse) else []


def _build_empty_row(context: StudyContext, skip_reason: str | None) -> Row:
    row: Row = {"applies": skip_reason is None, "reason": skip_reason}
    for metric in context.row_metrics:
        row |= dict.fromkeys(list_optimism_columns(metric))
    return row | dict.fromkeys(["flatters", *STATUS_COLUMNS])


def _mark_optimistic(row: Row) -> Row:
    lower_bound = row["loss_optimism_low"]
    return row | {"flatters": None if lower_bound is None else lower_bound > 0}


def _build_score_panel(rows: Mapping[str, Row], metric: str, context: StudyContext) -> Panel:
    series = {
        procedure: [row[f"{procedure}_{metric}"] for row in rows.values()]
        for procedure in ("clean", "leaky")
    }
    return Bars(x_label=get_metric_label(metric, context), labels=list(rows), series=series)


def _build_optimism_panel(rows: Mapping[str, Row], metric: str, context: StudyContext) -> Panel:
    zero_line = Line(
        label="", x=[-0.5, len(rows) - 0.5], y=[0, 0], colour=BLACK, dashed=True, marked=False
    )
    points = [
        build_line("", [(index, row)], f"{metric}_optimism", RED)
        for index, row in enumerate(rows.values())
    ]
    return Curves(
        x_label="mistake",
        y_label=f"optimism in {get_metric_label(metric, context)}",
        ticks=list(enumerate(rows)),
        lines=[zero_line, *points],
    )


def _describe_mistake(row: LeakageRow, context: StudyContext) -> str:
    subject = MISTAKE_DESCRIPTIONS[row.mistake].format(
        together=context.grouped_by or "copies or groups", looks=row.looks or "several"
    )
    if not row.applies:
        return f"{subject} does not apply: {row.reason}."
    mean = row.loss_optimism
    low = row.loss_optimism_low
    high = row.loss_optimism_high
    if row.clean_loss is None or mean is None or low is None or high is None:
        return f"{subject} could not be measured: {row.error or 'too few rows were scored.'}"
    optimism = f"{format_number(mean, 2)} ({format_number(low, 2)} to {format_number(high, 2)})"
    clean_loss = format_number(row.clean_loss)
    if high < 0:
        return f"{subject} makes the loss look worse, not better: the optimism is {optimism}."
    if low <= 0:
        return (
            f"{subject} makes no clear difference to a loss of {clean_loss}: "
            f"the optimism is {optimism}."
        )
    return f"{subject} makes a loss of {clean_loss} look better by {optimism}."
