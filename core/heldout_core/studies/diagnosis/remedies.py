"""The changes that a diagnosis tries on a model."""

import json
import math
from dataclasses import dataclass, replace

from heldout_core import limits
from heldout_core.models.base import ImageShape, ProblemSize
from heldout_core.models.cnn.advice import choose_shift
from heldout_core.models.cnn.spec import CnnSpec
from heldout_core.models.families import Learner, get_advice, get_cost
from heldout_core.models.linear.spec import LinearSpec
from heldout_core.models.mlp.spec import MlpSpec
from heldout_core.models.trees.spec import TreesSpec
from heldout_core.studies.context import StudyContext
from heldout_core.studies.diagnosis.schema import ErrorSource
from heldout_core.studies.resampled import Candidate

UNCHANGED, FEWER_ROWS, MORE_DATA, OTHER_FAMILY = "none", "fewer_rows", "more_data", "other_family"
FEWER_COLUMNS, CLEANER_LABELS, LARGER_SEARCH = "fewer_columns", "cleaner_labels", "larger_search"
BACKBONE = "backbone"
ERROR_SOURCE_BY_REMEDY: dict[str, ErrorSource] = {
    BACKBONE: "high_bias",
    "more_capacity": "high_bias",
    "weaker_regularization": "high_bias",
    "longer_training": "high_bias",
    LARGER_SEARCH: "high_bias",
    MORE_DATA: "high_variance",
    FEWER_ROWS: "high_variance",
    FEWER_COLUMNS: "high_variance",
    CLEANER_LABELS: "high_variance",
    "less_capacity": "high_variance",
    "stronger_regularization": "high_variance",
    "augmentation": "high_variance",
}
COLLECT_ROWS = "collect twice as many rows"
SMALL_TRAIN_SIZE = 2000
LARGE_TRAIN_SIZE = 100_000
# A remedy within this multiple of the diagnosed model's time is exempt from `max_seconds`.
MAX_TIME_RATIO = 20
# For `"best"`, all changed models together may take this multiple of its time, or `max_seconds`.
MAX_BEST_TIME_RATIO = 2


@dataclass(frozen=True)
class CostLimits:
    """Limits on a remedy that is more expensive than the diagnosed model."""

    max_terms: int
    max_cells: int
    max_seconds: float


COST_LIMITS = {
    "fast": CostLimits(max_terms=1000, max_cells=40_000_000, max_seconds=15),
    "full": CostLimits(max_terms=2500, max_cells=150_000_000, max_seconds=120),
}


def make_default_network(context: StudyContext, row_count: int) -> MlpSpec:
    is_fast = context.mode == "fast"
    if context.is_image_data:
        return MlpSpec(hidden=[256], batch_size=256, epochs=15 if is_fast else 50, patience=5)
    if row_count < SMALL_TRAIN_SIZE:
        return MlpSpec(hidden=[64, 64], batch_size=32, epochs=100 if is_fast else 300, patience=15)
    if row_count < LARGE_TRAIN_SIZE:
        return MlpSpec(epochs=35 if is_fast else 80, patience=7)
    return MlpSpec(batch_size=512, learning_rate=3e-3, epochs=8 if is_fast else 30, patience=3)


def make_default_cnn(image_shape: ImageShape, row_count: int) -> CnnSpec:
    """Shifts are the one augmentation that preserves the label of nearly any image."""
    if row_count < SMALL_TRAIN_SIZE:
        return CnnSpec(shift=choose_shift(image_shape), batch_size=32)
    return CnnSpec(shift=choose_shift(image_shape))


def build_unchanged_candidate(model: Learner, train_size: int | None) -> Candidate:
    return Candidate(model, train_size, {"remedy": UNCHANGED, "action": "the model as it is"})


