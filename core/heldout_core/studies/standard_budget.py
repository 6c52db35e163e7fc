"""Reducing the standard studies, so that any accepted table runs within the limits and in time."""

from collections.abc import Callable, Sequence

from heldout_core.errors import InvalidInput
from heldout_core.formatting import format_list, round_significant
from heldout_core.models.trees.spec import TreesSpec
from heldout_core.schema import Finding
from heldout_core.studies.context import StudyContext
from heldout_core.studies.fit_limits import is_within_limits
from heldout_core.studies.kinds import Study
from heldout_core.studies.resampled import ResampledStudy
from heldout_core.studies.search.budget import MIN_SUBSET_SIZE, compute_budget_growth
from heldout_core.studies.train import Train

# The estimated seconds of one study on one core. They grow on large tables.
STUDY_SECONDS = {"fast": 8, "full": 120}
MIN_ROWS_PER_CLASS = 5
FALLBACK_ROUNDS = 10


def reduce_studies(
    studies: Sequence[Study], context: StudyContext, on_finding: Callable[[Finding], None]
) -> list[Study]:
    """Return the studies that can run, some on fewer rows. A finding lists the changes."""
    retained: list[Study] = []
    reduced_names, omitted_names = [], []
    for study in studies:
        # The user's own estimator runs in the user's process, and is judged as it is given.
        is_exempt = study.uses_best or study.list_external_models()
        reduced_study = study if is_exempt else _reduce_study(study, context)
        if reduced_study is None:
            omitted_names.append(study.name)
            continue
        retained.append(reduced_study)
        if isinstance(reduced_study, ResampledStudy) and reduced_study.train_size:
            reduced_names.append(f"{study.name} ({reduced_study.train_size:,})")
    if all(study.uses_best for study in retained):
        train_size = min(_get_min_size(context), context.train_row_count)
        model = TreesSpec(rounds=FALLBACK_ROUNDS, patience=None)
        retained.insert(0, Train(name="trees", model=model, train_size=train_size))
        omitted_names = [name for name in omitted_names if name != "trees"]
        reduced_names.append(f"trees ({train_size:,})")
    sentences = []
    if reduced_names:
        sentences.append(
            f"To finish in time, these studies train on a subset of the "
            f"{context.train_row_count:,} training rows: {format_list(reduced_names)}."
        )
    if omitted_names:
        sentences.append(
            f"These studies would be too slow or too large, and are left out: "
            f"{format_list(omitted_names)}."
        )
    if sentences:
        message = " ".join([*sentences, "mode='full', or your own studies, allow more."])
        on_finding(Finding(code="studies_reduced", message=message))
    return retained


def _get_min_size(context: StudyContext) -> int:
    return max(MIN_SUBSET_SIZE, MIN_ROWS_PER_CLASS * context.class_count)


def _reduce_study(study: Study, context: StudyContext) -> Study | None:
    max_seconds = STUDY_SECONDS[context.mode] * compute_budget_growth(context.train_row_count)
    # The square leaves more of a large table's time to the search, which yields the champion. A
    # study that would be left out for that gets the whole budget.
    preferred_seconds = max_seconds * context.budget_factor**2
    return _halve_rows(study, context, preferred_seconds) or _halve_rows(
        study, context, max_seconds
    )


def _halve_rows(study: Study, context: StudyContext, max_seconds: float) -> Study | None:
    """Halve the study's training rows until its estimated time is within `max_seconds`."""
    while not _is_within_budget(study, context, max_seconds):
        if not isinstance(study, ResampledStudy):
            return None
        train_size = int(round_significant((study.train_size or context.train_row_count) // 2, 2))
        if train_size < _get_min_size(context):
            return None
        study = study.model_copy(update={"train_size": train_size})
    return study


def _is_within_budget(study: Study, context: StudyContext, max_seconds: float) -> bool:
    if not isinstance(study, ResampledStudy):
        # A search plans within its own budget, and raises if nothing fits into that.
        try:
            study.resolve_defaults(context).plan(context, {})
        except InvalidInput:
            return False
        return True
    try:
        fits = study.resolve_defaults(context).plan(context, {})
    except InvalidInput:
        # Fewer rows are no remedy. `RunSpec.resolve_defaults` reports the cause.
        return True
    if not all(is_within_limits(fit, context) for fit in fits):
        return False
    # A network on pixels is the purpose of a run on images, however long it takes.
    return context.is_image_data or sum(map(context.estimate_seconds, fits)) <= max_seconds
