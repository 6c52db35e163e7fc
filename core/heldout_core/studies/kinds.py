"""The registry of study kinds."""

from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Annotated, TypeAliasType, get_args

from pydantic import Field, TypeAdapter

from heldout_core.studies.baselines import Baselines
from heldout_core.studies.compare import Compare
from heldout_core.studies.diagnosis.study import Diagnosis
from heldout_core.studies.explain.study import Explain
from heldout_core.studies.gap import Gap
from heldout_core.studies.learning_curve import LearningCurve
from heldout_core.studies.results import StudyResult
from heldout_core.studies.search.study import Search
from heldout_core.studies.study import make_result_type
from heldout_core.studies.sweep import Sweep
from heldout_core.studies.teaching.bias_variance import BiasVariance
from heldout_core.studies.teaching.double_descent import DoubleDescent
from heldout_core.studies.teaching.leakage import Leakage
from heldout_core.studies.train import Train

Study = Annotated[
    Baselines
    | BiasVariance
    | Compare
    | Diagnosis
    | DoubleDescent
    | Explain
    | Gap
    | Leakage
    | LearningCurve
    | Search
    | Sweep
    | Train,
    Field(discriminator="kind"),
]

STUDY_TYPES = get_args(get_args(Study)[0])

# The union of the kinds' result types is derived from `Study`, so a kind is registered only once.
if TYPE_CHECKING:
    AnyStudyResult = StudyResult
else:
    _result_types = map(make_result_type, STUDY_TYPES)
    AnyStudyResult = TypeAliasType(
        "StudyResult", Annotated[reduce(or_, _result_types), Field(discriminator="kind")]
    )

STUDY_RESULT_ADAPTER: TypeAdapter[StudyResult] = TypeAdapter(AnyStudyResult)
