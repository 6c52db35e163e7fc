"""How time and memory grow with a table's size, and how the API behaves under uploads and streams.

Linux only. Run all cases, or those that are named: python -m benchmarks.scaling [CASE ...]
"""

import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import median, quantiles

import httpx
import numpy as np
import pandas as pd
import psutil

from benchmarks.service import start_warm_service
from heldout import Client, ServiceError

SAMPLE_SECONDS = 0.02
STREAM_COUNT, REQUEST_COUNT = 150, 300
RUN_TIMEOUT_SECONDS = 120
INFORMATIVE_COLUMN_COUNT = 3


@dataclass(frozen=True)
class TableSize:
    row_count: int
    column_count: int
    category_count: int
    class_count: int

    def __str__(self) -> str:
        return (
            f"{self.row_count:,} rows, {self.column_count} columns of {self.category_count} "
            f"categories, {self.class_count} classes"
        )

    def make_csv(self, seed: int = 0) -> bytes:
        """The target `y` follows a multinomial logit of the first columns' categories."""
        rng = np.random.default_rng(seed)
        codes = rng.integers(self.category_count, size=(self.column_count, self.row_count))
        logits = rng.gumbel(size=(self.row_count, self.class_count))
        for column_codes in codes[:INFORMATIVE_COLUMN_COUNT]:
            logits += rng.normal(size=(self.category_count, self.class_count))[column_codes]
        frame = pd.DataFrame(codes.T).add_prefix("x").assign(y=logits.argmax(axis=1))
        return ("v" + frame.astype(str)).to_csv(index=False).encode()


BASE = TableSize(2000, 8, 20, 3)
TENFOLD_TABLES = {
    "rows": replace(BASE, row_count=10 * BASE.row_count),
    "columns": replace(BASE, column_count=10 * BASE.column_count),
    "categories": replace(BASE, category_count=10 * BASE.category_count),
    "classes": replace(BASE, class_count=10 * BASE.class_count),
}
LARGE_TABLES = {
    "many_classes": TableSize(4000, 40, 300, 80),
    "many_rows": TableSize(70_000, 45, 300, 2),
}


@dataclass
class Usage:
    """The wall time of a block, and each kind of process's peak growth in resident megabytes."""

    seconds: float = 0
    growth: dict[str, float] = field(default_factory=dict)


def find_api_process() -> psutil.Process:
    return next(child for child in psutil.Process().children() if "serve" in child.cmdline())


def list_processes(api: psutil.Process) -> dict[psutil.Process, str]:
    """Readers are the children of the API's fork server."""
    kinds = {api: "API"}
    for child in api.children():
        with suppress(psutil.NoSuchProcess):
            if "worker-process" in child.cmdline():
                kinds[child] = "worker"
            else:
                kinds |= dict.fromkeys(child.children(), "reader")
    return kinds


def read_peak_megabytes(process: psutil.Process) -> float:
    """Return 0 for a process that has exited."""
    with suppress(FileNotFoundError, ProcessLookupError):
        if match := re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            return int(match[1]) * 1024e-6
    return 0


@contextmanager
def measure_usage() -> Iterator[Usage]:
    """The kernel's peaks are sampled, since a reader may be stopped before the block ends."""
    usage, kinds, is_finished = Usage(), list_processes(find_api_process()), threading.Event()
    for process in kinds:
        # This resets the peak to the current size.
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    baselines = {process: read_peak_megabytes(process) for process in kinds}

    def sample_peaks() -> None:
        for process, kind in kinds.items():
            growth = read_peak_megabytes(process) - baselines[process]
            usage.growth[kind] = max(usage.growth.get(kind, 0), growth)

    def sample_until_finished() -> None:
        while not is_finished.wait(SAMPLE_SECONDS):
            sample_peaks()

    sampler = threading.Thread(target=sample_until_finished)
    sampler.start()
    started_at = time.perf_counter()
    try:
        yield usage
    finally:
        usage.seconds = time.perf_counter() - started_at
        is_finished.set()
        sampler.join()
        sample_peaks()


def format_usage(usage: Usage, base_usage: Usage | None = None) -> str:
    ratio = f" ({usage.seconds / base_usage.seconds:.1f} times base)" if base_usage else ""
    growth = ", ".join(f"{kind} +{size:.0f}" for kind, size in sorted(usage.growth.items()))
    return f"{usage.seconds:.2f} s{ratio}; MB: {growth}"


def post_file(http: httpx.Client, content: bytes) -> httpx.Response:
    return http.post("/v1/datasets", files={"file": ("table", content)})


def replace_readers(http: httpx.Client) -> None:
    """A used reader retains freed memory, which would hide the next upload's growth."""
    readers = [
        process for process, kind in list_processes(find_api_process()).items() if kind == "reader"
    ]
    for reader in readers:
        reader.kill()
    psutil.wait_procs(readers)
    post_file(http, replace(BASE, row_count=50).make_csv()).raise_for_status()


