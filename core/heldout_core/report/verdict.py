"""The verdict: at most six sentences at the top of the report, and the tables of their numbers."""

import re

from heldout_core.evaluation.metrics import get_rank_key
from heldout_core.formatting import format_count
from heldout_core.report.advice import describe_diagnosis
from heldout_core.report.evaluation_text import (
    compare_with_validation,
    describe_test_result,
    describe_threshold_goal,
)
from heldout_core.report.formatting import format_header
from heldout_core.report.grids import build_grid
from heldout_core.report.inputs import ReportInputs
from heldout_core.report.own_model import describe_gap
from heldout_core.report.schema import Grid, Statement
from heldout_core.report.subject import Subject
from heldout_core.report.trust import describe_trust, list_experiment_rows, warn_about_scores
from heldout_core.schema import Row
from heldout_core.studies.model_selection import BASELINE
from heldout_core.studies.teaching.base import TeachingSummary

MAX_SENTENCES = 6
SENTENCE_BOUNDARY = re.compile(r"(?<=[.!?])\s+(?=[A-Z])")
# By chance, the best of many uninformative models beats the baseline's loss by a fraction of up to
# about this number divided by the scored row count.
CHANCE_MARGIN = 8

type TopicTexts = list[tuple[str, str | None]]


def build_verdict(inputs: ReportInputs, subject: Subject | None) -> list[Statement]:
    warning = warn_about_scores(inputs)
    trust = None if warning else describe_trust(inputs, subject)
    test_text = describe_test_result(inputs, subject)
    texts: TopicTexts
    if subject and (evaluation := inputs.successful_evaluation):
        texts = [
            ("test", test_text),
            ("best", describe_gap(subject)),
            ("threshold", describe_threshold_goal(evaluation)),
            ("warning", warning),
            ("trust", trust),
            ("diagnosis", describe_diagnosis(subject)),
        ]
        if not subject.is_own_model or _count_sentences(texts) < MAX_SENTENCES:
            texts.insert(1, ("best", compare_with_validation(subject, evaluation)))
    else:
        texts = [("warning", warning), ("state", _describe_state(inputs))]
        if subject and not is_teaching_run(inputs):
            texts += [
                ("best", _describe_best_model(subject)),
                ("best", describe_gap(subject)),
                ("trust", trust),
                ("diagnosis", describe_diagnosis(subject)),
            ]
        else:
            scope = None if warning else describe_trust(inputs, None)
            other_texts = [test_text, scope, *(text for _, text in texts)]
            sentence_count = MAX_SENTENCES - sum(text is not None for text in other_texts)
            texts += [*_describe_studies(inputs, sentence_count), ("trust", scope)]
        texts.append(("test", test_text))
    return [
        Statement.model_validate({"topic": topic, "text": text}) for topic, text in texts if text
    ]


def build_verdict_tables(inputs: ReportInputs, subject: Subject | None) -> list[Grid]:
    """Return the scores that the verdict states. Those of remedies are in their own section."""
    tables = []
    if subject and not is_teaching_run(inputs):
        rows = _list_score_rows(subject)
        columns = ["model", "scored_on", "rows", *subject.metrics, subject.judged_metric]
        columns += [
            name for name in ("loss_share", "earlier_looks") if any(name in r for r in rows)
        ]
        title = "With 95% intervals for the test rows" if inputs.successful_evaluation else ""
        tables.append(build_grid(title, rows, list(dict.fromkeys(columns))))
    if experiment_rows := list_experiment_rows(inputs):
        tables.append(build_grid("The checks' quick model", experiment_rows))
    return tables


