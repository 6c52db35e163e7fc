"""The first rows of a table, which show its owner how the file was read."""

import base64

import numpy as np
import pandas as pd
from sqlalchemy import select

from heldout_core import limits
from heldout_core.access.accounts import Caller
from heldout_core.arrays import Mask
from heldout_core.data.hashing import is_in
from heldout_core.errors import Conflict, Forbidden
from heldout_core.readers.images import SPLIT_COLUMN
from heldout_core.readers.table import ColumnType, Table
from heldout_core.schema import ResponseModel
from heldout_core.services import datasets
from heldout_core.store.backend import Backend
from heldout_core.store.records import ShareRecord


class PreviewRow(ResponseModel):
    row: int
    """The row's number among the file's data rows, from 1."""
    cells: list[str | None]
    """The parsed values as text, in the order of `columns`. Null is a missing value."""


class Preview(ResponseModel):
    columns: list[str]
    """The columns' names."""
    types: list[ColumnType]
    """The columns' types. The cells of an image column are `data:` URLs."""
    rows: list[PreviewRow]
    """The first rows, without those that a run or a share has sealed."""


def build_preview(backend: Backend, dataset_id: str, caller: Caller) -> Preview:
    lineage = datasets.get_lineage(backend, dataset_id, caller)
    if lineage.share:
        raise Forbidden(f"Only the owner can preview the shared data set '{dataset_id}'.")
    table = datasets.load_dataset(backend, lineage.dataset)
    if not isinstance(table, Table):
        raise Conflict(f"The data set '{dataset_id}' is an array of images, so it has no preview.")
    is_sealed = lineage.find_sealed_rows() | _find_shared_test_rows(backend, dataset_id)
    if table.image_column and SPLIT_COLUMN in table.types:
        # A run will seal the images in a test directory, or else those in a validation directory.
        is_sealed |= ~table.frame[SPLIT_COLUMN].astype("str").str.match("(?i)train").to_numpy(bool)
    indices = np.flatnonzero(~is_sealed)[: limits.PREVIEW_ROWS]
    frame = table.frame.iloc[indices]
    columns = [_format_column(table, name, frame[name]) for name in table.types]
    return Preview(
        columns=[*table.types],
        types=[*table.types.values()],
        rows=[
            PreviewRow(row=row_number, cells=cells)
            for row_number, *cells in zip(
                table.get_row_numbers(indices).tolist(), *columns, strict=True
            )
        ],
    )


def _find_shared_test_rows(backend: Backend, dataset_id: str) -> Mask:
    """A share's split is stored under the owner's row ids, and need not be in a ledger."""
    row_ids = datasets.load_row_ids(backend, dataset_id)
    is_test_row = np.zeros(len(row_ids), dtype=bool)
    with backend.database.begin_read_session() as session:
        shares = session.scalars(select(ShareRecord)).all()
    for share in shares:
        if dataset_id in (share.dataset_id, share.split["test_dataset"]):
            is_test_row |= is_in(row_ids, backend.files.load_split(share.split_digest)[2])
    return is_test_row


def _format_column(table: Table, name: str, cells: pd.Series) -> list[str | None]:
    if table.types[name] == "image":
        return [*map(_build_data_url, cells)]
    # As a column, dates omit a time of day that is midnight in every row.
    texts = table.format_cells(name, cells.astype("str") if table.types[name] == "date" else cells)
    return [
        None if is_missing else text[: limits.PREVIEW_CELL_LENGTH]
        for text, is_missing in zip(texts, cells.isna(), strict=True)
    ]


def _build_data_url(image: bytes) -> str:
    """A stored image is a PNG or a JPEG of bounded size."""
    subtype = "png" if image.startswith(b"\x89PNG") else "jpeg"
    return f"data:image/{subtype};base64,{base64.b64encode(image).decode()}"
