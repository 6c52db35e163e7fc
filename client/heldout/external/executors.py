"""Where jobs run: in a pool of processes, or with `n_jobs=1` in the calling thread."""

import sys
import time
from collections.abc import Hashable
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import joblib
from joblib.externals.loky import ProcessPoolExecutor
from threadpoolctl import ThreadpoolController

from heldout.external.jobs import Job, JobResult, run_job

IDLE_TIMEOUT_SECONDS = 300
# Like joblib's, a pool outlives its run, since starting one imports the libraries again.
_pools: dict[Hashable, tuple[ProcessPoolExecutor, float]] = {}


class JobExecutor:
    def __init__(self, n_jobs: int) -> None:
        self.process_count: int = joblib.effective_n_jobs(n_jobs)

    @property
    def capacity(self) -> int:
        """The number of jobs to hold. A spare one for each process hides the round trips."""
        return 1 if self.process_count == 1 else 2 * self.process_count

    def warm_up(self, estimators: list[Any]) -> None:
        """Start the processes, which import the estimators' libraries while the run is created."""
        if self.process_count == 1:
            return
        # A process that has imported a module would miss the user's later edits to it.
        if any(_has_edited_module(start_time) for _, start_time in _pools.values()):
            _close_pools(wait=False)
        for _ in range(self.process_count):
            self._get_pool().submit(_receive_estimators, estimators)

    def submit(self, job: Job, job_count: int) -> Future[JobResult]:
        """`job_count` jobs share the cores, so fewer jobs get more threads."""
        if self.process_count > 1:
            thread_count = max(joblib.cpu_count() // min(job_count, self.process_count), 1)
            pool: Executor = self._get_pool()
            return pool.submit(_run_job_in_pool, job, thread_count)
        future: Future[JobResult] = Future()
        try:
            future.set_result(run_job(job))
        except Exception as error:
            future.set_exception(error)
        return future

    def abort(self) -> None:
        """Stop the running jobs."""
        if self.process_count > 1:
            _close_pools(kill_workers=True)

    def _get_pool(self) -> ProcessPoolExecutor:
        # The processes find the estimator's modules through the paths that they started with.
        key = self.process_count, Path.cwd(), *sys.path
        if key not in _pools:
            _close_pools(wait=False)
            pool = ProcessPoolExecutor(self.process_count, timeout=IDLE_TIMEOUT_SECONDS)
            _pools[key] = pool, time.time()
        return _pools[key][0]


def _close_pools(**options: bool) -> None:
    while _pools:
        _, (pool, _) = _pools.popitem()
        pool.shutdown(**options)


def _has_edited_module(since: float) -> bool:
    for module in list(sys.modules.values()):
        # `vars` avoids the `__getattr__` of a lazy module.
        with suppress(KeyError, OSError, TypeError):
            if Path(vars(module)["__file__"]).stat().st_mtime > since:
                return True
    return False


def _receive_estimators(estimators: list[Any]) -> None:
    """Receiving them has imported their modules."""


def _run_job_in_pool(job: Job, thread_count: int) -> JobResult:
    with (
        _find_thread_pools(len(sys.modules)).limit(limits=thread_count),
        joblib.parallel_config("threading"),
    ):
        return run_job(job)


@cache
def _find_thread_pools(module_count: int) -> ThreadpoolController:
    """The search is slow, and finds more only after further imports."""
    return ThreadpoolController()
