"""The description of a user's estimator, which is fitted in the user's own process."""

from typing import Annotated, Any, ClassVar, Literal, Self, TypedDict

from pydantic import Field

from heldout_core.data.spec import Task
from heldout_core.errors import InvalidInput
from heldout_core.formatting import format_setting
from heldout_core.models.base import ModelSpec
from heldout_core.schema import Row

Scalar = bool | int | float | str | None
Fingerprint = Annotated[str, Field(pattern="^[0-9a-f]{16}$")]
CLASS_WEIGHT_PARAMETERS = "class_weight", "auto_class_weights"


class PythonValue(TypedDict):
    """A parameter value that JSON cannot hold, such as a tuple or a transformer."""

    repr: Annotated[str, Field(max_length=200, description="Its text in results.")]
    fingerprint: Annotated[Fingerprint, Field(description="By which the client finds it.")]


class ExternalSpec(ModelSpec):
    """An estimator that the Python client fits. The client fills in these fields."""

    family: Literal["external"] = "external"
    name: str = Field(min_length=1, max_length=80)
    """Its name in results."""
    fingerprint: Fingerprint
    """A hash of its classes and parameters, by which the client finds it."""
    task: Task | None = None
    """Null if the estimator does not declare whether it is a classifier or a regressor."""
    has_probabilities: bool = True
    """False for a classifier without `predict_proba`."""
    accepts_weights: bool = False
    """Whether its `fit` takes `sample_weight`."""
    has_random_state: bool = True
    """False if it draws from the global random generators, which each fit then seeds."""
    given_params: dict[str, Scalar] = {}
    """The final step's scalar parameters as given, by `set_params` name."""
    params: dict[str, Scalar | PythonValue] = {}
    """The changes that `set_params` applies before each fit."""

    is_external: ClassVar[bool] = True

    @property
    def is_seeded(self) -> bool:
        return not self.has_random_state

    def resolve_defaults(self, is_image_data: bool) -> Self:
        """The estimator does its own scaling. Its balanced class weights guide a diagnosis."""
        is_balanced = any(
            get_base_name(name) in CLASS_WEIGHT_PARAMETERS and str(value).lower() == "balanced"
            for name, value in (self.given_params | self.params).items()
        )
        update = {"scaling": "none", "class_weight": "balanced" if is_balanced else None}
        return self.model_copy(update=update)

    def check_task(self, classes: list[str]) -> None:
        task = "classification" if classes else "regression"
        if self.task not in (None, task):
            raise InvalidInput(
                f"{self.name} is an estimator for {self.task}, but task={task!r}. Use another "
                f"estimator, or set task={self.task!r}.",
                "model",
            )
        if self.log_target:
            raise InvalidInput(
                "log_target=true does not apply to an external model. Wrap the estimator in "
                "TransformedTargetRegressor.",
                "model.log_target",
            )

    def list_setting_names(self) -> list[str]:
        return [*self.given_params]

    def get_setting(self, name: str) -> Any:
        return (self.given_params | self.params).get(name)

    def apply_settings(self, settings: Row) -> Self:
        return self.model_validate(self.model_dump() | {"params": self.params | settings})

    def get_settings(self) -> Row:
        params = {name: unwrap_python_value(value) for name, value in self.params.items()}
        return {"family": self.family, "estimator": self.name} | params

    def get_label(self) -> str:
        changes = (
            f"{name}={format_setting(unwrap_python_value(value))}"
            for name, value in self.params.items()
        )
        return ", ".join([self.name, *changes])


def get_base_name(parameter_name: str) -> str:
    """Remove the prefixes of pipeline steps and meta-estimators."""
    return parameter_name.rpartition("__")[2]


def unwrap_python_value(value: Any) -> Any:
    """Return the `repr` of a PythonValue, and any other value unchanged."""
    is_wrapped = isinstance(value, dict) and value.keys() == PythonValue.__annotations__.keys()
    return value["repr"] if is_wrapped else value
