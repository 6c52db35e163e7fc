"""The tables and plots of a study or an evaluation, and their files."""

import json
from dataclasses import dataclass, field

from heldout_core.plotting.plots import Plot
from heldout_core.plotting.rendering import LAYOUT_VERSION, render_plot
from heldout_core.plotting.tables import to_csv
from heldout_core.schema import Row

MEDIA_TYPES = {
    "csv": "text/csv; charset=utf-8",
    "json": "application/json",
    "png": "image/png",
    "svg": "image/svg+xml",
}
LABEL_COLUMN_BY_ID_COLUMN = {"model_id": "model", "first": "first_model", "second": "second_model"}


@dataclass
class Artifacts:
    """Keyed by file name without the extension."""

    tables: dict[str, list[Row]] = field(default_factory=dict)
    plots: dict[str, Plot] = field(default_factory=dict)
    model_labels: dict[str, str] = field(default_factory=dict)
    """By model id. A CSV file has a model's label after its id."""

    def list_names(self) -> list[str]:
        """Return the file names that users can download."""
        return [f"{stem}.{extension}" for stem in self.tables for extension in ("csv", "json")] + [
            f"{stem}.{extension}" for stem in self.plots for extension in ("svg", "png")
        ]

    def render_files(self) -> dict[str, bytes]:
        """Return the files to store. A PNG is stored as plot data, and rendered on request."""
        files = {}
        for stem, rows in self.tables.items():
            files[f"{stem}.csv"] = to_csv([self._add_model_labels(row) for row in rows])
            files[f"{stem}.json"] = json.dumps(rows, allow_nan=False).encode()
        for stem, plot in self.plots.items():
            files[f"{stem}.svg"] = render_plot(plot, "svg")
            stored_plot = plot.model_copy(update={"layout_version": LAYOUT_VERSION})
            files[get_stored_name(f"{stem}.png")] = stored_plot.model_dump_json().encode()
        return files

    def _add_model_labels(self, row: Row) -> Row:
        labelled_row = {}
        for column, value in row.items():
            labelled_row[column] = value
            if column in LABEL_COLUMN_BY_ID_COLUMN and value in self.model_labels:
                labelled_row[LABEL_COLUMN_BY_ID_COLUMN[column]] = self.model_labels[value]
        return labelled_row


def get_stored_name(name: str) -> str:
    return f"{name}.json" if name.endswith(".png") else name


def render_content(name: str, stored_content: bytes) -> bytes:
    return (
        render_plot(Plot.model_validate_json(stored_content), "png")
        if name.endswith(".png")
        else stored_content
    )
