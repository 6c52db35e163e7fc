import numpy as np
import pytest
from sklearn.preprocessing import RobustScaler

from heldout_core.data.feature_schema import Feature, FeatureSchema
from heldout_core.models.base import Examples, ProblemSize, TrainingContext, TrainingJob
from heldout_core.models.encoders.dense import DenseEncoder
from heldout_core.models.mlp.cost import MlpCost
from heldout_core.models.mlp.model import MlpModel
from heldout_core.models.mlp.portfolio import list_networks
from heldout_core.models.mlp.spec import MlpSpec
from heldout_core.models.preprocessing import PreprocessingConfig, TrainingRows


@pytest.mark.parametrize(
    "shape", [(2, 1, 2), (480, 8, 0), (14_000, 107, 2), (800_000, 30, 80), (100, 4000, 2)], ids=str
)
def test_networks_are_valid_and_distinct_and_their_folds_share_a_stack(shape):
    row_count, column_count, class_count = shape
    networks = list_networks(*shape)
    assert len(set(map(repr, networks))) == len(networks)
    for network in networks:
        assert MlpSpec.model_validate(network.model_dump()) == network
        assert not network.find_unused_fields()
        sizes = ProblemSize(*shape), ProblemSize(row_count // 2, column_count + 3, class_count)
        assert len({MlpCost(network, size).get_batching_key() for size in sizes}) == 1


def test_first_network_finds_an_interaction_among_noise_columns():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(1500, 20))
    y = x[:, 0] * x[:, 1] + 0.1 * generator.normal(size=1500)
    network = list_networks(500, 20, 0)[0]
    job = TrainingJob(network, 0, Examples(x[:500], y[:500]), Examples(x[500:600], y[500:600]))
    [(_, result)] = MlpModel.fit([job], TrainingContext(0))
    assert np.mean((result.model.predict(x[600:]) - y[600:]) ** 2) < 0.1 * y.var()
    cost = MlpCost(network, ProblemSize(500, 20, 0))
    assert cost.count_parameters() == result.statistics["parameters"]


@pytest.mark.parametrize("unit", [1, 1e-200, 1e200])
def test_robust_scaling_matches_scikit_learn_and_only_centers_indicators(unit):
    generator = np.random.default_rng(0)
    skewed = generator.lognormal(size=(200, 1))
    is_rare = np.arange(200)[:, None] < 10
    sparse = skewed * is_rare
    values = unit * np.hstack([skewed, sparse, is_rare, np.full((200, 1), 0.1)])
    schema = FeatureSchema(target="y", classes=[], features=[Feature(name=name) for name in "abcd"])
    rows = TrainingRows(schema, values, np.zeros(200), np.arange(200))
    encoder, features = DenseEncoder.fit(PreprocessingConfig(scaling="robust"), rows)
    expected = [
        RobustScaler(unit_variance=True).fit_transform(skewed),
        sparse / sparse.std(),
        is_rare - 0.05,
        np.zeros((200, 1)),
    ]
    assert features == pytest.approx(np.hstack(expected), rel=1e-4)
    assert encoder.transform(values) == pytest.approx(features)
