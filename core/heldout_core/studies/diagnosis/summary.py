"""Turning a diagnosis's measurements into its remedies, its text and its plot."""

import math

from heldout_core.evaluation.metrics import LOSSES, Scorer, get_metric_bounds
from heldout_core.formatting import format_number
from heldout_core.models.base import ModelSpec
from heldout_core.plotting.plots import Bars
from heldout_core.schema import Row
from heldout_core.studies.context import StudyContext
from heldout_core.studies.diagnosis.gains import (
    Gain,
    Variant,
    choose_diagnosis,
    compute_gains,
    has_signal,
)
from heldout_core.studies.diagnosis.objective import CLASS_WEIGHTED_LOSS, HeldOutScores, Objective
from heldout_core.studies.diagnosis.remedies import (
    BACKBONE,
    CLEANER_LABELS,
    FEWER_COLUMNS,
    LARGER_SEARCH,
    MORE_DATA,
)
from heldout_core.studies.diagnosis.schema import Decision, DiagnosisSummary, Remedy
from heldout_core.studies.panels import get_axis_label

# A floor for the error that `min_gain` multiplies: relative gains on a tiny error are irrelevant.
MIN_BASELINE_ERROR_FRACTION = 0.1
MAX_WEAK_CLASSES_IN_TEXT = 3
CAUSE_BY_REMEDY = {
    BACKBONE: "is held back by learning from raw pixels",
    MORE_DATA: "is held back by too few rows",
    FEWER_COLUMNS: "is held back by columns that add more noise than signal",
    CLEANER_LABELS: "is held back by wrong labels in its training rows",
    LARGER_SEARCH: "is held back by the few settings that its search tried",
}
CAUSE_BY_DIAGNOSIS = {
    "high_bias": "is too rigid for this data",
    "high_variance": "is too flexible for this many rows",
    "near_limit": "is near the limit of these columns",
    "inconclusive": "has no single fault that the held-out rows can prove",
    "no_signal": "has found no signal in these columns",
}


def evaluate_variants(
    base: HeldOutScores,
    variants: list[Variant],
    objective: Objective,
    context: StudyContext,
    min_gain: float,
) -> Row:
    """Return the fields of `DiagnosisSummary` that follow from the held-out predictions."""
    baseline = objective.score_baseline(base.predictions.indices)
    min_error = MIN_BASELINE_ERROR_FRACTION * objective.get_error(baseline)
    if objective.metric == "rmse":
        min_error /= math.sqrt(MIN_BASELINE_ERROR_FRACTION)
    threshold = min_gain * max(objective.get_error(base), min_error)
    gains = compute_gains(base, variants, objective)
    diagnosis = "no_signal"
    if has_signal(base, variants, objective):
        diagnosis = choose_diagnosis(gains, threshold)
    remedies: list[Remedy] = []
    rejected_remedies: list[Remedy] = []
    for gain in gains:
        is_offered = diagnosis != "no_signal" and gain.is_proven(threshold)
        remedy = _build_remedy(gain, base, objective, context)
        if is_offered:
            remedies.append(remedy)
        else:
            rejected_remedies.append(remedy)
    return {
        "diagnosis": diagnosis,
        "threshold": threshold,
        "remedies": remedies,
        "rejected_remedies": rejected_remedies,
        "score_column": _get_score_column(objective, context),
        "scored_rows": len(base.predictions.indices),
        "scores": base.scores,
        "baseline_scores": baseline.scores,
    }


def _get_score_column(objective: Objective, context: StudyContext) -> str:
    is_squared = objective.metric == "loss" and not context.class_count
    return "validation_rmse" if is_squared else objective.column


def _build_remedy(
    gain: Gain, base: HeldOutScores, objective: Objective, context: StudyContext
) -> Remedy:
    is_bounded = math.isfinite(gain.low)
    metrics = context.shown_metrics if context.class_count else ["loss", "rmse"]
    scores = {f"validation_{metric}": gain.predict_score(base, metric) for metric in metrics}
    errors = gain.error.value, gain.error.low, gain.error.high
    lowest, highest = get_metric_bounds(objective.metric)
    value, *bounds = (min(max(objective.convert_score(error), lowest), highest) for error in errors)
    scores[objective.column] = value
    if (column := _get_score_column(objective, context)) != objective.column:
        value, *bounds = map(math.sqrt, (value, *bounds))
    scores[column] = value
    if is_bounded:
        scores |= {f"{column}_low": min(bounds), f"{column}_high": max(bounds)}
    return Remedy(
        remedy=gain.variant.remedy,
        action=gain.variant.action,
        treats=gain.variant.error_source,
        gain=gain.mean,
        gain_low=gain.low if is_bounded else None,
        gain_high=gain.high if is_bounded else None,
        **scores,
        is_extrapolated=gain.is_extrapolated,
        spec=gain.variant.spec,
    )


