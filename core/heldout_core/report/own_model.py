"""The verdict's sentence on how far the user's own model is from the service's best."""

from heldout_core.evaluation.metrics import convert_to_loss
from heldout_core.formatting import format_count
from heldout_core.report.formatting import format_header, format_value
from heldout_core.report.inputs import ReportInputs
from heldout_core.report.subject import Subject
from heldout_core.schema import Row
from heldout_core.studies.gap import GapScores, GapSummary


def find_gap(inputs: ReportInputs, model_id: str) -> tuple[str, str, GapScores] | None:
    """Return the measured fit of this model's settings, its reference, and their scores."""
    for result in inputs.studies.values():
        summary = result.summary
        if isinstance(summary, GapSummary) and summary.gap and summary.model_id:
            measured_id = result.rows[0].model_dump()["model_id"]
            if inputs.models[measured_id][0].model == inputs.models[model_id][0].model:
                return measured_id, summary.model_id, summary.gap
    return None


def describe_gap(subject: Subject) -> str | None:
    """Compare on the test rows if they have scored both models, and else on held-out rows."""
    if not subject.is_own_model:
        return None
    inputs, evaluation = subject.inputs, subject.inputs.successful_evaluation
    if evaluation and (text := _describe_test_gap(subject, evaluation)):
        return text
    if inputs.is_from_other_run(subject.model_id) or not (
        found := find_gap(inputs, subject.model_id)
    ):
        return None
    measured_id, reference_id, gap = found
    rows_text = f"the {format_count(gap.scored_rows, 'validation row')}"
    if inputs.models[measured_id][1].scored_row_count:
        rows_text = f"the search's folds, with {format_count(gap.scored_rows, 'row')}"
    reference_score, score = (
        format_value(scores[f"validation_{gap.metric}"], gap.metric)
        for scores in (gap.reference_scores, gap.scores)
    )
    return (
        f"On {rows_text}, {_name_reference(inputs, reference_id)} has {format_header(gap.metric)} "
        f"{reference_score} against your model's {score}, "
        f"{_format_gain(gap.metric, gap.gain, gap.gain_low, gap.gain_high)}."
    )


def _describe_test_gap(subject: Subject, evaluation: Row) -> str | None:
    metric = subject.judged_metric
    reference = next((row for row in evaluation["rows"][:-1] if not row.get("made_outside")), None)
    if reference is None:
        return None
    for difference in evaluation["differences"]:
        if (difference["first"], difference["second"]) != (subject.model_id, reference["model_id"]):
            continue
        values = [difference[f"test_{metric}{suffix}"] for suffix in ("", "_low", "_high")]
        if None in values:
            return None
        gain, *bounds = (convert_to_loss(metric, value) for value in values)
        return (
            f"On the test rows, {_name_reference(subject.inputs, reference['model_id'])} has "
            f"{format_header(metric)} {format_value(reference[f'test_{metric}'], metric)}, "
            f"{_format_gain(metric, gain, min(bounds), max(bounds))}."
        )
    return None


def _name_reference(inputs: ReportInputs, model_id: str) -> str:
    is_winner = any(
        result.kind == "search" and getattr(result.summary.best, "model_id", None) == model_id
        for result in inputs.studies.values()
    )
    role = "the search's winner" if is_winner else "Heldout's best model"
    return f"{role} ({inputs.get_label(model_id)})"


def _format_gain(metric: str, gain: float, low: float | None, high: float | None) -> str:
    """`gain` is the reference's, over the user's model."""
    if not gain:
        return "which is a tie with yours"
    direction = "better" if gain > 0 else "worse"
    text = f"which is {direction} than yours by {format_value(abs(gain), metric)}"
    if low is None or high is None or low <= 0 <= high:
        return f"{text}, a difference that may be chance"
    low, high = sorted([abs(low), abs(high)])
    return f"{text} ({format_value(low, metric)} to {format_value(high, metric)})"
