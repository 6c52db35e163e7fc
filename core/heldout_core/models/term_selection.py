"""Univariate selection of the terms that are most associated with the target."""

import numpy as np

from heldout_core.arrays import Floats, Labels, Mask


def select_best_terms(features: Floats, labels: Labels, term_count: int) -> Mask:
    """Return a mask (terms,) of the `term_count` terms with the largest F statistic.

    The ranking equals that of scikit-learn's `f_classif` and `f_regression`.
    """
    centred_features = features - features.mean(axis=0, dtype=np.float64)
    if labels.dtype.kind == "f":
        explained_squares = np.square((labels - labels.mean()) @ centred_features)
    else:
        class_indicators = np.unique(labels)[:, None] == labels
        explained_squares = (
            1 / class_indicators.sum(axis=1) @ np.square(class_indicators @ centred_features)
        )
    is_varying = np.ptp(features, axis=0) > 0
    total_squares = np.einsum("np,np->p", centred_features, centred_features)
    explained_fractions = np.divide(
        explained_squares, total_squares, out=np.zeros_like(total_squares), where=is_varying
    )
    return np.isin(
        np.arange(len(explained_fractions)),
        np.argsort(-explained_fractions, kind="stable")[:term_count],
    )
