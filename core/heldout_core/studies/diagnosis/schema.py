"""The summary of a diagnosis."""

from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from heldout_core.schema import ResponseModel, Row
from heldout_core.studies.results import ResultModel, Scalar, SelectionSummary

ErrorSource = Literal["high_bias", "high_variance"]
DiagnosisCode = Literal["high_bias", "high_variance", "near_limit", "inconclusive", "no_signal"]


class Remedy(ResultModel):
    """One change to the diagnosed model, and its effect. Its scores are additional properties."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Scalar] = Field(init=False)

    remedy: str
    """The kind of change, such as `more_data` or `less_capacity`."""
    action: str
    """The change, in words."""
    treats: ErrorSource
    """The source of error that the change reduces."""
    gain: float
    """The improvement in the run's metric."""
    gain_low: float | None
    """The lower end of its 95% interval; null if the interval is unbounded."""
    gain_high: float | None
    """The upper end of its 95% interval; null if the interval is unbounded."""
    validation_loss: float | None = None
    """The validation loss with the remedy. Results of earlier releases may lack it."""
    is_extrapolated: bool = False
    """Whether the gain is that of twice the rows, as extrapolated from fits on fewer rows."""
    spec: Row
    """The spec of the run that applies the change."""


class RemedyRow(ResultModel):
    """A line of the report's tables of remedies."""

    model_config = ConfigDict(extra="allow")


class Decision(ResultModel):
    """The held-out scores at the decision threshold that the run's rule chooses."""

    threshold: float
    """The minimum probability at which a row is predicted positive."""
    recall: float | None
    """The fraction of the positive rows that are found."""
    precision: float | None
    """The fraction of the predicted positives that are right."""


class WeakClass(ResponseModel):
    """A class on which the diagnosed model has a low F1 score."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    class_name: str = Field(alias="class")
    """The class label."""
    rows: int
    """The number of scored rows of this class."""
    train_f1: float
    """Its F1 score on the training rows."""
    validation_f1: float
    """Its F1 score on the scored rows."""
    poor: Literal["in training too", "only on unseen rows"]
    """Where its F1 score is low."""


class DiagnosisSummary(SelectionSummary):
    diagnosis: DiagnosisCode
    """What limits the diagnosed model."""
    threshold: float | None
    """The minimum gain that counts; null if the diagnosed model failed."""
    remedies: list[Remedy]
    """The changes that clearly beat the diagnosed model, with the largest gain first."""
    rejected_remedies: list[Remedy] = []
    """The changes that were tried without a clear gain."""
    weak_classes: list[WeakClass]
    """The classes with low F1 scores, with the lowest first."""
    not_tried: list[str]
    """The actions that failed, exceeded the cost limits or would change nothing."""
    model_id: str | None = None
    """The diagnosed model. Results of earlier releases may lack it."""
    validation_loss: float | None = None
    """The diagnosed model's loss. Results of earlier releases may lack it."""
    score_column: str | None = None
    """The key in `scores` and in each remedy that states the run's metric in the target's units."""
    scored_rows: int | None = None
    """The number of held-out rows that the scores refer to."""
    scores: dict[str, float | None] = {}
    """The diagnosed model's scores."""
    baseline_scores: dict[str, float | None] = {}
    """The scores of the best constant prediction on the same rows."""
    decision: Decision | None = None
    """Only for two classes, if the positive one is rare or the run has a `threshold`."""
    text: str
    """The diagnosis, in a few sentences."""

    @property
    def is_row_table_shown(self) -> bool:
        # The remedies summarize the rows, which remain available as a CSV file.
        return not self.remedies and not self.rejected_remedies

    def list_texts(self) -> list[str]:
        return [self.text]

    def list_notes(self) -> list[str]:
        if not self.not_tried:
            return []
        actions = "; ".join(self.not_tried)
        return [f"Too slow, failed or without effect, and so not measured: {actions}."]

    def get_tables(self) -> dict[str, Sequence[BaseModel]]:
        if self.score_column is None:
            return {"remedies": self.remedies, "weak_classes": self.weak_classes}
        return {
            "remedies": self._build_rows(self.remedies),
            "rejected_remedies": self._build_rows(self.rejected_remedies),
            "weak_classes": self.weak_classes,
        }

    def _build_rows(self, remedies: list[Remedy]) -> list[RemedyRow]:
        """Show scores instead of gains, since the gain of a regression's loss is squared."""
        hidden_fields = {"remedy", "gain", "gain_low", "gain_high", "is_extrapolated", "spec"}
        rows = [remedy.model_dump(exclude=hidden_fields) for remedy in remedies]
        if not rows:
            return []
        unchanged: Row = {name: self.scores.get(name) for name in rows[0]}
        unchanged["action"] = "the model as it is"
        return [RemedyRow.model_validate(row) for row in (unchanged, *rows)]
