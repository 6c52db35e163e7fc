"""The family of convolutional networks."""

from heldout_core.models.cnn.advice import CnnAdvice
from heldout_core.models.cnn.cost import CnnCost
from heldout_core.models.cnn.model import CnnModel
from heldout_core.models.cnn.spec import CnnSpec
from heldout_core.models.family import Family

CNN = Family(CnnSpec, CnnModel, CnnCost, CnnAdvice)
