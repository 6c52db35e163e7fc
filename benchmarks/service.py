"""Timing runs on a warm service."""

import json
import re
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
from joblib import cpu_count

from heldout import Client
from heldout.launcher import start_local_service

EXAMPLES = Path(__file__).parent.parent / "examples"
TRIAL_COUNT, CORE_COUNT = 5, cpu_count()
MEMORY_POLL_SECONDS = 1


def load_example(name: str) -> dict:
    return json.loads((EXAMPLES / f"{name}.json").read_text())


@contextmanager
def start_warm_service(dataset: str, worker_count: int = CORE_COUNT) -> Iterator[Client]:
    """A new service that has read the data set, and has fitted nothing on it."""
    with (
        tempfile.TemporaryDirectory() as home,
        start_local_service(f"--workers={worker_count}", environment={"HELDOUT_HOME": home}) as url,
        Client(url) as client,
    ):
        while client.health()["workers"] < worker_count:
            time.sleep(0.1)
        httpx.get(f"{url}/v1/datasets/{dataset}", timeout=600, trust_env=False).raise_for_status()
        yield client


def time_runs(
    client: Client, spec: dict, trial_count: int = TRIAL_COUNT
) -> tuple[list[float], list[dict]]:
    """Seconds from POST to `succeeded`, and the results. Each trial uses a different seed."""
    seconds, results = [], []
    for trial_index in range(trial_count):
        started_at = time.perf_counter()
        run = client.wait(client.submit(spec | {"seed": spec.get("seed", 42) + trial_index})["id"])
        seconds.append(time.perf_counter() - started_at)
        results.append(client.results(run["id"]))
    return seconds, results


def get_peak_memory_gigabytes() -> float:
    """The highest resident memory that any process of the service has reached (Linux only)."""
    children = psutil.Process().children(recursive=True)
    statuses = [Path(f"/proc/{child.pid}/status").read_text() for child in children]
    return max(int(kb) for text in statuses for kb in re.findall(r"VmHWM:\s+(\d+)", text)) * 1024e-9


@contextmanager
def track_peak_memory() -> Iterator[dict[str, float]]:
    """Yield the peak gigabytes of all the service's processes together, as it grows (Linux only).

    A shared page counts once. The kernel can reclaim the pages of mapped files.
    """
    peaks, is_finished = {"allocated": 0.0, "with mapped files": 0.0}, threading.Event()

    def poll_memory() -> None:
        while not is_finished.wait(MEMORY_POLL_SECONDS):
            text = ""
            for child in psutil.Process().children(recursive=True):
                with suppress(OSError):
                    text += Path(f"/proc/{child.pid}/smaps_rollup").read_text()
            for name, field in zip(peaks, ("Pss_Anon", "Pss"), strict=True):
                kilobytes = sum(map(int, re.findall(rf"(?m)^{field}:\s+(\d+)", text)))
                peaks[name] = max(peaks[name], kilobytes * 1024e-9)

    with ThreadPoolExecutor(1) as pool:
        polling = pool.submit(poll_memory)
        try:
            yield peaks
        finally:
            is_finished.set()
        polling.result()
