"""Converting a model's logits to probabilities over all of a run's classes."""

import numpy as np

from heldout_core.arrays import Floats, Ints


def compute_class_probabilities(logits: Floats, present_classes: Ints, class_count: int) -> Floats:
    """Return the softmax of `logits` as (rows, class_count).

    `logits` has one row for each of `present_classes`, or for all but the first, whose logit is 0.
    """
    probabilities = np.empty((len(present_classes), logits.shape[1]))
    probabilities[0], probabilities[-len(logits) :] = 0, logits
    probabilities -= probabilities.max(axis=0)
    np.exp(probabilities, out=probabilities)
    probabilities /= probabilities.sum(axis=0)
    return expand_to_all_classes(probabilities, present_classes, class_count)


def expand_to_all_classes(probabilities: Floats, present_classes: Ints, class_count: int) -> Floats:
    """Convert (present classes, rows) to (rows, class_count), with 0 for absent classes."""
    if len(present_classes) == class_count:
        return probabilities.T
    padded = np.zeros((class_count, probabilities.shape[1]))
    padded[present_classes] = probabilities
    return padded.T
