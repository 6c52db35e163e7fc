"""Reading a zip of image files, or one image file, to a table with an image column."""

import hashlib
import posixpath
import zipfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from unicodedata import normalize

import pandas as pd
import pyarrow as pa

from heldout_core import limits, parallel
from heldout_core.errors import InvalidInput
from heldout_core.file_suffixes import IMAGE_SUFFIX
from heldout_core.formatting import format_count, format_list
from heldout_core.readers.archives import (
    has_table_suffix,
    list_visible_members,
    read_zip_member,
)
from heldout_core.readers.image_directories import describe_directories
from heldout_core.readers.image_files import (
    MAX_SHORT_SIDE,
    CorruptImage,
    normalize_image,
)
from heldout_core.readers.image_manifests import MAX_ILLUSTRATIONS, ContentReader, read_manifest
from heldout_core.readers.images import FILE_NAME_COLUMN, IMAGE_COLUMN, SPLIT_COLUMN, TARGET
from heldout_core.readers.options import ReadContext
from heldout_core.readers.table import ColumnType, Table

IMAGE_DTYPE = pd.ArrowDtype(pa.large_binary())
# More corrupt files than this share suggest a damaged set or an unsupported format.
MAX_CORRUPT_SHARE = 0.01
MAX_LISTED_FILES = 10
_UTF8_NAME_FLAG = 0x800


def read_single_image(content: bytes, context: ReadContext) -> Table:
    if context.expected_types is None:
        raise InvalidInput(
            "The file is a single image. Upload a zip with a subdirectory of images for each "
            "class.",
            "file",
        )
    context.reading.format = "images"
    table = Table(pd.DataFrame(index=range(1)), {})
    return _add_images(table, [context.file_name], lambda _: content, context)


def read_image_archive(
    archive: zipfile.ZipFile, context: ReadContext, read_content: ContentReader
) -> Table | None:
    """None if the zip holds a table that does not name its images, or no images."""
    all_members = {
        _decode_path(archive.getinfo(name)): name for name in list_visible_members(archive)
    }
    members = {path: all_members[path] for path in sorted(all_members) if IMAGE_SUFFIX.search(path)}
    if not members:
        return None
    other_members = [name for path, name in all_members.items() if path not in members]
    directories = describe_directories([*members])
    if manifest := read_manifest(archive, other_members, [*members], context, read_content):
        table, paths, reason = manifest.table, manifest.paths, "no table names"
        other_members = [name for name in other_members if name not in manifest.members]
    elif _contains_plain_table(other_members, directories, context):
        return None
    else:
        paths = [*members]
        if context.expected_types is None:
            paths = _list_labelled(directories)
            _warn_of_nested_directories(directories.loc[paths], context)
        table = Table(pd.DataFrame(index=range(len(paths))), {})
        reason = "are not in a class's subdirectory"
    context.reading.format, context.reading.compression = "images", "zip"
    if omitted_paths := sorted({*members} - {*paths}):
        context.add_warning(f"Images that {reason} are left out: {_format_paths(omitted_paths)}.")
    if other_members:
        context.add_note(f"Files that are not images are left out: {_format_paths(other_members)}.")
    table = _add_directory_columns(table, directories.loc[paths], context)
    return _add_images(table, paths, lambda path: read_zip_member(archive, members[path]), context)


def _decode_path(member: zipfile.ZipInfo) -> str:
    """macOS and Info-ZIP write UTF-8 names without the flag, and old Windows tools backslashes."""
    path = member.filename
    if not member.flag_bits & _UTF8_NAME_FLAG:
        with suppress(UnicodeError):
            path = path.encode("cp437").decode()
    return normalize("NFC", path).replace("\\", "/")


def _expects_images(context: ReadContext) -> bool:
    return "image" in (context.expected_types or {}).values()


def _contains_plain_table(
    other_members: list[str], directories: pd.DataFrame, context: ReadContext
) -> bool:
    if _expects_images(context) or not other_members:
        return False
    if context.options.member:
        return True
    has_classes = directories[TARGET].nunique() > 1
    if any(map(has_table_suffix, other_members)):
        return not has_classes or len(directories) <= MAX_ILLUSTRATIONS
    return not has_classes and len(directories) <= MAX_ILLUSTRATIONS


