"""What a model's held-out predictions show on their own, without the model."""

import numpy as np

from heldout_core.errors import Conflict
from heldout_core.evaluation.class_tables import compute_per_class_scores
from heldout_core.evaluation.metrics import Metric, Scorer
from heldout_core.fitting.fit import split_model_id
from heldout_core.models.uploaded import UNCHECKED_NOTE, UploadedSpec
from heldout_core.schema import ResponseModel, Row
from heldout_core.services import models
from heldout_core.store.backend import Backend
from heldout_core.store.queries import find_run
from heldout_core.studies.context import StudyContext
from heldout_core.studies.explain.label_issues import find_label_issues
from heldout_core.studies.explain.schema import LabelIssue, WeakSegment
from heldout_core.studies.explain.segments import find_segments
from heldout_core.studies.explain.study import (
    MAX_SUMMARY_ISSUES,
    choose_score_metric,
    describe_issues,
)
from heldout_core.studies.explain.subset_scores import SubsetScorer
from heldout_core.studies.explain.variables import list_columns


class Explanation(ResponseModel):
    checked_rows: int
    """The number of rows with a held-out prediction, which all results refer to."""
    metric: Metric
    """The metric of each segment's `score`."""
    threshold: float | None
    """For two classes: the probability of the positive class from which it is predicted."""
    segments: list[WeakSegment]
    """The confirmed weak segments, the largest total excess loss first."""
    label_issue_count: int
    """The number of rows whose label is probably wrong."""
    label_issues: list[LabelIssue]
    """Up to 1,000 of those rows, the most suspect first."""
    per_class: list[Row]
    """Precision, recall, F1 and support of each class. Empty in a regression."""
    confusion: list[list[int | float]]
    """Row counts, or sums of weights: a list for each true class, in the order of `per_class`."""
    notes: list[str]
    """Caveats about the results."""


def explain_predictions(backend: Backend, model_id: str) -> Explanation:
    fit, store = models.open_model(backend, model_id)
    predictions, feature_schema = store.load_predictions(fit), store.rows.feature_schema
    if not len(predictions.indices):
        raise Conflict(
            f"Model '{model_id}' has no validation rows to explain. Use a run with "
            "split.validation > 0."
        )
    with backend.database.begin_read_session() as session:
        context = StudyContext(**find_run(session, split_model_id(model_id)[0]).context)
    threshold = models.get_decision_threshold(backend, model_id, predictions)
    scorer, metric = Scorer(feature_schema.positive, threshold), choose_score_metric(context)
    columns = [] if feature_schema.image_shape else list_columns(feature_schema)
    segments = find_segments(columns, predictions, np.random.default_rng(context.seed))
    suspects = find_label_issues(predictions.outputs, predictions.labels)
    listed = predictions.select(suspects[:MAX_SUMMARY_ISSUES])
    issues = describe_issues(listed, store.load_row_numbers()[listed.indices])
    per_class, confusion = [], []
    if feature_schema.classes:
        rows = predictions.scored_rows
        class_names = feature_schema.get_class_names()
        per_class = compute_per_class_scores({"validation": rows}, scorer, class_names)
        confusion = rows.compute_confusion_matrix(scorer, len(class_names)).tolist()
    return Explanation(
        checked_rows=len(predictions.indices),
        metric=metric,
        threshold=threshold,
        segments=SubsetScorer(predictions, scorer, metric).score_segments(segments),
        label_issue_count=len(suspects),
        label_issues=[LabelIssue(**issue) for issue in issues],
        per_class=per_class,
        confusion=confusion,
        notes=[UNCHECKED_NOTE] if isinstance(fit.model, UploadedSpec) else [],
    )
