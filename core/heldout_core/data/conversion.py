"""Converting the JSON keys of format 1 in a run's stored rows and in an export's description."""

from heldout_core.schema import Row


def convert_stored_keys(fields: Row) -> Row:
    """Return `fields` with the current keys. Fields that already have them are unchanged."""
    if "codebook" not in fields:
        return fields
    fields = _rename_keys(fields, {"codebook": "feature_schema", "train_rows": "train_row_count"})
    features = [
        _rename_keys(feature, {"marks_gaps": "is_missing_indicator"})
        for feature in fields["feature_schema"]["features"]
    ]
    return fields | {"feature_schema": fields["feature_schema"] | {"features": features}}


def _rename_keys(fields: Row, names: dict[str, str]) -> Row:
    return {names.get(key, key): value for key, value in fields.items()}
