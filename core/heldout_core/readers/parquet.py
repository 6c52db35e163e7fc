"""Reading a Parquet file, or the parts of one table."""

import re
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from heldout_core import limits
from heldout_core.errors import InvalidInput
from heldout_core.readers.archives import check_unpacked_size, translate_parser_errors
from heldout_core.readers.columns import Column, check_size, make_column_name
from heldout_core.readers.options import ReadContext

MAX_BYTES_PER_CELL = 9
MIN_BYTES_FOR_THREADS = 2**20
_PARTITION_METADATA = {b"heldout": b"partition"}
_INDEX_METADATA = {b"heldout": b"index"}
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
# An INTERVAL has months, days and milliseconds. A month is 30 days, as in DuckDB.
_INTERVAL_MILLISECONDS = np.array([30 * 86_400_000, 86_400_000, 1])


def read_parquet(parts: list[tuple[str, bytes]], context: ReadContext) -> list[Column]:
    """`parts` has the path and the content of each file. A `key=value` directory is a column."""
    parts = sorted(parts, key=lambda part: re.sub(r"\d+", lambda n: n[0].zfill(20), part[0]))
    with translate_parser_errors("Parquet file"):
        footers = [pq.read_metadata(pa.BufferReader(content)) for _, content in parts]
        check_size(sum(footer.num_rows for footer in footers), footers[0].num_columns)
        chunks = [
            footer.row_group(group).column(column)
            for footer in footers
            for group in range(footer.num_row_groups)
            for column in range(footer.num_columns)
        ]
        # Cells of a fixed size are limited by their count, which nested columns multiply.
        check_unpacked_size(
            sum(
                max(chunk.total_uncompressed_size - MAX_BYTES_PER_CELL * chunk.num_values, 0)
                for chunk in chunks
            )
        )
        if (cell_count := sum(chunk.num_values for chunk in chunks)) > limits.TABLE_CELLS:
            raise InvalidInput(
                f"The file has {cell_count:,} values, and the limit is {limits.TABLE_CELLS:,}. "
                "Upload fewer rows or columns.",
                "file",
            )
        tables = [_read_part(path, content) for path, content in parts]
        for (path, _), part in zip(parts, tables, strict=True):
            if names := sorted(set(part.column_names) ^ set(tables[0].column_names)):
                message = f"Only one of '{parts[0][0]}' and '{path}' has the column '{names[0]}'."
                raise InvalidInput(f"{message} Set `member` to one file.", "member")
        table = tables[0]
        if len(tables) > 1:
            table = pa.concat_tables(tables, promote_options="permissive")
            context.add_note(f"{len(tables):,} parts are read as one table. `member` chooses one.")
        check_size(table.num_rows, table.num_columns)
        check_unpacked_size(
            sum(_count_string_bytes(chunk) for column in table.columns for chunk in column.chunks)
        )
        categorical_names = _find_categorical_columns(footers[0].schema.to_arrow_schema())
        columns = []
        for index, (field, values) in enumerate(zip(table.schema, table.columns, strict=True)):
            name = field.name.strip() or make_column_name(index)
            column = Column.from_arrow(name, _mask_infinite_dates(name, values, context))
            if field.metadata == _PARTITION_METADATA:
                # A directory name has no type, like a cell of a CSV file.
                column = Column(name, column.values)
            column = replace(column, is_restored_index=field.metadata == _INDEX_METADATA)
            columns.append(replace(column, is_categorical=field.name in categorical_names))
        return columns


