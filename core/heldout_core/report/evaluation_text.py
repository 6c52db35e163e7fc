"""The verdict's sentences on the test evaluation."""

from heldout_core.evaluation.metrics import LOSSES
from heldout_core.formatting import format_count, format_list
from heldout_core.report.formatting import format_header, format_interval, format_value
from heldout_core.report.inputs import ReportInputs
from heldout_core.report.subject import Subject
from heldout_core.schema import Row

SEALED_TEXT = "The test rows are sealed: no model has been scored on them."
# Two errors are far apart beyond the first ratio, or beyond the second if chance is ruled out.
FAR_RATIO, SIGNIFICANT_FAR_RATIO = 1.25, 1.1
# The baseline's error changes by at least this factor where the target's distribution differs.
SHIFT_RATIO = 1.15


def describe_test_result(inputs: ReportInputs, subject: Subject | None) -> str:
    if not (evaluation := inputs.evaluation):
        if not inputs.prior_look_count:
            return SEALED_TEXT
        return (
            "This run has not been tested, but some or all of its test rows have had "
            f"{format_count(inputs.prior_look_count, 'look')} from other runs, so its test score "
            "will be too good if those scores guided it."
        )
    if inputs.has_hidden_scores:
        return (
            f"The test rows have scored {inputs.get_label(evaluation['champion'])}. The scores are "
            "hidden until the share's administrator releases them."
        )
    if not inputs.successful_evaluation or subject is None:
        return evaluation["error"] or "The test evaluation is under way."
    champion, baseline = evaluation["rows"][0], evaluation["rows"][-1]
    text = (
        f"On the {format_count(inputs.preparation['split']['test'], 'test row')}, {subject.label} "
        f"predicts {_describe_target(subject)} with "
        f"{subject.format_scores(champion, 'test', with_details=True)}, against "
        f"{subject.format_scores(baseline, 'test')} for {subject.baseline_name}"
    )
    if look_count := evaluation["prior_looks"]:
        text += f"; {format_count(look_count, 'earlier evaluation')} had scored some of these rows"
    if champion.get("made_outside"):
        text += (
            "; this score was made outside Heldout, which cannot know whether the model was "
            "trained or tuned on the test rows"
        )
    return f"{text}."


def _describe_target(subject: Subject) -> str:
    inputs = subject.inputs
    if inputs.positive_name is None or subject.metrics == ["accuracy", "loss"]:
        return f"'{inputs.target_name}'"
    return f"whether '{inputs.target_name}' is '{inputs.positive_name}'"


def describe_external_models(labels: list[str], uses_share: bool) -> str:
    """Say what the seal cannot know about predictions that were made outside the service."""
    text = f"The predictions of {format_list(labels)} were made outside Heldout."
    if uses_share:
        return (
            f"{text} It never handed out the test labels, but cannot know whether their maker had "
            "them from elsewhere, as with a public table."
        )
    return (
        f"{text} It cannot know which rows the model was trained or tuned on: whoever has the "
        "whole file could have used the test rows, and then these scores are too good."
    )


def compare_with_validation(subject: Subject, evaluation: Row) -> str | None:
    """Say whether the test confirms the held-out score, and if not, why."""
    champion, confirmations = evaluation["rows"][0], []
    # R² also depends on the spread of the target, so it can move while the error does not.
    for metric in subject.judged_metric, "r2":
        expected, actual = (
            subject.scores.get(f"validation_{metric}"),
            champion.get(f"test_{metric}"),
        )
        if expected is None or actual is None:
            continue
        name = f"Its test {format_header(metric)}"
        reference = f"the {format_value(expected, metric)} that it had on {subject.rows_text}"
        low, high = champion[f"test_{metric}_low"], champion[f"test_{metric}_high"]
        is_in_interval = low is None or low <= expected <= high
        ratio = _compute_error_ratio(metric, actual, expected)
        max_ratio = FAR_RATIO if is_in_interval else SIGNIFICANT_FAR_RATIO
        if 1 / max_ratio <= ratio <= max_ratio:
            confirmations.append(f"{name} is close to {reference}.")
            continue
        reason = _explain_by_outliers(subject, evaluation, metric, ratio)
        reason = reason or _explain_difference(subject, evaluation, ratio, is_in_interval)
        return f"{name} is {'worse' if ratio > 1 else 'better'} than {reference}, {reason}."
    return next(iter(confirmations), None)


