"""The model that the verdict is about, with the one set of held-out scores that it quotes."""

from dataclasses import dataclass, replace

from heldout_core.evaluation.metrics import DECISION_METRICS, get_rank_key
from heldout_core.formatting import format_count
from heldout_core.models.uploaded import UploadedSpec
from heldout_core.report.formatting import (
    format_header,
    format_interval,
    format_value,
    join_phrases,
)
from heldout_core.report.inputs import ReportInputs
from heldout_core.schema import Row
from heldout_core.studies.diagnosis.schema import DiagnosisSummary
from heldout_core.studies.model_selection import is_own_model
from heldout_core.studies.results import SelectionSummary
from heldout_core.studies.search.study import SearchSummary

FOLD_ROW_NOUN = "training row"
METRIC_EXPLANATIONS = {
    "accuracy": "how often it gets '{target}' right",
    "recall": "how often it finds a row whose '{target}' is '{positive}'",
    "average_precision": "how well it ranks the rows where '{target}' is '{positive}' first",
    "precision": "how often it is right when it says '{positive}'",
    "rmse": "its typical error in '{target}'",
    "mae": "its mean error in '{target}'",
}


@dataclass(frozen=True)
class Subject:
    inputs: ReportInputs
    model_id: str
    scores: Row
    baseline_scores: Row | None
    """The trivial model's scores on the same rows."""
    row_count: int
    row_noun: str
    diagnosis: DiagnosisSummary | None = None
    has_threshold: bool = False
    """Whether recall and precision in `scores` are at the threshold that the model will use."""

    @property
    def label(self) -> str:
        return self.inputs.get_label(self.model_id)

    @property
    def is_uploaded(self) -> bool:
        fit, _ = self.inputs.models.get(self.model_id, (None, None))
        return fit is not None and isinstance(fit.model, UploadedSpec)

    @property
    def is_own_model(self) -> bool:
        """Whether it is the user's estimator as given, which need not be the best model."""
        fit, _ = self.inputs.models.get(self.model_id, (None, None))
        return fit is not None and is_own_model(fit)

    @property
    def role(self) -> str:
        """A test evaluation can name a champion that is not the best model."""
        if self.is_own_model:
            return "given model"
        is_best = self.inputs.leader_ids[:1] == [self.model_id]
        is_tested = self.inputs.successful_evaluation is not None
        return "tested model" if is_tested and not is_best else "best model"

    @property
    def rows_text(self) -> str:
        if self.row_noun == FOLD_ROW_NOUN:
            return f"folds of the {format_count(self.row_count, self.row_noun)}"
        return f"the {format_count(self.row_count, self.row_noun)}"

    @property
    def judged_metric(self) -> str:
        """The run's metric. Class weights trade the plain loss for recall, so it cannot judge."""
        context = self.inputs.context
        fit, _ = self.inputs.models.get(self.model_id, (None, None))
        if context.metric != "loss":
            return context.metric
        if fit and fit.model.class_weight:
            return "balanced_accuracy"
        return "loss" if context.class_count else "rmse"

    @property
    def metrics(self) -> list[str]:
        """The metrics that the verdict states, in order."""
        context, judged_metric = self.inputs.context, self.judged_metric
        if not context.class_count:
            return self.inputs.metrics
        plain_metrics = ["average_precision" if context.is_imbalanced else "accuracy"]
        if self.has_threshold:
            plain_metrics = ["recall", "precision"]
        if judged_metric == "loss":
            return [*plain_metrics, "loss"]
        return list(dict.fromkeys([judged_metric, *plain_metrics]))

    @property
    def baseline_name(self) -> str:
        is_classification = self.inputs.context.class_count > 0
        return "guessing by class frequency" if is_classification else "guessing the mean"

    def format_scores(self, scores: Row, partition: str, with_details: bool = False) -> str:
        """Details are intervals on the test rows, and otherwise what the metrics mean."""
        phrases = []
        for metric in self.metrics:
            column = f"{partition}_{metric}"
            if (value := scores.get(column)) is None:
                continue
            detail = self._explain_metric(metric)
            if partition == "test":
                detail = format_interval(scores, column)
            suffix = f" ({detail})" if with_details and detail else ""
            phrases.append(f"{format_header(metric)} {format_value(value, column)}{suffix}")
        return join_phrases(phrases) or "no defined score"

    def _explain_metric(self, metric: str) -> str | None:
        inputs, explanation = self.inputs, METRIC_EXPLANATIONS.get(metric, "")
        if "{positive}" in explanation and inputs.positive_name is None:
            return None
        return explanation.format(positive=inputs.positive_name, target=inputs.target_name)


