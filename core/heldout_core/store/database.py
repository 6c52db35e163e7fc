"""Connections and transactions. On both databases, writes are serialized and reads never block."""

import json
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, event, exc, make_url
from sqlalchemy.orm import Session

from heldout_core.errors import Conflict, InvalidInput
from heldout_core.store import postgres, sqlite
from heldout_core.store.outages import FREE_SPACE_HINT, Outage

UNREACHABLE_MESSAGE = (
    "The database is not responding. Try again shortly, or check HELDOUT_DATABASE_URL."
)


class NewerFormat(Conflict):
    """The database was last opened by a later release."""


class Database:
    def __init__(self, url: str) -> None:
        parsed_url = make_url(url)
        self.is_sqlite = parsed_url.get_backend_name() == "sqlite"
        # PostgreSQL allows 100 connections by default, for all processes together.
        dialect, pool_size, max_overflow = (sqlite, 20, 40) if self.is_sqlite else (postgres, 5, 15)
        self.engine = dialect.open_engine(
            parsed_url,
            json_serializer=_serialize_json,
            pool_size=pool_size,
            max_overflow=max_overflow,
        )
        self._write_engine = self.engine.execution_options(writes=True)
        # SQLite polls for its lock, so many waiting threads would starve other processes.
        self._write_lock = threading.Lock()

    @contextmanager
    def begin_read_session(self) -> Iterator[Session]:
        with _translate_errors(), Session(self.engine) as session:
            yield session

    @contextmanager
    def begin_write_session(self) -> Iterator[Session]:
        if not self._write_lock.acquire(timeout=sqlite.LOCK_TIMEOUT_SECONDS):
            raise Outage(UNREACHABLE_MESSAGE)
        try:
            with (
                _translate_errors(),
                Session(self._write_engine, expire_on_commit=False) as session,
                session.begin(),
            ):
                yield session
        finally:
            self._write_lock.release()

    def migrate(self) -> None:
        """Upgrade the schema in a write transaction, which serializes concurrent startups."""
        config = Config()
        config.set_main_option("script_location", "heldout_core.store:migrations")
        with _translate_errors():
            if self.is_sqlite:
                sqlite.set_up_file(Path(str(self.engine.url.database)))
            with self._write_engine.connect() as connection:
                if self.is_sqlite:
                    # Rebuilding a table with foreign keys on would cascade to its children.
                    connection.connection.cursor().execute("PRAGMA foreign_keys=OFF")
                with connection.begin():
                    _check_format(connection, config)
                    config.attributes["connection"] = connection
                    command.upgrade(config, "head")
        self.engine.dispose()


def call_after_commit(session: Session, callback: Callable[[], None]) -> None:
    event.listen(session, "after_commit", lambda _: callback(), once=True)


def _check_format(connection: Connection, config: Config) -> None:
    """The Alembic revision is the format number of a home or a backup."""
    scripts = ScriptDirectory.from_config(config)
    revision = MigrationContext.configure(connection).get_current_revision()
    if revision and revision not in {script.revision for script in scripts.walk_revisions()}:
        raise NewerFormat(
            f"The data is from a newer Heldout: it has format {revision}, and this installation "
            f"reads formats up to {scripts.get_current_head()}. Upgrade this installation."
        )


def _serialize_json(value: Any) -> str:
    """Serialize NaN and infinities as null, since the databases' JSON functions reject them."""
    try:
        return json.dumps(value, allow_nan=False)
    except ValueError:
        return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None))


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except exc.TimeoutError as error:
        raise Outage(UNREACHABLE_MESSAGE) from error
    except (exc.DBAPIError, sqlite3.Error) as error:
        cause = getattr(error, "orig", error)
        sqlstate = getattr(cause, "sqlstate", None)
        code = sqlite.get_error_code(cause)
        if sqlstate == postgres.DISK_FULL or code in sqlite.DISK_FULL_CODES:
            raise Outage(f"The database's disk is full. {FREE_SPACE_HINT}") from error
        if sqlstate in postgres.TOO_LARGE:
            raise InvalidInput(
                f"A value is too large for the database (SQLSTATE {sqlstate}). Use a smaller one."
            ) from error
        if code in sqlite.UNAVAILABLE_CODES or (not code and _is_connection_error(error)):
            raise Outage(UNREACHABLE_MESSAGE) from error
        raise


def _is_connection_error(error: Exception) -> bool:
    return isinstance(error, exc.OperationalError) or getattr(
        error, "connection_invalidated", False
    )
