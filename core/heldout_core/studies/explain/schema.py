"""The summary of the `explain` study, and its texts and tables in the report."""

from collections.abc import Sequence

from pydantic import BaseModel, ConfigDict

from heldout_core.evaluation.metrics import Metric
from heldout_core.formatting import format_count, format_list
from heldout_core.schema import Row
from heldout_core.studies.explain.importance import ImportanceMetric
from heldout_core.studies.results import ResultModel, StudySummary

NAMED_GROUP_COUNT = 3
ERROR_LABELS = {"loss": "log loss", "rmse": "RMSE", "mae": "MAE"}


class FeatureImportance(ResultModel):
    column: str
    """A column of your table."""
    display_name: str
    """Its name in `display_names`, or else its own."""
    importance: float
    """The rise in `importance_metric` when it is permuted, together with `permuted_with`."""
    importance_low: float | None
    """The lower bound of its 95% interval."""
    importance_high: float | None
    """The upper bound of its 95% interval."""
    permuted_with: list[str]
    """The columns that can stand in for it. They share one importance."""
    row_count: int
    """The number of held-out rows that it was measured on."""


class SubsetScores(ResultModel):
    row_count: int
    """The number of held-out rows in it."""
    score: float | None
    """The summary's `metric` on those rows."""
    score_elsewhere: float | None
    """The summary's `metric` on all other held-out rows."""
    loss: float | None
    """The loss on its rows."""
    loss_elsewhere: float | None
    """The loss on all other held-out rows."""


class WeakSegment(SubsetScores):
    condition: str
    """The rule that selects its rows, in words."""
    columns: list[str]
    """The columns that the rule names."""


class GroupScore(ResultModel):
    column: str
    """A column in `group_by`."""
    display_name: str
    """Its name in `display_names`, or else its own."""
    value: str
    """A value or a range of values, `(missing)`, or `(other)` for the rarest of many values."""
    row_count: int
    """The number of held-out rows with that value."""
    score: float | None
    """The summary's `metric` on those rows."""
    score_low: float | None
    """The lower bound of its 95% interval."""
    score_high: float | None
    """The upper bound of its 95% interval."""
    loss: float | None
    """The loss on those rows."""


class LabelIssue(ResultModel):
    row: int
    """The row's number in your table, from 1, without the header."""
    file_name: str | None = None
    """Only for image files: the file's path in your zip or directory."""
    given_label: bool | int | float | str
    """Its label in your table."""
    predicted_label: bool | int | float | str
    """The likelier label, from a model that did not train on the row."""
    given_probability: float | None = None
    """Only for classes: the predicted probability of `given_label`."""
    predicted_probability: float | None = None
    """Only for classes: the predicted probability of `predicted_label`."""
    given_name: str | None = None
    """Only for classes: the name of `given_label` in `display_names`, or else the label."""
    predicted_name: str | None = None
    """Only for classes: the name of `predicted_label`."""


class DisplayRow(BaseModel):
    """A row of a report table, whose column names depend on the metric."""

    model_config = ConfigDict(extra="allow")


def _format_issue(issue: LabelIssue) -> Row:
    """Row numbers and classes are identifiers, so they are not formatted as quantities."""
    row = issue.model_dump(exclude={"given_name", "predicted_name"}) | {"row": str(issue.row)}
    if issue.file_name is None:
        row.pop("file_name", None)
    if issue.given_name is None:
        return row
    return row | {"given_label": issue.given_name, "predicted_label": issue.predicted_name}


