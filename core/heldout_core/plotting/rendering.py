"""Rendering plots with matplotlib."""

import base64
import io
import math
import threading
import warnings
from typing import Any, Literal

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator
from PIL import Image

from heldout_core.formatting import format_number
from heldout_core.plotting.labels import (
    MAX_LABEL_LENGTH,
    shorten_labels,
    truncate_text,
    wrap_labels,
)
from heldout_core.plotting.layout import Layout, measure_panel
from heldout_core.plotting.plots import (
    MAX_CAPTION_LENGTH,
    Bars,
    Curves,
    Gallery,
    Line,
    Matrix,
    Panel,
    Plot,
    Scatter,
)
from heldout_core.plotting.style import COLOURS, GUIDE_COLOUR, MARKERS, get_style

# Increase this when a change moves the panels: the report then renders stored plots again.
LAYOUT_VERSION = 2
MAX_AXIS_LABEL_LENGTH, MAX_TICK_LENGTH = 50, 14
MAX_TICK_COUNT = 8
MAX_SQUARE_LEGEND_LENGTH, MAX_SERIES_LENGTH = 30, 16
# At the normal font size. A longer axis label gets a smaller font.
AXIS_CHARACTERS_PER_INCH = 16
# matplotlib's settings and font cache are shared by all threads.
_LOCK = threading.Lock()


def render_plot(plot: Plot, file_format: Literal["svg", "png"]) -> bytes:
    layout = Layout.from_plot(plot)
    width, height = layout.width, layout.height
    with _LOCK, matplotlib.rc_context(get_style(plot.model_dump_json())), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure = Figure(figsize=(width, height), dpi=150)
        figure.text(
            0.15 / width, 1 - 0.27 / height, truncate_text(plot.title, int(width * 11)), size=11
        )
        panels = _shorten_axis_labels(plot.panels)
        for panel, rectangle in zip(panels, layout.get_axes(), strict=True):
            axes = figure.add_axes(rectangle)
            if isinstance(panel, Curves):
                _draw_curves(axes, panel)
            elif isinstance(panel, Scatter):
                _draw_scatter(axes, panel)
            elif isinstance(panel, Bars):
                _draw_bars(axes, panel)
            elif isinstance(panel, Gallery):
                _draw_gallery(axes, panel)
            else:
                _draw_matrix(axes, panel)
        output = io.BytesIO()
        figure.savefig(output, format=file_format, metadata={"Date": None})
    return output.getvalue()


def _shorten_axis_labels(panels: list[Panel]) -> list[Panel]:
    """The labels of all panels are shortened together, since each can name a different column."""
    axis_labels = [
        {name: value for name, value in panel if name in ("x_label", "y_label")} for panel in panels
    ]
    texts = [text for labels in axis_labels for text in labels.values()]
    shortened = dict(zip(texts, shorten_labels(texts, MAX_AXIS_LABEL_LENGTH), strict=True))
    return [
        panel.model_copy(update={name: shortened[text] for name, text in labels.items()})
        for panel, labels in zip(panels, axis_labels, strict=True)
    ]


def _set_axis_labels(
    axes: Axes, x_label: str, y_label: str, left: float = 0.65, bottom: float = 0.33
) -> None:
    """Set labels at fixed offsets in inches, which avoids measuring every tick label."""
    width = axes.bbox.width / axes.figure.dpi
    height = axes.bbox.height / axes.figure.dpi
    for axis, label, length in (axes.xaxis, x_label, width), (axes.yaxis, y_label, height):
        scale = min(AXIS_CHARACTERS_PER_INCH * length / max(len(label), 1), 1)
        axis.set_label_text(label, size=scale * matplotlib.rcParams["font.size"])
    axes.xaxis.set_label_coords(0.5, -bottom / height)
    axes.yaxis.set_label_coords(-left / width, 0.5)
    axes.set_title("", y=1)


