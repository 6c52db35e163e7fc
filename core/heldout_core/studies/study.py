"""The interface of a study kind. `kinds.py` registers the kinds."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from types import GenericAlias
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import Field, create_model, model_validator

from heldout_core.arrays import Floats, Ints, Values
from heldout_core.data.feature_schema import FeatureSchema
from heldout_core.data.rows import UnsealedRows
from heldout_core.evaluation.metrics import (
    compute_row_scores,
    divide_or_nan,
)
from heldout_core.fitting.fit import Fit, FitResult
from heldout_core.fitting.prediction_requests import PredictionRequest
from heldout_core.fitting.predictions import FitStore, Predictions
from heldout_core.fitting.predictor import Predictor
from heldout_core.models.base import ModelSpec
from heldout_core.models.external.spec import ExternalSpec
from heldout_core.plotting.artifacts import Artifacts
from heldout_core.schema import Row, Spec
from heldout_core.studies.best_model import BEST, list_model_choices, uses_best
from heldout_core.studies.context import StudyContext
from heldout_core.studies.results import ResultRow, StudyResult, StudyRow, StudySummary

FitResults = Mapping[str, FitResult]
"""The finished fits of a run, by key."""


@dataclass(frozen=True)
class StudyInputs:
    """The inputs of `StudySpec.summarize`."""

    fit_results: FitResults
    store: FitStore
    spec: Row
    """The run's spec, from which a study can derive the spec of a follow-up run."""

    @property
    def rows(self) -> UnsealedRows:
        return self.store.rows

    @property
    def feature_schema(self) -> FeatureSchema:
        return self.rows.feature_schema

    def load_predictor(self, fit: Fit) -> Predictor:
        return self.store.load_predictor(fit)

    def predict_values(self, fits: Sequence[Fit], values: Values) -> Iterator[Floats]:
        """Yield the outputs for synthetic rows of each of `fits`, which have one family."""
        if fits[0].model.is_external:
            requests = [PredictionRequest.for_values(fit, values) for fit in fits]
            return iter(self.store.load_requested_outputs(requests))
        return (self.load_predictor(fit).predict(values) for fit in fits)

    def predict_scored_rows(self, fits: Sequence[Fit], indices: Ints) -> Iterator[Floats]:
        """Yield each fit's outputs for `indices`, which are among its scored rows."""
        for fit in fits:
            if fit.model.is_external:
                predictions = self.get_predictions(fit)
                order = np.argsort(predictions.indices)
                yield predictions.outputs[order[predictions.indices[order].searchsorted(indices)]]
            else:
                yield self.load_predictor(fit).predict(self.rows.values[indices])

    def get_predictions(self, fit: Fit) -> Predictions:
        return self.store.load_predictions(fit)

    def compute_row_scores(self, fits: Iterable[Fit], metrics: Sequence[str]) -> Floats:
        """Return the mean score over `fits`, shape (metrics, unsealed rows); NaN if unscored."""
        sums, counts = np.zeros((2, len(metrics), len(self.rows.labels)))
        for predictions in map(self.get_predictions, fits):
            sums[:, predictions.indices] += [
                compute_row_scores(predictions.outputs, predictions.labels, metric)
                for metric in metrics
            ]
            counts[:, predictions.indices] += 1
        return divide_or_nan(sums, counts)


@dataclass
class StudyOutput:
    result: StudyResult
    artifacts: Artifacts


class StudySpec(Spec):
    name: str = Field(default="", min_length=1, max_length=80)
    """Names the study's results and files. By default, its kind."""
    kind: str

    guide: ClassVar[str] = ""
    """A line for the report on how to read the results."""
    row_type: ClassVar[type[StudyRow]] = ResultRow
    summary_type: ClassVar[type[StudySummary]] = StudySummary

    @model_validator(mode="before")
    @classmethod
    def _set_default_name(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return {"name": cls.model_fields["kind"].default} | data
        return data

    @property
    def slug(self) -> str:
        """The name as it appears in file names."""
        return re.sub(r"[^\w-]+", "-", self.name).strip("-")[:50] or self.kind

    @property
    def uses_best(self) -> bool:
        return uses_best(dict(self))

    def list_external_models(self) -> list[ExternalSpec]:
        return [
            model for model in list_model_choices(dict(self)) if isinstance(model, ExternalSpec)
        ]

    def accepts_best(self, model: ModelSpec) -> bool:
        """Whether `"best"` may stand for `model` in this study."""
        return True

    def resolve_unset_fields(self, context: StudyContext) -> Self:
        """Fill in the defaults that depend on `model_fields_set`, which a stored spec loses."""
        return self

    def bind_best(self, model: ModelSpec) -> Self:
        """Return a copy with `model` in place of `"best"`."""
        if models := getattr(self, "models", None):
            bound_models = {name: model if item == BEST else item for name, item in models.items()}
            return self.model_copy(update={"models": bound_models})
        return self.model_copy(update={"model": model})

    def build_result(
        self, rows: list[Row], summary: StudySummary, fit_rows: list[Row] | None
    ) -> StudyResult:
        fields = {"kind": self.kind, "rows": rows, "summary": summary, "fits": fit_rows}
        return make_result_type(type(self)).model_validate(fields)

    def plan_later_fits(self, context: StudyContext) -> list[Fit]:
        """Return the fits that `plan` may return later, so that submission can check them."""
        return []

    @abstractmethod
    def resolve_defaults(self, context: StudyContext) -> Self:
        """Fill in data-dependent defaults. Raise `InvalidInput` if the study cannot run."""

    @abstractmethod
    def plan(self, context: StudyContext, fit_results: FitResults) -> list[Fit]:
        """Return the next fits, given the finished ones. An empty list ends the study."""

    @abstractmethod
    def summarize(self, context: StudyContext, inputs: StudyInputs) -> StudyOutput: ...


@cache
def make_result_type(study_type: type[StudySpec]) -> type[StudyResult]:
    """Create the `StudyResult` subclass with the `kind`, rows and summary of `study_type`."""
    kind = study_type.model_fields["kind"].default
    annotations: dict[str, Any] = {
        "kind": study_type.model_fields["kind"].annotation,
        "rows": GenericAlias(list, study_type.row_type),
        "summary": study_type.summary_type,
    }
    fields: dict[str, Any] = {
        name: (annotation, Field(description=StudyResult.model_fields[name].description))
        for name, annotation in annotations.items()
    }
    return create_model(
        f"{study_type.__name__}Result",
        __base__=StudyResult,
        __doc__=f"The result of a `{kind}` study.",
        **fields,
    )
