"""The estimators of a client's runs. A spec refers to each by its fingerprint.

The numerical libraries are imported where they are used, since every client imports this module.
"""

import ast
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from heldout.connection import Json
from heldout.errors import ServiceError

MAX_REPR_LENGTH = 200


def is_estimator(value: Any) -> bool:
    return hasattr(value, "fit")


def list_external_models(spec: Json) -> list[Json]:
    """List the descriptions of estimators in `spec`."""
    return [
        model
        for parent, key in _iterate_model_fields(spec)
        if isinstance(model := parent[key], dict) and model.get("family") == "external"
    ]


class EstimatorRegistry:
    def __init__(self) -> None:
        self._objects: dict[str, Any] = {}

    def convert_spec(self, spec: Json) -> Json:
        """Return a copy of `spec` with a description in place of each estimator."""
        spec = _copy_containers(spec)
        for parent, key in _iterate_model_fields(spec):
            if is_estimator(parent[key]):
                parent[key] = self._describe_estimator(parent[key])
        models = list_external_models(spec)
        for study in _list_studies(spec):
            model = study.get("model", spec.get("model"))
            if model in models and isinstance(study.get("grid"), dict):
                study["grid"] = self._convert_grid(study["grid"], model)
        self.check_available(spec)
        tasks = {model.get("task") for model in models} - {None}
        return {"task": tasks.pop()} | spec if len(tasks) == 1 else spec

    def add(self, value: Any) -> str:
        """Keep an unfitted copy, so that later changes to `value` do not reach a run."""
        from heldout.external.conventions import clone_estimator
        from heldout.external.fingerprints import compute_fingerprint

        copy = clone_estimator(value)
        self._objects[fingerprint := compute_fingerprint(copy)] = copy
        return fingerprint

    def list_estimators(self, spec: Json) -> list[Any]:
        return [self._objects[model["fingerprint"]] for model in list_external_models(spec)]

    def list_missing_names(self, spec: Json) -> list[str]:
        """Name the estimators, and the objects in their grids, that this registry lacks."""
        models = list_external_models(spec)
        names = [
            str(model.get("name"))
            for model in models
            if model.get("fingerprint") not in self._objects
        ]
        values = [value for model in models for value in model.get("params", {}).values()]
        for study in _list_studies(spec):
            if study.get("model") in models and isinstance(study.get("grid"), dict):
                values += [value for options in study["grid"].values() for value in options]
        for value in values:
            try:
                self._resolve_value(value)
            except KeyError:
                names.append(value["repr"])
        return list(dict.fromkeys(names))

    def check_available(self, spec: Json) -> None:
        if names := self.list_missing_names(spec):
            raise ServiceError(
                f"The run fits {', '.join(names)}, which this client was not given. Pass it as "
                "`model` or `--model`, with the parameters that it had when the run started."
            )

    def build_estimator(self, model: Json) -> Any:
        """Return a new, unfitted estimator with the model's `params`."""
        from heldout.external.conventions import clone_estimator

        estimator = clone_estimator(self._objects[model["fingerprint"]])
        params = {name: self._resolve_value(value) for name, value in model["params"].items()}
        if params:
            estimator.set_params(**{name: clone_estimator(params[name]) for name in params})
        return estimator

    def _describe_estimator(self, estimator: Any) -> Json:
        from heldout.external.conventions import describe_estimator

        if isinstance(estimator, type):
            name = estimator.__name__
            raise ServiceError(f"`model` must be an instance, got a class. Pass {name}().")
        if not hasattr(estimator, "predict"):
            raise ServiceError(f"`model` needs a predict method, which {estimator!r:.80} lacks.")
        return describe_estimator(estimator) | {"fingerprint": self.add(estimator)}

    def _convert_grid(self, grid: Json, model: Json) -> Json:
        """`set_params` checks the names, which the service cannot."""
        converted_grid = {}
        for name, values in grid.items():
            if isinstance(values, str) or not hasattr(values, "__iter__"):
                raise ServiceError(f"grid.{name} must be a list of values, got {values!r:.80}.")
            converted_grid[name] = [self._convert_value(value) for value in values]
        first_point = {name: values[0] for name, values in converted_grid.items() if values}
        # `check_available` reports a missing estimator.
        with suppress(KeyError):
            self.build_estimator(model | {"params": first_point})
        return converted_grid

    def _convert_value(self, value: Any) -> Any:
        from heldout.external.conventions import convert_to_scalar, is_json_scalar

        value = convert_to_scalar(value)
        if is_json_scalar(value) or _is_python_value(value):
            return value
        text = re.sub(r" at 0x[0-9a-f]+", "", " ".join(repr(value).split()))
        return {"repr": text[:MAX_REPR_LENGTH], "fingerprint": self.add(value)}

    def _resolve_value(self, value: Any) -> Any:
        """Raises KeyError for an object that is neither registered nor a literal."""
        if not _is_python_value(value):
            return value
        if value["fingerprint"] not in self._objects:
            with suppress(SyntaxError, ValueError):
                self.add(ast.literal_eval(value["repr"]))
        return self._objects[value["fingerprint"]]


def _is_python_value(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"repr", "fingerprint"}


def _list_studies(spec: Json) -> list[Json]:
    """Invalid studies are left to the service, which reports them."""
    studies = spec.get("studies")
    return [item for item in studies if isinstance(item, dict)] if isinstance(studies, list) else []


def _iterate_model_fields(spec: Json) -> Iterator[tuple[Json, str]]:
    """Yield the dictionary and the key of each field that holds a model."""
    for parent in spec, *_list_studies(spec):
        if "model" in parent:
            yield parent, "model"
        if isinstance(models := parent.get("models"), dict):
            yield from ((models, name) for name in models)


def _copy_containers(spec: Json) -> Json:
    """Copy the dictionaries that `_iterate_model_fields` yields."""

    def copy_study(study: Any) -> Any:
        if not isinstance(study, Mapping):
            return study
        models = study.get("models")
        return dict(study) | ({"models": dict(models)} if isinstance(models, Mapping) else {})

    if not isinstance(spec.get("studies"), list | tuple):
        return dict(spec)
    return spec | {"studies": [copy_study(study) for study in spec["studies"]]}