def _format_bar_value(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def _format_tick(value: float, _position: float) -> str:
    """matplotlib's default moves a power of ten to the axis's end, where it is easily missed."""
    for unit, suffix in (1e9, "G"), (1e6, "M"):
        if abs(value) >= unit:
            return f"{value / unit:,.7g}{suffix}"
    return f"{value:,.7g}"


def _to_float_array(values: list[float | None]) -> Any:
    return np.array(values, dtype=float)


def _draw_line(axes: Axes, line: Line) -> Any:
    colour = COLOURS[line.colour % len(COLOURS)]
    has_markers = line.marked and len(line.x) <= 15
    [artist] = axes.plot(
        line.x,
        _to_float_array(line.y),
        color=colour,
        linestyle="--" if line.dashed else "-",
        marker=MARKERS[line.colour % len(MARKERS)] if has_markers and not line.faint else None,
        markersize=4,
        markerfacecolor="white" if line.dashed else colour,
    )
    if line.is_highlight:
        artist.set(marker="o", markersize=7, markeredgecolor="white", linestyle="none", zorder=3)
    if line.faint:
        artist.set(linewidth=0.7, alpha=0.3, zorder=1.8)
    if line.low and line.high:
        axes.vlines(
            line.x, _to_float_array(line.low), _to_float_array(line.high), colour, alpha=0.5, lw=2.5
        )
    return artist


def _set_log_y_scale(axes: Axes) -> None:
    """Use a log scale with plain tick labels, since the default labels require math text."""
    axes.set_yscale("log", nonpositive="mask")
    low, high = axes.get_ylim()
    if high > 4 * low:
        steps = (1,) if high > 300 * low else (1, 2, 5)
        axes.yaxis.set_major_locator(LogLocator(subs=steps, numticks=8))
    else:
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_locator(NullLocator())


def _draw_curves(axes: Axes, panel: Curves) -> None:
    handles = [_draw_line(axes, line) for line in panel.lines]
    max_length = MAX_SQUARE_LEGEND_LENGTH if panel.square else MAX_LABEL_LENGTH
    labels = shorten_labels([line.label for line in panel.lines], max_length)
    if panel.mark:
        handles.append(axes.axvline(panel.mark[0], color=GUIDE_COLOUR, linestyle=":"))
        labels.append(panel.mark[1])
    if panel.log_x:
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
        axes.xaxis.set_major_formatter("{x:g}")
    if panel.ticks:
        visible_ticks = panel.ticks[:: math.ceil(len(panel.ticks) / MAX_TICK_COUNT)]
        tick_labels = shorten_labels([label for _, label in visible_ticks], MAX_TICK_LENGTH)
        axes.set_xticks([x for x, _ in visible_ticks], tick_labels)
    elif not panel.log_x:
        is_integer_axis = not panel.square and all(
            x.is_integer() for line in panel.lines for x in line.x
        )
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=is_integer_axis, steps=[1, 2, 5, 10]))
    if panel.square:
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    if panel.square == "diagonal":
        axes.plot([0, 1], [0, 1], color=GUIDE_COLOUR, linestyle=":", zorder=1)
    if panel.log_y and any(y and y > 0 for line in panel.lines for y in line.y):
        _set_log_y_scale(axes)
    else:
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(_format_tick)
    axes.grid(axis="y")
    _set_axis_labels(axes, panel.x_label, panel.y_label)
    legend_entries = [
        (handle, label) for handle, label in zip(handles, labels, strict=True) if label
    ]
    if legend_entries:
        axes.legend(*zip(*legend_entries[:12], strict=True))


def _draw_scatter(axes: Axes, panel: Scatter) -> None:
    size, alpha = (8, 0.7) if len(panel.x) < 300 else (5.5, 0.45)
    axes.plot(panel.x, panel.y, ".", color=COLOURS[0], markersize=size, alpha=alpha, mew=0)
    x_range = np.array([min(panel.x), max(panel.x)])
    axes.plot(x_range, panel.slope * x_range, color=COLOURS[1], linestyle="--")
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(_format_tick)
    _set_axis_labels(axes, panel.x_label, panel.y_label)


