"""Fitting a run's estimators: claim jobs under leases, run them, and send back predictions."""

import tempfile
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import pyarrow as pa
from sklearn import get_config

from heldout.connection import (
    MAX_RECONNECTS,
    RECONNECT_SECONDS,
    Connection,
    Event,
    Json,
    build_path,
)
from heldout.errors import Refused, ServiceError, Unreachable, raise_warnings
from heldout.external.dtypes import restore_dtypes
from heldout.external.executors import JobExecutor
from heldout.external.feature_table import FeatureTable
from heldout.external.jobs import FittedEstimator, Job, JobResult
from heldout.external.registry import EstimatorRegistry
from heldout.progress import follow_events
from heldout_core import limits
from heldout_core.arrays import Arrays, strip_prefix
from heldout_core.formatting import format_count, format_list
from heldout_core.models.external.messages import decode_message, encode_message

# While jobs run, this is how soon new jobs and a cancellation are noticed.
POLL_SECONDS = 0.25
RENEWALS_PER_LEASE = 4
MAX_MESSAGE_LENGTH = 500


class ExternalFitter:
    def __init__(
        self,
        connection: Connection,
        run_id: str,
        registry: EstimatorRegistry,
        n_jobs: int,
        estimators: dict[str, FittedEstimator],
    ) -> None:
        """`estimators` receives by model id those that are fitted as given, and the refits."""
        self._connection, self._run_id, self._registry = connection, run_id, registry
        self._path, self._executor = build_path("runs", run_id), JobExecutor(n_jobs)
        self._lease_ids: set[str] = set()
        self._renewal_seconds = POLL_SECONDS
        self._running: dict[Future[JobResult], Job] = {}
        self._errors: list[Exception] = []
        self._analysed_estimators: dict[str, FittedEstimator] = {}
        self._estimators, self._state = estimators, "queued"

    def fit_run(self, spec: Json, show_bar: bool | None) -> None:
        """Run the jobs until the run ends. An exception of the estimator is raised here."""
        try:
            with self._download_table(spec) as table, self._hold_leases():
                follow_events(self._iterate_progress(table), show_bar)
        except BaseException as error:
            error.add_note(
                f"Run {self._run_id} keeps its finished fits, and no test evaluation is spent. "
                f'`client.get_run("{self._run_id}").resume(model=...).wait()` does the rest.'
            )
            raise
        self._report_errors()

    def _report_errors(self) -> None:
        """Raise the first tolerated exception if the run has failed, and else warn about it."""
        if not self._errors:
            return
        error = self._errors[0]
        if self._state == "failed":
            raise error
        text = "".join(traceback.format_exception(error))
        count = format_count(len(self._errors), "fit")
        raise_warnings(
            [f"{count} of the estimator on a part of the rows failed. The first:\n{text}"]
        )

    def refit_finalists(self, spec: Json, model_ids: Sequence[str] | None) -> None:
        """Store the test predictions of the finalists' refits. This spends no look."""
        response = self._request("POST", "refits", json={"models": model_ids})
        header, arrays = decode_message(response.content)
        if not header["jobs"]:
            return
        self._registry.check_available(spec)
        with self._download_table(spec) as table:
            jobs = self._build_jobs(header, arrays, table)
            for job, future in [(job, self._executor.submit(job, len(jobs))) for job in jobs]:
                result, model_id = future.result(), job.header["model_id"]
                content = encode_message({"model_id": model_id}, result.outputs)
                self._request("POST", "refits/complete", content=content)
                if result.fitted:
                    self._estimators[model_id] = result.fitted

    @contextmanager
    def _download_table(self, spec: Json) -> Iterator[FeatureTable]:
        content = self._request("GET", "feature-table").content
        frame = restore_dtypes(pa.ipc.open_stream(content).read_pandas(), spec["column_dtypes"])
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            path = Path(directory, "features.arrow")
            table = FeatureTable.save(frame, path, spec["column_labels"] or {})
            del content, frame
            try:
                yield table
            except BaseException:
                self._executor.abort()
                raise

    @contextmanager
    def _hold_leases(self) -> Iterator[None]:
        """Renew the leases in a thread, since a job may block this one. Release the rest."""
        is_done = threading.Event()

        def send_lease_ids(action: str) -> None:
            if lease_ids := list(self._lease_ids):
                path = f"{self._path}/leases/{action}"
                with suppress(ServiceError):
                    self._connection.request("POST", path, json={"lease_ids": lease_ids})

        def renew_until_done() -> None:
            while not is_done.wait(self._renewal_seconds):
                send_lease_ids("renew")

        threading.Thread(target=renew_until_done, daemon=True).start()
        try:
            yield
        finally:
            is_done.set()
            if self._running:
                self._executor.abort()
            send_lease_ids("release")

    def _iterate_progress(self, table: FeatureTable) -> Iterator[Event]:
        last_event, capacity = None, min(self._executor.capacity, limits.LEASES)
        while True:
            request = {
                "max_count": capacity - len(self._running),
                "after": None if self._running else last_event,
            }
            header, arrays = decode_message(self._request("POST", "leases", json=request).content)
            self._lease_ids |= {job["lease_id"] for job in header["jobs"]}
            self._renewal_seconds = header["lease_seconds"] / RENEWALS_PER_LEASE
            last_event, self._state = header["last_event"], header["state"]
            yield Event(last_event, "progress", {"state": header["state"]} | header["progress"])
            if header["state"] not in ("queued", "running"):
                return
            jobs = self._build_jobs(header, arrays, table)
            job_count = len(self._running) + len(jobs)
            for job in jobs:
                self._running[self._executor.submit(job, job_count)] = job
            for future in wait(self._running, POLL_SECONDS, FIRST_COMPLETED).done:
                self._finish_job(self._running.pop(future), future)

    def _build_jobs(self, header: Json, arrays: Arrays, table: FeatureTable) -> list[Job]:
        jobs, fitted_estimators = [], self._analysed_estimators | self._estimators
        for index, job_header in enumerate(header["jobs"]):
            estimator = None
            if job_header["parts"] == ["request"]:
                estimator = fitted_estimators.get(job_header["model_id"])
            if estimator is None:
                estimator = self._registry.build_estimator(job_header["model"])
            job_arrays = strip_prefix(str(index), arrays)
            jobs.append(Job(job_header, job_arrays, table, estimator, get_config()))
        return jobs

    def _finish_job(self, job: Job, future: Future[JobResult]) -> None:
        try:
            result = future.result()
        except BrokenExecutor as error:
            error.add_note("With n_jobs=1, the estimator is fitted in this process.")
            raise
        except Exception as error:
            self._report_failure(job, error)
            return
        if result.fitted:
            kept = self._estimators if job.header["is_as_given"] else self._analysed_estimators
            kept[job.header["model_id"]] = result.fitted
        header = {"lease_id": job.header["lease_id"], "seconds": result.seconds}
        self._end_lease(job, "complete", content=encode_message(header, result.outputs))

    def _report_failure(self, job: Job, error: Exception) -> None:
        message = " ".join(f"{type(error).__name__}: {error}".replace("\0", "").split())
        failure = {"lease_id": job.header["lease_id"], "message": message[:MAX_MESSAGE_LENGTH]}
        self._end_lease(job, "fail", json=failure)
        error.add_note(
            f"{job.header['model']['name']} was fitted on {len(job.arrays['labels']):,} rows of "
            f"the run's feature columns: {format_list(job.table.column_names, 30)}. `features` "
            "chooses them."
        )
        if job.header["on_error"] == "raise":
            raise error
        if job.header["on_error"] == "warn":
            self._errors.append(error)

    def _end_lease(self, job: Job, action: str, **options: Any) -> None:
        try:
            self._request("POST", f"leases/{action}", **options)
        except Refused as error:
            # The run was cancelled, or another process has taken the job.
            if error.code != "lease-expired":
                raise
        self._lease_ids.discard(job.header["lease_id"])

    def _request(self, method: str, path: str, **options: Any) -> httpx.Response:
        """Wait for a service that restarts. Each of these requests is safe to repeat."""
        for _ in range(MAX_RECONNECTS):
            with suppress(Unreachable):
                return self._connection.request(method, f"{self._path}/{path}", **options)
            time.sleep(RECONNECT_SECONDS)
        return self._connection.request(method, f"{self._path}/{path}", **options)
