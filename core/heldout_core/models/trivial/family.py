"""The family of models that ignore the features."""

from heldout_core.models.family import Family
from heldout_core.models.trivial.cost import TrivialCost
from heldout_core.models.trivial.model import TrivialModel
from heldout_core.models.trivial.spec import TrivialSpec

TRIVIAL = Family(TrivialSpec, TrivialModel, TrivialCost)
