"""The plots of a bias and variance study."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from heldout_core.arrays import Floats
from heldout_core.data.synthetic import SyntheticProblem
from heldout_core.formatting import format_setting
from heldout_core.plotting.plots import (
    BLACK,
    BLUE,
    GREEN,
    LIGHT_BLUE,
    RED,
    Bars,
    Curves,
    Line,
    Panel,
)
from heldout_core.studies.panels import build_line
from heldout_core.studies.resampled import ScoredCandidate
from heldout_core.studies.study import StudyInputs
from heldout_core.studies.teaching.base import group_trials
from heldout_core.studies.teaching.decomposition import convert_outputs_to_points

Grid = Mapping[str, Sequence[Any]]
MAX_CURVES, CURVE_POINTS = 20, 121


def get_candidate_name(scored: ScoredCandidate, grid: Grid) -> str:
    assignments = [f"{name}={format_setting(scored.row[name])}" for name in grid]
    return ", ".join(assignments) or scored.candidate.get_label()


def build_decomposition_panels(
    scored_candidates: list[ScoredCandidate], grid: Grid, loss_name: str, is_noise_known: bool
) -> list[Panel]:
    """Build curves if `grid` varies exactly one field, and otherwise bars."""
    components = {
        "expected_loss": ("expected loss", BLACK),
        "bias2": ("bias²" if is_noise_known else "bias² + noise", BLUE),
        "variance": ("variance", RED),
    } | ({"noise": ("noise", GREEN)} if is_noise_known else {})
    variance_components = {
        "variance_data": ("from the data", RED),
        "variance_seed": ("from the seed", GREEN),
    }
    components_by_axis = {loss_name: components}
    if any(scored.row["variance_seed"] for scored in scored_candidates):
        components_by_axis["variance"] = variance_components
    varied_fields = [name for name, values in grid.items() if len(values) > 1]
    if len(varied_fields) != 1:
        return [
            Bars(
                x_label=axis,
                labels=[get_candidate_name(scored, grid) for scored in scored_candidates],
                series={
                    label: [scored.row[column] for scored in scored_candidates]
                    for column, (label, _) in columns.items()
                },
            )
            for axis, columns in components_by_axis.items()
        ]
    points = [(float(index), scored.row) for index, scored in enumerate(scored_candidates)]
    return [
        Curves(
            x_label=varied_fields[0],
            y_label=axis,
            ticks=[(x, format_setting(row[varied_fields[0]])) for x, row in points],
            lines=[
                build_line(label, points, column, colour)
                for column, (label, colour) in columns.items()
            ],
        )
        for axis, columns in components_by_axis.items()
    ]


def build_fitted_curves(
    scored_candidates: list[ScoredCandidate],
    grid: Grid,
    problem: SyntheticProblem,
    inputs: StudyInputs,
) -> list[Panel]:
    """Plot predictions along the first feature, for the first, best and last candidates."""
    values = np.zeros((CURVE_POINTS, problem.feature_count))
    x_limit = 1 if problem.is_uniform else 2
    values[:, 0] = np.linspace(-x_limit, x_limit, CURVE_POINTS)
    true_values = problem.function(values)
    margin = 1 if problem.classes else np.ptp(true_values) / 2

    def build_curve(label: str, y: Floats, **style: Any) -> Line:
        # Outliers would dominate the y axis, so values far from the true function are omitted.
        is_in_range = (true_values.min() - margin <= y) & (y <= true_values.max() + margin)
        visible_y = [
            value if is_visible else None
            for value, is_visible in zip(y.tolist(), is_in_range, strict=True)
        ]
        return Line(label=label, x=values[:, 0].tolist(), y=visible_y, marked=False, **style)

    losses = [scored.row["expected_loss"] for scored in scored_candidates]
    panels: list[Panel] = []
    for index in sorted({0, losses.index(min(losses)), len(losses) - 1}):
        scored = scored_candidates[index]
        first_fits = [trials[0].fit for trials in group_trials(scored.trials, "repeat")]
        predictions = [
            convert_outputs_to_points(outputs)[:, 0]
            for outputs in inputs.predict_values(first_fits, values)
        ]
        lines = [
            build_curve("" if curve_index else "single fits", y, colour=LIGHT_BLUE, faint=True)
            for curve_index, y in enumerate(predictions[:MAX_CURVES])
        ]
        lines.append(build_curve("their mean", np.mean(predictions, axis=0), colour=RED))
        lines.append(build_curve("truth", true_values, colour=BLACK, dashed=True))
        suffix = ", others at 0" if problem.feature_count > 1 else ""
        panels.append(
            Curves(
                x_label=f"x1{suffix} ({get_candidate_name(scored, grid)})"
                if grid
                else f"x1{suffix}",
                y_label="probability of yes" if problem.classes else "target",
                ticks=[(x, f"{x:g}") for x in np.linspace(-x_limit, x_limit, 5).tolist()],
                lines=lines,
            )
        )
    return panels
