"""The jobs of a run's external models: leasing them to the owner's process, and storing outputs.

A job refers to the rows of `encode_feature_table` by index. No job has a label of a test row, and
outputs for test rows are stored unscored.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
from pydantic import Field
from sqlalchemy import exists, select
from sqlalchemy.orm import Session

from heldout_core import limits
from heldout_core.access import storage_quota
from heldout_core.arrays import Arrays, Floats, Ints, add_prefix
from heldout_core.data.rows import UnsealedRows
from heldout_core.errors import InvalidInput
from heldout_core.fitting.external import ExternalRows, can_be_tested, score_external_fit
from heldout_core.fitting.fit import Fit, FitResult, SamplingSpec, format_model_id
from heldout_core.fitting.predictions import Predictions
from heldout_core.models.external.messages import check_outputs, decode_message, encode_message
from heldout_core.models.external.spec import ExternalSpec
from heldout_core.scheduling import external_leases, leases, schedule
from heldout_core.scheduling.task_results import ResultWriter, record_fit_results
from heldout_core.schema import Row, Spec
from heldout_core.seal.finalists import plan_refit
from heldout_core.services.evaluations import get_evaluable_run
from heldout_core.services.feature_tables import (
    RowKeys,
    list_withheld_columns,
    load_feature_tables,
    load_row_keys,
)
from heldout_core.services.models import load_finished_fits
from heldout_core.store.backend import Backend
from heldout_core.store.queries import build_model_not_found_error, find_run
from heldout_core.store.records import RunRecord, TaskRecord
from heldout_core.studies.context import StudyContext
from heldout_core.studies.model_selection import choose_finalists, is_own_model

ErrorPolicy = Literal["raise", "warn", "ignore"]


class LeaseIds(Spec):
    lease_ids: list[str] = Field(default=[], max_length=limits.LEASES)
    """The leases. Those that are no longer held are ignored."""


@dataclass(frozen=True)
class Claim:
    header: Row
    """The run's `state`, `progress`, `last_event` and `has_tasks`, `lease_seconds`, and `jobs`."""
    arrays: Arrays
    """Each job's arrays, with the job's index as a prefix."""

    def to_bytes(self) -> bytes:
        return encode_message(self.header, self.arrays)


@dataclass(frozen=True)
class RunRows:
    rows: UnsealedRows
    row_numbers: Ints
    keys: RowKeys
    leased_rows: dict[str, ExternalRows] = field(default_factory=dict)
    """By fit key, from a job's claim to its completion, since drawing them again is slow."""

    def draw(self, fit: Fit) -> ExternalRows:
        return ExternalRows.draw(fit, self.rows, self.row_numbers)

    @property
    def test_indices(self) -> Ints:
        return len(self.rows.labels) + np.arange(len(self.keys.sealed))

    def read_outputs(self, arrays: Arrays, name: str, row_count: int) -> Floats:
        if name not in arrays:
            raise InvalidInput(f"The body has no array '{name}', which its job lists in `parts`.")
        check_outputs(arrays[name], row_count, len(self.rows.feature_schema.classes))
        return arrays[name]

    def read_test_outputs(self, arrays: Arrays) -> Floats:
        outputs = self.read_outputs(arrays, "test", len(self.keys.sealed))
        return self.keys.restore_sealed_order(outputs)


def encode_feature_table(backend: Backend, run_id: str) -> bytes:
    """Return an Arrow stream of the unsealed rows, followed by the shuffled test rows."""
    tables = load_feature_tables(backend, run_id)
    frame = pd.concat([tables.unsealed, tables.sealed], ignore_index=True)
    unsealed_count = len(tables.unsealed)
    order = np.append(np.arange(unsealed_count), unsealed_count + tables.keys.sealed_order)
    for name, cells in backend.files.load_original_cells(run_id).items():
        frame[name] = cells.array[order]
    with backend.database.begin_read_session() as session:
        is_from_file = find_run(session, run_id).spec.get("column_dtypes") is None
    for name, column_type in tables.rows.feature_schema.columns.items():
        # Text vectorizers reject a missing value, and the user cannot fill in those of a file.
        if is_from_file and column_type == "text" and name in frame:
            frame[name] = frame[name].fillna("")
    table, sink = pa.Table.from_pandas(frame, preserve_index=False), pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="lz4")
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def claim_jobs(backend: Backend, run_id: str, max_count: int) -> Claim:
    lease_seconds, tasks = backend.settings.lease_seconds, []
    with backend.database.begin_read_session() as session:
        run = find_run(session, run_id)
        list_withheld_columns(session, run)
        is_ready = max_count > 0 and external_leases.list_claimable_tasks(session, run_id, 1)
        has_tasks = session.scalar(select(exists().where(TaskRecord.run_id == run_id)))
    jobs = []
    if is_ready:
        with backend.database.begin_write_session() as session:
            run = find_run(session, run_id, lock=True)
            tasks = external_leases.claim_tasks(session, run_id, max_count, lease_seconds)
            fits = [_load_fit(session, task) for task in tasks]
        jobs = [_build_job(backend, run, *pair) for pair in zip(tasks, fits, strict=True)]
    header = {name: getattr(run, name) for name in ("state", "progress", "last_event")}
    return _pack_jobs(header | {"has_tasks": has_tasks, "lease_seconds": lease_seconds}, jobs)


