"""Uploads: a file is read and stored by a reader process, or matched with an earlier upload."""

import hashlib
import io
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from typing import IO

from sqlalchemy import select

from heldout_core.access.accounts import Caller
from heldout_core.errors import Conflict, Forbidden
from heldout_core.readers.options import ReadOptions
from heldout_core.services import datasets
from heldout_core.services.idempotency import IdempotencyCallback
from heldout_core.services.reader_pool import CHUNK_BYTES, ReaderPool
from heldout_core.store.backend import Backend
from heldout_core.store.records import DatasetRecord, generate_id

RELEASE = version("heldout")


@dataclass(frozen=True)
class Upload:
    """An upload request without the file's content."""

    caller: Caller
    name: str
    options: ReadOptions
    parent: str | None = None
    max_looks: int | None = None
    keep_file: bool = False


def open_kept_file(
    backend: Backend, dataset_id: str, options: ReadOptions, caller: Caller
) -> tuple[Upload, IO[bytes]]:
    """Return an upload of the data set's kept file with other `options`, and the file."""
    dataset = datasets.find_dataset(backend, dataset_id, caller)
    if not caller.can_access(dataset.owner):
        raise Forbidden(f"Only the owner of data set '{dataset_id}' can read its file again.")
    if dataset.read_options is None:
        raise Conflict(
            f"The data set '{dataset_id}' was not uploaded with keep_file=true. Upload the file "
            "again with the new options."
        )
    upload = Upload(caller, dataset.name, options, keep_file=True)
    return upload, io.BytesIO(datasets.load_source_file(backend, dataset_id))


def hash_upload(upload: Upload, file: IO[bytes]) -> str:
    """Equal digests give equal data sets. Another release may read the same file differently."""
    digest = hashlib.sha256(ascii((RELEASE, upload)).encode())
    while chunk := file.read(CHUNK_BYTES):
        digest.update(chunk)
    file.seek(0)
    return digest.hexdigest()


def find_upload(backend: Backend, caller: Caller, digest: str) -> str | None:
    """Return the id of the caller's newest data set with this `hash_upload` digest."""
    query = select(DatasetRecord.id).filter_by(owner=caller.name, upload_digest=digest)
    with backend.database.begin_read_session() as session:
        return session.scalar(query.order_by(DatasetRecord.created_at.desc()).limit(1))


def store_upload(
    backend: Backend,
    readers: ReaderPool,
    upload: Upload,
    file: IO[bytes],
    digest: str,
    on_created: IdempotencyCallback,
) -> str:
    """Return the new data set's id. A failed upload leaves no file, even if its reader dies."""
    dataset_id = generate_id()
    try:
        return readers.call(partial(_read_upload, upload, dataset_id, digest, on_created), file)
    except Exception:
        with backend.database.begin_read_session() as session:
            is_stored = session.get(DatasetRecord, dataset_id) is not None
        if is_stored:
            # The reader died between its commit and its reply.
            return dataset_id
        backend.files.delete_dataset(dataset_id)
        raise


def _read_upload(
    upload: Upload,
    dataset_id: str,
    digest: str,
    on_created: IdempotencyCallback,
    backend: Backend,
    content: bytes,
) -> tuple[str, bytes]:
    record = datasets.upload_dataset(
        backend,
        upload.name,
        content,
        upload.options,
        upload.parent,
        upload.max_looks,
        upload.caller,
        on_created,
        dataset_id=dataset_id,
        upload_digest=digest,
        keep_file=upload.keep_file,
    )
    return record.id, b""
