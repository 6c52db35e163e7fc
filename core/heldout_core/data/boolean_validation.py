"""Validating new cells of a column that was boolean in training."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from heldout_core.data.feature_schema import UNKNOWN, LabelIndex, normalize_label
from heldout_core.errors import InvalidInput
from heldout_core.readers.booleans import are_booleans, parse_boolean
from heldout_core.readers.text_columns import is_missing_marker


def validate_booleans(column: str, cells: Any, categories: Sequence[str]) -> NDArray[Any]:
    """`cells`, with None for markers such as `NA`. Raises for any other value that is not boolean.

    `categories` are the training values, which can be any two if `types` made the column boolean.
    """
    codes, distinct = pd.factorize(cells)
    label_index, values = LabelIndex(categories), distinct.tolist()
    for code, value in enumerate(values):
        if label_index[value] != UNKNOWN:
            continue
        if is_missing_marker(value):
            values[code] = None
        elif parse_boolean(normalize_label(value)) is None or not are_booleans(categories):
            raise InvalidInput(
                f"Column '{column}' is boolean, but data row {(codes == code).argmax() + 1} has "
                f"'{value[:40]}'. Use {' or '.join(map(repr, categories))}, or an empty cell."
            )
    return np.asarray(np.array([*values, None], dtype=object)[codes])
