"""The Dry Bean study through the service, against the plain script."""

from functools import partial
from statistics import median

import numpy as np

from benchmarks import plain
from benchmarks.service import (
    get_peak_memory_gigabytes,
    load_example,
    start_warm_service,
    time_runs,
)
from benchmarks.timing import format_timings, time_with_best_thread_count
from heldout_core.data.catalog import CATALOG
from heldout_core.settings import Settings


def load_arrays():
    table = CATALOG["dry-bean"].load(Settings()).frame
    return table.drop(columns="Class").to_numpy(), np.unique(table["Class"], return_inverse=True)[1]


def main():
    features, labels = load_arrays()
    for name in "dry-bean", "dry-bean-full":
        spec = load_example(name)
        with start_warm_service("dry-bean") as client:
            heldout_seconds, results = time_runs(client, spec)
            standard_run_seconds = (
                time_runs(client, {"dataset": "dry-bean"})[0] if name == "dry-bean" else None
            )
            peak_memory_gigabytes = get_peak_memory_gigabytes()
        run_script = partial(plain.run_study, features, labels, spec)
        peer_seconds, thread_count, (objectives, network_loss) = time_with_best_thread_count(
            run_script, trial_count=1
        )
        rows = [row for study in results[0]["studies"].values() for row in study["rows"]]
        objective_excess = np.array(objectives) - [
            row["objective"] for row in rows if "objective" in row
        ]
        print(
            f"\n{name}: {median(peer_seconds) / median(heldout_seconds):.1f} "
            "times as fast as the plain script"
        )
        print(
            f"  Heldout  {format_timings(heldout_seconds)}; "
            f"largest process {peak_memory_gigabytes:.2f} GB"
        )
        print(f"  plain    {format_timings(peer_seconds)} on {thread_count} thread(s)")
        print(
            "  the plain objectives are higher by "
            f"{objective_excess.min():.1e} to {objective_excess.max():.1e}"
        )
        loss = rows[-1]["validation_loss"]
        print(f"  MLP validation loss: Heldout {loss:.4f}, plain {network_loss:.4f}")
        if standard_run_seconds:
            time_fraction = median(standard_run_seconds) / median(peer_seconds)
            print(
                f"  the standard run takes {time_fraction:.0%} of that script's time: "
                f"{format_timings(standard_run_seconds)}"
            )
