"""One database poll for all idle event streams, so that their number adds no queries."""

import asyncio
from collections.abc import Callable, Collection
from contextlib import suppress

from fastapi.concurrency import run_in_threadpool
from sqlalchemy import bindparam, exists, select
from sqlalchemy.exc import SQLAlchemyError

from heldout_core.access import accounts
from heldout_core.store.database import Database
from heldout_core.store.outages import Outage
from heldout_core.store.records import RunRecord, TaskRecord

POLL_SECONDS = 0.05
_RUN_STATES = select(
    RunRecord.id, RunRecord.last_event, exists().where(TaskRecord.run_id == RunRecord.id)
).where(RunRecord.id.in_(bindparam("run_ids", expanding=True)))

type Snapshot = tuple[object, ...]
"""Changes when a run gets an event or has no task left, and when any token changes."""


class RunWatcher:
    def __init__(self, database: Database, is_stopping: Callable[[], bool]) -> None:
        self._database = database
        self._is_stopping = is_stopping
        self._waiters: dict[asyncio.Future[Snapshot | None], tuple[str, Snapshot | None]] = {}
        self._poller: asyncio.Task[None] | None = None

    async def wait_for_change(self, run_id: str, previous: Snapshot | None) -> Snapshot | None:
        """Return the run's snapshot once it differs from `previous`.

        Returns None if the run is deleted, the database is unreachable or the server is stopping.
        """
        future: asyncio.Future[Snapshot | None] = asyncio.get_running_loop().create_future()
        self._waiters[future] = run_id, previous
        if self._poller is None or self._poller.done():
            self._poller = asyncio.create_task(self._poll_runs())
        try:
            return await future
        finally:
            del self._waiters[future]

    async def _poll_runs(self) -> None:
        while self._waiters:
            await asyncio.sleep(POLL_SECONDS)
            waiters, snapshots = dict(self._waiters), {}
            if not self._is_stopping():
                run_ids = {run_id for run_id, _ in waiters.values()}
                # After an error every stream wakes up, and its own query reports it.
                with suppress(Outage, SQLAlchemyError):
                    snapshots = await run_in_threadpool(self._fetch_snapshots, run_ids)
            for future, (run_id, previous) in waiters.items():
                snapshot = snapshots.get(run_id)
                if not future.done() and (snapshot is None or snapshot != previous):
                    future.set_result(snapshot)

    def _fetch_snapshots(self, run_ids: Collection[str]) -> dict[str, Snapshot]:
        with self._database.begin_read_session() as session:
            token_version = accounts.get_token_version(session)
            rows = session.connection().execute(_RUN_STATES, {"run_ids": list(run_ids)})
            return {run_id: (*run_state, token_version) for run_id, *run_state in rows}
