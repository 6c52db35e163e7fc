"""Assembly of a run's digest from its sections."""

from collections.abc import Iterator

from heldout_core.formatting import format_count
from heldout_core.report.advice import describe_next_step
from heldout_core.report.conclusions import build_conclusions
from heldout_core.report.evaluation_text import describe_test_result
from heldout_core.report.findings import build_data_section
from heldout_core.report.formatting import (
    format_header,
    format_interval,
    format_timestamp,
    format_value,
)
from heldout_core.report.grids import MAX_ROWS, build_grid, build_result_grid
from heldout_core.report.inputs import ReportInputs
from heldout_core.report.ranking import build_ranking_section
from heldout_core.report.schema import Cell, Digest, Grid, KeyScore, Leader, Section
from heldout_core.report.subject import Subject, find_subject
from heldout_core.report.thresholds import list_threshold_tables, list_threshold_texts
from heldout_core.report.uploaded_section import build_uploaded_sections
from heldout_core.report.verdict import build_verdict, build_verdict_tables, is_teaching_run
from heldout_core.schema import Row
from heldout_core.studies.diagnosis.schema import DiagnosisSummary
from heldout_core.studies.learning_curve import LearningCurveSummary
from heldout_core.studies.model_selection import is_own_model
from heldout_core.studies.overview import OVERVIEW_STEMS
from heldout_core.studies.results import StudyResult
from heldout_core.studies.study import StudySpec
from heldout_core.studies.teaching.base import TeachingSummary

TEST_GUIDE = (
    "The champion was chosen before the test rows were opened, so its score is the one to quote. "
    "A difference whose interval holds zero may be chance."
)
MIXED_FINALISTS_NOTE = (
    "A search's models are fitted on folds. A family's finalist is its best single fit, so it can "
    "differ from the ranking's. The validation scores in this table use the validation rows alone."
)
UNSPENT_TEXT = (
    "A run has one test evaluation. Take it once you have stopped changing the model: its score is "
    "then the one to quote."
)
TABLE_TITLES = {
    "differences": "Differences: the first minus the second",
    "rejected_remedies": "Tried without a clear gain",
    "segments": "Weak segments",
    "group_scores": "Scores by group",
    "label_issues": "Most suspect labels",
}
MAX_ROWS_BY_TABLE = {"feature_importances": 15, "label_issues": 10}
# With more studies, the outline leads, and their own sections are folded away.
MAX_UNFOLDED_STUDIES = 3


def build_digest(inputs: ReportInputs, studies: list[StudySpec]) -> Digest:
    subject = find_subject(inputs)
    sections = [
        _build_study_section(inputs, study, subject, f"study-{number}")
        for number, study in enumerate(studies, start=1)
    ]
    study_artifacts = {name for section in sections for name in section.artifacts}
    data_artifacts = [
        name for name in _list_artifacts(inputs, "data") if name not in study_artifacts
    ]
    data, test = build_data_section(inputs, data_artifacts), _build_test_section(inputs, subject)
    key_scores, model_sections = [], []
    if subject and not is_teaching_run(inputs):
        key_scores = _list_key_scores(subject)
        model_sections = build_conclusions(subject, sections)
        if ranking := build_ranking_section(inputs):
            model_sections.insert(0, ranking)
    _fold_studies(sections, studies, model_sections)
    looks = [
        {"run": look["run_id"], "when": format_timestamp(look["created_at"])}
        for look in inputs.earlier_looks
    ]
    return Digest(
        title=inputs.spec["name"] or inputs.dataset_name,
        about=_describe_task(inputs),
        verdict=build_verdict(inputs, subject),
        key_scores=key_scores,
        outline=[data, *model_sections, *build_uploaded_sections(inputs), test],
        verdict_tables=build_verdict_tables(inputs, subject),
        leaders=[
            Leader(
                model_id=model_id,
                family=inputs.models[model_id][0].model.family,
                label=inputs.get_label(model_id),
                is_own_model=is_own_model(inputs.models[model_id][0]),
            )
            for model_id in inputs.leader_ids
        ],
        findings=inputs.preparation["findings"],
        data=data,
        studies=sections,
        test=test,
        earlier_looks=build_grid("", looks),
        provenance={
            "Run": inputs.context.run_id,
            "Data set": inputs.dataset_name,
            "Data hash": inputs.preparation["fingerprint"],
            "Versions": "; ".join(
                dict.fromkeys(machine["versions"] for machine in inputs.machines)
            ),
            "Hardware": "; ".join(
                dict.fromkeys(machine["hardware"] for machine in inputs.machines)
            ),
        },
    )


def _fold_studies(
    sections: list[Section], studies: list[StudySpec], outline: list[Section]
) -> None:
    """Remove the plots that `outline` shows, and fold the sections that add only detail to it."""
    outline_plots = {name for section in outline for name in section.plots}
    has_many_studies = len(studies) > MAX_UNFOLDED_STUDIES
    for section, study in zip(sections, studies, strict=True):
        own_plots = [name for name in section.plots if name not in outline_plots]
        is_in_outline = bool(section.plots) and not own_plots
        is_teaching = issubclass(study.summary_type, TeachingSummary)
        section.plots = own_plots
        section.is_detail = is_in_outline or (has_many_studies and not is_teaching)


