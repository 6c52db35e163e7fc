"""Choosing a run's image encoders at submission."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from heldout_core.data.image_contents import index_arrays
from heldout_core.data.image_encoding import PIXELS, Backbone, ImageEncoding
from heldout_core.data.preparation import PreparedData
from heldout_core.errors import Conflict, InvalidInput
from heldout_core.formatting import format_list
from heldout_core.models.backbones.sources import BackboneSources
from heldout_core.scheduling.embeddings import BACKBONE_SECONDS
from heldout_core.schema import Finding
from heldout_core.settings import Settings
from heldout_core.store.images import count_shards
from heldout_core.studies.image_context import ImageContext
from heldout_core.studies.run_spec import RunSpec

# The estimated seconds that a diagnosis may take to embed small images.
MAX_REMEDY_SECONDS = {"fast": 200, "full": 2000}


def choose_image_encoders(
    settings: Settings, spec: RunSpec, prepared: PreparedData
) -> tuple[PreparedData, ImageContext | None]:
    """Add the backbones that the run may use to its feature schema, downloading them if needed."""
    rows, sources = prepared.unsealed, BackboneSources(settings.backbone_directories)
    feature_schema = rows.feature_schema
    encoding = feature_schema.image_encoding
    if feature_schema.image_shape:
        encoding = ImageEncoding(pixel_shape=feature_schema.image_shape)
    backbones: dict[str, Backbone] = {}
    for field_path, name in _find_encoder_names(spec.model_dump()["studies"], "studies"):
        if encoding is None:
            message = f"image_encoder={name!r} requires an image among the features. Remove it."
            raise InvalidInput(message, field_path)
        if name != PIXELS and name not in backbones:
            backbones[name] = _describe_named_backbone(sources, name, field_path)
    if encoding is None:
        return prepared, None
    default_backbone, findings = None, list[Finding]()
    if encoding.has_photographs or _allows_remedy(spec, sum(map(len, prepared.parts))):
        default_backbone, findings = _find_default_backbone(sources, encoding.has_photographs)
    if default_backbone:
        backbones[default_backbone.name] = default_backbone
        if encoding.has_photographs:
            encoding = encoding.model_copy(update={"default_encoder": default_backbone.name})
    encoding = encoding.model_copy(update={"backbones": backbones})
    prepared = replace(prepared, findings=[*findings, *prepared.findings])
    if shape := feature_schema.image_shape:
        if not backbones:
            return prepared, None
        pixels = np.concatenate([rows.values, prepared.sealed.values])
        prepared = replace(prepared, image_contents=index_arrays(pixels, shape))
    rows = replace(rows, feature_schema=feature_schema.replace_fields(image_encoding=encoding))
    return replace(prepared, unsealed=rows), ImageContext(
        default_encoder=encoding.default_encoder,
        widths={name: encoding.get_width(name) for name in (PIXELS, *backbones)},
        remedy_backbone=default_backbone.name if default_backbone else None,
        is_array_data=shape is not None,
        image_count=len(prepared.image_contents),
        shard_count=count_shards(len(prepared.image_contents)),
    )


def _find_encoder_names(node: Any, field_path: str) -> Iterator[tuple[str, str]]:
    """Yield the field path and the value of each `image_encoder`, in models and in grids."""
    if isinstance(node, list):
        for index, child in enumerate(node):
            yield from _find_encoder_names(child, f"{field_path}[{index}]")
    elif isinstance(node, dict):
        for key, child in node.items():
            if key == "image_encoder" and not isinstance(child, dict):
                names = child if isinstance(child, list) else [child]
                yield from ((f"{field_path}.{key}", str(name)) for name in names if name)
            else:
                yield from _find_encoder_names(child, f"{field_path}.{key}")


def _describe_named_backbone(sources: BackboneSources, name: str, field_path: str) -> Backbone:
    if name not in sources.directories:
        choices = format_list([PIXELS, *sources.directories], 25)
        message = f"image_encoder={name!r} is not in the service's HELDOUT_BACKBONES."
        raise InvalidInput(f"{message} Choose from: {choices}.", field_path)
    try:
        return sources.describe(name)
    except Conflict as error:
        raise InvalidInput(f"{error.message} Choose another image_encoder.", field_path) from None


def _allows_remedy(spec: RunSpec, image_count: int) -> bool:
    """On small images, a backbone takes longer than all the fast standard studies together."""
    if spec.studies is None:
        has_diagnosis = spec.mode == "full"
    else:
        has_diagnosis = any(study.kind == "diagnosis" for study in spec.studies)
    return has_diagnosis and image_count * BACKBONE_SECONDS <= MAX_REMEDY_SECONDS[spec.mode]


def _find_default_backbone(
    sources: BackboneSources, has_photographs: bool
) -> tuple[Backbone | None, list[Finding]]:
    """Return the first available backbone, and a finding unless that is the first one listed."""
    backbone, reasons = None, []
    for name in sources.directories:
        try:
            backbone = sources.describe(name)
            break
        except Conflict as error:
            reasons.append(error.message)
    if not sources.directories and has_photographs:
        reasons.append("HELDOUT_BACKBONES allows no backbone.")
    if not reasons:
        return backbone, []
    if backbone:
        consequence = f"The run uses '{backbone.name}' instead."
    else:
        consequence = "The run uses pixels, which are much less accurate on photographs."
    message = " ".join([*reasons, consequence])
    return backbone, [Finding(code="backbone_unavailable", message=message)]
