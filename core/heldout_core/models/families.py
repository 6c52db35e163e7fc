"""The registry of model families, and the lookup of a spec's model, cost and advice."""

from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from heldout_core.models.advice import Advice
from heldout_core.models.base import Model, ModelSpec, ProblemSize
from heldout_core.models.cnn.family import CNN
from heldout_core.models.cost import Cost
from heldout_core.models.external.family import EXTERNAL
from heldout_core.models.family import Family
from heldout_core.models.linear.family import LINEAR
from heldout_core.models.mlp.family import MLP
from heldout_core.models.preprocessing import Encoder
from heldout_core.models.random_features.family import RANDOM_FEATURES
from heldout_core.models.trees.family import TREES
from heldout_core.models.trivial.family import TRIVIAL

FAMILIES: list[Family[Any]] = [
    LINEAR,
    MLP,
    CNN,
    TREES,
    TRIVIAL,
    RANDOM_FEATURES,
    EXTERNAL,
]

# The unions of spec types are derived from FAMILIES, so a family is registered only once.
if TYPE_CHECKING:
    Learner = ModelSpec
    AnyModel = ModelSpec
else:
    _learner_types = [family.spec_type for family in FAMILIES if family.is_learner]
    _other_types = [family.spec_type for family in FAMILIES if not family.is_learner]
    Learner = Annotated[reduce(or_, _learner_types), Field(discriminator="family")]
    AnyModel = Annotated[reduce(or_, _other_types, Learner), Field(discriminator="family")]

_FAMILY_BY_SPEC_TYPE = {family.spec_type: family for family in FAMILIES}


def get_model_type[SpecT: ModelSpec](spec: SpecT) -> type[Model[SpecT]]:
    model_type = _FAMILY_BY_SPEC_TYPE[type(spec)].model_type
    assert model_type, f"The service cannot fit or load family={spec.family!r}."
    return model_type


def get_encoder_type(spec: ModelSpec) -> type[Encoder]:
    return get_model_type(spec).get_encoder_type(spec)


def get_cost[SpecT: ModelSpec](spec: SpecT, size: ProblemSize) -> Cost[SpecT]:
    return _FAMILY_BY_SPEC_TYPE[type(spec)].cost_type(spec, size)


def get_advice[SpecT: ModelSpec](spec: SpecT, size: ProblemSize) -> Advice[SpecT]:
    return _FAMILY_BY_SPEC_TYPE[type(spec)].advice_type(spec, get_cost(spec, size))
