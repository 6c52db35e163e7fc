"""The sections on what drives the model, where it fails and what to try.

They select from the sections of the `explain` and `diagnosis` studies.
"""

from heldout_core.report.advice import describe_diagnosis, describe_effect, describe_next_step
from heldout_core.report.formatting import format_header, format_value, join_phrases
from heldout_core.report.schema import Entry, Grid, Section
from heldout_core.report.subject import Subject
from heldout_core.studies.diagnosis.schema import Decision, DiagnosisSummary
from heldout_core.studies.diagnosis.summary import describe_cause
from heldout_core.studies.explain.schema import ExplainSummary

DRIVER_PLOTS = ".feature_importances.svg", ".partial_dependence.svg"
DRIVERS_GUIDE = (
    "A column's importance is how much worse the model does when that column is shuffled, and it "
    "is named only if its interval is above zero. It shows what the model relies on, not what "
    "causes the target."
)
ERROR_PLOTS = ".residuals.svg", ".confusion.svg"
FAILURES_GUIDE = "A weak segment may need more rows or another column, or may be harder by nature."
MAX_NAMED_CLASSES, MAX_HEADLINE_REMEDIES = 3, 2


def build_conclusions(subject: Subject, studies: list[Section]) -> list[Section]:
    """Return the sections for which the finished `studies` have content."""
    inputs, sections = subject.inputs, []
    explanation = _find_explanation(subject, studies)
    diagnosis = next(
        (
            study
            for study in studies
            if (result := inputs.studies.get(study.title)) and result.summary is subject.diagnosis
        ),
        None,
    )
    if explanation:
        sections.append(_build_drivers_section(subject, *explanation))
    sections.append(_build_failures_section(subject, explanation, diagnosis, studies))
    sections.append(_build_advice_section(subject, diagnosis))
    return [section for section in sections if section.headline]


def _find_explanation(
    subject: Subject, studies: list[Section]
) -> tuple[Section, ExplainSummary] | None:
    """Prefer an `explain` study of the subject."""
    explanations = [
        (study, result.summary)
        for study in studies
        if (result := subject.inputs.studies.get(study.title))
        and isinstance(result.summary, ExplainSummary)
        and result.summary.checked_rows
    ]
    explanations.sort(key=lambda item: bool(_describe_other_model(subject, item[0])))
    return next(iter(explanations), None)


def _describe_other_model(subject: Subject, study: Section) -> list[str]:
    inputs = subject.inputs
    result = inputs.studies[study.title]
    model_id = result.summary.model_id or result.rows[0].model_dump()["model_id"]
    # An `explain` study refits the settings that it is given on folds of its own.
    fits = [inputs.models[key][0] for key in (model_id, subject.model_id) if key in inputs.models]
    is_same_spec = len(fits) < 2 or fits[0].model == fits[1].model
    if is_same_spec and not inputs.is_from_other_run(subject.model_id):
        return []
    return [f"This is about {inputs.get_label(model_id)}, and not about the {subject.role}."]


def _select_tables(study: Section, *names: str, is_detail: bool = False) -> list[Grid]:
    return [
        grid.model_copy(update={"is_detail": is_detail})
        for grid in study.tables
        if grid.name in names
    ]


def _build_drivers_section(subject: Subject, study: Section, summary: ExplainSummary) -> Section:
    texts = []
    if summary.feature_importances:
        texts = [*_describe_other_model(subject, study), summary.describe_importances()]
    return Section(
        id="drivers",
        title="What drives it",
        kind="drivers",
        how_to_read=DRIVERS_GUIDE,
        headline=" ".join(texts),
        texts=texts,
        plots=[name for name in study.plots if name.endswith(DRIVER_PLOTS)],
        tables=_select_tables(study, "feature_importances", is_detail=True),
        notes=summary.list_notes(),
    )


