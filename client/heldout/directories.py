"""Packing a directory of images into the zip that the service reads."""

import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from heldout.errors import ServiceError
from heldout.output_directory import MANIFEST_FILE
from heldout_core.file_suffixes import IMAGE_SUFFIX, TABLE_SUFFIXES

_TABLE_SUFFIXES = {f".{suffix}" for suffix in TABLE_SUFFIXES} - {".npz"}


def has_images(directory: Path) -> bool:
    return directory.is_dir() and any(
        IMAGE_SUFFIX.search(path.name) for path in _list_files(directory)
    )


@contextmanager
def open_directory_zip(directory: Path) -> Iterator[IO[bytes]]:
    """A temporary zip of the images and tables. Equal files give an equal zip."""
    if not has_images(directory):
        raise ServiceError(
            f"The directory '{directory}' has no images. Give a file, or a directory of images."
        )
    with tempfile.TemporaryFile() as file:
        with zipfile.ZipFile(file, "w") as archive:
            for path in _list_files(directory):
                if IMAGE_SUFFIX.search(path.name) or path.suffix.lower() in _TABLE_SUFFIXES:
                    _add_file(archive, path, path.relative_to(directory).as_posix())
        file.seek(0)
        yield file


def _add_file(archive: zipfile.ZipFile, path: Path, name: str) -> None:
    member = zipfile.ZipInfo(name.encode(errors="backslashreplace").decode().replace("\\", "%"))
    try:
        member.file_size = path.stat().st_size
        with path.open("rb") as source, archive.open(member, "w") as destination:
            shutil.copyfileobj(source, destination)
    except OSError as error:
        raise ServiceError(f"Cannot read '{path}': {error.strerror}.") from None


def _list_files(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Follows links, unless they form a cycle. Omits hidden files and the command's own output."""
    if (real_path := directory.resolve()) in ancestors:
        return
    try:
        if ancestors and (directory / MANIFEST_FILE).exists():
            return
        paths = sorted(directory.iterdir())
    except OSError as error:
        raise ServiceError(f"Cannot read '{directory}': {error.strerror}.") from None
    for path in paths:
        if path.name.startswith(".") or path.name == "__MACOSX":
            continue
        if path.is_dir():
            yield from _list_files(path, (*ancestors, real_path))
        else:
            yield path
