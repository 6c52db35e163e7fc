"""Idempotent creation: repeating a request with the same key creates one resource.

The key is stored in the transaction that creates the resource, so the two are committed atomically.
"""

import time
from collections.abc import Callable
from functools import partial

from sqlalchemy import delete
from sqlalchemy.orm import Session

from heldout_core.errors import Conflict, HeldoutError, InvalidInput
from heldout_core.store.backend import Backend
from heldout_core.store.records import RequestKeyRecord

HEADER = "Idempotency-Key"
RETENTION_SECONDS = 24 * 3600
type IdempotencyCallback = Callable[[Session, str], None]
"""Called with the new resource's id, inside the transaction that creates it."""


def skip_recording(_session: Session, _created_id: str) -> None:
    return None


def create_once(
    backend: Backend, key: str, request_digest: str, create: Callable[[IdempotencyCallback], str]
) -> str:
    """Return the id stored under `key`, or call `create`. A rejected request stores no key."""
    expiry_cutoff = time.time() - RETENTION_SECONDS

    def find_created_id() -> str | None:
        with backend.database.begin_read_session() as session:
            record = session.get(RequestKeyRecord, key)
        if record is None or record.created_at < expiry_cutoff:
            return None
        if record.digest != request_digest:
            raise InvalidInput(
                "This key was already used for another request. Send a new key.", HEADER
            )
        return record.created_id

    # A partial can be sent to a reader process, unlike a closure.
    record_key = partial(_record_key, key, request_digest, expiry_cutoff)
    try:
        return find_created_id() or create(record_key)
    except HeldoutError:
        # Of concurrent requests with one key, all but the first fail and return its id here.
        if created_id := find_created_id():
            return created_id
        raise


def _record_key(
    key: str, request_digest: str, expiry_cutoff: float, session: Session, created_id: str
) -> None:
    session.execute(delete(RequestKeyRecord).where(RequestKeyRecord.created_at < expiry_cutoff))
    if session.get(RequestKeyRecord, key):
        raise Conflict(
            "A concurrent request with this key was committed first. Repeat the request.", HEADER
        )
    session.add(RequestKeyRecord(key=key, digest=request_digest, created_id=created_id))
