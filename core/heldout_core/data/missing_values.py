"""The finding about missing cells in the feature columns."""

from heldout_core.formatting import format_list
from heldout_core.readers.table import Table
from heldout_core.schema import Finding


def report_missing_values(table: Table, column_names: list[str]) -> list[Finding]:
    """`table` has the training and validation rows. The most incomplete column is listed first."""
    counts = {name: table.count_missing(name) for name in column_names}
    names = sorted(filter(counts.get, column_names), key=lambda name: -counts[name])
    if not names:
        return []
    columns = format_list([f"{name} ({counts[name]:,})" for name in names])
    message = (
        f"Among the {len(table.frame):,} training and validation rows, these columns have missing "
        f"values: {columns}. Those rows are kept. Trees use the gaps as they are, and other models "
        "fill in a number's training mean."
    )
    return [Finding(code="missing_values", columns=names, message=message)]