def renew_leases(backend: Backend, run_id: str, lease_ids: Sequence[str]) -> list[str]:
    """Return those of `lease_ids` that are still held."""
    with backend.database.begin_write_session() as session:
        find_run(session, run_id)
        return [
            external_leases.format_lease_id(task)
            for task in external_leases.list_leased_tasks(session, run_id, lease_ids)
            if leases.renew_lease(session, task, backend.settings.lease_seconds)
        ]


def release_leases(backend: Backend, run_id: str, lease_ids: Sequence[str]) -> None:
    with backend.database.begin_write_session() as session:
        find_run(session, run_id)
        for task in external_leases.list_leased_tasks(session, run_id, lease_ids):
            leases.release_task(session, task)


def complete_job(backend: Backend, run_id: str, content: bytes) -> None:
    header, arrays = _read_message(backend, run_id, content)
    with backend.database.begin_write_session() as session:
        run = find_run(session, run_id)
        task = external_leases.find_leased_task(session, run_id, str(header.get("lease_id")))
        # No other claim may write this task's files while this request does.
        leases.renew_lease(session, task, backend.settings.lease_seconds)
        storage_quota.check_quota(backend, session, run.owner, len(content))
        fit = _load_fit(session, task)
    results = {}
    if task.kind == "fit":
        results[fit.key] = _store_fit(backend, run_id, fit, _read_seconds(header), arrays)
    else:
        request_id = task.subjects[1]
        request = backend.files.load_prediction_request(run_id, request_id)
        row_count = len(request["values" if "values" in request else "indices"])
        outputs = _load_run_rows(backend, run_id).read_outputs(arrays, "request", row_count)
        backend.files.save_requested_outputs(run_id, request_id, outputs)
    _complete_task(backend, task, lambda session: record_fit_results(session, run_id, results))


def fail_job(backend: Backend, run_id: str, lease_id: str, message: str) -> None:
    """Record the estimator's exception. If the job's `on_error` is `raise`, the run fails."""
    with backend.database.begin_read_session() as session:
        run = find_run(session, run_id)
        task = external_leases.find_leased_task(session, run_id, lease_id)
        fit = _load_fit(session, task)

    def write_failure(session: Session) -> None:
        if _choose_error_policy(run, task, fit) == "raise":
            error = f"{fit.model.get_label()} raised {message}"
            schedule.stop_run(session, session.get_one(RunRecord, run_id), "failed", error)
        else:
            failure = FitResult.from_error(message, StudyContext(**run.context).class_count)
            record_fit_results(session, run_id, {fit.key: failure})

    _complete_task(backend, task, write_failure)


def build_refit_jobs(backend: Backend, run_id: str, model_ids: Sequence[str] | None) -> Claim:
    """Return a job for each external finalist, on the training and validation rows."""
    with backend.database.begin_read_session() as session:
        run = get_evaluable_run(session, run_id)
        list_withheld_columns(session, run)
        finished_fits = load_finished_fits(session, run_id, with_deleted=False)
    jobs = []
    # The test evaluation checks the ids, which can also be those of other runs.
    for model_id in model_ids or choose_finalists(finished_fits, run.spec["metric"], None):
        fit, result = finished_fits.get(model_id, (None, None))
        if fit and result and isinstance(fit.model, ExternalSpec):
            run_rows, refit = _load_run_rows(backend, run_id), plan_refit(fit, result.metrics)
            arrays = run_rows.draw(refit).to_arrays(refit) | {"test.indices": run_rows.test_indices}
            header = {"model_id": model_id, "parts": ["test"], "keeps_estimator": True}
            jobs.append((_describe_fit(refit, run_rows) | header, arrays))
    return _pack_jobs({}, jobs)


def store_refit_outputs(backend: Backend, run_id: str, content: bytes) -> None:
    header, arrays = _read_message(backend, run_id, content)
    model_id = str(header.get("model_id"))[:100]
    with backend.database.begin_read_session() as session:
        get_evaluable_run(session, run_id)
        fit, result = load_finished_fits(session, run_id).get(model_id, (None, None))
    if fit is None or result is None or not isinstance(fit.model, ExternalSpec):
        raise build_model_not_found_error(model_id)
    outputs = _load_run_rows(backend, run_id).read_test_outputs(arrays)
    # The lock keeps the outputs of a requested evaluation from changing.
    with backend.database.begin_write_session() as session:
        run = get_evaluable_run(session, run_id, lock=True)
        storage_quota.check_quota(backend, session, run.owner, outputs.nbytes)
        backend.files.save_sealed_predictions(run_id, plan_refit(fit, result.metrics).key, outputs)


