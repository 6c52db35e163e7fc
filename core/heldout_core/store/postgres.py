"""PostgreSQL configuration with the same isolation guarantees as SQLite.

A reader sees one snapshot, and one advisory lock serializes writers. So lock ordering cannot cause
a deadlock, and read-then-write transactions are correct on both databases.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event

from heldout_core.store.sqlite import LOCK_TIMEOUT_SECONDS

DISK_FULL = "53100"
TOO_LARGE = ("22003", "54000")
WRITE_LOCK_ID = int.from_bytes(b"heldout")
# Releases the write lock of a machine that disconnects during a transaction.
IDLE_TRANSACTION_TIMEOUT_SECONDS = 15
CONNECTION_OPTIONS = {
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 15_000,
    "client_encoding": "utf8",
}
# Text columns cannot store NUL, and a NUL in a JSON value breaks every query on its column. The
# replacement is a Unicode noncharacter, which is reserved for internal use.
NUL, NUL_REPLACEMENT = "\0", "\ufdd0"


def open_engine(url: URL, json_serializer: Callable[[Any], str], **options: Any) -> Engine:
    engine = create_engine(
        url.set(drivername="postgresql+psycopg"),
        connect_args={
            name: value for name, value in CONNECTION_OPTIONS.items() if name not in url.query
        },
        pool_pre_ping=True,
        json_serializer=lambda value: _replace_escaped_character(
            json_serializer(value), NUL, NUL_REPLACEMENT
        ),
        json_deserializer=lambda content: json.loads(
            _replace_escaped_character(bytes(content).decode(), NUL_REPLACEMENT, NUL)
        ),
        **options,
    )
    event.listen(engine, "begin", _begin_transaction)
    event.listen(engine, "before_cursor_execute", _sanitize_parameters, retval=True)
    return engine


def _begin_transaction(connection: Connection) -> None:
    if connection.get_execution_options().get("writes"):
        connection.exec_driver_sql(
            f"SET LOCAL lock_timeout = '{LOCK_TIMEOUT_SECONDS}s';"
            "SET LOCAL idle_in_transaction_session_timeout = "
            f"'{IDLE_TRANSACTION_TIMEOUT_SECONDS}s';"
            f"SELECT pg_advisory_xact_lock({WRITE_LOCK_ID})",
            execution_options={"no_parameters": True},
        )
    else:
        connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")


def _replace_escaped_character(document: str, old: str, new: str) -> str:
    """Replace the escape sequence of `old` with that of `new` in an ASCII JSON document."""
    old, new = json.dumps(old)[1:-1], json.dumps(new)[1:-1]
    if old not in document:
        return document
    return re.sub(r"\\u....|\\.", lambda escape: new if escape[0] == old else escape[0], document)


def _sanitize_parameters(
    _connection: Any, _cursor: Any, statement: str, parameters: Any, *_: Any
) -> tuple[str, Any]:
    return statement, _replace_nul(parameters)


def _replace_nul(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _replace_nul(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_replace_nul, value))
    return value.replace(NUL, NUL_REPLACEMENT) if isinstance(value, str) else value
