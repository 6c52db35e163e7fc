"""The paths that Heldout writes in a file store.

The store may be a directory or bucket that also holds a user's own files. So only paths that match
this layout are deleted or backed up, and never a whole directory.
"""

import re

from heldout_core.store.blobs import Blobs
from heldout_core.store.directory import STAGING_DIRECTORY

SERVICE_ID_FILE = "service-id"
DATASET_METADATA_FILE = "about.safetensors"
"""Written first. A dataset directory without this file is treated as the user's."""
LEDGER_DIRECTORIES = ("ledger/aliases", "ledger/splits")

_ID = "[0-9a-f]{16}"
_PATHS = (
    # `about` has the images, or the numbers and column types. `table` has the other columns.
    r"datasets/[^/]+/(about\.safetensors|row-names\.safetensors|table\.parquet)",
    rf"datasets/{_ID}/source\.bin",
    r"ledger/aliases/-?[0-9]+\.safetensors",
    r"ledger/splits/[0-9a-f]{24}\.safetensors",
    rf"runs/{_ID}/(unsealed\.safetensors|sealed\.safetensors|identities\.parquet)",
    rf"runs/{_ID}/(grouping|original-cells|sealed-cells)\.parquet",
    rf"runs/{_ID}/champion-outputs\.safetensors",
    rf"runs/{_ID}/(training|sealed)-predictions/[0-9a-f]{{12,}}\.safetensors",
    rf"runs/{_ID}/(models|predictions|exports|checkpoints)/[0-9a-f]{{12,}}\.safetensors",
    rf"runs/{_ID}/(images|embeddings/{_ID})/[0-9]+-of-[0-9]+\.safetensors",
    rf"runs/{_ID}/exhibits/[\w.-]+\.(csv|json|svg)",
    rf"{STAGING_DIRECTORY}/{_ID}",
)
_LAYOUT = re.compile("|".join(_PATHS))


def matches_layout(path: str) -> bool:
    return _LAYOUT.fullmatch(path) is not None


def list_ids(blobs: Blobs, directory: str) -> set[str]:
    """List the entries of `directory` whose names have the format of a generated id."""
    return {name for name in blobs.list_names(directory) if re.fullmatch(_ID, name)}


def list_owned_files(blobs: Blobs, prefix: str) -> dict[str, float]:
    """Heldout's files at or below `prefix`, with their modification times.

    In `datasets`, `prefix` must be the directory of one dataset.
    """
    files = blobs.list_files(prefix)
    if prefix.startswith("datasets/") and f"{prefix}/{DATASET_METADATA_FILE}" not in files:
        return {}
    return {path: modified_at for path, modified_at in files.items() if matches_layout(path)}


def list_all_owned_files(blobs: Blobs) -> list[str]:
    prefixes = [*LEDGER_DIRECTORIES, *(f"runs/{run_id}" for run_id in list_ids(blobs, "runs"))]
    prefixes += [f"datasets/{name}" for name in blobs.list_names("datasets")]
    return [path for prefix in prefixes for path in list_owned_files(blobs, prefix)]


def delete_owned_files(blobs: Blobs, prefix: str) -> None:
    # The metadata file sorts first and is deleted last, so an interrupted deletion can be repeated.
    blobs.delete_files(sorted(list_owned_files(blobs, prefix), reverse=True), prefix)
