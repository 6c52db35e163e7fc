"""The columns in `group_by`, as labelled values of the unsealed rows."""

import numpy as np
import pandas as pd

from heldout_core.readers.table import Table

MAX_VALUES = 200
# A number or a date with more values is cut into ranges, unless it identifies groups of rows.
MAX_UNBINNED_VALUES, RANGE_COUNT = 31, 10
MISSING_LABEL, OTHER_LABEL = "(missing)", "(other)"


def label_values(table: Table, name: str, is_identifier: bool) -> pd.Categorical:
    """Return each row's label. The categories are in the order of the values."""
    codes, values = pd.factorize(table.frame[name], sort=True)
    counts = np.bincount(codes[codes >= 0], minlength=len(values))
    is_ordered = table.types[name] in ("number", "date") and not is_identifier

    def format_value(index: int) -> str:
        return table.format_cells(name, [values[index]])[0].removesuffix(" 00:00:00")

    if is_ordered and len(values) > MAX_UNBINNED_VALUES:
        quantiles = (counts.cumsum() - counts / 2) / counts.sum()
        _, starts, label_of_value, sizes = np.unique(
            (RANGE_COUNT * quantiles).astype(int),
            return_index=True,
            return_inverse=True,
            return_counts=True,
        )
        labels = [
            " to ".join(dict.fromkeys(map(format_value, (start, start + size - 1))))
            for start, size in zip(starts, sizes, strict=True)
        ]
    else:
        kept = np.sort(np.argsort(-counts, kind="stable")[:MAX_VALUES])
        labels = [*map(format_value, kept), OTHER_LABEL]
        label_of_value = np.full(len(values), len(kept))
        label_of_value[kept] = np.arange(len(kept))
    # The code -1 selects the last label. A cell can itself read "(missing)" or "(other)".
    label_codes, categories = pd.factorize(pd.Index([*labels, MISSING_LABEL]))
    return pd.Categorical.from_codes(label_codes[np.append(label_of_value, -1)[codes]], categories)
