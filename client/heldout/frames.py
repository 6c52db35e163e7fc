"""DataFrame helpers. pandas is imported lazily, so that importing the client stays fast."""

import io
import warnings
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd


def make_frame(data: Any) -> pd.DataFrame:
    import pandas as pd

    return pd.DataFrame(data)


def read_parquet(content: bytes) -> pd.DataFrame:
    import pandas as pd

    return pd.read_parquet(io.BytesIO(content))


def make_score_frame(scores: dict[str, Any]) -> pd.DataFrame:
    """A row for each metric of `scores`, whose `row_count` and `notes` become `attrs`."""
    frame = make_frame(scores["rows"])
    frame.attrs = {"row_count": scores["row_count"], "notes": scores["notes"]}
    return frame


def move_index_to_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Named index levels and a DatetimeIndex become columns. Any other index only labels rows.

    An unnamed DatetimeIndex is named `date`, with underscores appended if that name is in use.
    """
    import pandas as pd

    if isinstance(frame.index, pd.DatetimeIndex) and frame.index.name is None:
        column_names = {str(name).strip().casefold() for name in frame.columns}
        index_name = "date"
        while index_name in column_names:
            index_name += "_"
        frame = frame.rename_axis(index_name)
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return frame.reset_index(levels) if levels else frame


def rename_duplicate_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Parquet needs unique names. The second `x` becomes `x.1`, as it does in a file."""
    import pandas as pd

    if not frame.columns.has_duplicates:
        return frame
    names = pd.read_csv(io.StringIO(frame.head(0).to_csv(index=False))).columns
    index = int(frame.columns.duplicated().argmax())
    message = f"Another column named '{frame.columns[index]}' is renamed to '{names[index]}'."
    warnings.warn(message, stacklevel=2)
    return frame.set_axis(names, axis="columns")


def convert_for_parquet(frame: pd.DataFrame) -> pd.DataFrame:
    """Convert the columns that Parquet cannot store as they are. The others keep their dtypes."""
    import pandas as pd

    frame = frame.copy(deep=False)
    for index, dtype in enumerate(frame.dtypes):
        if dtype.kind in "biufmM" and not isinstance(dtype, pd.SparseDtype):
            continue
        column = frame.iloc[:, index]
        if dtype == "object" and pd.api.types.infer_dtype(column) == "datetime":
            # A Parquet column has one zone, and ISO text keeps each row's own UTC offset.
            column = column.map(lambda time: time.isoformat(), na_action="ignore")
        elif not _is_storable(column):
            column = _convert_to_text(column)
        frame.isetitem(index, column.array)
    return frame


def _is_storable(column: pd.Series[Any]) -> bool:
    """False for mixed types, and for a Categorical of intervals as from `pd.cut`."""
    if column.dtype == "str":
        return True
    try:
        column.to_frame().to_parquet(index=False, compression=None)
    except ValueError, TypeError, NotImplementedError, OverflowError:
        return False
    return True


def _convert_to_text(column: pd.Series[Any]) -> pd.Series[Any]:
    """The cells as a CSV file has them. A Categorical stays one, and numbers stay numbers."""
    import pandas as pd

    text = column.astype(object).map(str, na_action="ignore").astype("str")
    if isinstance(column.dtype, pd.CategoricalDtype):
        return text.astype("category")
    # The service reads a string column of digits as codes.
    if text.dropna().str.fullmatch(r"0|[1-9]\d{0,14}").all():
        return text.astype("Int64")
    return text
