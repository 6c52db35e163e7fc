"""The value `"best"`, which stands for the best model of the studies that do not use it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import GetJsonSchemaHandler, WrapSerializer, WrapValidator
from pydantic_core import CoreSchema

from heldout_core.fitting.fit import Fit, FitResult, split_model_id
from heldout_core.models.base import ModelSpec
from heldout_core.models.ensemble import EnsembleSpec
from heldout_core.models.families import Learner
from heldout_core.schema import Row

BEST = "best"


def _skip_handler_for_best(value: Any, handler: Callable[[Any], Any]):  # type: ignore[no-untyped-def]
    return value if value == BEST else handler(value)


class _BestSchema:
    def __get_pydantic_json_schema__(
        self, schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> Row:
        return {"anyOf": [handler(schema), {"type": "string", "const": BEST}]}


# A union would report each invalid model twice, once for each alternative. A study's methods see
# only models, since `StudySpec.bind_best` replaces the string first.
if TYPE_CHECKING:
    ModelChoice = Learner
else:
    ModelChoice = Annotated[
        Learner,
        WrapValidator(_skip_handler_for_best),
        WrapSerializer(_skip_handler_for_best),
        _BestSchema(),
    ]


def uses_best(study_fields: Row) -> bool:
    return BEST in list_model_choices(study_fields)


def list_model_choices(study_fields: Row) -> list[Any]:
    """List the values of the fields that can hold a model or `"best"`."""
    named_models = study_fields.get("models") or {}
    return [study_fields.get("model"), study_fields.get("reference"), *named_models.values()]


def freeze_model(fit: Fit, result: FitResult) -> ModelSpec:
    """Return the fit's settings. An ensemble keeps the weights and temperature that it chose."""
    if not isinstance(fit.model, EnsembleSpec):
        return fit.model
    weights = {
        split_model_id(estimator["model_id"])[1]: estimator["weight"]
        for estimator in result.metrics["estimators"]
    }
    estimators = dict(zip(fit.dependencies, fit.model.estimators, strict=True))
    return EnsembleSpec(
        estimators=[estimators[key] for key in weights],
        weights=list(weights.values()),
        temperature=result.metrics["temperature"],
    )