def run_standard_studies(client: Client, dataset_id: str) -> str:
    """Return the run's final state, or the reason for its refusal."""
    try:
        run = client.run(dataset_id, "y", wait=False)
    except ServiceError as error:
        return f"refused: {error}"
    timer = threading.Timer(RUN_TIMEOUT_SECONDS, run.cancel)
    timer.start()
    with suppress(ServiceError):
        run.wait(progress=False)
    timer.cancel()
    return run.state


def measure_table(
    client: Client, http: httpx.Client, name: str, size: TableSize, base_usages: dict[str, Usage]
) -> dict[str, Usage]:
    content = size.make_csv()
    replace_readers(http)
    with measure_usage() as upload_usage:
        dataset_id = post_file(http, content).raise_for_status().json()["id"]
    with measure_usage() as run_usage:
        state = run_standard_studies(client, dataset_id)
    print(f"\n{name}: {size}")
    print(f"  upload        {format_usage(upload_usage, base_usages.get('upload'))}")
    print(f"  standard run  {format_usage(run_usage, base_usages.get('run'))}; {state}")
    return {"upload": upload_usage, "run": run_usage}


def time_request(http: httpx.Client) -> float:
    started_at = time.perf_counter()
    http.get("/v1/runs", params={"limit": 1}).raise_for_status()
    return 1000 * (time.perf_counter() - started_at)


def format_latencies(milliseconds: list[float]) -> str:
    percentile = quantiles(milliseconds, n=20, method="inclusive")[-1]
    return f"median {median(milliseconds):.1f} ms, 95th percentile {percentile:.1f} ms"


def measure_uploads(client: Client, http: httpx.Client) -> None:
    header, _, rows = TableSize(10_000, 40, 300, 2).make_csv().partition(b"\n")
    files = {
        "9,000 JSON lines with 9,000 keys": "".join(f'{{"k{key}": 1}}\n' for key in range(9000)),
        "a CSV of 600,000 rows": header + b"\n" + rows * 60,
    }
    print("\nuploads: memory, and the latency of other requests meanwhile")
    for description, content in files.items():
        replace_readers(http)
        latencies, statuses = [time_request(http), time_request(http)], []
        upload = threading.Thread(
            target=lambda content=content, statuses=statuses: statuses.append(
                post_file(http, content).status_code
            )
        )
        with measure_usage() as usage:
            upload.start()
            while upload.is_alive():
                latencies.append(time_request(http))
                upload.join(SAMPLE_SECONDS)
        print(f"  {description}, {len(content) / 1e6:.1f} MB: status {statuses[0]}")
        print(f"    {format_usage(usage)}; {format_latencies(latencies)}")
    small_seconds = []
    for seed in range(20):
        response = post_file(http, replace(BASE, row_count=200).make_csv(seed))
        small_seconds.append(response.raise_for_status().elapsed.total_seconds())
    print(f"  a CSV of 200 rows: {format_latencies([1000 * value for value in small_seconds])}")


def measure_streams(client: Client, http: httpx.Client) -> None:
    """The workers are suspended, so the run stays queued and its streams get no events."""
    kinds = list_processes(find_api_process())
    print(f"\nstreams: the latency of a request, with and without {STREAM_COUNT} idle streams")
    with ExitStack() as stack:
        for worker in (process for process, kind in kinds.items() if kind == "worker"):
            worker.suspend()
            stack.callback(worker.resume)
        run = client.run("iris", studies=[{"kind": "baselines"}], wait=False)
        before = [time_request(http) for _ in range(REQUEST_COUNT)]
        # A connection pool scans its connections on each request, so the streams get their own.
        stream_http = stack.enter_context(open_http_client(client))
        for _ in range(STREAM_COUNT):
            stack.enter_context(stream_http.stream("GET", f"/v1/runs/{run.id}/events"))
        time.sleep(1)
        during = [time_request(http) for _ in range(REQUEST_COUNT)]
    print(f"  without  {format_latencies(before)}")
    print(f"  with     {format_latencies(during)} ({median(during) / median(before):.2f} times)")


def open_http_client(client: Client) -> httpx.Client:
    return httpx.Client(base_url=client.url, timeout=600, limits=httpx.Limits(), trust_env=False)


def main(*names: str) -> None:
    tables = TENFOLD_TABLES | LARGE_TABLES
    api_cases = {"uploads": measure_uploads, "streams": measure_streams}
    all_names = ["base", *tables, *api_cases]
    if unknown_names := set(names) - set(all_names):
        sys.exit(f"Unknown cases {sorted(unknown_names)}. Choose from: {', '.join(all_names)}.")
    names = names or all_names
    print("Memory is the peak growth of the largest process of each kind.")
    with start_warm_service("iris") as client, open_http_client(client) as http:
        measure, base_usages = partial(measure_table, client, http), {}
        if {"base", *TENFOLD_TABLES} & set(names):
            # The workers' first run is slower than later ones.
            client.run("iris", progress=False)
            base_usages = measure("base", BASE, {})
        for name in names:
            if name in tables:
                measure(name, tables[name], base_usages if name in TENFOLD_TABLES else {})
            elif name in api_cases:
                api_cases[name](client, http)


if __name__ == "__main__":
    main(*sys.argv[1:])
