"""A file store in a local directory. Only the owner has access to what it creates."""

import errno
import mmap
import os
import shutil
from collections.abc import Buffer, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from heldout_core.store.permissions import PRIVATE_DIRECTORY, is_private, make_private, open_private
from heldout_core.store.records import generate_id

STAGING_DIRECTORY = "partial"
# A mapping holds a file descriptor, and a task may load hundreds of small files.
MIN_MAPPED_BYTES = 16 * 2**20


@dataclass(frozen=True)
class DirectoryStorage:
    root: Path
    spare_bytes: int
    """Disk space reserved for the database, which has to write in order to delete a run."""

    def create(self) -> None:
        self.root.mkdir(PRIVATE_DIRECTORY, parents=True, exist_ok=True)

    def read(self, path: str) -> bytes:
        return (self.root / path).read_bytes()

    def map(self, path: str) -> Buffer:
        """A file is replaced and never rewritten, so its mapping stays valid."""
        with (self.root / path).open("rb") as file:
            if os.fstat(file.fileno()).st_size < MIN_MAPPED_BYTES:
                return bytearray(file.read())
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)

    def write(self, path: str, parts: Sequence[Buffer], before_commit: Callable[[], None]) -> None:
        byte_count = sum(memoryview(part).nbytes for part in parts)
        if self.get_free_bytes() < byte_count + self.spare_bytes:
            raise OSError(
                errno.ENOSPC,
                f"Writing {byte_count} bytes would leave less than HELDOUT_SPARE_MEGABYTES free",
            )
        staged_path = self.root / STAGING_DIRECTORY / generate_id()
        target_path = self.root / path
        _make_directory(staged_path.parent)
        try:
            with open(staged_path, "xb", opener=open_private) as file:
                file.writelines(parts)
                file.flush()
                os.fsync(file.fileno())
            before_commit()
            _make_directory(target_path.parent)
            staged_path.replace(target_path)
        finally:
            staged_path.unlink(missing_ok=True)
        sync_directory(target_path.parent)

    def delete_files(self, paths: Sequence[str], prefix: str) -> None:
        for path in paths:
            (self.root / path).unlink(missing_ok=True)
        parents = {parent for path in paths for parent in Path(path).parents}
        for directory in sorted(parents, reverse=True):
            if directory.is_relative_to(prefix):
                # This fails unless the directory is empty.
                with suppress(OSError):
                    (self.root / directory).rmdir()

    def list_names(self, directory: str) -> list[str]:
        return [path.name for path in (self.root / directory).iterdir()]

    def list_files(self, prefix: str) -> dict[str, float]:
        prefix_path, modified_at = self.root / prefix, {}
        paths = [directory / name for directory, _, names in prefix_path.walk() for name in names]
        for path in [prefix_path] if prefix_path.is_file() else paths:
            # Another process may delete a file during the listing.
            with suppress(FileNotFoundError):
                modified_at[path.relative_to(self.root).as_posix()] = path.stat().st_mtime
        return modified_at

    def count_bytes(self, directory: str) -> int:
        byte_count = 0
        for path in self.list_files(directory):
            with suppress(FileNotFoundError):
                byte_count += (self.root / path).stat().st_size
        return byte_count

    def make_private(self, paths: Sequence[str]) -> None:
        for path in paths:
            make_private(self.root / path)

    def is_private(self, path: str) -> bool:
        return is_private(self.root / path)

    def get_free_bytes(self) -> int:
        return shutil.disk_usage(self.root).free


def sync_directory(directory: Path) -> None:
    """Make the directory's entries durable. Windows has no call for this."""
    if os.name == "posix":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _make_directory(directory: Path) -> None:
    if not directory.is_dir():
        _make_directory(directory.parent)
        directory.mkdir(PRIVATE_DIRECTORY, exist_ok=True)
        sync_directory(directory.parent)
