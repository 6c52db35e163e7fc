"""Detecting a file's format from its content, since extensions are often wrong."""

import codecs
import re
import zipfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import chardet

from heldout_core import parallel
from heldout_core.errors import InvalidInput
from heldout_core.readers.archives import (
    PARTS_SUFFIX,
    decompress_gzip,
    open_zip,
    read_selected_member,
    read_zip_member,
)
from heldout_core.readers.arff import ARFF_START, read_arff
from heldout_core.readers.column_format import ColumnFormat
from heldout_core.readers.columns import Column
from heldout_core.readers.delimited import read_delimited
from heldout_core.readers.image_files import IMAGE_SIGNATURE
from heldout_core.readers.image_tables import read_image_archive, read_single_image
from heldout_core.readers.images import Images
from heldout_core.readers.json_lines import JSON_START, read_json_lines
from heldout_core.readers.npz import read_npz
from heldout_core.readers.options import (
    DEFAULT_FILE_NAME,
    NO_OPTIONS,
    ReadContext,
    Reading,
    ReadOptions,
)
from heldout_core.readers.parquet import read_parquet
from heldout_core.readers.table import ColumnType, DateOrder, Table
from heldout_core.readers.type_inference import build_table_for_schema, infer_table
from heldout_core.readers.workbooks import read_workbook

# With more candidates, a file that has few accents is often detected as a rare encoding.
ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252", "gb18030"]
_UNSUPPORTED_FORMATS = {
    rb"\xd0\xcf\x11\xe0": "an old or password-protected workbook. Save it as xlsx or CSV",
    rb"PK.{28}mimetype": "an OpenDocument file. Save it as xlsx or CSV",
    rb".{257}ustar[\0 ]": "a tar archive. Upload the table itself, or a zip of it",
    rb"\x93NUMPY": "a single array. Save images and labels with numpy.savez",
    rb"(?i)\s*<(!doctype|html|\?xml)": "a web page or XML. Upload the table itself",
}


def read_file(content: bytes, options: ReadOptions = NO_OPTIONS) -> tuple[Table | Images, Reading]:
    """Read an upload. Returns its data and the report of how it was read."""
    context = ReadContext(options)
    return _read_content(content, context), context.reading


def read_rows(
    content: bytes,
    expected_types: Mapping[str, ColumnType],
    options: ReadOptions = NO_OPTIONS,
    date_orders: Mapping[str, DateOrder] | None = None,
    formats: Mapping[str, ColumnFormat] | None = None,
    file_name: str = DEFAULT_FILE_NAME,
) -> Table | Images:
    """Read rows to predict on. Columns that are not in `expected_types` are text."""
    context = ReadContext(
        options,
        expected_types,
        Reading(),
        {**(date_orders or {})},
        formats or {},
        file_name=file_name,
    )
    return _read_content(content, context)


def _read_content(content: bytes, context: ReadContext) -> Table | Images:
    reading = context.reading
    if content.startswith(b"\x1f\x8b"):
        content, reading.compression = decompress_gzip(content), reading.compression or "gzip"
    if not content:
        raise InvalidInput("The file is empty. Upload a table with rows of data.", "file")
    for signature, description in _UNSUPPORTED_FORMATS.items():
        if re.match(signature, content[:300], re.DOTALL):
            raise InvalidInput(f"The file is {description}.", "file")
    if content.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        archive = open_zip(content)
        names = archive.namelist()
        if names and all(name.endswith(".npy") for name in names):
            reading.format = "npz"
            return read_npz(archive, context)
        if "xl/workbook.xml" in names:
            reading.format = "xlsx"
            return _build_table(read_workbook(content, archive, context), context)
        if reading.member:
            raise InvalidInput("The file is a nested zip. Upload the inner zip.", "file")
        if image_table := read_image_archive(archive, context, _read_content):
            return image_table
        return read_selected_member(archive, context, partial(_read_member, archive))
    if IMAGE_SIGNATURE.match(content[:300]):
        return read_single_image(content, context)
    if content.startswith(b"PAR1") and (content.endswith(b"PAR1") or b"\0" in content[:100]):
        reading.format = "parquet"
        return _build_table(read_parquet([("", content)], context), context)
    content = _convert_to_utf8(content, context)
    if ARFF_START.match(content):
        reading.format = "arff"
        return _build_table(read_arff(content, context), context)
    if JSON_START.match(content):
        reading.format = "jsonl"
        return _build_table(read_json_lines(content, context), context)
    return _build_table(read_delimited(content, context), context)


