"""A run's images and their embeddings, in shards that each cover a range of image ids.

Each run has its own copy, so that it outlives its data set, and is deleted, backed up and charged
as a whole. Ids are hashes, so any run's shards can be searched for an image without an index.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePosixPath

import numpy as np
import pandas as pd
import safetensors.numpy

from heldout_core.arrays import Arrays, Floats, Ints, Values
from heldout_core.data.image_contents import ImageContents
from heldout_core.data.image_encoding import ID_COUNT, ImageEncoding
from heldout_core.data.image_values import ImageStore
from heldout_core.store import layout
from heldout_core.store.blobs import Blobs

# A shard is one task: long enough to hide its overhead, and short enough to balance the workers.
SHARD_IMAGE_COUNT, MAX_SHARD_COUNT = 32, 256
CONTENTS_DIRECTORY = "images"


def count_shards(image_count: int) -> int:
    """A power of two, so that an id's shard is computed without rounding."""
    return min(1 << int(math.log2(max(image_count / SHARD_IMAGE_COUNT, 1))), MAX_SHARD_COUNT)


def assign_shards(image_ids: Floats, shard_count: int) -> Ints:
    return (image_ids / ID_COUNT * shard_count).astype(np.intp)


@dataclass(frozen=True)
class RunImageStore(ImageStore):
    blobs: Blobs
    run_id: str
    encoding: ImageEncoding
    _embeddings: dict[str, tuple[pd.Index[float], Values]] = field(default_factory=dict)

    def save_contents(self, contents: ImageContents) -> None:
        image_ids, shard_count = np.sort([*contents]), count_shards(len(contents))
        shards = assign_shards(image_ids, shard_count)
        for shard in range(shard_count):
            shard_ids = image_ids[shards == shard]
            files = [contents[image_id] for image_id in shard_ids.tolist()]
            arrays: Arrays = {
                "ids": shard_ids,
                "sizes": np.array([*map(len, files)], dtype=np.int64),
                "bytes": np.frombuffer(b"".join(files), np.uint8),
            }
            self._write_shard(CONTENTS_DIRECTORY, shard, shard_count, arrays)

    def load_shard_contents(self, shard: int, shard_count: int) -> ImageContents:
        path = self._build_path(CONTENTS_DIRECTORY, shard, shard_count)
        return _split_contents(safetensors.numpy.load(self.blobs.read(path)))

    def load_contents(self, image_ids: Floats) -> list[bytes]:
        contents: ImageContents = {}
        for arrays in self._read_shards(CONTENTS_DIRECTORY, image_ids):
            contents |= _split_contents(arrays)
        return [contents[image_id] for image_id in image_ids.tolist()]

    def save_embeddings(
        self, image_encoder: str, shard: int, shard_count: int, image_ids: Floats, rows: Values
    ) -> None:
        arrays: Arrays = {"ids": image_ids, "rows": rows}
        self._write_shard(self._get_directory(image_encoder), shard, shard_count, arrays)

    def find_embeddings(self, image_encoder: str, image_ids: Floats) -> dict[float, Values]:
        """Return those of the images' embeddings that are stored so far."""
        embeddings: dict[float, Values] = {}
        for arrays in self._read_shards(self._get_directory(image_encoder), image_ids):
            is_requested = np.isin(arrays["ids"], image_ids)
            found_ids, rows = arrays["ids"][is_requested], arrays["rows"][is_requested]
            embeddings.update(zip(found_ids.tolist(), rows, strict=True))
        return embeddings

    def load_embeddings(self, image_encoder: str, image_ids: Floats) -> Values:
        """Requires all embedding tasks of `image_encoder` to have finished."""
        if image_encoder not in self._embeddings:
            shards = list(self._read_shards(self._get_directory(image_encoder), None))
            if not shards:
                raise self._build_missing_error(image_encoder)
            stored_ids, rows = (
                np.concatenate([arrays[name] for arrays in shards]) for name in ("ids", "rows")
            )
            self._embeddings[image_encoder] = pd.Index(stored_ids), rows
        index, rows = self._embeddings[image_encoder]
        positions = index.get_indexer(pd.Index(image_ids))
        if (positions < 0).any():
            del self._embeddings[image_encoder]
            raise self._build_missing_error(image_encoder)
        return rows.take(positions, axis=0)

    def _build_missing_error(self, image_encoder: str) -> FileNotFoundError:
        return FileNotFoundError(f"Run {self.run_id} lacks embeddings of '{image_encoder}'.")

    def _get_directory(self, image_encoder: str) -> str:
        return f"embeddings/{self.encoding.compute_cache_key(image_encoder)}"

    def _build_path(self, directory: str, shard: int, shard_count: int) -> str:
        return f"runs/{self.run_id}/{directory}/{shard}-of-{shard_count}.safetensors"

    def _write_shard(self, directory: str, shard: int, shard_count: int, arrays: Arrays) -> None:
        path = self._build_path(directory, shard, shard_count)
        self.blobs.write(path, safetensors.numpy.save(arrays))

    def _read_shards(self, directory: str, image_ids: Floats | None) -> Iterator[Arrays]:
        """Yield the stored shards whose range has any of `image_ids`, or all of them for None."""
        for path in sorted(layout.list_owned_files(self.blobs, f"runs/{self.run_id}/{directory}")):
            shard, shard_count = map(int, PurePosixPath(path).stem.split("-of-"))
            if image_ids is None or shard in assign_shards(image_ids, shard_count):
                yield safetensors.numpy.load(self.blobs.read(path))


def _split_contents(arrays: Arrays) -> ImageContents:
    files = np.split(arrays["bytes"], arrays["sizes"].cumsum())[:-1]
    return dict(zip(arrays["ids"].tolist(), (file.tobytes() for file in files), strict=True))