def list_remedies(
    model: Learner, context: StudyContext, train_size: int | None, max_train_size: int
) -> tuple[list[Candidate], list[str]]:
    """Return the candidates, with `model` first, and the actions that exceed the cost limits."""
    row_count = train_size or max_train_size
    problem_size = _make_problem_size(context, row_count, model)
    candidates = [build_unchanged_candidate(model, train_size)]

    def add_candidate(remedy: str, action: str, variant: Learner, size: int | None) -> None:
        candidates.append(Candidate(variant, size, {"remedy": remedy, "action": action}))

    if 2 * row_count <= max_train_size:
        size = min(max_train_size, 4 * row_count)
        add_candidate(MORE_DATA, f"train on {size:,} rows", model, size)
    else:
        for size in row_count // 2, row_count // 4:
            if size >= max(context.class_count, 4):
                add_candidate(FEWER_ROWS, f"train on {size:,} rows", model, size)
    variants = [
        (remedy, _describe_update(update), model.apply_settings(update))
        for remedy, updates in get_advice(model, problem_size).list_variations().items()
        for update in updates
    ]
    if backbone := context.get_remedy_backbone(model.image_encoder):
        variants.insert(0, (BACKBONE, *_switch_to_backbone(model, backbone, context)))
    defaults: list[Learner] = [LinearSpec(), make_default_network(context, row_count), TreesSpec()]
    if context.image_shape and not context.uses_backbone(model.image_encoder):
        defaults.append(make_default_cnn(context.image_shape, row_count))
    for default_model in defaults:
        if default_model.family != model.family:
            variant = default_model.model_copy(
                update={"class_weight": model.class_weight, "image_encoder": model.image_encoder}
            )
            variants.append((OTHER_FAMILY, f"use {default_model.get_label()}", variant))
    seen_settings, skipped_actions = [model.get_settings()], []
    remaining_seconds = math.inf
    if context.best_fit:
        remaining_seconds = max(
            COST_LIMITS[context.mode].max_seconds,
            MAX_BEST_TIME_RATIO * get_cost(model, problem_size).estimate_seconds(),
        )
    for remedy, action, variant in variants:
        if variant.get_settings() in seen_settings:
            continue
        variant_size = _make_problem_size(context, row_count, variant)
        seconds = get_cost(variant, variant_size).estimate_seconds()
        is_allowed = _is_within_limits(variant, model, variant_size, context)
        if not is_allowed or seconds > remaining_seconds:
            skipped_actions.append(action)
        else:
            remaining_seconds -= seconds
            seen_settings.append(variant.get_settings())
            add_candidate(remedy, action, variant, train_size)
    return candidates, skipped_actions


def _make_problem_size(context: StudyContext, row_count: int, model: Learner) -> ProblemSize:
    """The limits on remedies assume that every encoded column is a feature and a number."""
    size = context.make_problem_size(row_count, model.image_encoder)
    return replace(size, feature_count=None, number_count=None)


def _switch_to_backbone(
    model: Learner, backbone: str, context: StudyContext
) -> tuple[str, Learner]:
    """Return the action and the changed model, with the default scaling of embeddings."""
    action = describe_backbone_action(backbone)
    if model.requires_pixels:
        model = LinearSpec(class_weight=model.class_weight)
        action = f"use a linear model, and {action}"
    variant = model.model_copy(update={"image_encoder": backbone, "scaling": None})
    return action, context.resolve_model(variant)


def describe_backbone_action(backbone: str) -> str:
    return f"set `image_encoder` to the pretrained backbone {backbone}"


def _describe_update(update: dict[str, object]) -> str:
    def format_value(value: object) -> str:
        if value is None or isinstance(value, bool):
            return json.dumps(value)
        return format(value, "g" if isinstance(value, float) else "")

    return "set " + ", ".join(f"{name} to {format_value(value)}" for name, value in update.items())


def _is_within_limits(
    variant: Learner, model: Learner, size: ProblemSize, context: StudyContext
) -> bool:
    """Whether `variant` of `model` is a valid spec within the mode's and the service's limits."""
    try:
        variant.model_validate(variant.model_dump())
    except ValueError:
        return False
    cost_limits = COST_LIMITS[context.mode]
    term_count = variant.preprocessing_config.count_terms(size.column_count)
    cell_count = term_count * (size.row_count + context.validation_row_count)
    adds_terms = term_count > model.preprocessing_config.count_terms(size.column_count)
    if adds_terms and (term_count > cost_limits.max_terms or cell_count > cost_limits.max_cells):
        return False
    max_seconds = max(
        cost_limits.max_seconds, MAX_TIME_RATIO * get_cost(model, size).estimate_seconds()
    )
    cost = get_cost(variant, size)
    half_size = ProblemSize(size.row_count // 2 + 1, 0, 0)
    return (
        cost.estimate_seconds() <= max_seconds
        and get_cost(variant, half_size).get_max_epochs() <= limits.EPOCHS
        and cost.count_parameters() * cost.count_stored_copies() <= limits.PARAMETERS
    )
