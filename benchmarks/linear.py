"""L2 and L1 paths over the matrix of shapes, through HTTP, against the tuned peer of each."""

import sys
from statistics import geometric_mean, median
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from benchmarks.linear_peers import RegularizationPath, find_fastest_peer
from benchmarks.service import start_warm_service, time_runs
from benchmarks.shapes import SHAPE_MATRIX, write_csv
from benchmarks.timing import time_call

PATH_LENGTH, TRIAL_COUNT = 7, 3
# A peer is stopped at this many times Heldout's fit time, and its ratio is then a lower bound.
PEER_TIMEOUT_FACTOR = 20


def compute_c_values(shape, penalty):
    """An L1 path starts where the first weights enter, and a wide one ends before all have."""
    if penalty == "l2":
        return np.logspace(-3, 3, PATH_LENGTH).tolist()
    decades = 1.5 if shape.column_count > shape.row_count else 3
    return (np.logspace(1, 1 + decades, PATH_LENGTH) / shape.row_count).tolist()


def time_trial(client, shape, spec, seed):
    """Return the table, the rows of the sweep, and the seconds end to end and of `read_csv`.

    Each seed gives another table, since the service keeps the checks of a table that it has seen.
    """
    frame = shape.make_frame(seed).assign(part=shape.make_split_column())
    with TemporaryDirectory() as directory:
        write_csv(frame, file := f"{directory}/table.csv")
        upload_seconds, dataset = time_call(lambda: client.upload(file)["id"])
        [run_seconds], [results] = time_runs(client, spec | {"dataset": dataset}, 1)
        read_seconds, _ = time_call(lambda: pd.read_csv(file))
    client.delete_dataset(dataset)
    rows = results["studies"]["sweep"]["rows"]
    assert all(row["converged"] for row in rows)
    return frame, rows, upload_seconds + run_seconds, read_seconds


def compare_path(client, shape, penalty, seeds):
    """Print a row. Return the ratio of fit times, and whether the end-to-end goal is met."""
    c_values = compute_c_values(shape, penalty)
    model = {"family": "linear", "penalty": penalty}
    study = {"kind": "sweep", "model": model, "grid": {"C": c_values}}
    spec = {"target": "y", "split": {"column": "part"}, "studies": [study]}
    trials = [time_trial(client, shape, spec, seed) for seed in seeds]
    frames, tables, total_seconds, read_seconds = zip(*trials, strict=True)
    fit_seconds = median(sum(row["seconds"] for row in rows) for rows in tables)
    train, validation = (
        frames[0][frames[0].part == part].drop(columns="part") for part in ("train", "validation")
    )
    peer_seconds, peer = find_fastest_peer(
        RegularizationPath(train, validation, penalty, c_values),
        [row["objective"] for row in tables[0]],
        PEER_TIMEOUT_FACTOR * fit_seconds,
    )
    peer_total = median(read_seconds) + peer_seconds
    goal = peer_total / 2 if peer_total > 2 else 1.5 * peer_total + 0.5
    prefix = "" if peer else "over "
    print(
        f"| {shape} | {penalty.upper()} | {fit_seconds:.3g} | {prefix}{peer_seconds:.3g} "
        f"| {prefix}{peer_seconds / fit_seconds:.1f} | {median(total_seconds):.2f} "
        f"| {prefix}{peer_total:.2f} | {goal:.2f} | {peer or 'none in time'} |",
        flush=True,
    )
    return peer_seconds / fit_seconds, median(total_seconds) <= goal


def main(seed=1):
    ratios, goal_count = {}, 0
    with start_warm_service("iris") as client:
        print("\n| Table | Path | Fit time | Peer's | Ratio | End to end | Peer's | Goal | Peer |")
        for shape in SHAPE_MATRIX:
            for penalty, first_seed in ("l2", seed), ("l1", seed + TRIAL_COUNT):
                seeds = range(first_seed, first_seed + TRIAL_COUNT)
                ratios[shape, penalty], meets_goal = compare_path(client, shape, penalty, seeds)
                goal_count += meets_goal
    collinear_ratios = [
        ratio for (shape, _), ratio in ratios.items() if shape.features == "collinear"
    ]
    print(f"geometric mean {geometric_mean(ratios.values()):.1f}", end="; ")
    print(f"collinear tables {geometric_mean(collinear_ratios):.1f}")
    print(f"{goal_count} of {len(ratios)} meet the end-to-end goal")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
