"""Manifests: the tables in a zip that have a column of image file names."""

import re
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

import pandas as pd
import pyarrow as pa

from heldout_core import limits
from heldout_core.errors import InvalidInput
from heldout_core.file_suffixes import IMAGE_SUFFIX
from heldout_core.formatting import format_list
from heldout_core.readers.archives import has_table_suffix, read_zip_member
from heldout_core.readers.columns import Column
from heldout_core.readers.image_directories import match_part
from heldout_core.readers.images import FILE_NAME_COLUMN, IMAGE_COLUMN, SPLIT_COLUMN, Images
from heldout_core.readers.options import ReadContext, Reading
from heldout_core.readers.path_index import PathIndex
from heldout_core.readers.table import Table
from heldout_core.readers.type_inference import build_table_for_schema, infer_table

# Up to this many images next to a table are its documentation.
MAX_ILLUSTRATIONS = 20
MIN_MATCHED_SHARE = 0.5
SAMPLE_ROW_COUNT = 200
MAX_BYTES_PER_IMAGE = 100_000
# Kaggle's template has the columns of the training table, with placeholders for labels.
_SUBMISSION_TEMPLATE = re.compile(r"(?i)sample.?submission")
type ContentReader = Callable[[bytes, ReadContext], Table | Images]


@dataclass(frozen=True)
class Manifest:
    members: list[str]
    table: Table
    """Without the column of file names."""
    paths: list[str]
    """Each row's image."""


@dataclass(frozen=True)
class _Candidate:
    member: str
    content: bytes
    table: Table
    file_column: str


def read_manifest(
    archive: zipfile.ZipFile,
    members: list[str],
    image_paths: list[str],
    context: ReadContext,
    read_content: ContentReader,
) -> Manifest | None:
    """Read those of `members` that name the images. None if none does."""
    if (expected_types := context.expected_types) is not None:
        reserved_names = IMAGE_COLUMN, FILE_NAME_COLUMN
        expected_types = {
            name: kind for name, kind in expected_types.items() if name not in reserved_names
        }
        if not expected_types:
            return None
        context = replace(context, expected_types=expected_types)
    # A large table beside a few illustrations is not read twice.
    max_bytes = MAX_BYTES_PER_IMAGE * len(image_paths)
    members = [name for name in members if archive.getinfo(name).file_size <= max_bytes]
    index = PathIndex.from_paths(image_paths)
    if not (candidates := _find_candidates(archive, members, index, context, read_content)):
        return None
    # A table of test images without labels has fewer columns.
    first = max(candidates, key=lambda candidate: len(candidate.table.types))
    candidates = [other for other in candidates if other.table.types == first.table.types]
    if len(candidates) == 1:
        table = _read_typed_table(first, context, read_content)
        paths = _resolve_paths(replace(first, table=table), index)
    else:
        table = _concatenate_tables(candidates, context)
        paths = [path for candidate in candidates for path in _resolve_paths(candidate, index)]
    names = [candidate.member for candidate in candidates]
    if len(names) > 1 and len({*paths}) < len(paths):
        message = f"Several tables name the same images: {format_list([*map(repr, names)])}."
        raise InvalidInput(f"{message} Set `member` to one name.", "member")
    table = table.drop_column(first.file_column)
    if conflicts := {IMAGE_COLUMN, FILE_NAME_COLUMN} & {*table.types}:
        raise InvalidInput(
            f"'{first.member}' names the files in column '{first.file_column}', and also has a "
            f"column '{min(conflicts)}', whose name is reserved. Rename that column.",
            "file",
        )
    return Manifest(names, table, paths)


