"""The Idempotency-Key header of the routes that create a resource."""

import hashlib
from collections.abc import Callable
from typing import Annotated

from fastapi import Depends, Header, Request

from heldout_api.dependencies import BackendDep
from heldout_api.permissions import CallerDep
from heldout_core.services.idempotency import (
    HEADER,
    IdempotencyCallback,
    create_once,
    skip_recording,
)

KEY_HEADER = Header(
    alias=HEADER,
    min_length=1,
    max_length=255,
    description="Any unique text. For a day, the same request with the same key creates nothing "
    "new, and returns the resource that the first request created.",
)


class IdempotentRequest:
    def __init__(
        self,
        request: Request,
        backend: BackendDep,
        caller: CallerDep,
        key: Annotated[str | None, KEY_HEADER] = None,
    ) -> None:
        self._path = request.url.path
        self._backend = backend
        self._key = key
        self._owner = caller.name

    def create(self, create: Callable[[IdempotencyCallback], str], *request_parts: str) -> str:
        """Call `create` once per key. The path and `request_parts` identify the request."""
        if self._key is None:
            return create(skip_recording)
        digest = hashlib.sha256()
        for part in self._path, *request_parts:
            digest.update(hashlib.sha256(ascii(part).encode()).digest())
        return create_once(self._backend, f"{self._owner}:{self._key}", digest.hexdigest(), create)


IdempotentRequestDep = Annotated[IdempotentRequest, Depends()]
