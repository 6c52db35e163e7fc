"""Backups: a zip file with the records as a SQLite database, and the stored files.

The format is the same for every kind of store, so restoring also moves a service.
"""

import os
import tempfile
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sqlalchemy import Table, delete, func, insert, select, update
from sqlalchemy.exc import DatabaseError
from sqlalchemy.orm import Session

from heldout_core.errors import Conflict, InvalidInput
from heldout_core.store import layout
from heldout_core.store.backend import DATABASE_FILE, Backend
from heldout_core.store.blobs import Blobs
from heldout_core.store.database import Database, NewerFormat
from heldout_core.store.directory import sync_directory
from heldout_core.store.permissions import PRIVATE_FILE
from heldout_core.store.records import (
    DatasetRecord,
    FitRecord,
    Record,
    RunRecord,
    ServiceRecord,
    TaskRecord,
    UsageRecord,
    WorkerRecord,
)
from heldout_core.store.sqlite import build_url

ARTIFACTS_PREFIX = "artifacts/"
ROWS_PER_BATCH = 500
EXCLUDED_TABLES = {record.__tablename__ for record in (ServiceRecord, UsageRecord, WorkerRecord)}


def create_backup(backend: Backend, target: Path) -> str:
    """Write a backup to `target`. Returns a summary of its contents.

    A file is stored before its record, so the files are copied after a snapshot of the records.
    What was deleted in between is then deleted from the snapshot too.
    """
    exists_error = Conflict(f"{target} exists already. Choose another file name.")
    if target.exists():
        raise exists_error
    if not target.parent.is_dir():
        raise InvalidInput(f"The directory {target.parent} does not exist. Create it first.")
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".heldout-") as temporary_directory:
        database_path = Path(temporary_directory, DATABASE_FILE)
        staged_path = Path(temporary_directory, "backup.zip")
        # The archive contains every user's data, including the sealed rows.
        staged_path.touch(PRIVATE_FILE)
        with zipfile.ZipFile(staged_path, "w") as archive:
            with (
                _open_database(database_path) as snapshot,
                snapshot.begin_write_session() as snapshot_session,
            ):
                with backend.database.begin_read_session() as live_session:
                    _copy_records(live_session, snapshot_session)
                snapshot_session.execute(
                    update(TaskRecord).values(lease_until=None, worker_id=None)
                )
                _copy_files(backend, snapshot_session, archive)
                with backend.database.begin_read_session() as live_session:
                    _replay_deletions(live_session, snapshot_session)
                summary = _describe_contents(snapshot_session)
            archive.write(database_path, DATABASE_FILE, zipfile.ZIP_DEFLATED)
        with staged_path.open("r+b") as file:
            os.fsync(file.fileno())
        try:
            # Another program may have created `target` during the backup.
            target.touch(PRIVATE_FILE, exist_ok=False)
        except FileExistsError:
            raise exists_error from None
        staged_path.replace(target)
    sync_directory(target.parent)
    return summary


def restore_backup(backend: Backend, source: Path) -> str:
    """Restore the files, then the records in one transaction, so that a failure can be retried."""
    with backend.database.begin_read_session() as session:
        _check_service_is_empty(session)
    try:
        with (
            zipfile.ZipFile(source) as archive,
            tempfile.TemporaryDirectory(dir=backend.settings.home) as temporary_directory,
        ):
            names = _list_archived_files(archive)
            with _open_database(
                Path(archive.extract(DATABASE_FILE, temporary_directory))
            ) as snapshot:
                _restore_files(backend.files.blobs, archive, names)
                with (
                    snapshot.begin_read_session() as snapshot_session,
                    backend.database.begin_write_session() as session,
                ):
                    _check_service_is_empty(session)
                    _copy_records(snapshot_session, session)
                    if not backend.database.is_sqlite:
                        _advance_sequences(session)
                    return _describe_contents(session)
    except (zipfile.BadZipFile, DatabaseError) as error:
        cause = getattr(error, "orig", error)
        raise InvalidInput(f"{source} is damaged, or not from `heldout backup`: {cause}.") from None
    except NewerFormat as error:
        raise InvalidInput(f"{source} cannot be restored. {error}") from None


