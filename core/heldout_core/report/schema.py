"""The digest: the text and tables that both the HTML report and the terminal show."""

from typing import Literal

from heldout_core.schema import Finding, ResponseModel, Row


class Statement(ResponseModel):
    topic: Literal["warning", "state", "best", "trust", "diagnosis", "test", "threshold", "result"]
    """The statement's topic."""
    text: str
    """Plain sentences."""


class Cell(ResponseModel):
    text: str
    """The value, rounded for reading."""
    interval: str | None = None
    """Its 95% interval."""


class Grid(ResponseModel):
    title: str
    """Empty for a study's main table."""
    headers: list[str]
    """The columns' names."""
    numeric: list[bool]
    """Whether each column holds numbers."""
    rows: list[list[Cell]]
    """The cells, row by row."""
    best: int | None = None
    """The index of the best row."""
    best_label: str = "best here"
    """Why that row is marked."""
    rows_left_out: int = 0
    """The number of rows that only the CSV file has."""
    file: str | None = None
    """The name of that file among the run's artifacts."""
    name: str = ""
    """For a table of a study's summary: the summary's field."""
    is_detail: bool = False
    """Whether the report folds it away."""


class Entry(ResponseModel):
    text: str
    """A finding or a remedy, in plain sentences."""
    is_warning: bool = False
    """Whether the scores may be too good because of it."""
    spec: Row | None = None
    """The spec of the run with the change that it suggests."""


class KeyScore(ResponseModel):
    name: str
    """The metric, and the rows that it was measured on."""
    value: Cell
    """The score of the model that the verdict is about."""
    reference: str | None
    """The trivial answer and its score on the same rows."""


class Section(ResponseModel):
    id: str
    """Unique in the report, where it is the section's anchor."""
    title: str
    """The study's name, or the section's."""
    kind: str
    """The study's kind, or else the same as `id`."""
    done: bool = True
    """False while there is nothing to show."""
    how_to_read: str = ""
    """A line on how to interpret the section."""
    headline: str = ""
    """For a section of the outline: its content in a few sentences, as the terminal shows it."""
    texts: list[str] = []
    """What the study concludes."""
    entries: list[Entry] = []
    """The findings or the remedies, the most important first."""
    plots: list[str] = []
    """The SVG artifacts that it shows. Each is shown in one section only."""
    detail_plots: list[str] = []
    """The SVG artifacts that it folds away."""
    tables: list[Grid] = []
    """The main columns. The run's results have all."""
    notes: list[str] = []
    """Caveats about the results."""
    artifacts: list[str] = []
    """The names of its plots and tables among the run's artifacts."""
    omits_forecast: bool = False
    """Whether the report draws this learning curve without its forecast, as a diagnosis has one."""
    is_detail: bool = False
    """Whether the report folds the whole section away."""


class Leader(ResponseModel):
    model_id: str
    """The model's id."""
    family: str
    """Its family."""
    label: str
    """Its short name."""
    is_own_model: bool
    """Whether it is the user's estimator as given, which leads whatever its score."""


class Digest(ResponseModel):
    title: str
    """The run's name, or else its data set's."""
    about: str
    """The task and the split, in a line."""
    verdict: list[Statement]
    """The run's conclusions, with the most important first."""
    key_scores: list[KeyScore]
    """The scores that the verdict leads with."""
    outline: list[Section]
    """What follows the verdict, in reading order: `data`, `ranking`, `drivers`, `failures`,
    `advice` and `test`. A section for which no study has a result is left out."""
    verdict_tables: list[Grid]
    """The scores that the verdict states. Those of remedies are in the diagnosis's section."""
    leaders: list[Leader]
    """The best model of each family on the validation rows, the best of all first.

    The user's own estimator as given comes before them.
    """
    findings: list[Finding]
    """The findings about the data."""
    data: Section
    """An overview of the training rows."""
    studies: list[Section]
    """One for each study, in the spec's order."""
    test: Section
    """The test evaluation; not `done` while the test rows are sealed."""
    earlier_looks: Grid
    """Other runs' test evaluations of this table, up to this run's own."""
    provenance: dict[str, str]
    """With the spec, what is needed to repeat the run: data hash, versions and hardware."""
