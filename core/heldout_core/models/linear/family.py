"""The family of linear models."""

from heldout_core.models.family import Family
from heldout_core.models.linear.advice import LinearAdvice
from heldout_core.models.linear.cost import LinearCost
from heldout_core.models.linear.model import LinearModel
from heldout_core.models.linear.spec import LinearSpec

LINEAR = Family(LinearSpec, LinearModel, LinearCost, LinearAdvice)