@contextmanager
def _open_database(file: Path) -> Iterator[Database]:
    database = Database(build_url(file))
    try:
        database.migrate()
        yield database
    finally:
        database.engine.dispose()


def _list_backup_tables() -> list[Table]:
    return [table for table in Record.metadata.sorted_tables if table.name not in EXCLUDED_TABLES]


def _copy_records(source: Session, target: Session) -> None:
    for table in _list_backup_tables():
        rows = source.execute(select(table), execution_options={"yield_per": ROWS_PER_BATCH})
        for batch in rows.mappings().partitions(ROWS_PER_BATCH):
            target.execute(insert(table), [dict(row) for row in batch])


def _copy_files(backend: Backend, snapshot: Session, archive: zipfile.ZipFile) -> None:
    prefixes = [*layout.LEDGER_DIRECTORIES]
    for directory, id_column in ("datasets", DatasetRecord.id), ("runs", RunRecord.id):
        prefixes += [f"{directory}/{name}" for name in snapshot.scalars(select(id_column))]
    for prefix in prefixes:
        for path in layout.list_owned_files(backend.files.blobs, prefix):
            with suppress(FileNotFoundError):
                archive.writestr(ARTIFACTS_PREFIX + path, backend.files.blobs.read(path))


def _restore_files(blobs: Blobs, archive: zipfile.ZipFile, names: list[str]) -> None:
    """An existing file with the same content is from an interrupted attempt, and is accepted."""
    for name in names:
        with suppress(FileNotFoundError):
            if blobs.read(path := name.removeprefix(ARTIFACTS_PREFIX)) != archive.read(name):
                raise Conflict(
                    f"The file store already has another {path}, and a restore replaces nothing. "
                    "Move that file, or use an empty file store."
                )
    # Sorted, so that a dataset's metadata file is written before its other files.
    for name in sorted(names):
        blobs.write(name.removeprefix(ARTIFACTS_PREFIX), archive.read(name))


def _replay_deletions(live_session: Session, snapshot: Session) -> None:
    for record_class in RunRecord, DatasetRecord:
        # Compare `created_at` too, since a built-in dataset can be recreated under the same id.
        query = select(record_class.id, record_class.created_at)
        for deleted_id, _ in set(snapshot.execute(query)) - set(live_session.execute(query)):
            snapshot.execute(delete(record_class).filter_by(id=deleted_id))
    for run_id, key in live_session.execute(
        select(FitRecord.run_id, FitRecord.key).filter_by(deleted=True)
    ):
        snapshot.execute(update(FitRecord).filter_by(run_id=run_id, key=key).values(deleted=True))


def _list_archived_files(archive: zipfile.ZipFile) -> list[str]:
    if DATABASE_FILE not in archive.namelist():
        raise zipfile.BadZipFile("it has no database")
    names = [name for name in archive.namelist() if name != DATABASE_FILE]
    for name in names:
        has_valid_prefix = name.startswith(
            tuple(f"{ARTIFACTS_PREFIX}{directory}/" for directory in ("datasets", "ledger", "runs"))
        )
        if not has_valid_prefix or "\\" in name or {"", ".", ".."} & set(name.split("/")):
            raise zipfile.BadZipFile(f"it contains the unexpected path {name!r}")
    return names


def _check_service_is_empty(session: Session) -> None:
    if any(session.execute(select(table).limit(1)).first() for table in _list_backup_tables()):
        raise Conflict(
            "This service has data already, and a restore replaces nothing. "
            "Set HELDOUT_HOME to a new directory, or use an empty database and file store."
        )
    if session.scalar(select(WorkerRecord.id).where(WorkerRecord.alive_until > time.time())):
        raise Conflict("This service is running. Stop it, then restore.")


def _advance_sequences(session: Session) -> None:
    """Move each sequence past the copied ids, which PostgreSQL would otherwise generate again."""
    for table in _list_backup_tables():
        if (column := table.autoincrement_column) is not None:
            sequence = func.pg_get_serial_sequence(table.name, column.name)
            session.execute(select(func.setval(sequence, func.max(column))))


def _describe_contents(session: Session) -> str:
    run_count, dataset_count = (
        session.scalar(select(func.count(record_class.id)))
        for record_class in (RunRecord, DatasetRecord)
    )
    return f"{run_count} run(s) and {dataset_count} data set(s)"
