"""The two tables that a model in any language needs: rows to learn from, and rows to predict."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from heldout_core.errors import InvalidInput
from heldout_core.formatting import format_list
from heldout_core.services.feature_tables import FeatureTables, format_keys, load_feature_tables
from heldout_core.serving.prediction_files import KEY_COLUMN
from heldout_core.store.backend import Backend
from heldout_core.store.queries import find_run


@dataclass(frozen=True)
class Download:
    frame: pd.DataFrame
    warnings: list[str]


def build_training_rows(backend: Backend, run_id: str, format: str) -> Download:
    """Return the features, any weights and the target, in the file's order."""
    tables = _load_tables(backend, run_id, format)
    rows, feature_schema = tables.rows, tables.rows.feature_schema
    order = np.argsort(tables.row_numbers[rows.train])
    frame = tables.unsealed.iloc[order].reset_index(drop=True)
    if rows.weights is not None:
        with backend.database.begin_read_session() as session:
            frame[find_run(session, run_id).spec["weight"]] = rows.weights[order]
    labels = rows.labels[order]
    if feature_schema.classes:
        classes = np.array(feature_schema.classes, dtype=object)
        # CSV has no types, so its labels are spelled as in the training file.
        labels = (classes if format == "csv" else feature_schema.typed_classes)[labels]
    frame[feature_schema.target] = labels
    return _build_download(frame, tables)


def build_unlabelled_rows(backend: Backend, run_id: str, format: str) -> Download:
    """Return the keys and features of the validation and test rows, shuffled together."""
    tables = _load_tables(backend, run_id, format)
    validation = tables.rows.validation
    keys = np.append(tables.keys.unsealed[validation], np.sort(tables.keys.sealed))
    order = np.argsort(keys)
    frame = pd.concat([tables.unsealed.iloc[validation], tables.sealed])
    download = _build_download(frame.iloc[order].reset_index(drop=True), tables)
    download.frame.insert(0, KEY_COLUMN, format_keys(keys[order]))
    return download


def _load_tables(backend: Backend, run_id: str, format: str) -> FeatureTables:
    tables = load_feature_tables(backend, run_id)
    if format != "parquet" and tables.rows.feature_schema.image_index is not None:
        raise InvalidInput(
            f"format={format!r} cannot store the run's image files. Use format='parquet'.", "format"
        )
    return tables


def _build_download(frame: pd.DataFrame, tables: FeatureTables) -> Download:
    warnings = []
    if names := tables.withheld_columns:
        warnings.append(f"The share withholds these columns of the run: {format_list(names)}.")
    return Download(frame.rename(columns={KEY_COLUMN: f"{KEY_COLUMN} (column)"}), warnings)
