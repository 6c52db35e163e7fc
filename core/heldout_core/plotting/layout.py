"""Panel geometry in inches. matplotlib's layout engines would render each figure twice."""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Self

from rich.cells import cell_len

from heldout_core.plotting.labels import shorten_labels, wrap_labels
from heldout_core.plotting.plots import Bars, Curves, Gallery, Panel, Plot, Scatter

type Rectangle = tuple[float, float, float, float]

INCHES_PER_CHARACTER, INCHES_PER_LINE = 0.078, 0.15
TITLE_HEIGHT, TOP_MARGIN, RIGHT_MARGIN = 0.38, 0.27, 0.25


class Box(NamedTuple):
    """The margins to the left of a panel's axes and below them, and the axes' size."""

    left: float
    bottom: float
    width: float
    height: float

    @property
    def full_width(self) -> float:
        return self.left + self.width + RIGHT_MARGIN


@dataclass(frozen=True)
class Layout:
    boxes: list[Box]
    width: float
    height: float

    @classmethod
    def from_plot(cls, plot: Plot) -> Self:
        boxes = [measure_panel(panel) for panel in plot.panels]
        height = max(box.bottom + box.height for box in boxes) + TOP_MARGIN + TITLE_HEIGHT
        return cls(boxes, sum(box.full_width for box in boxes), height)

    def get_crops(self) -> list[Rectangle]:
        """Return (x, y, width, height) of each panel with its labels, from the top left."""
        x_offsets = accumulate((box.full_width for box in self.boxes), initial=0.0)
        return [
            (x, TITLE_HEIGHT, box.full_width, TOP_MARGIN + box.height + box.bottom)
            for x, box in zip(x_offsets, self.boxes, strict=False)
        ]

    def get_axes(self) -> list[Rectangle]:
        """Return each panel's axes rectangle in figure fractions, from the bottom left."""
        return [
            (
                (x + box.left) / self.width,
                1 - (TITLE_HEIGHT + TOP_MARGIN + box.height) / self.height,
                box.width / self.width,
                box.height / self.height,
            )
            for (x, *_), box in zip(self.get_crops(), self.boxes, strict=True)
        ]


def measure_panel(panel: Panel) -> Box:
    if isinstance(panel, Curves | Scatter):
        return Box(0.85, 0.55, *(2.2, 2.2) if getattr(panel, "square", None) else (3.7, 2.8))
    if isinstance(panel, Gallery):
        row_count = -(-len(panel.images) // panel.column_count)
        return Box(0.25, 0.1, 1.8 * panel.column_count, 1.8 * row_count)
    if isinstance(panel, Bars):
        labels = [label.split("\n") for label in wrap_labels(panel.labels)]
        label_width = INCHES_PER_CHARACTER * max(
            cell_len(line) for lines in labels for line in lines
        )
        bar_height = 0.08 + INCHES_PER_LINE * max(len(panel.series), *map(len, labels))
        width = min(max(4.4 - label_width, 2.6), 3.7)
        row_count = len(labels) + panel.legend_row_count
        return Box(label_width + 0.3, 0.55, width, max(0.7, bar_height * row_count))
    label_width = INCHES_PER_CHARACTER * max(map(cell_len, shorten_labels(panel.labels)))
    cell_size = max(0.27, 0.08 + 0.072 * len(str(max(map(max, panel.counts)))))
    side_length = min(max(2.6, cell_size * len(panel.labels)), 14)
    return Box(label_width + 0.6, 0.72 * label_width + 0.65, side_length, side_length)
