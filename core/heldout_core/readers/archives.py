"""Unpacking gzip and zip within `limits.UNPACKED_BYTES`, and choosing the table in a zip."""

import gzip
import io
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import PurePosixPath

import numpy as np

from heldout_core import limits
from heldout_core.errors import InvalidInput, suggest_choice
from heldout_core.file_suffixes import IMAGE_SUFFIX, TABLE_SUFFIXES
from heldout_core.formatting import format_list
from heldout_core.readers.images import Images
from heldout_core.readers.options import ReadContext, Reading
from heldout_core.readers.table import Table

MAX_DEFLATE_RATIO = 1032
PARTS_SUFFIX = "*.parquet"
"""Ends the member name that stands for all parts of one Parquet table."""
_HIDDEN_FILE = re.compile(
    r"(^|/)(__MACOSX/|\.[^/.]|~\$|_(SUCCESS|(common_)?metadata$|started_|committed_|temporary/))|/$"
)
_DOCUMENT = re.compile(
    r"(?i)(^|/)(read_?me|licen[cs]e|citation|changelog|index$)[^/]*$"
    r"|\.(names|info|md|rst|pdf|docx?|html?|png|jpe?g|gif|py|r|m|ipynb|bib|db|ini)$"
)
# Any file in Hive's `key=value` directories, or one that is numbered as by Spark, Dask, DuckDB,
# Polars, Arrow or Hugging Face. `train.parquet` and `test.parquet` are different tables.
_PARQUET_PART = re.compile(
    r"(?P<prefix>([^/]*/)*?([^/]*-(?=\d{5}-of-))?)"
    r"(([^/=]+=[^/]*/)+|part[-_.]?\d|data_\d+\.|\d{5}|[0-9a-f]{32}-\d)[^/]*(?<=\.parquet)"
)


@contextmanager
def translate_parser_errors(format_name: str) -> Iterator[None]:
    """Parsers of binary formats raise arbitrary exception types on invalid input."""
    try:
        yield
    except InvalidInput:
        raise
    except Exception as error:
        raise InvalidInput(
            f"The file is not a readable {format_name} ({str(error)[:150]}). It may be damaged "
            "or cut short: save and upload it again.",
            "file",
        ) from None


def check_unpacked_size(size: int) -> None:
    if size > limits.UNPACKED_BYTES:
        raise InvalidInput(
            f"The file unpacks to more than {limits.UNPACKED_BYTES:,} bytes. Upload fewer rows.",
            "file",
        )


def decompress_gzip(content: bytes) -> bytes:
    with translate_parser_errors("gzip file"):
        if len(content) * MAX_DEFLATE_RATIO > limits.UNPACKED_BYTES:
            # The size in the trailer wraps at 4 GB. Seeking counts the bytes and keeps none.
            with gzip.GzipFile(fileobj=io.BytesIO(content)) as stream:
                check_unpacked_size(stream.seek(limits.UNPACKED_BYTES + 1))
        return gzip.decompress(content)


def open_zip(content: bytes) -> zipfile.ZipFile:
    with translate_parser_errors("zip file"):
        archive = zipfile.ZipFile(io.BytesIO(content))
    sizes = [member.file_size for member in archive.infolist()]
    # Images are unpacked one at a time, and are scaled down at once.
    image_bytes = sum(
        member.file_size for member in archive.infolist() if IMAGE_SUFFIX.search(member.filename)
    )
    check_unpacked_size(max([sum(sizes) - image_bytes, *sizes]))
    if image_bytes > limits.UPLOAD_BYTES:
        message = f"The images unpack to more than {limits.UPLOAD_BYTES:,} bytes."
        raise InvalidInput(f"{message} Scale them down, or upload fewer.", "file")
    for member in archive.infolist():
        # zipfile unpacks the other methods without a bound.
        is_supported = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        if not is_supported or member.flag_bits & 1:
            raise InvalidInput(
                f"'{member.filename}' is encrypted or uses an unsupported compression method. "
                "Zip it again with deflate and no password.",
                "file",
            )
    return archive


def read_zip_member(archive: zipfile.ZipFile, name: str) -> bytes:
    with translate_parser_errors("zip file"), archive.open(name) as stream:
        # With a size, zipfile unpacks no more than that, whatever the member's real size.
        return stream.read(archive.getinfo(name).file_size + 1)


def list_visible_members(archive: zipfile.ZipFile) -> list[str]:
    """The files, without those that operating systems and table writers add."""
    return [path for path in archive.namelist() if not _HIDDEN_FILE.search(path)]


