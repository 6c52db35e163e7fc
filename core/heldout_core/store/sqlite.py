"""SQLite configuration for concurrent access by several processes."""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event

from heldout_core.store.permissions import PRIVATE_FILE, make_private

LOCK_TIMEOUT_SECONDS = 60
JOURNAL_SIZE_LIMIT = 4 * 2**20
DISK_FULL_CODES = (sqlite3.SQLITE_FULL,)
UNAVAILABLE_CODES = (
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_PROTOCOL,
    sqlite3.SQLITE_READONLY,
)


def open_engine(url: URL, **options: Any) -> Engine:
    connect_args = {"timeout": LOCK_TIMEOUT_SECONDS, "isolation_level": None}
    engine = create_engine(url, connect_args=connect_args, **options)
    event.listen(engine, "connect", _configure_connection)
    event.listen(engine, "begin", _begin_transaction)
    return engine


def build_url(path: Path) -> str:
    """Escapes the characters of `path` that have a meaning in a URL, such as `?` and `%`."""
    return URL.create("sqlite", database=str(path)).render_as_string()


def set_up_file(path: Path) -> None:
    # SQLite creates its log and index with the mode of the database file.
    for suffix in "", "-wal", "-shm":
        make_private(Path(f"{path}{suffix}"))
    # Opening and closing an existing file would release this process's locks on it.
    with suppress(OSError):
        path.touch(PRIVATE_FILE, exist_ok=False)
    with closing(sqlite3.connect(path, timeout=LOCK_TIMEOUT_SECONDS)) as connection:
        if connection.execute("PRAGMA journal_mode").fetchone() != ("wal",):
            # This makes the file shrink when rows are deleted. It has to be set first.
            connection.execute("PRAGMA auto_vacuum=FULL")
            connection.execute("PRAGMA journal_mode=WAL")


def get_error_code(error: BaseException) -> int:
    """Return SQLite's primary result code, without the extended code in the upper bytes."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _configure_connection(connection: sqlite3.Connection, _record: Any) -> None:
    # SQLite's own function converts only ASCII, so a search would depend on the case of `Ä`.
    connection.create_function("lower", 1, lambda text: text and text.lower(), deterministic=True)
    connection.execute("PRAGMA foreign_keys=ON")
    connection.execute("PRAGMA synchronous=FULL")
    connection.execute(f"PRAGMA journal_size_limit={JOURNAL_SIZE_LIMIT}")


def _begin_transaction(connection: Connection) -> None:
    # A writer acquires the lock immediately, since upgrading a read lock fails instead of waiting.
    is_write = connection.get_execution_options().get("writes")
    connection.exec_driver_sql("BEGIN IMMEDIATE" if is_write else "BEGIN")