@lru_cache(maxsize=2)
def _load_run_rows(backend: Backend, run_id: str) -> RunRows:
    with backend.database.begin_read_session() as session:
        run = find_run(session, run_id)
    row_numbers = backend.files.load_identities(run_id).index.to_numpy()
    rows = backend.files.load_unsealed_rows(run_id)
    return RunRows(rows, row_numbers, load_row_keys(backend, run))


def _read_message(backend: Backend, run_id: str, content: bytes) -> tuple[Row, Arrays]:
    """An unknown run is reported before an invalid body."""
    with backend.database.begin_read_session() as session:
        find_run(session, run_id)
    return decode_message(content)


def _load_fit(session: Session, task: TaskRecord) -> Fit:
    [fit] = schedule.load_fits(session, task.run_id, task.subjects[:1])
    return fit


def _describe_fit(fit: Fit, run_rows: RunRows) -> Row:
    return {
        "model": fit.model.model_dump(mode="json"),
        "seed": fit.seed,
        "classes": run_rows.rows.feature_schema.typed_classes.tolist(),
    }


def _build_job(backend: Backend, run: RunRecord, task: TaskRecord, fit: Fit) -> tuple[Row, Arrays]:
    """A prediction job also has the training rows, for a process that lacks the fitted model."""
    run_rows = _load_run_rows(backend, run.id)
    fit_rows = run_rows.draw(fit)
    arrays = fit_rows.to_arrays(fit)
    if task.kind == "prediction":
        parts = ["request"]
        request = backend.files.load_prediction_request(run.id, task.subjects[1])
        arrays |= add_prefix("request", request)
    else:
        parts, run_rows.leased_rows[fit.key] = ["train", "scored"], fit_rows
        arrays["scored.indices"] = fit_rows.scored
        if can_be_tested(fit):
            parts.append("test")
            arrays["test.indices"] = run_rows.test_indices
    # These fits get prediction jobs, or are the estimator as the user gave it.
    keeps_estimator = task.kind == "prediction" or fit.sampling.includes_validation
    keeps_estimator = keeps_estimator or bool(fit.sampling.fresh)
    is_as_given = is_own_model(fit) and fit.sampling == SamplingSpec()
    return _describe_fit(fit, run_rows) | {
        "lease_id": external_leases.format_lease_id(task),
        "model_id": format_model_id(run.id, fit.key),
        "parts": parts,
        "on_error": _choose_error_policy(run, task, fit),
        "keeps_estimator": keeps_estimator or is_as_given,
        "is_as_given": is_as_given,
    }, arrays


def _choose_error_policy(run: RunRecord, task: TaskRecord, fit: Fit) -> ErrorPolicy:
    """A fit that the service chose may fail alone, as when a small subset lacks a category."""
    if task.kind == "prediction":
        return "raise"
    if not fit.is_candidate:
        return "warn" if is_own_model(fit) else "ignore"
    is_resampled = fit.sampling != SamplingSpec()
    return "warn" if run.spec.get("model") and is_own_model(fit) and is_resampled else "raise"


def _pack_jobs(header: Row, jobs: Sequence[tuple[Row, Arrays]]) -> Claim:
    arrays: Arrays = {}
    for index, (_, job_arrays) in enumerate(jobs):
        arrays |= add_prefix(str(index), job_arrays)
    return Claim(header | {"jobs": [job_header for job_header, _ in jobs]}, arrays)


def _read_seconds(header: Row) -> float:
    seconds = header.get("seconds")
    if not isinstance(seconds, int | float) or not 0 <= seconds < 1e9:
        raise InvalidInput(
            f"The header's `seconds` must be the fit's duration, got {seconds!r:.40}."
        )
    return seconds


def _store_fit(
    backend: Backend, run_id: str, fit: Fit, seconds: float, arrays: Arrays
) -> FitResult:
    files, run_rows = backend.files, _load_run_rows(backend, run_id)
    fit_rows = run_rows.leased_rows.pop(fit.key, None) or run_rows.draw(fit)
    train, scored = (
        Predictions(rows, indices, run_rows.read_outputs(arrays, name, len(indices)))
        for name, rows, indices in (
            ("train", fit_rows.source, fit_rows.train),
            ("scored", run_rows.rows, fit_rows.scored),
        )
    )
    if can_be_tested(fit):
        files.save_sealed_predictions(run_id, fit.key, run_rows.read_test_outputs(arrays))
    files.save_predictions(run_id, fit.key, scored.indices, scored.outputs)
    if not fit.sampling.demonstration:
        files.save_training_predictions(run_id, fit.key, train.indices, train.outputs)
    return score_external_fit(fit, train, scored, seconds)


def _complete_task(backend: Backend, task: TaskRecord, write_result: ResultWriter) -> None:
    with backend.database.begin_write_session() as session:
        ready_tasks = leases.complete_task(session, task, write_result)
    backend.broker.publish(ready_tasks)