def _list_score_rows(subject: Subject) -> list[Row]:
    inputs, baseline_label = subject.inputs, subject.inputs.get_label(BASELINE)

    def build_row(label: str, scored_on: str, row_count: int, scores: Row, partition: str) -> Row:
        return {"model": label, "scored_on": scored_on, "rows": row_count} | {
            name.removeprefix(f"{partition}_"): value
            for name, value in scores.items()
            if name.startswith(f"{partition}_")
        }

    rows = [
        build_row(label, f"{subject.row_noun}s", subject.row_count, scores, "validation")
        for label, scores in (
            (subject.label, subject.scores),
            (baseline_label, subject.baseline_scores),
        )
        if scores and subject.row_count
    ]
    if not (evaluation := inputs.successful_evaluation):
        if inputs.prior_look_count and rows:
            rows[0]["earlier_looks"] = inputs.prior_look_count
        return rows
    row_count = inputs.preparation["split"]["test"]
    test_rows = [
        build_row(subject.label, "test rows", row_count, evaluation["rows"][0], "test"),
        build_row(baseline_label, "test rows", row_count, evaluation["rows"][-1], "test"),
    ]
    if evaluation["prior_looks"]:
        test_rows[0]["earlier_looks"] = evaluation["prior_looks"]
    if outliers := evaluation.get("outliers"):
        scored_on = f"test rows but the worst {outliers['row_count']:,}"
        row_count -= outliers["row_count"]
        row = build_row(subject.label, scored_on, row_count, outliers, "test")
        test_rows.append(row | {"loss_share": outliers["loss_share"]})
    rule = evaluation.get("threshold_rule") or {}
    if goals := {name: rule[name] for name in ("recall", "precision") if rule.get(name)}:
        test_rows.append({"model": "the threshold's goal"} | goals)
    return test_rows + rows


def _count_sentences(texts: TopicTexts) -> int:
    return sum(len(SENTENCE_BOUNDARY.split(text)) for _, text in texts if text)


def is_teaching_run(inputs: ReportInputs) -> bool:
    summaries = [result.summary for result in inputs.studies.values()]
    is_teaching = [isinstance(summary, TeachingSummary) for summary in summaries]
    return bool(summaries) and all(is_teaching) and not inputs.evaluation


def _describe_state(inputs: ReportInputs) -> str | None:
    total = format_count(len(inputs.spec["studies"]), "study", "studies")
    progress = f"{len(inputs.studies)} of {total} done"
    return {
        "queued": f"The run is waiting for a worker, with {progress}.",
        "running": f"The run is under way, with {progress}, so this may change.",
        "cancelled": f"The run was cancelled with {progress}, and resuming it does the rest.",
        "failed": f"The run failed with {progress}. {inputs.error}",
    }.get(inputs.state)


def _describe_best_model(subject: Subject) -> str:
    scores, baseline_scores, metric = subject.scores, subject.baseline_scores, subject.judged_metric
    role = "Your model" if subject.is_own_model else "The best model"
    text = (
        f"{role} is {subject.label}: on {subject.rows_text} it has "
        f"{subject.format_scores(scores, 'validation', with_details=True)}"
    )
    if not baseline_scores:
        return f"{text}."
    baseline_text = subject.format_scores(baseline_scores, "validation")
    text += f", against {baseline_text} for {subject.baseline_name}"
    if get_rank_key(scores, metric) >= get_rank_key(baseline_scores, metric):
        failure = "it does not beat" if subject.is_own_model else "no model beats"
        return f"{text}, and {failure} that in {format_header(metric)}."
    loss_ratio = scores["validation_loss"] / (baseline_scores["validation_loss"] or 1)
    has_no_signal = subject.diagnosis and subject.diagnosis.diagnosis == "no_signal"
    if has_no_signal or 1 - CHANCE_MARGIN / subject.row_count < loss_ratio < 1:
        return f"{text}, and so small a lead may be chance."
    return f"{text}."


def _describe_studies(inputs: ReportInputs, sentence_count: int) -> TopicTexts:
    """Lead with the first sentences of each teaching study, or say why no model is ranked."""
    texts = [
        result.summary.text
        for result in inputs.studies.values()
        if isinstance(result.summary, TeachingSummary)
    ][:sentence_count]
    if texts:
        count = sentence_count // len(texts)
        return [("result", " ".join(SENTENCE_BOUNDARY.split(text)[:count])) for text in texts]
    if inputs.state != "succeeded":
        return []
    if not inputs.context.validation_row_count:
        return [("best", "The run has no validation rows, so its models are not ranked.")]
    return [("best", "No model of this run can be a finalist.")]
