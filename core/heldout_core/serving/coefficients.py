"""A linear model's weights, by feature name."""

import numpy as np
import pandas as pd

from heldout_core.errors import NotFound
from heldout_core.fitting.predictor import Predictor
from heldout_core.models.encoders.dense import DenseEncoder
from heldout_core.models.linear.spec import LinearSpec

INTERCEPT = "(intercept)"


def list_coefficients(predictor: Predictor) -> pd.DataFrame:
    """List the intercept, then the weights by descending magnitude.

    `weight` applies to the scaled term, and `per_unit` to the unscaled term.
    """
    if not isinstance(predictor.model, LinearSpec):
        raise NotFound(
            "Only a linear model has coefficients, but this model has "
            f"family={predictor.model.family!r}. Choose a model with family='linear'."
        )
    if predictor.is_composite or predictor.model.basis != "polynomial":
        raise NotFound(
            "This linear model is bagged over folds or has a basis other than 'polynomial', so it "
            "has no weight for each feature. Choose a linear model from a study other than search."
        )
    feature_schema = predictor.feature_schema.embed_images(predictor.model.image_encoder)
    arrays, target_scaler = predictor.arrays, predictor.target_scaler
    encoder = DenseEncoder.load(predictor.model.preprocessing_config, arrays)
    weights = arrays["weights"] * target_scaler.scale
    intercepts = arrays["intercepts"] * target_scaler.scale + target_scaler.mean
    class_names: list[str | None] = [None]
    if feature_schema.classes:
        class_indices = arrays["classes"][-len(weights) :]
        if len(feature_schema.classes) == 2 and feature_schema.positive == 0:
            weights = -weights
            intercepts = -intercepts
            class_indices = np.zeros(1, dtype=int)
        class_names = [feature_schema.get_class_names()[index] for index in class_indices]
    unscaled_weights = weights * encoder.factors
    term_order = np.argsort(-np.abs(weights).max(axis=0), kind="stable")
    term_names = np.array(encoder.get_term_names(feature_schema), dtype=object)[term_order]
    columns = {
        "feature": np.repeat([INTERCEPT, *term_names], len(class_names)),
        "class": class_names * (1 + len(term_names)),
        "weight": np.append(intercepts, weights.T[term_order]),
        "per_unit": np.append(
            intercepts - unscaled_weights @ encoder.means, unscaled_weights.T[term_order]
        ),
    }
    return pd.DataFrame(columns)