def describe_threshold_goal(evaluation: Row) -> str | None:
    rule, champion = evaluation.get("threshold_rule") or {}, evaluation["rows"][0]
    metric = next((name for name in ("recall", "precision") if rule.get(name)), None)
    if metric is None:
        return None
    goal, column = rule[metric], f"test_{metric}"
    text = f"The threshold was chosen for {metric} {format_value(goal, metric)}"
    if (score := champion[column]) is None:
        return f"{text}, which is undefined on the test rows."
    if score >= goal:
        return f"{text}, and the test met that goal with {format_value(score, metric)}."
    text += f", and the test missed that goal with {format_value(score, metric)}"
    if format_interval(champion, column) and champion[f"{column}_high"] >= goal:
        text += ", by a margin that may be chance"
    return f"{text}."


def _compute_error_ratio(metric: str, score: float, reference_score: float) -> float:
    if metric not in LOSSES:
        score, reference_score = 1 - score, 1 - reference_score
    if not reference_score:
        return float("inf") if score else 1.0
    # 1 - R² is a squared error.
    return float((score / reference_score) ** (0.5 if metric == "r2" else 1))


def _explain_by_outliers(
    subject: Subject, evaluation: Row, metric: str, ratio: float
) -> str | None:
    outliers = evaluation.get("outliers")
    if not outliers or ratio < 1 or outliers[f"test_{metric}"] is None:
        return None
    remaining_ratio = _compute_error_ratio(
        metric, outliers[f"test_{metric}"], subject.scores[f"validation_{metric}"]
    )
    # They are the cause only if they account for most of the difference.
    if remaining_ratio - 1 > (ratio - 1) / 2:
        return None
    verb, pronoun = ("causes", "it") if outliers["row_count"] == 1 else ("cause", "them")
    return (
        f"because {format_count(outliers['row_count'], 'test row')} {verb} "
        f"{format_value(outliers['loss_share'], 'share')} of the loss: without {pronoun}, the "
        f"model has {subject.format_scores(outliers, 'test')}"
    )


def _explain_difference(
    subject: Subject, evaluation: Row, ratio: float, is_in_interval: bool
) -> str:
    inputs = subject.inputs
    if is_in_interval:
        return "by a margin that chance can explain with this many test rows"
    if subject.is_uploaded and ratio > 1:
        return "possibly because the model was trained or tuned on those rows"
    metric = "loss" if inputs.context.class_count else "rmse"
    if baseline_score := (subject.baseline_scores or {}).get(f"validation_{metric}"):
        shift = (evaluation["rows"][-1][f"test_{metric}"] or baseline_score) / baseline_score
        if (shift > SHIFT_RATIO and ratio > 1) or (shift < 1 / SHIFT_RATIO and ratio < 1):
            return (
                f"because '{inputs.target_name}' is distributed differently in the test rows, "
                f"where {subject.baseline_name} is {'worse' if ratio > 1 else 'better'} too"
            )
    if inputs.context.is_time_ordered:
        return "probably because the test rows are later, and the data changes over time"
    if inputs.context.grouped_by == "groups":
        return "probably because the test rows are of other groups, and groups differ"
    if ratio < 1 and (evaluation["refit"] or subject.row_noun != "validation row"):
        return "probably because the tested model has learned from more rows than the scored ones"
    split = inputs.spec["split"]
    if split["test_dataset"] or split["column"]:
        return "probably because the test rows that you supplied differ from the others"
    if ratio > 1:
        return "probably because the model was chosen on those rows, which flatters that score"
    return "probably because those rows were a harder sample"
