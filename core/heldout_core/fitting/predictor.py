"""A fitted model with its encoder, for test evaluation, predictions and exports."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import add
from typing import Self

import numpy as np

from heldout_core.arrays import Arrays, Floats, Values, add_prefix, get_output_shape, strip_prefix
from heldout_core.data.feature_schema import FeatureSchema
from heldout_core.data.image_values import ImageStore, embed_values
from heldout_core.evaluation.blending import Blend, apply_temperature
from heldout_core.evaluation.metrics import Scorer
from heldout_core.models.base import EPOCH_PREFIX, Model, ModelSpec
from heldout_core.models.encoders.dense import DenseEncoder
from heldout_core.models.encoders.target import TargetScaler
from heldout_core.models.ensemble import EnsembleSpec
from heldout_core.models.families import get_encoder_type, get_model_type
from heldout_core.models.preprocessing import Encoder

CELLS_PER_CHUNK = 4_000_000
# The fourth power, which the interval of a squared error requires, is still finite.
MAX_OUTPUT = 1e75


def combine_arrays(blend: Blend, member_arrays: dict[int, Arrays]) -> Arrays:
    """Return the arrays of a weighted mean of members, which are keyed by index in `blend`."""
    arrays: Arrays = {"member_weights": blend.weights, "temperature": np.array([blend.temperature])}
    for index, member in member_arrays.items():
        arrays |= add_prefix(f"member.{index}", member)
    return arrays


@dataclass(frozen=True, eq=False)
class Predictor:
    model: ModelSpec
    arrays: Arrays
    feature_schema: FeatureSchema
    threshold: float | None = None
    images: ImageStore | None = None
    """Has the images of the values to predict on. Required if the model has an image encoder."""

    @property
    def scorer(self) -> Scorer:
        return Scorer(self.feature_schema.positive, self.threshold)

    @property
    def is_composite(self) -> bool:
        """Whether it is an ensemble or a bagged model, which has members but no encoder."""
        return "member_weights" in self.arrays

    @property
    def blend(self) -> Blend:
        return Blend(self.arrays["member_weights"], float(self.arrays["temperature"][0]))

    @cached_property
    def members(self) -> dict[int, Self]:
        """The members with a positive weight, by index in `blend`."""
        return {
            index: type(self)(
                self.model.estimators[index]
                if isinstance(self.model, EnsembleSpec)
                else self.model,
                strip_prefix(f"member.{index}", self.arrays),
                self.feature_schema,
                images=self.images,
            )
            for index in np.flatnonzero(self.blend.weights).tolist()
        }

    @cached_property
    def fitted_model(self) -> Model[ModelSpec]:
        class_count = len(self.feature_schema.classes)
        return get_model_type(self.model).load(self.model, self.arrays, class_count)

    @cached_property
    def encoder(self) -> Encoder:
        # Converted models and those of a simulated split have the dense encoder in any family.
        is_dense = DenseEncoder.is_saved_in(self.arrays)
        encoder_type = DenseEncoder if is_dense else get_encoder_type(self.model)
        return encoder_type.load(self.model.preprocessing_config, self.arrays)

    @cached_property
    def target_scaler(self) -> TargetScaler:
        return TargetScaler.load(self.arrays)

    def list_image_encoders(self) -> set[str]:
        if self.is_composite:
            return set().union(*(member.list_image_encoders() for member in self.members.values()))
        return {self.model.image_encoder} if self.model.image_encoder else set()

    def compute_features(self, values: Values) -> Floats:
        """Return the input (rows, encoder.width) of a model that is not composite."""
        image_encoder = self.model.image_encoder
        return self.encoder.transform(
            embed_values(self.feature_schema, values, image_encoder, self.images)
        )

    def get_final_arrays(self) -> Arrays:
        """Return the arrays that `predict` requires, without those of earlier epochs."""
        return {
            name: array for name, array in self.arrays.items() if not name.startswith(EPOCH_PREFIX)
        }

    def iterate_epoch_predictors(self) -> Iterator[Self]:
        """Yield the predictor after each epoch, if the fit stored its parameters."""
        if self.is_composite:
            return
        final_arrays = self.get_final_arrays()
        for epoch_model in self.fitted_model.iterate_epoch_models():
            yield replace(self, arrays=final_arrays | epoch_model.save())

    def predict(self, values: Values) -> Floats:
        """Return probabilities (rows, classes), or values (rows,) in the target's original units.

        A row that overflows gets probability 0 for every class, or a value of magnitude MAX_OUTPUT.
        """
        if self.is_composite:
            blend = self.blend
            weighted_outputs = (
                blend.weights[index] * member.predict(values)
                for index, member in self.members.items()
            )
            return apply_temperature(reduce(add, weighted_outputs), blend.temperature)
        class_count = len(self.feature_schema.classes)
        chunk_row_count = max(1, CELLS_PER_CHUNK // max(self.encoder.width, 1))
        outputs: Floats = np.empty(get_output_shape(len(values), class_count))
        with np.errstate(all="ignore"):
            for start in range(0, len(values), chunk_row_count):
                chunk = slice(start, start + chunk_row_count)
                features = self.compute_features(values[chunk])
                outputs[chunk] = self.fitted_model.predict(features)
            outputs = self.target_scaler.inverse_transform(outputs)
        outputs[np.isnan(outputs)] = 0 if class_count else MAX_OUTPUT
        return outputs.clip(-MAX_OUTPUT, MAX_OUTPUT, out=outputs)
