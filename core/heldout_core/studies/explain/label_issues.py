"""Rows whose label contradicts a confident held-out prediction."""

import numpy as np

from heldout_core.arrays import Floats, Ints, Labels

MIN_PREDICTED_PROBABILITY, MIN_ODDS = 0.5, 2.5
# Mislabelling alone must explain this fraction of the given label's probability.
MIN_NOISE_FRACTION = 0.4
# A label below this fraction of the uniform probability is suspect even where no noise is seen.
NEGLIGIBLE_FRACTION = 0.1
# The minimum ratio of the given label's rates on its own anchors and on the predicted class's.
MIN_SEPARATION = 3
# The weight, in rows, of the assumption that errors are spread evenly over the other classes.
PRIOR_ROW_COUNT = 20

SCALE_QUANTILE = 0.8
# Four times that quantile of normal residuals is 5.1 standard deviations.
MIN_SCALED_RESIDUAL = 4
MAX_RELATIVE_SCALE = 0.7
MAX_BIN_COUNT, MIN_ROWS_PER_BIN = 10, 100


def find_label_issues(outputs: Floats, labels: Labels) -> Ints:
    """Return indices into `labels`, the most suspect first."""
    if outputs.ndim == 1:
        return _find_outliers(outputs, labels)
    given, predicted = outputs[np.arange(len(labels)), labels], outputs.max(axis=1)
    transitions = _estimate_transitions(outputs, labels)
    noise_rates = transitions[outputs.argmax(axis=1), labels]
    max_given = np.maximum(noise_rates / MIN_NOISE_FRACTION, NEGLIGIBLE_FRACTION / outputs.shape[1])
    suspects = np.flatnonzero(
        (predicted >= np.maximum(MIN_ODDS * given, MIN_PREDICTED_PROBABILITY))
        & (given <= max_given)
        # Otherwise each row of a rare class that the model cannot recognize would be suspect.
        & (transitions.diagonal()[labels] >= MIN_SEPARATION * noise_rates)
    )
    return suspects[np.argsort(given[suspects] / predicted[suspects], kind="stable")]


def _estimate_transitions(outputs: Floats, labels: Labels) -> Floats:
    """Estimate P(given label | true class), indexed by (true class, given label).

    A class's anchors are the rows with its highest probabilities, half as many as it has labels.
    They are taken to belong to it, so their labels show the noise.
    """
    class_count = outputs.shape[1]
    counts = np.zeros((class_count, class_count))
    for index, size in enumerate((np.bincount(labels, minlength=class_count) + 1) // 2):
        anchors = np.argpartition(-outputs[:, index], size - 1)[:size]
        counts[index] = np.bincount(labels[anchors], minlength=class_count)
    sizes = counts.sum(axis=1)
    accuracies = (counts.diagonal() + 1) / (sizes + 2)
    prior_counts = PRIOR_ROW_COUNT * (1 - accuracies) / (class_count - 1)
    transitions = (counts + prior_counts[:, None]) / (sizes + PRIOR_ROW_COUNT)[:, None]
    # A lower bound, so that a few chance hits do not make a rare class look recognizable.
    np.fill_diagonal(transitions, (counts.diagonal() - np.sqrt(counts.diagonal())) / sizes.clip(1))
    return np.asarray(transitions)


def _find_outliers(outputs: Floats, labels: Labels) -> Ints:
    """Compare each residual with those of similar predictions, since errors grow with amounts."""
    residuals = np.abs(outputs - labels)
    overall_scale = np.quantile(residuals, SCALE_QUANTILE)
    spread = np.quantile(np.abs(labels - np.median(labels)), SCALE_QUANTILE)
    # A model that is little better than a constant would only list the target's tail.
    if overall_scale >= MAX_RELATIVE_SCALE * spread:
        return np.empty(0, dtype=np.intp)
    scales = np.empty(len(labels))
    bin_count = min(max(len(labels) // MIN_ROWS_PER_BIN, 1), MAX_BIN_COUNT)
    for members in np.array_split(np.argsort(outputs), bin_count):
        scales[members] = np.quantile(residuals[members], SCALE_QUANTILE)
    # Where the model is nearly exact, a residual must still be large for this target.
    thresholds = np.maximum(MIN_SCALED_RESIDUAL * scales, spread / 2)
    suspects = np.flatnonzero(residuals > thresholds)
    return suspects.take(np.argsort(thresholds[suspects] / residuals[suspects], kind="stable"))
