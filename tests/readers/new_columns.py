from heldout_core.readers.column_format import ColumnFormat
from heldout_core.readers.columns import Column
from heldout_core.readers.options import ReadContext
from heldout_core.readers.type_inference import ColumnParser


def read_new_column(cells, column_type, **format_fields):
    """Parse `cells` as the column `x` of a model's new rows."""
    types = {"x": column_type}
    context = ReadContext(expected_types=types, formats={"x": ColumnFormat(**format_fields)})
    return ColumnParser([Column.from_cells("x", cells)], types, context).parse_columns()["x"].values
