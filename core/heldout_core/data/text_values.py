"""Text cells in a matrix of values.

The matrix of a table with text features has the dtype `object`, so that selecting rows selects
their text too. Its text columns hold strings, with "" for a missing cell, and the others floats.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from heldout_core.arrays import Values

# Up to a space or ASCII punctuation. `\w` would break words at the vowel signs of Indic scripts.
WORD_PATTERN = r"[^\s!-/:-@\[-`{-~]+"


def find_text_columns(values: Values) -> list[int]:
    if values.dtype != object or not len(values):
        return []
    return [column for column, cell in enumerate(values[0]) if isinstance(cell, str)]


def extract_numbers(values: Values) -> Values:
    """Return a numeric matrix of the same shape, with zeros in the text columns."""
    if values.dtype != object:
        return values
    numbers = values.copy()
    numbers[:, find_text_columns(values)] = 0.0
    return numbers.astype(np.float64)


def insert_texts(numbers: Values, texts: Mapping[int, Sequence[str]]) -> Values:
    """Return the matrix with `texts`, which are keyed by column index, in their columns."""
    if not texts:
        return numbers
    values = numbers.astype(object)
    for column, cells in texts.items():
        values[:, column] = np.array(cells, dtype=object)
    return values