def _draw_bars(axes: Axes, panel: Bars) -> None:
    y_centres, thickness = np.arange(len(panel.labels)), 0.8 / len(panel.series)
    lows, highs = np.array(panel.intervals or [(None, None)], dtype=float).T
    names = shorten_labels(list(panel.series), MAX_SERIES_LENGTH)
    for index, (name, values) in enumerate(zip(names, panel.series.values(), strict=True)):
        offset = (index + 0.5) * thickness - 0.4
        lengths = np.nan_to_num(_to_float_array(values))
        axes.barh(
            y_centres + offset, lengths, thickness, color=COLOURS[index % len(COLOURS)], label=name
        )
        label_xs = np.fmax(lengths, highs).clip(panel.mark[0] if panel.mark else 0)
        for y, value, label_x in zip(y_centres + offset, values, label_xs, strict=True):
            text = "no value" if value is None else _format_bar_value(value)
            axes.text(label_x, y, f"\N{NO-BREAK SPACE}{text}", va="center", size=8)
    axes.set_yticks(y_centres, wrap_labels(panel.labels))
    axes.set_ylim(len(y_centres) - 0.5, -0.5 - panel.legend_row_count)
    all_values = [value or 0 for values in panel.series.values() for value in values]
    if panel.intervals:
        axes.hlines(y_centres, lows, highs, "black", lw=1)
    if panel.mark:
        mark = axes.axvline(panel.mark[0], color=GUIDE_COLOUR, linestyle=":")
        axes.legend([mark], [panel.mark[1]], loc="lower left", bbox_to_anchor=(0, 0.98))
        all_values.append(panel.mark[0])
    low = min(0, *all_values, *np.nan_to_num(lows))
    high = max(0, *all_values, *np.nan_to_num(highs))
    # Reserve space for the value labels to the right of the bars.
    axes.set_xlim(1.05 * low, high + 0.24 * (high - low) or 1)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(_format_tick)
    _set_axis_labels(axes, panel.x_label, "")
    box = measure_panel(panel)
    axes.text(
        (0.15 - box.left) / box.width,
        1 + 0.08 / box.height,
        panel.y_label,
        transform=axes.transAxes,
        weight="bold",
    )
    if panel.legend_row_count:
        axes.legend(loc="upper left", ncols=len(panel.series), columnspacing=0.8, handlelength=1)
    elif len(panel.series) > 1:
        axes.legend(loc="lower left", bbox_to_anchor=(0, 0.98), ncols=len(panel.series))


def _draw_matrix(axes: Axes, panel: Matrix) -> None:
    counts = np.array(panel.counts)
    row_totals = counts.sum(axis=1, keepdims=True)
    row_fractions = counts / np.where(row_totals > 0, row_totals, 1)
    axes.imshow(row_fractions, cmap="Blues", vmin=0, vmax=1, interpolation="none", aspect="auto")
    if len(counts) <= 35:
        for row, column in zip(*np.nonzero(counts), strict=True):
            colour = "white" if row_fractions[row, column] > 0.55 else "black"
            count = counts[row, column]
            text = format_number(count) if counts.dtype.kind == "f" else str(count)
            axes.text(column, row, text, ha="center", va="center", size=8, color=colour)
    labels = shorten_labels(panel.labels)
    rotation_options: Any = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(
        range(len(labels)), labels, **rotation_options if max(map(len, labels)) > 2 else {}
    )
    axes.set_yticks(range(len(labels)), labels)
    left, bottom, _, _ = measure_panel(panel)
    _set_axis_labels(axes, "predicted class", "true class", left - 0.3, bottom - 0.3)
    axes.set_title(truncate_text(panel.title, 60), size=9, y=1)


def _draw_gallery(axes: Axes, panel: Gallery) -> None:
    all_lines = [line for caption in panel.captions for line in caption.splitlines()]
    shortened = dict(zip(all_lines, shorten_labels(all_lines, MAX_CAPTION_LENGTH), strict=True))
    for index, (image, caption) in enumerate(zip(panel.images, panel.captions, strict=True)):
        y, x = divmod(index, panel.column_count)
        pixels = np.array(
            Image.open(io.BytesIO(base64.b64decode(image))) if isinstance(image, str) else image
        )
        # The image keeps its proportions within a box of 0.9 by 0.7 cells.
        height = min(0.7, 0.9 * pixels.shape[0] / pixels.shape[1])
        width = height * pixels.shape[1] / pixels.shape[0]
        extent = x + (1 - width) / 2, x + (1 + width) / 2, y + 0.7, y + 0.7 - height
        axes.imshow(pixels, "gray", vmin=0, vmax=255, extent=extent, interpolation="none")
        lines = "\n".join(shortened[line] for line in caption.splitlines())
        axes.text(x + 0.5, y + 0.73, lines, ha="center", va="top", size=8)
    axes.set(xlim=(0, panel.column_count), ylim=(y + 1, 0))
    axes.set_axis_off()