def score_decisions(
    model: ModelSpec, base: HeldOutScores, context: StudyContext
) -> Decision | None:
    if not context.is_imbalanced and not context.threshold:
        return None
    predictions, threshold = base.predictions, base.threshold
    positive_index = predictions.rows.feature_schema.positive
    scores = base.scores
    if threshold is None:
        threshold = predictions.choose_threshold(context.get_final_threshold(model), positive_index)
        scores = predictions.compute_scores(Scorer(positive_index, threshold), "validation")
    return Decision(
        threshold=threshold,
        recall=scores["validation_recall"],
        precision=scores["validation_precision"],
    )


def describe_cause(summary: DiagnosisSummary) -> str:
    """Return a predicate for the diagnosed model, such as "is too rigid for this data"."""
    cause = CAUSE_BY_DIAGNOSIS[summary.diagnosis]
    if summary.diagnosis not in ("high_bias", "high_variance"):
        return cause
    cause = CAUSE_BY_REMEDY.get(summary.remedies[0].remedy, cause)
    return f"{cause} ({summary.diagnosis.replace('_', ' ')})"


def get_score_name(column: str) -> str:
    if column == CLASS_WEIGHTED_LOSS:
        return "class-weighted loss"
    return get_axis_label(column.removeprefix("validation_"))


def format_diagnosis_text(
    summary: DiagnosisSummary, label: str, partition: str, train_row: Row
) -> str:
    """`partition` names the scored rows, and `train_row` has the model's training scores."""
    column = summary.score_column or ""
    score = summary.scores[column]
    sentences = [
        f"The diagnosed model is {label}.",
        f"Its {get_score_name(column)} is "
        f"{'undefined' if score is None else format_number(score, 4)} on {partition}.",
        f"It {describe_cause(summary)}.",
    ]
    if summary.remedies:
        sentences.append(f"It helps to {summary.remedies[0].action}.")
    else:
        sentences.append("No change that was tried clearly helps.")
    train_metric = "rmse" if "train_rmse" in train_row else "loss"
    sentences.append(
        f"Its training {get_axis_label(train_metric)} is "
        f"{format_number(train_row[f'train_{train_metric}'], 4)}; a gap to the held-out rows hints "
        "at variance, but does not measure it."
    )
    sentences += [
        f"Class '{weak_class.class_name}' is poor {weak_class.poor}."
        for weak_class in summary.weak_classes[:MAX_WEAK_CLASSES_IN_TEXT]
    ]
    return " ".join(sentences)


def build_remedy_bars(summary: DiagnosisSummary) -> Bars:
    """Plot the gains in the units of `summary.score_column`."""
    column, threshold = summary.score_column or "", summary.threshold or 0
    base_score = summary.scores[column] or 0
    sign = -1 if column.endswith(LOSSES) else 1
    if column == "validation_rmse" and summary.metric == "loss":
        threshold = base_score - math.sqrt(max(base_score**2 - threshold, 0))
    rows = [remedy.model_dump() for remedy in (*summary.remedies, *summary.rejected_remedies)]

    def compute_interval(row: Row) -> tuple[float | None, float | None]:
        if f"{column}_low" not in row:
            return None, None
        ends = [sign * (row[f"{column}_{end}"] - base_score) for end in ("low", "high")]
        return min(ends), max(ends)

    change = "fall" if sign < 0 else "rise"
    return Bars(
        x_label=f"{change} in {get_score_name(column)}, from {format_number(base_score, 4)}",
        # The table has the details that an action lists in parentheses.
        labels=[row["action"].replace("`", "").partition(" (")[0] for row in rows],
        series={"gain": [sign * (row[column] - base_score) for row in rows]},
        intervals=[compute_interval(row) for row in rows],
        mark=(threshold, "least gain that counts"),
    )