def _read_part(path: str, content: bytes) -> pa.Table:
    leaves = list(pq.read_metadata(pa.BufferReader(content)).schema)
    table = pq.ParquetFile(
        pa.BufferReader(content),
        # As dictionaries, a long repeated string is stored once until its size is checked.
        read_dictionary=[leaf.path for leaf in leaves if leaf.physical_type == "BYTE_ARRAY"],
        # In nanoseconds, Spark's times outside 1677 to 2262 would wrap around.
        coerce_int96_timestamp_unit="us",
    ).read(use_threads=len(content) > MIN_BYTES_FOR_THREADS)
    table = _restore_pandas_index(table)
    while any(pa.types.is_struct(arrow_type) for arrow_type in table.schema.types):
        table = table.flatten()
    for leaf in leaves:
        if leaf.converted_type == "INTERVAL" and leaf.path in table.column_names:
            cells = pa.array(map(_convert_interval, table[leaf.path].to_pylist()), "duration[ms]")
            table = table.set_column(table.column_names.index(leaf.path), leaf.path, cells)
    for key, value in re.findall(r"(?:^|/)([^/=]+)=([^/]*)(?=/)", path):
        if (name := unquote(key)) not in table.column_names:
            values = pa.repeat("" if value == _NULL_PARTITION else unquote(value), len(table))
            table = _append_column(table, name, values, _PARTITION_METADATA)
    return table


def _append_column(table: pa.Table, name: str, values: Any, tag: dict[bytes, bytes]) -> pa.Table:
    return table.append_column(pa.field(name, values.type, metadata=tag), values)


def _restore_pandas_index(table: pa.Table) -> pa.Table:
    """As the client does for a DataFrame: keep named levels, and an unnamed index of dates."""
    levels: list[Any] = (table.schema.pandas_metadata or {}).get("index_columns", [])
    for level in levels:
        # A RangeIndex is stored in the metadata alone, which a tool that filters rows may keep.
        if isinstance(level, dict) and level["name"] not in (None, *table.column_names):
            values = range(level["start"], level["stop"], level["step"])
            if len(values) == len(table):
                table = _append_column(table, str(level["name"]), pa.array(values), _INDEX_METADATA)
    date_name = "date"
    while date_name in {name.strip().casefold() for name in table.column_names}:
        date_name += "_"
    for name in table.column_names:
        if re.fullmatch(r"__index_level_\d+__", name):
            if len(levels) == 1 and pa.types.is_timestamp(table[name].type):
                table = _append_column(table, date_name, table[name], _INDEX_METADATA)
            table = table.drop_columns(name)
    return table


def _convert_interval(cell: bytes | None) -> int | None:
    return None if cell is None else int(np.frombuffer(cell, "<u4") @ _INTERVAL_MILLISECONDS)


def _mask_infinite_dates(
    name: str, values: pa.ChunkedArray, context: ReadContext
) -> pa.ChunkedArray:
    """DuckDB stores an infinite date or time as the largest integer of its type."""
    if not (pa.types.is_date32(values.type) or pa.types.is_timestamp(values.type)):
        return values
    bit_width = values.type.bit_width
    is_infinite = pc.equal(pc.abs(values.cast(f"int{bit_width}")), 2 ** (bit_width - 1) - 1)
    if not pc.any(is_infinite).as_py():
        return values
    context.add_warning(f"Column '{name}' has infinite dates, which are read as missing.")
    return pc.if_else(is_infinite, None, values)


def _find_categorical_columns(schema: pa.Schema) -> set[str]:
    """Arrow restores only dictionaries of strings. The pandas metadata records the others."""
    pandas_columns = (schema.pandas_metadata or {}).get("columns", [])
    return {field.name for field in schema if pa.types.is_dictionary(field.type)} | {
        column.get("field_name")
        for column in pandas_columns
        if column.get("pandas_type") == "categorical"
    }


def _count_string_bytes(values: pa.Array) -> int:
    if pa.types.is_list(values.type) or pa.types.is_large_list(values.type):
        return _count_string_bytes(values.flatten())
    if not pa.types.is_dictionary(values.type):
        return 0
    lengths = pc.binary_length(values.dictionary.cast(pa.large_binary()))
    return int(pc.sum(lengths.take(values.indices)).as_py() or 0)
