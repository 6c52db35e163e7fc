"""Base types of study results. Each study kind defines its subclasses next to its spec."""

from collections.abc import Sequence
from typing import Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from heldout_core.evaluation.metrics import Metric
from heldout_core.schema import ResponseModel

FitState = Literal["fitted", "diverged", "failed"]
Scalar = bool | int | float | str | None


class ResultModel(ResponseModel):
    """Serializes exactly the keys that it was constructed with, in their original order.

    Key order is the column order of CSV files and report tables, and an optional key that a stored
    result lacks must stay absent.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", from_attributes=False)

    _key_order: tuple[str, ...] = PrivateAttr(default=())

    @model_validator(mode="wrap")
    @classmethod
    def _record_key_order(cls, data: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        model = handler(data)
        if isinstance(data, dict):
            model._key_order = tuple(data)
        return model

    # A return annotation would replace the model's fields in the OpenAPI document.
    @model_serializer(mode="wrap")
    def _apply_key_order(self, handler: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        values = handler(self)
        return {key: values[key] for key in self._key_order if key in values}


class StudyRow(ResultModel):
    """The columns that the rows of every study kind have."""

    train_size: int | None
    """The number of training rows, including those set aside for early stopping."""
    error: str | None
    """Why a fit diverged or failed."""


class EstimatorWeight(ResultModel):
    model_id: str
    """The estimator's own model."""
    family: str
    """Its family."""
    label: str
    """Its main settings, in words."""
    weight: float
    """Its fraction of the ensemble's prediction."""


class ResultRow(StudyRow):
    """One model's scores. Its settings and the task's other metrics are additional properties."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Scalar] = Field(init=False)

    model_id: str
    """The model's id. If the row averages several fits, the id of the first."""
    family: str
    """The model's family."""
    state: FitState
    """`fitted` only if every fit of the row succeeded."""
    parameters: int | None
    """The number of fitted parameters; for trees, the number of leaves."""
    train_loss: float | None
    """The loss on the training rows."""
    validation_loss: float | None
    """The loss on the validation rows, or on the held-out folds."""
    estimators: list[EstimatorWeight] | None = None
    """Only for an ensemble: the models that it averages, the largest weight first."""


class StudySummary(ResultModel):
    """A study's conclusions. Subclasses override the methods to add content to the report."""

    best: ResultRow | None
    """The best row, or null if no row is eligible."""
    model_id: str | None = None
    """Only if the study's model is `best`: the model that this stands for."""

    @property
    def is_row_table_shown(self) -> bool:
        return True

    def list_texts(self) -> list[str]:
        return []

    def list_notes(self) -> list[str]:
        return []

    def get_tables(self) -> dict[str, Sequence[BaseModel]]:
        """Return the summary's tables by field name."""
        return {}


class SelectionSummary(StudySummary):
    """The summary of a study that selects its best row by the run's metric."""

    metric: Metric
    """The validation metric that selects `best`. The loss breaks ties."""
    refit: ResultRow | None = None
    """Only with folds: the best settings, refitted and scored on the validation rows."""


class StudyResult(ResponseModel):
    """`make_result_type` derives a subclass for each study kind, with its row and summary types."""

    kind: str
    """The study's kind."""
    rows: Sequence[StudyRow]
    """One flat row for each candidate. With folds or repeats it holds their means."""
    summary: StudySummary
    """The study's conclusions."""
    fits: list[ResultRow] | None = None
    """With folds or repeats, a row for each single fit."""
