"""The columns of a large text file that Arrow may parse as floats, without making their strings.

This is only an optimization. A column qualifies if no decision depends on how its cells are
spelled, so that type inference gives the same table from the floats as from the strings.
"""

import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from heldout_core.readers.cells import SAMPLE_SIZE
from heldout_core.readers.codes import MAX_LOW_CARDINALITY, has_high_cardinality
from heldout_core.readers.layout import Line
from heldout_core.readers.options import ReadContext

MIN_BYTES, MIN_ROW_COUNT = 200_000, 2 * MAX_LOW_CARDINALITY
# Each pattern applies to a column's sampled cells, one to a line.
_PLAIN_NUMBERS = re.compile(r"[-+.\deE\n]*", re.ASCII)
# The point in 1.234 could separate thousands.
_DECIMAL_POINT = re.compile(r"^-?(0\.\d+|\d+\.(\d{1,2}|\d{4,}))$", re.ASCII | re.MULTILINE)
_COMMA_NUMBER = re.compile(r"\d,\d")


def select_float_columns(
    lines: Sequence[Line], width: int, byte_count: int, context: ReadContext
) -> list[int]:
    """Return the indices of the columns that qualify, as far as the first `lines` show."""
    options = context.options
    has_parsing_options = options.types or options.missing is not None or options.decimal
    rows = [line.cells for line in lines if len(line.cells) == width]
    if has_parsing_options or context.expected_types is not None or not rows:
        return []
    if byte_count < max(MIN_BYTES, MIN_ROW_COUNT * (width + sum(map(len, rows[-1])))):
        return []
    indices = []
    for index, cells in enumerate(zip(*rows, strict=True)):
        text = "\n".join(cells)
        if _PLAIN_NUMBERS.fullmatch(text):
            if _DECIMAL_POINT.search(text) and 4 * len(set(cells)) > 3 * len(cells):
                indices.append(index)
        elif _COMMA_NUMBER.search(text):
            return []
    # One column stays text, as the evidence that this file has decimal points.
    return indices[1:]


def is_independent_of_spelling(values: pa.ChunkedArray) -> bool:
    """Check a parsed column. Few distinct values, and a cell such as `nan`, keep their text."""
    has_many_values = has_high_cardinality(values[:SAMPLE_SIZE].to_numpy())
    return has_many_values and bool(pc.all(pc.is_finite(values)).as_py())
