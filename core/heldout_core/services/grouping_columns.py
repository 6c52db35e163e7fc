"""The columns that `group_by` names. A run stores them, since they need not be features."""

from dataclasses import replace

import pandas as pd

from heldout_core.data.preparation import PreparedData
from heldout_core.errors import InvalidInput
from heldout_core.readers.table import Table
from heldout_core.services import datasets
from heldout_core.store.backend import Backend
from heldout_core.store.records import DatasetRecord
from heldout_core.studies.explain.grouping import label_values
from heldout_core.studies.explain.study import Explain
from heldout_core.studies.run_spec import RunSpec


def build_grouping(
    backend: Backend, spec: RunSpec, dataset: DatasetRecord, prepared: PreparedData
) -> pd.DataFrame | None:
    """Return the unsealed rows' labels in each column, by its name in `group_by`, if any."""
    field_paths = {
        name: f"studies[{index}].group_by"
        for index, study in enumerate(spec.studies or ())
        if isinstance(study, Explain)
        for name in study.group_by
    }
    if not field_paths:
        return None
    table = datasets.load_dataset(backend, dataset, "dataset")
    if not isinstance(table, Table):
        message = f"group_by={[*field_paths]} requires a table, got images. Remove group_by."
        raise InvalidInput(message, next(iter(field_paths.values())))
    # The spellings of numbers can come from sealed rows.
    unsealed_frame = table.frame.loc[table.find_rows(prepared.identities.index)]
    table = replace(table, frame=unsealed_frame, spellings={})
    identifiers, labels = prepared.unsealed.feature_schema.identifiers, {}
    for name, field_path in field_paths.items():
        column = table.find_column(name, field_path)
        if column == table.image_column:
            raise InvalidInput(f"group_by cannot name the image column '{column}'.", field_path)
        labels[name] = label_values(table, column, column in identifiers)
    return pd.DataFrame(labels)
