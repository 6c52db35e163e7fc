"""Base classes of request, response and stored models."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

from heldout_core.errors import suggest_choice

Row = dict[str, Any]
Seed = Annotated[int, Field(ge=0, lt=2**32)]


class Spec(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_fields(cls, data: Any) -> Any:
        if isinstance(data, dict):
            for name in data:
                if name not in cls.model_fields:
                    raise UnknownField(name, suggest_choice(name, cls.model_fields))
        return data


class UnknownField(ValueError):
    def __init__(self, name: str, suggestion: str) -> None:
        super().__init__(f"There is no such field. {suggestion}")
        self.name = name


class StoredModel(BaseModel):
    """Rejects unknown keys, so that a renamed field cannot silently load as its default."""

    model_config = ConfigDict(extra="forbid")


class ResponseModel(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True, from_attributes=True)


class Finding(ResponseModel):
    """A property of the data that the run acted on, or that needs your decision."""

    code: str
    """A stable name for this kind of finding."""
    columns: list[str] = []
    """The columns that it concerns."""
    message: str
    """What was found, and what to do about it."""
    spec: Row | None = None
    """The run's spec with the suggested change, where only you can decide on it."""
    cv_metric: str | None = None
    """The metric of the scores below, which are a quick model's on folds of the unsealed rows."""
    shuffled_cv_score: float | None = None
    """The score on shuffled folds, if an experiment backs the split."""
    blocked_cv_score: float | None = None
    """The score on folds that keep related rows together."""
    cv_score_without_columns: float | None = None
    """The score without the `columns` through which the target leaks."""
