"""The family of boosted trees."""

from heldout_core.models.family import Family
from heldout_core.models.trees.advice import TreesAdvice
from heldout_core.models.trees.cost import TreesCost
from heldout_core.models.trees.model import TreesModel
from heldout_core.models.trees.spec import TreesSpec

TREES = Family(TreesSpec, TreesModel, TreesCost, TreesAdvice)
