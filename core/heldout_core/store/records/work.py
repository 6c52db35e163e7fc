"""Tasks, workers, usage accounting and the service id."""

import time

from sqlalchemy.orm import Mapped, mapped_column

from heldout_core.store.records.base import Record, make_run_id_column


class TaskRecord(Record):
    """A unit of pending work. Finishing or cancelling a task deletes its record."""

    __tablename__ = "tasks"

    id: Mapped[str] = mapped_column(primary_key=True)
    run_id: Mapped[str] = make_run_id_column(primary=False)
    kind: Mapped[str]
    subjects: Mapped[list[str]]
    queue: Mapped[str]
    cores: Mapped[int] = mapped_column(default=1)  # the core count used to group the fits
    threads: Mapped[int] = mapped_column(default=1)
    work: Mapped[float] = mapped_column(default=0)  # estimated seconds
    fraction_done: Mapped[float] = mapped_column(default=0)
    max_fraction_done: Mapped[float] = mapped_column(
        default=0
    )  # the best `fraction_done` of a lost attempt
    attempt: Mapped[int] = mapped_column(default=0)
    failures: Mapped[int] = mapped_column(default=0)
    worker_id: Mapped[str | None]
    lease_until: Mapped[float | None]
    ready_at: Mapped[float] = mapped_column(default=time.time)
    outage_count: Mapped[int] = mapped_column(default=0)
    outage_start_time: Mapped[float | None]  # when an outage first stopped it


class WorkerRecord(Record):
    __tablename__ = "workers"

    id: Mapped[str] = mapped_column(primary_key=True)
    queue: Mapped[str]
    host: Mapped[str] = mapped_column(default="")
    pid: Mapped[int] = mapped_column(default=0)
    device: Mapped[str] = mapped_column(default="")
    started_at: Mapped[float] = mapped_column(default=time.time)
    alive_until: Mapped[float]


class UsageRecord(Record):
    """The recent worker time of an owner or a run, with exponential decay."""

    __tablename__ = "usage"

    account: Mapped[str] = mapped_column(primary_key=True)
    seconds: Mapped[float]
    counted_at: Mapped[float]


class ServiceRecord(Record):
    """A single row with the service id, which the file store also contains."""

    __tablename__ = "service"

    id: Mapped[str] = mapped_column(primary_key=True)
    has_files: Mapped[bool]
