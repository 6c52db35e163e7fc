"""Detection of the classes on which a model has low F1 scores."""

import numpy as np

from heldout_core.evaluation.metrics import Scorer, compute_class_scores, compute_margins
from heldout_core.evaluation.row_statistics import compute_confusion_matrix
from heldout_core.evaluation.thresholds import ThresholdRule
from heldout_core.studies.diagnosis.schema import WeakClass
from heldout_core.studies.resampled import ScoredCandidate
from heldout_core.studies.study import StudyInputs

MIN_F1 = 0.6
F1_MARGIN = 0.05
MIN_SUPPORT = 5
MAX_FITS = 5


def find_weak_classes(scored: ScoredCandidate, inputs: StudyInputs) -> list[WeakClass]:
    """List the classes with an F1 under `MIN_F1` or `F1_MARGIN` under the median, lowest first."""
    class_names, rows = inputs.feature_schema.get_class_names(), inputs.rows
    if not (class_count := len(class_names)):
        return []
    positive = inputs.feature_schema.positive
    # One confusion matrix for the training rows and one for the scored rows, summed over the fits.
    confusions = np.zeros((2, class_count, class_count))
    is_scored = np.zeros(len(rows.labels), dtype=bool)
    for trial in scored.trials[: max(MAX_FITS, scored.trials[0].fit.sampling.folds or 0)]:
        train = inputs.store.load_training_predictions(trial.fit)
        held_out = inputs.get_predictions(trial.fit)
        is_scored[held_out.indices] = True
        for confusion, predictions in zip(confusions, (train, held_out), strict=True):
            threshold = None
            if rows.is_imbalanced and not trial.fit.model.is_external:
                # At a threshold of 0.5, a rare class would have a low F1 in every partition.
                rule = ThresholdRule.get_default(is_imbalanced=True)
                threshold = predictions.choose_threshold(rule, positive)
            predicted = Scorer(positive, threshold).predict_classes(predictions.outputs)
            confusion += compute_confusion_matrix(
                predictions.labels, predicted, class_count, predictions.weights
            )
    train_f1, validation_f1 = (
        np.nan_to_num(compute_class_scores(*compute_margins(confusion))["f1"])
        for confusion in confusions
    )
    support = np.bincount(rows.labels[is_scored], minlength=class_count)
    if not (has_support := support >= MIN_SUPPORT).any():
        return []
    reference_f1 = max(float(np.median(validation_f1[has_support])), MIN_F1 + F1_MARGIN)
    weak_indices = np.flatnonzero(has_support & (validation_f1 < reference_f1 - F1_MARGIN))
    # True where the training F1 is closer to the class's validation F1 than to the reference.
    is_underfitted = 2 * train_f1 < validation_f1 + reference_f1
    return [
        WeakClass(
            class_name=class_names[index],
            rows=int(support[index]),
            train_f1=float(train_f1[index]),
            validation_f1=float(validation_f1[index]),
            poor="in training too" if is_underfitted[index] else "only on unseen rows",
        )
        for index in weak_indices[np.argsort(validation_f1[weak_indices], kind="stable")]
    ]