def _build_failures_section(
    subject: Subject,
    explanation: tuple[Section, ExplainSummary] | None,
    diagnosis: Section | None,
    studies: list[Section],
) -> Section:
    texts: list[str] = []
    section = Section(id="failures", title="Where it fails", kind="failures")
    if diagnosis and subject.diagnosis and subject.diagnosis.weak_classes:
        texts.append(_describe_weak_classes(subject.diagnosis))
        section.tables += _select_tables(diagnosis, "weak_classes")
    if subject.diagnosis and subject.diagnosis.decision:
        texts += _describe_errors(subject.diagnosis.decision, subject.inputs.positive_name)
    if explanation:
        study, summary = explanation
        texts += _describe_other_model(subject, study)
        if summary.feature_importances:
            texts.append(_describe_weakest_segment(summary))
        texts.append(summary.describe_label_issues())
        section.how_to_read = FAILURES_GUIDE if summary.segments else ""
        section.tables += _select_tables(study, "segments", "group_scores")
        section.tables += _select_tables(study, "label_issues", is_detail=True)
        section.plots += [name for name in study.plots if not name.endswith(DRIVER_PLOTS)]
        if not summary.feature_importances:
            section.notes = summary.list_notes()
    if not any(name.endswith(ERROR_PLOTS) for name in section.plots):
        section.plots += _list_error_plots(subject, studies)
    section.headline, section.texts = " ".join(texts), texts
    if section.plots and not texts:
        section.headline = "The report has a plot of its errors."
    return section


def _list_error_plots(subject: Subject, studies: list[Section]) -> list[str]:
    """Return the residuals or the confusion matrix from the study that fitted the subject."""
    for study in studies:
        result = subject.inputs.studies.get(study.title)
        best = result.summary.best if result else None
        if study.kind in ("search", "train") and best and best.model_id == subject.model_id:
            return [name for name in study.plots if name.endswith(ERROR_PLOTS)]
    return []


def _describe_errors(decision: Decision, positive_name: str | None) -> list[str]:
    if decision.recall is None or decision.precision is None:
        return []
    return [
        f"At a threshold of {format_value(decision.threshold)}, the model misses "
        f"{1 - decision.recall:.1%} of the held-out '{positive_name}' rows, and is wrong "
        f"{1 - decision.precision:.1%} of the time when it says '{positive_name}'."
    ]


def _describe_weak_classes(summary: DiagnosisSummary) -> str:
    names = [
        f"'{weak.class_name}' (F1 {weak.validation_f1:.2f})"
        for weak in summary.weak_classes[:MAX_NAMED_CLASSES]
    ]
    return f"The model is weakest on the class{'es' if names[1:] else ''} {join_phrases(names)}."


def _describe_weakest_segment(summary: ExplainSummary) -> str:
    text = summary.describe_segments()
    if not summary.segments:
        return text
    segment, metric = summary.segments[0], summary.metric
    return (
        f"{text} There it has {format_header(metric)} {format_value(segment.score, metric)}, "
        f"against {format_value(segment.score_elsewhere, metric)} elsewhere."
    )


def _build_advice_section(subject: Subject, study: Section | None) -> Section:
    summary, text = subject.diagnosis, describe_diagnosis(subject)
    section = Section(id="advice", title="What to try", kind="advice")
    if text:
        section.headline, section.texts = text, [text]
    if not study or not summary or not summary.score_column:
        return section
    section.how_to_read, section.plots, section.notes = study.how_to_read, study.plots, study.notes
    section.tables = _select_tables(study, "remedies", "rejected_remedies", is_detail=True)
    section.entries = [
        Entry(
            text=f"{remedy.action[0].upper()}{remedy.action[1:]}, which should "
            f"{describe_effect(subject.inputs, summary, remedy)}.",
            # More rows need another file, and no change to the spec.
            spec=None if remedy.is_extrapolated else remedy.spec,
        )
        for remedy in summary.remedies
    ]
    section.texts = [f"The model {describe_cause(summary)}."]
    if section.entries:
        section.headline = " ".join(entry.text for entry in section.entries[:MAX_HEADLINE_REMEDIES])
    else:
        section.texts.append(describe_next_step(subject.inputs, summary))
        section.headline = "No change that was tried clearly helps."
    return section
