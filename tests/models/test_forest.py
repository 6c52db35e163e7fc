import re

import lightgbm
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from heldout_core.errors import InvalidInput
from heldout_core.models.trees.forest import Forest, LightGbmForest


def train_booster(seed=0, leaf_count=8, category_count=5, class_count=1):
    generator = np.random.default_rng(seed)
    features = generator.normal(size=(700, 4))
    features[:, 0] = generator.integers(0, category_count, 700)
    labels = np.sin(7 * features[:, 0]) + features[:, 1:].sum(axis=1)
    features[:, :2][generator.random((700, 2)) < 0.1] = np.nan
    parameters = {"num_leaves": leaf_count, "min_data_in_leaf": 1, "min_data_per_group": 2}
    parameters |= {"cat_smooth": 1, "verbosity": -1, "num_threads": 1}
    if class_count > 1:
        parameters |= {"objective": "multiclass", "num_class": class_count}
        labels = labels.argsort().argsort() * class_count // 700
    dataset = lightgbm.Dataset(features, labels, categorical_feature=[0])
    return lightgbm.train(parameters, dataset, 4), features


@given(
    st.integers(0, 1000),
    st.sampled_from([2, 8, 200]),
    st.sampled_from([3, 30, 60, 150]),
    st.sampled_from([1, 3]),
    st.sampled_from([1, 20, 260]),
)
def test_predictions_equal_those_of_lightgbm(
    seed, leaf_count, category_count, class_count, row_count
):
    booster, features = train_booster(seed, leaf_count, category_count, class_count)
    features, generator = features[:row_count], np.random.default_rng(seed)
    is_replaced = generator.random(features.shape) < 0.2
    edge_values = [np.nan, 0, 1e-36, -1e-36, -2, 63, 64, 1e9]
    features[is_replaced] = generator.choice(edge_values, is_replaced.sum())
    expected = booster.predict(features, raw_score=True, num_threads=1).reshape(row_count, -1)
    for load_forest in Forest.parse, LightGbmForest:
        actual = load_forest(booster.model_to_string()).predict(features, class_count)
        np.testing.assert_allclose(actual.T, expected, atol=1e-12)


@pytest.mark.parametrize(
    "field", ["num_leaves", "split_feature", "left_child", "right_child", "cat_boundaries"]
)
@pytest.mark.parametrize("value", ["999", "-999", "x", ""])
def test_damaged_model_text_is_rejected(field, value):
    booster, features = train_booster(leaf_count=100)
    text = re.sub(rf"\n{field}=\S+", f"\n{field}={value}", booster.model_to_string(), count=1)
    with pytest.raises(InvalidInput, match="damaged"):
        Forest.parse(text).predict(features, 1)
