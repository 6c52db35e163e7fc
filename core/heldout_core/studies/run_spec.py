"""A run's spec, and the checks that need its data."""

import reprlib
from collections.abc import Callable, Container, Sequence
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from heldout_core import limits
from heldout_core.data.rows import UnsealedRows
from heldout_core.data.spec import DataSpec
from heldout_core.errors import InvalidInput
from heldout_core.evaluation.metrics import Metric, list_metrics
from heldout_core.evaluation.thresholds import ThresholdRule
from heldout_core.fitting.fit import Fit
from heldout_core.models.external.spec import ExternalSpec
from heldout_core.models.families import FAMILIES
from heldout_core.schema import Finding, Seed
from heldout_core.studies.context import StudyContext
from heldout_core.studies.fit_limits import check_fit, check_run_totals
from heldout_core.studies.kinds import STUDY_TYPES, Study
from heldout_core.studies.own_model import CategoricalDtype
from heldout_core.studies.standard import build_own_model_studies, build_standard_studies
from heldout_core.studies.standard_budget import reduce_studies
from heldout_core.studies.train import Train

KINDS_WITH_MODEL = [
    study_type.model_fields["kind"].default
    for study_type in STUDY_TYPES
    if "model" in study_type.model_fields
]
TOO_DEEP = f"A spec may nest {limits.SPEC_DEPTH} levels deep. Reduce its nesting depth."


class RunSpec(DataSpec):
    """A data set, a split and the studies to run on its unsealed rows."""

    name: str | None = Field(default=None, max_length=200)
    """Your name for the run."""
    metric: Metric = "loss"
    """The validation score by which best settings and the champion are chosen."""
    threshold: ThresholdRule | None = None
    """For two classes. By default the best F1 if the positive class is rare, else 0.5."""
    seed: Seed = 42
    """The random seed of subsets, folds and initial weights."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where networks train. `auto` uses a GPU worker if one is alive and the work gains from it."""
    mode: Literal["fast", "full"] = "fast"
    """The size of the default grids and budgets."""
    model: ExternalSpec | None = None
    """Your own estimator: the subject of the standard studies, and each study's default `model`."""
    column_dtypes: dict[str, str | CategoricalDtype] | None = None
    """The pandas dtypes that the Python client restores for an estimator, unless `float64`."""
    column_labels: dict[str, str | int] | None = None
    """The labels that it restores, by column name: integers, and those with outer spaces."""
    studies: list[Study] | None = Field(default=None, min_length=1, max_length=limits.STUDIES)
    """By default, a standard set that suits the size of the data."""

    @model_validator(mode="before")
    @classmethod
    def _check_nesting(cls, data: Any) -> Any:
        """Traverse `data` breadth-first, checking its depth and its strings."""
        nodes = [data]
        for _ in range(limits.SPEC_DEPTH + 1):
            children: list[Any] = []
            for node in nodes:
                # PostgreSQL could store a NUL, but could then no longer filter runs by their specs.
                if isinstance(node, str) and "\0" in node:
                    raise ValueError(
                        f"The string {reprlib.repr(node)} has a NUL character. Remove it."
                    )
                if isinstance(node, dict):
                    children += [*node, *node.values()]
                elif isinstance(node, list):
                    children += node
            if not children:
                return data
            nodes = children
        raise ValueError(TOO_DEEP)

    @model_validator(mode="before")
    @classmethod
    def _apply_default_model(cls, data: Any) -> Any:
        if not (
            isinstance(data, dict) and data.get("model") and isinstance(data.get("studies"), list)
        ):
            return data
        studies = [
            {"model": data["model"]} | study
            if isinstance(study, dict) and study.get("kind") in KINDS_WITH_MODEL
            else study
            for study in data["studies"]
        ]
        return data | {"studies": studies}

    @property
    def keeps_constant_columns(self) -> bool:
        """They do no harm, and the user's estimator may name or count them."""
        return bool(self.list_external_models())

    def list_external_models(self) -> list[ExternalSpec]:
        models = [model for study in self.studies or () for model in study.list_external_models()]
        return [self.model, *models] if self.model else models

    def resolve_metric(self, rows: UnsealedRows) -> Self:
        """The default metric requires probabilities, which an estimator may lack."""
        has_probabilities = all(model.has_probabilities for model in self.list_external_models())
        if (
            has_probabilities
            or not rows.feature_schema.classes
            or "metric" in self.model_fields_set
        ):
            return self
        return self.model_copy(update={"metric": "f1" if rows.is_imbalanced else "accuracy"})

    def resolve_defaults(
        self, context: StudyContext, on_finding: Callable[[Finding], None] = lambda finding: None
    ) -> Self:
        """Fill in every default. Raise `InvalidInput` if the spec cannot run on this data."""
        if self.metric not in (metrics := list_metrics(context.class_count)):
            task = "classification" if context.class_count else "regression"
            raise InvalidInput(
                f"metric={self.metric!r} is undefined for task={task!r}. "
                f"Choose from: {', '.join(metrics)}.",
                "metric",
            )
        if self.threshold:
            self.threshold.check_applicable(context.class_count, context.validation_row_count)
        studies: dict[str, Study] = {}
        all_fits: list[Fit] = []
        requested_studies = self._list_studies(context, on_finding)
        if all(study.uses_best for study in requested_studies):
            raise InvalidInput(
                "model='best' means the best model of the studies that do not use 'best', but "
                "every study uses it, so they would wait for each other. Add a search or a train "
                "study with its own model.",
                "studies[0].model",
            )
        for index, study in enumerate(requested_studies):
            try:
                _check_study_name(study, studies)
                resolved, fits = _plan_first_fits(study, context)
                studies[study.slug.casefold()] = resolved
            except InvalidInput as error:
                if self.studies is None:
                    message = f"The standard study '{study.name}' cannot run: {error.message}"
                    raise InvalidInput(f"{message} Or list your own studies.", "studies") from None
                field_path = ".".join(filter(None, [f"studies[{index}]", error.field]))
                raise InvalidInput(error.message, field_path) from None
            all_fits += fits
            check_run_totals(all_fits, context)
        for index, study in enumerate(self.studies or ()):
            if study.uses_best:
                _check_best_candidates(study, all_fits, context, f"studies[{index}].model")
        return self.model_copy(update={"studies": list(studies.values())})

    def _list_studies(
        self, context: StudyContext, on_finding: Callable[[Finding], None]
    ) -> list[Study]:
        for model in self.list_external_models():
            if context.is_image_data or context.images:
                raise InvalidInput(
                    f"{model.name} gets a DataFrame of feature columns, but the data set has "
                    "images. Use the service's model families, or exclude the image column.",
                    "model",
                )
            model.check_task(context.classes)
        if self.studies is None:
            if self.model:
                studies = build_own_model_studies(self.model, context)
            else:
                studies = build_standard_studies(context)
            return reduce_studies(studies, context, on_finding)
        if self.model and not any(study.list_external_models() for study in self.studies):
            return [*self.studies, Train(name="model", model=self.model)]
        return self.studies