def _list_key_scores(subject: Subject) -> list[KeyScore]:
    scores, baseline_scores = subject.scores, subject.baseline_scores or {}
    partition, row_noun = "validation", "held-out"
    if evaluation := subject.inputs.successful_evaluation:
        scores, baseline_scores = evaluation["rows"][0], evaluation["rows"][-1]
        partition = row_noun = "test"
    key_scores = []
    for metric in subject.metrics:
        if (score := scores.get(column := f"{partition}_{metric}")) is None:
            continue
        reference = None
        if (baseline_score := baseline_scores.get(column)) is not None:
            reference = f"{subject.baseline_name}: {format_value(baseline_score, column)}"
        value = Cell(text=format_value(score, column), interval=format_interval(scores, column))
        name = f"{row_noun} {format_header(metric)}"
        key_scores.append(KeyScore(name=name, value=value, reference=reference))
    return key_scores


def _describe_task(inputs: ReportInputs) -> str:
    preparation, class_count = inputs.preparation, inputs.context.class_count
    task = format_count(class_count, "class", "classes") if class_count else "a number"
    features, sizes = _describe_features(inputs), preparation["split"]
    return (
        f"Predicting '{inputs.target_name}' ({task}) from {features}, with {sizes['train']:,} "
        f"training, {sizes['validation']:,} validation and {sizes['test']:,} test rows."
    )


def _describe_features(inputs: ReportInputs) -> str:
    context, feature_count = inputs.context, len(inputs.preparation["features"])
    if context.images is None or context.images.is_array_data:
        return format_count(feature_count, "feature")
    encoding = "pixels"
    if context.uses_backbone():
        encoding = f"embeddings of the pretrained {context.images.default_encoder}"
    others = f" and {format_count(feature_count - 1, 'other feature')}" if feature_count > 1 else ""
    return f"images (by default as {encoding}){others}"


def _list_artifacts(inputs: ReportInputs, slug: str) -> list[str]:
    """List the artifacts of `slug`, with the plots of row-level predictions last."""
    names = (name for name in inputs.artifacts if name.partition(".")[0] == slug)
    return sorted(names, key=lambda name: name.split(".")[1] in ("roc", "residuals"))


def _list_study_artifacts(inputs: ReportInputs, study: StudySpec) -> list[str]:
    """A study can be named `data`, which is also the prefix of the overview's artifacts."""
    names = _list_artifacts(inputs, study.slug)
    return [name for name in names if name.rpartition(".")[0] not in OVERVIEW_STEMS]


def _list_plots(artifacts: list[str]) -> list[str]:
    return [name for name in artifacts if name.endswith(".svg")]


def _build_study_section(
    inputs: ReportInputs, study: StudySpec, subject: Subject | None, section_id: str
) -> Section:
    if skip_message := inputs.skip_messages.get(study.name):
        return Section(id=section_id, title=study.name, kind=study.kind, texts=[skip_message])
    if not (result := inputs.studies.get(study.name)):
        return Section(id=section_id, title=study.name, kind=study.kind, done=False)
    rows, summary, tables = [row.model_dump() for row in result.rows], result.summary, []
    artifacts = _list_study_artifacts(inputs, study)
    if rows and summary.is_row_table_shown:
        best_row = summary.best.model_dump() if summary.best else None
        tables.append(build_result_grid(inputs, "", rows, f"{study.slug}.csv", best_row))
    for name, table in summary.get_tables().items():
        if table:
            title = TABLE_TITLES.get(name, format_header(name).capitalize())
            files = {f"{study.slug}.{stem}.csv" for stem in (name, name.replace("_", "-"))}
            grid = build_result_grid(
                inputs,
                title,
                [row.model_dump() for row in table],
                next(iter(files.intersection(artifacts)), None),
                max_rows=MAX_ROWS_BY_TABLE.get(name, MAX_ROWS),
            )
            tables.append(grid.model_copy(update={"name": name}))
    errors = dict.fromkeys(row.error for row in result.rows if row.error)
    return Section(
        id=section_id,
        title=study.name,
        kind=study.kind,
        how_to_read=study.guide,
        texts=_list_texts(inputs, result, subject),
        tables=tables,
        notes=summary.list_notes() + [f"Not every fit came through: {error}" for error in errors],
        plots=_list_plots(artifacts),
        artifacts=artifacts,
        omits_forecast=_is_forecast_in_diagnosis(inputs, result),
    )


def _list_texts(inputs: ReportInputs, result: StudyResult, subject: Subject | None) -> list[str]:
    summary = result.summary
    if isinstance(summary, LearningCurveSummary):
        return [_describe_forecast(inputs, result, summary, subject)]
    is_in_verdict = subject is not None and summary is subject.diagnosis
    if isinstance(summary, DiagnosisSummary) and summary.score_column and not is_in_verdict:
        return [*summary.list_texts(), describe_next_step(inputs, summary)]
    return summary.list_texts()


