"""The double descent study: random features of increasing width, past the interpolation point."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import BaseModel, Field

from heldout_core import limits
from heldout_core.data.sampling import derive_seed
from heldout_core.errors import InvalidInput
from heldout_core.fitting.fit import SamplingSpec
from heldout_core.formatting import format_number
from heldout_core.models.random_features.spec import RandomFeaturesSpec
from heldout_core.plotting.plots import Curves, Line, Panel, Plot
from heldout_core.schema import ResponseModel
from heldout_core.studies.context import StudyContext
from heldout_core.studies.resampled import Candidate, RowCount, ScoredCandidate
from heldout_core.studies.results import ResultRow, StudyRow, StudySummary
from heldout_core.studies.study import StudyInputs
from heldout_core.studies.teaching.base import TeachingStudy, TeachingSummary, extend_row

Width = Annotated[int, Field(ge=1, le=limits.TERMS)]
Ridge = Annotated[float, Field(ge=0, le=1e12)]
Transform = Callable[[float], float | None]
WIDTHS_PER_ROW = 0.025, 0.05, 0.1, 0.2, 0.35, 0.5, 0.7, 0.85, 1, 1.15, 1.4, 2, 3, 5, 10
# The SVD holds several copies of the feature matrix.
MAX_FEATURE_CELLS = limits.MATRIX_CELLS // 4
# A peak must exceed the minimum error on each side by this ratio, and in this fraction of the fits.
MIN_PEAK_RATIO = 1.25
MIN_PEAK_FIT_FRACTION = 0.8


class DoubleDescentRow(ResultRow):
    """The mean scores of one width and ridge."""

    label_noise: float
    """The study's `label_noise`."""
    width: int
    """The number of random features."""
    ridge: float
    """The ridge penalty."""
    interpolated: bool | None
    """Whether all fits have a training squared error under 1e-10."""
    interpolated_share: float
    """The fraction of the fits that do."""
    median_squared_error: float | None
    """The median of the validation squared error over the fits."""


class DescentPeak(ResponseModel):
    """The peak in the validation error of one ridge penalty."""

    ridge: float
    """The ridge penalty."""
    peak_found: bool
    """Whether the error has a clear peak, with a descent after it."""
    peak_width: int | None
    """The number of features at the peak."""
    peak_ratio: float | None
    """The peak's error divided by the larger of the minima before and after it."""


class DoubleDescentSummary(TeachingSummary):
    best: DoubleDescentRow | None
    """The best row by the run's metric."""
    train_size: int | None
    """The number of rows that each fit trains on."""
    interpolation_threshold: int | None
    """The smallest width at which most fits interpolate."""
    peak_found: bool
    """Whether the curve of the smallest ridge has a clear peak."""
    peak_width: int | None
    """The number of features at that peak."""
    peak_ratio: float | None
    """That peak's error divided by the larger of the minima before and after it."""
    flattened_by_ridge: float | None
    """The smallest ridge without a peak, if the smallest of all has one."""
    curves: list[DescentPeak]
    """The peak of each ridge."""

    def get_tables(self) -> dict[str, Sequence[BaseModel]]:
        return {"curves": self.curves}


@dataclass(frozen=True)
class DescentCurve:
    """One ridge's candidates, by width. It uses medians, as the mean is unbounded at the peak."""

    ridge: float
    points: list[ScoredCandidate]
    error_column: str

    @property
    def widths(self) -> list[int]:
        return [point.row["width"] for point in self.points]

    @property
    def errors(self) -> list[float]:
        return [point.row["median_squared_error"] for point in self.points]

    def find_adjacent_minima(self, width: int) -> tuple[float, float]:
        index = self.widths.index(width)
        return min(self.errors[:index]), min(self.errors[index + 1 :])

    def find_peak(self) -> DescentPeak:
        ratios = {
            width: error / reference_error
            for width, error in zip(self.widths[1:-1], self.errors[1:-1], strict=True)
            if (reference_error := max(self.find_adjacent_minima(width))) > 0
        }
        width = max(ratios, key=ratios.__getitem__, default=0)
        is_peak = bool(ratios) and ratios[width] >= MIN_PEAK_RATIO and self._is_consistent(width)
        return DescentPeak(
            ridge=self.ridge,
            peak_found=is_peak,
            peak_width=width if is_peak else None,
            peak_ratio=ratios[width] if is_peak else None,
        )

    def _is_consistent(self, peak_width: int) -> bool:
        """Whether enough single fits have a higher error at `peak_width` than at both minima."""
        fit_errors = np.array(
            [
                [trial.result.metrics[self.error_column] for trial in point.trials]
                for point in self.points
            ]
        )
        errors_before, errors_after = (
            fit_errors[self.errors.index(minimum)]
            for minimum in self.find_adjacent_minima(peak_width)
        )
        peak_errors = fit_errors[self.widths.index(peak_width)]
        is_above = peak_errors > np.maximum(errors_before, errors_after)
        return bool(is_above.mean() >= MIN_PEAK_FIT_FRACTION)

    def build_line(self, column: str, colour: int, transform: Transform) -> Line:
        medians = (_compute_median(point, column) for point in self.points)
        return Line(
            label=f"ridge {self.ridge:g}" if self.ridge else "no ridge",
            x=self.widths,
            y=[None if value is None else transform(value) for value in medians],
            colour=colour,
            dashed=column.startswith("train"),
        )