def _read_member(
    archive: zipfile.ZipFile, paths: list[str], context: ReadContext
) -> Table | Images:
    if not str(context.reading.member).endswith(PARTS_SUFFIX):
        return _read_content(read_zip_member(archive, paths[0]), context)
    context.reading.format = "parquet"
    parts = [(path, read_zip_member(archive, path)) for path in paths]
    return _build_table(read_parquet(parts, context), context)


def _convert_to_utf8(content: bytes, context: ReadContext) -> bytes:
    # chardet validates all bytes that it examines, and the start of ASCII text suffices.
    max_bytes = chardet.DEFAULT_MAX_BYTES if content.isascii() else len(content)
    encoding = (
        context.options.encoding
        or chardet.detect(content, max_bytes=max_bytes, include_encodings=ENCODINGS)["encoding"]
    )
    if encoding is None:
        raise InvalidInput(
            "The file is not CSV, ARFF, xlsx, Parquet, JSON Lines or .npz, nor a gzip or zip of "
            "one. Save it in one of these formats. If it is text, set `encoding`.",
            "file",
        )
    try:
        encoding = context.reading.encoding = codecs.lookup(encoding).name
        if encoding in ("ascii", "utf-8") and not context.options.encoding:
            return content
        text = content.decode(encoding)
        utf8 = text.removeprefix("\ufeff").encode()
    except UnicodeDecodeError as error:
        line_number = content.count(b"\n", 0, error.start) + 1
        message = f"Line {line_number} is not {encoding} text."
        raise InvalidInput(f"{message} Set `encoding`, or save as UTF-8.", "encoding") from None
    except LookupError, ValueError:
        message = f"'{encoding}' is not a text encoding. Try utf-8, utf-16, cp1252 or gbk."
        raise InvalidInput(message, "encoding") from None
    is_uncertain = encoding in ("cp1252", "gb18030") and not context.options.encoding
    if is_uncertain and (match := re.search(r"[^\0-\x7f]\w{0,10}", text)):
        word = re.split(r"\W", text[max(match.start() - 10, 0) : match.start()])[-1] + match[0]
        context.add_note(
            f"The text is read as {encoding}. If '{word}' looks wrong, set `encoding`."
        )
    return utf8


def _build_table(columns: list[Column], context: ReadContext) -> Table:
    columns = _rename_duplicate_columns(columns, context)
    with parallel.set_thread_count(parallel.MAX_THREADS):
        if context.expected_types is not None:
            return build_table_for_schema(columns, context)
        table = infer_table(columns, context)
    _note_unused_options(context)
    return table


def _rename_duplicate_columns(columns: list[Column], context: ReadContext) -> list[Column]:
    """The second `x` becomes `x.1`, as in pandas, so a DataFrame of the file has the same names."""
    expected_names = {name.casefold() for name in context.expected_types or ()}
    used_names = {column.name for column in columns}
    first_columns = {column.name: column for column in reversed(columns)}
    suffixes: Counter[str] = Counter()
    renamed_columns = []
    for column in columns:
        name, first_column = column.name, first_columns[column.name]
        if column is not first_column:
            while name in used_names:
                suffixes[column.name] += 1
                name = f"{column.name}.{suffixes[column.name]}"
            # A model with `x` and no `x.1` could mean either column, so the duplicate is refused.
            is_ambiguous = expected_names and name.casefold() not in expected_names
            if not is_ambiguous or column.values.equals(first_column.values):
                context.add_note(f"Another column named '{column.name}' is renamed to '{name}'.")
                column = replace(column, name=name)
        renamed_columns.append(column)
    return renamed_columns


def _note_unused_options(context: ReadContext) -> None:
    options, reading = context.options, context.reading
    is_applicable = {
        "delimiter": reading.format == "csv",
        "header": reading.format in ("csv", "xlsx"),
        "sheet": reading.format == "xlsx",
        "member": reading.compression == "zip",
        "encoding": reading.encoding is not None,
    }
    for name, applies in is_applicable.items():
        if getattr(options, name) is not None and not applies:
            context.add_note(f"`{name}` does not apply to this {reading.format} file.")