def read_selected_member(
    archive: zipfile.ZipFile,
    context: ReadContext,
    read_member: Callable[[list[str], ReadContext], Table | Images],
) -> Table | Images:
    """Read the only table. `read_member` gets the path of a file, or the paths of its parts."""
    members = _list_candidates(archive, context.options.member)
    selected_name, selected = "", None
    failures: dict[str, InvalidInput] = {}
    for name in sorted(members, key=_get_format_rank):
        reading = Reading(compression="zip", member=name)
        member_context = replace(context, reading=reading, date_orders={**context.date_orders})
        try:
            data = read_member(members[name], member_context)
        except InvalidInput as error:
            failures[name] = InvalidInput(f"In '{name}': {error.message}", error.field)
            continue
        if selected is None:
            selected_name, selected = name, data
            for field_name, value in reading:
                setattr(context.reading, field_name, value)
        elif not _is_same_table(data, selected) and not _is_prose(name, data):
            raise _build_tables_error([other for other in members if other not in failures])
    if selected is None:
        raise next(iter(failures.values()))
    # A table that cannot be read is still a table, unless it is a copy in another format.
    for name in filter(has_table_suffix, failures):
        is_copy = PurePosixPath(name).stem == PurePosixPath(selected_name).stem
        if not is_copy or name.endswith(PARTS_SUFFIX):
            raise _build_tables_error([selected_name, name])
    if other_names := _format_names([name for name in members if name != selected_name]):
        context.add_note(f"'{selected_name}' is read, and not {other_names}. `member` chooses.")
    return selected


def _list_candidates(archive: zipfile.ZipFile, requested_name: str | None) -> dict[str, list[str]]:
    """The members that may be tables, each with the paths of its files."""
    paths = list_visible_members(archive)
    # Delta Lake keeps the parts of old versions, so their union is not the table.
    is_versioned = any("_delta_log/" in path for path in paths)
    members: dict[str, list[str]] = {}
    for path in paths:
        part = None if is_versioned else _PARQUET_PART.fullmatch(path)
        members.setdefault(part["prefix"] + PARTS_SUFFIX if part else path, []).append(path)
    if requested_name is not None:
        choices = {path: [path] for path in paths} | members
        matches = [name for name in choices if name == requested_name] or [
            name for name in choices if PurePosixPath(name).name == requested_name
        ]
        if len(matches) != 1:
            message = f"The zip has no single file '{requested_name}'."
            raise InvalidInput(f"{message} {suggest_choice(requested_name, members)}", "member")
        return {matches[0]: choices[matches[0]]}
    names = [name for name in members if has_table_suffix(name) or not _DOCUMENT.search(name)]
    if not names:
        raise InvalidInput(
            f"The zip has no table, only {_format_names(paths) or 'directories'}. Upload "
            "a table, or images in a subdirectory for each class.",
            "file",
        )
    if len(names) > limits.ZIP_TABLES:
        raise _build_tables_error(names)
    return {name: members[name] for name in names}


def _get_format_rank(name: str) -> int:
    suffix = PurePosixPath(name).suffix.lower().removeprefix(".")
    return TABLE_SUFFIXES.index(suffix) if suffix in TABLE_SUFFIXES else len(TABLE_SUFFIXES)


def has_table_suffix(name: str) -> bool:
    return _get_format_rank(name) < len(TABLE_SUFFIXES)


def _is_prose(name: str, data: Table | Images) -> bool:
    """Whether this is documentation whose lines happen to have equal cell counts."""
    if has_table_suffix(name) or isinstance(data, Images):
        return False
    return len(data.frame) < 50 and "number" not in data.types.values()


def _is_same_table(first: Table | Images, other: Table | Images) -> bool:
    """Ignores column names, and rounding differences between formats."""
    if isinstance(first, Images) or isinstance(other, Images):
        return False
    if first.frame.shape != other.frame.shape:
        return False
    # Formats differ in which codes they can declare.
    first, other = (table.convert_codes(table.code_columns) for table in (first, other))
    for name, other_name in zip(first.types, other.types, strict=True):
        cells, other_cells = first.frame[name], other.frame[other_name]
        if first.types[name] == other.types[other_name] == "number":
            if not np.allclose(cells, other_cells, rtol=1e-4, atol=1e-6, equal_nan=True):
                return False
        elif not np.array_equal(cells.factorize()[0], other_cells.factorize()[0]):
            return False
    return True


def _format_names(names: list[str]) -> str:
    return format_list([f"'{name}'" for name in names], limits.ZIP_TABLES)


def _build_tables_error(names: list[str]) -> InvalidInput:
    message = f"The zip holds different tables: {_format_names(names)}. Set `member` to one name."
    return InvalidInput(message, "member")
