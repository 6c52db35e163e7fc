"""Stored plots for the HTML report, cropped into panels that wrap on a narrow screen."""

import base64
import hashlib
from dataclasses import dataclass
from functools import lru_cache

from heldout_core.plotting.layout import Layout
from heldout_core.plotting.plots import Gallery, Plot
from heldout_core.plotting.rendering import LAYOUT_VERSION, render_plot
from heldout_core.report.schema import Section
from heldout_core.store.files import FileStore
from heldout_core.studies.learning_curve import remove_forecast_line

MAX_CACHED_PLOTS = 32


@dataclass(frozen=True)
class Figure:
    key: str
    title: str
    source: str
    layout: Layout
    is_detail: bool
    has_images: bool
    """The dark theme inverts the colours of plots, but not of images."""


def load_figures(files: FileStore, run_id: str, section: Section) -> list[Figure]:
    return [
        _load_figure(files, run_id, section, name)
        for name in (*section.plots, *section.detail_plots)
    ]


def _load_figure(files: FileStore, run_id: str, section: Section, name: str) -> Figure:
    plot = stored_plot = files.load_plot(run_id, name.removesuffix(".svg"))
    if section.omits_forecast:
        # The plot was stored before the run's best model was known.
        plot = remove_forecast_line(plot)
    if plot is stored_plot and plot.layout_version == LAYOUT_VERSION:
        svg = files.load_artifact(run_id, name)
    else:
        svg = _render_svg(plot.model_dump_json())
    return Figure(
        key=f"plot-{hashlib.sha256(name.encode()).hexdigest()[:12]}",
        title=plot.title,
        # Embedded as an image, an SVG cannot run scripts or conflict with the page's styles.
        source=f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}",
        layout=Layout.from_plot(plot),
        is_detail=name in section.detail_plots,
        has_images=any(isinstance(panel, Gallery) for panel in plot.panels),
    )


@lru_cache(maxsize=MAX_CACHED_PLOTS)
def _render_svg(plot_json: str) -> bytes:
    return render_plot(Plot.model_validate_json(plot_json), "svg")
