"""A blob store in a directory or an S3 bucket. Writes are atomic."""

import errno
from collections.abc import Buffer, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from heldout_core.store.directory import DirectoryStorage
from heldout_core.store.outages import FREE_SPACE_HINT, AccessDenied, Outage


class MissingFile(FileNotFoundError):
    """Usually another request has deleted the file's run, model or dataset."""


class Storage(Protocol):
    """Paths are relative, with forward slashes. `Blobs` documents the methods."""

    def create(self) -> None: ...
    def read(self, path: str) -> bytes: ...
    def map(self, path: str) -> Buffer: ...
    def write(
        self, path: str, parts: Sequence[Buffer], before_commit: Callable[[], None]
    ) -> None: ...
    def delete_files(self, paths: Sequence[str], prefix: str) -> None: ...
    def list_names(self, directory: str) -> list[str]: ...
    def list_files(self, prefix: str) -> dict[str, float]: ...
    def count_bytes(self, directory: str) -> int: ...
    def make_private(self, paths: Sequence[str]) -> None: ...
    def is_private(self, path: str) -> bool: ...
    def get_free_bytes(self) -> int | None: ...


class Blobs:
    """Every method raises Outage when the store fails. Only `read` and `map` raise MissingFile."""

    def __init__(self, url: str, spare_bytes: int = 0) -> None:
        self._storage: Storage
        if url.startswith("s3://"):
            # s3fs is an optional dependency.
            from heldout_core.store.bucket import BucketStorage

            self._storage = BucketStorage(url.removeprefix("s3://"))
        else:
            root = Path(url.removeprefix("file://")).expanduser().absolute()
            self._storage = DirectoryStorage(root, spare_bytes)
        self.guard: Callable[[], None] = lambda: None
        """Called immediately before a write is committed. It raises to abort the write."""

    def create(self) -> None:
        with _translate_errors():
            self._storage.create()

    def read(self, path: str) -> bytes:
        return _read_file(self._storage.read, path)

    def map(self, path: str) -> Buffer:
        """Return a private, writable copy. Processes share a local file's unchanged pages."""
        return _read_file(self._storage.map, path)

    def write(self, path: str, *parts: Buffer) -> None:
        with _translate_errors():
            self._storage.write(path, parts, self.guard)

    def delete_files(self, paths: Sequence[str], prefix: str) -> None:
        """Delete `paths`, then the directories at or below `prefix` that this leaves empty."""
        with _translate_errors():
            self._storage.delete_files(paths, prefix)

    def list_names(self, directory: str) -> list[str]:
        with _translate_errors(), suppress(FileNotFoundError, NotADirectoryError):
            return self._storage.list_names(directory)
        return []

    def list_files(self, prefix: str) -> dict[str, float]:
        """Every file at or below `prefix`, with its modification time."""
        with _translate_errors():
            return self._storage.list_files(prefix)

    def count_bytes(self, directory: str) -> int:
        """The total size of the files below `directory`."""
        with _translate_errors():
            return self._storage.count_bytes(directory)

    def make_private(self, paths: Sequence[str]) -> None:
        with _translate_errors():
            self._storage.make_private(paths)

    def is_private(self, path: str) -> bool:
        """Whether only the file's owner has access. A bucket's policy is not inspected."""
        with _translate_errors():
            return self._storage.is_private(path)

    def get_free_bytes(self) -> int | None:
        """Return the free disk space, or None for a bucket."""
        return self._storage.get_free_bytes()


def _read_file[Content](read: Callable[[str], Content], path: str) -> Content:
    with _translate_errors(), suppress(FileNotFoundError):
        return read(path)
    raise MissingFile(errno.ENOENT, "The file store has no such file", path)


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except Outage:
        raise
    except PermissionError as error:
        raise AccessDenied(
            "The file store denied access. Check HELDOUT_ARTIFACTS_URL and its permissions."
        ) from error
    # Each storage driver has its own exception types, and few of them are OSErrors.
    except Exception as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise Outage(f"The disk is full. {FREE_SPACE_HINT}") from error
        raise Outage(
            "The file store is unavailable. Try again shortly, or check HELDOUT_ARTIFACTS_URL."
        ) from error
