"""The default studies of a run whose spec lists none, sized to its data."""

from dataclasses import dataclass

from heldout_core.formatting import round_significant
from heldout_core.models.external.spec import ExternalSpec
from heldout_core.models.families import get_cost
from heldout_core.models.linear.spec import LinearSpec
from heldout_core.models.preprocessing import PreprocessingConfig
from heldout_core.models.trees.spec import TreesSpec
from heldout_core.studies.baselines import Baselines
from heldout_core.studies.best_model import BEST
from heldout_core.studies.context import StudyContext
from heldout_core.studies.diagnosis.remedies import (
    COST_LIMITS,
    SMALL_TRAIN_SIZE,
    make_default_network,
)
from heldout_core.studies.diagnosis.study import Diagnosis
from heldout_core.studies.explain.study import Explain
from heldout_core.studies.gap import Gap
from heldout_core.studies.kinds import Study
from heldout_core.studies.learning_curve import LearningCurve
from heldout_core.studies.search.study import Search
from heldout_core.studies.sweep import Sweep
from heldout_core.studies.train import Train


@dataclass(frozen=True)
class ModeDefaults:
    max_subset_cells: int
    """Fits with a larger design matrix train on a subset of the rows."""
    max_terms: int
    c_values: tuple[float, ...]
    small_data_repeats: int


MODE_DEFAULTS = {
    "fast": ModeDefaults(
        max_subset_cells=4_000_000,
        max_terms=1000,
        c_values=(0.01, 0.1, 1, 10),
        small_data_repeats=3,
    ),
    "full": ModeDefaults(
        max_subset_cells=20_000_000,
        max_terms=2500,
        c_values=(0.001, 0.01, 0.1, 1, 10, 100),
        small_data_repeats=10,
    ),
}
MAX_QUADRATIC_TERMS = 250


def build_own_model_studies(model: ExternalSpec, context: StudyContext) -> list[Study]:
    """Return the standard studies about the user's estimator, with the service's search."""
    is_small = context.train_row_count < SMALL_TRAIN_SIZE
    repeats = MODE_DEFAULTS[context.mode].small_data_repeats if is_small else 1
    studies: list[Study] = [Train(model=model), Baselines()]
    if _can_search(context):
        studies.append(Search())
    return [
        *studies,
        Gap(model=model),
        LearningCurve(name="learning", model=model, repeats=repeats),
        Diagnosis(model=model),
        Explain(model=model),
    ]


def _can_search(context: StudyContext) -> bool:
    fold_count = min(context.max_fold_count, context.train_row_count // 4)
    return not context.is_image_data and fold_count >= 2


def build_standard_studies(context: StudyContext) -> list[Study]:
    defaults, row_count = MODE_DEFAULTS[context.mode], context.train_row_count
    max_full_cells = 10 * defaults.max_subset_cells

    def count_terms(degree: int) -> int:
        return PreprocessingConfig(degree).count_terms(context.column_count)

    def choose_train_size(degree: int) -> int | None:
        """Return a subset size with two significant digits, or None for all rows."""
        max_size = max(
            defaults.max_subset_cells // count_terms(degree),
            SMALL_TRAIN_SIZE,
            20 * context.class_count,
        )
        return (
            None if max_size >= row_count else int(round_significant(max_size - max_size // 20, 2))
        )

    # Subsets reduce the training rows, but every fit expands all validation rows.
    max_terms = min(defaults.max_terms, max_full_cells // max(context.validation_row_count, 1))
    degrees = [1, *(degree for degree in (2, 3) if count_terms(degree) <= max_terms)]
    # Regularization has a larger effect with quadratic terms.
    degree = 2 if count_terms(2) <= min(MAX_QUADRATIC_TERMS, max_terms) else 1
    subset_size = choose_train_size(1)
    # On images, linear fits take minutes on all rows and serve only as a reference.
    linear_train_size = subset_size if context.is_image_data else None

    studies: list[Study] = [Baselines(train_size=linear_train_size)]
    if _can_search(context):
        studies.append(Search())
    if len(degrees) > 1:
        studies.append(
            Sweep(
                name="capacity",
                model=LinearSpec(),
                grid={"degree": degrees},
                train_size=choose_train_size(degrees[-1]),
            )
        )
    problem_size = context.make_problem_size(subset_size or row_count)
    max_seconds = COST_LIMITS[context.mode].max_seconds
    includes_trees = get_cost(TreesSpec(), problem_size).estimate_seconds() <= max_seconds
    if context.uses_backbone() and context.image_shape:
        # On embeddings alone, trees are the slowest family and the least accurate one.
        includes_trees = False
    if context.suits_log_target:
        studies.append(Train(name="log_linear", model=LinearSpec(log_target=True)))
        if includes_trees:
            log_trees = TreesSpec(log_target=True)
            studies.append(Train(name="log_trees", model=log_trees, train_size=subset_size))
    l1_size = context.make_problem_size(min(row_count, SMALL_TRAIN_SIZE))
    l1_seconds = get_cost(LinearSpec(degree=degree, penalty="l1"), l1_size).estimate_seconds()
    penalties = ["l1", "l2"] if l1_seconds <= max_seconds else ["l2"]
    curve_degree = degree if row_count * count_terms(degree) <= max_full_cells else 1
    studies += [
        LearningCurve(
            name="learning",
            model=LinearSpec(degree=curve_degree),
            train_size=linear_train_size,
            repeats=defaults.small_data_repeats if row_count < SMALL_TRAIN_SIZE else 1,
        ),
        Sweep(
            name="regularization",
            model=LinearSpec(degree=degree),
            grid={"penalty": penalties, "C": list(defaults.c_values)},
            train_size=choose_train_size(degree),
        ),
        Train(name="mlp", model=make_default_network(context, row_count)),
    ]
    if includes_trees:
        studies.append(Train(name="trees", model=TreesSpec(), train_size=subset_size))
    studies.append(Diagnosis.model_validate({"model": BEST}))
    studies.append(Explain())
    return studies
