"""The embedding tasks that a run's fits wait for: one for each image encoder and shard."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Self

from pydantic import TypeAdapter

from heldout_core.data.image_encoding import PIXELS
from heldout_core.fitting.fit import Fit
from heldout_core.schema import Row, StoredModel
from heldout_core.store.records import RunRecord
from heldout_core.studies.image_context import ImageContext

EMBEDDING = "embedding"
# The estimated seconds for one image on one core.
PIXEL_SECONDS, BACKBONE_SECONDS = 0.002, 0.1


class EncoderProgress(StoredModel):
    image_count: int
    finished_shards: list[int] = []
    finished_count: int = 0
    reused_count: int = 0


_PROGRESS = TypeAdapter(dict[str, EncoderProgress])


@dataclass(frozen=True)
class EmbeddingJob:
    image_encoder: str
    shard: int

    @classmethod
    def from_subject(cls, subject: str) -> Self:
        shard, _, image_encoder = subject.partition(" ")
        return cls(image_encoder, int(shard))

    @property
    def subject(self) -> str:
        return f"{self.shard} {self.image_encoder}"

    def estimate_seconds(self, images: ImageContext) -> float:
        image_seconds = PIXEL_SECONDS if self.image_encoder == PIXELS else BACKBONE_SECONDS
        return image_seconds * images.image_count / images.shard_count


def request_embeddings(
    run: RunRecord, images: ImageContext, fits: Iterable[Fit]
) -> list[EmbeddingJob]:
    """Add the encoders of `fits` to the run's progress, and return their unfinished jobs."""
    names = {fit.model.image_encoder for fit in fits if fit.model.image_encoder}
    if images.is_array_data:
        names.discard(PIXELS)
    progress = _load_progress(run)
    for name in names:
        progress.setdefault(name, EncoderProgress(image_count=images.image_count))
    _save_progress(run, progress)
    return [
        EmbeddingJob(name, shard)
        for name in sorted(names)
        for shard in range(images.shard_count)
        if shard not in progress[name].finished_shards
    ]


def select_unblocked_fits(fits: Iterable[Fit], jobs: Collection[EmbeddingJob]) -> list[Fit]:
    pending_encoders = {job.image_encoder for job in jobs}
    return [fit for fit in fits if fit.model.image_encoder not in pending_encoders]


def record_job(run: RunRecord, job: EmbeddingJob, image_count: int, reused_count: int) -> None:
    progress = _load_progress(run)
    encoder_progress = progress[job.image_encoder]
    encoder_progress.finished_shards.append(job.shard)
    encoder_progress.finished_count += image_count
    encoder_progress.reused_count += reused_count
    _save_progress(run, progress)


def count_images(run: RunRecord) -> Row:
    """Return the fields of `Progress`, summed over the encoders."""
    encoders = _load_progress(run).values()
    return {
        "images_done": sum(progress.finished_count for progress in encoders),
        "images_planned": sum(progress.image_count for progress in encoders),
        "images_reused": sum(progress.reused_count for progress in encoders),
    }


def _load_progress(run: RunRecord) -> dict[str, EncoderProgress]:
    return _PROGRESS.validate_python(run.embedding_progress or {})


def _save_progress(run: RunRecord, progress: dict[str, EncoderProgress]) -> None:
    run.embedding_progress = _PROGRESS.dump_python(progress) or None