def find_subject(inputs: ReportInputs) -> Subject | None:
    """Return the tested champion, or else the default one, or else the best model on folds."""
    evaluation = inputs.successful_evaluation
    model_ids = [evaluation["champion"]] if evaluation else inputs.leader_ids
    subject = _build_subject(inputs, model_ids[0]) if model_ids else _find_best_on_folds(inputs)
    if subject is None:
        return None
    subject = _attach_diagnosis(subject)
    for result in inputs.studies.values():
        summary = result.summary
        is_search_winner = summary.best and summary.best.model_id == subject.model_id
        if isinstance(summary, SearchSummary) and summary.baseline and is_search_winner:
            subject = replace(subject, baseline_scores=summary.baseline.model_dump())
    if evaluation and inputs.context.class_count == 2:
        # The evaluation's threshold can differ from the run's.
        champion = evaluation["rows"][0]
        columns = [f"validation_{metric}" for metric in DECISION_METRICS]
        scores = subject.scores | {column: champion[column] for column in columns}
        has_threshold = inputs.context.is_imbalanced or bool(evaluation.get("threshold_rule"))
        subject = replace(subject, scores=scores, has_threshold=has_threshold)
    return subject


def _build_subject(inputs: ReportInputs, model_id: str) -> Subject:
    _, result = inputs.models[model_id]
    if result.scored_row_count:
        scored_row_count = result.scored_row_count
        return Subject(inputs, model_id, result.metrics, None, scored_row_count, "held-out row")
    row_count = inputs.context.validation_row_count
    return Subject(inputs, model_id, result.metrics, inputs.baseline, row_count, "validation row")


def list_best_fold_rows(inputs: ReportInputs) -> list[Row]:
    """Return the best row of each study with folds, the best of all first."""
    best_rows = [
        # A diagnosis refits the diagnosed model, which is its first row.
        result.rows[0].model_dump()
        if isinstance(summary, DiagnosisSummary)
        else summary.best.model_dump()
        for result in inputs.studies.values()
        if isinstance(summary := result.summary, SelectionSummary)
        and summary.refit
        and summary.best
    ]
    return sorted(best_rows, key=lambda row: get_rank_key(row, inputs.context.metric))


def _find_best_on_folds(inputs: ReportInputs) -> Subject | None:
    """Without validation rows, a run has no default finalist."""
    if not (best_rows := list_best_fold_rows(inputs)):
        return None
    row = best_rows[0]
    return Subject(
        inputs, row["model_id"], row, None, inputs.context.train_row_count, FOLD_ROW_NOUN
    )


def _attach_diagnosis(subject: Subject) -> Subject:
    """A diagnosis of the model has the scores that its remedies are measured from."""
    diagnosis = subject.inputs.find_diagnosis(subject.model_id)
    if diagnosis is None or not diagnosis.scored_rows:
        return replace(subject, diagnosis=diagnosis)
    scores = dict(diagnosis.scores)
    if decision := diagnosis.decision:
        scores |= {"validation_recall": decision.recall, "validation_precision": decision.precision}
    is_same_rows = diagnosis.scored_rows == subject.row_count
    return replace(
        subject,
        scores=scores,
        baseline_scores=diagnosis.baseline_scores,
        row_count=diagnosis.scored_rows,
        row_noun=subject.row_noun if is_same_rows else "held-out row",
        diagnosis=diagnosis,
        has_threshold=decision is not None,
    )
