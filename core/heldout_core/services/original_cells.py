"""The cells of the user's DataFrame that parsing changed, such as `?` or -999 to a missing value.

A run stores them for the user's estimator, which was written for that DataFrame and will be used on
others like it.
"""

import pandas as pd

from heldout_core.data.preparation import PreparedData
from heldout_core.readers.images import Images
from heldout_core.readers.table import Table


def select_original_cells(
    table: Table | Images, test_table: Table | Images | None, prepared: PreparedData
) -> pd.DataFrame:
    """Return the changed feature columns, of the unsealed rows and then of the sealed rows."""
    test_table, columns = test_table or table, {}
    if not (isinstance(table, Table) and isinstance(test_table, Table)):
        return pd.DataFrame()
    if prepared.sealed_indices is None or test_table.reading.get("format") != "parquet":
        return pd.DataFrame()
    unsealed_indices = table.find_rows(prepared.identities.index)
    for name in prepared.unsealed.feature_schema.columns:
        test_name = test_table.find_column(name, "split.test_dataset")
        if name not in table.original_cells and test_name not in test_table.original_cells:
            continue
        unsealed = table.original_cells.get(name, table.frame[name])
        sealed = test_table.original_cells.get(test_name, test_table.frame[test_name])
        # Only parsing can reconcile two tables that store a column as different types.
        if unsealed.dtype == sealed.dtype:
            parts = [unsealed.iloc[unsealed_indices], sealed.iloc[prepared.sealed_indices]]
            columns[name] = pd.concat(parts, ignore_index=True)
    return pd.DataFrame(columns)
