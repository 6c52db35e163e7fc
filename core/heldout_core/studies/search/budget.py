"""Choosing a search's folds and candidates so that their estimated time is within its budget."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from heldout_core.errors import InvalidInput
from heldout_core.fitting.fit import SamplingSpec
from heldout_core.models.base import ModelSpec, ProblemSize
from heldout_core.models.families import get_cost
from heldout_core.studies.context import StudyContext
from heldout_core.studies.fit_limits import is_within_limits
from heldout_core.studies.search.portfolio import (
    limit_training_time,
    list_default_models,
    list_embedding_models,
    list_further_models,
)

FOLD_COUNT = 5
# A table in time order is scored on its last folds, which train on the most rows.
TIME_FOLD_COUNT, SCORED_TIME_FOLD_COUNT = 7, 3
# Bagging gains little on a large table, so one fold holds out a tenth of it.
LARGE_ROW_COUNT, LARGE_FOLD_COUNT = 100_000, 10
# The estimated seconds on one core for `search_budget=1`. They grow beyond a million rows.
BUDGET_SECONDS = {"fast": 20, "full": 80}
BUDGET_ROW_COUNT = 1_000_000
# The fraction of the remaining time that one candidate may take.
MAX_CANDIDATE_FRACTION = 0.55
FURTHER_MODELS_PER_BUDGET = 4
# One in this many further models goes on from the first fold to all folds.
SCREENING_RATIO = 3
MIN_SUBSET_SIZE = 500


@dataclass(frozen=True)
class SearchPlan:
    sampling: SamplingSpec
    default_models: list[ModelSpec]
    further_models: list[ModelSpec]
    """These are first tried on one fold."""
    skipped_models: list[ModelSpec]

    @property
    def families(self) -> set[str]:
        return {model.family for model in self.default_models}


def compute_budget_growth(row_count: int) -> float:
    """Budgets grow more slowly than the table, since further millions of rows gain little."""
    return math.sqrt(max(row_count / BUDGET_ROW_COUNT, 1))


def plan_search(
    context: StudyContext, families: Sequence[str], budget: int, image_encoder: str | None = None
) -> SearchPlan:
    """Try all folds, then one fold, then halve its rows, until the essential models fit."""
    row_count = context.train_row_count + context.validation_row_count
    sampling = build_sampling(context, is_single_fold=True)
    size = sampling.count_available_rows(row_count)
    plan = _select_models(context, sampling, families, budget, image_encoder)
    if row_count <= LARGE_ROW_COUNT * budget:
        bagged_plan = _select_models(
            context, build_sampling(context, is_single_fold=False), families, budget, image_encoder
        )
        # One fold scores few rows, which only an additional family justifies.
        if bagged_plan.families and bagged_plan.families >= plan.families:
            return bagged_plan
    min_size = max(MIN_SUBSET_SIZE, context.class_count)
    while not plan.default_models and size // 2 >= min_size:
        size //= 2
        plan = _select_models(
            context, sampling.model_copy(update={"size": size}), families, budget, image_encoder
        )
    if not plan.default_models:
        raise InvalidInput(
            f"No model of families={list(families)} can be fitted to {context.column_count:,} "
            f"encoded columns within search_budget={budget}. Raise it, or use fewer features.",
            "search_budget",
        )
    return plan


def build_sampling(context: StudyContext, is_single_fold: bool) -> SamplingSpec:
    if is_single_fold:
        fold_count, bagged_count = LARGE_FOLD_COUNT, 1
    elif context.is_time_ordered:
        fold_count, bagged_count = TIME_FOLD_COUNT, SCORED_TIME_FOLD_COUNT
    else:
        fold_count, bagged_count = FOLD_COUNT, FOLD_COUNT
    fold_count = min(fold_count, context.max_fold_count)
    # In time order, a fold trains on the earliest rows, which must have two classes.
    folds = [
        fold
        for fold in range(fold_count)
        if (fold + 1) / (fold_count + 1) >= context.single_class_fraction or fold == fold_count - 1
    ]
    return SamplingSpec(
        seed=context.seed,
        folds=fold_count,
        includes_validation=True,
        bagged_folds=tuple(folds[-bagged_count:]),
    )


def _select_models(
    context: StudyContext,
    sampling: SamplingSpec,
    families: Sequence[str],
    budget: int,
    image_encoder: str | None,
) -> SearchPlan:
    row_count = context.train_row_count + context.validation_row_count
    size = context.make_problem_size(sampling.count_available_rows(row_count), image_encoder)
    # In time order, each model is also refitted on all rows.
    fit_count = len(sampling.bagged_folds) + context.is_time_ordered
    seconds = BUDGET_SECONDS[context.mode] * compute_budget_growth(row_count) / fit_count
    seconds *= context.budget_factor
    default_models = list_default_models(size, context.suits_log_target)
    further_models = list_further_models(size, context.suits_log_target, context.seed)
    if context.uses_backbone(image_encoder):
        default_models = list_embedding_models(size, context.suits_log_target)
        further_models = [model for model in further_models if model not in default_models]
        if context.image_shape:
            # On embeddings alone, trees are the slowest family and the least accurate one.
            families = [family for family in families if family != "boosted_trees"] or families
    default_models, further_models = (
        [
            model.model_copy(update={"image_encoder": image_encoder})
            for model in models
            if model.family in families
        ]
        for models in (default_models, further_models)
    )
    further_models = further_models[: FURTHER_MODELS_PER_BUDGET * (budget - 1)]
    selected, skipped = _select_within_time(
        default_models, context, sampling, size, seconds * budget
    )
    screened, unscreened = _select_within_time(
        further_models, context, sampling, size, seconds * (budget - 1)
    )
    return SearchPlan(sampling, selected, screened, skipped + unscreened)


def _select_within_time(
    models: Sequence[ModelSpec],
    context: StudyContext,
    sampling: SamplingSpec,
    size: ProblemSize,
    seconds: float,
) -> tuple[list[ModelSpec], list[ModelSpec]]:
    """Return the models that fit into `seconds` for one fold, in order, and the others."""
    selected, skipped = [], []
    for model in models:
        overhead = get_cost(model, size).estimate_overhead_seconds(size.row_count // FOLD_COUNT)
        sized_model = limit_training_time(model, size, MAX_CANDIDATE_FRACTION * seconds - overhead)
        if sized_model and _is_within_limits(sized_model, context, sampling):
            selected.append(sized_model)
            seconds -= get_cost(sized_model, size).estimate_seconds() + overhead
        else:
            skipped.append(model)
    return selected, skipped


def _is_within_limits(model: ModelSpec, context: StudyContext, sampling: SamplingSpec) -> bool:
    return is_within_limits(
        context.resolve_fit(model, 0, sampling.list_fold_specs()[-1], None), context
    )
