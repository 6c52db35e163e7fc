"""Describing a user's estimator, and the variations that a diagnosis derives from that."""

import subprocess
import sys

import numpy as np
import pytest
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import (
    GradientBoostingRegressor,
    HistGradientBoostingRegressor,
    RandomForestRegressor,
)
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeRegressor

from heldout.external.conventions import find_weight_parameter
from heldout.external.registry import EstimatorRegistry
from heldout_core.models.base import ProblemSize
from heldout_core.models.external.spec import ExternalSpec
from heldout_core.models.families import get_advice

FEATURES = np.random.default_rng(0).normal(size=(300, 3))
LABELS = np.sin(2 * FEATURES[:, 0]) + np.random.default_rng(1).normal(0, 0.3, 300)
FLEXIBLE_REMEDIES = "more_capacity", "weaker_regularization", "longer_training"
PIPELINE_SOURCE = """
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from heldout.external.registry import EstimatorRegistry

step = FunctionTransformer(lambda frame: frame.isin({"a", "b", "c"}), kw_args={"x": {"y", "z"}})
fingerprint = EstimatorRegistry().add(make_pipeline(step, Ridge()))
"""


@pytest.mark.parametrize(
    "estimator",
    [
        make_pipeline(StandardScaler(), Ridge()),
        SVR(),
        KNeighborsRegressor(),
        DecisionTreeRegressor(random_state=0),
        RandomForestRegressor(5, max_depth=4, min_samples_leaf=8, random_state=0),
        GradientBoostingRegressor(n_estimators=9, random_state=0),
        HistGradientBoostingRegressor(max_iter=9, max_leaf_nodes=8),
    ],
)
def test_each_variation_moves_the_training_score_as_its_remedy_says(estimator):
    registry = EstimatorRegistry()
    model = ExternalSpec(**registry.convert_spec({"model": estimator})["model"])

    def score_model(model):
        fitted = registry.build_estimator(model.model_dump()).fit(FEATURES, LABELS)
        return fitted.score(FEATURES, LABELS)

    variations = get_advice(model, ProblemSize(300, 3, 0)).list_variations()
    assert variations
    for remedy, updates in variations.items():
        for update in updates:
            gain = score_model(model.apply_settings(update)) - score_model(model)
            assert (gain > 0) == (remedy in FLEXIBLE_REMEDIES), (remedy, update)


def test_fingerprint_is_the_same_in_another_process():
    exec(PIPELINE_SOURCE, namespace := {})
    command = [sys.executable, "-c", f"{PIPELINE_SOURCE}print(fingerprint)"]
    assert subprocess.check_output(command, text=True).strip() == namespace["fingerprint"]


def test_fingerprint_depends_on_parameters_and_functions_but_not_on_being_fitted():
    def make_step(power):
        return FunctionTransformer(lambda values: values**power)

    add = EstimatorRegistry().add
    steps = [make_step(2), make_step(3), FunctionTransformer(np.sin), FunctionTransformer(np.cos)]
    estimators = [Ridge(), Ridge(2.0), *(make_pipeline(step, Ridge()) for step in steps)]
    assert len({*map(add, estimators)}) == len(estimators)
    assert add(Ridge().fit(FEATURES, LABELS)) == add(Ridge())


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: make_pipeline(StandardScaler(), make_pipeline(model)),
        lambda model: GridSearchCV(model, {"alpha": [1.0]}, cv=2),
        lambda model: TransformedTargetRegressor(make_pipeline(model)),
    ],
)
def test_weights_reach_a_wrapped_estimator(wrap):
    estimator, weights = wrap(Ridge()), np.where(LABELS > 0, 1000.0, 1.0)
    estimator.fit(FEATURES, LABELS, **{find_weight_parameter(estimator): weights})
    assert estimator.predict(FEATURES).mean() > LABELS.mean() + 0.3
    assert find_weight_parameter(wrap(KNeighborsRegressor())) is None
