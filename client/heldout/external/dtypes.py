"""A DataFrame's labels and dtypes, which an estimator expects and the service loses."""

from typing import Any

import pandas as pd

from heldout.connection import Json
from heldout.external.conventions import convert_to_scalar, is_json_scalar
from heldout_core import limits

NUMERIC_KINDS = "biuf"
DATE_OBJECTS = "date"


def describe_columns(frame: pd.DataFrame) -> Json:
    """Return a spec's `column_dtypes` and `column_labels`."""
    dtypes: Json = {}
    labels = {}
    for label, column in frame.items():
        name, dtype = str(label).strip(), column.dtype
        if name != label and type(scalar := convert_to_scalar(label)) in (int, str):
            labels[name] = scalar
        if isinstance(dtype, pd.CategoricalDtype):
            dtypes[name] = _describe_categorical(column)
        elif dtype == "object" and pd.api.types.infer_dtype(column) == "date":
            dtypes[name] = DATE_OBJECTS
        elif dtype != "float64" and not isinstance(dtype, pd.SparseDtype):
            dtypes[name] = str(dtype)
    return {"column_dtypes": dtypes, "column_labels": labels or None}


def restore_dtypes(frame: pd.DataFrame, dtypes: Json | None) -> pd.DataFrame:
    """Without `dtypes`, whole numbers become integers, as in `pd.read_csv`."""
    columns = {}
    for name, column in frame.items():
        if dtypes is None:
            is_whole = column.dtype == "float64" and (column % 1 == 0).all()
            columns[name] = (
                column.astype("int64") if is_whole and column.abs().max() < 2**53 else column
            )
        elif isinstance(dtype := dtypes.get(str(name)), dict):
            columns[name] = _restore_categorical(column, dtype)
        else:
            columns[name] = _cast_column(column, dtype) if dtype else column
    return pd.DataFrame(columns, copy=False)


def _describe_categorical(column: pd.Series[Any]) -> Json:
    """Categories are listed only if they do not follow from the rows."""
    index, is_ordered = column.cat.categories, bool(column.cat.ordered)
    if isinstance(index, pd.IntervalIndex):
        # They are uploaded as text.
        index = index.map(str)
    categories = index.tolist()
    is_declared = is_ordered or not index.is_monotonic_increasing or column.nunique() < len(index)
    is_storable = len(categories) <= limits.CATEGORIES and all(map(is_json_scalar, categories))
    return {
        "values_dtype": str(index.dtype),
        "categories": categories if is_declared and is_storable else None,
        "ordered": is_ordered,
    }


def _restore_categorical(column: pd.Series[Any], dtype: Json) -> pd.Series[Any]:
    values = _cast_column(column.dropna(), dtype["values_dtype"])
    categories = dtype["categories"]
    if categories is None or not values.isin(categories).all():
        categories = values.drop_duplicates().sort_values()
    return values.astype(pd.CategoricalDtype(categories, dtype["ordered"])).reindex(column.index)


def _cast_column(column: pd.Series[Any], dtype_name: str) -> pd.Series[Any]:
    """A column that cannot have this dtype, as on a shared data set, keeps the run's type."""
    if dtype_name == DATE_OBJECTS:
        return column.dt.date if column.dtype.kind == "M" else column
    dtype = pd.api.types.pandas_dtype(dtype_name)
    if dtype.kind == "m" and column.dtype == "float64":
        return pd.to_timedelta(column, unit="s").dt.round("us").astype(dtype)
    if dtype.kind in NUMERIC_KINDS:
        numbers = pd.to_numeric(column) if column.dtype == "str" else column
        is_nullable = dtype.kind == "f" or isinstance(dtype, pd.api.extensions.ExtensionDtype)
        return numbers.astype(dtype) if is_nullable or not numbers.hasnans else numbers
    if dtype == "object" and column.dtype.kind == "b":
        return column.astype(object).where(column.notna(), None)
    is_text = column.dtype == "str" and (dtype == "object" or isinstance(dtype, pd.StringDtype))
    is_time = column.dtype.kind == dtype.kind == "M" and type(column.dtype) is type(dtype)
    return column.astype(dtype) if is_text or is_time else column
