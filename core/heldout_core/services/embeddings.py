"""The embedding task: copy a shard's embeddings from earlier runs, and compute the others."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
from sqlalchemy import select

from heldout_core.arrays import Values
from heldout_core.data.rows import UnsealedRows
from heldout_core.models.backbones.embedding import Embedder
from heldout_core.models.backbones.sources import BackboneSources
from heldout_core.models.base import TrainingContext
from heldout_core.parallel import get_thread_count
from heldout_core.scheduling.embeddings import EmbeddingJob, record_job
from heldout_core.scheduling.task_results import ResultWriter
from heldout_core.store.backend import Backend
from heldout_core.store.images import RunImageStore
from heldout_core.store.records import RunRecord
from heldout_core.studies.context import StudyContext

MAX_SEARCHED_RUNS = 20


def execute_embedding_job(
    backend: Backend,
    run: RunRecord,
    job: EmbeddingJob,
    rows: UnsealedRows,
    training_context: TrainingContext,
) -> ResultWriter:
    """Test images are embedded too. An embedding depends on its own image alone."""
    store, images = rows.images, StudyContext(**run.context).images
    assert isinstance(store, RunImageStore)
    assert images
    contents = store.load_shard_contents(job.shard, images.shard_count)
    embeddings: dict[float, Values] = {}
    for run_id in _list_source_runs(backend, run, job.image_encoder):
        if not (missing_ids := [*contents.keys() - embeddings.keys()]):
            break
        # That run may be deleted at any time.
        with suppress(FileNotFoundError):
            source = replace(store, run_id=run_id)
            embeddings |= source.find_embeddings(job.image_encoder, np.array(missing_ids))
    reused_count = len(embeddings)
    missing_ids = [image_id for image_id in contents if image_id not in embeddings]
    embedder = Embedder(
        BackboneSources(backend.settings.backbone_directories).read_weights,
        training_context.device,
        get_thread_count(),
        allows_bfloat16=True,
        raise_if_cancelled=training_context.raise_if_cancelled,
    )
    computed = embedder.embed(
        store.encoding, job.image_encoder, [contents[image_id] for image_id in missing_ids]
    )
    store.save_embeddings(
        job.image_encoder,
        job.shard,
        images.shard_count,
        np.array([*missing_ids, *embeddings], dtype=float),
        np.vstack([computed, *embeddings.values()]),
    )
    return lambda session: record_job(
        session.get_one(RunRecord, run.id), job, len(contents), reused_count
    )


def _list_source_runs(backend: Backend, run: RunRecord, image_encoder: str) -> list[str]:
    """Return the runs whose embeddings `run` may copy, those of its own data set first.

    A reused embedding shows that the other run has that image. So a run on a share, whose test
    images are secret, exchanges embeddings only with the other runs on that share.
    """
    has_same_dataset = RunRecord.spec["dataset"].as_string() == run.spec["dataset"]
    query = (
        select(RunRecord.id)
        .filter_by(uses_share=run.uses_share)
        .where(has_same_dataset if run.uses_share else RunRecord.owner == run.owner)
        .where(RunRecord.embedding_progress[(image_encoder, "finished_count")].as_integer() > 0)
        .order_by(has_same_dataset.desc(), RunRecord.state != "succeeded")
        .order_by(RunRecord.created_at.desc())
        .limit(MAX_SEARCHED_RUNS)
    )
    with backend.database.begin_read_session() as session:
        return list(session.scalars(query))