def _plan_first_fits(study: Study, context: StudyContext) -> tuple[Study, list[Fit]]:
    """Return `study` with its defaults, and its first fits, which are within the limits."""
    if study.uses_best:
        _check_with_default_model(study, context)
        return study.resolve_unset_fields(context), []
    study = study.resolve_defaults(context)
    fits = context.add_dependencies(study.plan(context, {}))
    for fit in *fits, *study.plan_later_fits(context):
        check_fit(fit, context, "degree" in getattr(study, "grid", ()))
    return study, fits


def _check_with_default_model(study: Study, context: StudyContext) -> None:
    """The best model is unknown at submission, so a family's defaults stand in for it."""
    families = (family for family in FAMILIES if family.is_learner and family.model_type)
    models = (family.spec_type.model_validate({}) for family in families)
    if (model := next(filter(study.accepts_best, models), None)) is None:
        raise InvalidInput(
            "model='best' requires a model family that has all the settings in grid. "
            "Name settings of one family.",
            "grid",
        )
    study.bind_best(model).resolve_defaults(context)


def _check_best_candidates(
    study: Study, fits: Sequence[Fit], context: StudyContext, field_path: str
) -> None:
    """Raise `InvalidInput` if none of the other studies' `fits` can become the study's model."""
    accepted_fits = [fit for fit in fits if not fit.model.trivial and study.accepts_best(fit.model)]
    if not accepted_fits:
        raise InvalidInput(
            f"model='best' requires another study to fit a model that this {study.kind} study "
            "accepts, but none does. Name a model.",
            field_path,
        )
    is_bagged = any(fit.sampling.bagged_folds and fit.is_candidate for fit in accepted_fits)
    if not context.validation_row_count and not is_bagged:
        raise InvalidInput(
            "model='best' requires validation scores to rank by, but the split has 0 validation "
            "rows. Raise split.validation above 0, add a search, or name a model.",
            field_path,
        )


def _check_study_name(study: Study, used_slugs: Container[str]) -> None:
    if study.slug.casefold() in used_slugs:
        message = f"name={study.name!r} duplicates an earlier study's name. Choose another."
        raise InvalidInput(message, "name")
    if study.slug.casefold() == "test":
        message = f"name={study.name!r} is reserved for the test evaluation. Choose another."
        raise InvalidInput(message, "name")
