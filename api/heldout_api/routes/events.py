"""A run's progress as server-sent events."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Annotated

import anyio
from fastapi import APIRouter, Depends, Header, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.sse import EventSourceResponse, ServerSentEvent
from sqlalchemy import select

from heldout_api.dependencies import BackendDep, RunId
from heldout_api.run_watcher import RunWatcher
from heldout_core.errors import Unauthorized
from heldout_core.store.backend import Backend
from heldout_core.store.queries import find_run
from heldout_core.store.records import EventRecord, TaskRecord

router = APIRouter(prefix="/v1/runs/{run_id}", tags=["runs"])

MAX_EVENTS_PER_POLL = 200
# Poll with backoff: a short run's end is reported quickly, and a long run causes little load.
INITIAL_POLL_SECONDS, MAX_POLL_SECONDS, BACKOFF_FACTOR = 0.05, 0.4, 1.02
FINAL_POLL_SECONDS, FINAL_BACKOFF_FACTOR = 0.01, 1.2
LastEventId = Annotated[
    int | None,
    Header(alias="Last-Event-ID", ge=0, lt=2**31, description="Resume after this event."),
]
After = Annotated[int, Query(ge=0, lt=2**31, description="The same, where no header can be set.")]


@dataclass
class EventFeed:
    backend: Backend
    run_id: str
    last_event_id: int

    def fetch_events(self) -> tuple[list[EventRecord], bool]:
        """Return the events after `last_event_id`, and whether more may follow."""
        query = select(EventRecord).filter_by(run_id=self.run_id).order_by(EventRecord.number)
        with self.backend.database.begin_read_session() as session:
            # Read the tasks first: the last task is deleted in the transaction that adds the last
            # event.
            task_id = session.scalar(select(TaskRecord.id).filter_by(run_id=self.run_id).limit(1))
            events = [
                *session.scalars(
                    query.where(EventRecord.number > self.last_event_id).limit(MAX_EVENTS_PER_POLL)
                )
            ]
        return events, task_id is not None or len(events) == MAX_EVENTS_PER_POLL


def _open_feed(
    run_id: RunId,
    backend: BackendDep,
    response: Response,
    last_event_id: LastEventId = None,
    after: After = 0,
) -> EventFeed:
    """Validate the request before streaming starts, while the status code can still be set."""
    with backend.database.begin_read_session() as session:
        last_event = find_run(session, run_id).last_event
    feed = EventFeed(backend, run_id, after if last_event_id is None else last_event_id)
    if feed.last_event_id >= last_event and feed.fetch_events() == ([], False):
        response.status_code = 204
    return feed


def _is_still_authenticated(request: Request) -> bool:
    try:
        return bool(request.state.authenticate() == request.state.caller)
    except Unauthorized:
        return False


@router.get(
    "/events",
    response_class=EventSourceResponse,
    responses={
        204: {"description": "No more events will follow, so a browser stops reconnecting."}
    },
)
async def follow_run(
    feed: Annotated[EventFeed, Depends(_open_feed)], request: Request
) -> AsyncIterator[ServerSentEvent]:
    """Numbered events from the run's start. The stream ends when no work is left.

    - `progress`: the run's `state`, and the fields of its `progress`.
    - `epochs`: a list of `model_id`, `model`, `epoch` and losses, from networks in training.
    - `study`: the `name` and `kind` of a study whose results can now be read.
    - `evaluation`: the `state` in which the test evaluation ended.
    """
    poll_seconds = INITIAL_POLL_SECONDS
    backoff_factor = BACKOFF_FACTOR
    has_more = True
    watcher: RunWatcher = request.app.state.run_watcher
    snapshot = None
    while has_more and not request.app.state.is_stopping():
        events, has_more = await run_in_threadpool(feed.fetch_events)
        if not await run_in_threadpool(_is_still_authenticated, request):
            return
        for event in events:
            feed.last_event_id = event.number
            yield ServerSentEvent(id=str(event.number), event=event.kind, data=event.data)
            if event.kind == "progress" and event.data["fits_done"] == event.data["fits_planned"]:
                poll_seconds = FINAL_POLL_SECONDS
                backoff_factor = FINAL_BACKOFF_FACTOR
        if has_more and len(events) < MAX_EVENTS_PER_POLL:
            poll_seconds = min(poll_seconds * backoff_factor, MAX_POLL_SECONDS)
            if events or poll_seconds < INITIAL_POLL_SECONDS:
                await anyio.sleep(poll_seconds)
            else:
                snapshot = await watcher.wait_for_change(feed.run_id, snapshot)