class DoubleDescent(TeachingStudy):
    """Random ReLU features with minimum-norm least squares, from too few to far too many."""

    kind: Literal["double_descent"] = "double_descent"
    widths: list[Width] | None = Field(default=None, min_length=3, max_length=100)
    """Numbers of random features. By default from a fortieth of the rows to ten times them."""
    ridges: list[Ridge] = Field(default=[0.0, 0.1], min_length=1, max_length=6)
    """A curve for each. The fit minimizes the summed squared error plus ridge · ‖w‖²."""
    label_noise: float = Field(default=0.15, ge=0, le=1)
    """The fraction of wrong training labels, or the noise variance relative to the target's."""
    train_size: RowCount | None = None
    """Rows that each fit trains on. By default up to 200, and 500 in full mode."""
    folds: int | None = Field(default=None, ge=2, le=100)
    """Score on K-fold over the training rows."""
    repeats: int = Field(default=5, ge=1, le=1000)
    """How often the rows, the noise and the features are drawn."""

    row_type: ClassVar[type[StudyRow]] = DoubleDescentRow
    summary_type: ClassVar[type[StudySummary]] = DoubleDescentSummary
    guide: ClassVar[str] = (
        "The validation loss peaks where the model is just large enough to fit every training "
        "row, and can fall again beyond. Ridge flattens the peak."
    )

    def resolve_defaults(self, context: StudyContext) -> Self:
        default_size = max(200 if context.mode == "fast" else 500, context.class_count)
        train_size = self.train_size or min(default_size, self.get_max_train_size(context))
        self.check_train_size(context, train_size, "train_size")
        default_widths = (
            min(max(round(ratio * train_size), 1), limits.TERMS) for ratio in WIDTHS_PER_ROW
        )
        widths = sorted(set(self.widths or default_widths))
        if len(widths) < 3:
            message = f"widths must have at least 3 distinct values, got {widths}. Add more."
            raise InvalidInput(message, "widths")
        if (cell_count := widths[-1] * max(train_size, context.column_count)) > MAX_FEATURE_CELLS:
            raise InvalidInput(
                f"A width of {widths[-1]:,} with train_size={train_size} requires {cell_count:,} "
                f"cells, and the limit is {MAX_FEATURE_CELLS:,}. Lower train_size or widths.",
                "widths" if self.widths or not self.train_size else "train_size",
            )
        update = {"train_size": train_size, "widths": widths, "ridges": sorted(set(self.ridges))}
        return super(DoubleDescent, self.model_copy(update=update)).resolve_defaults(context)

    def list_candidates(self, context: StudyContext) -> list[Candidate]:
        return [
            Candidate(
                context.resolve_model(RandomFeaturesSpec(width=width, ridge=ridge)),
                self.train_size,
                {"label_noise": self.label_noise},
            )
            for ridge in self.ridges
            for width in self.widths or ()
        ]

    def _build_sampling_spec(
        self, context: StudyContext, candidate: Candidate, repeat: int, folds: int | None, fold: int
    ) -> SamplingSpec:
        sampling = super()._build_sampling_spec(context, candidate, repeat, folds, fold)
        update = {"label_noise": self.label_noise, "seed": derive_seed(context.seed, repeat)}
        return sampling.model_copy(update=update)

    def compute_rows(
        self, context: StudyContext, scored_candidates: list[ScoredCandidate], inputs: StudyInputs
    ) -> list[ScoredCandidate]:
        error_column = _get_error_column(context, "validation")
        return [
            extend_row(
                scored,
                interpolated=scored.row.get("interpolated"),
                interpolated_share=fmean(
                    bool(trial.result.metrics.get("interpolated")) for trial in scored.trials
                ),
                median_squared_error=_compute_median(scored, error_column),
            )
            for scored in scored_candidates
        ]

    def _build_curves(
        self, context: StudyContext, scored_candidates: list[ScoredCandidate]
    ) -> list[DescentCurve]:
        points = [
            scored for scored in scored_candidates if scored.row["median_squared_error"] is not None
        ]
        column = _get_error_column(context, "validation")
        return [
            DescentCurve(ridge, [point for point in points if point.row["ridge"] == ridge], column)
            for ridge in self.ridges
        ]

    def build_summary(
        self, context: StudyContext, scored_candidates: list[ScoredCandidate], inputs: StudyInputs
    ) -> DoubleDescentSummary:
        # The ridges are sorted, so the first curve is the least regularized.
        curves = self._build_curves(context, scored_candidates)
        peaks = [curve.find_peak() for curve in curves]
        flattening_ridge = None
        if peaks[0].peak_found:
            flattening_ridge = next((peak.ridge for peak in peaks if not peak.peak_found), None)
        interpolating_widths = [
            scored.row["width"]
            for scored in scored_candidates
            if scored.row["interpolated_share"] > 0.5
        ]
        threshold = min(interpolating_widths, default=None)
        best = self.find_best_candidate(context, scored_candidates)
        return DoubleDescentSummary(
            best=DoubleDescentRow.model_validate(best.row) if best else None,
            train_size=self.train_size,
            interpolation_threshold=threshold,
            peak_found=peaks[0].peak_found,
            peak_width=peaks[0].peak_width,
            peak_ratio=peaks[0].peak_ratio,
            flattened_by_ridge=flattening_ridge,
            curves=peaks,
            text=" ".join(
                [
                    self._describe_interpolation(threshold),
                    self._describe_peak(curves[0], peaks[0], flattening_ridge),
                ]
            ),
        )

    def _describe_interpolation(self, threshold: int | None) -> str:
        clause = f"most fits match their {self.train_size:,} training rows exactly"
        if threshold:
            return f"With {threshold:,} features, {clause}."
        return (
            f"At no width do {clause}. That takes a ridge of 0, at least as many features as rows, "
            "and rows that the features can tell apart."
        )

    def _describe_peak(
        self, curve: DescentCurve, peak: DescentPeak, flattening_ridge: float | None
    ) -> str:
        if peak.peak_width is None or peak.peak_ratio is None:
            return "The validation error shows no clear peak with a descent after it."
        min_before, min_after = map(format_number, curve.find_adjacent_minima(peak.peak_width))
        text = (
            f"The validation error peaks at {peak.peak_width:,} features, at least "
            f"{format_number(peak.peak_ratio)} times as high as its lowest on either side. "
            f"The lowest squared error is {min_before} before it and {min_after} after it."
        )
        if flattening_ridge:
            return f"{text} A ridge of {flattening_ridge:g} flattens the peak."
        if len(self.ridges) > 1:
            return f"{text} A peak remains under every ridge tried. Try a larger one."
        return text

    def build_plots(
        self, context: StudyContext, scored_candidates: list[ScoredCandidate]
    ) -> dict[str, Plot]:
        title = f"{self.name}: {self.train_size:,} training rows, label noise {self.label_noise:g}"
        curves = self._build_curves(context, scored_candidates)
        panels = _build_panels(curves, context, self.train_size or 0)
        return {"curve": Plot(title=f"{title}; medians over the fits", panels=panels)}