def _list_labelled(directories: pd.DataFrame) -> list[str]:
    labels = directories[TARGET].dropna()
    if labels.nunique() < 2:
        raise InvalidInput(
            f"The zip has {format_count(len(directories), 'image')}, such as "
            f"'{directories.index[0]}', but no labels. Put the images of each class in a "
            "subdirectory, or add a table with the columns file_name and label.",
            "file",
        )
    return labels.index.tolist()


def _warn_of_nested_directories(directories: pd.DataFrame, context: ReadContext) -> None:
    """`a/x` and `a/y` have the class `a`, but the user may mean `x` and `y`, or groups."""
    parents = directories.set_axis(directories.index.map(posixpath.dirname))
    parents = parents[~parents.index.duplicated()]
    for _, rows in parents.groupby([TARGET, SPLIT_COLUMN], dropna=False):
        if len(rows) > 1:
            context.add_warning(
                f"The images in '{rows.index[0]}' and '{rows.index[1]}' all have the class "
                f"'{rows[TARGET].iloc[0]}'. If such subdirectories are classes or groups, add a "
                "table with the columns file_name, label and group."
            )
            return


def _add_directory_columns(table: Table, directories: pd.DataFrame, context: ReadContext) -> Table:
    """A manifest's own columns take precedence."""
    existing_names = {name.casefold() for name in table.types}
    directories = directories.reset_index(drop=True)
    columns = {
        name: cells
        for name, cells in directories.items()
        if name not in existing_names and cells.nunique() > 1 and not cells.hasnans
    }
    if context.expected_types is not None:
        columns.pop(SPLIT_COLUMN, None)
    types: dict[str, ColumnType] = {str(name): "category" for name in columns}
    frame = pd.concat([pd.DataFrame(columns, index=table.frame.index), table.frame], axis=1)
    return replace(table, frame=frame, types=types | table.types)


def _add_images(
    table: Table, paths: list[str], read_path: Callable[[str], bytes], context: ReadContext
) -> Table:
    """Add the columns `image` and `file_name`. `paths` has one file for each row."""
    if len(paths) > limits.IMAGES:
        message = f"The zip has {len(paths):,} images, and the limit is {limits.IMAGES:,}."
        raise InvalidInput(f"{message} Upload fewer.", "file")
    errors: dict[str, CorruptImage] = {}

    def read_image(path: str) -> tuple[bytes | None, str]:
        content = read_path(path)
        # A digest of the file itself does not depend on any decoder's or encoder's version.
        digest = hashlib.sha256(content).hexdigest()[:32]
        try:
            return normalize_image(content, path), digest
        except CorruptImage as error:
            errors[path] = error
            return None, digest

    with parallel.set_thread_count(parallel.MAX_THREADS):
        results = parallel.parallel_map(read_image, paths, len(paths) * MAX_SHORT_SIDE**2)
    values, digests = zip(*results, strict=True)
    _report_corrupt_images(errors, len(paths), context)
    types: dict[str, ColumnType] = {IMAGE_COLUMN: "image", **table.types, FILE_NAME_COLUMN: "text"}
    columns = {
        IMAGE_COLUMN: pd.Series(values, dtype=IMAGE_DTYPE),
        FILE_NAME_COLUMN: pd.Series(paths, dtype="str"),
    }
    table = replace(
        table,
        frame=table.frame.assign(**columns)[[*types]],
        types=types,
        identity_cells=pd.DataFrame({IMAGE_COLUMN: digests}, dtype="str"),
        warnings=context.warnings,
    )
    return table.drop_rows(table.frame[IMAGE_COLUMN].isna().to_numpy()) if errors else table


def _report_corrupt_images(
    errors: dict[str, CorruptImage], image_count: int, context: ReadContext
) -> None:
    """Predictions have a row for each file, so there every corrupt file is an error."""
    messages = [errors[path].message for path in sorted(errors)]
    max_count = MAX_CORRUPT_SHARE * image_count if context.expected_types is None else 0
    if len(messages) > max_count:
        raise InvalidInput(
            f"{len(messages):,} of {format_count(image_count, 'image')} cannot be read. "
            f"{' '.join(messages[:MAX_LISTED_FILES])} Replace or remove those files.",
            "file",
        )
    for message in messages:
        context.add_warning(f"{message} It is left out.")


def _format_paths(paths: list[str]) -> str:
    text = format_list([f"'{path}'" for path in paths], MAX_LISTED_FILES)
    return f"{text} ({len(paths):,} in all)" if len(paths) > MAX_LISTED_FILES else text
