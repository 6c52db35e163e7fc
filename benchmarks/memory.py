"""The service's resident memory over many runs, each on a new table and with its evaluation."""

import sys

import psutil

from benchmarks.load import create_http_client, make_small_csv, run_and_evaluate
from benchmarks.service import start_warm_service

SAMPLE_COUNT = 10


def main(run_count: int = 500) -> None:
    print(f"\nResident memory in MB over {run_count} runs: the API, then each worker")
    with start_warm_service("iris") as client, create_http_client(client.url) as http:
        [api_process] = (
            child for child in psutil.Process().children() if "serve" in child.cmdline()
        )
        workers = [child for child in api_process.children() if "worker-process" in child.cmdline()]
        processes = [api_process, *workers]
        for run_number in range(1, run_count + 1):
            run_and_evaluate(http, make_small_csv(run_number))
            if run_number % max(run_count // SAMPLE_COUNT, 1) == 0:
                sizes = (f"{process.memory_info().rss / 1e6:7.0f}" for process in processes)
                print(f"  after {run_number:4}:", *sizes, flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
