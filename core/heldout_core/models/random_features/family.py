"""The family of least squares on random features."""

from heldout_core.models.family import Family
from heldout_core.models.random_features.cost import RandomFeaturesCost
from heldout_core.models.random_features.model import RandomFeaturesModel
from heldout_core.models.random_features.spec import RandomFeaturesSpec

RANDOM_FEATURES = Family(RandomFeaturesSpec, RandomFeaturesModel, RandomFeaturesCost)
