"""Saving a run's files into a directory that may also hold the user's own."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path

from heldout.errors import ServiceError

MANIFEST_FILE = ".heldout-files.json"
"""The SHA-256 of each file that Heldout saved in the directory, by name."""
REPORT_FILE = "report.html"
_REPORT_TITLE = re.compile("<title>.* · Heldout</title>".encode())


def save_files(directory: Path, contents: Mapping[str, bytes]) -> None:
    """Raises ServiceError, and writes nothing, if a file of the user's would be overwritten."""
    manifest_path = directory / MANIFEST_FILE
    saved_checksums = json.loads(manifest_path.read_bytes()) if manifest_path.exists() else {}
    checksums = {name: _compute_checksum(content) for name, content in contents.items()}
    # Keep the user's edits to a saved file unless its original content has changed.
    outdated_names = [
        name
        for name, checksum in checksums.items()
        if saved_checksums.get(name) != checksum or not (directory / name).exists()
    ]
    for name in outdated_names:
        if not _is_replaceable(directory / name, checksums[name], saved_checksums.get(name)):
            raise ServiceError(
                f"{directory / name} exists, and Heldout did not write its content. Nothing was "
                "saved. Move that file, or choose another output directory."
            )
    directory.mkdir(parents=True, exist_ok=True)
    for name in outdated_names:
        (directory / name).write_bytes(contents[name])
    manifest_path.write_text(json.dumps(saved_checksums | checksums, indent=1))


def _is_replaceable(path: Path, new_checksum: str, saved_checksum: str | None) -> bool:
    if not path.exists():
        return True
    content = path.read_bytes()
    if saved_checksum is None and path.name == REPORT_FILE and _REPORT_TITLE.search(content):
        return True
    return _compute_checksum(content) in (new_checksum, saved_checksum)


def _compute_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
