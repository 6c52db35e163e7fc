"""A tested model as one safetensors file, with its description as JSON in the header."""

import json
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Self

import numpy as np
import safetensors.numpy

from heldout_core.arrays import add_prefix, strip_prefix
from heldout_core.data.conversion import convert_stored_keys
from heldout_core.data.feature_schema import FeatureSchema
from heldout_core.data.image_encoding import PIXELS, Backbone
from heldout_core.errors import InvalidInput
from heldout_core.fitting.predictor import Predictor
from heldout_core.models.backbones.embedding import Embedder
from heldout_core.models.conversion import convert_model_arrays
from heldout_core.models.ensemble import ModelOrEnsemble
from heldout_core.schema import Row, StoredModel
from heldout_core.serving.calibration import Calibration
from heldout_core.serving.profile import Profile

# Format 2 adds label types and time zones, which a reader of format 1 would silently ignore.
# Format 3 has an encoder for each family, LightGBM's model text, a calibration and a profile.
FORMAT = 3
CALIBRATION, PROFILE = "calibration", "profile"
BACKBONE = "backbone"


class _Description(StoredModel):
    model: ModelOrEnsemble
    feature_schema: FeatureSchema
    threshold: float | None


@dataclass(frozen=True)
class Export:
    predictor: Predictor
    card: Row
    calibration: Calibration | None = None
    """None in format 1, and for a run without validation rows."""
    profile: Profile | None = None
    """None in format 1, and for images."""
    embedder: Embedder | None = None
    """The source of the backbones' weights, which a file has only if this is set."""

    def list_backbones(self) -> list[Backbone]:
        if (encoding := self.predictor.feature_schema.image_encoding) is None:
            return []
        names = self.predictor.list_image_encoders() - {PIXELS}
        return [encoding.backbones[name] for name in sorted(names)]

    def to_bytes(self) -> bytes:
        predictor = self.predictor
        arrays = predictor.get_final_arrays()
        for prefix, part in (CALIBRATION, self.calibration), (PROFILE, self.profile):
            arrays |= add_prefix(prefix, part.save() if part else {})
        if self.embedder:
            for backbone in self.list_backbones():
                weights = np.frombuffer(self.embedder.read_weights(backbone), np.uint8)
                arrays[f"{BACKBONE}.{backbone.weights_sha256}"] = weights
        metadata = {
            "heldout_format": str(FORMAT),
            "heldout_version": version("heldout"),
            "description": _Description.model_validate(
                predictor, from_attributes=True
            ).model_dump_json(),
            "card": json.dumps(self.card),
        }
        return safetensors.numpy.save(
            {name: np.ascontiguousarray(array) for name, array in arrays.items()}, metadata
        )

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        try:
            arrays = safetensors.numpy.load(content)
            header: Any = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
            metadata = header["__metadata__"]
            file_format = int(metadata["heldout_format"])
        except safetensors.SafetensorError, KeyError:
            raise InvalidInput(
                "This file is not a model that Heldout exported: expected a safetensors file "
                "with heldout_format in its metadata. Export the model again."
            ) from None
        if file_format > FORMAT:
            raise InvalidInput(
                f"This model needs Heldout {metadata['heldout_version']} or later: it has "
                f"heldout_format={file_format}, and the maximum supported is {FORMAT}. "
                "Upgrade Heldout."
            )
        description = _Description.model_validate(
            convert_stored_keys(json.loads(metadata["description"]))
        )
        calibration = strip_prefix(CALIBRATION, arrays)
        profile = strip_prefix(PROFILE, arrays)
        model_arrays = {
            name: array
            for name, array in arrays.items()
            if name.partition(".")[0] not in (CALIBRATION, PROFILE, BACKBONE)
        }
        predictor = Predictor(
            description.model,
            convert_model_arrays(model_arrays),
            description.feature_schema,
            description.threshold,
        )
        weights = strip_prefix(BACKBONE, arrays)
        return cls(
            predictor,
            json.loads(metadata["card"]),
            Calibration.load(calibration) if calibration else None,
            Profile.load(profile) if profile else None,
            Embedder(lambda backbone: weights[backbone.weights_sha256].tobytes()),
        )
