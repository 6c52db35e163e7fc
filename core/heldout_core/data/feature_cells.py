"""Restoring the typed cells of a run's feature columns, for models that are fitted outside it.

A run's values lose a date's exact time, and the name of a category that only test rows have. So a
run also stores the cells of those columns.
"""

from typing import Any

import numpy as np
import pandas as pd

from heldout_core.arrays import Values
from heldout_core.data.feature_schema import MISSING, UNKNOWN, Feature, FeatureSchema
from heldout_core.data.label_types import infer_label_type
from heldout_core.data.rows import SealedRows, UnsealedRows
from heldout_core.readers.image_tables import IMAGE_DTYPE


def list_lossy_columns(feature_schema: FeatureSchema, sealed_values: Values) -> list[str]:
    """List the feature columns whose cells do not follow from their values."""
    names = [
        feature.name
        for index, feature in enumerate(feature_schema.features)
        if feature.type == "date"
        or (feature.type == "category" and (sealed_values[:, index] == UNKNOWN).any())
    ]
    return list(dict.fromkeys(names))


def restore_cells(
    unsealed: UnsealedRows, sealed: SealedRows, stored_cells: pd.DataFrame
) -> pd.DataFrame:
    """Return the feature columns of the unsealed rows, followed by those of the sealed rows.

    A run of format 1 has no `stored_cells`. Its test-only categories are then missing, and a date
    column that has only cyclic features is absent.
    """
    feature_schema, columns = unsealed.feature_schema, dict[str, Any]()
    for index, feature in enumerate(feature_schema.features):
        if feature.name in stored_cells:
            columns[feature.name] = stored_cells[feature.name].array
        elif feature.type == "image":
            assert unsealed.images
            image_ids = np.append(unsealed.values[:, index], sealed.values[:, index]).astype(float)
            contents = unsealed.images.load_contents(image_ids)
            columns[feature.name] = pd.Series(contents, dtype=IMAGE_DTYPE).array
        elif not (feature.cycle or feature.is_missing_indicator):
            values = np.append(unsealed.values[:, index], sealed.values[:, index])
            columns[feature.name] = _decode_values(feature, values)
    frame = pd.DataFrame(columns, copy=False)
    for name, categories in feature_schema.boolean_categories.items():
        if infer_label_type(categories) == "boolean":
            cells = frame[name].str.lower().map({"true": True, "false": False})
            frame[name] = cells.astype("boolean" if cells.hasnans else "bool")
    for name, time_zone in feature_schema.time_zones.items():
        if time_zone.utc_offsets and name in frame:
            frame[name] = frame[name].dt.tz_localize("UTC").dt.tz_convert(time_zone.name or "UTC")
    return frame


def _decode_values(feature: Feature, values: Values) -> Any:
    if feature.type == "text":
        return pd.Series(values, dtype="str").mask(values == "").array
    if feature.type == "category":
        categories = pd.array(feature.categories or [], dtype="str")
        return categories.take(np.maximum(values.astype(np.intp), MISSING), allow_fill=True)
    numbers = values.astype(float) if values.dtype == object else values
    if feature.type == "date":
        return pd.to_datetime(numbers, unit="D").round("ms").as_unit("us")
    return numbers