def _find_candidates(
    archive: zipfile.ZipFile,
    members: list[str],
    index: PathIndex,
    context: ReadContext,
    read_content: ContentReader,
) -> list[_Candidate]:
    """Read each table with all columns as text, and keep those that name the images."""
    if requested_name := context.options.member:
        members = [name for name in members if f"/{name}".endswith(f"/{requested_name}")]
    else:
        members = [
            name
            for name in members
            if has_table_suffix(name) and not _SUBMISSION_TEMPLATE.search(name)
        ]
    candidates = []
    for member in sorted(members)[: limits.ZIP_TABLES]:
        content = read_zip_member(archive, member)
        try:
            # With a member's name in `Reading`, a nested zip is refused.
            texts = read_content(content, ReadContext(context.options, {}, Reading(member=member)))
        except InvalidInput as error:
            # A stray file need not be readable, but a manifest must.
            if _contains_image_names(content):
                raise InvalidInput(f"In '{member}': {error.message}", error.field) from None
            continue
        if isinstance(texts, Table) and len(texts.types) > 1:
            if context.expected_types is None:
                texts = texts.drop_rows(texts.frame.isna().all(axis=1).to_numpy())
            if column := _find_file_column(texts.frame, index):
                candidates.append(_Candidate(member, content, texts, column))
    return candidates


def _contains_image_names(content: bytes) -> bool:
    cells = re.split(r"[\s,;\"]+", content[:10_000].decode(errors="replace"))
    return any(map(IMAGE_SUFFIX.search, cells))


def _find_file_column(frame: pd.DataFrame, index: PathIndex) -> str | None:
    """The column that names the most different files, if most of its cells are file names."""
    sample = frame.sample(min(len(frame), SAMPLE_ROW_COUNT), random_state=0)
    scores, min_count = {}, MIN_MATCHED_SHARE * len(sample)
    for column, cells in sample.items():
        names = [name for name in cells.dropna().unique() if index.find_paths(name, "")]
        # A table with missing files must get an error, and not be read without its images.
        suffix_count = sum(bool(IMAGE_SUFFIX.search(cell)) for cell in cells.dropna())
        has_file_names = suffix_count > min_count and (names or index.size > MAX_ILLUSTRATIONS)
        if len(names) > min_count or has_file_names:
            # Row numbers may match numbered files by chance.
            is_index = cells.tolist() == [*map(str, cells.index)]
            scores[str(column)] = any(map(IMAGE_SUFFIX.search, names)), len(names), not is_index
    return max(scores, key=scores.__getitem__, default=None)


def _read_typed_table(
    candidate: _Candidate, context: ReadContext, read_content: ContentReader
) -> Table:
    """The file names stay text, so that `007` does not become 7."""
    context.reading.compression, context.reading.member = "zip", candidate.member
    types = context.options.types | {candidate.file_column: "text"}
    options = context.options.model_copy(update={"types": types})
    table = read_content(candidate.content, replace(context, options=options))
    assert isinstance(table, Table)
    if candidate.file_column not in table.types:
        message = f"'{candidate.member}' lacks the column names that the model was trained with."
        raise InvalidInput(message, "file")
    return table


def _resolve_paths(candidate: _Candidate, index: PathIndex) -> list[str]:
    paths, table = [], candidate.table
    for row_index, name in enumerate(table.frame[candidate.file_column].fillna("")):
        matches = index.find_paths(name, candidate.member)
        if len(matches) != 1:
            problem = "the zip has no such image. Add the file, or remove the row"
            if matches:
                problem = f"'{matches[0]}' and '{matches[1]}' both match. Give the whole path"
            raise InvalidInput(
                f"Row {table.get_row_numbers(row_index)} of '{candidate.member}' has "
                f"'{name[:200]}' in column '{candidate.file_column}', but {problem}.",
                "file",
            )
        paths.append(matches[0])
    return paths


def _concatenate_tables(candidates: list[_Candidate], context: ReadContext) -> Table:
    """Types are inferred from all rows. Names such as `train.csv` give the column `split`."""
    frames = [candidate.table.frame for candidate in candidates]
    parts = [match_part(PurePosixPath(candidate.member).stem) for candidate in candidates]
    if all(parts) and SPLIT_COLUMN not in frames[0]:
        frames = [
            frame.assign(**{SPLIT_COLUMN: part}) for frame, part in zip(frames, parts, strict=True)
        ]
    columns = [
        Column(str(name), pa.chunked_array([cells.fillna("").tolist()], pa.string()))
        for name, cells in pd.concat(frames).items()
    ]
    build_table = infer_table if context.expected_types is None else build_table_for_schema
    return build_table(columns, context)
