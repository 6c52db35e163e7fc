"""Admission of requests that carry a file: the storage quota, and the queue for readers."""

from collections import defaultdict
from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import IO, Annotated, Any

import anyio
from fastapi import Depends, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from fastapi.routing import APIRoute
from starlette.background import BackgroundTask
from starlette.types import Message, Receive

from heldout_api import problems
from heldout_core import limits
from heldout_core.access import storage_quota
from heldout_core.services.reader_pool import CHUNK_BYTES, ReaderPool
from heldout_core.settings import Settings
from heldout_core.store.backend import Backend

type ResponseBuilder = Callable[[Backend, bytes], Response]


class ReaderQueue:
    """Requests wait here without holding a thread, and no user can occupy every reader."""

    def __init__(self, settings: Settings) -> None:
        self.pool = ReaderPool(settings, ["heldout_api.app"])
        self._limiter = anyio.CapacityLimiter(limits.READERS)
        self._user_slots: dict[str, anyio.Semaphore] = defaultdict(
            lambda: anyio.Semaphore(limits.READERS_PER_USER)
        )

    async def run[Result](self, user: str, function: Callable[[ReaderPool], Result]) -> Result:
        """Call `function` in a thread, once it is the turn of `user`."""
        async with self._user_slots[user]:
            return await anyio.to_thread.run_sync(function, self.pool, limiter=self._limiter)

    async def build_response_in_reader(
        self, user: str, build_response: ResponseBuilder, file: IO[bytes]
    ) -> Response:
        """Build a response in a reader. Its body is relayed through a temporary file."""
        function = partial(_serialize_response, build_response)
        with ExitStack() as stack:
            body = stack.enter_context(SpooledTemporaryFile(CHUNK_BYTES))
            status, headers = await self.run(user, lambda pool: pool.call(function, file, body))
            body.seek(0)
            close_body = BackgroundTask(stack.pop_all().close)
        chunks = iter(partial(body.read, CHUNK_BYTES), b"")
        return StreamingResponse(chunks, status, headers, background=close_body)


def _serialize_response(
    build_response: ResponseBuilder, backend: Backend, content: bytes
) -> tuple[tuple[int, dict[str, str]], bytes]:
    try:
        response = build_response(backend, content)
    except RequestValidationError as error:
        # The error refers to the whole input, so it is not sent to the parent.
        response = problems.build_validation_response(error)
    return (response.status_code, dict(response.headers)), bytes(response.body)


async def _get_reader_queue(request: Request) -> ReaderQueue:
    reader_queue: ReaderQueue = request.app.state.reader_queue
    return reader_queue


ReaderQueueDep = Annotated[ReaderQueue, Depends(_get_reader_queue)]


class StorageCheckedRoute(APIRoute):
    """Checks the caller's storage before the body is read. A dependency would run after that."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle_request = super().get_route_handler()

        async def check_and_handle(request: Request) -> Response:
            await run_in_threadpool(
                storage_quota.check_free_space, request.app.state.backend, request.state.caller.name
            )
            return await handle_request(Request(request.scope, _join_chunks(request.receive)))

        return check_and_handle


def _join_chunks(receive: Receive) -> Receive:
    """The form parser writes each chunk in a thread, whose dispatch dominates a small write."""

    async def receive_joined() -> Message:
        chunks, byte_count = [], 0
        while (message := await receive())["type"] == "http.request":
            chunks.append(message.get("body", b""))
            byte_count += len(chunks[-1])
            if byte_count >= CHUNK_BYTES or not message.get("more_body"):
                return {**message, "body": b"".join(chunks)}
        return message

    return receive_joined
