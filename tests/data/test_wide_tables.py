from unittest.mock import patch

import numpy as np
import pandas as pd

from heldout_core.data.preparation import prepare_table
from heldout_core.data.spec import DataSpec
from heldout_core.readers.table import Table


def test_scans_for_duplicate_rows_do_not_grow_with_the_columns():
    def count_scans(column_count):
        values = np.random.default_rng(0).normal(size=(100, column_count))
        frame = pd.DataFrame(values).add_prefix("x").assign(copy=lambda rows: 2 * rows.x0)
        with patch.object(
            pd.DataFrame, "duplicated", autospec=True, side_effect=pd.DataFrame.duplicated
        ) as duplicated:
            prepared = prepare_table(Table.from_frame(frame), DataSpec(dataset="", target="x0"))
        assert list(prepared.unsealed.feature_schema.columns) == list(frame.columns[1:-1])
        return duplicated.call_count

    assert count_scans(60) == count_scans(10)
