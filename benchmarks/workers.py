"""A standard run and a large sweep, on one worker with one core and on two workers with two."""

import sys
from statistics import median

import psutil

from benchmarks.service import start_warm_service, time_runs
from benchmarks.timing import format_timings

GRID = {
    "hidden": [[32], [64], [128], [64, 64]],
    "learning_rate": [0.0003, 0.001, 0.003, 0.01],
    "dropout": [0, 0.1, 0.3],
}
SWEEP = {"kind": "sweep", "model": {"family": "mlp", "epochs": 150, "patience": None}, "grid": GRID}
SPECS = {
    "standard": {"dataset": "dry-bean"},
    "sweep": {"dataset": "digits", "studies": [SWEEP]},
}
TRIAL_COUNT = 3


def time_with_workers(spec, worker_count):
    """A single worker would otherwise give its large fits the idle core (Linux only)."""
    cores = psutil.Process().cpu_affinity()
    with start_warm_service(spec["dataset"], worker_count) as client:
        for process in psutil.Process().children(recursive=True):
            for thread in process.threads():
                psutil.Process(thread.id).cpu_affinity(cores[:worker_count])
        return time_runs(client, spec, TRIAL_COUNT)[0]


def main(*names):
    for name in names or SPECS:
        one, two = (time_with_workers(SPECS[name], worker_count) for worker_count in (1, 2))
        print(f"\n{name}: two workers are {median(one) / median(two):.2f} times as fast as one")
        print(f"  one  {format_timings(one)}\n  two  {format_timings(two)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
