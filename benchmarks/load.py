"""Concurrent clients on the default embedded service. Each uploads, runs, follows and evaluates."""

import multiprocessing
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import httpx
import numpy as np
import pandas as pd
from sklearn.datasets import make_classification

from benchmarks.service import start_warm_service

SWEEP = {"kind": "sweep", "model": {"family": "linear"}, "grid": {"C": [0.1, 1, 10]}}
SMALL_SPEC = {"target": "label", "studies": [{"kind": "baselines"}, SWEEP]}
IDLE_READ_COUNT, READ_PAUSE_SECONDS = 300, 0.02


def create_http_client(url: str, **options) -> httpx.Client:
    # Plain HTTP needs no certificates, and loading them for each client is slow.
    return httpx.Client(base_url=url, timeout=600, trust_env=False, verify=False, **options)


def make_small_csv(seed: int) -> bytes:
    x, y = make_classification(500, 8, n_informative=5, n_classes=3, random_state=seed)
    return pd.DataFrame(x).add_prefix("x").assign(label=y).to_csv(index=False).encode()


def run_and_evaluate(http: httpx.Client, csv_content: bytes) -> str:
    """Returns the run's path. Raises for any request that fails."""

    def wait_for_success(resource: str) -> None:
        http.get(f"{path}/events").raise_for_status()
        status = http.get(resource).raise_for_status().json()
        if status["state"] != "succeeded":
            raise RuntimeError(f"{status['state']}: {status['error']}")

    dataset = http.post("/v1/datasets", files={"file": csv_content}).raise_for_status().json()["id"]
    run = http.post("/v1/runs", json=SMALL_SPEC | {"dataset": dataset}).raise_for_status()
    wait_for_success(path := run.headers["Location"])
    http.get(f"{path}/results").raise_for_status()
    http.post(f"{path}/test-evaluation").raise_for_status()
    wait_for_success(f"{path}/test-evaluation")
    return path


def run_concurrent_clients(url: str, client_count: int) -> tuple[Counter, Counter, list[float]]:
    """Start all clients at once. Return status counts, error counts and seconds per client."""
    statuses, errors, start_barrier = [], [], threading.Barrier(client_count)

    def time_client(csv_content: bytes) -> float:
        event_hooks = {"response": [lambda response: statuses.append(response.status_code)]}
        with create_http_client(url, event_hooks=event_hooks) as http:
            start_barrier.wait()
            started_at = time.perf_counter()
            try:
                run_and_evaluate(http, csv_content)
            except (httpx.HTTPError, RuntimeError) as error:
                errors.append(repr(error)[:100])
        return time.perf_counter() - started_at

    with ThreadPoolExecutor(client_count) as pool:
        seconds = list(
            pool.map(time_client, [make_small_csv(seed) for seed in range(1, client_count + 1)])
        )
    return Counter(statuses), Counter(errors), seconds


def time_get_request(http: httpx.Client, path: str) -> float:
    time.sleep(READ_PAUSE_SECONDS)
    return http.get(path).raise_for_status().elapsed.total_seconds()


def format_latency(seconds: list[float]) -> str:
    median_ms, p95_ms, max_ms = np.percentile(seconds, [50, 95, 100]) * 1000
    return (
        f"median {median_ms:.1f} ms, 95% {p95_ms:.1f} ms, "
        f"most {max_ms:.0f} ms ({len(seconds)} reads)"
    )


def main(client_count: int = 100) -> None:
    # The clients run in a separate process, so that their threads do not delay the timed reads.
    with (
        start_warm_service("iris") as client,
        create_http_client(client.url) as http,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as load_executor,
    ):
        path = run_and_evaluate(http, make_small_csv(0))
        idle_seconds, loaded_seconds = (
            [time_get_request(http, path) for _ in range(IDLE_READ_COUNT)],
            [],
        )
        load_executor.submit(make_small_csv, 0).result()
        load_future = load_executor.submit(run_concurrent_clients, client.url, client_count)
        while not load_future.done():
            loaded_seconds.append(time_get_request(http, path))
        statuses, errors, seconds = load_future.result()
    print(f"\n{client_count} clients that each upload, run, follow and evaluate a small study")
    print(f"  answers by status: {dict(sorted(statuses.items()))}; errors: {dict(errors) or 0}")
    print(f"  a client is done after: median {np.median(seconds):.1f} s, most {max(seconds):.1f} s")
    print(
        f"  status reads, idle:   {format_latency(idle_seconds)}\n  status reads, "
        f"loaded: {format_latency(loaded_seconds)}"
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
