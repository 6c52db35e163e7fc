"""The family of multilayer perceptrons."""

from heldout_core.models.family import Family
from heldout_core.models.mlp.advice import MlpAdvice
from heldout_core.models.mlp.cost import MlpCost
from heldout_core.models.mlp.model import MlpModel
from heldout_core.models.mlp.spec import MlpSpec

MLP = Family(MlpSpec, MlpModel, MlpCost, MlpAdvice)
