"""The fields of `summary.forecast`, and the formatting of its text."""

from typing import Literal

from heldout_core.formatting import format_number
from heldout_core.schema import ResponseModel
from heldout_core.studies.panels import get_axis_label

MAX_SIZE_FACTOR = 100
"""The search for a goal's row count ends at this multiple of the largest size."""

GoalState = Literal["reached", "likely", "uncertain", "out_of_reach", "declined"]


class ForecastPoint(ResponseModel):
    train_size: int
    """The number of training rows."""
    validation_loss: float
    """The predicted median of the validation loss."""
    validation_loss_low: float
    """The lower end of its 95% interval."""
    validation_loss_high: float
    """The upper end of its 95% interval."""


class BacktestPoint(ForecastPoint):
    """A measured size, as predicted from the smaller ones alone."""

    measured: float
    """The measured validation loss."""
    covered: bool
    """Whether the interval contains it."""


class GoalEstimate(ResponseModel):
    """The number of training rows that a validation score requires."""

    metric: str
    """The run's metric."""
    score: float
    """The study's `goal`."""
    state: GoalState
    """Whether more rows reach the goal."""
    declined: str | None = None
    """Why there is no estimate."""
    rows: int | None = None
    """The estimate; null if the median curve does not reach the goal."""
    rows_low: int | None = None
    """The lower end of its 95% interval."""
    rows_high: int | None = None
    """The upper end of its 95% interval; null if it is unbounded."""

    def format_text(self) -> str:
        subject = f"The goal ({get_axis_label(self.metric)} {self.score:g})"
        if self.state == "declined":
            return f"{subject} has no estimate: {self.declined}."
        if self.state == "reached":
            return f"{subject} is already met at {self.rows:,} rows."
        if self.rows_low is None:
            return f"{subject} is out of reach even with {MAX_SIZE_FACTOR} times the rows."
        if self.rows is None:
            return (
                f"{subject} probably lies beyond this curve: "
                f"it takes at least {self.rows_low:,} rows."
            )
        if self.rows_high is None:
            return (
                f"{subject} takes about {self.rows:,} rows and at least {self.rows_low:,}, "
                "but the curve may level off before it."
            )
        return (
            f"{subject} takes about {self.rows:,} rows ({self.rows_low:,} to {self.rows_high:,})."
        )


class Forecast(ResponseModel):
    declined: str | None = None
    """Why `points` is empty."""
    sizes: list[int] = []
    """The measured sizes that the forecast is fitted to."""
    points: list[ForecastPoint] = []
    """The predictions at 2 and 4 times the largest size."""
    backtest: list[BacktestPoint] = []
    """The largest measured sizes, as predicted without them."""
    widening: float | None = None
    """The factor by which a missed backtest widened the intervals; 1 without a miss."""
    goal: GoalEstimate | None = None
    """Null if the study has no `goal`."""
    text: str = ""
    """The forecast in one or two sentences."""

    def format_text(self, current_loss: float | None, is_regression: bool) -> str:
        """A regression's loss is squared, so its root is stated, in the target's units."""

        def format_loss(loss: float) -> str:
            return format_number(loss**0.5 if is_regression else loss)

        def format_point(point: ForecastPoint) -> str:
            low, high = map(format_loss, (point.validation_loss_low, point.validation_loss_high))
            loss = format_loss(point.validation_loss)
            return f"{loss} at {point.train_size:,} rows ({low} to {high})"

        if self.declined:
            text = f"There is no forecast: {self.declined}."
        else:
            at_double, at_quadruple = map(format_point, self.points)
            text = (
                f"The validation {'RMSE' if is_regression else 'loss'}, "
                f"{format_loss(current_loss or 0)} at {self.sizes[-1]:,} "
                f"rows, should be about {at_double} and {at_quadruple}."
            )
        if self.goal is None or (self.declined and self.goal.declined):
            return text
        return f"{text} {self.goal.format_text()}"
