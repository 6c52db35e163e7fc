"""Selection of the finalists among a run's models, by their validation scores."""

import math
from collections.abc import Iterable, Mapping, Sequence

from heldout_core.errors import InvalidInput
from heldout_core.evaluation.metrics import LOSSES, Metric, convert_score_or_error, get_rank_key
from heldout_core.fitting.fit import MAX_DEPTH, Fit, FitResult
from heldout_core.models.external.spec import ExternalSpec
from heldout_core.models.uploaded import UploadedSpec

BASELINE = "baseline"
# The errors of two good models on n rows differ by chance by about 1 / sqrt(n) of their size.
CHANCE_DEVIATIONS = 3


def choose_finalists(
    models: Mapping[str, tuple[Fit, FitResult]], metric: Metric, requested_ids: Sequence[str] | None
) -> list[str]:
    """Return `requested_ids`, or else the default finalists, with the champion first.

    The user's estimator as it was given leads the best model of each family.
    """
    if requested_ids is not None:
        for index, model_id in enumerate(requested_ids):
            reason: str | None = "is not in this run or another of your runs"
            if model_id in models:
                reason = _get_ineligibility_reason(*models[model_id])
            if reason:
                message = f"Model '{model_id}' {reason}. Use a model_id from a run's results."
                raise InvalidInput(message, f"models[{index}]")
        return _order_requested_models(list(dict.fromkeys(requested_ids)), models, metric)
    leader_ids = list_family_leaders(models, metric)
    own_models = {
        model_id: (fit, result)
        for model_id, (fit, result) in models.items()
        if is_own_model(fit) and _is_default_candidate(fit, result)
    }
    own_ids = list_family_leaders(own_models, metric) if own_models else []
    return list(dict.fromkeys([*own_ids, *leader_ids]))


def is_own_model(fit: Fit) -> bool:
    """Whether this is a fit of the user's estimator as it was given."""
    return isinstance(fit.model, ExternalSpec) and not fit.model.params


def _is_default_candidate(fit: Fit, result: FitResult) -> bool:
    return fit.is_candidate and not _get_ineligibility_reason(fit, result)


def list_family_leaders(models: Mapping[str, tuple[Fit, FitResult]], metric: Metric) -> list[str]:
    """Return the best model id of each family, the best first."""
    eligible = {
        model_id: (fit, result)
        for model_id, (fit, result) in models.items()
        if _is_default_candidate(fit, result)
    }
    if not eligible:
        raise InvalidInput(
            f"No model of this run can be a finalist ({len(models)} checked). "
            "Start a run with a `train` study.",
            "models",
        )
    scored = {
        model_id: (fit, result)
        for model_id, (fit, result) in eligible.items()
        if result.metrics["validation_loss"] is not None
    }
    if not scored:
        raise InvalidInput(
            "models is required, because the run has 0 validation rows to rank by. "
            "Name the models by model_id, with the champion first.",
            "models",
        )

    def get_preference(model_id: str) -> tuple[bool, tuple[float, float]]:
        # The ensemble already contains the bagged models, so a family prefers a single fit.
        fit, result = models[model_id]
        return bool(fit.sampling.bagged_folds), get_rank_key(result.metrics, metric)

    best_by_family: dict[str, str] = {}
    for model_id in sorted(_select_largest_train_size(scored), key=get_preference):
        best_by_family.setdefault(models[model_id][0].model.family, model_id)
    return _rank_models(best_by_family.values(), models, metric)


def choose_uploaded_finalist(
    models: Mapping[str, tuple[Fit, FitResult]], metric: Metric
) -> list[str]:
    """Return the best uploaded model's id, if any. It follows the other default finalists."""
    model_ids = [key for key, (fit, _) in models.items() if isinstance(fit.model, UploadedSpec)]
    return _rank_models(model_ids, models, metric)[:1]


def _order_requested_models(
    model_ids: Sequence[str], models: Mapping[str, tuple[Fit, FitResult]], metric: Metric
) -> list[str]:
    """An uploaded model's validation score is unchecked, so it leads only if it is named first."""
    uploaded_ids = [key for key in model_ids if isinstance(models[key][0].model, UploadedSpec)]
    # The sort is stable, so without validation rows the first requested id is the champion.
    ranking = _rank_models([key for key in model_ids if key not in uploaded_ids], models, metric)
    leading_ids = model_ids[:1] if model_ids[0] in uploaded_ids else []
    return list(dict.fromkeys([*leading_ids, *ranking, *uploaded_ids]))


def _rank_models(
    model_ids: Iterable[str], models: Mapping[str, tuple[Fit, FitResult]], metric: Metric
) -> list[str]:
    """Sort by validation score. A search's ensemble leads unless a model is clearly better.

    The ensemble was chosen on all unsealed rows, and the best of many other models often wins on
    the few validation rows by chance.
    """
    ranking = sorted(model_ids, key=lambda key: get_rank_key(models[key][1].metrics, metric))
    ensemble_ids = [key for key in ranking if models[key][0].depth == MAX_DEPTH]
    if not ensemble_ids:
        return ranking
    ensemble_result = models[ensemble_ids[0]][1]
    better_ids = [
        key
        for key in ranking
        if not models[key][0].sampling.bagged_folds
        and _is_clearly_better(models[key][1], ensemble_result, metric)
    ]
    return list(dict.fromkeys([*better_ids, ensemble_ids[0], *ranking]))


def _is_clearly_better(result: FitResult, ensemble_result: FitResult, metric: Metric) -> bool:
    if not (partition := ensemble_result.validation_partition):
        return False
    errors = []
    for metrics in result.metrics, partition.metrics:
        if (value := metrics[f"validation_{metric}"]) is None:
            return False
        errors.append(convert_score_or_error(metric, value))
    # Errors are concentrated in few rows where a model is nearly perfect, which adds noise.
    row_count = partition.row_count * (1 if metric in LOSSES else max(errors[1], 0))
    deviation = max(1 / math.sqrt(max(row_count, 1)), partition.relative_error)
    return bool(errors[0] < errors[1] * (1 - CHANCE_DEVIATIONS * deviation))


def _select_largest_train_size(models: Mapping[str, tuple[Fit, FitResult]]) -> list[str]:
    """Keep each model spec's fits on the most rows, since a better score on fewer is noise."""

    def get_spec_key(fit: Fit) -> str:
        return repr((fit.model, fit.sampling.bagged_folds))

    max_sizes: dict[str, float] = {}
    for fit, _ in models.values():
        spec_key = get_spec_key(fit)
        max_sizes[spec_key] = max(fit.sampling.size or math.inf, max_sizes.get(spec_key, 0))
    return [
        model_id
        for model_id, (fit, _) in models.items()
        if (fit.sampling.size or math.inf) == max_sizes[get_spec_key(fit)]
    ]


def _get_ineligibility_reason(fit: Fit, result: FitResult) -> str | None:
    if fit.model.trivial:
        return "is a trivial baseline"
    if result.state != "fitted":
        return f"has {result.state}"
    if fit.sampling.demonstration:
        return f"was fitted on {fit.sampling.demonstration}, as a demonstration"
    if fit.model.is_external and fit.sampling.includes_validation:
        return "was fitted on folds only to analyse the estimator, and has no test predictions"
    if fit.sampling.includes_validation and not fit.sampling.bagged_folds:
        return "is one fold of a search, whose rows name the models that can be finalists"
    if fit.model.demonstrates:
        return f"is a demonstration of {fit.model.demonstrates}"
    if fit.sampling.folds and not fit.sampling.bagged_folds:
        return "was fitted on a fold, and only the study's summary.refit can be a finalist"
    return None
