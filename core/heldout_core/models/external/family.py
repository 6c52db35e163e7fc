"""The external family has no model class, since the service never fits or loads its models."""

from heldout_core.models.external.advice import ExternalAdvice
from heldout_core.models.external.cost import ExternalCost
from heldout_core.models.external.spec import ExternalSpec
from heldout_core.models.family import Family

EXTERNAL = Family(ExternalSpec, None, ExternalCost, ExternalAdvice)