def _get_curve_model_id(result: StudyResult) -> str:
    return str(result.summary.model_id or result.rows[-1].model_dump()["model_id"])


def _is_forecast_in_diagnosis(inputs: ReportInputs, result: StudyResult) -> bool:
    """Whether `result` is a learning curve of a model whose diagnosis extrapolates to more rows."""
    if not isinstance(result.summary, LearningCurveSummary):
        return False
    diagnosis = inputs.find_diagnosis(_get_curve_model_id(result))
    remedies = [*diagnosis.remedies, *diagnosis.rejected_remedies] if diagnosis else []
    return any(remedy.is_extrapolated for remedy in remedies)


def _describe_forecast(
    inputs: ReportInputs,
    result: StudyResult,
    summary: LearningCurveSummary,
    subject: Subject | None,
) -> str:
    """One model has one forecast, and another model's forecast is marked as such."""
    forecast = summary.forecast
    if _is_forecast_in_diagnosis(inputs, result):
        text = "This model's forecast for more rows is in its diagnosis."
        return f"{text} {forecast.goal.format_text()}" if forecast.goal else text
    label = inputs.get_label(_get_curve_model_id(result))
    if subject is None or label == subject.label:
        return forecast.text
    return f"This curve is about {label}, and not about the {subject.role}. {forecast.text}"


def _build_test_section(inputs: ReportInputs, subject: Subject | None) -> Section:
    text = describe_test_result(inputs, subject)
    section = Section(
        id="test",
        title="Test evaluation",
        kind="test",
        done=inputs.has_hidden_scores,
        headline=text,
        texts=[text],
    )
    if not inputs.evaluation:
        section.headline = "Not spent yet."
        section.texts.append(UNSPENT_TEXT)
    if subject and (evaluation := inputs.successful_evaluation):
        section.done, section.how_to_read, section.notes = True, TEST_GUIDE, evaluation["notes"]
        if _has_bagged_and_single_finalists(inputs, evaluation):
            section.notes = [*section.notes, MIXED_FINALISTS_NOTE]
        scores = subject.format_scores(evaluation["rows"][0], "test", with_details=True)
        section.headline = f"Spent. The score to quote is {scores}."
        section.texts += list_threshold_texts(inputs, evaluation)
        section.tables = list(_build_test_tables(inputs, evaluation))
        section.artifacts = _list_artifacts(inputs, "test")
        # Curves suit two classes, and a confusion matrix suits more.
        detail_stem = "test.roc" if inputs.context.class_count > 2 else "test.confusion"
        plots, detail_plots = (
            _list_plots(section.artifacts),
            (f"{detail_stem}.svg", "test.curves.svg"),
        )
        section.detail_plots = [name for name in plots if name in detail_plots]
        section.plots = [name for name in plots if name not in detail_plots]
    return section


def _has_bagged_and_single_finalists(inputs: ReportInputs, evaluation: Row) -> bool:
    results = (inputs.models[row["model_id"]][1] for row in evaluation["rows"][:-1])
    return {bool(result.scored_row_count) for result in results} == {True, False}


def _build_test_tables(inputs: ReportInputs, evaluation: Row) -> Iterator[Grid]:
    rows, champion_id = evaluation["rows"], evaluation["rows"][0]["model_id"]
    labels = {row["model_id"]: inputs.get_label(row["model_id"]) for row in rows}
    # The last row is the baseline, which has no rank.
    for rank, row in enumerate(rows[:-1], start=1):
        labels[row["model_id"]] = f"{rank}. {labels[row['model_id']]}"
    positive = inputs.positive_name
    extra_metric = "mae"
    if inputs.context.class_count:
        extra_metric = "macro_f1" if positive is None else "roc_auc"
    score_columns = [f"test_{metric}" for metric in dict.fromkeys([*inputs.metrics, extra_metric])]
    validation_column = f"validation_{inputs.metrics[0]}"
    finalists = [row | {"model": labels[row["model_id"]]} for row in rows]
    for row in finalists[:-1]:
        # A bagged model's own score is on all its folds, which the other finalists lack.
        if partition := inputs.models[row["model_id"]][1].validation_partition:
            row[validation_column] = partition.metrics[validation_column]
    columns = ["model", validation_column, *score_columns]
    grid = build_grid("The finalists, with 95% intervals", finalists, columns, best_index=0)
    yield grid.model_copy(update={"best_label": "champion"})
    differences = [
        row | {column: labels[row[column]] for column in ("first", "second")}
        for row in evaluation["differences"]
    ]
    columns = ["first", "second", *score_columns]
    grid = build_grid(
        TABLE_TITLES["differences"], differences, columns, file="test.differences.csv"
    )
    yield grid.model_copy(update={"is_detail": True})
    yield from list_threshold_tables(inputs, evaluation)
    if class_rows := [row for row in evaluation["per_class"] if row["model_id"] == champion_id]:
        columns = ["class", "train_f1", "validation_f1", "test_f1", "test_precision", "test_recall"]
        grid = build_grid("The champion by class", class_rows, [*columns, "test_support"])
        yield grid.model_copy(update={"is_detail": True})
