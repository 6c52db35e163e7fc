"""What scikit-learn's conventions tell about an estimator, and where libraries depart from them."""

import math
from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from heldout.connection import Json

MAX_TEXT_LENGTH = 80
SEED_PARAMETERS = "random_state", "random_seed"
# The defaults that these libraries report as None or omit. Synonyms share a key.
HIDDEN_DEFAULTS: dict[str, dict[tuple[str, ...], float]] = {
    "xgboost": {
        ("n_estimators",): 100,
        ("learning_rate", "eta"): 0.3,
        ("max_depth",): 6,
        ("min_child_weight",): 1,
        ("reg_lambda",): 1.0,
    },
    "catboost": {
        ("depth", "max_depth"): 6,
        ("iterations", "n_estimators", "num_boost_round", "num_trees"): 1000,
        ("l2_leaf_reg", "reg_lambda"): 3.0,
    },
    "skorch": {("optimizer__weight_decay",): 0.0},
}


def describe_estimator(estimator: Any) -> Json:
    """Return the fields of an `external` model spec, except its fingerprint."""
    prefix, final_step = _find_final_step(estimator)
    name = type(final_step).__name__[:60]
    task = None
    if hasattr(final_step, "__sklearn_tags__") and is_classifier(final_step):
        task = "classification"
    elif hasattr(final_step, "__sklearn_tags__") and is_regressor(final_step):
        task = "regression"
    has_unset_seed = any(
        key.endswith(SEED_PARAMETERS) and value is None
        for key, value in _get_params(estimator).items()
    )
    return {
        "family": "external",
        "name": f"{name} pipeline" if prefix else name,
        "task": task,
        "has_probabilities": task == "regression" or hasattr(estimator, "predict_proba"),
        "accepts_weights": find_weight_parameter(estimator) is not None,
        "has_random_state": not has_unset_seed and "skorch" not in list_libraries(estimator),
        "given_params": {prefix + key: value for key, value in _list_scalars(final_step).items()},
    }


def clone_estimator(value: Any) -> Any:
    """Like scikit-learn's `clone`, which rejects a CatBoost model that has a list parameter."""
    if type(value) in (list, tuple):
        return type(value)(map(clone_estimator, value))
    if isinstance(value, type) or "catboost" not in list_libraries(value):
        return clone(value, safe=False)
    params = value.get_params(deep=False)
    return type(value)(**{name: clone_estimator(item) for name, item in params.items()})


def find_weight_parameter(estimator: Any) -> str | None:
    """Return the keyword under which `estimator.fit` takes row weights, if it has one."""
    prefix, final_step = _find_final_step(estimator)
    if get_config()["enable_metadata_routing"]:
        prefix = ""
    if has_fit_parameter(final_step, "sample_weight"):
        return f"{prefix}sample_weight"
    # A search or a target transformer passes its keywords on.
    for attribute in "estimator", "regressor":
        inner_estimator = getattr(final_step, attribute, None)
        passes_keywords = any(has_fit_parameter(final_step, n) for n in ("params", "fit_params"))
        if inner_estimator is not None and passes_keywords:
            name = find_weight_parameter(inner_estimator)
            return name and prefix + name
    return None


def list_libraries(estimator: Any) -> set[str]:
    """List the top-level packages of the classes of `estimator` and of those nested in it."""
    parts = [estimator, *_get_params(estimator).values()]
    return {name for part in parts if hasattr(part, "fit") for name in _list_packages(part)}


def requires_float32_labels(estimator: Any, is_classification: bool) -> bool:
    """skorch passes the labels to a torch loss unchanged."""
    if "skorch" not in list_libraries(estimator):
        return False
    base_names = {base.__name__ for base in type(_find_final_step(estimator)[1]).__mro__}
    return not is_classification or "NeuralNetBinaryClassifier" in base_names


def convert_to_scalar(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def is_json_scalar(value: Any) -> bool:
    if type(value) is float:
        return math.isfinite(value)
    return value is None or type(value) in (bool, int, str)


def _find_final_step(estimator: Any) -> tuple[str, Any]:
    """Return the prefix of its `set_params` names, and the last step of nested pipelines."""
    prefix = ""
    while isinstance(estimator, Pipeline):
        name, estimator = estimator.steps[-1]
        prefix += f"{name}__"
    return prefix, estimator


def _get_params(estimator: Any) -> dict[str, Any]:
    return dict(estimator.get_params()) if hasattr(estimator, "get_params") else {}


def _list_packages(estimator: Any) -> set[str]:
    return {base.__module__.partition(".")[0] for base in type(estimator).__mro__}


def _list_scalars(estimator: Any) -> Json:
    params = {name: convert_to_scalar(value) for name, value in _get_params(estimator).items()}
    for library in _list_packages(estimator) & HIDDEN_DEFAULTS.keys():
        for names, default in HIDDEN_DEFAULTS[library].items():
            if all(params.get(name) is None for name in names):
                params[names[0]] = default
    return {
        name: value
        for name, value in params.items()
        if is_json_scalar(value) and len(str(value)) <= MAX_TEXT_LENGTH
    }
