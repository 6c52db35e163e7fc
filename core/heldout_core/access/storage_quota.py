"""The limit on the bytes that a user's data sets and runs take in the file store."""

from sqlalchemy import func, select, update
from sqlalchemy.orm import Session

from heldout_core.errors import StorageExceeded
from heldout_core.store.backend import Backend
from heldout_core.store.records import DatasetRecord, RunRecord

type StoredRecord = type[DatasetRecord] | type[RunRecord]
DIRECTORIES: dict[StoredRecord, str] = {DatasetRecord: "datasets", RunRecord: "runs"}


def measure_files(backend: Backend, record_class: StoredRecord, record_id: str) -> int:
    return backend.files.blobs.count_bytes(f"{DIRECTORIES[record_class]}/{record_id}")


def update_stored_bytes(backend: Backend, record_class: StoredRecord, record_id: str) -> None:
    """Call this after adding or deleting files of a stored record."""
    stored_bytes = measure_files(backend, record_class, record_id)
    with backend.database.begin_write_session() as session:
        session.execute(
            update(record_class).filter_by(id=record_id).values(stored_bytes=stored_bytes)
        )


def check_free_space(backend: Backend, owner: str) -> None:
    """Raise StorageExceeded if `owner` is over the limit. Measures format 1's records once."""
    for record_class in DIRECTORIES:
        query = select(record_class.id).filter_by(owner=owner, stored_bytes=None)
        with backend.database.begin_read_session() as session:
            unmeasured_ids = session.scalars(query).all()
        for record_id in unmeasured_ids:
            update_stored_bytes(backend, record_class, record_id)
    with backend.database.begin_read_session() as session:
        check_quota(backend, session, owner, 0)


def check_quota(backend: Backend, session: Session, owner: str, added_bytes: int) -> None:
    """Raise StorageExceeded unless `added_bytes` more fit within the limit of `owner`."""
    stored_bytes = sum(
        int(session.scalar(select(func.sum(table.stored_bytes)).where(table.owner == owner)) or 0)
        for table in DIRECTORIES
    )
    limit_megabytes = backend.settings.user_megabytes
    if stored_bytes + added_bytes > limit_megabytes * 2**20:
        addition = f", and this request adds {added_bytes / 2**20:,.1f} MiB" if added_bytes else ""
        raise StorageExceeded(
            f"Your data sets and runs take {stored_bytes / 2**20:,.1f} MiB{addition}. A user may "
            f"store {limit_megabytes:,} MiB. Delete some (`heldout datasets`, `heldout list`), or "
            "ask the administrator to raise HELDOUT_USER_MEGABYTES."
        )
