"""The verdict's sentence on whether the score can be trusted, from the findings about the data."""

from collections.abc import Iterable

from heldout_core.data.split_selection import SHUFFLE_LINE
from heldout_core.formatting import format_list
from heldout_core.report.formatting import format_header, join_phrases
from heldout_core.report.inputs import ReportInputs
from heldout_core.report.subject import Subject
from heldout_core.schema import Row

TARGET_LEAKAGE_CODES = ("column_gives_target_away", "columns_sum_to_target")
# The findings that make the scores too good, each with its reason.
DOUBT_BY_CODE = {
    "dependent_rows": "the rows depend on each other, and related rows are on both sides",
    "copies_across_parts": "some validation rows have copies or relatives in training",
    "copies_across_files": "some test rows equal a training or validation row",
    "groups_across_files": "some groups have rows in both training and test",
    "times_across_files": "some test rows are earlier than training rows",
}
SCOPE_BY_CODE = {
    "split_by_group": "new values of {columns}",
    "split_by_time": "later rows",
    "split_by_order": "rows that follow these in the file",
}
MIN_RELIABLE_ROW_COUNT = 100


def list_target_leaks(inputs: ReportInputs) -> list[Row]:
    findings = inputs.preparation["findings"]
    return [finding for finding in findings if finding["code"] in TARGET_LEAKAGE_CODES]


def list_leaking_columns(findings: Iterable[Row]) -> list[str]:
    leaks = (finding for finding in findings if finding["code"] in TARGET_LEAKAGE_CODES)
    return [name for leak in leaks for name in leak["columns"]]


def warn_about_scores(inputs: ReportInputs) -> str | None:
    """Return one sentence on all that may make the scores too good."""
    findings = inputs.preparation["findings"]
    doubts = [
        DOUBT_BY_CODE[finding["code"]] + _describe_experiment(finding)
        for finding in findings
        if finding["code"] in DOUBT_BY_CODE
    ]
    if leaks := list_target_leaks(inputs):
        names = [inputs.get_column_name(name) for leak in leaks for name in leak["columns"]]
        verb, pronoun = ("gives", "it") if len(names) == 1 else ("give", "them")
        doubt = (
            f"{join_phrases(names)} {verb} away '{inputs.target_name}', so exclude {pronoun} "
            "unless known at prediction time"
        )
        if (score := leaks[0].get("cv_score_without_columns")) is not None:
            doubt += f" (a quick model then has {_format_score(leaks[0], score)})"
        doubts.insert(0, doubt)
    if not doubts:
        return None
    if split_text := _describe_split(inputs):
        doubts.append(f"otherwise they hold for {split_text}")
    return f"The scores may be too good: {'; '.join(doubts)}."


def describe_trust(inputs: ReportInputs, subject: Subject | None) -> str | None:
    """Say which future rows the scores hold for. It requires that nothing is to be warned about."""
    if split_text := _describe_split(inputs):
        return f"The scores hold for {split_text}."
    if subject is None:
        return None
    if inputs.is_from_other_run(subject.model_id):
        return "The checks here are of this run's columns, and the model's own run has its checks."
    if subject.is_uploaded:
        return None
    is_tested = inputs.successful_evaluation is not None
    row_count = inputs.preparation["split"]["test"] if is_tested else subject.row_count
    text = "The score holds for new rows like these, and no check found a leak"
    codes = {finding["code"] for finding in inputs.preparation["findings"]}
    if "not_split_by_time" in codes:
        text += ", but the split ignores the dates, so it may not hold for later rows"
    elif "shared_split" in codes:
        text += ", but a shared data set omits the checks that count its test rows"
    elif row_count < MIN_RELIABLE_ROW_COUNT:
        text += ", but on so few rows it is rough"
    elif not is_tested and not subject.is_own_model and _was_selected_on_scored_rows(subject):
        text += ", but the model was chosen on the same rows, so expect a little less"
    return f"{text}."


def _describe_split(inputs: ReportInputs) -> str:
    """Name the rows that a split by group, time or order holds out, with its experiment."""
    findings = [
        finding for finding in inputs.preparation["findings"] if finding["code"] in SCOPE_BY_CODE
    ]
    scopes = []
    for finding in findings:
        names = [f"'{inputs.get_column_name(name)}'" for name in finding["columns"]]
        scopes.append(SCOPE_BY_CODE[finding["code"]].format(columns=format_list(names)))
    text = " and ".join(scopes)
    if experiment := "".join(map(_describe_experiment, findings)):
        text += f"{experiment}; if future rows are related to these, shuffle with {SHUFFLE_LINE}"
    return text


def list_experiment_rows(inputs: ReportInputs) -> list[Row]:
    """Return the scores of the findings' experiments, for a table."""
    names = {
        "shuffled_cv_score": "shuffled rows",
        "blocked_cv_score": "related rows held out together",
        "cv_score_without_columns": "without the leaking columns",
    }
    return [
        {"finding": finding["code"], "folds": name, finding["cv_metric"]: f"{finding[field]:.2f}"}
        for finding in inputs.preparation["findings"]
        for field, name in names.items()
        if finding.get(field) is not None
    ]


def _was_selected_on_scored_rows(subject: Subject) -> bool:
    models = subject.inputs.models.values()
    specs = {repr(fit.model) for fit, _ in models if fit.is_candidate and not fit.model.trivial}
    return subject.row_noun == "validation row" and len(specs) > 1


def _describe_experiment(finding: Row) -> str:
    if (shuffled_score := finding.get("shuffled_cv_score")) is None:
        return ""
    blocked_score = f"{finding['blocked_cv_score']:.2f}"
    return (
        f" (a quick model has {_format_score(finding, shuffled_score)} on shuffled rows, and "
        f"{blocked_score} when related rows are held out together)"
    )


def _format_score(finding: Row, score: float) -> str:
    return f"{format_header(finding['cv_metric'])} {score:.2f}"
