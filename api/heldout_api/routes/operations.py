"""Monitoring routes: the live workers, and Prometheus metrics."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import product
from typing import Literal, get_args

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, REGISTRY, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from sqlalchemy import case, func, select
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from heldout_api.dependencies import BackendDep, Page, PagingDep
from heldout_api.routes.runs import State
from heldout_core.scheduling.fairness import is_ready
from heldout_core.scheduling.schedule import count_live_workers
from heldout_core.schema import ResponseModel
from heldout_core.store.backend import Backend
from heldout_core.store.broker import QUEUES
from heldout_core.store.records import RunRecord, TaskRecord, WorkerRecord

router = APIRouter(tags=["service"])

REQUEST_SECONDS = Histogram(
    "heldout_request_seconds",
    "Time until the response starts.",
    ["operation", "status"],
    buckets=(0.005, 0.025, 0.1, 0.5, 2.5, 10, 60),
)


class Worker(ResponseModel):
    id: str
    """The worker's id. One that its launcher restarts keeps it."""
    queue: Literal["cpu", "gpu"]
    """The queue that it takes tasks from."""
    device: str
    """The name of its processor or GPU."""
    host: str
    """The name of its machine."""
    pid: int
    """Its process id on that machine."""
    started_at: datetime
    """When it started."""
    run_id: str | None
    """The run that it is working on. Null while it is idle."""


@router.get("/v1/workers")
def list_workers(backend: BackendDep, paging: PagingDep) -> Page[Worker]:
    """The live workers of all machines. One that is killed stays listed until its lease ends."""
    live_query = select(WorkerRecord).where(WorkerRecord.alive_until > time.time())
    claimed_query = select(TaskRecord.worker_id, TaskRecord.run_id).where(
        TaskRecord.worker_id.is_not(None)
    )
    with backend.database.begin_read_session() as session:
        run_ids_by_worker = dict(session.execute(claimed_query).all())

        def serialize_worker(worker: WorkerRecord) -> Worker:
            fields = {
                name: getattr(worker, name) for name in Worker.model_fields.keys() - {"run_id"}
            }
            return Worker.model_validate(fields | {"run_id": run_ids_by_worker.get(worker.id)})

        return paging.fetch_page(
            session, live_query.order_by(WorkerRecord.host, WorkerRecord.id), serialize_worker
        )


@router.get("/metrics", response_class=PlainTextResponse)
def get_metrics(backend: BackendDep) -> PlainTextResponse:
    """In Prometheus's text format. Runs, tasks and workers are counted over all machines."""
    text = generate_latest(REGISTRY) + generate_latest(_StoreCollector(backend))
    return PlainTextResponse(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


def add_request_timing(app: ASGIApp) -> ASGIApp:
    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        started_at = time.perf_counter()

        async def send_and_record_duration(message: Message) -> None:
            if message["type"] == "http.response.start":
                # Label by route name, since each id in a path would create a new time series.
                operation = getattr(scope.get("route"), "name", "other")
                seconds = time.perf_counter() - started_at
                REQUEST_SECONDS.labels(operation, message["status"]).observe(seconds)
            await send(message)

        await app(scope, receive, send_and_record_duration)

    return handle_request


@dataclass
class _StoreCollector(Collector):
    backend: Backend

    def collect(self) -> Iterator[GaugeMetricFamily]:
        yield from self._collect_counts()
        if (free_bytes := self.backend.files.blobs.get_free_bytes()) is not None:
            yield GaugeMetricFamily(
                "heldout_free_bytes", "Free space on the file store's disk.", free_bytes
            )

    def _collect_counts(self) -> Iterator[GaugeMetricFamily]:
        stage = case(
            (TaskRecord.lease_until.is_not(None), "running"),
            (TaskRecord.outage_start_time.is_not(None), "stalled"),
            else_="waiting",
        ).label("stage")
        task_count_query = select(TaskRecord.queue, stage, func.count()).group_by(
            TaskRecord.queue, stage
        )
        run_count_query = select(RunRecord.state, func.count()).group_by(RunRecord.state)
        now = time.time()
        min_ready_at_query = select(func.min(TaskRecord.ready_at))
        with self.backend.database.begin_read_session() as session:
            run_counts = {(state,): 0 for state in get_args(State)}
            run_counts |= {(state,): count for state, count in session.execute(run_count_query)}
            task_counts = dict.fromkeys(product(QUEUES, ("waiting", "running", "stalled")), 0)
            task_counts |= {
                (queue, name): count for queue, name, count in session.execute(task_count_query)
            }
            worker_counts = {(queue,): count_live_workers(session, queue) for queue in QUEUES}
            wait_seconds = {
                (queue,): now - (session.scalar(min_ready_at_query.where(is_ready(queue))) or now)
                for queue in QUEUES
            }
        for name, description, labels, values in (
            ("runs", "Stored runs.", ["state"], run_counts),
            ("tasks", "Tasks that are not done.", ["queue", "state"], task_counts),
            ("workers", "Live workers.", ["queue"], worker_counts),
            (
                "longest_wait_seconds",
                "How long the oldest task has waited.",
                ["queue"],
                wait_seconds,
            ),
        ):
            family = GaugeMetricFamily(f"heldout_{name}", description, labels=labels)
            for label_values, value in values.items():
                family.add_metric(label_values, value)
            yield family
