"""Runs and what they produce."""

import time

from sqlalchemy import BigInteger, Index, select
from sqlalchemy.orm import Mapped, column_property, mapped_column

from heldout_core.store.records.base import Json, Record, make_run_id_column


class EvaluationRecord(Record):
    """The primary key limits a run to one test evaluation."""

    __tablename__ = "test_evaluations"

    run_id: Mapped[str] = make_run_id_column(primary=True)
    state: Mapped[str]
    error: Mapped[str | None]
    finalists: Mapped[list[str]]
    thresholds: Mapped[Json]
    refit: Mapped[bool]
    result: Mapped[Json | None]
    created_at: Mapped[float] = mapped_column(default=time.time)


class RunRecord(Record):
    __tablename__ = "runs"
    __table_args__ = (Index(None, "owner", "created_at"), Index(None, "state", "owner"))

    id: Mapped[str] = mapped_column(primary_key=True)
    owner: Mapped[str] = mapped_column(default="")
    uses_share: Mapped[bool] = mapped_column(default=False)  # its owner may see no test row
    state: Mapped[str]
    error: Mapped[str | None]
    spec: Mapped[Json]
    dataset_name: Mapped[str] = mapped_column(server_default="")  # outlasts the data set
    context: Mapped[Json]
    preparation: Mapped[Json]
    ledgers: Mapped[list[str]]
    split_digest: Mapped[str]
    row_key_secret: Mapped[str | None]  # None until the rows are first handed out; never served
    overview: Mapped[Json | None]
    baseline: Mapped[Json | None]
    machines: Mapped[list[Json]] = mapped_column(default=list)
    progress: Mapped[Json] = mapped_column(default=dict)
    embedding_progress: Mapped[Json | None]  # by image encoder
    stored_bytes: Mapped[int | None] = mapped_column(BigInteger)  # None: not measured yet
    last_event: Mapped[int] = mapped_column(default=0)
    work_done: Mapped[float] = mapped_column(default=0)  # estimated seconds, since `started_at`
    created_at: Mapped[float] = mapped_column(default=time.time, index=True)
    started_at: Mapped[float | None]
    finished_at: Mapped[float | None]
    evaluation_state: Mapped[str | None] = column_property(
        select(EvaluationRecord.state)
        .where(EvaluationRecord.run_id == id)
        .correlate_except(EvaluationRecord)
        .scalar_subquery(),
        deferred=True,
    )


class StudyRecord(Record):
    """A study waits for the fits in `required_fit_keys`. Its `result` marks it as finished.

    The result of a skipped study is empty.
    """

    __tablename__ = "studies"

    run_id: Mapped[str] = make_run_id_column(primary=True)
    position: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]
    required_fit_keys: Mapped[list[str]]
    result: Mapped[Json | None]


class FitRecord(Record):
    __tablename__ = "fits"

    run_id: Mapped[str] = make_run_id_column(primary=True)
    key: Mapped[str] = mapped_column(primary_key=True)
    fit: Mapped[Json]
    result: Mapped[Json | None]
    deleted: Mapped[bool] = mapped_column(default=False)
    is_candidate: Mapped[bool] = mapped_column(default=True)


class EventRecord(Record):
    __tablename__ = "events"

    run_id: Mapped[str] = make_run_id_column(primary=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    kind: Mapped[str]
    data: Mapped[Json]


class RequestKeyRecord(Record):
    """An idempotency key, the hash of its request, and the id of the created resource."""

    __tablename__ = "request_keys"

    key: Mapped[str] = mapped_column(primary_key=True)
    digest: Mapped[str]
    created_id: Mapped[str]
    created_at: Mapped[float] = mapped_column(default=time.time, index=True)


class ArtifactRecord(Record):
    """The allowlist of files that the API lists and serves."""

    __tablename__ = "artifacts"

    run_id: Mapped[str] = make_run_id_column(primary=True)
    name: Mapped[str] = mapped_column(primary_key=True)