class ExplainSummary(StudySummary):
    metric: Metric
    """The metric of each `score`: the run's, but accuracy for the loss and RMSE for R²."""
    importance_metric: ImportanceMetric
    """The error whose rise is a column's importance."""
    checked_rows: int
    """The number of rows with a held-out prediction, which all results refer to."""
    beats_baseline: bool
    """Whether the loss on those rows is clearly below that of a constant prediction."""
    feature_importances: list[FeatureImportance]
    """The largest first."""
    segments: list[WeakSegment]
    """The confirmed weak segments, the largest total excess loss first."""
    group_scores: list[GroupScore]
    """The scores for each value of each column in `group_by`."""
    label_issue_count: int
    """The number of rows whose label is probably wrong."""
    label_issues: list[LabelIssue]
    """Up to 1,000 of those rows, the most suspect first."""
    notes: list[str]
    """Which rows and columns were checked, if not all."""

    @property
    def is_row_table_shown(self) -> bool:
        return False

    def list_texts(self) -> list[str]:
        if not self.checked_rows:
            return []
        if not self.feature_importances:
            return [self.describe_label_issues()]
        return [self.describe_importances(), self.describe_segments(), self.describe_label_issues()]

    def list_notes(self) -> list[str]:
        return self.notes

    def get_tables(self) -> dict[str, Sequence[BaseModel]]:
        rise = f"rise_in_{self.importance_metric}"
        tables: dict[str, list[Row]] = {
            "feature_importances": [
                {
                    "column": self._format_group(row),
                    rise: row.importance,
                    f"{rise}_low": row.importance_low,
                    f"{rise}_high": row.importance_high,
                }
                for row in self._list_groups()
            ],
            "segments": [self._format_segment(segment) for segment in self.segments],
            "group_scores": [
                {"column": row.display_name, "value": row.value, "rows": row.row_count}
                | {
                    self.metric: row.score,
                    f"{self.metric}_low": row.score_low,
                    f"{self.metric}_high": row.score_high,
                }
                for row in self.group_scores
            ],
            "label_issues": [*map(_format_issue, self.label_issues)],
        }
        return {name: [DisplayRow(**row) for row in rows] for name, rows in tables.items()}

    def _list_groups(self) -> list[FeatureImportance]:
        """Return the first row of each group of columns that were permuted together."""
        groups: dict[frozenset[str], FeatureImportance] = {}
        for row in self.feature_importances:
            groups.setdefault(frozenset([row.column, *row.permuted_with]), row)
        return list(groups.values())

    def _format_segment(self, segment: WeakSegment) -> Row:
        row = {"condition": segment.condition, "rows": segment.row_count}
        row |= {self.metric: segment.score, f"other_rows'_{self.metric}": segment.score_elsewhere}
        if self.importance_metric == "loss":
            row |= {"loss": segment.loss, "other_rows'_loss": segment.loss_elsewhere}
        return row

    def describe_importances(self) -> str:
        if not self.beats_baseline:
            return "The model is not clearly better than a constant, so importances may be chance."
        groups = [row for row in self._list_groups() if (row.importance_low or 0) > 0]
        if not groups:
            return "No column is clearly important: permuting any one leaves the error as it is."
        names = "; ".join(map(self._format_group, groups[:NAMED_GROUP_COUNT]))
        return f"The model relies most on: {names}."

    def describe_segments(self) -> str:
        if not self.segments:
            return "No segment of the rows has a confirmed higher error."
        rows = format_count(self.segments[0].row_count, "row")
        return f"The model does worse where {self.segments[0].condition} ({rows})."

    def describe_label_issues(self) -> str:
        if self.label_issue_count:
            first_name = self.label_issues[0].file_name or f"row {self.label_issues[0].row}"
            return (
                f"Labels that may be wrong: {self.label_issue_count:,} of {self.checked_rows:,} "
                f"rows. Check them at their source, starting with {first_name}."
            )
        if not self.beats_baseline:
            return "The model is too weak to tell whether any label is wrong."
        return f"The model singles out no label among {self.checked_rows:,} rows as wrong."

    def _format_group(self, row: FeatureImportance) -> str:
        if not row.permuted_with:
            return row.display_name
        names = {other.column: other.display_name for other in self.feature_importances}
        others = format_list([names[column] for column in row.permuted_with], 4)
        return f"{row.display_name} (with {others})"
