"""25 Dry Bean networks through the service, against a tuned loop in one process per core.

The ratio is of fit times: preprocessing, training and scoring, without the queue and the plots.
"""

import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import fmean, median

import torch
from joblib import cpu_count
from sklearn.preprocessing import StandardScaler
from torch import nn

from benchmarks import dry_bean, plain
from benchmarks.service import start_warm_service, time_runs
from benchmarks.timing import format_timings, time_call

NETWORK_COUNT, EPOCH_COUNT, TRIAL_COUNT = 25, 20, 3


def train_tuned_mlp(train, validation, width, seed, epochs=EPOCH_COUNT, batch_size=128):
    """A loop over in-memory tensors with a fused optimizer. Returns the validation loss."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    scaler = StandardScaler().fit(train[0])
    (x, y), (x_val, y_val) = (
        (torch.tensor(scaler.transform(x), dtype=torch.float32).contiguous(), torch.tensor(y))
        for x, y in (train, validation)
    )
    output_count, loss_function = int(y.max()) + 1, nn.functional.cross_entropy
    if y.is_floating_point():
        output_count, loss_function = 1, nn.functional.mse_loss
        y, y_val = y.float()[:, None], y_val.float()[:, None]
    model = nn.Sequential(
        nn.Linear(x.shape[1], width),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, output_count),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=1e-3, fused=True)
    for _ in range(epochs):
        permutation = torch.randperm(len(y))
        for batch, targets in zip(
            x[permutation].split(batch_size), y[permutation].split(batch_size), strict=True
        ):
            optimizer.zero_grad()
            loss_function(model(batch), targets).backward()
            optimizer.step()
        with torch.no_grad():
            loss = loss_function(model(x_val), y_val).item()
    return loss


def build_spec(width):
    model = {"family": "mlp", "hidden": [width, width], "epochs": EPOCH_COUNT, "patience": None}
    model |= {"weight_decay": 1e-3, "decay_biases": True}
    study = {"kind": "train", "model": model, "repeats": NETWORK_COUNT}
    return {"dataset": "dry-bean", "split": {"duplicates": "independent"}, "studies": [study]}


def estimate_fit_seconds(results):
    """Return the makespan of stacks scheduled longest first. Members split a stack's time."""
    member_counts = Counter(fit["seconds"] for fit in results["studies"]["train"]["fits"])
    worker_seconds = [0.0] * cpu_count()
    for seconds in sorted(
        (member_seconds * count for member_seconds, count in member_counts.items()), reverse=True
    ):
        worker_seconds[worker_seconds.index(min(worker_seconds))] += seconds
    return max(worker_seconds)


def main():
    partitions = plain.split_rows(*dry_bean.load_arrays())
    for width in 128, 32:
        with start_warm_service("dry-bean") as client:
            run_seconds, results = time_runs(client, build_spec(width), TRIAL_COUNT)
        heldout_seconds = [estimate_fit_seconds(result) for result in results]
        fit = partial(train_tuned_mlp, *partitions, width)
        with ProcessPoolExecutor(cpu_count(), multiprocessing.get_context("spawn")) as pool:
            list(pool.map(fit, range(2 * cpu_count())))
            trials = [
                time_call(lambda f=fit: list(pool.map(f, range(NETWORK_COUNT))))
                for _ in range(TRIAL_COUNT)
            ]
        peer_seconds = [seconds for seconds, _ in trials]
        speedup, loss = (
            median(peer_seconds) / median(heldout_seconds),
            results[0]["studies"]["train"]["rows"][0]["validation_loss"],
        )
        print(
            f"\n{NETWORK_COUNT} networks of width {width}: "
            f"{speedup:.1f} times as fast as the tuned peer"
        )
        print(
            f"  Heldout  {format_timings(heldout_seconds)}; "
            f"end to end {format_timings(run_seconds)}"
        )
        print(f"  peer     {format_timings(peer_seconds)}")
        print(f"  mean validation loss: Heldout {loss:.4f}, peer {fmean(trials[0][1]):.4f}")
