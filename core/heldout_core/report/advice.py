"""The verdict's sentences on what holds a model back, and on what to do next."""

from heldout_core.evaluation.metrics import convert_to_loss
from heldout_core.report.formatting import (
    format_header,
    format_interval,
    format_value,
    join_phrases,
)
from heldout_core.report.inputs import ReportInputs
from heldout_core.report.subject import Subject
from heldout_core.report.trust import list_target_leaks
from heldout_core.studies.best_model import uses_best
from heldout_core.studies.diagnosis.schema import DiagnosisSummary, Remedy
from heldout_core.studies.diagnosis.summary import describe_cause

MAX_WEAK_CLASSES = 2
NOUN_BY_REMEDY = {
    "more_data": "more rows",
    "fewer_columns": "fewer columns",
    "cleaner_labels": "cleaner labels",
    "larger_search": "a larger `search_budget`",
    "other_family": "other families",
}


def describe_diagnosis(subject: Subject) -> str | None:
    """Return at most two sentences. Another model's remedies are left to its own section."""
    inputs, summary = subject.inputs, subject.diagnosis
    if summary is None:
        return _describe_other_diagnosis(subject)
    if summary.score_column is None:
        return summary.text
    cause = f"It {describe_cause(summary)}"
    if summary.weak_classes and summary.diagnosis != "no_signal" and not subject.has_threshold:
        names = [f"'{weak.class_name}'" for weak in summary.weak_classes[:MAX_WEAK_CLASSES]]
        cause += f", and is weakest on {join_phrases(names)}"
    return f"{cause}. {describe_next_step(inputs, summary)}"


def describe_next_step(inputs: ReportInputs, summary: DiagnosisSummary) -> str:
    new_columns = f"columns that say more about '{inputs.target_name}'"
    if summary.diagnosis == "no_signal":
        return (
            "Nothing that was tried clearly beats the trivial answer, so check that the target "
            f"belongs to its rows, and look for {new_columns}."
        )
    if summary.remedies:
        first = summary.remedies[0]
        text = f"Next, {first.action}, which should {describe_effect(inputs, summary, first)}"
        measured = next((remedy for remedy in summary.remedies if not remedy.is_extrapolated), None)
        if measured and first.is_extrapolated:
            column = summary.score_column or ""
            score = format_value(measured.model_dump()[column], column)
            text += f"; without new rows, {measured.action}, for {_get_name(column)} {score}"
        return f"{text}."
    if list_target_leaks(inputs):
        return "No change was worth making, so what is left is to settle whether the leak is real."
    if not summary.rejected_remedies:
        return f"No remedy could be tried on it, so what is left is more rows, or {new_columns}."
    nouns = [
        NOUN_BY_REMEDY.get(remedy.remedy, "other settings") for remedy in summary.rejected_remedies
    ]
    tried = join_phrases(list(dict.fromkeys(nouns)), "or")
    if summary.diagnosis == "near_limit":
        return f"There is little to gain from {tried}, so what is left is {new_columns}."
    return (
        f"There was no clear and sizeable gain from {tried}, so what is left is {new_columns}, or "
        "many more rows."
    )


def describe_effect(inputs: ReportInputs, summary: DiagnosisSummary, remedy: Remedy) -> str:
    scores, column = remedy.model_dump(), summary.score_column or ""

    def describe_change(name: str) -> str:
        before, after = (format_value(row[name], name) for row in (summary.scores, scores))
        return f"{_get_name(name)} from {before} to {after}"

    text = f"take {describe_change(column)}"
    if interval := format_interval(scores, column):
        text += f" ({interval})"
    # A cross-entropy means little to most readers.
    metric = inputs.context.shown_metrics[1]
    if inputs.context.class_count and column == "validation_loss":
        before, after = (row[f"validation_{metric}"] for row in (summary.scores, scores))
        if before and after and convert_to_loss(metric, after) < convert_to_loss(metric, before):
            text += f" and {describe_change(f'validation_{metric}')}"
    return text


def _get_name(column: str) -> str:
    return format_header(column.removeprefix("validation_"))


def _describe_other_diagnosis(subject: Subject) -> str | None:
    inputs = subject.inputs
    for name, summary in inputs.diagnoses.items():
        if summary.model_id is None or summary.score_column is None:
            return f"For a diagnosis, see the section of the study '{name}'."
        text = (
            f"The study '{name}' is not about the {subject.role}: "
            f"{inputs.get_label(summary.model_id)} {describe_cause(summary)}."
        )
        if any(study["name"] == name and uses_best(study) for study in inputs.spec["studies"]):
            return text
        return f"{text} A diagnosis with model `best` says what would improve the best one."
    for study in inputs.spec["studies"]:
        if study["kind"] == "diagnosis" and study["name"] in inputs.skip_messages:
            return f"The study '{study['name']}' was skipped, and its section says why."
    return None
