"""File modes that give access to the owner alone."""

import os
import stat
from contextlib import suppress
from pathlib import Path

PRIVATE_FILE, PRIVATE_DIRECTORY = 0o600, 0o700
_GROUP_AND_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def open_private(path: str, flags: int) -> int:
    """An `opener` for `open`, so that a new file is never readable by others."""
    return os.open(path, flags, PRIVATE_FILE)


def is_private(path: Path) -> bool:
    """Always true on Windows, where a file inherits its directory's access control list."""
    return os.name != "posix" or not path.stat().st_mode & _GROUP_AND_OTHERS


def make_private(path: Path) -> None:
    """Skips a file that is missing or belongs to another account."""
    with suppress(FileNotFoundError, PermissionError):
        if not is_private(path):
            path.chmod(path.stat().st_mode & ~_GROUP_AND_OTHERS)
