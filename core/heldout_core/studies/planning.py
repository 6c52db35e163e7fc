"""A study's later rounds, which are planned from the results of finished fits."""

from collections.abc import Mapping

from heldout_core.errors import InvalidInput
from heldout_core.fitting.fit import Fit, FitResult
from heldout_core.studies.best_model import freeze_model
from heldout_core.studies.context import StudyContext
from heldout_core.studies.fit_limits import check_fit, check_run_totals
from heldout_core.studies.model_selection import list_family_leaders
from heldout_core.studies.study import FitResults, StudySpec


def bind_best_model(
    study: StudySpec, context: StudyContext, models: Mapping[str, tuple[Fit, FitResult]]
) -> tuple[StudySpec, StudyContext]:
    """Replace `"best"`. Each round gets the same model, since its own fits are no candidates."""
    accepted_models = {
        model_id: (fit, result)
        for model_id, (fit, result) in models.items()
        if study.accepts_best(fit.model)
    }
    try:
        fit, result = models[list_family_leaders(accepted_models, context.metric)[0]]
    except InvalidInput:
        raise InvalidInput(
            "model='best' requires a fitted model with validation scores that this study accepts, "
            "but no other study has one. Name a model."
        ) from None
    context = context.model_copy(update={"best_fit": fit})
    return study.bind_best(freeze_model(fit, result)).resolve_defaults(context), context


def plan_next_fits(
    study: StudySpec, context: StudyContext, fit_results: FitResults
) -> tuple[list[Fit], dict[str, FitResult]]:
    """Return the next fits, and a failure for each of those that exceeds a limit."""
    fits = context.add_dependencies(study.plan(context, fit_results))
    if context.best_fit:
        fits = [fit.model_copy(update={"is_candidate": False}) for fit in fits]
    stored_fits = {fit.key: fit for fit in context.stored_fits.values()}
    new_fits = [fit for fit in fits if fit.key not in stored_fits]
    if new_fits:
        check_run_totals([*stored_fits.values(), *new_fits], context)
    failures = {}
    for fit in new_fits:
        try:
            check_fit(fit, context)
        except InvalidInput as error:
            failures[fit.key] = FitResult.from_error(error.message, context.class_count)
    return fits, failures
