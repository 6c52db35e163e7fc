"""Plots as data. Studies describe them, and `rendering.py` renders them."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

# Indices into `style.COLOURS`.
BLUE, RED, GREEN, LIGHT_BLUE, BLACK = 0, 1, 2, 5, 6
GALLERY_COLUMNS, MAX_CAPTION_LENGTH = 5, 30


class Line(BaseModel):
    label: str
    x: list[float]
    y: list[float | None]
    low: list[float | None] | None = None
    high: list[float | None] | None = None
    colour: int = BLUE
    dashed: bool = False
    marked: bool = True
    faint: bool = False
    """Thin, translucent and without markers, for plots with many lines."""
    is_highlight: bool = False
    """Large dots without a line."""


class Curves(BaseModel):
    kind: Literal["curves"] = "curves"
    x_label: str
    y_label: str
    lines: list[Line]
    log_x: bool = False
    log_y: bool = False
    ticks: list[tuple[float, str]] | None = None
    mark: tuple[float, str] | None = None
    square: Literal["plain", "diagonal"] | None = None
    """Both axes run from 0 to 1."""


class Scatter(BaseModel):
    kind: Literal["scatter"] = "scatter"
    x_label: str
    y_label: str
    x: list[float]
    y: list[float]
    slope: float
    """The slope of the line through the origin on which perfect predictions lie."""


class Bars(BaseModel):
    kind: Literal["bars"] = "bars"
    x_label: str
    y_label: str = ""
    """What the labels are values of. It is written above them, so it excludes `mark`."""
    labels: list[str]
    series: dict[str, list[float | None]]
    intervals: list[tuple[float | None, float | None]] | None = None
    """The interval of each bar. Requires a single series."""
    mark: tuple[float, str] | None = None

    @property
    def legend_row_count(self) -> int:
        """With `y_label` above the axes, a legend takes a row inside them."""
        return int(bool(self.y_label) and len(self.series) > 1)


class Matrix(BaseModel):
    kind: Literal["matrix"] = "matrix"
    title: str
    labels: list[str]
    counts: list[list[int]] | list[list[float]]  # floats are sums of row weights


class Gallery(BaseModel):
    kind: Literal["gallery"] = "gallery"
    images: list[str] | list[list[list[int]]] | list[list[list[list[int]]]]
    """PNG files in base64. Format 1 stored pixels."""
    captions: list[str]
    column_count: int = GALLERY_COLUMNS


Panel = Annotated[Curves | Scatter | Bars | Matrix | Gallery, Field(discriminator="kind")]


class Plot(BaseModel):
    title: str
    panels: list[Panel]
    layout_version: int = 1
    """For a stored plot: the `LAYOUT_VERSION` of its stored SVG."""
