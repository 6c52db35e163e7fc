"""A service on Redis whose processes a test can kill, for fault injection."""

import subprocess
import time
from collections import Counter
from contextlib import suppress

import httpx
import psutil
from sqlalchemy import select

from heldout_core.scheduling import leases
from heldout_core.store.records import (
    TaskRecord,
    WorkerRecord,
)
from tests import support
from tests.support import HELDOUT, read_records


class FaultInjectionService:
    """Restarts each killed process immediately. Workers are restarted by their launcher."""

    def __init__(self, home, backend, **settings):
        self.backend, self.kills, self.processes = backend, Counter(), {}
        api_port, redis_port = (str(support.find_free_port()) for _ in range(2))
        self.url, broker_url = f"http://127.0.0.1:{api_port}", f"redis://127.0.0.1:{redis_port}/0"
        self.env = support.build_environment(home, broker_url=broker_url, **settings)
        redis_options = [
            "--bind",
            "127.0.0.1",
            "--port",
            redis_port,
            "--dir",
            str(home),
            "--save",
            "",
        ]
        self.commands = {
            "redis": [support.require_program("redis-server"), *redis_options],
            "api": [HELDOUT, "api", "--port", api_port],
            "launcher": [HELDOUT, "worker", "--workers", "2"],
        }
        self.interrupted = {}
        """The time of the kill, by the (task id, attempt) that it interrupted."""

    def __enter__(self):
        for name in self.commands:
            self.start(name)
        return self

    def __exit__(self, *_):
        for process in self.processes.values():
            process.terminate()
        for process in self.processes.values():
            process.wait()

    def start(self, name):
        self.processes[name] = psutil.Popen(
            self.commands[name], env=self.env, stdout=subprocess.DEVNULL
        )

    def kill(self, target, rng):
        """Kill and restart `target`. Return False if no process is currently eligible."""
        names = list(self.processes) if target == "all" else {target} & self.processes.keys()
        if target == "api":
            if not self.is_api_healthy():
                return False
            # A random delay lets the API commit some requests before it is killed.
            time.sleep(rng.uniform(0, 2))
        workers = self.processes["launcher"].children() if target in ("worker", "all") else []
        if target == "worker":
            tasks_by_pid = self.get_tasks_by_pid()
            workers = [worker for worker in workers if worker.pid in tasks_by_pid]
            if not workers:
                return False
            workers = [rng.choice(workers)]
        if not self.kill_workers(workers, other_processes=[self.processes[name] for name in names]):
            return False
        self.kills.update({"worker": len(workers), **dict.fromkeys(names, 1)})
        for name in names:
            self.processes[name].wait()
            self.start(name)
        return True

    def kill_workers(self, workers, other_processes):
        """Kill nothing if a task is on its last attempt, since it would fail by design."""
        for worker in workers:
            worker.suspend()
        leased_tasks = self.get_tasks_by_pid()
        tasks = [leased_tasks[worker.pid] for worker in workers if worker.pid in leased_tasks]
        if any(task.failures + 1 >= leases.MAX_FAILURES for task in tasks):
            for worker in workers:
                worker.resume()
            return False
        for process in (*other_processes, *workers):
            process.kill()
        self.interrupted |= {(task.id, task.attempt): time.monotonic() for task in tasks}
        return True

    def get_tasks_by_pid(self):
        query = select(WorkerRecord.pid, TaskRecord).where(TaskRecord.worker_id == WorkerRecord.id)
        with self.backend.database.begin_read_session() as session:
            return dict(session.execute(query).all())

    def is_api_healthy(self):
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/health", trust_env=False).is_success

    def time_recoveries(self, stop_event):
        """Return the seconds from each kill until its task was requeued, and until it restarted."""
        requeue_seconds, restart_seconds = {}, {}
        while not stop_event.wait(0.1):
            interrupted_attempts = self.interrupted.copy().items()
            lease_expiries = {
                (task.id, task.attempt): task.lease_until
                for task in read_records(self.backend, TaskRecord)
            }
            for attempt, killed_at in interrupted_attempts:
                if not lease_expiries.get(attempt):
                    requeue_seconds.setdefault(attempt, time.monotonic() - killed_at)
                if attempt not in lease_expiries:
                    restart_seconds.setdefault(attempt, time.monotonic() - killed_at)
        return list(requeue_seconds.values()), list(restart_seconds.values())