def _get_error_column(context: StudyContext, partition: str) -> str:
    return f"{partition}_squared_error" if context.class_count else f"{partition}_loss"


def _compute_median(scored: ScoredCandidate, column: str) -> float | None:
    """Return the median of `column` over the trials, or None if any trial lacks it."""
    values = [trial.result.metrics.get(column) for trial in scored.trials]
    defined_values = [value for value in values if value is not None]
    return median(defined_values) if len(defined_values) == len(values) else None


def _build_panels(
    curves: list[DescentCurve], context: StudyContext, train_size: int
) -> list[Panel]:
    validation_column = _get_error_column(context, "validation")
    y_axes: list[tuple[str, str, Transform]] = [
        ("log₁₀ of validation squared error", validation_column, _compute_log10),
        ("training squared error", _get_error_column(context, "train"), float),
    ]
    if context.class_count:
        y_axes.append(("validation error rate", "validation_accuracy", lambda value: 1 - value))
    else:
        y_axes.append(("log₁₀ of weight norm", "weight_norm", _compute_log10))
    widths = curves[0].widths or [train_size]
    round_widths = (mantissa * 10**power for power in range(5) for mantissa in (1, 3))
    ticks = [width for width in round_widths if widths[0] <= width <= widths[-1]]
    return [
        Curves(
            x_label="random features",
            y_label=label,
            lines=[
                curve.build_line(column, colour, transform) for colour, curve in enumerate(curves)
            ],
            log_x=True,
            ticks=[(width, f"{width:,}") for width in (ticks if len(ticks) > 2 else widths)],
            mark=(train_size, "features = rows"),
        )
        for label, column, transform in y_axes
    ]


def _compute_log10(value: float) -> float | None:
    return math.log10(value) if value > 0 else None
